"""PyTorch tensors. Their gradients, and tensors without memory, are the business of tolva.torch."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tolva import _core
from tolva._arrays.dtypes import ITEM_SIZES, KINDS, name_of, numpy_dtype, with_weak
from tolva._arrays.library import DEFAULT_CONTEXT, Array, Library, register

if TYPE_CHECKING:
    from tolva._core import Context

DTYPES = {name: getattr(torch, name) for name in KINDS}
HUGE_PAGES_FROM_BYTES = 1 << 22
READ_DIRECTLY = _core.read_torch_directly(torch.Tensor)

_torch_device = functools.cache(torch.device)
_device_name = functools.cache(str)


class OutOfMemoryError(MemoryError, torch.OutOfMemoryError):
    """Caught both by code written for tolva and by code written for torch."""


class PyTorch(Library):
    name = "PyTorch"
    has_numpy_rules = False

    def device(self, array: Array) -> str:
        return _device_name(array.device)

    def adopt(self, array: Array) -> Array:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"only dense tensors are supported, not {array.layout} or nested ones")
        if not (array.is_cpu or array.is_cuda or array.is_meta):
            raise ValueError(f"only CPU and CUDA tensors are supported, not those on {array.device}")
        if array.ndim > _core.MAX_RANK:  # torch has no limit of its own.
            raise ValueError(f"a tensor may have {_core.MAX_RANK} modes but this has {array.ndim}")
        return array.resolve_neg() if array.is_neg() else array

    def view(self, array: Array) -> Any:
        if READ_DIRECTLY:
            return array
        dtype, device = self.dtype(array), self.device(array)
        return _core.View(
            array.data_ptr(), dtype, device, array.shape, array.stride(), array, array.is_conj()
        )

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        dtype = name_of(array.dtype)
        if array.ndim == 0:  # A fill can be captured in a CUDA graph, and a copy from the host cannot.
            return torch.full((), array.item(), dtype=DTYPES[dtype], device=device)
        if not array.flags.writeable or min(array.strides) < 0:
            array = array.copy()
        if dtype == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(array).to(device)

    def from_symbol(self, number: Any, dtype: str, device: str) -> Array:
        # The compiler keeps a float symbolic in arithmetic, but not in torch.full or in another operator.
        return (torch.ones((), dtype=torch.float64, device=device) * number).to(DTYPES[dtype])

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.is_cuda:
            array = array.cpu()  # numpy() would hold the GIL while it waits for the stream.
        if array.dtype is torch.bfloat16:
            return array.resolve_neg().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return array.numpy(force=True)

    def promote(self, arrays: Sequence[Array]) -> str:
        types = {array.dtype for array in arrays}
        if len(types) == 1:
            return name_of(types.pop())
        # torch ranks tensors of rank 0 below the others, as it does Python numbers.
        groups = [{array.dtype for array in arrays if (array.ndim == 0) is weak} for weak in (False, True)]
        try:
            names = [name_of(functools.reduce(torch.promote_types, group)) for group in groups if group]
        except RuntimeError as error:
            raise TypeError(str(error)) from None
        return functools.reduce(with_weak, names)

    def default_dtype(self, dtype: str) -> str:
        real = name_of(torch.get_default_dtype())
        return {"float64": real, "complex128": with_weak(real, "complex64")}.get(dtype, dtype)

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        try:
            tensor = torch.empty(shape, dtype=DTYPES[dtype], device=_torch_device(device))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or device == "cpu":
                raise OutOfMemoryError(str(error)) from None
            raise
        size = math.prod(shape) * ITEM_SIZES[dtype]
        if device == "cpu" and size >= HUGE_PAGES_FROM_BYTES:
            _core.advise_huge_pages(tensor.data_ptr(), size)
        return tensor

    def permute(self, buffer: Array, axes: Sequence[int]) -> Array:
        # Detached, it is no view to autograd, which would forbid changing a Function's result in place.
        return buffer.permute(axes).detach()

    def writable(self, out: Array) -> Array:
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("an inference tensor cannot be changed outside inference mode")
        return self.adopt(out).resolve_conj()

    def commit(self, out: Array, buffer: Array) -> None:
        if buffer is not out:
            out.copy_(buffer)
        elif not out.is_inference():
            torch.autograd.graph.increment_version(out)

    def context(self, device: str) -> "Context":
        if device == "cpu":
            torch.get_num_threads()  # In a new thread, this passes torch's setting on to OpenMP.
            return DEFAULT_CONTEXT
        stream = torch._C._cuda_getCurrentRawStream(_torch_device(device).index)
        return stream, lambda size: self.view(self.empty((size,), "uint8", device))


TORCH = PyTorch()
register(torch.Tensor, TORCH)
