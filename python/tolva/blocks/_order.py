"""The order of a contraction of block tensors, from the blocks that really meet."""

import itertools
from collections.abc import Sequence
from typing import TypeAlias

from tolva.blocks._join import Labels, Node, cost_of, join

#: The two sets of operands that a step multiplies, each with a bit for each operand.
Split: TypeAlias = tuple[int, int]

#: Taking up a pair of blocks costs about as much as this many multiply-adds.
_PAIR_COST = 500
_MOST_EXACT_OPERANDS = {"greedy": 0, "auto": 7, "optimal": 12}


class Network:
    """The product of a set of operands has the same blocks in whatever order it is made."""

    def __init__(self, operands: Sequence[Node], output: Labels) -> None:
        self.count = len(operands)
        self._nodes = {1 << index: node for index, node in enumerate(operands)}
        self._output = output
        self._holders: dict[int, int] = {}
        for members, node in self._nodes.items():
            for label in node.labels:
                self._holders[label] = self._holders.get(label, 0) | members

    def kept(self, members: int, labels: Labels) -> Labels:
        """Those of the labels that are still needed once these operands have been multiplied."""
        distinct = dict.fromkeys(labels)
        return tuple(label for label in distinct if label in self._output or self._holders[label] & ~members)

    def multiply(self, left: int, right: int) -> None:
        if left | right not in self._nodes:
            x, y = self._nodes[left], self._nodes[right]
            self._nodes[left | right] = join((x, y), self.kept(left | right, x.labels + y.labels))[0]

    def touch(self, left: int, right: int) -> bool:
        return any(self._holders[label] & right for label in self._nodes[left].labels)

    def cost(self, left: int, right: int) -> int:
        pairs, multiply_adds = cost_of(self._nodes[left], self._nodes[right])
        return _PAIR_COST * pairs + multiply_adds


def find_order(network: Network, search: str, path: Sequence[Sequence[int]] | None) -> list[Split]:
    if path is not None:
        return _follow(path, network.count)
    if search == "none" or network.count < 3:
        return _follow([range(network.count)], network.count)
    splits, cost = _greedy(network)
    return (network.count <= _MOST_EXACT_OPERANDS[search] and _exact(network, cost)) or splits


def path_of(splits: Sequence[Split], count: int) -> list[tuple[int, ...]]:
    """In opt_einsum's form."""
    pending = [1 << index for index in range(count)]
    path: list[tuple[int, ...]] = []
    for split in splits:
        path.append(tuple(sorted(map(pending.index, split))))
        pending = [members for members in pending if members not in split] + [sum(split)]
    return path or [(0,)]


def _follow(path: Sequence[Sequence[int]], count: int) -> list[Split]:
    pending, splits = [1 << index for index in range(count)], []
    for step in path:
        if not step or len(set(step)) != len(step) or not all(0 <= place < len(pending) for place in step):
            raise ValueError(
                f"einsum: a step of the path must name distinct positions below {len(pending)}, "
                f"but is {tuple(step)}"
            )
        product = pending[step[0]]
        for place in step[1:]:
            splits.append((product, pending[place]))
            product |= pending[place]
        pending = [members for members in pending if not members & product] + [product]
    if len(pending) != 1:
        raise ValueError(f"einsum: the path must end with one tensor, but leaves {len(pending)}")
    return splits


def _greedy(network: Network) -> tuple[list[Split], int]:
    """Takes the cheapest step each time, and outer products last."""
    pending = [1 << index for index in range(network.count)]
    costs = {pair: network.cost(*pair) for pair in itertools.combinations(pending, 2) if network.touch(*pair)}
    splits, total = [], 0
    while len(pending) > 1:
        costs = costs or {pair: network.cost(*pair) for pair in itertools.pairwise(pending)}
        best = min(costs, key=costs.__getitem__)
        splits.append(best)
        total += costs[best]
        product = sum(best)
        pending = [members for members in pending if not members & product]
        if pending:
            network.multiply(*best)
        costs = {pair: cost for pair, cost in costs.items() if not sum(pair) & product}
        costs |= {(product, x): network.cost(product, x) for x in pending if network.touch(product, x)}
        pending.append(product)
    return splits, total


def _exact(network: Network, bound: int) -> list[Split]:
    """The best order without outer products, or none unless it costs less than `bound`."""
    everything = (1 << network.count) - 1
    costs = {1 << index: 0 for index in range(network.count)}
    best: dict[int, Split] = {}
    for members in range(3, everything + 1):
        left = members
        while (left := (left - 1) & members) > (right := members ^ left):
            if left not in costs or right not in costs or not network.touch(left, right):
                continue
            least, before = costs.get(members, bound), costs[left] + costs[right]
            if before < least and (cost := before + network.cost(left, right)) < least:
                costs[members], best[members] = cost, (right, left)
        if members in best and members != everything:
            network.multiply(*best[members])

    def steps(members: int) -> list[Split]:
        split = best.get(members)
        return [*steps(split[0]), *steps(split[1]), split] if split else []

    return steps(everything)
