"""JAX arrays as the front doors see them, and eager calls."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.core import trace_state_clean

from tolva import _core
from tolva._arrays.call import Call
from tolva._arrays.dtypes import FLOATING, HALF_TYPES, ITEM_SIZES, KINDS, name_of, numpy_dtype
from tolva._arrays.jax.lowering import run_compiled
from tolva._arrays.jax.primitive import bind, call_p, has_type
from tolva._arrays.jax.site import Form, Site, outline
from tolva._arrays.library import Array, Library, device_index, register
from tolva._arrays.numpy import aligned_empty
from tolva._arrays.quick import QUICK_WAYS

_COPIES_UP_TO_BYTES = 1 << 26
_IMMUTABLE = "JAX arrays cannot be changed"
_NEEDS_X64 = "JAX has no {} unless jax_enable_x64 is set"
_ROUNDS_TO_TF32 = ("default", "bfloat16", "high", "tensorfloat32")
_ROUNDING = {"TF32": 2.0**-10, "F16": 2.0**-10, "BF16": 2.0**-7}


@functools.cache
def _jax_device(device: str) -> Any:
    if device == "cpu":
        return jax.local_devices(backend="cpu")[0]
    return next(d for d in jax.local_devices(backend="cuda") if d.local_hardware_id == device_index(device))


@functools.cache
def _most_bytes(device: str) -> float:
    return (_jax_device(device).memory_stats() or {}).get("bytes_limit", math.inf)


def _name_of_device(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


_is_on_no_mesh = getattr(jax.sharding, "is_single_device_sharding", None) or (
    lambda sharding: isinstance(sharding, jax.sharding.SingleDeviceSharding)
)
_zeros = jax.jit(lambda shape, dtype: jnp.zeros(shape, dtype), static_argnums=(0, 1))


def _allocate(shape: Sequence[int], dtype: str, device: str) -> Array:
    """The result of a compiled function is a new buffer that nothing else refers to, so it may be written."""
    with jax.core.eval_context(), jax.default_device(_jax_device(device)):
        return _zeros(tuple(shape), numpy_dtype(dtype)).block_until_ready()


def _put(array: Array, device: str, committed_to: Any = None) -> Array:
    """Without a copy. On JAX's default device the array stays free to move, as JAX's own results do."""
    if committed_to is None and _name_of_device(_default_device()) != device:
        committed_to = _jax_device(device)
    with jax.core.eval_context():
        return jax.device_put(array, committed_to, may_alias=True)


def _is_plain_on_the_host(operands: Sequence[Any]) -> bool:
    """Whether binding the primitive would only lead to the same run, at twice the cost."""
    for x in operands:
        if type(x) is not float and (type(x) is not ArrayImpl or x.weak_type or not _is_a_host(x.sharding)):
            return False
    return trace_state_clean()


@functools.lru_cache(maxsize=256)
def _is_a_host(sharding: Any) -> bool:
    return _is_on_no_mesh(sharding) and all(device.platform == "cpu" for device in sharding.device_set)


def _without_weak_types(op: _core.Op, operands: Sequence[Any], dtype: str) -> list[Any]:
    """A traced Python number is a weak array, which takes the type of the arrays beside it."""

    def strong(x: Any, of_numbers: str) -> Any:
        if isinstance(x, _core.Spec):
            return Form(x.dtype, x.shape)
        if not getattr(x, "weak_type", False) or (kind := KINDS[name_of(x.dtype)]) > KINDS.get(dtype, -1):
            return x
        if x.ndim == 0:
            return x.astype(numpy_dtype(of_numbers))
        return x.astype(numpy_dtype(dtype)) if kind >= FLOATING else x  # Integers with axes may be indices.

    rounded = [strong(x, dtype) for x in operands]
    if dtype in HALF_TYPES:
        # Like a number that is not traced, it stays unrounded where that leaves the results' types alone.
        unrounded = [strong(x, "float32") for x in operands]
        with contextlib.suppress(TypeError):
            if outline(op, rounded).results == outline(op, unrounded).results:
                return unrounded
    return rounded


class Jax(Library):
    name = "JAX"
    has_numpy_rules = has_strides = False
    copies_constants = True
    serves_the_cpu = True

    def apply(self, call: Call, op: _core.Op, outs: Sequence[Array]) -> Sequence[Array]:
        if any(out is not None for out in outs):
            if any(map(self.is_traced, [*call.operands, *outs])):
                raise TypeError(f"{call.operation}: cannot write to out: {_IMMUTABLE}")
            return call.run(op, outs)  # It may be a NumPy array.
        if _is_plain_on_the_host(call.operands):
            return call.run(op)
        operands = _without_weak_types(op, call.operands, call.dtype)
        for result in outline(op, operands).results:
            if not has_type(result.dtype):
                raise TypeError(f"{call.operation}: {_NEEDS_X64.format(result.dtype)}")
        return bind(call.operation, op, operands)

    def is_traced(self, array: Array) -> bool:
        return isinstance(array, jax.core.Tracer)

    def device(self, array: Array) -> str:
        """For a tracer or a sharded array, where to put constants so that JAX is free to move them."""
        if self.is_traced(array):
            return _name_of_device(_default_device())
        device, *others = array.devices()
        if device.platform not in ("cpu", "gpu", "cuda"):
            raise ValueError(f"only CPU and CUDA arrays are supported, not those on {device}")
        return _name_of_device(_default_device() if others else device)

    def view(self, array: Array) -> Any:
        if isinstance(array, np.ndarray):
            return array
        if self.is_traced(array):
            raise TypeError("tolva: this needs the values of an array, but JAX is tracing it")
        if len(array.sharding.device_set) > 1:
            raise ValueError("tolva: this needs a JAX array that is on one device")
        return _core.View.from_dlpack(array.block_until_ready().__dlpack__())

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        # A transform or a transfer may keep it for later, and the caller may have changed it by then.
        return _put(array if device == "cpu" and trace_state_clean() else array.copy(), device)

    def share(self, foreign: Array) -> Array:
        return jax.dlpack.from_dlpack(foreign)

    def lasting_memory(self, size: int, device: str) -> Array:
        # JAX compiles a function for each size that it allocates, which takes longer than a small copy.
        if size <= _COPIES_UP_TO_BYTES:
            return _put(np.zeros(size, np.uint8), device)
        return super().lasting_memory(size, device)

    def known_values(self, array: Array) -> np.ndarray | None:
        concrete = array.to_concrete_value() if self.is_traced(array) else array
        return None if concrete is None else self.to_numpy(concrete)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return jnp.concatenate(arrays)

    def promote(self, arrays: Sequence[Array]) -> str:
        return name_of(jnp.result_type(*arrays))

    def default_dtype(self, dtype: str) -> str:
        return name_of(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)))

    def floating_type_for(self, dtype: str) -> str:
        return "float32" if ITEM_SIZES[dtype] < 8 else "float64"

    def product_rounding(self, array: Array) -> float:
        if self.dtype(array) in ("float64", "complex128"):
            return 0.0
        precision = jax.config.jax_default_matmul_precision or "default"
        if precision in _ROUNDS_TO_TF32:
            return 0.0 if self.device(array) == "cpu" else 2.0**-10
        # The rest name an algorithm, whose first part is the type of its factors.
        return _ROUNDING.get(precision.partition("_")[0], 0.0)

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        if not has_type(dtype):
            raise TypeError(_NEEDS_X64.format(dtype))
        if device == "cpu":
            return aligned_empty(shape, dtype)  # JAX takes over aligned memory without a copy.
        # XLA would compile first, and then wait for memory to come free.
        if math.prod(shape) * ITEM_SIZES[dtype] > (limit := _most_bytes(device)):
            raise MemoryError(f"JAX may use {limit / 2**30:.3g} GiB")
        try:
            return _allocate(shape, dtype, device)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise MemoryError(str(error)) from None
            raise

    def writable(self, out: Array) -> Array:
        raise TypeError(_IMMUTABLE)

    def finish(self, buffer: Array, device: str, operands: Sequence[Array]) -> Array:
        if device != "cpu":
            _core.synchronize(device, 0)
        # JAX may split the host into several devices, which only the operands tell apart.
        committed = (a.devices() for a in operands if isinstance(a, jax.Array) and a.committed)
        (place,) = next(committed, [None])
        return _put(buffer, device, place)


_JAX = Jax()
register(jax.Array, _JAX)
register(jax.core.Tracer, _JAX)


def _run_quickly(op: _core.Op, operands: Sequence[Any], out: Array, *_: Any) -> Sequence[Array] | None:
    """Only for arrays of one type, since weak types and x64 have a say in the promotion of several."""
    if out is not None or not _is_plain_on_the_host(operands):
        return None
    dtype, *others = {name_of(x.dtype) for x in operands if type(x) is not float}
    if others or KINDS.get(dtype, 0) < FLOATING or not has_type(dtype):
        return None
    return Call(op.name, _JAX, "cpu", "", list(operands), None).run(op)


QUICK_WAYS[ArrayImpl] = _run_quickly


@call_p.def_impl
def _run_eagerly(*arguments: Array, site: Site) -> Sequence[Array]:
    arrays = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in arguments]
    if not all(_is_on_no_mesh(array.sharding) for array in arrays):
        return run_compiled(site, arrays)
    devices = set(map(_JAX.device, arrays))
    operands = [_core.Spec(*x) if type(x) is Form else x for x in site.operands(arrays)]
    call = Call(site.name, _JAX, max(devices), "", operands, None)
    if devices == {"cpu"}:
        return call.run(site.op)  # The host has no stream to join, so new shapes need not cost a compilation.
    for dtype, shape in outline(site.op, site.operands(arrays)).results:
        if math.prod(shape) * ITEM_SIZES[dtype] > _most_bytes(call.device):
            call.empty(shape, dtype)  # Raises the error.
    return run_compiled(site, arrays)
