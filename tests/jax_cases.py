"""Calls of every family, each beside the same in JAX's own functions."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

import tolva
from tolva import linalg, sparse
from tolva._arrays import gather
from tolva._core import Op


class Case(NamedTuple):
    ours: Callable
    reference: Callable
    shapes: list[tuple[int, ...]]
    is_complex: bool = False

    def draw(self, rng, batch=()):
        def real(shape):
            return rng.standard_normal((*batch, *shape))

        return [jnp.asarray(real(s) + 1j * real(s) if self.is_complex else real(s)) for s in self.shapes]


def assert_same(actual, expected, tolerance=1e-9):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.asarray(x, complex), np.asarray(y, complex), tolerance, tolerance)


def loss_of(function):
    """A real number that is not linear in the result."""
    return lambda *operands: jnp.sin(abs(function(*operands) + 0.3) ** 2 / 8).sum()


SWISH = tolva.elementwise("y = x * sigmoid(beta * x) + shift;", ["x", "beta", "shift"], ["y"])
LIF = tolva.scan(
    "float h = v + (x - v) / tau; s = surrogate(h >= theta, sigmoid(4 * (h - theta))); v = h * (1 - s);",
    inputs=["x"],
    params=["tau", "theta"],
    state=["v"],
    outputs=["s"],
)
RNN = tolva.scan("v = tanh(a * v + x);", "x", "a", "v", "v", reverse=True, axis=1)
POOL = tolva.elementwise("float e = exp(x - amax(x)); y = sum(e * w) / sum(e);", "x w", "y")
READOUT = tolva.scan("v = v / 2 + x; y = mean(v * c);", "x", "c", "v", "y", axis=1)
PATTERN = scipy.sparse.random(6, 4, density=0.5, format="csr", random_state=0)
MATRIX = sparse.matrix(PATTERN)


def swish(x, beta, shift=0.25):
    return x * jax.nn.sigmoid(beta * x) + shift


def lif(x, theta):
    def step(v, current):
        h = v + (current - v) / 2
        smooth = jax.nn.sigmoid(4 * (h - theta))
        s = (h >= theta) + (smooth - jax.lax.stop_gradient(smooth))
        return h * (1 - s), s

    v, s = jax.lax.scan(step, jnp.zeros_like(x[0] * theta), x)
    return s, v


def lengths_from(x):
    """Traced, and mapped whenever `x` is."""
    return (x[..., 0] > -0.5).sum(1)


def padded_rnn(x, a):
    def step(v, row):
        counts = (row[0] < lengths_from(x))[:, None]
        v = jnp.where(counts, jnp.tanh(a * v + row[1]), v)
        return v, jnp.where(counts, v, 0)

    rows = jnp.arange(x.shape[1]), x.swapaxes(0, 1)
    return jax.lax.scan(step, jnp.zeros_like(x[:, 0] * a), rows, reverse=True)[1].swapaxes(0, 1)


def readout(x, c):
    decays = jnp.tril(0.5 ** (jnp.arange(x.shape[1])[:, None] - jnp.arange(x.shape[1])))
    return (jnp.einsum("ts,bsn->btn", decays, x) * c).mean(-1, keepdims=True)


def dense(values):
    return jnp.zeros(PATTERN.shape, values.dtype).at[PATTERN.nonzero()].set(values)


def _hermitian(a):
    return a @ a.conj().mT + jnp.eye(a.shape[-1])


def _of_spectrum(eigh, function):
    def mapped(a):
        w, v = eigh(_hermitian(a))
        return (v * function(w)[..., None, :]) @ v.conj().mT

    return mapped


def _of_singular_vectors(svd):
    def mapped(a):
        u, s, vh = svd(a, full_matrices=False)
        return (u * jnp.sin(s)[..., None, :]) @ vh

    return mapped


def _both(module, equation):
    return lambda *operands: module.einsum(equation, *operands)


def _einsum(equation, shapes, is_complex=False):
    return Case(_both(tolva, equation), _both(jnp, equation), shapes, is_complex)


_STEPS = [Op("arrange", axes=[1, 0]), Op("conj"), Op("add")]
_BASIC = Op("sequence", inputs=2, steps=_STEPS, operands=[[0], [2], [3, 1]], outputs=[4])

CASES = {
    "basic": Case(
        lambda a, b: gather("basic", [a, b]).apply(_BASIC)[0],
        lambda a, b: a.T.conj() + b,
        [(4, 2), (4,)],
        is_complex=True,
    ),
    "chain": _einsum("bij,jk,bk->bi", [(4, 2, 3), (3, 5), (4, 5)], is_complex=True),
    "diagonal": _einsum("iij,j->i", [(4, 4, 2), (2,)]),
    "epilogue": Case(
        lambda a, b, beta: tolva.einsum("ij,jk->ik", a, b, epilogue=SWISH.bind(beta=beta, shift=0.25)),
        lambda a, b, beta: swish(a @ b, beta),
        [(4, 8), (8, 2), (2,)],
    ),
    "elementwise": Case(lambda x, beta: SWISH(x, beta, 0.25), swish, [(4, 3), (3,)]),
    "scan": Case(
        lambda x, theta: jnp.add(*LIF(x, tau=2.0, theta=theta)),
        lambda x, theta: jnp.add(*lif(x, theta)),
        [(20, 4, 3), (3,)],
    ),
    "padded scan": Case(lambda x, a: RNN(x, a=a, lengths=lengths_from(x))[0], padded_rnn, [(4, 11, 3), (3,)]),
    "reduction": Case(POOL, lambda x, w: (jax.nn.softmax(x) * w).sum(-1, keepdims=True), [(4, 6), (6,)]),
    "reducing scan": Case(lambda x, c: READOUT(x, c=c)[0], readout, [(4, 11, 6), (6,)]),
    "eigh": Case(
        _of_spectrum(linalg.eigh, jnp.sin), _of_spectrum(jnp.linalg.eigh, jnp.sin), [(4, 3, 3)], True
    ),
    "svd": Case(_of_singular_vectors(linalg.svd), _of_singular_vectors(jnp.linalg.svd), [(4, 3, 2)]),
    "sqrtmh": Case(
        lambda a: linalg.sqrtmh(_hermitian(a)), _of_spectrum(jnp.linalg.eigh, jnp.sqrt), [(4, 3, 3)]
    ),
    "sparse": Case(
        lambda x, values: MATRIX.with_data(values) @ x,
        lambda x, values: dense(values) @ x,
        [(4, 8), (PATTERN.nnz,)],
        is_complex=True,
    ),
}
