"""Which blocks of two tensors meet, and what that costs. The work is linear in the blocks and the pairs."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tolva.blocks._structure import Key, Sections, shape_of

Labels: TypeAlias = tuple[int, ...]


class Cost(NamedTuple):
    pairs: int
    multiply_adds: int


def picker(labels: Labels, wanted: Sequence[int]) -> Callable[[Key], Key]:
    """From a key for `labels` to one for those that are `wanted`."""
    axes = [labels.index(label) for label in wanted]
    if len(axes) > 1:
        return operator.itemgetter(*axes)
    return operator.itemgetter(slice(axes[0], axes[0] + 1) if axes else slice(0))


class Node:
    """The blocks of an operand or of an intermediate. Where a label repeats, so does its name in each key."""

    def __init__(self, labels: Labels, keys: Sequence[Key], sections: Mapping[int, Sections]) -> None:
        self.labels, self.keys, self.sections = labels, keys, sections
        self._totals: dict[Labels, dict[Key, list[int]]] = {}

    def extents(self, labels: Sequence[int]) -> list[Sections]:
        return [self.sections[label] for label in labels]

    def totals(self, shared: Labels) -> dict[Key, list[int]]:
        """For each key of the `shared` labels, its blocks and their elements along the other labels."""
        if shared not in self._totals:
            others = [label for label in dict.fromkeys(self.labels) if label not in shared]
            pick, pick_others = picker(self.labels, shared), picker(self.labels, others)
            extents, totals = self.extents(others), dict[Key, list[int]]()
            for key in self.keys:
                total = totals.setdefault(pick(key), [0, 0])
                total[0] += 1
                total[1] += math.prod(map(operator.getitem, extents, pick_others(key)))
            self._totals[shared] = totals
        return self._totals[shared]


def shared_labels(x: Node, y: Node) -> Labels:
    return tuple(sorted(set(x.labels).intersection(y.labels)))


def cost_of(x: Node, y: Node) -> Cost:
    """Without listing the pairs."""
    shared = shared_labels(x, y)
    extents, theirs = x.extents(shared), y.totals(shared)
    pairs = multiply_adds = 0
    for key, (count, elements) in x.totals(shared).items():
        if other := theirs.get(key):
            pairs += count * other[0]
            multiply_adds += elements * other[1] * math.prod(shape_of(key, extents))
    return Cost(pairs, multiply_adds)


def join(factors: Sequence[Node], labels: Labels) -> tuple[Node, list[tuple[int, ...]]]:
    """The product of one or two factors. And each meeting, as the numbers of its blocks in all of them."""
    numbers: dict[Key, int] = {}
    meetings: list[tuple[int, ...]]
    x, y = factors[0], factors[-1]
    if len(factors) == 1:
        pick = picker(x.labels, labels)
        meetings = [(i, numbers.setdefault(pick(key), len(numbers))) for i, key in enumerate(x.keys)]
    else:
        shared = shared_labels(x, y)
        of_x, of_y = picker(x.labels, shared), picker(y.labels, shared)
        pick = picker(x.labels + y.labels, labels)
        partners: dict[Key, list[tuple[int, Key]]] = {}
        for j, key in enumerate(y.keys):
            partners.setdefault(of_y(key), []).append((j, key))
        meetings = [
            (i, j, numbers.setdefault(pick(key + other), len(numbers)))
            for i, key in enumerate(x.keys)
            for j, other in partners.get(of_x(key), ())
        ]
    return Node(labels, list(numbers), x.sections), meetings
