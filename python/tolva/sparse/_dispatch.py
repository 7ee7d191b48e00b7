"""Sends each operation to torch's machinery if that has a part in it, and else straight to the core."""

import functools
import importlib
from typing import Any

from tolva._arrays import Array, Call, gather, is_compiling
from tolva._epilogue import resolve
from tolva.sparse import _run
from tolva.sparse._pattern import Pattern


@functools.cache
def _torch_side() -> Any:
    return importlib.import_module("tolva.torch._sparse")


def _tensors(call: Call, pattern: Pattern) -> Pattern:
    """The pattern with tensors for arrays. Those of a SciPy matrix keep their memory."""
    if pattern.structure is not None:
        return pattern.windowed_for(call.library)
    indices, indptr = gather(call.operation, [pattern.indices, pattern.indptr, call.operands[0]]).operands[:2]
    return pattern._replace(indices=indices, indptr=indptr)


def are_traced(*arrays: Array) -> bool:
    """Whether a transform of torch's hides the arrays' memory from the inspector."""
    return gather("transpose", arrays[:1]).is_torch and not _torch_side().is_plain(*arrays)


def multiply(
    operation: str, pattern: Pattern, data: Array, x: Array, axis: int, bias: Array, epilogue: Any, out: Array
) -> Array:
    """The matrix applied to one axis of `x`."""
    if x is None:
        raise TypeError(f"{operation}: the dense operand must be an array, not None")
    bound = resolve(epilogue, operation)
    if is_compiling():
        from tolva.torch import _sparse

        return _sparse.multiply_then(operation, [data, x, bias], pattern, axis, epilogue, out)

    is_simple = type(x).__module__ == "torch" and out is None and (bound is None or not bound.arguments)
    if is_simple and (plain := _torch_side().plain_call(operation, data, x, bias)) is not None:
        return _run.multiply(plain, pattern, axis, bound)

    call = gather(operation, [data, x, bias], out, names=["the matrix", "the dense operand", "the bias"])
    if bound is not None and bound.arrays:
        # They may be the only tensors of the call, but have no say in its type.
        joint = gather(operation, [*call.operands, *bound.arguments], out, keep_numbers=True)
        call = Call(operation, joint.library, joint.device, call.dtype, joint.operands, out)
    if call.is_torch and not _torch_side().runs_directly(call):
        return _torch_side().multiply_then(
            operation, call.operands[:3], _tensors(call, pattern), axis, epilogue, out
        )
    return _run.multiply(call, pattern, axis, bound)


def add(operation: str, pattern: Pattern, data: Array, dense: Array) -> Array:
    """`dense` plus the matrix, where None stands for zeros."""
    if is_compiling():
        from tolva.torch import _sparse

        return _sparse.add(operation, data, dense, *pattern[:5])
    call = gather(operation, [data, dense], names=["the matrix", "the dense operand"])
    if call.is_torch:
        return _torch_side().add(operation, *call.operands, *_tensors(call, pattern)[:5])
    return _run.add(call, pattern)


def sample(pattern: Pattern, data: Array, x: Array, y: Array) -> Array:
    """The values of x @ y at the pattern, in the shape of `data`."""
    if is_compiling():
        from tolva.torch import _sparse

        return _sparse.sample(x, y, *pattern[:5], tuple(data.shape[1:]))
    joint = gather("sddmm", [data, x, y], names=["the matrix", "x", "y"])
    call = gather("sddmm", joint.operands[1:])
    if call.is_torch:
        return _torch_side().sample(*call.operands, *_tensors(call, pattern)[:5], tuple(data.shape[1:]))
    return _run.sample(call, pattern, data.shape)


def arrays(pattern: Pattern, data: Array) -> tuple[Array, Array, Array]:
    """The data, indices and indptr that store the matrix row by row. The last two are always new."""
    if is_compiling() or gather("transpose", [data]).is_torch:
        from tolva.torch import _sparse

        return _sparse.arrays(data, *pattern[:5])
    return _run.arrays(pattern, data)
