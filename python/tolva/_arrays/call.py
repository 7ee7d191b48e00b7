"""The rules for mixing operands, applied once for every operation."""

import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tolva._arrays.dtypes import FLOATING, INTEGER, ITEM_SIZES, KINDS, name_of, numpy_dtype, widest, with_weak
from tolva._arrays.library import Array, Context, Library, library_of
from tolva._arrays.numpy import NUMPY
from tolva._arrays.quick import ANY_TYPES
from tolva._arrays.tracing import is_symbolic
from tolva._core import Op, Spec, View

_VIEWED_AS_THEY_ARE = (np.ndarray, float, Spec, View)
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

    def replace(self, operands: list[Array], out: Array, dtype: str | None = None) -> "Call":
        return Call(self.operation, self.library, self.device, dtype or self.dtype, operands, out)

    def apply(self, op: Op, outs: Sequence[Array] | None = None) -> Sequence[Array]:
        """All results of an operation on the operands, which are arrays and floats.

        `outs` has an array to write to, or None, for each of the first results. By default that is `out`.
        """
        if outs is None:
            outs = () if self.out is None else (self.out,)
        return self.library.apply(self, op, outs)

    def run(self, op: Op, outs: Sequence[Array] = ()) -> Sequence[Array]:
        """As `apply`, but straight on the arrays' memory. A Spec may stand for an unread operand."""
        runner = self.library.runner
        if runner and not outs and (results := runner.run(op, tuple(self.operands), None, ANY_TYPES)):
            return results
        views = self.views()
        specs = op.results(views)
        calls = [self.replace(self.operands, out) for out, _ in itertools.zip_longest(outs, specs)]
        buffers = [
            self.empty(spec.shape, spec.dtype, spec.order) if call.out is None else call.result((), "")
            for call, spec in zip(calls, specs, strict=True)
        ]
        op.run(views, [self.view(buffer) for buffer in buffers], self.context())
        return [call.finish(buffer) for call, buffer in zip(calls, buffers, strict=True)]

    def view(self, array: Array) -> Any:
        """An operand or a buffer as the core takes it. What is no array stays as it is."""
        return array if array is None or isinstance(array, _VIEWED_AS_THEY_ARE) else self.library.view(array)

    def views(self) -> list[Any]:
        return [self.view(operand) for operand in self.operands]

    def context(self) -> Context:
        return self.library.context(self.device)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int] = ()) -> Array:
        """A new buffer. `order` lists its axes from the outermost in memory, if the library allows that."""
        size = math.prod(shape) * ITEM_SIZES[dtype]
        try:
            if size > sys.maxsize // 2:
                raise MemoryError("no machine has so much")
            return self.library.empty_in_order(shape, dtype, self.device, order)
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
            return self.library.finish(buffer, self.device, self.operands)
        if buffer is not None:
            self._library_of_out().commit(self.out, buffer)
        return self.out if buffer is not None else None

    def _library_of_out(self) -> Library:
        return NUMPY if isinstance(self.out, np.ndarray) else self.library


def without_numbers(op: Op, operands: Sequence[Any]) -> tuple[Op, list[Array]]:
    """An Op that holds the floats among the operands, for a graph. And the other operands."""
    numbers = {place: x for place, x in enumerate(operands) if isinstance(x, float)}
    arrays = [x for place, x in enumerate(operands) if place not in numbers]
    return op.with_numbers(list(numbers), list(numbers.values())), arrays


def gather(
    operation: str,
    operands: Iterable[Any],
    out: Array = None,
    *,
    names: Sequence[str] | None = None,
    keep_numbers: bool = False,
    widen_to: str | None = None,
    number_type: Callable[[str], str] | None = None,
    apart: int | None = None,
) -> Call:
    """Finds the library, device and type of a call, and converts the operands to that library.

    Arrays keep their types, and None stays None. Numbers become arrays of rank 0 in the promoted type, or
    Python numbers with `keep_numbers` (float64 tensors if symbolic). Where `widen_to` is the wider type they
    take that, so that they are not rounded on their way to it. Or `number_type` gives their type from the
    promoted one. `names` are what messages call the operands. The array at `apart` is not promoted with them.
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
                if place != device and any(map(library.is_traced, values)):
                    place = device  # Where a traced call runs is for the framework to say.
                elif owner is NUMPY and library.copies_constants and index < len(values) - 1:
                    place = device  # As in the framework's own functions, and in a trace.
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
                if index != apart:
                    arrays.append(values[index])
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{operation}: {label(index)}: {error}") from None

    dtype = _promote(operation, library, arrays, weak.values())
    for index in weak:
        if keep_numbers and type(values[index]) in _NUMBER_TYPES:
            continue
        wide = number_type(dtype) if number_type else widest(dtype, widen_to or dtype)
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
