"""All of a block tensor but its values."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

#: The name of a section for each mode.
Key: TypeAlias = tuple[Any, ...]
#: The extents of a mode's sections, by name.
Sections: TypeAlias = dict[Any, int]
#: Where a block lies in a flat array: its offset, its extents and, unless it is row-major, its strides.
Place: TypeAlias = tuple[int, ...]

_PLAIN_TYPES: dict[type, type] = {np.int64: int, np.float64: float, np.str_: str}


class Structure:
    """The blocks lie one after the other in the order of their keys, and each is row-major. Immutable."""

    def __init__(self, sections: Iterable[Sections], keys: Iterable[Key]) -> None:
        """Each mode's `sections` must be in order."""
        self.sections = tuple(sections)
        self.keys = tuple(sorted(keys))
        self.places = packed_places(shape_of(key, self.sections) for key in self.keys)
        self.size = size_of(self.places)
        self.shape = tuple(sum(mode.values()) for mode in self.sections)

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.keys, self.shape, self.size))

    @functools.cached_property
    def _name_types(self) -> list[Any]:
        """Names such as 1 and 1.0 are equal, but no cache may give one back for the other."""
        return [list(map(_type_of, mode)) for mode in self.sections]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Structure)
            and (self.keys, self.sections, self._name_types)
            == (other.keys, other.sections, other._name_types)
        )

    def __repr__(self) -> str:
        return f"{len(self.keys)} blocks in shape {self.shape}"

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a name may differ in the next process.
        return Structure, (self.sections, self.keys)


def _type_of(name: Any) -> Any:
    if isinstance(name, tuple):
        return type(name), *map(_type_of, name)
    return _PLAIN_TYPES.get(type(name), type(name))


def shape_of(key: Key, sections: Sequence[Sections]) -> tuple[int, ...]:
    return tuple(map(operator.getitem, sections, key))


def packed_places(shapes: Iterable[tuple[int, ...]]) -> list[Place]:
    places, offset = [], 0
    for shape in shapes:
        places.append((offset, *shape))
        offset += math.prod(shape)
    return places


def size_of(packed: Sequence[Place]) -> int:
    return packed[-1][0] + math.prod(packed[-1][1:]) if packed else 0


def row_major_strides(shape: Sequence[int], innermost: int = 1) -> tuple[int, ...]:
    return tuple(innermost * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def starts_of(extents: Mapping[Any, int]) -> dict[Any, int]:
    return dict(zip(extents, itertools.accumulate(extents.values(), initial=0), strict=False))


def dense_places(keys: Iterable[Key], sections: Sequence[Sections]) -> list[Place]:
    """Where the blocks lie in the row-major array of all the sections."""
    strides = row_major_strides([sum(mode.values()) for mode in sections])
    starts = [starts_of(mode) for mode in sections]
    return [
        (sum(map(operator.mul, shape_of(key, starts), strides)), *shape_of(key, sections), *strides)
        for key in keys
    ]


def in_order(operation: str, mode: str, sections: Sections) -> Sections:
    try:
        names = sorted(sections)
        # Sets and NaN compare without an error, but have no order.
        if not all(map(operator.lt, names, names[1:])):
            raise TypeError("some are neither less nor greater than others")
    except TypeError as error:
        raise TypeError(f"{operation}: the names of the sections of {mode} must sort: {error}") from None
    return {name: sections[name] for name in names}


def merged_sections(operation: str, mode: str, owners: Sequence[tuple[str, Structure, int]]) -> Sections:
    """The sections of modes that are matched. Each owner has a name, and the number of its mode."""
    merged: Sections = {}
    for owner, structure, axis in owners:
        for name, extent in structure.sections[axis].items():
            if merged.setdefault(name, extent) != extent:
                first = next(item for item in owners if name in item[1].sections[item[2]])
                raise ValueError(
                    f"{operation}: section {name!r} of {mode} has extent {merged[name]} in "
                    f"{_holder(name, *first)} but {extent} in {_holder(name, owner, structure, axis)}"
                )
    return in_order(operation, mode, merged)


def _holder(name: Any, owner: str, structure: Structure, axis: int) -> str:
    return next((f"block {key} of {owner}" for key in structure.keys if key[axis] == name), owner)
