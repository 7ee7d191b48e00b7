"""Derivatives of the primitive.

JAX finds a gradient by transposing the map of tangents. That map is a second primitive here, which runs the
Op's jvp when it is evaluated and its vjp when it is transposed.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from tolva._arrays.jax.primitive import bind, call_p, has_type
from tolva._arrays.jax.site import Form, Site, form_of, outline
from tolva._core import Derivative, Op

Flags = tuple[bool, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Linear:
    """A linear map. Its arguments are `kept` values of the forward pass, and then tangents."""

    name: str
    kept: int
    avals: list[Any]
    push: Callable[[list[Any], list[Any]], list[Any]]
    #: The transpose, in which None is zero.
    pull: Callable[[list[Any], list[Any]], list[Any]]

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.push(list(arguments[: self.kept]), list(arguments[self.kept :]))

    def __repr__(self) -> str:
        return self.name


linear_p = Primitive("tolva_tangents")
linear_p.multiple_results = True


def _is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def _spread(flags: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    """The items at the places of the flags that are set, and None at the others."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]


def _or_zeros(tangents: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
    pairs = zip(tangents, primals, strict=True)
    return [ad.Zero(jax.typeof(x).to_tangent_aval()) if tangent is None else tangent for tangent, x in pairs]


def _present(values: Sequence[Any]) -> Flags:
    return tuple(value is not None for value in values)


@functools.lru_cache(maxsize=4096)
def _derivative(op: Op, forms: tuple[Form | None, ...], followed: Flags, given: Flags | None) -> Derivative:
    """Reverse mode from the `given` results, or else forward mode."""
    specs = outline(op, forms).specs
    return op.jvp(specs, followed) if given is None else op.vjp(specs, followed, given)


def _places_read(derivative: Derivative) -> set[int]:
    return {place for place, is_read in zip(derivative.sources, derivative.reads, strict=True) if is_read}


def _apply(name: str, derivative: Derivative, values: Sequence[Any]) -> dict[int, Any]:
    made = bind(name, derivative.op, [values[i] for i in derivative.sources]) if derivative.targets else []
    return dict(zip(derivative.targets, made, strict=True))


def _pull_back(name: str, derivative: Derivative, primal: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """JAX's complex cotangents are the conjugates of the core's gradients."""

    def conjugate(value: Any) -> Any:
        return value.conj() if hasattr(value, "conj") and jnp.iscomplexobj(value) else value

    # The caller of a pull-back may pass a Python number, which an Op would take for one passed by value.
    arrays = [jnp.asarray(x) if isinstance(x, (int, float, complex)) else x for x in cotangents]
    gradients = _apply(name, derivative, [*primal, *map(conjugate, arrays)])
    return {place: conjugate(gradient) for place, gradient in gradients.items()}


@functools.lru_cache(maxsize=4096)
def _forward_pass(
    op: Op, forms: tuple[Form | None, ...], followed: Flags, _x64: bool
) -> tuple[Op, Flags, set[int]]:
    """Its Op, the results that get tangents, and the operands and results that either derivative reads."""
    specs, _, visible = outline(op, forms)
    forward = op.for_derivatives(specs, followed)
    if not all(has_type(result.dtype) for result in outline(forward, forms).results):
        forward = op
    varies = tuple(
        flag and i < len(visible) for i, flag in enumerate(forward.differentiable(specs, followed))
    )
    read: set[int] = set()
    for given in (None, varies):
        with contextlib.suppress(NotImplementedError):  # It is raised again if this mode is used.
            read |= _places_read(_derivative(forward, forms, followed, given))
    return forward, varies, read


def _differentiate(
    arrays: Sequence[Any], tangents: Sequence[Any], *, site: Site
) -> tuple[list[Any], list[Any]]:
    operands = site.operands(arrays)
    forms = tuple(map(form_of, operands))
    count = len(outline(site.op, forms).results)
    is_followed = (not _is_zero(t) and t.dtype != jax.dtypes.float0 for t in tangents)
    followed = tuple(flag is True for flag in site.operands(is_followed))
    forward, varies, read = _forward_pass(site.op, forms, followed, has_type("float64"))
    results = bind(site.name, forward, operands)
    if not any(varies):
        return results[:count], _or_zeros([None] * count, results[:count])

    primal = [*operands, *results]
    is_kept = [place in read and not isinstance(x, (float, Form)) for place, x in enumerate(primal)]
    static = [form_of(x) or x for x in primal]

    def restored(kept: list[Any]) -> list[Any]:
        return [
            x if value is None else value for x, value in zip(static, _spread(is_kept, kept), strict=True)
        ]

    def push(kept: list[Any], seeds: list[Any]) -> list[Any]:
        derivative = _derivative(forward, forms, followed, None)
        made = _apply(site.name, derivative, restored(kept) + _spread(followed, seeds))
        places = [place for place, flag in enumerate(varies) if flag]
        return [made[i] if i in made else ad.zeros_like_aval(y) for i, y in zip(places, avals, strict=True)]

    def pull(kept: list[Any], cotangents: list[Any]) -> list[Any]:
        derivative = _derivative(forward, forms, followed, _present(_spread(varies, cotangents)))
        if any(place < len(static) for place in _places_read(derivative) - read):
            derivative = _derivative(forward, forms, followed, varies)
            cotangents = [
                ad.zeros_like_aval(y) if c is None else c for c, y in zip(cotangents, avals, strict=True)
            ]
        made = _pull_back(site.name, derivative, restored(kept), _spread(varies, cotangents))
        return [made.get(place) for place, flag in enumerate(followed) if flag]

    avals = [jax.typeof(y) for y, flag in zip(results, varies, strict=True) if flag]
    kept = [x for x, flag in zip(primal, is_kept, strict=True) if flag]
    seeds = [t for t, flag in zip(tangents, site.arguments(followed), strict=True) if flag]
    pushed = linear_p.bind(*kept, *seeds, of=_Linear(site.name, len(kept), avals, push, pull))
    return results[:count], _or_zeros(_spread(varies[:count], pushed), results[:count])


def _transpose_call(cotangents: Sequence[Any], *arrays: Any, site: Site) -> list[Any]:
    """For a call that is itself applied to a tangent, as in a solver's or a user's own rule."""
    operands = site.operands(arrays)
    wanted = tuple(map(ad.is_undefined_primal, operands))
    operands = [form_of(x.aval) if flag else x for x, flag in zip(operands, wanted, strict=True)]
    specs, _, results = outline(site.op, operands)
    if sum(wanted) != 1 or not site.op.modes(specs).linear[wanted.index(True)]:
        raise NotImplementedError(
            f"{site.name}: it cannot be transposed, since it is not linear in these operands"
        )
    seeds = [None if _is_zero(cotangent) else cotangent for cotangent in cotangents]
    derivative = _derivative(site.op, tuple(map(form_of, operands)), wanted, _present(seeds))
    made = _pull_back(site.name, derivative, [*operands, *results], seeds)  # Linear results of zero are zero.
    return site.arguments([made.get(place) for place in range(len(operands))])


def _transpose_linear(cotangents: Sequence[Any], *arguments: Any, of: _Linear) -> list[Any]:
    pulled = of.pull(list(arguments[: of.kept]), [None if _is_zero(c) else c for c in cotangents])
    pairs = zip(arguments, [None] * of.kept + pulled, strict=True)
    return [cotangent if ad.is_undefined_primal(x) else None for x, cotangent in pairs]


def _differentiate_linear(arguments: Sequence[Any], tangents: Sequence[Any], *, of: _Linear) -> Any:
    moves = [not _is_zero(tangent) for tangent in tangents]

    def of_moving(*moving: Any) -> list[Any]:
        return of(
            *(x if new is None else new for x, new in zip(arguments, _spread(moves, moving), strict=True))
        )

    points, directions = (
        [x for x, flag in zip(xs, moves, strict=True) if flag] for xs in (arguments, tangents)
    )
    # The values come from the primitive again, so that they can still be transposed.
    return linear_p.bind(*arguments, of=of), jax.jvp(of_moving, points, directions)[1]


def _batch_linear(arguments: Sequence[Any], axes: Sequence[int | None], *, of: _Linear) -> Any:
    kept_axes, tangent_axes = list(axes[: of.kept]), list(axes[of.kept :])
    leader, axis = next(
        (jax.typeof(x), axis) for x, axis in zip(arguments, axes, strict=True) if axis is not None
    )

    def pull(kept: list[Any], cotangents: list[Any]) -> list[Any]:
        pulled = jax.vmap(of.pull, (kept_axes, 0), axis_size=leader.shape[axis])(kept, cotangents)
        return [
            None if c is None else c.sum(0) if place is None else jnp.moveaxis(c, 0, place)
            for c, place in zip(pulled, tangent_axes, strict=True)
        ]

    def batched(aval: Any) -> Any:
        sharding = NamedSharding(
            leader.sharding.mesh, PartitionSpec(leader.sharding.spec[axis], *aval.sharding.spec)
        )
        return aval.update(shape=(leader.shape[axis], *aval.shape), sharding=sharding)

    push = jax.vmap(of.push, (kept_axes, tangent_axes))
    results = linear_p.bind(
        *arguments, of=_Linear(of.name, of.kept, list(map(batched, of.avals)), push, pull)
    )
    return results, [0] * len(results)


ad.primitive_jvps[call_p] = _differentiate
ad.primitive_transposes[call_p] = _transpose_call
linear_p.def_impl(lambda *arguments, of: of(*arguments))
linear_p.def_abstract_eval(lambda *avals, of: of.avals)
mlir.register_lowering(linear_p, mlir.lower_fun(lambda *arguments, of: of(*arguments)))
ad.primitive_jvps[linear_p] = _differentiate_linear
ad.primitive_transposes[linear_p] = _transpose_linear
batching.primitive_batchers[linear_p] = _batch_linear
