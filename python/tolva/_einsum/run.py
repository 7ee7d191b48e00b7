"""Runs a contraction in the core, on arrays that have memory and need no gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tolva._arrays import Array, Call
from tolva._arrays.dtypes import name_of
from tolva._arrays.library import DEFAULT_CONTEXT
from tolva._arrays.numpy import NUMPY
from tolva._core import einsum as native
from tolva._einsum.equation import Equation, parse
from tolva._einsum.options import Options, to_native, with_dtype

DEFAULT_OPTIONS = to_native(Options())


def run(call: Call, equation: Equation, options: Options, alpha: complex = 1, beta: complex = 0) -> Array:
    dtype = options.dtype or call.dtype
    parsed, views = parse(equation), call.views()
    result = call.result(parsed.shape(views), dtype)
    settled = to_native(with_dtype(options, dtype))
    native.run(parsed, views, call.view(result), alpha, beta, settled, call.context())
    return call.finish(result)


def _quick_numpy(equation: str, arrays: tuple[Any, ...]) -> Array:
    for array in arrays:
        if type(array) is not np.ndarray:
            return None
    dtype = name_of(arrays[0].dtype)
    return native.quick(
        parse(equation),
        arrays,
        lambda shape: NUMPY.empty(shape, dtype, "cpu"),
        DEFAULT_OPTIONS,
        DEFAULT_CONTEXT,
    )


#: By the first operand's type, a short cut for calls with default options. It may decline with None.
QUICK: dict[type, Callable[[str, tuple[Any, ...]], Array]] = {np.ndarray: _quick_numpy}
