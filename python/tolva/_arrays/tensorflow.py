"""TensorFlow tensors, outside tracing.

TensorFlow does not lend its stream, so on a GPU a call waits for the device and for its own kernels.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gradients_util

from tolva import _core
from tolva._arrays.dtypes import numpy_dtype
from tolva._arrays.library import DEFAULT_CONTEXT, Array, Library, register

if TYPE_CHECKING:
    from tolva._core import Context


def is_watched(tensor: Array) -> bool:
    """Whether a gradient tape or a forward accumulator follows an eager tensor."""
    return gradients_util.PossibleTapeGradientTypes([tensor]) != gradients_util.POSSIBLE_GRADIENT_TYPES_NONE


def _placement(device: str) -> str:
    if device == "cpu":
        return "/CPU:0"
    names = (logical.name for logical in tf.config.list_logical_devices("GPU"))
    return next(name for name in names if _cuda_device(name) == device)


def _cuda_device(name: str) -> str:
    """TensorFlow numbers only the GPUs that are visible to it."""
    visible = tf.config.get_visible_devices("GPU")
    if len(visible) != len(tf.config.list_logical_devices("GPU")):
        raise ValueError("GPUs that are split into logical devices are not supported")
    return f"cuda:{visible[int(name.rpartition(':')[2])].name.rpartition(':')[2]}"


class TensorFlow(Library):
    name = "TensorFlow"
    has_numpy_rules = False

    def device(self, array: Array) -> str:
        if tf.is_symbolic_tensor(array) or not tf.executing_eagerly():
            raise TypeError("inside tf.function, only tolva.tensorflow.einsum takes TensorFlow tensors")
        name = getattr(array, "backing_device", None) or array.device
        kind = name.rpartition("device:")[2].partition(":")[0]
        if kind not in ("CPU", "GPU"):
            raise ValueError(f"only CPU and GPU tensors are supported, not those on {name}")
        return "cpu" if kind == "CPU" else _cuda_device(name)

    def adopt(self, array: Array) -> Array:
        return tf.convert_to_tensor(array)

    def is_variable(self, array: Array) -> bool:
        return isinstance(array, tf.Variable)

    def view(self, array: Array) -> _core.View:
        if is_watched(array):
            raise TypeError(
                "a ForwardAccumulator or a GradientTape watches this tensor, but in TensorFlow only "
                "tensordot, transpose and a dense einsum without an epilogue have gradients: "
                "pass tf.stop_gradient of it"
            )
        if 0 in array.shape:
            return _core.View(0, self.dtype(array), self.device(array), list(array.shape))
        view = _core.View.from_dlpack(tf.experimental.dlpack.to_dlpack(array))
        return _core.View(view.address, view.dtype, self.device(array), view.shape, view.strides, view)

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        with tf.device(_placement(device)):
            return tf.identity(tf.constant(array))

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array.numpy())

    def default_dtype(self, dtype: str) -> str:
        return {"float64": "float32", "int64": "int32"}.get(dtype, dtype)

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        """Either operation gives a new buffer that nothing else refers to, so it may be written."""
        try:
            with tf.device(_placement(device)):
                # Empty leaves memory unwritten, but has few types and takes 32-bit extents.
                if device != "cpu" or dtype == "bool" or max(shape, default=0) >= 2**31:
                    return tf.fill(tf.constant(shape, tf.int64), np.zeros((), numpy_dtype(dtype)))
                size = _core.item_size(dtype)
                # A list of extents, or the name of a type, would send TensorFlow down its slow path.
                extents = np.array([*shape, size] if size > 1 else shape, np.int32)
                memory = tf.raw_ops.Empty(shape=extents, dtype=tf.uint8)
                _core.advise_huge_pages(self.view(memory).address, math.prod(shape) * size)
                return tf.bitcast(memory, tf.as_dtype(dtype))
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError(error.message) from None

    def permute(self, buffer: Array, axes: Sequence[int]) -> None:
        return None

    def writable(self, out: Array) -> Array:
        raise TypeError("TensorFlow tensors cannot be changed")

    def context(self, device: str) -> "Context":
        if device != "cpu":
            tf.test.experimental.sync_devices()
        return DEFAULT_CONTEXT

    def finish(self, buffer: Array, device: str) -> Array:
        if device != "cpu":
            _core.synchronize(device, 0)
        return buffer


_TENSORFLOW = TensorFlow()
register(tf.Tensor, _TENSORFLOW)
register(tf.Variable, _TENSORFLOW)
