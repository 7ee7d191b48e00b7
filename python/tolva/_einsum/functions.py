"""einsum."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tolva._arrays import Array, Call, is_compiling, is_symbolic, recordable, traceable, untraced
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._core import Spec
from tolva._core.einsum import MAX_OPERANDS
from tolva._einsum import mixed, numpy_options
from tolva._einsum.apply import (
    AUTO,
    EXACT_IN_FLOAT,
    ONE,
    ZERO,
    contract,
    contract_plainly,
    contract_quickly,
    einsum_op,
)
from tolva._einsum.block_operands import contract_blocks, has_blocks, refuse_options
from tolva._einsum.dtypes import gather_operands
from tolva._einsum.equation import Equation, split_arguments, without_scalars
from tolva._einsum.optimizers import is_optimizer, with_order_of
from tolva._einsum.options import Options, check_factors, check_options, split_search_limit, with_search_limit
from tolva._einsum.progress import NEEDS_EAGER, with_progress
from tolva._epilogue import pack_epilogue, unpack_epilogue
from tolva.sparse._operands import is_sparse

_FOLDED = frozenset({int, float})
#: The normal range of float32, in which the core may apply alpha.
_LEAST_FOLDED, _MOST_FOLDED = 2.0**-126, 2.0**127


@recordable
def einsum(
    equation: Any,
    *operands: Any,
    out: Array = None,
    alpha: complex = ONE,
    beta: complex = ZERO,
    dtype: Any = None,
    optimize: Any = AUTO,
    memory_limit: int | None = None,
    precision: str | None = None,
    epilogue: Any = None,
    order: str | None = None,
    casting: str | None = None,
    strip_exponent: bool = False,
    progress: bool | Callable[[float], Any] = False,
) -> Array:
    """Computes `alpha * contraction + beta * out`.

    The grammar is that of numpy.einsum, with its interleaved form `einsum(a, labels, b, labels, output)`.
    Beyond it, any letter is a label (any hashable value in the interleaved form), output labels may repeat,
    and an ellipsis that the output leaves out is summed. An operand may be a tolva.sparse.Matrix
    or a tolva.blocks.Tensor.

    Args:
        equation: The labels of each operand's axes and of the result's, such as "ij,jk->ik".
        operands: Arrays of one library, numbers, and sparse matrices or block tensors.
        out: Any writable view to hold the result. By default the result is a new row-major array.
        alpha: A number that multiplies the contraction.
        beta: A number that multiplies `out`. With 0, `out` is not read.
        dtype: The type of the computation and of a new result. By default it is the operands' promoted type,
            widened by that of `out`.
        optimize: "auto", "greedy", "optimal", a bool, a path in NumPy's or opt_einsum's form, NumPy's pair
            of a search and a limit in elements, a cotengra tree with its sliced labels, or an optimizer of
            cotengra or opt_einsum.
        memory_limit: A bound on temporary bytes, met by slicing if need be.
        precision: "full" or "tf32". The default is "full", or torch's matmul setting for torch tensors.
        epilogue: "relu", "gelu", "silu" or a bound elementwise kernel, applied last.
        order: The layout of a new result, as in NumPy. The default is "C".
        casting: The casts that are allowed, as in NumPy. The default is "same_kind".
        strip_exponent: Whether to keep powers of ten apart, for results beyond the range of their type.
        progress: True shows a bar with the time left. A function is told the share that is done.

    Returns:
        `out`, or a new array of the operands' library. With `strip_exponent`, two arrays: the result is
        `mantissa * 10**exponent`. With block tensors, a block tensor unless no label is left.
    """
    if is_compiling():
        if has_blocks(operands) or has_blocks([equation]):
            settings = alpha, beta, dtype, optimize, memory_limit, precision, order, casting, strip_exponent
            return untraced(_einsum_with, (equation, *operands), out, settings, epilogue, progress)
        if progress:
            raise TypeError(NEEDS_EAGER)
        if is_optimizer(optimize):
            raise TypeError("einsum: a compiled function takes a tree or an optimizer only through a plan")
        settings = alpha, beta, dtype, optimize, memory_limit, precision, order, casting, strip_exponent
        return _einsum_in_graph(
            mixed.pack((equation, *operands)), out, settings, pack_epilogue("einsum", epilogue)
        )
    is_text = type(equation) is str and 0 < len(operands) <= MAX_OPERANDS
    if not is_text:
        equation, operands = split_arguments(equation, operands)
    has_optimizer = optimize is not AUTO and is_optimizer(optimize)
    is_usual = order is casting is None and strip_exponent is progress is has_optimizer is False
    if is_usual:
        is_default = dtype is memory_limit is precision is epilogue is None and optimize is AUTO
        if is_default and alpha is ONE and beta is ZERO:
            result = contract_plainly(equation, operands, out)
        else:
            result = contract_quickly(
                equation, operands, out, alpha, beta, dtype, optimize, memory_limit, precision, epilogue
            )
        if result is not None:
            return result
    equation, arrays = split_arguments(equation, operands) if is_text else (equation, operands)
    if has_blocks(arrays):
        refuse_options(
            out=out is not None,
            beta=bool(beta),
            memory_limit=memory_limit is not None,
            epilogue=epilogue is not None,
            order=order is not None,
            casting=casting is not None,
            strip_exponent=strip_exponent,
            progress=bool(progress),
        )
        return contract_blocks(equation, arrays, alpha, dtype, optimize, precision)
    optimize, elements = split_search_limit(optimize)
    options = check_options(dtype, AUTO if has_optimizer else optimize, memory_limit, precision)
    alpha, beta = check_factors(alpha, beta, out)
    if is_usual and epilogue is elements is None and not any(map(is_sparse, arrays)):
        may_fold = options.dtype is options.path is None and not _FOLDED.isdisjoint(map(type, arrays))
        if may_fold and (folded := _fold_numbers(equation, arrays, out, alpha)):
            call, equation, alpha = folded
        else:
            call = gather_operands(arrays, out, options.dtype)
        return contract(mixed.Mixed(call, {}, None), equation, options, alpha, beta)
    parts = mixed.gather_mixed(arrays, out, epilogue, options.dtype)
    options = with_search_limit(options, elements, parts.call.dtype)
    if has_optimizer:
        options = with_order_of(optimize, options, equation, parts.shapes)
    options = options._replace(strip_exponent=bool(strip_exponent))
    finish = functools.partial(_contract_in_order, parts, equation, options, alpha, beta, order)
    if casting is not None:
        numpy_options.check_casting(casting, parts.call, arrays, options.dtype)
    if casting == "unsafe":
        return with_progress(
            progress, parts.call, lambda: numpy_options.cast_unsafely(parts.call, options.dtype, finish)
        )
    return with_progress(progress, parts.call, lambda: finish(parts.call))


def _contract_in_order(
    parts: mixed.Mixed, equation: Equation, options: Options, alpha: Any, beta: Any, order: Any, call: Call
) -> Array:
    is_fortran = order is not None and numpy_options.is_column_major(order, call)
    return contract(parts._replace(call=call), equation, options, alpha, beta, "F" if is_fortran else None)


@functools.lru_cache(maxsize=256)
def _check_shapes(equation: Equation, shapes: tuple[tuple[int, ...], ...]) -> None:
    einsum_op(equation, Options()).results([Spec("bool", shape) for shape in shapes])


def _fold_numbers(
    equation: Equation, operands: Sequence[Any], out: Array, alpha: complex
) -> tuple[Call, Equation, complex] | None:
    """A floating-point call without its numbers, and alpha times them, which costs no pass."""
    factor, kept = 1.0, {}
    for index, operand in enumerate(operands):
        if type(operand) is float or (type(operand) is int and abs(operand) <= EXACT_IN_FLOAT):
            factor *= operand
        else:
            kept[index] = operand
    if len(kept) in (0, len(operands)) or is_symbolic(alpha):
        return None
    if not _LEAST_FOLDED <= abs(alpha * factor) <= _MOST_FOLDED:  # Zero too, which must not hide an infinity.
        return None
    call = gather_operands(kept.values(), out, None, [f"operand {index}" for index in kept])
    shorter = without_scalars(equation, tuple(kept), len(operands))
    if shorter is None or KINDS[call.dtype] < FLOATING:
        return None
    arrays = dict(zip(kept, call.operands, strict=True))
    shapes = [arrays[index].shape if index in kept else () for index in range(len(operands))]
    if all(type(extent) is int for shape in shapes for extent in shape):  # Errors name the user's operands.
        _check_shapes(equation, tuple(map(tuple, shapes)))
    return call, shorter, alpha * factor


@traceable
def _einsum_in_graph(arguments: Sequence[Any], out: Array, settings: Sequence[Any], epilogue: Any) -> Array:
    return _einsum_with(mixed.unpack(arguments), out, settings, unpack_epilogue(epilogue), False)


def _einsum_with(
    arguments: Sequence[Any], out: Array, settings: Sequence[Any], epilogue: Any, progress: Any
) -> Array:
    names = (
        "alpha",
        "beta",
        "dtype",
        "optimize",
        "memory_limit",
        "precision",
        "order",
        "casting",
        "strip_exponent",
    )
    named = dict(zip(names, settings, strict=True))
    return einsum(*arguments, out=out, epilogue=epilogue, progress=progress, **named)
