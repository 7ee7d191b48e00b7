"""Trains a small spiking network on scikit-learn's digits, with tolva's neurons and with a torch loop.

pip install torch scikit-learn
python examples/spiking_digits.py [--device cuda] [--steps 32] [--epochs 12]
"""

import argparse
import time
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

from tolva.torch.neurons import LIF

BATCH = 64
HIDDEN = 256


class LoopLIF(nn.Module):
    """The same neuron as LIF(), one step at a time."""

    def forward(self, x: Tensor) -> Tensor:
        v, spikes = torch.zeros_like(x[0]), []
        for current in x:
            h = v + (current - v) / 2
            smooth = torch.sigmoid(4 * (h - 1))
            spikes.append((h >= 1).to(x.dtype) + (smooth - smooth.detach()))
            v = h * (1 - spikes[-1])
        return torch.stack(spikes)


class Network(nn.Module):
    """Each image drives a layer of neurons for some steps, and their firing rates name the digit."""

    def __init__(self, neuron: nn.Module, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.encode = nn.Sequential(nn.Linear(64, HIDDEN), nn.BatchNorm1d(HIDDEN))
        self.neuron = neuron
        self.decode = nn.Linear(HIDDEN, 10)

    def forward(self, images: Tensor) -> Tensor:
        current = self.encode(images).expand(self.steps, -1, -1)
        return self.decode(self.neuron(current).mean(0))


def train(
    make_neuron: Callable[[], nn.Module], data: list[Tensor], steps: int, epochs: int
) -> tuple[float, float]:
    """The test accuracy, and the seconds that training took."""
    train_images, test_images, train_labels, test_labels = data
    torch.manual_seed(0)
    network = Network(make_neuron(), steps).to(train_images.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    start = time.perf_counter()
    for _ in range(epochs):
        for batch in torch.randperm(len(train_images), device=train_images.device).split(BATCH):
            loss = nn.functional.cross_entropy(network(train_images[batch]), train_labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()
    loss.item()  # Waits for a GPU.
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return (network.eval()(test_images).argmax(1) == test_labels).float().mean().item(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=32, help="time steps for each image")
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    if min(options.steps, options.epochs) < 1:
        parser.error("--steps and --epochs must be at least 1")

    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(
        images.astype("float32") / 16, labels, test_size=0.25, random_state=0, stratify=labels
    )
    data = [torch.from_numpy(part).to(options.device) for part in parts]
    for name, neuron in (("tolva", LIF), ("torch loop", LoopLIF)):
        train(neuron, data, options.steps, 1)  # Warms up.
        accuracy, seconds = train(neuron, data, options.steps, options.epochs)
        print(f"{name:>10}: test accuracy {accuracy:.1%}, trained in {seconds:.2f} s on {options.device}")


if __name__ == "__main__":
    main()
