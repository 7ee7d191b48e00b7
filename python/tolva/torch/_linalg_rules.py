"""The derivatives of the decompositions in torch's own operators, so that they have derivatives in turn.

First derivatives in reverse mode do not come here: the core has those.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tolva._linalg.operations import FUNCTIONS


def in_full_precision(like: Tensor) -> Any:
    return contextlib.nullcontext() if like.is_meta else torch.autocast(like.device.type, enabled=False)


def hermitian_part(a: Tensor) -> Tensor:
    return (a + a.mH) / 2


def _reciprocal(divisors: Tensor, values: Tensor) -> Tensor:
    """1 / divisors, but 0 for those that are only rounding beside `values`, by the core's measure."""
    if values.shape[-1] == 0:
        return divisors
    tolerance = 6 * math.sqrt(values.shape[-1]) * torch.finfo(values.dtype).eps
    noise = tolerance * values.detach().abs().amax(-1)[..., None, None]
    return divisors.masked_fill(divisors.abs() <= noise, math.inf).reciprocal()


def over_gaps(values: Tensor) -> Tensor:
    return _reciprocal(values[..., None, :] - values[..., :, None], values)


def over_sums(values: Tensor) -> Tensor:
    return _reciprocal(values[..., None, :] + values[..., :, None], values)


def _diagonal(a: Tensor) -> Tensor:
    return a.diagonal(0, -2, -1).real.contiguous()


def _transposed(a: Tensor | None) -> Tensor | None:
    return None if a is None else a.mT


def eigh_tangents(w: Tensor, v: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor]:
    core = v.mH @ hermitian_part(tangent) @ v
    return _diagonal(core), v @ (core * over_gaps(w))


def eigh_gradient(w: Tensor, v: Tensor, grad_w: Tensor | None, grad_v: Tensor | None) -> Tensor:
    core = torch.zeros_like(v) if grad_v is None else hermitian_part(v.mH @ grad_v * over_gaps(w))
    return v @ (core if grad_w is None else core + torch.diag_embed(grad_w)) @ v.mH


def svd_tangents(u: Tensor, s: Tensor, vh: Tensor, tangent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    m, n = tangent.shape[-2:]
    if m < n:
        right, values, left = svd_tangents(vh.mT, s, u.mT, tangent.mT)
        return left.mT, values, right.mT
    u, complement = u.narrow(-1, 0, n), u.narrow(-1, n, u.shape[-1] - n)
    moved = tangent @ vh.mH
    core = u.mH @ moved
    together, apart = hermitian_part(core) * over_gaps(s), (core - core.mH) / 2 * over_sums(s)
    left = u @ (together + apart)
    if m > n:
        left = left + (moved - u @ core) * _reciprocal(s[..., None, :], s)
        left = torch.cat([left, -u @ (left.mH @ complement)], -1)
    return left, _diagonal(core), (together - apart).mH @ vh


def svd_gradient(
    u: Tensor, s: Tensor, vh: Tensor, grad_u: Tensor | None, grad_s: Tensor | None, grad_vh: Tensor | None
) -> Tensor:
    """From thin or full factors."""
    m, n = u.shape[-2], vh.shape[-1]
    if m < n:
        return svd_gradient(vh.mT, s, u.mT, _transposed(grad_vh), grad_s, _transposed(grad_u)).mT
    added = u.shape[-1] - n
    u, complement = u.narrow(-1, 0, n), u.narrow(-1, n, added)
    if grad_u is not None and added:
        grad_u = grad_u.narrow(-1, 0, n) - complement @ (grad_u.narrow(-1, n, added).mH @ u)
    left = torch.zeros_like(vh) if grad_u is None else u.mH @ grad_u
    right = torch.zeros_like(vh) if grad_vh is None else vh @ grad_vh.mH
    apart = (left - right) * over_sums(s)
    core = hermitian_part((left + right) * over_gaps(s)) + (apart - apart.mH) / 2
    result = u @ (core if grad_s is None else core + torch.diag_embed(grad_s))
    if m > n and grad_u is not None:
        result = result + (grad_u - u @ left) * _reciprocal(s[..., None, :], s)
    return result @ vh


def _derivatives(kind: int, p: float, floor: float | None) -> Callable[[int, Tensor], Tensor]:
    """The scalar function's derivative of a given order, from 0 to 2."""
    name = FUNCTIONS[kind]
    p = {"sqrtmh": 0.5, "inv_sqrtmh": -0.5}.get(name, p)

    def plain(order: int, x: Tensor) -> Tensor:
        if name == "expmh":
            return x.exp()
        if name == "logmh":
            return x.log() if order == 0 else -((-x) ** -order)
        factor = math.prod(p - k for k in range(order))
        return factor * x ** (p - order) if factor else torch.zeros_like(x)

    if floor is None:
        return plain
    return lambda order, x: plain(order, x.clamp(min=floor)) * ((x >= floor) | (order == 0))


def second_differences(w: Tensor, kind: int, p: float, floor: float | None) -> Tensor:
    """f[w_i, w_k, w_j] for ascending `w`, to about seven digits or better."""
    derivative = _derivatives(kind, p, floor)

    def divided(rise: Tensor, low: Tensor, high: Tensor, closeness: float, limit: Tensor) -> Tensor:
        gap = high - low
        close = gap.abs() <= closeness * (1 if FUNCTIONS[kind] == "expmh" else high.abs())
        return torch.where(close, limit, rise / gap.masked_fill(close, 1))

    def first(low: Tensor, high: Tensor) -> Tensor:
        return divided(
            derivative(0, high) - derivative(0, low), low, high, 1e-5, derivative(1, (low + high) / 2)
        )

    index = torch.arange(w.shape[-1], device=w.device)
    order = torch.stack(torch.meshgrid(index, index, index, indexing="ij")).sort(0).values
    low, middle, high = (w.double()[..., which] for which in order)
    limit = derivative(2, (low + middle + high) / 3) / 2
    return divided(first(middle, high) - first(low, middle), low, high, 3e-4, limit).to(w.dtype)


def function_curvature(w: Tensor, v: Tensor, g: Tensor, h: Tensor, *function: Any) -> Tensor:
    """The matrix function's second derivative along `g` and `h`."""
    g, h = (v.mH @ hermitian_part(x.to(v.dtype)) @ v for x in (g, h))
    core = (second_differences(w, *function) * g[..., :, :, None] * h[..., None, :, :]).sum(-2)
    return v @ (core + core.mH) @ v.mH
