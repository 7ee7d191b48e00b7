"""What tolva needs from an array library."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tolva import _core
from tolva._arrays.dtypes import KINDS, name_of, numpy_dtype
from tolva._core import Op, Runner, Spec

if TYPE_CHECKING:
    from tolva._arrays.call import Call

Array: TypeAlias = Any
#: A stream, and a function from a size in bytes to a view of that much memory.
Context: TypeAlias = tuple[int, Callable[[int], Any] | None]

DEFAULT_CONTEXT: Context = (0, None)


class Exported:
    """A dense view of the core's, for a library to wrap."""

    def __init__(self, view: _core.View) -> None:
        self.view = view
        interface = {
            "shape": view.shape,
            "typestr": numpy_dtype(view.dtype).str,
            "data": (view.address, False),
        }
        if view.device == "cpu":
            self.__array_interface__ = interface | {"version": 3}
        else:
            self.__cuda_array_interface__ = interface | {"version": 2}


class Library:
    """An adapter. Its errors leave the operation's name to the caller."""

    name: str
    #: Whether lists and NumPy scalars count in promotion as arrays do, or only by their kind.
    has_numpy_rules = True
    #: Whether its own arithmetic takes operands of different types.
    mixes_types = True
    #: Whether a sum of bools or narrow integers within one array is taken in int64.
    counts_in_int64 = False
    #: Whether tensordot lets a contracted extent of 1 stand for any other.
    broadcasts_contracted_axes = False
    #: Whether its arrays can be other than row-major.
    has_strides = True
    #: Whether the framework may copy the arrays that a traced function holds, and so change their addresses.
    copies_constants = False
    #: Whether an object that is moved from a GPU to the CPU keeps arrays of this library, and not NumPy's.
    serves_the_cpu = False
    #: Runs a call on ordinary arrays in one step. New results come from `maker`, or from `empty_beside` if
    #: they are large and on a CPU, or have an order that the maker cannot give.
    runner: Runner | None = None

    def apply(self, call: "Call", op: Op, outs: Sequence[Array]) -> Sequence[Array]:
        """Runs the operation, by way of the framework if that has to know of it. See `Call.apply`."""
        return call.run(op, outs)

    def dtype(self, array: Array) -> str:
        return name_of(array.dtype)

    def device(self, array: Array) -> str:
        raise NotImplementedError

    def public_device(self, array: Array) -> Any:
        """The device as users of the library expect to see it."""
        return self.device(array)

    def current_gpu(self) -> int:
        return 0

    def adopt(self, array: Array) -> Array:
        """The same values in a form that `view` can describe: the array itself, as a rule."""
        return array

    def is_traced(self, array: Array) -> bool:
        """Whether this is an array of the library that only stands for later values."""
        return False

    def may_have_derivative(self, array: Array) -> bool:
        """Whether taking its value as a number could cut a derivative off."""
        return self.is_traced(array)

    def has_memory(self, array: Array) -> bool:
        """False where a trace or a transform hides the values."""
        return not self.is_traced(array)

    def is_sparse(self, array: Array) -> bool:
        return False

    def is_variable(self, array: Array) -> bool:
        """Whether later assignments to `array` do not reach what `adopt` gives."""
        return False

    def view(self, array: Array) -> Any:
        """What the core takes for a tensor."""
        raise NotImplementedError

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        raise NotImplementedError

    def borrow(self, view: _core.View) -> Array:
        """An operand for `Call.apply` over memory of the core's, which it keeps alive."""
        return np.asarray(Exported(view)) if view.device == "cpu" else view

    def share(self, foreign: Array) -> Array:
        """An array over the GPU memory of another library's, if this library can make one."""
        return foreign

    def from_symbol(self, number: Any, dtype: str, device: str) -> Array:
        """An array of rank 0 from a number whose value is only known when a compiled graph runs."""
        raise NotImplementedError

    def to_numpy(self, array: Array) -> np.ndarray:
        """The values on the host, which may share the array's memory."""
        return np.asarray(array)

    def known_values(self, array: Array) -> np.ndarray | None:
        """As `to_numpy`, also while a derivative follows the array. None if they are only known later."""
        return None if self.is_traced(array) else self.to_numpy(array)

    def indexable(self, array: Array) -> Array:
        """The values in an array that takes NumPy's indices, with their gradients if it can."""
        return self.to_numpy(array)

    def move(self, array: Array, device: str) -> Array:
        return self.from_numpy(self.to_numpy(array), device)

    def cast(self, array: Array, dtype: str) -> Array:
        return array.astype(numpy_dtype(dtype))

    def conjugate(self, array: Array) -> Array:
        return array.conj()

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return array.reshape(tuple(shape))

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """A new array from flat ones of one type."""
        return self.from_numpy(np.concatenate(list(map(self.to_numpy, arrays))), self.device(arrays[0]))

    def promote(self, arrays: Sequence[Array]) -> str:
        # The highest kind first, as in NumPy: int8, uint8 and float16 give float16 in any order.
        types = sorted(set(map(self.dtype, arrays)), key=KINDS.__getitem__, reverse=True)
        return functools.reduce(_core.promote, types)

    def autocast_type(self, device: str) -> str | None:
        """The half type that matrix products on the device are asked to run in at present, if any."""
        return None

    def matmul_precision(self, array: Array) -> str | None:
        """ "tf32" if the library's settings allow that for products of this array."""
        return None

    def dense_orders(self, array: Array) -> str:
        """ "C" if the array is row-major, "F" if it is column-major, both or neither."""
        flags = getattr(array, "flags", None)
        return "C" if flags is None else "C" * flags.c_contiguous + "F" * flags.f_contiguous

    def default_dtype(self, dtype: str) -> str:
        """The type this library gives to Python values that NumPy would store as `dtype`."""
        return dtype

    def floating_type_for(self, dtype: str) -> str | None:
        """What this library's own decompositions convert an integer type to, or None if they refuse it."""
        return "float64" if self.has_numpy_rules else None

    def product_rounding(self, array: Array) -> float:
        """The relative error that settings such as TF32 now allow in products of such arrays, or 0."""
        return 0.0

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        """A row-major buffer, which `finish` turns into a result."""
        raise NotImplementedError

    def lasting_memory(self, size: int, device: str) -> Array:
        """So many bytes of a GPU, which outlive any trace or transform."""
        return self.empty((size,), "uint8", device)

    def permute(self, buffer: Array, axes: Sequence[int]) -> Array:
        """A transposed view of a buffer."""
        return buffer.transpose(axes)

    def empty_in_order(self, shape: Sequence[int], dtype: str, device: str, order: Sequence[int]) -> Array:
        """`order` lists the buffer's axes from the outermost in memory."""
        if not self.has_strides or list(order) == sorted(order):
            return self.empty(shape, dtype, device)
        buffer = self.empty([shape[axis] for axis in order], dtype, device)
        return self.permute(buffer, [order.index(axis) for axis in range(len(shape))])

    def maker(self, dtype: str, device: str) -> tuple[Callable[..., Array], Any]:
        """A function from a shape, perhaps strides, and a type to a new array. And that type."""
        raise NotImplementedError

    def empty_beside(self, array: Array, spec: Spec) -> Array:
        return self.empty_in_order(spec.shape, spec.dtype, self.device(array), spec.order)

    def writable(self, out: Array) -> Array:
        """`out`, or a copy of it where the core cannot write it in place."""
        return self.adopt(out)

    def commit(self, out: Array, buffer: Array) -> None:
        """Called once the buffer that `writable` gave has been written."""
        if buffer is not out:
            out[...] = buffer

    def context(self, device: str) -> Context:
        """Where a call on this device runs, and where its temporary memory comes from."""
        return DEFAULT_CONTEXT

    def finish(self, buffer: Array, device: str, operands: Sequence[Array]) -> Array:
        return buffer


