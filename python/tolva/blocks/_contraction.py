"""From an equation and the structures of its operands to one Op on their flat arrays."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tolva._core import Op
from tolva.blocks._graph import Graph, Side, product_op, working_type
from tolva.blocks._join import Labels, Node, join, picker
from tolva.blocks._operands import Outline, cut_operands, match_sections
from tolva.blocks._order import Network, find_order, path_of
from tolva.blocks._structure import Structure, packed_places, shape_of, size_of

#: A label whose sections are all shorter than this cannot fill a vector.
_LEAST_INNER_EXTENT = 8


class StepSummary(NamedTuple):
    terms: tuple[Labels, ...]
    pairs: int
    blocks: int
    multiply_adds: int


class Contraction(NamedTuple):
    op: Op
    #: The same, but it leaves the result of a half type in float32.
    unrounded: Op
    dtype: str
    #: None if no label is left, and the result is an array.
    structure: Structure | None
    path: list[tuple[int, ...]]
    steps: list[StepSummary]


class _Step(NamedTuple):
    #: Each is a set of operands, with a bit for each.
    factors: tuple[int, ...]
    product: int
    meetings: list[tuple[int, ...]]


def plan_contraction(
    terms: Sequence[Labels],
    output: Labels,
    name_of: Callable[[int], str],
    outlines: Sequence[Outline],
    types: Sequence[str],
    dtype: str,
    search: str,
    path: Sequence[Sequence[int]] | None,
) -> Contraction:
    sections = match_sections(terms, outlines, name_of)
    operands = cut_operands(terms, outlines, sections)
    nodes = {1 << index: node for index, (node, _) in enumerate(operands)}
    sides = {1 << index: side for index, (_, side) in enumerate(operands)}
    network = Network(list(nodes.values()), output)
    splits = find_order(network, search, path)

    # The result has a bit of its own, which tells it from a lone operand.
    result = 1 << len(terms)
    steps = []
    for number, factors in enumerate(splits or [(1,)], 1):
        inputs, product = [nodes[factor] for factor in factors], sum(factors)
        if number >= len(splits):
            product, labels = result, output
        else:
            labels = _layout(inputs, network.kept(product, inputs[0].labels + inputs[-1].labels))
        nodes[product], meetings = join(inputs, labels)
        steps.append(_Step(factors, product, meetings))

    structure = Structure(nodes[result].extents(output), nodes[result].keys if output else [()])
    places = dict(zip(structure.keys, structure.places, strict=True))
    sides[result] = Side(output, structure.size, [places[key] for key in nodes[result].keys])
    _place_intermediates(steps, nodes, sides)

    graph, wide = Graph(len(terms)), working_type(dtype)
    values = {}
    for index, outline in enumerate(outlines):
        value = graph.cast(index, types[index], wide)
        values[1 << index] = (
            value if isinstance(outline, Structure) else graph.reshape(value, math.prod(outline))
        )
    for factors, product, meetings in steps:
        op = product_op([sides[members] for members in (*factors, product)], meetings)
        values[product] = graph.call(op, *(values[factor] for factor in factors))
    value = values[result] if output else graph.reshape(values[result])
    unrounded = graph.op(value)
    return Contraction(
        unrounded if dtype == wide else graph.op(graph.cast(value, wide, dtype)),
        unrounded,
        dtype,
        structure if output else None,
        path_of(splits, len(terms)),
        [_summary(step, nodes) for step in steps],
    )


def _layout(factors: Sequence[Node], kept: Labels) -> Labels:
    """Short labels go outermost. The innermost is, if it can be, the innermost of a factor."""
    x, y = factors
    sections = x.sections
    is_long = {
        label: max(sections[label].values(), default=0) >= _LEAST_INNER_EXTENT
        for label in x.labels + y.labels
    }
    if next((label for label in reversed(y.labels) if is_long[label]), None) not in kept:
        x, y = y, x
    labels = [label for label in x.labels if label not in y.labels] + list(y.labels)
    return tuple(sorted((label for label in dict.fromkeys(labels) if label in kept), key=is_long.__getitem__))


def _place_intermediates(steps: list[_Step], nodes: dict[int, Node], sides: dict[int, Side]) -> None:
    """From the last step back. A block that no later step reads is neither stored nor computed."""
    by_product = {step.product: step for step in steps}
    for step in reversed(steps):
        for position, factor in enumerate(step.factors):
            if factor not in by_product:
                continue
            node, made = nodes[factor], by_product[factor].meetings
            read = {meeting[position] for meeting in step.meetings}
            made[:] = [meeting for meeting in made if meeting[-1] in read]
            extents = node.extents(node.labels)
            places = packed_places(
                shape_of(key, extents) if number in read else (0,) for number, key in enumerate(node.keys)
            )
            sides[factor] = Side(node.labels, size_of(places), places)


def _summary(step: _Step, nodes: dict[int, Node]) -> StepSummary:
    x, y = nodes[step.factors[0]], nodes[step.factors[-1]]

    def sizes(node: Node, labels: Sequence[int]) -> list[int]:
        pick, extents = picker(node.labels, labels), node.extents(labels)
        return [math.prod(shape_of(pick(key), extents)) for key in node.keys]

    own = sizes(x, list(dict.fromkeys(x.labels)))
    further = sizes(y, [label for label in dict.fromkeys(y.labels) if label not in x.labels])
    return StepSummary(
        tuple(nodes[members].labels for members in (*step.factors, step.product)),
        len(step.meetings),
        len({meeting[-1] for meeting in step.meetings}),
        sum(own[meeting[0]] * further[meeting[-2]] for meeting in step.meetings),
    )
