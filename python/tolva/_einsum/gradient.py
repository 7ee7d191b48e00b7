"""The derivative of a contraction, for any framework.

A contraction is linear in each operand. So an operand's gradient is the contraction of the result's gradient
with the conjugates of the other operands, into that operand's labels.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tolva._arrays import Array
from tolva._core import View
from tolva._core import einsum as native
from tolva._einsum.equation import Terms, parse
from tolva._einsum.options import Options, to_native


class Framework(NamedTuple):
    """The differentiable operations that the rule is made of."""

    contract: Callable[[Terms, Sequence[Array]], Array]
    conjugate: Callable[[Array], Array]
    add_axis: Callable[[Array, int], Array]
    broadcast: Callable[[Array, Sequence[Any]], Array]


def adjoint_inputs(terms: Terms, index: int) -> tuple[str, ...]:
    """The terms of the result's gradient and of the other operands."""
    return (terms.output, *terms.inputs[:index], *terms.inputs[index + 1 :])


def gradient(
    framework: Framework,
    terms: Terms,
    operands: Sequence[Array],
    shape: Sequence[Any],
    index: int,
    result_gradient: Array,
    scaled: Callable[[Terms, Sequence[Array]], Array] | None = None,
) -> Array:
    """The gradient of operand `index`, which has `shape`. That operand itself is not used.

    `scaled` is a contraction that also applies a factor, before it rounds.
    """
    term = terms.inputs[index]
    others = [i for i in range(len(operands)) if i != index]
    inputs = adjoint_inputs(terms, index)
    extents = dict(zip(term, shape, strict=True))
    elsewhere = set("".join(inputs))

    # The sum runs over a label along which the operand was broadcast, and a label that only it has is absent.
    kept = "".join(label for label, extent in extents.items() if label in elsewhere and extent != 1)
    arrays = [result_gradient, *(framework.conjugate(operands[i]) for i in others)]
    result = (scaled or framework.contract)(Terms(inputs, kept), arrays)
    for axis, label in enumerate(extents):
        if label not in kept:
            result = framework.add_axis(result, axis)
    if tuple(result.shape) != tuple(extents.values()):
        result = framework.broadcast(result, list(extents.values()))
    if len(extents) < len(term):
        result = framework.contract(Terms(("".join(extents),), term), [result])
    return result


@functools.lru_cache(maxsize=256)
def split_into_steps(
    terms: Terms,
    shapes: tuple[tuple[int, ...], ...],
    device: str,
    options: Options,
    entries: tuple[int, ...] = (),
) -> list[tuple[tuple[int, ...], Terms]]:
    """The planner's passes as separate contractions, each with the positions that it takes from the list.

    Step by step, n gradients cost twice the forward pass. Taken from the whole they cost n times. `entries`
    counts what each sparse operand stores, with -1 for a dense one.
    """
    views = [View(0, options.dtype or "float32", device, shape) for shape in shapes]
    stages = native.stages(parse(terms.text), views, entries, to_native(options))
    pending = list(terms.inputs)
    uses = collections.Counter("".join([*pending, terms.output]))
    labels = list(uses)
    steps: list[tuple[tuple[int, ...], Terms]] = []
    for positions, layout in stages:
        inputs = tuple(pending[position] for position in positions)
        for position in reversed(positions):
            del pending[position]
        uses.subtract("".join(inputs))
        # Labels of extent 1 are in no layout, but later steps may name them.
        long = [labels[number] for number in layout]
        short = [label for label in dict.fromkeys("".join(inputs)) if uses[label] and label not in long]
        output = "".join([*short, *long]) if pending else terms.output
        uses.update(output)
        pending.append(output)
        steps.append((tuple(positions), Terms(inputs, output)))
    return steps
