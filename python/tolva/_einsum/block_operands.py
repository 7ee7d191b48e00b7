"""einsum of block tensors."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tolva._arrays import Array, gather
from tolva._arrays.dtypes import FLOATING, KINDS
from tolva._arrays.tracing import outside_graphs
from tolva._core import einsum as native
from tolva._einsum.apply import ZERO, contract, einsum_op
from tolva._einsum.dtypes import gather_operands
from tolva._einsum.equation import Equation
from tolva._einsum.mixed import Mixed
from tolva._einsum.optimizers import is_optimizer, with_order_of
from tolva._einsum.options import Options, check_number, check_options
from tolva.blocks._contraction import Contraction, plan_contraction
from tolva.blocks._graph import apply
from tolva.blocks._operands import Outline
from tolva.blocks._structure import Structure
from tolva.blocks._tensor import Tensor

_DEFAULTS = Options()


class Signature(NamedTuple):
    """All of the operands that a contraction depends on."""

    outlines: tuple[Outline, ...]
    types: tuple[str, ...]
    #: That of the result.
    dtype: str

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [item.shape if isinstance(item, Structure) else item for item in self.outlines]


def has_blocks(arguments: Sequence[Any]) -> bool:
    """The operands may have come as one list."""
    if len(arguments) == 1 and type(arguments[0]) in (list, tuple):
        arguments = arguments[0]
    return True in [isinstance(argument, Tensor) for argument in arguments]


def refuse_options(**is_given: bool) -> None:
    for name, given in is_given.items():
        if given:
            raise TypeError(f"einsum: {name} does not go with block tensors")


def read_operands(operands: Sequence[Any], dtype: str | None) -> tuple[Signature, Sequence[Array]]:
    types = [x._type("einsum") for x in operands if isinstance(x, Tensor)]
    arrays = [x._data if isinstance(x, Tensor) else x for x in operands]
    promoted = types[0]
    if len(types) < len(operands) or len(set(types)) > 1 or len(set(map(type, arrays))) > 1:
        call = gather_operands(arrays, None, dtype)
        arrays, promoted, types = call.operands, call.dtype, list(map(call.library.dtype, call.operands))
    if dtype is not None and KINDS[dtype] < max(FLOATING, KINDS[promoted]):
        raise TypeError(f"einsum: block tensors of type {promoted} cannot be contracted in {dtype}")
    outlines = [
        x._structure if isinstance(x, Tensor) else _known_shape(index, arrays[index])
        for index, x in enumerate(operands)
    ]
    return Signature(tuple(outlines), tuple(types), dtype or promoted), arrays


def _known_shape(index: int, array: Array) -> tuple[int, ...]:
    if None in (shape := tuple(array.shape)):
        raise ValueError(
            f"einsum: beside block tensors the shape of operand {index} must be known, but is {shape}"
        )
    return tuple(map(int, shape))


def read_options(dtype: Any, optimize: Any, precision: Any) -> Options:
    """But for an optimizer, which needs the operands."""
    if dtype is precision is None and optimize is _DEFAULTS.search:
        return _DEFAULTS
    return check_options(dtype, "auto" if is_optimizer(optimize) else optimize, None, precision)


def with_optimizer(options: Options, optimize: Any, equation: Equation, signature: Signature) -> Options:
    if is_optimizer(optimize):
        options = with_order_of(optimize, options, equation, signature.shapes)
        refuse_options(slicing=options.sliced is not None)
    return options


def label_name(equation: Equation, label: int) -> str:
    if isinstance(equation, str):
        return chr(label) if chr(label).isalpha() and chr(label) in equation else "..."
    return equation.names[label] if label < len(equation.names) else "..."


@functools.lru_cache(maxsize=256)
def find_contraction(equation: Equation, signature: Signature, options: Options) -> Contraction:
    ranks = list(map(len, signature.shapes))
    *terms, output = map(tuple, native.resolved_terms(einsum_op(equation, _DEFAULTS), ranks))
    return plan_contraction(
        terms,
        output,
        lambda label: f"label '{label_name(equation, label)}'",
        *signature,
        options.search,
        options.path,
    )


def run_contraction(contraction: Contraction, arrays: Sequence[Array], alpha: Any) -> Any:
    if (alpha := check_number("alpha", alpha)) == 1:
        result = apply("einsum", contraction.op, *arrays)[0]
    else:
        call = gather("einsum", apply("einsum", contraction.unrounded, *arrays))
        result = contract(Mixed(call, {}, None), "...->...", Options(dtype=contraction.dtype), alpha, ZERO)
    return result if contraction.structure is None else Tensor(contraction.structure, result)


@outside_graphs
def contract_blocks(
    equation: Equation, operands: Sequence[Any], alpha: Any, dtype: Any, optimize: Any, precision: Any
) -> Any:
    options = read_options(dtype, optimize, precision)
    signature, arrays = read_operands(operands, options.dtype)
    options = with_optimizer(options, optimize, equation, signature)
    return run_contraction(find_contraction(equation, signature, options), arrays, alpha)