_ADAPTERS = {
    "numpy": "_arrays.numpy",
    "torch": "torch",  # With the operators that have names of their own.
    "cupy": "_arrays.cupy",
    "jax": "_arrays.jax",
    "jaxlib": "_arrays.jax",
    "tensorflow": "_arrays.tensorflow",
}
_registered: dict[type, Library] = {}


def register(array_type: type, library: Library) -> None:
    """Makes `library` the adapter of a type of array and of its subclasses."""
    _registered[array_type] = library
    _library_of_type.cache_clear()


@functools.lru_cache(maxsize=256)
def _library_of_type(cls: type) -> Library | None:
    for base in cls.__mro__:
        # An adapter registers itself when imported, which waits until one of its arrays turns up.
        if adapter := _ADAPTERS.get(str(base.__module__).partition(".")[0]):
            importlib.import_module(f"tolva.{adapter}")
    return next((_registered[base] for base in cls.__mro__ if base in _registered), None)


def library_of(value: object) -> Library | None:
    """The adapter of an array, or None for anything else."""
    return _library_of_type(type(value))  # type: ignore[arg-type]


def to_keep(given: Any, adopted: Array) -> Array:
    """Which of the two an object holds on to, so that it sees later changes to the user's array."""
    library = library_of(given)
    return given if library is not None and library.is_variable(given) else adopted


def device_index(device: str) -> int:
    return int(device.removeprefix("cuda:"))
