"""CuPy arrays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import cupy
import numpy as np

from tolva import _core
from tolva._arrays.dtypes import numpy_dtype
from tolva._arrays.library import Array, Library, device_index, register

if TYPE_CHECKING:
    from tolva._core import Context


class CuPy(Library):
    name = "CuPy"

    def device(self, array: Array) -> str:
        # An array without elements may have no memory, and then no device.
        index = array.data.device_id
        return f"cuda:{index if index >= 0 else cupy.cuda.runtime.getDevice()}"

    def adopt(self, array: Array) -> Array:
        size = array.itemsize
        if not array.dtype.isnative or array.data.ptr % size or any(step % size for step in array.strides):
            raise ValueError("a CuPy array must be in native byte order and aligned to its elements")
        return array

    def view(self, array: Array) -> _core.View:
        size = array.itemsize
        strides = [step // size for step in array.strides]
        return _core.View(array.data.ptr, self.dtype(array), self.device(array), array.shape, strides, array)

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        with cupy.cuda.Device(device_index(device)):
            return cupy.asarray(array)

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        with cupy.cuda.Device(device_index(device)):
            return cupy.empty(tuple(shape), numpy_dtype(dtype))

    def context(self, device: str) -> "Context":
        stream = cupy.cuda.get_current_stream(device_index(device))
        return stream.ptr, lambda size: self.view(self.empty((size,), "uint8", device))


register(cupy.ndarray, CuPy())
