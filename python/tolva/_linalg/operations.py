"""The core's operations, each with the shapes and types of its results."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from tolva._arrays import Array, Call
from tolva._core import linalg as core

#: The shape and type of each result.
Results = list[tuple[Sequence[int], str]]

#: In the order of the core's MatrixFunction::Kind.
FUNCTIONS = ("sqrtmh", "inv_sqrtmh", "logmh", "expmh", "powmh")

_REAL = {"complex64": "float32", "complex128": "float64"}
_WIDE = {"float16": "float32", "bfloat16": "float32"}


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    #: As torch writes them: the arrays, and then the options.
    parameters: str
    result_count: int
    #: Takes the operands' promoted type and then the arguments.
    results: Callable[..., Results]

    def run(self, call: Call, *options: Any) -> tuple[Array, ...]:
        results = [call.empty(*result) for result in self.results(call.dtype, *call.operands, *options)]
        getattr(core, self.name)(*call.views(), *map(call.view, results), *options, call.context())
        return tuple(map(call.finish, results))


def _eigh(dtype: str, a: Array, *options: Any) -> Results:
    return [(a.shape[:-1], _REAL.get(dtype, dtype)), (a.shape, dtype)]


def _svd(dtype: str, a: Array, full: bool = False, rank: int | None = None, *options: Any) -> Results:
    *batch, m, n = a.shape
    k = min(m, n) if rank is None else rank
    left, right = (m, n) if full and rank is None else (k, k)
    return [((*batch, m, left), dtype), ((*batch, k), _REAL.get(dtype, dtype)), ((*batch, right, n), dtype)]


def _with_info(factors: Callable[..., Results]) -> Callable[..., Results]:
    return lambda dtype, a, *options: [*factors(dtype, a, *options), (a.shape[:-2], "int32")]


def _with_factors(factors: Callable[..., Results]) -> Callable[..., Results]:
    return lambda dtype, a, *options: [(a.shape, dtype), *factors(_WIDE.get(dtype, dtype), a)]


def _like(position: int) -> Callable[..., Results]:
    return lambda dtype, *arguments: [(arguments[position].shape, dtype)]


_EIGH = "Tensor a, bool upper, bool sort, float tol, int max_sweeps"
_SVD = "Tensor a, bool full, SymInt? rank, float tol, int max_sweeps"
_FUNCTION = "int kind, float p, float? floor"

EIGH = Operation("eigh", _EIGH, 2, _eigh)
EIGH_EX = Operation("eigh_ex", _EIGH, 3, _with_info(_eigh))
EIGVALSH = Operation("eigvalsh", "Tensor a, bool upper", 1, lambda *arguments: _eigh(*arguments)[:1])
SVD = Operation("svd", _SVD, 3, _svd)
SVD_EX = Operation("svd_ex", _SVD, 4, _with_info(_svd))
SVDVALS = Operation("svdvals", "Tensor a", 1, lambda *arguments: _svd(*arguments)[1:2])
EIGH_BACKWARD = Operation("eigh_backward", "Tensor w, Tensor v, Tensor? grad_w, Tensor? grad_v", 1, _like(1))
SVD_BACKWARD = Operation(
    "svd_backward",
    "Tensor a, Tensor u, Tensor s, Tensor vh, Tensor? grad_u, Tensor? grad_s, Tensor? grad_vh",
    1,
    _like(0),
)
FUNCTION = Operation("function_forward", f"Tensor a, {_FUNCTION}", 3, _with_factors(_eigh))
POLAR = Operation("polar_forward", "Tensor a, bool rotation", 4, _with_factors(_svd))


def _like_gradient(position: int) -> Callable[..., Results]:
    """The factors of a half matrix are float32, and must not widen its gradient."""

    def results(dtype: str, *arguments: Any) -> Results:
        gradient = arguments[position]
        return [(gradient.shape, str(gradient.dtype).removeprefix("torch."))]

    return results


FUNCTION_BACKWARD = Operation(
    "function_backward", f"Tensor w, Tensor v, Tensor grad, {_FUNCTION}", 1, _like_gradient(2)
)
POLAR_BACKWARD = Operation(
    "polar_backward", "Tensor u, Tensor s, Tensor vh, Tensor grad", 1, _like_gradient(3)
)
