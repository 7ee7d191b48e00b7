"""The operands of a contraction, with their sections matched and the dense ones cut into blocks."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tolva.blocks._graph import Side
from tolva.blocks._join import Labels, Node, picker
from tolva.blocks._structure import Key, Sections, Structure, dense_places, merged_sections

#: An operand without its values. That of a dense array is its shape.
Outline: TypeAlias = Structure | tuple[int, ...]


def match_sections(
    terms: Sequence[Labels], outlines: Sequence[Outline], name_of: Callable[[int], str]
) -> dict[int, Sections]:
    """By label. One that only dense arrays have is a single section, named 0."""
    owners: dict[int, list[tuple[str, Structure, int]]] = {}
    for index, (term, outline) in enumerate(zip(terms, outlines, strict=True)):
        if isinstance(outline, Structure):
            for axis, label in enumerate(term):
                owners.setdefault(label, []).append((f"operand {index}", outline, axis))
    sections = {label: merged_sections("einsum", name_of(label), found) for label, found in owners.items()}
    for index, (term, outline) in enumerate(zip(terms, outlines, strict=True)):
        if not isinstance(outline, Structure):
            for label, extent in zip(term, outline, strict=True):
                if (total := sum(sections.setdefault(label, {0: extent}).values())) != extent:
                    raise ValueError(
                        f"einsum: {name_of(label)} has extent {extent} in operand {index}, "
                        f"but its sections add up to {total}"
                    )
    return sections


def cut_operands(
    terms: Sequence[Labels], outlines: Sequence[Outline], sections: dict[int, Sections]
) -> list[tuple[Node, Side]]:
    """The blocks of each operand, and where they lie."""
    cut = {
        index: _on_diagonals(term, outline, sections)
        for index, (term, outline) in enumerate(zip(terms, outlines, strict=True))
        if isinstance(outline, Structure)
    }
    sparse = [node for node, _ in cut.values()]
    for index, (term, outline) in enumerate(zip(terms, outlines, strict=True)):
        if not isinstance(outline, Structure):
            node = Node(term, _dense_keys(term, sparse), sections)
            cut[index] = node, Side(term, math.prod(outline), dense_places(node.keys, node.extents(term)))
    return [cut[index] for index in range(len(terms))]


def _on_diagonals(term: Labels, structure: Structure, sections: dict[int, Sections]) -> tuple[Node, Side]:
    """The blocks that have one name wherever a label repeats."""
    pick = picker(term, term)
    chosen = [number for number, key in enumerate(structure.keys) if pick(key) == key]
    node = Node(term, [structure.keys[number] for number in chosen], sections)
    return node, Side(term, structure.size, [structure.places[number] for number in chosen])


def _dense_keys(term: Labels, sparse: Sequence[Node]) -> list[Key]:
    """Only those that meet the block tensor which leaves the fewest."""

    def restriction(node: Node) -> tuple[int, Labels, list[Key], Labels]:
        shared = tuple(label for label in dict.fromkeys(term) if label in node.labels)
        others = tuple(label for label in dict.fromkeys(term) if label not in shared)
        keys = list(dict.fromkeys(map(picker(node.labels, shared), node.keys)))
        return len(keys) * math.prod(map(len, node.extents(others))), shared, keys, others

    _, shared, keys, others = min(map(restriction, sparse), key=lambda found: found[0])
    pick, names = picker(shared + others, term), sparse[0].extents(others)
    return [pick(key + rest) for key in keys for rest in itertools.product(*names)]
