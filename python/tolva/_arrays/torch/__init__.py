"""PyTorch tensors. A call passes through these modules, and skips each that has nothing to do:

function    the autograd.Function, with backward, jvp and vmap
dispatch    to the shards of DTensors, to the operator, or straight to the core
operator    what the compiler records, and tensor subclasses see
memory      views, new tensors and streams
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tolva import _core
from tolva._arrays.call import Call
from tolva._arrays.dtypes import name_of, numpy_dtype, with_weak
from tolva._arrays.library import Array, Exported, register
from tolva._arrays.quick import QUICK_WAYS
from tolva._arrays.torch import function, operator  # noqa: F401
from tolva._arrays.torch.borrowed import tensor_over
from tolva._arrays.torch.memory import DTYPES, Memory
from tolva._arrays.torch.shapes import example_shape
from tolva._arrays.torch.state import (
    PLAIN_TYPES,
    are_differentiated,
    are_plain,
    autograd_follows,
    is_any_autocast_enabled,
    is_only_functionalized,
    tensors_in,
    uses_tf32,
)
from tolva._core import Op

_ROUNDING = {"tf32": 2.0**-10, "high": 2.0**-10, "bf16": 2.0**-7, "medium": 2.0**-7}
_get_precision = getattr(torch._C, "_get_fp32_precision_getter", None)


def _check_out(operation: str, role: str, out: Array, result: torch.Tensor) -> None:
    """The core's checks, for a result that torch copies."""
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"{operation}: out must be a tensor here, since torch has to see it being written")
    if out.shape != result.shape:
        raise ValueError(
            f"{operation}: {role} must have shape {example_shape(result)} but has {example_shape(out)}"
        )
    source, target = name_of(result.dtype), name_of(out.dtype)
    if not _core.can_cast(source, target):
        raise TypeError(f"{operation}: a {source} result cannot be cast to {target}, the type of {role}")


class PyTorch(Memory):
    has_numpy_rules = False
    counts_in_int64 = broadcasts_contracted_axes = True
    serves_the_cpu = True

    def apply(self, call: Call, op: Op, outs: Sequence[Array]) -> Sequence[Array]:
        if not outs and (quick := function.apply_quickly(op, tuple(call.operands))):
            return quick
        tensors = tensors_in([call.operands, outs])
        if not are_differentiated(tensors):
            if are_plain(tensors):
                return call.run(op, outs)
        elif any(out is not None for out in outs) and not is_only_functionalized():
            raise ValueError(f"{call.operation}: out= does not go with gradients or torch.func transforms")
        results = list(function.apply(op, call.operands))
        written = {index: out for index, out in enumerate(outs) if out is not None}
        for index, out in written.items():
            _check_out(call.operation, "out" if len(results) == 1 else f"result {index}", out, results[index])
        for index, out in written.items():
            results[index] = out.copy_(results[index])
        return results

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        dtype = name_of(array.dtype)
        if array.ndim == 0:  # A fill can be captured in a CUDA graph, and a copy from the host cannot.
            return torch.full((), array.item(), dtype=DTYPES[dtype], device=device)
        if not array.flags.writeable or min(array.strides) < 0:
            array = array.copy()
        if dtype == "bfloat16":
            return tensor_over(array.view(np.int16)).view(torch.bfloat16).to(device)
        return tensor_over(array).to(device)

    def borrow(self, view: _core.View) -> Array:
        # Autograd could not save an inference tensor.
        with torch.inference_mode(False), torch._C._DisableFuncTorch():
            if view.device == "cpu":
                return torch.from_numpy(super().borrow(view))
            return torch.as_tensor(Exported(view), device=view.device)

    def share(self, foreign: Array) -> Array:
        return torch.from_dlpack(foreign)

    def lasting_memory(self, size: int, device: str) -> Array:
        with torch._C._DisableFuncTorch():
            return super().lasting_memory(size, device)

    def public_device(self, array: Array) -> Any:
        return array.device

    def current_gpu(self) -> int:
        return torch.cuda.current_device()

    def has_memory(self, array: Array) -> bool:
        return not torch._C._functorch.is_functorch_wrapped_tensor(array)

    def is_sparse(self, array: Array) -> bool:
        return array.layout is not torch.strided and "sparse" in str(array.layout)

    def indexable(self, array: Array) -> Array:
        return array

    def move(self, array: Array, device: str) -> Array:
        return array.to(device)

    def from_symbol(self, number: Any, dtype: str, device: str) -> Array:
        # The compiler keeps a float symbolic in arithmetic, but not in torch.full or in another operator.
        return (torch.ones((), dtype=torch.float64, device=device) * number).to(DTYPES[dtype])

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.is_cuda:
            array = array.cpu()  # numpy() would hold the GIL while it waits for the stream.
        if array.dtype is torch.bfloat16:
            return array.resolve_neg().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
        return array.numpy(force=True)

    def known_values(self, array: Array) -> np.ndarray | None:
        while torch._C._functorch.is_gradtrackingtensor(array):
            array = torch._C._functorch.get_unwrapped(array)
        if self.is_traced(array) or not self.has_memory(array):
            return None
        with torch._C._DisableFuncTorch():
            return self.to_numpy(array)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return torch.cat(list(arrays))

    def may_have_derivative(self, array: Array) -> bool:
        return array.requires_grad or autograd_follows([array])

    def cast(self, array: Array, dtype: str) -> Array:
        return array.to(DTYPES[dtype])

    def promote(self, arrays: Sequence[Array]) -> str:
        types = {array.dtype for array in arrays}
        if len(types) == 1:
            return name_of(types.pop())
        # torch ranks tensors of rank 0 below the others, as it does Python numbers.
        groups = [{array.dtype for array in arrays if (array.ndim == 0) is weak} for weak in (False, True)]
        try:
            with torch._C._DisableTorchDispatch():  # Or torch 2.6 exports a call that it cannot load.
                names = [name_of(functools.reduce(torch.promote_types, group)) for group in groups if group]
        except RuntimeError as error:
            raise TypeError(str(error)) from None
        return functools.reduce(with_weak, names)

    def autocast_type(self, device: str) -> str | None:
        if not is_any_autocast_enabled() or device == "meta":
            return None
        kind = device.partition(":")[0]
        return name_of(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None

    def matmul_precision(self, array: Array) -> str | None:
        return "tf32" if array.is_cuda and uses_tf32() else None

    def dense_orders(self, array: Array) -> str:
        return (
            "C" * array.is_contiguous() + "F" * array.permute(tuple(range(array.ndim))[::-1]).is_contiguous()
        )

    def default_dtype(self, dtype: str) -> str:
        real = name_of(torch.get_default_dtype())
        return {"float64": real, "complex128": with_weak(real, "complex64")}.get(dtype, dtype)

    def product_rounding(self, array: Array) -> float:
        dtype, on_gpu = array.dtype, array.is_cuda
        if dtype is torch.float64 or dtype is torch.complex128:
            return 0.0
        kind = "cuda" if on_gpu else "cpu"
        if is_any_autocast_enabled() and not dtype.is_complex and torch.is_autocast_enabled(kind):
            return torch.finfo(torch.get_autocast_dtype(kind)).eps
        # Once the newer setting has been used, reading the older one raises.
        if _get_precision is None:
            return _ROUNDING.get(torch.get_float32_matmul_precision(), 0.0)
        return _ROUNDING.get(_get_precision("cuda" if on_gpu else "mkldnn", "matmul"), 0.0)


TORCH = PyTorch()
register(torch.Tensor, TORCH)
QUICK_WAYS.update(dict.fromkeys(PLAIN_TYPES, function.apply_quickly))
