"""JAX arrays, outside tracing.

JAX does not lend its compute stream, so on a GPU a call waits for its operands and for its own kernels.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tolva import _core
from tolva._arrays.dtypes import ITEM_SIZES, name_of, numpy_dtype
from tolva._arrays.library import Array, Library, device_index, register
from tolva._arrays.numpy import aligned_empty


@functools.cache
def _jax_device(device: str) -> Any:
    if device == "cpu":
        return jax.local_devices(backend="cpu")[0]
    return next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == device_index(device))


_zeros = jax.jit(lambda shape, dtype: jnp.zeros(shape, dtype), static_argnums=(0, 1))


def _allocate(shape: Sequence[int], dtype: str, device: str) -> Array:
    """The result of a compiled function is a new buffer that nothing else refers to, so it may be written."""
    place = _jax_device(device)
    with jax.core.eval_context(), jax.default_device(place):
        return jax.device_put(_zeros(tuple(shape), numpy_dtype(dtype)), place).block_until_ready()


class Jax(Library):
    name = "JAX"
    has_numpy_rules = False

    def device(self, array: Array) -> str:
        if isinstance(array, jax.core.Tracer):
            raise TypeError("JAX arrays are supported outside jit, grad and vmap only, but this is a tracer")
        device, *others = array.devices()
        if others:
            raise ValueError(f"a JAX array must be on one device, but this is on {len(others) + 1}")
        if device.platform not in ("cpu", "gpu", "cuda"):
            raise ValueError(f"only CPU and CUDA arrays are supported, not those on {device}")
        return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"

    def view(self, array: Array) -> Any:
        if isinstance(array, np.ndarray):
            return array
        return _core.View.from_dlpack(array.block_until_ready().__dlpack__())

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        with jax.core.eval_context():
            return jax.device_put(array, _jax_device(device), may_alias=True)

    def promote(self, arrays: Sequence[Array]) -> str:
        return name_of(jnp.result_type(*arrays))

    def default_dtype(self, dtype: str) -> str:
        return name_of(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        if self.default_dtype(dtype) != dtype:
            raise TypeError(f"JAX has no {dtype} unless jax_enable_x64 is set")
        if device == "cpu":
            return aligned_empty(shape, dtype)  # JAX takes over aligned memory without a copy.
        # XLA would compile first, and then wait for memory to come free.
        limit = (_jax_device(device).memory_stats() or {}).get("bytes_limit", math.inf)
        if math.prod(shape) * ITEM_SIZES[dtype] > limit:
            raise MemoryError(f"JAX may use {limit / 2**30:.3g} GiB")
        try:
            return _allocate(shape, dtype, device)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError(str(error)) from None
            raise

    def permute(self, buffer: Array, axes: Sequence[int]) -> None:
        return None

    def writable(self, out: Array) -> Array:
        raise TypeError("JAX arrays cannot be changed")

    def finish(self, buffer: Array, device: str) -> Array:
        if device == "cpu":
            return self.from_numpy(buffer, device) if isinstance(buffer, np.ndarray) else buffer
        _core.synchronize(device, 0)
        return buffer


_JAX = Jax()
register(jax.Array, _JAX)
register(jax.core.Tracer, _JAX)
