"""cuSPARSE's generic products, called directly so that each of its algorithms can be timed on its own."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from cuda import pathfinder

from tolva import _core
from tolva._arrays import Array
from tolva._bench.harness import Bench
from tolva.sparse._pattern import owner_of, view_of

_FLOAT32, _INT32, _ROW_MAJOR = 0, 2, 2
_ALGORITHMS = {
    "SpMV": {"default": 0, "CSR_ALG1": 2, "CSR_ALG2": 3},
    "SpMM": {"default": 0, "CSR_ALG1": 4, "CSR_ALG2": 6, "CSR_ALG3": 12},
}


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cusparse").abs_path)


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cusparse{name}")(*arguments):
        raise RuntimeError(f"cusparse{name} gives status {status}")


def _create(name: str, *arguments: Any) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(f"Create{name}", ctypes.byref(handle), *arguments)
    return handle


def _pointer(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(_core.View.of(view_of(array)).address)


_handle = functools.cache(lambda: _create(""))


def products(bench: Bench, arrays: tuple[Array, Array, Array], x: Array) -> dict[str, Callable[[], Array]]:
    """a @ x in float32 by each algorithm, with its buffer, its preprocessing and its result ready."""
    data, indices, indptr = arrays
    library = owner_of(x)
    rows, depth = len(indptr) - 1, len(x)
    result = library.empty((rows, *x.shape[1:]), "float32", bench.device)
    kind = "SpMV" if x.ndim == 1 else "SpMM"
    wide = ctypes.c_int64

    def describe(dense: Array) -> ctypes.c_void_p:
        if dense.ndim == 1:
            return _create("DnVec", wide(len(dense)), _pointer(dense), _FLOAT32)
        return _create(
            "DnMat", *map(wide, (*dense.shape, dense.shape[1])), _pointer(dense), _FLOAT32, _ROW_MAJOR
        )

    def prepare(algorithm: int) -> Callable[[], Array]:
        sizes = map(wide, (rows, depth, len(data)))
        matrix = _create("Csr", *sizes, *map(_pointer, (indptr, indices, data)), _INT32, _INT32, 0, _FLOAT32)
        one, zero = (ctypes.pointer(ctypes.c_float(value)) for value in (1, 0))
        plain = [0] * x.ndim
        arguments = (_handle(), *plain, one, matrix, describe(x), zero, describe(result), _FLOAT32, algorithm)
        size = ctypes.c_size_t()
        _call(f"{kind}_bufferSize", *arguments, ctypes.byref(size))
        buffer = library.empty((size.value + 1,), "uint8", bench.device)
        _call(f"{kind}_preprocess", *arguments, _pointer(buffer))

        def run() -> Array:
            _call("SetStream", _handle(), ctypes.c_void_p(library.context(bench.device)[0]))
            _call(kind, *arguments, _pointer(buffer))
            return result

        return run

    ready = {}
    for name, algorithm in _ALGORITHMS[kind].items():
        try:
            ready[name] = prepare(algorithm)
        except RuntimeError as error:
            bench.remark(f"cuSPARSE {kind} {name}: {error}")
    return ready
