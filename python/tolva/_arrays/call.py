"""The rules for mixing operands, applied once for every operation."""

import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tolva._arrays.dtypes import FLOATING, INTEGER, ITEM_SIZES, KINDS, name_of, numpy_dtype, with_weak
from tolva._arrays.library import Array, Library, library_of
from tolva._arrays.numpy import NUMPY
from tolva._arrays.tracing import is_symbolic

if TYPE_CHECKING:
    from tolva._core import Context

_NUMBER_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


class Call:
    """One call's operands, all of one library and on one device."""

    __slots__ = ("_buffer", "device", "dtype", "library", "operands", "operation", "out")

    def __init__(
        self, operation: str, library: Library, device: str, dtype: str, operands: list[Array], out: Array
    ) -> None:
        self.operation = operation
        self.library = library
        self.device = device
        #: The operands' promoted type.
        self.dtype = dtype
        self.operands = operands
        self.out = out
        self._buffer = None

    @property
    def is_torch(self) -> bool:
        return self.library.name == "PyTorch"

    def view(self, array: Array) -> Any:
        """An operand or a buffer as the core takes it. None stays None."""
        return array if array is None or isinstance(array, np.ndarray) else self.library.view(array)

    def views(self) -> list[Any]:
        return [self.view(operand) for operand in self.operands]

    def context(self) -> "Context":
        return self.library.context(self.device)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Array:
        """A new buffer. `order` lists its axes from the outermost in memory, if the library allows that."""
        size = math.prod(shape) * ITEM_SIZES[dtype]
        try:
            if size > sys.maxsize // 2:
                raise MemoryError("no machine has so much")
            if order is not None and list(order) != sorted(order):
                buffer = self.library.empty([shape[axis] for axis in order], dtype, self.device)
                permuted = self.library.permute(buffer, [order.index(axis) for axis in range(len(shape))])
                if permuted is not None:
                    return permuted
            return self.library.empty(shape, dtype, self.device)
        except MemoryError as error:
            # CuPy's subclass cannot be made from a message.
            kind = type(error) if isinstance(error, RuntimeError) else MemoryError
            raise kind(
                f"{self.operation}: a {dtype} result of shape {tuple(shape)} takes {size / 2**30:.3g} GiB, "
                f"which cannot be allocated on {self.device} ({error})"
            ) from None
        except TypeError as error:
            raise TypeError(f"{self.operation}: {error}") from None

    def result(self, shape: Sequence[int], dtype: str) -> Array:
        """The buffer to write the result to: `out` if there is one, which the core must check."""
        if self.out is None:
            return self.empty(shape, dtype)
        try:
            self._buffer = self._library_of_out().writable(self.out)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.operation}: cannot write to out: {error}") from None
        return self._buffer

    def finish(self, buffer: Array) -> Array:
        """A written buffer, as the array that the user gets."""
        if buffer is not self._buffer:
            return self.library.finish(buffer, self.device)
        if buffer is not None:
            self._library_of_out().commit(self.out, buffer)
        return self.out if buffer is not None else None

    def _library_of_out(self) -> Library:
        return NUMPY if isinstance(self.out, np.ndarray) else self.library


