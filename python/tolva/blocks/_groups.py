"""A block tensor as a matrix, which falls apart into groups of blocks that share no row and no column."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tolva._core import Op
from tolva.blocks._graph import Graph, copy_op
from tolva.blocks._structure import Key, Place, Sections, Structure, shape_of, starts_of


class Group(NamedTuple):
    #: The extents of its row keys and of its column keys, in order.
    rows: dict[Key, int]
    columns: dict[Key, int]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.rows.values()), sum(self.columns.values())


class Grouping:
    """Groups are numbered in the order of their first row keys. Their matrices are stored by shape instead,
    so that equal ones form a stack."""

    def __init__(self, structure: Structure, left: int) -> None:
        self._structure, self._left = structure, left
        self.groups = _find_groups(structure, left)
        self._shapes = [group.shape for group in self.groups]
        self._stored = sorted(range(len(self.groups)), key=self._shapes.__getitem__)
        self.ranks = [min(shape) for shape in self._shapes]

    def _starts(self, sizes: Sequence[int]) -> dict[int, int]:
        return starts_of({number: sizes[number] for number in self._stored})

    @functools.cached_property
    def value_starts(self) -> dict[int, int]:
        """Where each group's singular values are."""
        return self._starts(self.ranks)

    def decompose(self, graph: Graph, value: int, of: Op, results: int) -> int:
        """Gives the first of the flat results."""
        sizes = [rows * columns for rows, columns in self._shapes]
        starts = self._starts(sizes)
        row_starts, column_starts = {}, {}
        for number, (group, (_, width)) in enumerate(zip(self.groups, self._shapes, strict=True)):
            for key, row in starts_of(group.rows).items():
                row_starts[key] = starts[number] + row * width, group.rows[key], width
            for key, column in starts_of(group.columns).items():
                column_starts[key] = column, group.columns[key]
        sources: list[Place] = []
        targets: list[Place] = []
        for key, (offset, *shape) in zip(self._structure.keys, self._structure.places, strict=True):
            if 0 not in shape:
                start, rows, width = row_starts[key[: self._left]]
                column, columns = column_starts[key[self._left :]]
                sources.append((offset, rows, columns))
                targets.append((start + column, rows, columns, width, 1))
        matrices = graph.call(copy_op(2, self._structure.size, sources, sum(sizes), targets), value)
        runs = itertools.groupby(self._stored, self._shapes.__getitem__)
        stacks = [(len(list(run)), *shape) for shape, run in runs] or [(0, 1, 1)]
        return graph.call(Op("each_matrix", of=of, stacks=stacks), matrices, results=results)

    # Each of these gives a factor's structure, and the Op that cuts its blocks out of a flat result. For each
    # group that gets a new section, `kept` has its name and its extent, in the order of the names.

    def left_factor(self, kept: dict[int, tuple[Any, int]]) -> tuple[Structure, Op]:
        sizes = [rows * rank for (rows, _), rank in zip(self._shapes, self.ranks, strict=True)]
        starts, sources = self._starts(sizes), {}
        for number, (name, count) in kept.items():
            rows, rank = self.groups[number].rows, self.ranks[number]
            for key, row in starts_of(rows).items():
                sources[(*key, name)] = starts[number] + row * rank, rows[key], count, rank, 1
        return _cut_out([*self._structure.sections[: self._left], dict(kept.values())], sum(sizes), sources)

    def right_factor(self, kept: dict[int, tuple[Any, int]]) -> tuple[Structure, Op]:
        sizes = [rank * columns for (_, columns), rank in zip(self._shapes, self.ranks, strict=True)]
        starts, sources = self._starts(sizes), {}
        for number, (name, count) in kept.items():
            columns, width = self.groups[number].columns, self._shapes[number][1]
            for key, column in starts_of(columns).items():
                sources[(name, *key)] = starts[number] + column, count, columns[key], width, 1
        return _cut_out([dict(kept.values()), *self._structure.sections[self._left :]], sum(sizes), sources)

    def values(self, kept: dict[int, tuple[Any, int]]) -> tuple[Structure, Op]:
        sources = {(name,): (self.value_starts[number], 1, count) for number, (name, count) in kept.items()}
        return _cut_out([dict(kept.values())], sum(self.ranks), sources)


def _cut_out(sections: Sequence[Sections], size: int, matrices: dict[Key, Any]) -> tuple[Structure, Op]:
    structure = Structure(sections, matrices)
    sources = [matrices[key] for key in structure.keys]
    targets = [(place[0], *source[1:3]) for place, source in zip(structure.places, sources, strict=True)]
    return structure, copy_op(2, size, sources, structure.size, targets)


def _find_groups(structure: Structure, left: int) -> list[Group]:
    """Blocks without elements tie nothing together."""
    columns_of: dict[Key, list[Key]] = {}
    rows_of: dict[Key, list[Key]] = {}
    for key, place in zip(structure.keys, structure.places, strict=True):
        if 0 not in place[1:]:
            columns_of.setdefault(key[:left], []).append(key[left:])
            rows_of.setdefault(key[left:], []).append(key[:left])

    def extents(keys: list[Key], sections: Sequence[Sections]) -> dict[Key, int]:
        return {key: math.prod(shape_of(key, sections)) for key in sorted(keys)}

    groups = []
    for first in list(columns_of):
        rows, columns, pending = [], [], [first]
        while pending:
            if (row := pending.pop()) in columns_of:
                rows.append(row)
                found = [column for column in columns_of.pop(row) if column in rows_of]
                columns += found
                pending += [other for column in found for other in rows_of.pop(column)]
        if rows:
            groups.append(
                Group(extents(rows, structure.sections[:left]), extents(columns, structure.sections[left:]))
            )
    return groups
