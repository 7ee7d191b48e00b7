"""A tensor-parallel MLP on DTensors: `torchrun --nproc-per-node 2 examples/distributed.py`."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import tolva


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    x, up, down = torch.randn(8, 32, 64), torch.randn(64, 256) / 8, torch.randn(256, 64) / 16
    expected = (x @ up).relu() @ down

    # Each process holds a part of the hidden label h, in both weights.
    x = distribute_tensor(x, mesh, [Replicate()])
    up = distribute_tensor(up.requires_grad_(), mesh, [Shard(1)])
    down = distribute_tensor(down.requires_grad_(), mesh, [Shard(0)])
    hidden = tolva.einsum("btd,dh->bth", x, up).relu()
    y = tolva.einsum("bth,hd->btd", hidden, down)
    whole = y.full_tensor()  # The only communication: the partial sums are added up.
    whole.square().mean().backward()

    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=1e-4)
    if dist.get_rank() == 0:
        print(f"hidden: {hidden.placements}; result: {y.placements}")
        print(f"gradients: {up.grad.placements} and {down.grad.placements}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
