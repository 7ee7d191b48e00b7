"""Each operation on arrays in memory: allocates the result and calls the core."""

from typing import Any

from tolva._arrays import Array, Call, gather
from tolva._epilogue import Epilogue
from tolva.sparse._pattern import Pattern


def product_shape(pattern: Pattern, x_shape: Any, axis: int) -> list[int]:
    """The core refuses an operand that lacks the axis."""
    shape = list(x_shape)
    if shape:
        shape[max(axis, -len(shape))] = pattern.shape[0]
    return shape


def multiply(call: Call, pattern: Pattern, axis: int, epilogue: Epilogue | None = None) -> Array:
    """The call's operands are the values, the dense operand, the bias and the epilogue's arguments."""
    data, x, bias = map(call.view, call.operands[:3])
    fused = None if epilogue is None else epilogue.view(call, call.operands[3:] or epilogue.arguments)
    result = call.result(product_shape(pattern, call.operands[1].shape, axis), call.dtype)
    pattern.native(data).multiply(
        call.operation,
        data,
        pattern.transposed,
        x,
        axis,
        call.view(result),
        call.dtype,
        call.context(),
        bias,
        fused,
    )
    return call.finish(result)


def add(call: Call, pattern: Pattern) -> Array:
    """The operands are the values and the dense array, or None for zeros."""
    data, dense = call.views()
    result = call.result(pattern.shape, call.dtype)
    pattern.native(data).add(data, pattern.transposed, dense, call.view(result), call.context())
    return call.finish(result)


def sample(call: Call, pattern: Pattern, data_shape: Any) -> Array:
    """The operands are the two factors."""
    x, y = call.views()
    result = call.empty(data_shape, call.dtype)
    data = call.view(result)
    pattern.native(data).sample(pattern.transposed, x, y, data, call.context())
    return call.finish(result)


def arrays(pattern: Pattern, data: Array) -> tuple[Array, Array, Array]:
    """New arrays of data, indices and indptr that store the matrix row by row."""
    call = gather("transpose", [data])
    values = call.view(call.operands[0])
    structure = pattern.native(values)
    entries, *block = data.shape
    block = block[::-1] if pattern.transposed else block
    wide = max(entries, pattern.shape[1] // (block[1] if block else 1)) >= 2**31
    types = [
        "int64" if wide else call.library.default_dtype(given.dtype)
        for given in (structure.indices, structure.indptr)
    ]
    new_data = call.empty((entries, *block), call.dtype)
    indices = call.empty((entries,), types[0])
    indptr = call.empty((pattern.shape[0] // (block[0] if block else 1) + 1,), types[1])
    views = call.view(new_data), call.view(indices), call.view(indptr)
    structure.transpose(values, not pattern.transposed, *views, call.context())
    return call.finish(new_data), call.finish(indices), call.finish(indptr)
