"""tolva.linalg on torch tensors: the operators, and the autograd Functions over them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tolva._arrays import Call, gather
from tolva._arrays.torch import DTYPES, TORCH
from tolva._linalg import operations
from tolva._linalg.operations import Operation
from tolva.torch import _linalg_rules as rules
from tolva.torch._operators import (
    apply,
    batch_first,
    is_differentiated,
    is_plain,
    nested_forward_mode,
    operator,
)

Tensors = tuple[Tensor, ...]


def _define(operation: Operation) -> Callable[..., Any]:
    arrays = operation.parameters.count("Tensor")

    def unwrap(results: Tensors) -> Any:
        return results if operation.result_count > 1 else results[0]

    def real(*arguments: Any) -> Any:
        return unwrap(operation.run(gather(operation.name, arguments[:arrays]), *arguments[arrays:]))

    def fake(*arguments: Any) -> Any:
        dtype = TORCH.promote([x for x in arguments[:arrays] if x is not None])
        results = operation.results(dtype, *arguments)
        return unwrap(tuple(arguments[0].new_empty(shape, dtype=DTYPES[name]) for shape, name in results))

    returns = ", ".join(["Tensor"] * operation.result_count)
    return operator(f"linalg_{operation.name}({operation.parameters}) -> ({returns})", real, fake)


_OPERATORS = {each.name: _define(each) for each in vars(operations).values() if isinstance(each, Operation)}


def _widened(a: Tensor) -> Tensor:
    return a.float() if a.element_size() == 2 else a


def _keep(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


@contextlib.contextmanager
def _tangent_rule(ctx: Any) -> Iterator[list[Tensor]]:
    with nested_forward_mode(ctx.saved_tensors) as saved, rules.in_full_precision(saved[0]):
        yield saved


class _Batched(torch.autograd.Function):
    """Any leading axes are a batch already, so vmap only has to bring its own to the front."""

    def __init_subclass__(cls) -> None:
        def vmap(info: Any, dims: Any, *arguments: Any) -> Any:
            pairs = zip(arguments, dims, strict=True)
            moved = (batch_first(x, dim, info.batch_size) if isinstance(x, Tensor) else x for x, dim in pairs)
            results = apply(cls, *moved)
            return results, (0,) * len(results) if isinstance(results, tuple) else 0

        cls.vmap = staticmethod(vmap)


class _Eigh(_Batched):
    @staticmethod
    def forward(a: Tensor, name: str, upper: bool, sort: bool, tol: float, max_sweeps: int) -> Tensors:
        return _OPERATORS[name](a, upper, sort, tol, max_sweeps)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[2:])
        ctx.extra = len(output) - 2
        _keep(ctx, *output[:2])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _eigh_backward(*ctx.saved_tensors, *grads[:2]), *[None] * 5

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        with _tangent_rule(ctx) as (w, v):
            return *rules.eigh_tangents(w, v, tangent), *[None] * ctx.extra


class _Svd(_Batched):
    @staticmethod
    def forward(a: Tensor, name: str, full: bool, tol: float, max_sweeps: int) -> Tensors:
        return _OPERATORS[name](a, full, None, tol, max_sweeps)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[3:])
        ctx.extra = len(output) - 3
        _keep(ctx, *output[:3])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        u, s, vh = ctx.saved_tensors
        # Of the input, which may have changed since, only the shape is needed.
        shaped = u.new_empty(()).expand(*u.shape[:-1], vh.shape[-1])
        return _svd_backward(shaped, u, s, vh, *grads[:3]), *[None] * 4

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        with _tangent_rule(ctx) as (u, s, vh):
            return *rules.svd_tangents(u, s, vh, tangent), *[None] * ctx.extra


class _MatrixFunction(_Batched):
    @staticmethod
    def forward(a: Tensor, kind: int, p: float, floor: float | None) -> Tensors:
        return _OPERATORS["function_forward"](a, kind, p, floor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        ctx.function = inputs[1:]
        _keep(ctx, inputs[0], *output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        result = None if grad is None else apply(_Slope, grad, *ctx.saved_tensors, *ctx.function)
        return result, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Any:
        with _tangent_rule(ctx) as saved:
            return apply(_Slope, tangent, *saved, *ctx.function), None, None


class _Slope(_Batched):
    """A matrix function's derivative at `a` along `g`, which is its own adjoint."""

    @staticmethod
    def forward(
        g: Tensor, a: Tensor, w: Tensor, v: Tensor, kind: int, p: float, floor: float | None
    ) -> Tensor:
        return _OPERATORS["function_backward"](w, v, g, kind, p, floor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.function = inputs[4:]
        _keep(ctx, *inputs[:4])

    @staticmethod
    def curvature(g: Tensor, a: Tensor, h: Tensor, function: Any) -> Tensor:
        with rules.in_full_precision(a):
            w, v = apply(_Eigh, rules.hermitian_part(_widened(a)), "eigh", False, True, 0.0, 100)
            return rules.function_curvature(w, v, g, h, *function).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> Any:
        g, a, w, v = ctx.saved_tensors
        grad_g = apply(_Slope, h, a, w, v, *ctx.function) if ctx.needs_input_grad[0] else None
        return (
            grad_g,
            _Slope.curvature(g, a, h, ctx.function) if ctx.needs_input_grad[1] else None,
            *[None] * 5,
        )

    @staticmethod
    def jvp(ctx: Any, tangent_g: Tensor, tangent_a: Tensor, *_: Any) -> Tensor:
        with _tangent_rule(ctx) as (g, a, w, v):
            return apply(_Slope, tangent_g, a, w, v, *ctx.function) + _Slope.curvature(
                g, a, tangent_a, ctx.function
            )


class _Polar(_Batched):
    @staticmethod
    def forward(a: Tensor, rotation: bool) -> Tensors:
        return _OPERATORS["polar_forward"](a, rotation)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[1:])
        _keep(ctx, inputs[0], *output)

    @staticmethod
    def slope(g: Tensor, a: Tensor, q: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        """The derivative along `g`, which is its own adjoint."""
        if not is_differentiated(g, a):
            return _OPERATORS["polar_backward"](u, s, vh, g)
        if a.shape[-2] < a.shape[-1]:
            return _Polar.slope(g.mT, a.mT, q.mT, vh.mT, s, u.mT).mT
        dtype, (g, a, q) = a.dtype, map(_widened, (g, a, q))
        with rules.in_full_precision(a):
            h, turn = rules.hermitian_part(q.mH @ a), q.mH @ g
            result = q @ apply(_Sylvester, turn - turn.mH, h, s, vh)
            if a.shape[-2] > a.shape[-1]:
                inverse = apply(_Sylvester, 2 * torch.diag_embed(torch.ones_like(s)).to(h.dtype), h, s, vh)
                result = result + (g - q @ turn) @ inverse
        return result.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        return None if grad is None else _Polar.slope(grad, *ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        with _tangent_rule(ctx) as saved:
            return _Polar.slope(tangent, *saved), None, None, None


class _Sylvester(_Batched):
    """Solves h x + x h = c, for h = vh^H diag(s) vh. Its derivatives are such solves, so all are exact."""

    @staticmethod
    def forward(c: Tensor, h: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        with rules.in_full_precision(c):
            return vh.mH @ (vh @ c @ vh.mH * rules.over_sums(s)) @ vh

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _keep(ctx, output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, *system = ctx.saved_tensors
        z = apply(_Sylvester, grad, *system)
        with rules.in_full_precision(x):
            return z, -(z @ x.mH + x.mH @ z), None, None

    @staticmethod
    def jvp(ctx: Any, tangent_c: Tensor, tangent_h: Tensor, *_: Any) -> Tensor:
        with _tangent_rule(ctx) as (x, *system):
            return apply(_Sylvester, tangent_c - tangent_h @ x - x @ tangent_h, *system)


def _in_one_type(rule: Callable[..., Tensor], arrays: Any, real: tuple[int, ...]) -> Tensor:
    """Runs an adjoint's differentiable form as the core would: promoted, and never in a half type."""
    dtype = DTYPES[TORCH.promote([x for x in arrays if x is not None])]
    wide = torch.promote_types(dtype, torch.float32)
    cast = [None if x is None else x.to(wide.to_real() if i in real else wide) for i, x in enumerate(arrays)]
    with rules.in_full_precision(arrays[0]):
        return rule(*cast).to(dtype)


def _eigh_backward(*arrays: Any) -> Tensor:
    if not is_differentiated(*arrays):
        return _OPERATORS["eigh_backward"](*arrays)
    return _in_one_type(rules.eigh_gradient, arrays, real=(0, 2))


def _svd_gradient(
    a: Tensor, u: Tensor, s: Tensor, vh: Tensor, grad_u: Any, grad_s: Any, grad_vh: Any
) -> Tensor:
    kept, count = s.shape[-1], min(a.shape[-2:])
    if kept < count:
        rest_u, rest_s, rest_vh = apply(_Svd, a, "svd", False, 0.0, 100)
        rests = (rest_u[..., kept:], rest_s[..., kept:], rest_vh[..., kept:, :])
        axes = (-1, -1, -2)
        u, s, vh = (torch.cat([x, rest], axis) for x, rest, axis in zip((u, s, vh), rests, axes, strict=True))
        grad_u, grad_s, grad_vh = (
            None if x is None else torch.cat([x, torch.zeros_like(rest)], axis)
            for x, rest, axis in zip((grad_u, grad_s, grad_vh), rests, axes, strict=True)
        )
    return rules.svd_gradient(u, s, vh, grad_u, grad_s, grad_vh)


def _svd_backward(*arrays: Any) -> Tensor:
    if not is_differentiated(*arrays):
        return _OPERATORS["svd_backward"](*arrays)
    return _in_one_type(_svd_gradient, arrays, real=(2, 5))


def _narrowed(results: Tensors, like: Tensor) -> Tensors:
    """A half matrix is decomposed in float32, so that its gradient comes from unrounded factors."""
    if like.element_size() > 2:
        return results
    return tuple(x.to(like.dtype) if x.is_floating_point() else x for x in results)


def _eigh(name: str, a: Tensor, *options: Any) -> Tensors:
    return _narrowed(apply(_Eigh, _widened(a), name, *options), a)


def _svd(name: str, a: Tensor, full: bool, rank: int | None, *limits: Any) -> Tensors:
    u, s, vh, *info = _narrowed(apply(_Svd, _widened(a), name, full and rank is None, *limits), a)
    if rank is not None:
        u, s, vh = (x.contiguous() for x in (u[..., :rank], s[..., :rank], vh[..., :rank, :]))
    return u, s, vh, *info


def _check_shapes(operation: str, **pairs: tuple[Tensor | None, Sequence[int]]) -> None:
    """torch's operators would broadcast what the core refuses."""
    for role, (x, shape) in pairs.items():
        if x is not None and tuple(x.shape) != tuple(shape):
            raise ValueError(f"{operation}: {role} must have shape {tuple(shape)} but has {tuple(x.shape)}")


def _checked_eigh_backward(w: Tensor, v: Tensor, grad_w: Any, grad_v: Any) -> Tensors:
    square = (*w.shape, *(w.shape[-1:] or (1, 1)))
    _check_shapes("eigh_backward", v=(v, square), grad_w=(grad_w, w.shape), grad_v=(grad_v, square))
    return (_eigh_backward(w, v, grad_w, grad_v),)


def _checked_svd_backward(a: Tensor, u: Tensor, s: Tensor, vh: Tensor, *grads: Any) -> Tensors:
    if min(a.ndim, u.ndim, vh.ndim) < 2:
        raise ValueError("svd_backward: a, u and vh must have at least two dimensions")
    full = (u.shape[-1], vh.shape[-2]) == a.shape[-2:]
    rank = None if full else min(*a.shape[-2:], u.shape[-1])
    shapes = [shape for shape, _ in operations.SVD.results("", a, full, rank)]
    roles = ("u", "s", "vh", "grad_u", "grad_s", "grad_vh")
    _check_shapes(
        "svd_backward", **dict(zip(roles, zip((u, s, vh, *grads), shapes * 2, strict=True), strict=True))
    )
    return (_svd_backward(a, u, s, vh, *grads),)


_DIFFERENTIABLE: dict[str, Callable[..., Tensors]] = {
    "eigh": functools.partial(_eigh, "eigh"),
    "eigh_ex": functools.partial(_eigh, "eigh_ex"),
    "eigvalsh": lambda a, upper: _eigh("eigh", a, upper, True, 0.0, 100),
    "svd": functools.partial(_svd, "svd"),
    "svd_ex": functools.partial(_svd, "svd_ex"),
    "svdvals": lambda a: _svd("svd", a, False, None, 0.0, 100)[1:],
    "eigh_backward": _checked_eigh_backward,
    "svd_backward": _checked_svd_backward,
    "function_forward": functools.partial(apply, _MatrixFunction),
    "polar_forward": functools.partial(apply, _Polar),
}


def run(operation: Operation, call: Call, *options: Any) -> Tensors:
    """The operation's results, of which the first ones are differentiable. More may follow them."""
    if is_differentiated(*call.operands):
        return _DIFFERENTIABLE[operation.name](*call.operands, *options)
    if is_plain(*call.operands):
        return operation.run(call, *options)
    results = _OPERATORS[operation.name](*call.operands, *options)
    return results if operation.result_count > 1 else (results,)
