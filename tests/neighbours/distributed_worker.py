"""Run by torchrun on two processes. Each check compares with the same computation in one process."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing import assert_close

import tolva

R, P = Replicate(), Partial()


def distribute(tensor, mesh, placement):
    if placement == P:
        share = tensor.detach() * (0.25, 0.75)[dist.get_rank()]
        return DTensor.from_local(share, mesh, [P]).requires_grad_()
    return distribute_tensor(tensor.detach(), mesh, [placement]).requires_grad_()


def compare(mesh, function, tensors, placements):
    """Gives the results' placements, and how many collectives the forward and backward passes took."""
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    expected = function(*tensors)
    weights = [torch.randn_like(result) for result in expected]
    expected_gradients = torch.autograd.grad(expected, tensors, weights)

    operands = [distribute(t, mesh, placement) for t, placement in zip(tensors, placements, strict=True)]
    with CommDebugMode() as forward:
        results = function(*operands)
    found = [result.placements[0] for result in results]
    weights = [distribute(w, mesh, R if p == P else p).detach() for w, p in zip(weights, found, strict=True)]
    with CommDebugMode() as backward:
        gradients = torch.autograd.grad(results, operands, weights)
    assert_close(
        [tensor.full_tensor() for tensor in [*results, *gradients]], [*expected, *expected_gradients]
    )
    return found, forward.get_total_counts() + backward.get_total_counts()


def contraction(equation):
    return lambda *operands: [tolva.einsum(equation, *operands)]


def check_einsum(mesh):
    # The extents do not divide evenly.
    a, b = torch.randn(5, 3, 7), torch.randn(5, 7, 4)
    for placements, result in [
        ((Shard(0), Shard(0)), Shard(1)),
        ((Shard(0), R), Shard(1)),
        ((Shard(1), R), Shard(2)),
        ((Shard(2), Shard(1)), P),
        ((P, R), P),
        ((R, R), R),
    ]:
        assert compare(mesh, contraction("bik,bkj->jbi"), [a, b], placements) == ([result], 0), placements
    assert compare(mesh, contraction("bik,bkj->bij"), [a, b[:1]], (Shard(0), R)) == ([Shard(0)], 0)
    assert compare(mesh, contraction("bik,bkj,blj->bil"), [a, b, b], [Shard(0)] * 3) == ([Shard(0)], 0)
    assert compare(mesh, lambda a: [tolva.einsum("bik,->ki", a, 2.0)], [a], [Shard(1)]) == ([Shard(1)], 0)

    square = torch.randn(3, 3, dtype=torch.complex128)
    for equation, *placements in itertools.product(
        ["ik,kj->ij", "ii,ij->jj", "ij,kl->k"], *[[R, P, Shard(0), Shard(1)]] * 2
    ):
        compare(mesh, contraction(equation), [square, square.T], placements)

    try:
        tolva.einsum("bik,bkj", distribute(a, mesh, R), b)
    except TypeError as error:
        message = str(error)
    assert "operand 1 is a plain tensor" in message


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    mesh = init_device_mesh("cpu", (2,))
    check_einsum(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
