"""plan."""

from typing import Any

from tolva import _core
from tolva._arrays import Array, Call, library_of
from tolva._einsum import mixed
from tolva._einsum.apply import einsum_op
from tolva._einsum.block_operands import has_blocks, refuse_options
from tolva._einsum.block_plans import plan_blocks
from tolva._einsum.dtypes import COUNTED
from tolva._einsum.equation import split_arguments
from tolva._einsum.optimizers import is_optimizer, with_order_of
from tolva._einsum.options import Options, check_number, check_options, split_search_limit, with_search_limit
from tolva._einsum.plans import Layout, Plan
from tolva._epilogue import Epilogue, resolve


def _layout(call: Call, array: Array) -> Layout:
    if not call.library.has_memory(array):
        return Layout(call.library.dtype(array), tuple(array.shape))
    view = _core.View.of(call.view(array))
    return Layout(view.dtype, view.shape, view.strides)


def plan(
    equation: Any,
    *operands: Any,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: Any = None,
    optimize: Any = "auto",
    memory_limit: int | None = None,
    precision: str | None = None,
    epilogue: Any = None,
    autotune: bool = False,
    strip_exponent: bool = False,
) -> Plan:
    """Prepares a contraction for operands like these, whose values are not read. The options are einsum's.

    With `autotune`, the first run times the candidate kernels and keeps the best. Results may then differ in
    rounding from one process to the next.

    Returns:
        A `Plan`. Call it with operands of the same shapes, types and device, and the same blocks.
    """
    equation, arrays = split_arguments(equation, operands)
    if has_blocks(arrays):
        refuse_options(
            beta=bool(beta),
            memory_limit=memory_limit is not None,
            epilogue=epilogue is not None,
            autotune=autotune,
            strip_exponent=strip_exponent,
        )
        return plan_blocks(equation, arrays, alpha, dtype, optimize, precision)
    optimize, elements = split_search_limit(optimize)
    options = check_options(
        dtype, "auto" if is_optimizer(optimize) else optimize, memory_limit, precision, autotune
    )
    options = options._replace(strip_exponent=bool(strip_exponent))
    parts = mixed.gather_mixed(arrays, None, epilogue, options.dtype)
    call = parts.call
    options = with_search_limit(options, elements, call.dtype)
    if is_optimizer(optimize):
        options = with_order_of(optimize, options, equation, parts.shapes)
    if options.precision is None:
        options = options._replace(precision=call.library.matmul_precision(call.operands[0]) or "full")
    layouts = [_layout(call, operand) for operand in call.operands]
    for index, matrix in parts.matrices.items():
        layouts[index] = Layout(layouts[index].dtype, matrix.shape)
    dtype = options.dtype or call.dtype
    if options.dtype is None and dtype in COUNTED and call.library.counts_in_int64:
        specs = [_core.Spec(dtype, layout.shape) for layout in layouts]
        dtype = einsum_op(equation, Options(), counts=True).results(specs)[0].dtype
    factors = check_number("alpha", alpha), check_number("beta", beta)
    if (bound := resolve(epilogue, "einsum")) and parts.epilogue:
        # What the core reads may be a copy, which later changes to the user's array would not reach.
        pairs = zip(bound.arguments, parts.epilogue.arguments, strict=True)
        kept = tuple(given if library_of(given) else converted for given, converted in pairs)
        bound = Epilogue(bound.kernel, kept)
    prepared = Plan(equation, layouts, call.device, dtype, options, *factors, parts.matrices, bound)
    _ = prepared.shape  # Plans now, so that errors are raised here.
    return prepared
