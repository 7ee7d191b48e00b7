"""svd and qr of block tensors."""

import functools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tolva._arrays import Array
from tolva._arrays.dtypes import HALF_TYPES
from tolva._arrays.tracing import outside_graphs
from tolva._core import Op
from tolva.blocks._graph import Graph, apply, working_type
from tolva.blocks._groups import Grouping
from tolva.blocks._structure import Key, Structure, in_order
from tolva.blocks._tensor import Tensor


@outside_graphs
def svd(
    t: Tensor,
    left: int = 2,
    max_rank: int | None = None,
    cutoff: float = 0,
    *,
    name: Callable[[Key], Any] | None = None,
) -> tuple[Tensor, Tensor, Tensor, float]:
    """The singular value decomposition, cut down to the largest values across all groups of blocks.

    Args:
        t: A block tensor.
        left: How many of its first modes are the rows.
        max_rank: The most values to keep.
        cutoff: The share of the squared norm that may be cut. With 0, only `max_rank` cuts.
        name: A function from a group's first row key to the name of its section in the new mode. By default
            the groups are numbered from 0 in the order of those keys.

    Returns:
        `u`, whose last mode is the new one; `s`, which has only that; `vh`, whose first mode it is; and the
        share of the squared norm that was cut.
    """
    if max_rank is not None and not (_is_integer(max_rank) and max_rank >= 0):
        raise ValueError(f"svd: max_rank must be an integer of 0 or more, but is {max_rank!r}")
    if not (isinstance(cutoff, numbers.Real) and 0 <= float(cutoff) <= 1):
        raise ValueError(f"svd: cutoff must be a number from 0 to 1, but is {cutoff!r}")
    grouping, names, flat = _decompose("svd", t, left, name)
    counts, discarded = grouping.ranks, 0.0
    excess = 0 if max_rank is None else max(sum(counts) - int(max_rank), 0)
    if excess or cutoff > 0:
        if (values := t._library("svd").known_values(flat[1])) is None:
            raise TypeError(
                "svd: with max_rank or cutoff the shapes depend on the values, so it cannot be traced"
            )
        counts, discarded = _truncate(grouping, values, excess, float(cutoff))
    u, s, vh = _factors("svd", t, grouping, names, counts, flat)
    return u, s, vh, discarded


@outside_graphs
def qr(t: Tensor, left: int = 2, *, name: Callable[[Key], Any] | None = None) -> tuple[Tensor, Tensor]:
    """The reduced QR decomposition of each independent group of blocks. `left` and `name` are as in `svd`.

    Returns:
        `q`, whose last mode is the new one, and `r`, whose first mode it is.
    """
    grouping, names, flat = _decompose("qr", t, left, name)
    q, r = _factors("qr", t, grouping, names, grouping.ranks, flat)
    return q, r


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _decompose(
    operation: str, t: Tensor, left: int, name: Callable[[Key], Any] | None
) -> tuple[Grouping, dict[Any, int], Sequence[Array]]:
    """The groups, their numbers in the order of their names, and the flat results for all of them."""
    if not isinstance(t, Tensor):
        raise TypeError(f"{operation}: t must be a block tensor, not {type(t).__name__}: see tolva.linalg")
    if not (_is_integer(left) and 0 <= left <= t.ndim):
        raise ValueError(f"{operation}: left must be a number of modes from 0 to {t.ndim}, but is {left!r}")
    if name is not None and not callable(name):
        raise TypeError(f"{operation}: name must be a function of a row key, but is {name!r}")
    dtype, library = t._type(operation), t._library(operation)
    rounding = library.product_rounding(t.data) if operation == "svd" else 0.0
    grouping, op = _decomposition_op(operation, t._structure, int(left), dtype, rounding)
    first_rows = [next(iter(group.rows)) for group in grouping.groups]
    names: dict[Any, int] = {}
    for number, row in enumerate(first_rows):
        given = number if name is None else name(row)
        if not isinstance(given, Hashable):
            raise TypeError(f"{operation}: a name must be hashable, but that for row {row} is {given!r}")
        if names.setdefault(given, number) != number:
            raise ValueError(
                f"{operation}: the groups that begin at rows {first_rows[names[given]]} and {row} "
                f"need different names, but both are named {given!r}"
            )
    return grouping, in_order(operation, "the new mode", names), apply(operation, op, t.data)


@functools.lru_cache(maxsize=256)
def _decomposition_op(
    operation: str, structure: Structure, left: int, dtype: str, rounding: float
) -> tuple[Grouping, Op]:
    grouping, graph = Grouping(structure, left), Graph(1)
    of, count = Op("qr"), 2
    if operation == "svd":
        rounded_to = dtype if dtype in HALF_TYPES else None
        of, count = Op("svd", full_matrices=False, rounding=rounding or None, gradient_dtype=rounded_to), 3
    first = grouping.decompose(graph, graph.cast(0, dtype, working_type(dtype)), of, count)
    return grouping, graph.op(*range(first, first + count))


def _truncate(grouping: Grouping, values: np.ndarray, cut: int, cutoff: float) -> tuple[list[int], float]:
    """Cuts `cut` values or more. Gives how many each group keeps, and the share that is cut."""
    owners = np.empty(len(values), np.intp)
    for number, start in grouping.value_starts.items():
        owners[start : start + grouping.ranks[number]] = number
    # Ties go to the earlier group. A NaN counts as the largest, so it is never cut silently.
    order = np.lexsort((-owners, values))
    ascending = values[order].astype(np.float64)
    shares = np.zeros(len(values))
    if ascending.any():
        with np.errstate(invalid="ignore", under="ignore"):
            shares = np.cumsum((ascending / ascending[-1]) ** 2)
            shares /= shares[-1]
    if cutoff > 0:
        cut = max(cut, int(np.count_nonzero(shares <= cutoff)))
    counts = np.bincount(owners[order[cut:]], minlength=len(grouping.ranks))
    return counts.tolist(), float(shares[cut - 1]) if cut else 0.0


def _factors(
    operation: str,
    t: Tensor,
    grouping: Grouping,
    names: dict[Any, int],
    counts: Sequence[int],
    flat: Sequence[Array],
) -> list[Tensor]:
    kept = {name: number for name, number in names.items() if counts[number]}
    bond = Structure([{name: counts[number] for name, number in kept.items()}], ())
    structures, op = _factors_op(grouping, tuple(kept.values()), bond, len(flat), t._type(operation))
    return list(map(Tensor, structures, apply(operation, op, *flat)))


@functools.lru_cache(maxsize=256)
def _factors_op(
    grouping: Grouping, kept: tuple[int, ...], bond: Structure, count: int, dtype: str
) -> tuple[list[Structure], Op]:
    """`bond` has a section of the new mode for each of the `kept` groups."""
    sections = dict(zip(kept, bond.sections[0].items(), strict=True))
    makers = [grouping.left_factor, *[grouping.values] * (count - 2), grouping.right_factor]
    parts = [make(sections) for make in makers]
    graph = Graph(count)
    outputs = [
        graph.cast(graph.call(op, index), working_type(dtype), dtype) for index, (_, op) in enumerate(parts)
    ]
    return [structure for structure, _ in parts], graph.op(*outputs)
