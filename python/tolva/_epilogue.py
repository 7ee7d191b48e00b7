"""`epilogue=`, for the families that fuse it into their stores.

key, arguments = flatten("matmul", epilogue)      # a str and a tuple, which a traceable function can take
call = gather("matmul", [a, b, *arguments], keep_numbers=True)
_core.sparse.matmul(..., bind(call, key, call.operands[2:]))      # fused
y = apply("matmul", key, y, arguments)                            # or apart, and then differentiable
"""

from collections.abc import Sequence
from typing import Any

from tolva._arrays import Array, Call
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._core import kernel
from tolva._kernel import definition, operands
from tolva._kernel.elementwise import Bound, Elementwise, Job, evaluate, native

NAMED = {name: Elementwise(kernel.epilogue_source(name), ["x"], ["y"]) for name in ("relu", "gelu", "silu")}


def flatten(operation: str, epilogue: Any) -> tuple[str, tuple[Any, ...]]:
    """The key of the epilogue's kernel, or "" for None, and its bound arrays and numbers."""
    if epilogue is None:
        return "", ()
    if isinstance(epilogue, Bound):
        return epilogue.kernel._key, epilogue.arguments
    if isinstance(epilogue, str) and epilogue in NAMED:
        return NAMED[epilogue]._key, ()
    if not isinstance(epilogue, Elementwise):
        raise (ValueError if isinstance(epilogue, str) else TypeError)(
            f"{operation}: epilogue must be 'relu', 'gelu', 'silu' or an elementwise kernel, but is {epilogue!r}"
        )
    if len(epilogue.inputs) != 1 or len(epilogue.outputs) != 1:
        raise ValueError(
            f"{operation}: an epilogue must have one output and all inputs but the first bound with bind(), but "
            f"this has the inputs {list(epilogue.inputs)} and the outputs {list(epilogue.outputs)}"
        )
    return epilogue._key, ()


def bind(call: Call, key: str, arguments: Sequence[Any]) -> kernel.Epilogue | None:
    """The core's Epilogue. It borrows `arguments`: numbers, and arrays of the call's library."""
    if not key:
        return None
    return native(key).bind([float(v) if isinstance(v, (int, float)) else call.view(v) for v in arguments])


def apply(operation: str, key: str, result: Array, arguments: Sequence[Any]) -> Array:
    """The epilogue as a pass of its own. As when it is fused, the result keeps its shape and type."""
    if not key:
        return result
    call = operands.gather_arguments(operation, definition.from_key(key)["inputs"], [result, *arguments])
    dtype = call.library.dtype(call.operands[0])
    if KINDS[dtype] != FLOATING:
        raise TypeError(
            f"{operation}: an epilogue needs a real floating-point result but the type is {dtype}"
        )
    for array in call.operands[1:]:
        shape = () if type(array) is float else array.shape
        pairs = zip(reversed(shape), reversed(result.shape), strict=False)
        if len(shape) > result.ndim or any(part != 1 and part != whole for part, whole in pairs):  # noqa: PLR1714
            raise ValueError(
                f"{operation}: a tensor bound to the epilogue must broadcast to the result's shape "
                f"{tuple(result.shape)} but has {tuple(shape)}"
            )
    return evaluate(call, Job(key, dtype, (-1,)))[0]
