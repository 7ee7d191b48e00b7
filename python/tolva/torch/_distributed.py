"""DTensors. Each process computes on its own shard, and data move only where the placements force it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tolva._einsum.equation import Terms, result_shape


def contract(terms: Terms, operands: Sequence[Tensor], contract_shards: Callable[..., Tensor]) -> DTensor:
    """The forward pass alone: each gradient is again a contraction of DTensors."""
    mesh = next(operand.device_mesh for operand in operands if isinstance(operand, DTensor))
    tensors = [_on_mesh("einsum", operand, mesh, index) for index, operand in enumerate(operands)]
    shape = result_shape(terms.text, [tensor.shape for tensor in tensors])
    # For each axis of the mesh: the operands' placements, and then the result's.
    choices = [_choose(terms, tensors, axis) for axis in range(mesh.ndim)]
    *inputs, output = zip(*choices, strict=True)
    shards = [
        t.redistribute(mesh, placements).to_local() for t, placements in zip(tensors, inputs, strict=True)
    ]
    return _join(contract_shards(*shards), mesh, output, shape)


def _join(shard: Tensor, mesh: Any, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return DTensor.from_local(shard.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides)


def _on_mesh(operation: str, operand: Tensor, mesh: Any, index: int) -> DTensor:
    if not isinstance(operand, DTensor):
        if operand.ndim > 0:
            raise TypeError(
                f"{operation}: operand {index} is a plain tensor, but with DTensors all must be DTensors"
            )
        return DTensor.from_local(operand, mesh, [Replicate()] * mesh.ndim)
    if operand.device_mesh != mesh:
        raise ValueError(
            f"{operation}: DTensors must share a mesh, but operand {index} is on {operand.device_mesh}"
        )
    return operand


def _choose(terms: Terms, tensors: Sequence[DTensor], axis: int) -> list[Placement]:
    """The way to split the work along one axis of the mesh that moves the fewest elements."""
    given = [tensor.placements[axis] for tensor in tensors]
    sharded = [term[p.dim] for term, p in zip(terms.inputs, given, strict=True) if type(p) is Shard]
    ways = []
    # A label of the result comes first, since a partial sum has yet to be reduced.
    for label in sorted(dict.fromkeys(sharded), key=lambda label: label not in terms.output):
        modes = [
            [mode for mode, own in enumerate(term) if own == label and tensor.shape[mode] != 1]
            for term, tensor in zip(terms.inputs, tensors, strict=True)
        ]
        if max(map(len, modes)) == 1 and terms.output.count(label) <= 1:
            result = Shard(terms.output.index(label)) if label in terms.output else Partial()
            ways.append([*(Shard(own[0]) if own else Replicate() for own in modes), result])
    # A contraction is linear in each operand, so one of them may stay a partial sum.
    for index, placement in enumerate(given):
        if type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            ways.append([*(placement if i == index else Replicate() for i in range(len(given))), placement])
    ways.append([Replicate()] * (len(given) + 1))

    def moved(way: list[Placement]) -> int:
        changes = zip(tensors, given, way, strict=False)
        return sum(tensor.numel() for tensor, old, new in changes if old != new and not old.is_replicate())

    return min(ways, key=moved)


def map_over_batch(
    operation: str,
    function: Callable[[list[Any]], Sequence[Any]],
    operands: Sequence[Any],
    batch: Sequence[int],
) -> tuple[Any, ...]:
    """Applies a differentiable function to each process's part of the batch. Operands may be None."""
    first = next(operand for operand in operands if isinstance(operand, DTensor))
    mesh = first.device_mesh

    def placement(given: Placement) -> Placement:
        if given.is_replicate() or (type(given) is Shard and given.dim < len(batch)):
            return given
        return Shard(0) if batch else Replicate()

    placements = [placement(given) for given in first.placements]
    shards = []
    for index, operand in enumerate(operands):
        if operand is not None:
            if tuple(operand.shape[: len(batch)]) != tuple(batch):
                raise ValueError(
                    f"{operation}: the batch is {tuple(batch)}, but operand {index} is {operand.shape}"
                )
            operand = _on_mesh(operation, operand, mesh, index).redistribute(mesh, placements).to_local()
        shards.append(operand)
    return tuple(
        result if result is None else _join(result, mesh, placements, (*batch, *result.shape[len(batch) :]))
        for result in function(shards)
    )
