"""The Matrix class."""

import importlib.util
import math
import operator
from typing import Any

import numpy as np

from tolva import _core
from tolva._arrays import (
    Array,
    Library,
    dtype_name,
    gather,
    imported,
    is_compiling,
    library_of,
    numpy_dtype,
    to_keep,
)
from tolva._arrays.dtypes import COMPLEX, HALF_TYPES, KINDS
from tolva._arrays.library import DEFAULT_CONTEXT
from tolva._arrays.numpy import NUMPY
from tolva._einsum.mixed import is_sparse
from tolva.sparse import _dispatch
from tolva.sparse._pattern import Pattern, inspect, owner_of, view_of
from tolva.sparse._torch_protocol import TorchFunction

_PICKLE_VERSION = 1
_SMALL_RESULT_ROWS = 1 << 18


class Matrix:
    """A sparse matrix in CSR or BSR format. Make one with `matrix`, `csr` or `bsr`.

    It keeps its own checked copy of the indices, and reads its values anew at each call.
    """

    # So that `array @ matrix` comes here.
    __array_ufunc__ = None
    __array_priority__ = 1000
    ndim = 2

    def __init__(self, pattern: Pattern, data: Array = None, is_guest: bool = False) -> None:
        if not isinstance(pattern, Pattern):
            raise TypeError("Matrix: make one with tolva.sparse.matrix, csr or bsr")
        self._pattern = pattern
        #: In the order stored, which is by columns for a transpose.
        self._data = data
        #: NumPy's values were moved to a GPU, so they belong to no library in particular.
        self._is_guest = is_guest

    @property
    def shape(self) -> tuple[int, int]:
        return self._pattern.shape

    @property
    def dtype(self) -> Any:
        return self._data.dtype

    @property
    def device(self) -> Any:
        """A torch.device for torch's values, and else "cpu" or "cuda:N"."""
        if is_compiling() or owner_of(self._data).name == "PyTorch":
            return self._data.device
        return owner_of(self._data).device(self._data)

    @property
    def block(self) -> tuple[int, int] | None:
        """The shape of a block, or None for CSR."""
        if len(self._data.shape) == 1:
            return None
        _, rows, columns = self._data.shape
        return (columns, rows) if self._pattern.transposed else (rows, columns)

    @property
    def nnz(self) -> int:
        """The number of stored scalars."""
        return math.prod(self._data.shape)

    @property
    def data(self) -> Array:
        """The values themselves. Of a transpose, they are a reordered copy."""
        return self._arrays()[0] if self._pattern.transposed else self._data

    @data.setter
    def data(self, data: Array) -> None:
        # `a.data *= 2` ends by assigning the array that it has changed.
        if data is not self._data or self._pattern.transposed:
            raise AttributeError("Matrix: data cannot be replaced: use with_data")

    @property
    def indices(self) -> Array:
        """A copy of the column of each entry or block."""
        return self._arrays()[1]

    @property
    def indptr(self) -> Array:
        """A copy of the position at which each row of entries or blocks starts."""
        return self._arrays()[2]

    @property
    def T(self) -> "Matrix":
        """The transpose, which shares this matrix's values."""
        return Matrix(self._pattern.flipped(), self._data, self._is_guest)

    def with_data(self, data: Array) -> "Matrix":
        """The same structure with other values, in the order of `self.data`."""
        if data is None:
            raise TypeError("with_data: data must be an array, not None")
        pattern, shape = self._pattern, tuple(self._data.shape)
        if pattern.transposed:
            shape = shape[:1] + shape[:0:-1]
        if not is_compiling():
            given = gather("with_data", [data], names=["data"])
            data = to_keep(data, given.operands[0])
            here = owner_of(self._data).device(self._data)
            if given.device != here:
                raise ValueError(f"with_data: the matrix is on {here} but data is on {given.device}")
            if pattern.transposed and tuple(data.shape) == shape:
                arrays = self._arrays()
                if _dispatch.are_traced(*arrays):
                    return Matrix(Pattern(arrays[1], arrays[2], *self.shape), data)
                return Matrix(inspect(*arrays, self.shape), arrays[0]).with_data(data)
            pattern = pattern.windowed_for(given.library)
        elif pattern.transposed:
            pattern = Pattern(*self._arrays()[1:], *self.shape)
        if tuple(data.shape) != shape:
            raise ValueError(f"with_data: data must have shape {shape} but has {tuple(data.shape)}")
        return Matrix(pattern, data)

    def astype(self, dtype: Any) -> "Matrix":
        """The same structure with values of another type. Complex values cannot become real."""
        return self._cast("astype", dtype)

    def _cast(self, operation: str, dtype: Any) -> "Matrix":
        name = dtype_name(operation, dtype)
        library = owner_of(self._data)
        if KINDS[source := library.dtype(self._data)] == COMPLEX != KINDS[name]:
            raise TypeError(
                f"{operation}: a cast from {source} to {name} would drop the imaginary parts; "
                "to keep only the real ones, use a.with_data(a.data.real)"
            )
        if library.name == "PyTorch":
            data = self._data.to(getattr(imported("torch"), name))
        elif hasattr(self._data, "astype"):
            data = self._data.astype(numpy_dtype(name))
        else:
            data = library.from_numpy(library.to_numpy(self._data).astype(numpy_dtype(name)), self.device)
        return Matrix(self._pattern, data, self._is_guest)

    def to(self, device: Any) -> "Matrix":
        """The matrix on "cpu", "cuda" or "cuda:N". Values on the CPU are NumPy's unless they are torch's."""
        source = owner_of(self._data)
        target = device_name(device, source)
        if target == source.device(self._data):
            return self
        library = source
        if target == "cpu" and (self._is_guest or source.name not in ("PyTorch", "JAX")):
            library = NUMPY
        elif source is NUMPY:
            library = _gpu_library()

        def move(array: Array) -> Array:
            if source is library and library.name == "PyTorch":
                return array.to(target)
            return library.from_numpy(source.to_numpy(array), target)

        stored = self.T if self._pattern.transposed else self
        _, indices, indptr = stored._arrays()
        data = move(self._data)
        is_guest = target != "cpu" and (self._is_guest or source is NUMPY)
        moved = Matrix(inspect(data, move(indices), move(indptr), stored.shape), data, is_guest)
        return moved.T if self._pattern.transposed else moved

    def to_dense(self) -> Array:
        return _dispatch.add("to_dense", self._pattern, self._data, None)

    def to_scipy(self) -> Any:
        """A copy as a csr_array or a bsr_array. SciPy has no half types, so they become float32."""
        import scipy.sparse

        data, indices, indptr = (np.array(owner_of(array).to_numpy(array)) for array in self._arrays())
        if NUMPY.dtype(data) in HALF_TYPES:
            data = data.astype(np.float32)
        kind = scipy.sparse.csr_array if self.block is None else scipy.sparse.bsr_array
        return kind((data, indices, indptr), shape=self.shape)

    def to_torch(self) -> Any:
        """A sparse CSR or BSR tensor. torch wants sorted, distinct indices, so repeats are added up."""
        from tolva.torch._sparse_tensors import to_sparse_tensor

        return to_sparse_tensor(*self._arrays(), self.shape)

    def explain(self, columns: int | None = None, *, linear: bool = False) -> str:
        """What the inspector found, and the kernel that it picks for a vector and for 64 columns.

        With `columns` it is for that many, and with `linear` for that many rows of `x` in `linear(x, self)`.
        """
        data = _core.View.of(view_of(self._data))
        context = owner_of(self._data).context(data.device)
        lines: list[str] = []
        for count in (1, 64) if columns is None else (operator.index(columns),):
            # Nothing is read, so any addresses will do that are aligned and far apart.
            x, out = (
                _core.View(address, data.dtype, data.device, (extent, count), (1, extent) if linear else None)
                for address, extent in ((1 << 60, self.shape[1]), (1 << 61, self.shape[0]))
            )
            text = self._pattern.native(data).describe(data, self._pattern.transposed, x, out, context)
            lines += text.splitlines()[2 if lines else 0 :]
        return "\n".join(lines)

    def __matmul__(self, x: Array) -> Array:
        data, pattern = self._data, self._pattern
        if type(x) is np.ndarray is type(data) and not is_compiling() and (structure := pattern.structure):
            # A product with a small matrix takes less time than the general rules for operands do.
            rows = pattern.shape[0]
            if x.ndim == 1 and x.dtype is data.dtype and rows < _SMALL_RESULT_ROWS and x.flags.carray:
                result = np.empty(rows, x.dtype)
                structure.multiply("matmul", data, pattern.transposed, x, 0, result, None, DEFAULT_CONTEXT)
                return result
        _refuse_sparse(x)
        return _dispatch.multiply("matmul", pattern, self._data_beside(x), x, -2, None, None, None)

    def __rmatmul__(self, x: Array) -> Array:
        _refuse_sparse(x)
        return _dispatch.multiply(
            "matmul", self._pattern.flipped(), self._data_beside(x), x, -1, None, None, None
        )

    @TorchFunction
    def __torch_function__(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Answers for matrix products only."""
        import torch

        if function is torch.Tensor.__rmatmul__:
            args = args[::-1]
        elif function not in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__) or kwargs:
            return NotImplemented
        left, right = args
        return left.__matmul__(right) if isinstance(left, Matrix) else right.__rmatmul__(left)

    def __repr__(self) -> str:
        kind = "CSR" if self.block is None else "BSR, blocks of {}x{}".format(*self.block)
        dtype = owner_of(self._data).dtype(self._data)
        size = "{}x{}".format(*self.shape)
        return f"<tolva.sparse.Matrix {size} {dtype} on {self.device}, {kind}, {self.nnz} stored values>"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise TypeError("a sparse Matrix is not made dense implicitly: use to_dense()")

    def __getstate__(self) -> dict[str, Any]:
        stored = self.T if self._pattern.transposed else self
        return {
            "version": _PICKLE_VERSION,
            "arrays": (self._data, *stored._arrays()[1:]),
            "shape": stored.shape,
            "transposed": self._pattern.transposed,
            "is_guest": self._is_guest,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise ValueError(
                f"Matrix: this release reads pickles of version {_PICKLE_VERSION}, not {state.get('version')}"
            )
        data, indices, indptr = gather("Matrix", state["arrays"]).operands
        self._data = to_keep(state["arrays"][0], data)
        pattern = inspect(self._data, indices, indptr, state["shape"])
        self._pattern = pattern.flipped() if state["transposed"] else pattern
        self._is_guest = state["is_guest"]

    def _arrays(self) -> tuple[Array, Array, Array]:
        return _dispatch.arrays(self._pattern, self._data)

    def _data_beside(self, other: Array) -> Array:
        """The values, for a call with `other`."""
        if not self._is_guest or is_compiling():
            return self._data
        library = library_of(other)
        if library is None or library is owner_of(self._data) or library.name not in _DLPACK_READERS:
            return self._data
        return importlib.import_module(_DLPACK_READERS[library.name]).from_dlpack(self._data)


_DLPACK_READERS = {"PyTorch": "torch", "CuPy": "cupy", "JAX": "jax.dlpack"}


def _refuse_sparse(x: Any) -> None:
    if isinstance(x, Matrix) or (not is_compiling() and is_sparse(x)):
        raise TypeError("matmul: exactly one operand must be sparse, but both are")


def _gpu_library() -> Library:
    """The library that holds NumPy's values on a GPU, preferring one that is in use."""
    for name in sorted(("torch", "cupy"), key=lambda name: imported(name) is None):
        if importlib.util.find_spec(name):
            module = importlib.import_module(name)
            if name == "cupy" or module.cuda.is_available():
                return owner_of(module.empty(0))
    raise RuntimeError("to: a matrix on a GPU needs a GPU, and CuPy or a CUDA build of torch")


def device_name(device: Any, library: Library) -> str:
    """ "cpu" or "cuda:N", for any library's way to name a device."""
    if hasattr(device, "platform"):
        return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
    index = getattr(device, "id", device)
    kind, _, number = (f"cuda:{index}" if isinstance(index, (int, np.integer)) else str(device)).partition(
        ":"
    )
    if kind == "cpu":
        return kind
    if kind != "cuda" or not (number == "" or number.isdecimal()):
        raise ValueError(f'to: the device must be "cpu", "cuda" or "cuda:N", but is {device!r}')
    if number:
        return f"cuda:{int(number)}"
    name = (_gpu_library() if library is NUMPY else library).name
    if name == "PyTorch":
        return f"cuda:{imported('torch').cuda.current_device()}"
    return f"cuda:{imported('cupy').cuda.runtime.getDevice() if name == 'CuPy' else 0}"
