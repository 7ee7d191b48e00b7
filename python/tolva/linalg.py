"""Batched eigendecompositions and SVDs, their adjoints, and matrix functions.

The last two axes are the matrix and any others are the batch. A matrix that holds NaN or infinity, or does
not converge, gives NaN and leaves the others right.
"""

from typing import NamedTuple

from tolva._arrays import Array
from tolva._linalg import front as _front

__all__ = [
    "EighExResult",
    "EighResult",
    "SVDExResult",
    "SVDResult",
    "eigh",
    "eigh_backward",
    "eigh_ex",
    "eigvalsh",
    "expmh",
    "inv_sqrtmh",
    "logmh",
    "polar",
    "powmh",
    "sqrtmh",
    "svd",
    "svd_backward",
    "svd_ex",
    "svdvals",
]


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighExResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array
    info: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


class SVDExResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array
    info: Array


def eigh(
    a: Array, UPLO: str = "L", sort: bool = True, tol: float | None = None, max_sweeps: int = 100
) -> EighResult:
    """The ascending eigenvalues of Hermitian matrices, and their eigenvectors as columns.

    Only the triangle `UPLO` is read. `tol` is what may remain off the diagonal, relative to the Frobenius
    norm, and `max_sweeps` bounds the sweeps for each value, on average.
    """
    return EighResult(*_front.eigh(False, a, UPLO, sort, tol, max_sweeps))


def eigh_ex(
    a: Array, UPLO: str = "L", sort: bool = True, tol: float | None = None, max_sweeps: int = 100
) -> EighExResult:
    """`eigh` with an int32 for each matrix: 0 for success, 1 for a best effort, 2 if it is not finite."""
    return EighExResult(*_front.eigh(True, a, UPLO, sort, tol, max_sweeps))


def eigvalsh(a: Array, UPLO: str = "L") -> Array:
    """The ascending eigenvalues of Hermitian matrices."""
    return _front.eigvalsh(a, UPLO)


def svd(
    a: Array,
    full_matrices: bool = True,
    rank: int | None = None,
    tol: float | None = None,
    max_sweeps: int = 100,
) -> SVDResult:
    """`a = U @ diag(S) @ Vh`, with `S` descending. `rank` keeps the largest values, with thin factors."""
    return SVDResult(*_front.svd(False, a, full_matrices, rank, tol, max_sweeps))


def svd_ex(
    a: Array,
    full_matrices: bool = True,
    rank: int | None = None,
    tol: float | None = None,
    max_sweeps: int = 100,
) -> SVDExResult:
    """`svd` with an int32 for each matrix, as `eigh_ex` gives."""
    return SVDExResult(*_front.svd(True, a, full_matrices, rank, tol, max_sweeps))


def svdvals(a: Array) -> Array:
    """The descending singular values."""
    return _front.svdvals(a)


def sqrtmh(a: Array, floor: float | None = None) -> Array:
    """The square root of `(a + a^H) / 2`.

    In this and the other functions of Hermitian matrices, an eigenvalue that is negative only by rounding
    counts as 0, `floor` raises smaller eigenvalues to it, and gradients are exact at repeated eigenvalues.
    """
    return _front.function("sqrtmh", a, 1.0, floor)


def inv_sqrtmh(a: Array, floor: float | None = None) -> Array:
    """The inverse square root of `(a + a^H) / 2`. See `sqrtmh`."""
    return _front.function("inv_sqrtmh", a, 1.0, floor)


def logmh(a: Array, floor: float | None = None) -> Array:
    """The logarithm of `(a + a^H) / 2`. See `sqrtmh`."""
    return _front.function("logmh", a, 1.0, floor)


def expmh(a: Array, floor: float | None = None) -> Array:
    """The exponential of `(a + a^H) / 2`. See `sqrtmh`."""
    return _front.function("expmh", a, 1.0, floor)


def powmh(a: Array, p: float, floor: float | None = None) -> Array:
    """`(a + a^H) / 2` to the real power `p`. See `sqrtmh`."""
    return _front.function("powmh", a, p, floor)


def polar(a: Array, rotation: bool = False) -> Array:
    """The nearest matrix with orthonormal columns or rows, or with `rotation`, the nearest rotation."""
    return _front.polar(a, rotation)


def eigh_backward(w: Array, v: Array, grad_w: Array = None, grad_v: Array = None) -> Array:
    """The Hermitian gradient of `eigh`'s input. Values that are equal to within rounding are not coupled."""
    return _front.eigh_backward(w, v, grad_w, grad_v)


def svd_backward(
    a: Array, u: Array, s: Array, vh: Array, grad_u: Array = None, grad_s: Array = None, grad_vh: Array = None
) -> Array:
    """The gradient of `svd`'s input, from full, thin or truncated factors."""
    return _front.svd_backward(a, u, s, vh, grad_u, grad_s, grad_vh)
