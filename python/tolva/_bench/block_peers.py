"""The two-site product of DMRG in the libraries for symmetric tensors. Conversions are not timed."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tolva import blocks

#: For each operand, the signs with which the charges of its modes add up to zero.
_SIGNS = ((1, -1, -1), (1, 1, 1, -1), (1, 1, -1, -1), (1, 1, -1, -1), (-1, 1, 1))

_Axes = tuple[list[int], list[int]]
_Ways = dict[str, Callable[[], Any]]


def _chain(tensordot: Callable[..., Any], arrays: Sequence[Any], axes: Sequence[_Axes]) -> Any:
    product = arrays[0]
    for array, pair in zip(arrays[1:], axes, strict=True):
        product = tensordot(product, array, pair)
    return product


def in_symmray(symmray: Any, tensors: Sequence[blocks.Tensor], axes: Sequence[_Axes]) -> _Ways:
    arrays = [
        symmray.U1Array.from_blocks(dict(t.blocks), duals=[sign < 0 for sign in signs], charge=0)
        for t, signs in zip(tensors, _SIGNS, strict=True)
    ]
    return {
        f"symmray {mode}": functools.partial(
            _chain, functools.partial(symmray.tensordot, mode=mode), arrays, axes
        )
        for mode in ("blockwise", "fused")
    }


def in_tenpy(tenpy: Any, tensors: Sequence[blocks.Tensor], axes: Sequence[_Axes]) -> _Ways:
    """Also as with its option `combine`, where each half of the operator is multiplied out beforehand."""
    npc = importlib.import_module(f"{tenpy.__name__}.linalg.np_conserved")
    charges = npc.ChargeInfo([1])

    def leg(mode: dict[int, int], sign: int) -> Any:
        return npc.LegCharge.from_qind(charges, np.cumsum([0, *mode.values()]), [[q] for q in mode], sign)

    arrays = [
        npc.Array.from_ndarray(t.to_dense(), list(map(leg, t.sections, signs)), qtotal=[0])
        for t, signs in zip(tensors, _SIGNS, strict=True)
    ]
    left, state, first, second, right = arrays
    state = state.combine_legs([[0, 1], [2, 3]], qconj=[1, -1])
    rows, columns = (pipe.conj() for pipe in state.legs)
    # In the labels of the equation: (a u) x (c s), and x (t d) (v b).
    left = npc.tensordot(left, first, (1, 0)).combine_legs([[0, 2], [1, 3]], [0, 2], [None, rows])
    right = npc.tensordot(second, right, (3, 1)).combine_legs([[2, 4], [1, 3]], [1, 2], [columns, None])
    combined = [left, state, right], [([2], [0]), ([1, 2], [0, 1])]
    return {
        "tenpy": functools.partial(_chain, npc.tensordot, arrays, axes),
        "tenpy combined": functools.partial(_chain, npc.tensordot, *combined),
    }
