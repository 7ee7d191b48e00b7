"""Contractions that involve the other families: sparse operands and epilogues."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tolva._arrays import Array, Call, gather, imported
from tolva._core import View
from tolva._core import einsum as native
from tolva._einsum.equation import Equation, parse
from tolva._einsum.options import Options, to_native, with_dtype
from tolva._epilogue import Epilogue, resolve
from tolva._kernel.operands import gather_arguments

if TYPE_CHECKING:
    from tolva.sparse._pattern import Pattern


_MATRIX_MARK = "tolva.sparse.Matrix"


class Mixed(NamedTuple):
    #: A sparse operand stands among the call's operands as its values.
    call: Call
    patterns: "dict[int, Pattern]"
    #: Its arguments are of the call's library.
    epilogue: Epilogue | None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        operands = enumerate(self.call.operands)
        return [tuple(self.patterns.get(index, operand).shape) for index, operand in operands]

    def matrices(self) -> dict[int, Any]:
        """The sparse operands by their positions."""
        return {
            index: _matrix(pattern, self.call.operands[index]) for index, pattern in self.patterns.items()
        }

    def native_arguments(self, equation: Equation, options: Options) -> tuple[Any, ...]:
        call, views = self.call, self.call.views()
        matrices = [(i, pattern.native(views[i]), pattern.transposed) for i, pattern in self.patterns.items()]
        epilogue = self.epilogue and self.epilogue.view(call, self.epilogue.arguments)
        return (
            parse(equation),
            views,
            to_native(with_dtype(options, options.dtype or call.dtype)),
            matrices,
            epilogue,
        )


def is_sparse(value: Any) -> bool:
    if type(value) is np.ndarray:
        return False
    if (torch := imported("torch")) and isinstance(value, torch.Tensor):
        return value.layout is not torch.strided and "sparse" in str(value.layout)
    return hasattr(value, "nnz")


def gather_mixed(operands: Sequence[Any], out: Array, epilogue: Any, dtype: str | None = None) -> Mixed:
    arrays, patterns = list(operands), {}
    if sparse := [index for index, operand in enumerate(operands) if is_sparse(operand)]:
        from tolva.sparse._functions import sparse_operand

        dense = next((operand for index, operand in enumerate(operands) if index not in sparse), out)
        for index in sparse:
            matrix = sparse_operand("einsum", operands[index])
            arrays[index], patterns[index] = matrix._data_beside(dense), matrix._pattern
    call, bound = gather("einsum", arrays, out, widen_to=dtype), resolve(epilogue, "einsum")
    if bound is not None and bound.arguments:
        # The epilogue's arrays may decide the library, but have no say in the type.
        names = [*(f"operand {index}" for index in range(len(arrays))), *bound.kernel.inputs[1:]]
        joint = gather_arguments("einsum", names, [*call.operands, *bound.arguments], out)
        call = Call("einsum", joint.library, joint.device, call.dtype, joint.operands[: len(arrays)], out)
        bound = Epilogue("einsum", bound.kernel, tuple(joint.operands[len(arrays) :]))
    return Mixed(call, patterns, bound)


def contract_mixed(
    mixed: Mixed, equation: Equation, options: Options, alpha: complex, beta: complex
) -> Array:
    if mixed.call.is_torch:
        from tolva.torch import _einsum_mixed

        return _einsum_mixed.contract_mixed(mixed, equation, options, alpha, beta)
    return run_mixed(mixed, equation, options, alpha, beta)


def run_mixed(
    mixed: Mixed, equation: Equation, options: Options, alpha: complex = 1, beta: complex = 0
) -> Array:
    """All in the core, with the epilogue fused."""
    call = mixed.call
    parsed, views, settled, matrices, epilogue = mixed.native_arguments(equation, options)
    outlines = list(views)
    for index, pattern in mixed.patterns.items():
        outlines[index] = View(0, "bool", call.device, pattern.shape, (0, 0))
    result = call.result(parsed.shape(outlines), options.dtype or call.dtype)
    native.run_mixed(
        parsed, views, settled, matrices, epilogue, call.view(result), alpha, beta, call.context()
    )
    return call.finish(result)


# A node of torch.compile's graph takes only tensors, constants and sequences of them.


def pack(value: Any) -> Any:
    """An argument with a marked tuple for each Matrix in it."""
    if type(value) in (list, tuple):
        return type(value)([pack(item) for item in value])
    # Known by its name, since tolva.sparse may not be imported.
    if type(value).__name__ == "Matrix" and hasattr(value, "_pattern"):
        return (_MATRIX_MARK, value._data, *value._pattern[:5])
    return value


def unpack(value: Any) -> Any:
    if not isinstance(value, (list, tuple)):
        return value
    if not (value and isinstance(value[0], str) and value[0] == _MATRIX_MARK):
        return (list if isinstance(value, list) else tuple)(map(unpack, value))
    return _matrix(value[2:], value[1])


def _matrix(pattern: Sequence[Any], data: Array) -> Any:
    from tolva.sparse._matrix import Matrix
    from tolva.sparse._pattern import Pattern

    return Matrix(Pattern(*pattern), data)
