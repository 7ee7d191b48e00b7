"""An array library for the stand-in's devices, much like CuPy without its arithmetic."""

import ctypes
import math
import weakref

import numpy as np

import standin
from tolva import _core
from tolva._arrays.dtypes import numpy_dtype
from tolva._arrays.library import Library, device_index, register


class Array:
    """`host` is a NumPy view of the device's memory."""

    # So that NumPy leaves `ndarray @ Array` alone, and no array of objects is made by mistake.
    __array_ufunc__ = None

    def __init__(self, host, device):
        self.host = host
        self.device = device

    def __array__(self, dtype=None, copy=None):
        raise TypeError("an array on a GPU is not converted implicitly: use get()")

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "flags"):
            return getattr(self.host, name)
        raise AttributeError(name)

    def __len__(self):
        return len(self.host)

    def __repr__(self):
        return f"Array({self.host!r}, {self.device!r})"

    def _wrap(self, result):
        result = np.asarray(result)
        is_view = np.may_share_memory(result, self.host)
        return Array(result, self.device) if is_view else asarray(result, self.device)

    def __getitem__(self, index):
        return self._wrap(self.host[index.host if isinstance(index, Array) else index])

    def __setitem__(self, index, values):
        self.host[index] = values.host if isinstance(values, Array) else values

    def get(self):
        return self.host.copy(order="K")

    def copy(self):
        return asarray(self.host, self.device)

    def astype(self, dtype):
        return asarray(self.host.astype(dtype), self.device)

    def reshape(self, *shape):
        return self._wrap(self.host.reshape(*shape))

    def transpose(self, *axes):
        return self._wrap(self.host.transpose(*axes))

    def swapaxes(self, first, second):
        return self._wrap(self.host.swapaxes(first, second))

    @property
    def T(self):
        return self.transpose()


def empty(shape, dtype, device="cuda:0"):
    """Every bit is set, which is NaN in a floating-point type."""
    dtype = numpy_dtype(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    size = math.prod(shape) * dtype.itemsize
    address = standin.library().standin_allocate(size, device_index(device))
    if address is None:
        raise MemoryError("out of memory")
    memory = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, standin.library().standin_release, address).atexit = False
    return Array(np.ndarray(shape, dtype, memory), device)


def asarray(values, device="cuda:0"):
    """A row-major copy."""
    values = np.asarray(values)
    array = empty(values.shape, values.dtype, device)
    array.host[...] = values
    return array


class StandIn(Library):
    name = "stand-in"
    #: The current stream.
    stream = 0

    def device(self, array):
        return array.device

    def view(self, array):
        host = _core.View.of(array.host)
        return _core.View(host.address, host.dtype, array.device, host.shape, host.strides, array)

    def from_numpy(self, array, device):
        return asarray(array, device)

    def to_numpy(self, array):
        return array.get()

    def empty(self, shape, dtype, device):
        return empty(shape, dtype, device)

    def context(self, device):
        return self.stream, lambda size: self.view(empty([size], "uint8", device))


LIBRARY = StandIn()
register(Array, LIBRARY)
