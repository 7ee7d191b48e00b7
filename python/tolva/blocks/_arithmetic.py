"""The Ops behind a block tensor's methods."""

import functools
import math
import sys

from tolva._core import Op
from tolva.blocks._graph import Graph, copy_op
from tolva.blocks._structure import Structure, dense_places, merged_sections

_REAL_TYPES = {"complex64": "float32", "complex128": "float64"}
#: The gradient at zero is zero, as in torch.
_ROOT = "x == 0 ? 0 : sqrt(x)"
#: From the plain sum of squares, a power of two that brings it into range. Gradients are divided by it, so it
#: is mild wherever the squared norm is a number.
_SCALE = f"x > {sys.float_info.max} ? {2.0**-600} : x == 0 ? {2.0**600} : x < 1e-280 ? {2.0**100} : 1"


@functools.lru_cache(maxsize=64)
def dense_op(structure: Structure, dtype: str) -> Op:
    if (size := math.prod(structure.shape)) >= 2**60:
        raise MemoryError(f"to_dense: an array of shape {structure.shape} is too large for any memory")
    places = dense_places(structure.keys, structure.sections)
    graph = Graph(1)
    flat = graph.copy(copy_op(len(structure.shape), structure.size, structure.places, size, places), 0, dtype)
    return graph.op(graph.reshape(flat, *structure.shape))


@functools.cache
def norm_op(dtype: str) -> Op:
    """Squares are summed in double precision, where only those of its own values need scaling."""
    graph, real = Graph(1), _REAL_TYPES.get(dtype, dtype)

    def formula(source: str, **values: int) -> int:
        op = Op("elementwise", source=f"y = {source};", inputs=list(values), outputs=["y"])
        return graph.call(op, *values.values())

    def sum_of_squares(parts: list[int]) -> int:
        sums = [graph.call(Op("einsum", equation="i,i->"), part, part) for part in parts]
        return graph.call(Op("add"), *sums) if len(sums) > 1 else sums[0]

    parts = [0]
    if real != dtype:
        parts = [graph.call(Op("component", imaginary=imaginary), 0) for imaginary in (False, True)]
    parts = [graph.cast(part, real, "float64") for part in parts]
    if real != "float64":
        return graph.op(graph.cast(formula(_ROOT, x=sum_of_squares(parts)), "float64", real))
    scale = formula(_SCALE, x=graph.call(Op("stop_gradient"), sum_of_squares(parts)))
    square = sum_of_squares([formula("x * scale", x=part, scale=scale) for part in parts])
    return graph.op(formula(f"({_ROOT}) / scale", x=square, scale=scale))


@functools.lru_cache(maxsize=256)
def sum_op(
    operation: str, left: Structure, right: Structure, types: tuple[str, str], dtype: str
) -> tuple[Op, Structure]:
    """The Op that adds or subtracts, and the structure of its result."""
    if (rank := len(left.shape)) != len(right.shape):
        raise ValueError(
            f"{operation}: the tensors must have one rank, but have {rank} and {len(right.shape)}"
        )
    union = left
    if left != right:
        sections = [
            merged_sections(operation, f"mode {axis}", [("the left", left, axis), ("the right", right, axis)])
            for axis in range(rank)
        ]
        union = Structure(sections, {*left.keys, *right.keys})
    places = dict(zip(union.keys, union.places, strict=True))
    graph, terms = Graph(2), []
    for index, part in enumerate((left, right)):
        value = graph.cast(index, types[index], dtype)
        if part.size != union.size:
            spread = copy_op(rank, part.size, part.places, union.size, [places[key] for key in part.keys])
            value = graph.copy(spread, value, dtype)
        terms.append(value)
    return graph.op(graph.call(Op("add", subtract=operation == "subtract"), *terms)), union
