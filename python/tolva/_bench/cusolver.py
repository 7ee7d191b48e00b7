"""cuSOLVER's eigensolvers and SVDs on torch tensors, each at its best: work arrays are made beforehand."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from cuda import pathfinder
from torch import Tensor

Work = Callable[[], Any]

_VECTORS = 1
_LOWER = 0


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cusolver").abs_path)


def _call(name: str, *arguments: Any) -> None:
    values = (c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x for x in arguments)
    if status := getattr(_library(), f"cusolverDn{name}")(*values):
        raise RuntimeError(f"{name} returned status {status}")


@functools.cache
def _made(name: str) -> c_void_p:
    handle = c_void_p()
    _call(f"Create{name}", byref(handle))
    return handle


def _typed(name: str, a: Tensor, query: list[Any]) -> Callable[..., None]:
    """A routine of the older interface. The result takes the arguments before and after the work array."""
    name = ("S" if a.dtype == torch.float32 else "D") + name
    size = c_int()
    _call(f"{name}_bufferSize", _made(""), *(byref(size) if x is None else x for x in query))
    work, info = a.new_empty(size.value), a.new_empty(len(a), dtype=torch.int32)
    return lambda before, after: _call(name, _made(""), *before, work, size, info, *after)


def _generic(name: str, a: Tensor, before: list[Any], query_end: tuple[Any, ...] = ()) -> Callable[..., None]:
    """Likewise for the 64-bit interface."""
    on_device, on_host = c_size_t(), c_size_t()
    start = _made(""), _made("Params")
    _call(f"{name}_bufferSize", *start, *before, byref(on_device), byref(on_host), *query_end)
    work, info = a.new_empty(on_device.value, dtype=torch.uint8), a.new_empty(len(a), dtype=torch.int32)
    host = ctypes.create_string_buffer(on_host.value)
    return lambda before, after: _call(name, *start, *before, work, on_device, host, on_host, info, *after)


def _eigensolver(name: str, a: Tensor) -> Work:
    batch, n, _ = a.shape
    kind, size = int(a.dtype == torch.float64), c_int64(n)

    def arguments(v: Tensor, w: Tensor) -> list[Any]:
        if name == "syevjBatched":
            return [_VECTORS, _LOWER, n, v, n, w]
        return [_VECTORS, _LOWER, size, kind, v, size, kind, w, kind]

    after: tuple[Any, ...] = (c_int64(batch),) if name == "XsyevBatched" else ()
    if name == "syevjBatched":
        after = _made("SyevjInfo"), batch
        routine = _typed(name, a, [*arguments(a, a), None, *after])
    else:
        routine = _generic(name, a, arguments(a, a), after)

    def work() -> Any:
        v, w = a.clone(), a.new_empty(batch, n)
        for pair in [(v, w)] if after else zip(v, w, strict=True):
            routine(arguments(*pair), after)
        return w, v

    return work


def _svd(name: str, a: Tensor) -> Work:
    """Of square matrices, which cuSOLVER reads as their transposes."""
    batch, n, _ = a.shape
    kind, size, area = int(a.dtype == torch.float64), c_int64(n), c_int64(n * n)

    def arguments(b: Tensor, s: Tensor, u: Tensor, v: Tensor) -> list[Any]:
        if name == "gesvdjBatched":
            return [_VECTORS, n, n, b, n, s, u, n, v, n]
        if name == "gesvda":
            return [_VECTORS, n, n, n, b, n, area, s, size, u, n, area, v, n, area]
        return [_VECTORS, 1, size, size, kind, b, size, kind, s, kind, u, size, kind, v, size, kind]

    after: tuple[Any, ...]
    if name == "gesvdjBatched":
        after = _made("GesvdjInfo"), batch
        routine = _typed(name, a, [*arguments(a, a, a, a), None, *after])
    elif name == "gesvda":
        after = None, batch
        routine = _typed("gesvdaStridedBatched", a, [*arguments(a, a, a, a), None, batch])
    else:
        after = (byref(ctypes.c_double()),)
        routine = _generic(name, a, arguments(a, a, a, a))

    def work() -> Any:
        arrays = (
            a if name == "gesvda" else a.clone(),
            a.new_empty(batch, n),
            torch.empty_like(a),
            torch.empty_like(a),
        )
        for each in zip(*arrays, strict=True) if name == "Xgesvdp" else [arrays]:
            routine(arguments(*each), after)
        return arrays[1:]

    return work


def prepare(operation: str, name: str, a: Tensor) -> Work:
    """Two of the routines fail on very large batches, and get them in pieces."""
    size = 32768 if name in ("XsyevBatched", "gesvda") else len(a)
    pieces = [(_eigensolver if operation == "eigh" else _svd)(name, piece) for piece in a.split(size)]
    return lambda: [work() for work in pieces]
