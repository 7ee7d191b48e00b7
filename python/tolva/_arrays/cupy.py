"""CuPy arrays."""

from collections.abc import Callable, Sequence

import cupy
import numpy as np

from tolva import _core
from tolva._arrays.dtypes import KINDS, numpy_dtype
from tolva._arrays.library import Array, Context, Exported, Library, device_index, register
from tolva._arrays.quick import QUICK_WAYS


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

    def borrow(self, view: _core.View) -> Array:
        with cupy.cuda.Device(device_index(view.device)):
            return cupy.asarray(Exported(view))

    def share(self, foreign: Array) -> Array:
        return cupy.from_dlpack(foreign)

    def current_gpu(self) -> int:
        return cupy.cuda.runtime.getDevice()

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        with cupy.cuda.Device(device_index(self.device(arrays[0]))):
            return cupy.concatenate(arrays)

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        with cupy.cuda.Device(device_index(device)):
            return cupy.empty(tuple(shape), numpy_dtype(dtype))

    def maker(self, dtype: str, device: str) -> tuple[Callable[..., Array], np.dtype]:
        if cupy.cuda.runtime.getDeviceCount() == 1:
            return cupy.empty, numpy_dtype(dtype)
        return lambda shape, _: self.empty(shape, dtype, device), numpy_dtype(dtype)

    def context(self, device: str) -> Context:
        stream = cupy.cuda.get_current_stream(device_index(device))
        return stream.ptr, lambda size: self.view(self.empty((size,), "uint8", device))


CUPY = CuPy()
register(cupy.ndarray, CUPY)


def _view_if_plain(array: Array) -> _core.View | None:
    try:
        return CUPY.view(CUPY.adopt(array)) if CUPY.dtype(array) in KINDS else None
    except ValueError:
        return None


_RUNNER = CUPY.runner = _core.Runner(CUPY, (cupy.ndarray,), 0, view=_view_if_plain, context=CUPY.context)
QUICK_WAYS[cupy.ndarray] = lambda op, operands, out, types, _: _RUNNER.run(op, operands, out, types)
