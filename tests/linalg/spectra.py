"""Matrices with chosen spectra, and LAPACK's measures of a decomposition."""

import numpy as np

from backends import random_array

DTYPES = ["float32", "float64", "complex64", "complex128"]
#: LAPACK's tests accept ratios of 20 to 50.
MOST = 10


def wide(a):
    """In higher precision than the array's own."""
    if a.dtype.kind == "c":
        return a.astype(np.complex128 if a.itemsize == 8 else np.clongdouble)
    return a.astype(np.float64 if a.itemsize < 8 else np.longdouble)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def unitary(rng, shape, dtype):
    return np.linalg.qr(random_array(rng, shape, np.promote_types(dtype, "float64").name))[0]


def hermitian(rng, shape, dtype):
    a = random_array(rng, shape, dtype)
    return a + adjoint(a)


def with_spectrum(rng, values, dtype):
    q = unitary(rng, (*np.shape(values), np.shape(values)[-1]), dtype)
    return (q * np.asarray(values)[..., None, :] @ adjoint(q)).astype(dtype)


def hard_matrices(rng, m, n, dtype, is_hermitian):
    """One batch of every kind, some of them also near overflow and underflow."""
    limits, k = np.finfo(dtype), min(m, n)
    eps, steps = float(limits.eps), np.linspace(0, 1, k)
    spectra = np.array(
        [
            np.ones(k),
            1 - steps * (1 - eps),
            eps**steps,
            np.where(steps == 0, 1, eps),
            np.where(steps < 1, 1, eps),
            1 + 4 * eps * steps,
            np.where(steps < 0.5, 1 + steps, 0),
            np.where(steps == 0, 1, 0),
        ]
    )
    left = unitary(rng, (len(spectra), m, k), dtype)
    right = left if is_hermitian else unitary(rng, (len(spectra), n, k), dtype)
    signs = rng.choice([-1, 1], spectra.shape)
    signs[0] = 1
    dense = left * (spectra * signs)[:, None, :] @ adjoint(right)
    noise = random_array(rng, (m, n), dense.dtype.name) / (m + n) / 4
    graded = noise * eps ** np.add.outer(np.linspace(1, 0, m), np.linspace(1, 0, n))
    holes = noise * (rng.random((m, n)) < 2 / k)
    plain = [np.zeros((m, n)), np.eye(m, n), np.ones((m, n)) / m, np.eye(m, n, 1), noise, graded, holes]
    a = np.concatenate([dense, plain])
    if is_hermitian:
        a = (a + adjoint(a)) / 2
    extremes = [a[[1, 2, 12]] * scale for scale in (float(limits.max) / 16, float(limits.tiny) / eps * 16)]
    return np.concatenate([a, *extremes]).astype(dtype)


def _norm(a):
    return np.abs(a).sum(-2).max(-1, initial=0)


def residual_ratio(a, left, values, right, eps=None):
    """The worst |a - left diag(values) right| over (|a| n eps), in the 1-norm."""
    eps = eps or np.finfo(a.dtype).eps
    k = values.shape[-1]
    a, left, values, right = map(wide, (a, left[..., :k], values, right[..., :k, :]))
    size = np.abs(a).max((-2, -1), keepdims=True, initial=0)
    size[size == 0] = 1
    error = _norm(a / size - left * (values[..., None, :] / size) @ right)
    return np.max(error / np.maximum(_norm(a / size), eps) / max(a.shape[-2:]) / eps)


def orthogonality_ratio(columns, eps=None):
    eps = eps or np.finfo(columns.dtype).eps
    gram = adjoint(wide(columns)) @ wide(columns)
    return np.max(_norm(gram - np.eye(gram.shape[-1])) / columns.shape[-2] / eps)


def check_eigh(a, w, v, eps=None):
    assert (w[..., 1:] >= w[..., :-1]).all()
    assert residual_ratio(a, v, w, adjoint(v), eps) < MOST
    assert orthogonality_ratio(v, eps) < MOST


def check_svd(a, u, s, vh, eps=None):
    assert (s[..., 1:] <= s[..., :-1]).all()
    assert (s >= 0).all()
    assert residual_ratio(a, u, s, vh, eps) < MOST
    assert orthogonality_ratio(u, eps) < MOST
    assert orthogonality_ratio(adjoint(vh), eps) < MOST


def run(backend, function, *arguments, **options):
    """Calls the function on a back end's arrays, and brings its results back."""
    moved = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    results = function(*moved, **options)
    return [backend.numpy(x) for x in results] if isinstance(results, tuple) else backend.numpy(results)
