"""C parameter types, and the little that is done to arrays on their way to a kernel."""

import contextlib
import functools
import math
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tolva import _core
from tolva._arrays import ITEM_SIZES, Array, Library, library_of
from tolva._arrays.library import device_index

# fmt: off
_DTYPES = {
    "float": "float32", "double": "float64", "half": "float16", "half2": "float16", "bool": "bool",
    "char": "int8", "short": "int16", "int": "int32", "long": "int64", "long long": "int64",
    "unsigned char": "uint8", "unsigned short": "uint16", "unsigned": "uint32", "unsigned int": "uint32",
    "unsigned long": "uint64", "unsigned long long": "uint64", "size_t": "uint64",
}
# fmt: on


class CType(NamedTuple):
    #: None for a type that tolva does not know, which takes any array.
    dtype: str | None
    is_const: bool
    is_pointer: bool
    is_reference: bool
    #: The array elements in one value.
    width: int


@functools.lru_cache(maxsize=256)
def parse_ctype(ctype: str) -> CType:
    words = re.findall(r"\w+", re.split(r"[*&]", ctype)[0])
    base = " ".join(word.removeprefix("__") for word in words if word not in ("const", "volatile"))
    return CType(_DTYPES.get(base), "const" in words, "*" in ctype, "&" in ctype, 2 if base == "half2" else 1)


def is_number(value: Any) -> bool:
    return isinstance(value, (numbers.Real, np.bool_))


def library(array: Array) -> Library:
    found = library_of(array)
    assert found is not None
    return found


def size(array: Array) -> int:
    return math.prod(array.shape)


def describe(array: Array) -> _core.View:
    view = library(array).view(array)
    return view if isinstance(view, _core.View) else _core.View.of(view)


def is_torch(array: Array) -> bool:
    return library(array).name == "PyTorch"


def raw(array: Array) -> Array:
    """The array's memory, out of autograd's sight, as it is to the kernel."""
    return array.data if is_torch(array) else array


def empty_like(array: Array, shape: Sequence[int], dtype: str | None = None) -> Array:
    owner = library(array)
    return owner.empty(shape, dtype or owner.dtype(array), owner.device(array))


def dense(array: Array, width: int) -> Array:
    """The array, or a copy if it is not row-major or not aligned to `width` elements."""
    plain = (
        array.is_contiguous() and not (array.is_neg() or array.is_conj())
        if is_torch(array)
        else array.flags.c_contiguous
    )
    if plain and describe(array).address % (width * ITEM_SIZES[library(array).dtype(array)]) == 0:
        return array
    copy = empty_like(array, array.shape)
    copy[...] = raw(array)
    return copy


def pad(array: Array, shape: Sequence[int]) -> Array:
    """A copy, viewed as `shape`, with each row's last element twice."""
    rows = raw(array).reshape(shape)
    padded = empty_like(array, (*shape[:-1], shape[-1] + 1))
    padded[..., :-1] = rows
    padded[..., -1:] = rows[..., -1:]
    return padded


def write_back(original: Array, copy: Array) -> None:
    if size(copy) != size(original):
        copy = copy[..., :-1]
    raw(original)[...] = raw(copy).reshape(original.shape)


def stream_handle(stream: Any) -> int:
    for attribute in ("cuda_stream", "ptr"):
        stream = getattr(stream, attribute, stream)
    if not isinstance(stream, int):
        raise TypeError(
            f"auto_cuda: stream must be a torch or CuPy stream, or its address, but is {stream!r}"
        )
    return stream


@contextlib.contextmanager
def on_stream(owner: Library, device: str, handle: int) -> Iterator[None]:
    """Moves a library's work to a stream, in order with what its own stream does before and after."""
    index = device_index(device)
    if owner.context(device)[0] == handle or owner.name not in ("PyTorch", "CuPy"):
        yield
    elif owner.name == "PyTorch":
        from torch import cuda

        own = cuda.current_stream(index)
        other = cuda.ExternalStream(handle, index) if handle else cuda.default_stream(index)
        other.wait_stream(own)
        with cuda.stream(other):
            yield
        own.wait_stream(other)
    else:
        import cupy

        with cupy.cuda.Device(index):
            before, during = cupy.cuda.get_current_stream(), cupy.cuda.ExternalStream(handle, index)
            during.wait_event(before.record())
            with during:
                yield
            before.wait_event(during.record())
