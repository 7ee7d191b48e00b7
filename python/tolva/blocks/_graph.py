"""Writes the work on flat arrays down as one Op, so that a framework sees one call."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tolva._arrays import Array, apply_quickly, gather
from tolva._arrays.dtypes import HALF_TYPES
from tolva._core import Op
from tolva.blocks._structure import Place


class Side(NamedTuple):
    """A factor or the result of a product."""

    labels: Sequence[int]
    size: int
    places: Sequence[Place]


def product_op(sides: Sequence[Side], meetings: Iterable[Sequence[int]]) -> Op:
    """A meeting numbers a block of each side. The Op holds only the blocks that have work to do."""
    empty = [{n for n, place in enumerate(side.places) if 0 in place[1:]} for side in sides]
    if any(empty):
        meetings = [meeting for meeting in meetings if not any(map(set.__contains__, empty, meeting))]
    used: list[dict[int, int]] = [{} for _ in sides]
    numbers = [
        seen.setdefault(number, len(seen))
        for meeting in meetings
        for seen, number in zip(used, meeting, strict=True)
    ]
    return Op(
        "block_product",
        terms=[side.labels for side in sides],
        sizes=[side.size for side in sides],
        blocks=[[side.places[number] for number in seen] for side, seen in zip(sides, used, strict=True)],
        meetings=numbers,
    )


def copy_op(rank: int, source_size: int, sources: Sequence[Place], size: int, targets: Sequence[Place]) -> Op:
    """Takes each block to its place in another array, whose other elements are zero."""
    labels = list(range(rank))
    sides = Side(labels, source_size, sources), Side(labels, size, targets)
    return product_op(sides, ((number, number) for number in range(len(sources))))


def working_type(dtype: str) -> str:
    return "float32" if dtype in HALF_TYPES else dtype


class Graph:
    """Values are numbered: first the inputs, and then the results of each call."""

    def __init__(self, inputs: int) -> None:
        self._inputs = self._values = inputs
        self._steps: list[Op] = []
        self._operands: list[tuple[int, ...]] = []

    def call(self, op: Op, *operands: int, results: int = 1) -> int:
        """Gives the first result."""
        self._steps.append(op)
        self._operands.append(operands)
        self._values += results
        return self._values - results

    def cast(self, value: int, given: str, wanted: str) -> int:
        return value if given == wanted else self.call(Op("convert", dtype=wanted), value)

    def copy(self, op: Op, value: int, dtype: str) -> int:
        """For a `copy_op`, in any type."""
        wide = working_type(dtype)
        return self.cast(self.call(op, self.cast(value, dtype, wide)), wide, dtype)

    def reshape(self, value: int, *shape: int) -> int:
        return self.call(Op("reshape", shape=shape), value)

    def op(self, *outputs: int) -> Op:
        if self._operands == [tuple(range(self._inputs))] and outputs == (self._inputs,):
            return self._steps[0]
        return Op(
            "sequence", inputs=self._inputs, steps=self._steps, operands=self._operands, outputs=outputs
        )


def apply(operation: str, op: Op, *arrays: Array) -> Sequence[Array]:
    return apply_quickly(op, arrays, None, False, True) or gather(operation, arrays).apply(op)
