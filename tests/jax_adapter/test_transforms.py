"""Every family under JAX's transformations, against the same transformation of JAX's own functions."""

import functools

import jax
import jax.numpy as jnp
import pytest

import tolva
from jax_cases import CASES, assert_same, loss_of

pytestmark = pytest.mark.usefixtures("platform")
# Nearly all the time of these tests goes to compiling.
jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def gradient(f):
    return lambda *x: jax.grad(loss_of(f), range(len(x)))(*x)


def tangent(f):
    return lambda *x: jax.jvp(f, x, tuple(map(jnp.cos, x)))


def total(f):
    return lambda *x: sum(y.sum() for y in jax.tree.leaves(f(*x)))


def mapped(f, place):
    """Over a last axis of one operand alone."""

    def run(*x):
        x, axes = list(x), [None] * len(x)
        x[place], axes[place] = jnp.stack([x[place], jnp.cos(x[place]), -x[place]], -1), -1
        return jax.vmap(f, axes)(*x)

    return run


def looped(f):
    def run(first, *rest):
        step = jax.checkpoint(lambda x, _: (x * jnp.cos(loss_of(f)(x, *rest)), None))
        return jax.lax.scan(step, first, length=2)[0]

    return run


def transposed_batch_of_tangents(f):
    def run(*x):
        push = jax.vmap(jax.linearize(f, *x)[1], [0, *[None] * (len(x) - 1)])
        tangents = jnp.stack([x[0], jnp.cos(x[0])]), *x[1:]
        return jax.linear_transpose(push, *tangents)(push(*tangents))

    return run


TRANSFORMS = {
    "plain": lambda f: f,
    "grad": gradient,
    "grad by the last operand": lambda f: lambda *x: jax.grad(loss_of(f), len(x) - 1)(*x),
    "vmap of vmap": lambda f: mapped(mapped(f, 0), -1),
    "vmap of grad": lambda f: mapped(gradient(f), -1),
    "grad of vmap": lambda f: gradient(mapped(f, 0)),
    "grad of scan of checkpoint": lambda f: gradient(looped(f)),
    "jvp": tangent,
    "vmap of jvp": lambda f: mapped(tangent(f), -1),
    "transpose of vmap of linearize": transposed_batch_of_tangents,
    "grad of grad": lambda f: gradient(total(gradient(f))),
    "jvp of grad": lambda f: tangent(gradient(f)),
    "grad of jvp": lambda f: gradient(total(tangent(f))),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_under_jit(name, transform, rng):
    case, operands = CASES[name], CASES[name].draw(rng)
    ours, reference = (TRANSFORMS[transform](f) for f in (case.ours, case.reference))
    assert_same(jit(ours)(*operands), jit(reference)(*operands))


@pytest.mark.parametrize("name", CASES)
def test_without_jit(name, rng):
    case, operands = CASES[name], CASES[name].draw(rng)
    for transform in (gradient, lambda f: mapped(f, 0), tangent):
        assert_same(transform(case.ours)(*operands), jit(transform(case.reference))(*operands))


@pytest.mark.parametrize("name", ["elementwise", "sqrtmh"])
def test_hessian(name, rng):
    case, operands = CASES[name], CASES[name].draw(rng)
    ours, reference = (jit(jax.hessian(loss_of(f)))(*operands) for f in (case.ours, case.reference))
    assert_same(ours, reference)


@pytest.mark.parametrize("name", CASES)
def test_an_empty_batch(name, rng):
    case, operands = CASES[name], CASES[name].draw(rng, batch=(0,))
    assert (
        jit(jax.vmap(case.ours))(*operands).shape == jax.eval_shape(jax.vmap(case.reference), *operands).shape
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_cotangent_may_be_a_python_number(dtype):
    jax.config.update("jax_enable_x64", dtype == "float64")
    x, total = jnp.arange(3, dtype=dtype), tolva.scan("h += x * x;", "x", "", "h", "")
    for f in (lambda x: tolva.einsum("i,i", x, x), total):

        def pull_back(x, f=f):
            return jax.vjp(f, x)[1](1.0)[0]

        for gradient in (pull_back(x), jit(pull_back)(x)):
            assert (gradient.tolist(), gradient.dtype) == ([0, 2, 4], dtype)
    (transposed,) = jax.linear_transpose(lambda y: tolva.einsum("i,i", x, y), x)(2.0)
    assert (transposed.tolist(), transposed.dtype) == ([0, 2, 4], dtype)
