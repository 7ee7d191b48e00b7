"""Arithmetic on a matrix's values that leaves its pattern as it is. The framework differentiates it."""

from collections.abc import Callable
from typing import Any

from tolva._arrays import Array, gather, is_compiling, library_of
from tolva._arrays.dtypes import COMPLEX, KINDS
from tolva.sparse._pattern import owner_of


def scaled(
    operation: Callable[[Any, Any], Array],
    data: Array,
    factor: Any,
    owner: str = "Matrix",
    advice: str = "For the matrix product use @",
) -> Array:
    """`operation` multiplies or divides. `owner` is the class that holds the values."""
    if factor is None or isinstance(factor, (list, tuple, str)) or getattr(factor, "shape", ()) != ():
        raise TypeError(
            f"{owner}: * and / take a number or an array of rank 0, not this {type(factor).__name__}. "
            f"{advice}"
        )
    if is_compiling():
        return operation(data, factor)
    call = gather(owner, [data, factor], names=[f"the {owner.lower()}", "the factor"], keep_numbers=True)
    data, factor = call.operands
    if not call.library.mixes_types:
        data = call.library.cast(data, call.dtype)
        factor = call.library.cast(factor, call.dtype) if library_of(factor) else factor
    return operation(data, factor)


def conjugated(array: Array) -> Array:
    if is_compiling():
        return array.conj()
    library = owner_of(array)
    return library.conjugate(array) if KINDS[library.dtype(array)] == COMPLEX else array
