"""The derivative of a contraction, for any framework.

A contraction is linear in each operand. So an operand's gradient is the contraction of the result's gradient
with the conjugates of the other operands, into that operand's labels.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tolva._arrays import Array
from tolva._arrays.library import DEFAULT_CONTEXT
from tolva._core import View
from tolva._core import einsum as native
from tolva._einsum.equation import Terms, parse
from tolva._einsum.options import Options, Path, to_native


class Framework(NamedTuple):
    """The differentiable operations that the rule is made of."""

    contract: Callable[[Terms, Sequence[Array]], Array]
    conjugate: Callable[[Array], Array]
    add_axis: Callable[[Array, int], Array]
    broadcast: Callable[[Array, Sequence[Any]], Array]


def gradient(
    framework: Framework,
    terms: Terms,
    operands: Sequence[Array],
    shape: Sequence[Any],
    index: int,
    result_gradient: Array,
) -> Array:
    """The gradient of operand `index`, which has `shape`. That operand itself is not used."""
    term = terms.inputs[index]
    others = [i for i in range(len(operands)) if i != index]
    inputs = (terms.output, *(terms.inputs[i] for i in others))
    extents = dict(zip(term, shape, strict=True))
    elsewhere = set("".join(inputs))

    # The sum runs over a label along which the operand was broadcast, and a label that only it has is absent.
    kept = "".join(label for label, extent in extents.items() if label in elsewhere and extent != 1)
    arrays = [result_gradient, *(framework.conjugate(operands[i]) for i in others)]
    result = framework.contract(Terms(inputs, kept), arrays)
    for axis, label in enumerate(extents):
        if label not in kept:
            result = framework.add_axis(result, axis)
    if tuple(result.shape) != tuple(extents.values()):
        result = framework.broadcast(result, list(extents.values()))
    if len(extents) < len(term):
        result = framework.contract(Terms(("".join(extents),), term), [result])
    return result


def find_path(
    terms: Terms,
    shapes: Sequence[Sequence[int]],
    dtypes: Sequence[str],
    device: str,
    options: Options,
    entries: Sequence[int | None],
) -> Path:
    """The order for operands that have no memory. `entries` counts what each sparse one stores."""
    views = [View(0, dtype, device, shape) for dtype, shape in zip(dtypes, shapes, strict=True)]
    matrices = []
    for index, count in enumerate(entries):
        if count is not None:
            from tolva._core.sparse import Structure

            # Planning reads nothing of a matrix that is not inspected, so any address will do.
            rows, columns = shapes[index]
            arrays = (dtypes[index], count), ("int64", count), ("int64", rows + 1)
            data, indices, indptr = (View(1 << 60, dtype, device, (length,)) for dtype, length in arrays)
            views[index] = data
            matrices.append(
                (index, Structure(data, indices, indptr, (rows, columns), False, DEFAULT_CONTEXT), False)
            )
    return tuple(map(tuple, native.Plan(parse(terms.text), views, to_native(options), matrices).path()))


@functools.lru_cache(maxsize=256)
def split_into_steps(
    terms: Terms,
    shapes: tuple[tuple[int, ...], ...],
    device: str,
    options: Options,
    entries: tuple[int | None, ...] = (),
) -> list[tuple[tuple[int, ...], Terms]]:
    """The planner's order as separate contractions, each with the positions that it takes from the list.

    Step by step, n gradients cost twice the forward pass. Taken from the whole they cost n times.
    """
    path = find_path(terms, shapes, [options.dtype or "float32"] * len(shapes), device, options, entries)
    extents: dict[str, int] = {}
    for term, shape in zip(terms.inputs, shapes, strict=True):
        for label, extent in zip(term, shape, strict=True):
            extents[label] = max(extent, extents.get(label, 1))

    pending = list(terms.inputs)
    uses = collections.Counter("".join([*pending, terms.output]))
    steps: list[tuple[tuple[int, ...], Terms]] = []
    for positions in path:
        inputs = tuple(pending[position] for position in positions)
        for position in sorted(positions, reverse=True):
            del pending[position]
        uses.subtract("".join(inputs))
        is_last = len(steps) == len(path) - 1
        output = terms.output if is_last else _intermediate(inputs, uses, extents)
        uses.update(output)
        pending.append(output)
        steps.append((positions, Terms(inputs, output)))
    return steps


def _intermediate(inputs: Sequence[str], uses: collections.Counter[str], extents: dict[str, int]) -> str:
    """The largest input's labels, with the others' in place of those it loses: little is reordered."""
    largest = max(inputs, key=lambda term: math.prod(extents[label] for label in term))
    place = next((i for i, label in enumerate(largest) if not uses[label]), len(largest))
    new = [label for label in "".join(inputs) if label not in largest]
    return "".join(
        label for label in dict.fromkeys([*largest[:place], *new, *largest[place:]]) if uses[label]
    )
