"""The Ops behind a block tensor's methods."""

import functools
import math

from tolva._arrays.dtypes import COMPLEX, KINDS
from tolva._core import Op
from tolva.blocks._graph import Graph, copy_op
from tolva.blocks._structure import Structure, dense_places, merged_sections

_REAL_TYPES = {"complex64": "float32", "complex128": "float64"}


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
    """Squares are summed in double precision, where those of the narrower types cannot overflow."""
    graph = Graph(1)
    is_complex = KINDS[dtype] == COMPLEX
    wide = graph.cast(0, dtype, "complex128" if is_complex else "float64")
    square = graph.call(Op("einsum", equation="i,i->"), graph.call(Op("conj"), wide), wide)
    if is_complex:
        square = graph.call(Op("component"), square)
    root = graph.call(Op("elementwise", source="y = sqrt(x);", inputs=["x"], outputs=["y"]), square)
    return graph.op(graph.cast(root, "float64", _REAL_TYPES.get(dtype, dtype)))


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