def gather(
    operation: str,
    operands: Iterable[Any],
    out: Array = None,
    *,
    names: Sequence[str] | None = None,
    keep_numbers: bool = False,
    widen_to: str | None = None,
) -> Call:
    """Finds the library, device and type of a call, and converts the operands to that library.

    Arrays keep their types, and None stays None. Numbers become arrays of rank 0 in the promoted type, or
    Python numbers with `keep_numbers` (float64 tensors if symbolic). Where `widen_to` is the wider type they
    take that, so that they are not rounded on their way to it. `names` are what messages call the operands.
    """
    values = [*operands, out]
    owners = [library_of(value) for value in values]

    def label(index: int) -> str:
        return "out" if index == len(values) - 1 else names[index] if names else f"operand {index}"

    index = len(values) - 1
    try:
        if out is not None and owners[-1] is None:
            raise TypeError(f"it must be an array, not {type(out).__name__}")
        lead = next((i for i, owner in enumerate(owners) if owner is not None and owner is not NUMPY), None)
        library, device = NUMPY if lead is None else owners[lead] or NUMPY, "cpu"
        if lead is not None:
            index = lead
            device = library.device(values[lead])

        arrays, weak = [], {}
        for index, (value, owner) in enumerate(zip(values, owners, strict=True)):
            if value is None:
                continue
            if owner is None:
                if keep_numbers and _is_typed_number(value) and library.has_numpy_rules:
                    arrays.append(value)
                value, weak_dtype = _convert(value, library, keep_numbers)
                if weak_dtype is not None:
                    values[index], weak[index] = value, weak_dtype
                    continue
            else:
                place = owner.device(value)
                if lead is not None and (place != device or owner not in (library, NUMPY)):
                    raise (TypeError if place == device else ValueError)(
                        f"it is a {owner.name} array on {place}, but {label(lead)} is a {library.name} array "
                        f"on {device}, and all must be of one library and on one device"
                    )
            source = owner or NUMPY
            _check_dtype(source.dtype(value))
            if index < len(values) - 1:
                value = source.adopt(value)
                values[index] = value if source is library else library.from_numpy(value, device)
                arrays.append(values[index])
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{operation}: {label(index)}: {error}") from None

    dtype = _promote(operation, library, arrays, weak.values())
    for index in weak:
        if keep_numbers and type(values[index]) in _NUMBER_TYPES:
            continue
        wide = max(dtype, widen_to or dtype, key=lambda name: (KINDS[name], ITEM_SIZES[name]))
        if not is_symbolic(values[index]):
            values[index] = _to_array(operation, values[index], wide, library, device)
        elif library.name == "PyTorch" and (keep_numbers or KINDS[wide] >= FLOATING):
            values[index] = library.from_symbol(values[index], "float64" if keep_numbers else wide, device)
        else:  # Only its value says whether an integer fits.
            number = int(values[index]) if weak[index] == "int64" else float(values[index])
            values[index] = _to_array(operation, number, wide, library, device)
    return Call(operation, library, device, dtype, values[:-1], out)


def _check_dtype(dtype: str) -> None:
    if dtype not in KINDS:
        raise TypeError(f"its type must be one of {', '.join(KINDS)}, but is {dtype}")


def _is_typed_number(value: Any) -> bool:
    return isinstance(value, np.generic) and name_of(value.dtype) in KINDS


def _convert(value: Any, library: Library, keep_numbers: bool) -> tuple[Any, str | None]:
    """A number or a NumPy array for what is no array, and its type if that counts only by its kind."""
    if isinstance(value, np.generic) and (keep_numbers or not library.has_numpy_rules):
        value = value.item()
    if type(value) in _NUMBER_TYPES:
        return value, _NUMBER_TYPES[type(value)]
    if is_symbolic(value):
        return value, "int64" if hasattr(value, "__index__") else "float64"
    _refuse_wrapped_tensors(value)
    array = np.asarray(value)
    dtype = name_of(array.dtype)
    if dtype not in KINDS:
        raise TypeError(
            f"it must be an array, a number or a list of numbers, not this {type(value).__name__}"
        )
    return array, None if library.has_numpy_rules else dtype


def _refuse_wrapped_tensors(value: Any) -> None:
    """NumPy would read their values, and so cut them off from their gradients."""
    level, seen = [value], set[int]()
    while level:
        examples = dict(zip(map(type, level), level, strict=True))
        for cls, item in examples.items():
            if cls.__name__ == "Variable" and cls.__module__.startswith("keras."):
                raise TypeError("a Keras variable is no array: pass its `value`")
            if (owner := library_of(item)) and owner is not NUMPY:
                raise TypeError(f"it is a sequence that holds {owner.name} arrays: stack them into one")
        if not any(issubclass(cls, (list, tuple)) for cls in examples):
            return  # Spares a long list of numbers the loops below.
        nested = {id(item): item for item in level if isinstance(item, (list, tuple))}
        level = [item for key, items in nested.items() if key not in seen for item in items]
        seen.update(nested)


def _promote(operation: str, library: Library, arrays: Sequence[Array], weak: Iterable[str]) -> str:
    try:
        dtype = library.promote(arrays) if arrays else "bool"
    except (TypeError, ValueError) as error:
        raise TypeError(f"{operation}: the operands have no common type: {error}") from None
    for name in weak:
        dtype = with_weak(dtype, library.default_dtype(name))
    return dtype


def _to_array(operation: str, value: Any, dtype: str, library: Library, device: str) -> Array:
    if dtype == "bfloat16" and library.name == "PyTorch":  # NumPy would need ml_dtypes, which torch does not.
        return library.from_numpy(_cast(operation, value, "float32"), device).bfloat16()
    return library.from_numpy(_cast(operation, value, dtype), device)


def _cast(operation: str, value: Any, dtype: str) -> np.ndarray:
    source = np.asarray(value)
    try:
        result = source.astype(numpy_dtype(dtype))
        if KINDS[dtype] != INTEGER or np.array_equal(result, source):
            return result
    except OverflowError:
        pass
    raise ValueError(f"{operation}: {value} does not fit in the operands' type, {dtype}")
