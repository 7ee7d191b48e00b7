"""Block tensors from their blocks."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tolva._arrays import Array, gather
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._arrays.tracing import outside_graphs
from tolva.blocks._structure import Key, Sections, Structure, in_order
from tolva.blocks._tensor import Tensor


@outside_graphs
def tensor(blocks: Mapping[Key, Array], sections: Sequence[Mapping[Any, int]] | None = None) -> Tensor:
    """A block tensor with a copy of these blocks. Those that are not listed are zero.

    Args:
        blocks: Floating or complex arrays of one library and one device. A key is a tuple that names one
            section of each mode, with any values that sort.
        sections: For each mode, a dict from names to extents. It may name sections that hold no block, and
            need not name the others.
    """
    if not isinstance(blocks, Mapping):
        raise TypeError(f"tensor: blocks must be a dict from keys to arrays, not {type(blocks).__name__}")
    for key, block in blocks.items():
        if not isinstance(key, tuple):
            raise TypeError(f"tensor: a key must be a tuple with a name for each mode, but one is {key!r}")
        if block is None:
            raise TypeError(f"tensor: block {key} must be an array, but is None")
    if sections is None and not blocks:
        raise ValueError("tensor: without any block, sections must be given")
    modes = [{} for _ in next(iter(blocks))] if sections is None else _read_sections(sections)
    if not blocks:
        return Tensor(_structure_of(modes, {}), np.zeros(0))

    call = gather("tensor", blocks.values(), names=[f"block {key}" for key in blocks])
    arrays, library = dict(zip(blocks, call.operands, strict=True)), call.library
    if KINDS[call.dtype] < FLOATING:
        raise TypeError(
            f"tensor: blocks must be floating or complex, but block {next(iter(blocks))} is {call.dtype}"
        )
    structure = _structure_of(modes, arrays)
    ordered = (arrays[key] for key in structure.keys)
    typed = (x if library.dtype(x) == call.dtype else library.cast(x, call.dtype) for x in ordered)
    return Tensor(structure, library.concatenate([library.reshape(x, (-1,)) for x in typed]))


def _read_sections(sections: Any) -> list[Sections]:
    if not isinstance(sections, Sequence) or not all(isinstance(mode, Mapping) for mode in sections):
        raise TypeError("tensor: sections must be a sequence with a dict from names to extents for each mode")
    for axis, mode in enumerate(sections):
        for name, extent in mode.items():
            if not (isinstance(extent, numbers.Integral) and 0 <= int(extent) < 2**63):
                raise ValueError(
                    f"tensor: the extent of section {name!r} of mode {axis} must be an integer of 0 or more "
                    f"that fits int64, but is {extent!r}"
                )
    return [{name: int(extent) for name, extent in mode.items()} for mode in sections]


def _structure_of(modes: list[Sections], arrays: dict[Key, Array]) -> Structure:
    """Adds the blocks' sections to `modes`."""
    for key, array in arrays.items():
        shape = tuple(array.shape)
        if not len(key) == len(shape) == len(modes):
            raise ValueError(
                f"tensor: block {key} has a key of length {len(key)} and shape {shape}, "
                f"but the tensor has {len(modes)} modes"
            )
        if None in shape:
            raise ValueError(f"tensor: the shape of block {key} must be known, but is {shape}")
        for axis, (mode, name, extent) in enumerate(zip(modes, key, shape, strict=True)):
            if mode.setdefault(name, int(extent)) != extent:
                first = next(other for other in arrays if other[axis] == name)
                raise ValueError(
                    f"tensor: section {name!r} of mode {axis} has extent {extent} in block {key} "
                    f"but {mode[name]} in {'sections' if first == key else f'block {first}'}"
                )
    return Structure((in_order("tensor", f"mode {axis}", mode) for axis, mode in enumerate(modes)), arrays)
