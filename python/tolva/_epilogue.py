"""`epilogue=`, for the families that fuse it into their stores.

bound = resolve(epilogue, "matmul")
call = gather("matmul", [a, b, *bound.arguments], keep_numbers=True)
_core.sparse.matmul(..., bound.view(call, call.operands[2:]))    # fused
y = bound(y)                                                     # or apart, and then differentiable
"""

from collections.abc import Sequence
from typing import Any

from tolva._arrays import Array, Call, traceable
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._core import kernel as core
from tolva._kernel import operands
from tolva._kernel.elementwise import Bound, Elementwise, Job, evaluate

_NAMED = {name: Elementwise(core.epilogue_source(name), ["x"], ["y"]) for name in ("relu", "gelu", "silu")}


class Epilogue:
    def __init__(self, operation: str, kernel: Elementwise, arguments: tuple[Any, ...]) -> None:
        self.operation = operation
        self.kernel = kernel
        self.arguments = arguments

    @property
    def arrays(self) -> list[Any]:
        """The arguments that are not Python numbers."""
        return [value for value in self.arguments if not isinstance(value, (int, float))]

    def view(self, call: Call, arguments: Sequence[Any]) -> core.Epilogue:
        """What the core takes. It borrows `arguments`, which are this epilogue's after `gather`."""
        return self.kernel._native.bind(
            [float(v) if isinstance(v, (int, float)) else call.view(v) for v in arguments]
        )

    def __call__(self, result: Array) -> Array:
        """A pass of its own. As when it is fused, the result keeps its shape and type."""
        return _apply(self.operation, self.kernel._key, self.kernel.inputs, result, self.arguments)


def resolve(epilogue: Any, operation: str = "epilogue") -> Epilogue | None:
    """Checks what a user passed. torch.compile can trace this."""
    if epilogue is None:
        return None
    if isinstance(epilogue, (Bound, Epilogue)):
        return Epilogue(operation, epilogue.kernel, epilogue.arguments)
    if isinstance(epilogue, str) and epilogue in _NAMED:
        return Epilogue(operation, _NAMED[epilogue], ())
    if not isinstance(epilogue, Elementwise):
        raise (ValueError if isinstance(epilogue, str) else TypeError)(
            f"{operation}: epilogue must be 'relu', 'gelu', 'silu' or an elementwise kernel, "
            f"but is {epilogue!r}"
        )
    if len(epilogue.inputs) != 1 or len(epilogue.outputs) != 1:
        raise ValueError(
            f"{operation}: an epilogue must have one output, and all inputs but the first bound with bind(), "
            f"but this has the inputs {list(epilogue.inputs)} and the outputs {list(epilogue.outputs)}"
        )
    return Epilogue(operation, epilogue, ())


@traceable
def _apply(operation: str, key: str, names: Sequence[str], result: Array, arguments: Sequence[Any]) -> Array:
    call = operands.gather_arguments(operation, names, [result, *arguments])
    dtype = call.library.dtype(call.operands[0])
    if KINDS[dtype] != FLOATING:
        raise TypeError(
            f"{operation}: an epilogue needs a real floating-point result but the type is {dtype}"
        )
    for array in call.operands[1:]:
        shape = () if type(array) is float else array.shape
        pairs = zip(reversed(shape), reversed(result.shape), strict=False)
        if len(shape) > result.ndim or any(part not in (1, whole) for part, whole in pairs):
            raise ValueError(
                f"{operation}: a tensor bound to the epilogue must broadcast to the result's shape "
                f"{tuple(result.shape)} but has {tuple(shape)}"
            )
    return evaluate(call, Job(key, dtype, (-1,)))[0]
