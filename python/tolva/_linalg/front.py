"""Reads the arguments of tolva.linalg's functions, and hands them to the core or to PyTorch."""

import contextlib
import operator
from typing import Any

import numpy as np

from tolva._arrays import Array, Call, gather, library_of, traceable
from tolva._linalg import operations
from tolva._linalg.operations import Operation

_MOST_SWEEPS = 2**31 - 1


def _matrices(name: str, a: Any, square: bool = False) -> Call:
    if a is None:
        raise TypeError(f"{name}: a must be an array but is None")
    call = gather(name, [a], names=["a"])
    if library_of(a) is None and np.dtype(call.dtype).kind in "biu":
        call = gather(name, [call.operands[0].astype(np.float64)])
    shape = tuple(call.operands[0].shape)
    if "float" not in call.dtype and "complex" not in call.dtype:
        raise TypeError(f"{name}: a must be floating or complex but is {call.dtype}")
    if len(shape) < 2:
        raise ValueError(f"{name}: a must have at least two dimensions but has shape {shape}")
    if square and shape[-2] != shape[-1]:
        raise ValueError(f"{name}: the matrices of a must be square but its shape is {shape}")
    return call


def _integer(name: str, role: str, value: Any) -> int:
    """No bool, since NumPy's svd has `compute_uv` where this one has `rank`."""
    if not isinstance(value, (bool, np.bool_)):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name}: {role} must be an integer but is {value!r}")


def _flag(name: str, role: str, value: Any) -> bool:
    """Not just any true value, since SciPy's polar has `side` where this one has `rotation`."""
    if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
        raise TypeError(f"{name}: {role} must be True or False but is {value!r}")
    return bool(value)


def _real(name: str, role: str, value: Any) -> float:
    if getattr(value, "requires_grad", False):
        raise TypeError(f"{name}: {role} must be a number, since no gradient reaches it, but is {value!r}")
    try:
        if not isinstance(value, (str, bytes, np.complexfloating)):
            return float(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TypeError(f"{name}: {role} must be a real number but is {value!r}")


def _is_upper(name: str, uplo: Any) -> bool:
    if not isinstance(uplo, str) or uplo.upper() not in ("L", "U"):
        raise ValueError(f"{name}: UPLO must be 'L' or 'U' but is {uplo!r}")
    return uplo.upper() == "U"


def _limits(name: str, tol: Any, max_sweeps: Any) -> tuple[float, int]:
    sweeps = _integer(name, "max_sweeps", max_sweeps)
    if sweeps < 0:
        raise ValueError(f"{name}: max_sweeps must not be negative but is {sweeps}")
    return 0.0 if tol is None else _real(name, "tol", tol), min(sweeps, _MOST_SWEEPS)


def _run(operation: Operation, call: Call, *options: Any) -> tuple[Array, ...]:
    if call.is_torch:
        from tolva.torch._linalg import run
        from tolva.torch._operators import is_distributed

        if is_distributed(*call.operands):
            from tolva.torch._distributed import map_over_batch

            # The first operand is a batch of matrices, except for eigh_backward's eigenvalues.
            batch = call.operands[operation is operations.EIGH_BACKWARD].shape[:-2]
            name = call.operation
            return map_over_batch(
                name, lambda shards: run(operation, gather(name, shards), *options), call.operands, batch
            )
        return run(operation, call, *options)
    return operation.run(call, *options)


@traceable
def eigh(
    with_info: bool, a: Array, uplo: str, sort: bool, tol: float | None, max_sweeps: int
) -> tuple[Array, ...]:
    operation = operations.EIGH_EX if with_info else operations.EIGH
    name = operation.name
    call = _matrices(name, a, square=True)
    return _run(
        operation, call, _is_upper(name, uplo), _flag(name, "sort", sort), *_limits(name, tol, max_sweeps)
    )


@traceable
def eigvalsh(a: Array, uplo: str) -> Array:
    return _run(operations.EIGVALSH, _matrices("eigvalsh", a, square=True), _is_upper("eigvalsh", uplo))[0]


@traceable
def svd(
    with_info: bool, a: Array, full: bool, rank: int | None, tol: float | None, max_sweeps: int
) -> tuple[Array, ...]:
    operation = operations.SVD_EX if with_info else operations.SVD
    name = operation.name
    call = _matrices(name, a)
    if rank is not None:
        rank, shape = _integer(name, "rank", rank), tuple(call.operands[0].shape)
        if not 0 <= rank <= min(shape[-2:]):
            raise ValueError(
                f"{name}: rank must be from 0 to {min(shape[-2:])} for shape {shape} but is {rank}"
            )
    return _run(operation, call, _flag(name, "full_matrices", full), rank, *_limits(name, tol, max_sweeps))


@traceable
def svdvals(a: Array) -> Array:
    return _run(operations.SVDVALS, _matrices("svdvals", a))[0]


@traceable
def function(name: str, a: Array, p: float, floor: float | None) -> Array:
    call = _matrices(name, a, square=True)
    floor = None if floor is None else _real(name, "floor", floor)
    return _run(operations.FUNCTION, call, operations.FUNCTIONS.index(name), _real(name, "p", p), floor)[0]


@traceable
def polar(a: Array, rotation: bool) -> Array:
    return _run(operations.POLAR, _matrices("polar", a), _flag("polar", "rotation", rotation))[0]


def _adjoint(operation: Operation, factors: dict[str, Any], gradients: dict[str, Any]) -> Array:
    for role, factor in factors.items():
        if factor is None:
            raise TypeError(f"{operation.name}: {role} must be an array but is None")
    arrays = factors | gradients
    return _run(operation, gather(operation.name, arrays.values(), names=list(arrays)))[0]


@traceable
def eigh_backward(w: Array, v: Array, grad_w: Array, grad_v: Array) -> Array:
    return _adjoint(operations.EIGH_BACKWARD, {"w": w, "v": v}, {"grad_w": grad_w, "grad_v": grad_v})


@traceable
def svd_backward(
    a: Array, u: Array, s: Array, vh: Array, grad_u: Array, grad_s: Array, grad_vh: Array
) -> Array:
    gradients = {"grad_u": grad_u, "grad_s": grad_s, "grad_vh": grad_vh}
    return _adjoint(operations.SVD_BACKWARD, {"a": a, "u": u, "s": s, "vh": vh}, gradients)
