"""From arrays and from other libraries' matrices to a Matrix."""

import operator
from typing import Any

import numpy as np

from tolva import _core
from tolva._arrays import Array, dtype_name, gather, imported, is_compiling, library_of, to_keep
from tolva._arrays.dtypes import HALF_TYPES
from tolva._arrays.numpy import NUMPY
from tolva.sparse._matrix import Matrix
from tolva.sparse._pattern import Pattern, inspect, owner_of


def csr(data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> Matrix:
    """Row i holds data[p] in column indices[p], for p from indptr[i] up to indptr[i + 1]."""
    return _from_arrays("csr", 1, data, indices, indptr, shape)


def bsr(data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> Matrix:
    """As `csr`, with `data` of shape [blocks, r, c]. The indices count blocks, and `shape` counts scalars."""
    return _from_arrays("bsr", 3, data, indices, indptr, shape)


def matrix(
    source: Any, block: tuple[int, int] | None = None, dtype: Any = None, device: Any = None
) -> Matrix:
    """A Matrix from a sparse matrix of SciPy, torch or CuPy, or from the nonzeros of a dense array.

    With `block`, it is stored as BSR with blocks of that shape. Otherwise a BSR source keeps its blocks.
    """
    block = None if block is None else _pair("matrix", "block", block)
    if dtype is not None and getattr(source, "format", None) == "coo":
        source = _widened(source, dtype_name("matrix", dtype))
    borrowed = as_sparse("matrix", source)
    if borrowed is None:
        result = _from_dense(source, block)
    elif borrowed is source:
        result = borrowed if borrowed._pattern.structure is not None else _inspected(borrowed)
    else:
        result = _inspected(borrowed)
        if not _is_torch(source):
            # SciPy and CuPy reorder a matrix's values in place when it suits them.
            result = Matrix(result._pattern, result._data.copy())
    if borrowed is not None and borrowed is not source and result._pattern.transposed:
        result = _from_arrays("matrix", len(result._data.shape), *result._arrays(), result.shape)
    if block is not None and block != result.block:
        own = owner_of(result._data).dtype(result._data)
        # Repeats are added up here, so a cast that widens comes before.
        if dtype is not None and _core.promote(own, name := dtype_name("matrix", dtype)) == name:
            result, dtype = result._cast("matrix", name), None
        result = _with_blocks(result, block)
    if dtype is not None:
        result = result._cast("matrix", dtype)
    return result if device is None else result.to(device)


def as_sparse(operation: str, value: Any) -> Matrix | None:
    """A Matrix as it is, another library's sparse matrix without a look at its indices, or else None."""
    if isinstance(value, Matrix):
        return value
    if is_compiling() or type(value) is np.ndarray:
        return None
    if _is_torch(value):
        if value.layout is imported("torch").strided:
            return None
        from tolva.torch._sparse_tensors import compressed_arrays

        *arrays, by_columns = compressed_arrays(operation, value)
    elif any(module and module.issparse(value) for module in map(imported, _SPARSE_MODULES)):
        if len(value.shape) != 2:
            raise ValueError(f"{operation}: a sparse operand must have two axes but has shape {value.shape}")
        if value.format == "coo" and isinstance(value.data, np.ndarray):
            _check_coordinates(operation, value)
            value = _csr_with_repeats(value) if value.dtype.kind in "biu" else value
        value = value if value.format in ("csr", "csc", "bsr") else value.tocsr()
        arrays, by_columns = [value.data, value.indices, value.indptr], value.format == "csc"
    else:
        return None
    data, indices, indptr = index_arrays(operation, *arrays)
    rows, columns = value.shape[::-1] if by_columns else value.shape
    return Matrix(Pattern(indices, indptr, int(rows), int(columns), by_columns), data)


def index_arrays(
    operation: str, data: Array, indices: Array, indptr: Array, beside: Array = None
) -> list[Array]:
    """The three arrays in one library and on one device, which may be those of `beside`."""
    if is_compiling():
        return [data, indices, indptr]
    arrays = [data, indices, indptr]
    for role, array in zip(("data", "indices", "indptr"), arrays, strict=True):
        if array is None:
            raise TypeError(f"{operation}: {role} must be an array, not None")
    known = [array if library_of(array) is not None else None for array in (*arrays, beside)]
    call = gather(operation, known, names=["data", "indices", "indptr", "the dense operand"])
    if call.library.default_dtype("int64") == "int32":
        _check_fit(operation, call.library.name, indices=indices, indptr=indptr)
    for position, array in enumerate(arrays):
        if known[position] is not None:
            arrays[position] = call.operands[position] if position else to_keep(array, call.operands[0])
            continue
        values = gather(operation, [array], names=[("data", "indices", "indptr")[position]]).operands[0]
        dtype = "int64" if position > 0 and values.size == 0 else NUMPY.dtype(values)
        arrays[position] = call.library.from_numpy(
            values.astype(call.library.default_dtype(dtype)), call.device
        )
    return arrays


_SPARSE_MODULES = ("scipy.sparse", "cupyx.scipy.sparse")


def _csr_with_repeats(coo: Any) -> Any:
    """Added up now, repeated integers could wrap in a narrower type than that of the product."""
    order = np.lexsort((coo.col, coo.row))
    indptr = np.searchsorted(coo.row[order], np.arange(coo.shape[0] + 1))
    return imported("scipy.sparse").csr_matrix((coo.data[order], coo.col[order], indptr), coo.shape)


def _widened(coo: Any, dtype: str) -> Any:
    """Converting adds up repeated entries, which must not wrap in a narrower type than was asked for."""
    wide = coo.copy()
    wide.data = coo.data.astype(
        np.promote_types(coo.dtype, "float32" if dtype.endswith("float16") else dtype)
    )
    return wide


def _is_torch(value: Any) -> bool:
    return (torch := imported("torch")) is not None and isinstance(value, torch.Tensor)


def _pair(operation: str, role: str, value: Any) -> tuple[int, int]:
    try:
        first, second = map(operator.index, value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{operation}: {role} must be two integers but is {value!r}") from None
    least = 1 if role == "block" else 0
    if not least <= min(first, second) <= max(first, second) <= 2**56:
        raise ValueError(f"{operation}: {role} must be two integers from {least} to 2^56 but is {value!r}")
    return first, second


def _from_arrays(operation: str, rank: int, data: Array, indices: Array, indptr: Array, shape: Any) -> Matrix:
    data, indices, indptr = index_arrays(operation, data, indices, indptr)
    if len(data.shape) != rank:
        wanted = "[entries]" if rank == 1 else "[blocks, r, c]"
        raise ValueError(f"{operation}: data must have shape {wanted} but has {tuple(data.shape)}")
    if _is_torch(data) and imported("torch")._C._functorch.is_functorch_wrapped_tensor(data):
        raise TypeError(
            f"{operation}: a Matrix cannot be made under torch.func: make it outside and use with_data"
        )
    return Matrix(inspect(data, indices, indptr, _pair(operation, "shape", shape)), data)


def _inspected(borrowed: Matrix) -> Matrix:
    given = borrowed._pattern
    pattern = inspect(borrowed._data, given.indices, given.indptr, (given.rows, given.columns))
    return Matrix(pattern.flipped() if given.transposed else pattern, borrowed._data)


def _check_fit(operation: str, library: str, **arrays: Any) -> None:
    """The library would wrap NumPy's or Python's integers round to 32 bits, and a bad one might turn good."""
    for role, array in arrays.items():
        if library_of(array) in (None, NUMPY):
            values = gather(operation, [array], names=[role]).operands[0].ravel()
            if values.dtype.kind in "iu" and (bad := np.flatnonzero(values != values.astype(np.int32))).size:
                raise ValueError(
                    f"{operation}: beside {library}'s arrays {role} must fit int32"
                    f" but holds {values[bad[0]]} at position {bad[0]}"
                )


def _check_coordinates(operation: str, source: Any) -> None:
    """SciPy's conversion trusts them."""
    for role, values, extent in zip(("row", "col"), (source.row, source.col), source.shape, strict=True):
        if (bad := np.flatnonzero((values < 0) | (values >= extent))).size:
            raise ValueError(
                f"{operation}: {role} must be from 0 to {extent - 1}"
                f" but holds {values[bad[0]]} at position {bad[0]}"
            )


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    if shape[0] % block[0] or shape[1] % block[1]:
        raise ValueError(f"matrix: blocks of {block[0]}x{block[1]} must divide the shape {tuple(shape)}")
    return shape[0] // block[0], shape[1] // block[1]


def _assemble(data: Array, rows: np.ndarray, columns: np.ndarray, shape: Any, like: Array) -> Matrix:
    """`rows` rises. `data` is torch's or NumPy's, and goes where `like` is."""
    library = owner_of(like)
    device = library.device(like)
    dtype = np.int32 if max(len(rows), *shape) < 2**31 else np.int64
    indptr = np.searchsorted(rows, np.arange(shape[0] // (data.shape[1] if data.ndim == 3 else 1) + 1))
    if isinstance(data, np.ndarray):
        data = library.from_numpy(data, device)
    indices, indptr = (library.from_numpy(array.astype(dtype), device) for array in (columns, indptr))
    return Matrix(inspect(data, indices, indptr, (shape[0], shape[1])), data)


def _from_dense(source: Array, block: tuple[int, int] | None) -> Matrix:
    call = gather("matrix", [source], names=["the source"])
    given = call.operands[0]
    if given is None or len(given.shape) != 2:
        found = "is None" if given is None else f"has shape {tuple(given.shape)}"
        raise ValueError(f"matrix: the source must have two axes but {found}")
    height, width = block or (1, 1)
    down, across = _grid(given.shape, (height, width))
    dense = given if call.is_torch else call.library.to_numpy(given)
    blocks = dense.reshape(down, height, across, width).swapaxes(1, 2)
    kept = (blocks != 0).any(3).any(2)
    data = blocks[kept]
    rows, columns = np.nonzero(owner_of(kept).to_numpy(kept))
    return _assemble(data if block else data.reshape(-1), rows, columns, given.shape, given)


def _with_blocks(source: Matrix, block: tuple[int, int]) -> Matrix:
    """Every block that holds a stored value is kept, and repeats are added up."""
    _grid(source.shape, block)
    values, indices, indptr = source._arrays()
    library = owner_of(values)
    indices, indptr = (library.to_numpy(array).astype(np.int64) for array in (indices, indptr))
    height, width = source.block or (1, 1)
    rows = (
        np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))[:, None, None] * height
        + np.arange(height)[:, None]
    )
    columns = indices[:, None, None] * width + np.arange(width)
    rows, columns = (array.ravel() for array in np.broadcast_arrays(rows, columns))
    kept_rows, kept_columns, places = distinct(rows // block[0], columns // block[1])
    places = (places * block[0] + rows % block[0]) * block[1] + columns % block[1]
    size = len(kept_rows) * block[0] * block[1]
    data = add_up((values if library.name == "PyTorch" else library.to_numpy(values)).ravel(), places, size)
    result = _assemble(data.reshape(-1, *block), kept_rows, kept_columns, source.shape, values)
    return Matrix(result._pattern, result._data, source._is_guest)


def add_up(values: Array, places: np.ndarray, count: int) -> Array:
    """`count` sums of the rows of torch's or NumPy's values. Half types are summed in float32."""
    library, shape = owner_of(values), (count, *values.shape[1:])
    is_half = library.dtype(values) in HALF_TYPES
    if library is NUMPY:
        sums = np.zeros(shape, np.float32 if is_half else values.dtype)
        np.add.at(sums, places, values.astype(sums.dtype, copy=False))
        return sums.astype(values.dtype, copy=False)
    terms, index = values.float() if is_half else values, library.from_numpy(places, library.device(values))
    return terms.new_zeros(shape).index_put((index,), terms, accumulate=True).to(values.dtype)


def distinct(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct pairs in row-major order, and where each given pair is among them."""
    order = np.lexsort((columns, rows))
    rows, columns = rows[order], columns[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (rows[1:] != rows[:-1]) | (columns[1:] != columns[:-1])
    places = np.empty(len(order), np.int64)
    places[order] = np.cumsum(is_new) - 1
    return rows[is_new], columns[is_new], places
