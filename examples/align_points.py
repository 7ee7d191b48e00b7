"""Aligns pairs of point sets in which some matches are wrong, by learning which matches to trust.

The best rotation for given weights is the polar factor of the weighted cross-covariance, and autograd goes
through it to the weights. The sets are cubes, whose three singular values are equal: a gradient taken through
the factors of an SVD would divide by their differences. Needs PyTorch.
"""

import argparse

import torch
from torch import Tensor

from tolva import linalg


def align(source: Tensor, target: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The rotation that best takes each source to its target, and each point's remaining distance."""
    source = source - (weights * source).sum(-2, keepdim=True)
    target = target - (weights * target).sum(-2, keepdim=True)
    rotation = linalg.polar(target.mT @ (weights * source), rotation=True)
    return rotation, (source @ rotation.mT - target).norm(dim=-1)


def learn(pairs: int) -> None:
    torch.manual_seed(0)
    source = torch.cartesian_prod(*[torch.linspace(-1, 1, 3)] * 3)
    truth = linalg.polar(torch.randn(pairs, 3, 3), rotation=True)
    target = source @ truth.mT + torch.randn(pairs, 1, 3)
    target += (torch.rand(pairs, len(source), 1) < 0.15) * torch.randn_like(target)

    trust = torch.zeros(pairs, len(source), 1, requires_grad=True)
    optimizer = torch.optim.Adam([trust], lr=0.2)
    for step in range(101):
        rotation, distances = align(source, target, trust.softmax(-2))
        if step % 25 == 0:
            error = torch.rad2deg(2 * ((rotation - truth).norm(dim=(1, 2)) / 8**0.5).asin()).mean()
            print(f"step {step:3}: mean error of the rotations: {error:.3f} degrees")
        optimizer.zero_grad()
        distances.sum().backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with torch.device(options.device):
        learn(options.pairs)


if __name__ == "__main__":
    main()
