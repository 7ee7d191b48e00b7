"""Equations, as users give them."""

import collections
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tolva._arrays import library_of
from tolva._core import einsum as native
from tolva.blocks._tensor import Tensor

_ELLIPSIS = -1


class Labelled(NamedTuple):
    """An equation in the interleaved form. Labels are positions in `names`."""

    inputs: tuple[tuple[int, ...], ...]
    output: tuple[int, ...]
    names: tuple[str, ...]


Equation: TypeAlias = str | Labelled


def equation_fields(equation: Equation) -> dict[str, Any]:
    if isinstance(equation, str):
        # A lone surrogate becomes a character that the parser names.
        return {"equation": equation.encode(errors="replace")}
    return {"equation": (*equation.inputs, equation.output), "names": equation.names}


@functools.lru_cache(maxsize=256)
def without_scalars(equation: Equation, kept: tuple[int, ...], count: int) -> Equation | None:
    """The equation of the `kept` operands of `count`, unless it gives one of the others a label."""
    if isinstance(equation, Labelled):
        is_blank = [term in ((), (_ELLIPSIS,)) for term in equation.inputs]
        shorter: Equation = equation._replace(inputs=tuple(equation.inputs[index] for index in kept))
    else:
        inputs, arrow, output = equation.partition("-")
        terms = inputs.split(",")
        is_blank = [term.strip(" ") in ("", "...") for term in terms]
        shorter = ",".join(term for index, term in enumerate(terms) if index in kept) + arrow + output
    is_right = len(is_blank) == count and all(blank or index in kept for index, blank in enumerate(is_blank))
    return shorter if is_right else None


def split_arguments(first: Any, others: Sequence[Any]) -> tuple[Equation, tuple[Any, ...]]:
    """The equation and the operands of a call in either form."""
    if isinstance(first, bytes):
        first = first.decode(errors="replace")
    equation: Equation
    if isinstance(first, str):
        equation, operands = first, others
        is_list = len(others) == 1 and isinstance(others[0], (list, tuple))
        if is_list and ("," in first or any(map(_is_operand, others[0]))):
            operands = others[0]
        _check_count(len(operands))
    elif others:
        _check_count((1 + len(others)) // 2)
        arguments = [first, *others]
        output = _labels(arguments.pop(), "the output") if len(arguments) % 2 else None
        inputs = [_labels(term, f"operand {index}") for index, term in enumerate(arguments[1::2])]
        equation, operands = _number_labels(inputs, output), arguments[::2]
    else:
        raise TypeError(
            "einsum: the first argument must be an equation, or an operand followed by its labels, "
            f"but it is a lone {type(first).__name__}"
        )
    for index, operand in enumerate(operands):
        if operand is None:
            raise TypeError(f"einsum: operand {index} must be an array, but is None")
    return equation, tuple(operands)


def _is_operand(item: Any) -> bool:
    """Whether an item of a list is an array, dense or sparse, rather than a number or a row."""
    return library_of(item) is not None or hasattr(item, "nnz") or isinstance(item, Tensor)


def _check_count(count: int) -> None:
    """The core has the same limit, but would see the operands only after each had been converted."""
    if count == 0:
        raise ValueError("einsum: at least one operand is needed")
    if count > native.MAX_OPERANDS:
        raise ValueError(f"einsum: a call may have {native.MAX_OPERANDS} operands but this has {count}")


def _labels(term: Any, owner: str) -> list[Hashable]:
    try:
        if isinstance(term, (set, frozenset)) or getattr(term, "ndim", 1) != 1:
            raise TypeError
        # Tensors and symbolic integers do not hash by value.
        labels = [operator.index(label) if hasattr(label, "__index__") else label for label in term]
        hash(tuple(labels))
    except TypeError:
        raise TypeError(
            f"einsum: the labels of {owner} must be a sequence of hashable values, "
            f"which this {type(term).__name__} is not"
        ) from None
    return labels


def _number_labels(inputs: list[list[Hashable]], output: list[Hashable] | None) -> Labelled:
    counts = collections.Counter(label for term in inputs for label in term if label is not ...)
    if output is None:
        single: list[Any] = [label for label, count in counts.items() if count == 1]
        try:
            output = [..., *sorted(single)]
        except TypeError:
            raise TypeError(
                f"einsum: an implicit output needs labels that sort, but they are {single}: give the output"
            ) from None
    named = [label for label in dict.fromkeys([*counts, *output]) if label is not ...]
    numbers = {label: number for number, label in enumerate(named)} | {...: _ELLIPSIS}
    *terms, result = (tuple(numbers[label] for label in term) for term in [*inputs, output])
    return Labelled(tuple(terms), result, tuple(map(str, named)))
