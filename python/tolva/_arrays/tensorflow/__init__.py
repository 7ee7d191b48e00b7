"""TensorFlow tensors.

TensorFlow does not lend its stream, so on a GPU a call waits for the device and for its own kernels.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph

from tolva import _core
from tolva._arrays.call import Call, without_numbers
from tolva._arrays.dtypes import numpy_dtype
from tolva._arrays.library import DEFAULT_CONTEXT, Array, Context, Library, register
from tolva._arrays.tensorflow.op import apply
from tolva._core import Op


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
    has_numpy_rules = has_strides = mixes_types = False
    copies_constants = True

    def apply(self, call: Call, op: Op, outs: Sequence[Array]) -> Sequence[Array]:
        if any(out is not None for out in outs):
            raise TypeError(f"{call.operation}: cannot write to out: TensorFlow tensors cannot be changed")
        return apply(call.operation, *without_numbers(op, call.operands))

    def device(self, array: Array) -> str:
        if not tf.executing_eagerly():
            return "cpu"  # A graph places its tensors when it runs.
        name = getattr(array, "backing_device", None) or array.device
        kind = name.rpartition("device:")[2].partition(":")[0]
        if kind not in ("CPU", "GPU"):
            raise ValueError(f"only CPU and GPU tensors are supported, not those on {name}")
        return "cpu" if kind == "CPU" else _cuda_device(name)

    def adopt(self, array: Array) -> Array:
        tensor = tf.convert_to_tensor(array)
        if tensor.shape.rank is None:
            raise ValueError("its rank must be known when the graph is traced: set it with tf.ensure_shape")
        return tensor

    def is_traced(self, array: Array) -> bool:
        return tf.is_symbolic_tensor(array) or (self.is_variable(array) and not tf.executing_eagerly())

    def is_variable(self, array: Array) -> bool:
        return isinstance(array, tf.Variable)

    def view(self, array: Array) -> _core.View:
        if tf.is_symbolic_tensor(array):
            raise TypeError("this needs the values of a tensor, which has none while tf.function traces")
        if 0 in array.shape:
            return _core.View(0, self.dtype(array), self.device(array), list(array.shape))
        view = _core.View.from_dlpack(tf.experimental.dlpack.to_dlpack(array))
        return _core.View(view.address, view.dtype, self.device(array), view.shape, view.strides, view)

    def from_numpy(self, array: np.ndarray, device: str) -> Array:
        if not tf.executing_eagerly():
            return tf.constant(array)
        with tf.device(_placement(device)):
            if device != "cpu" and array.dtype == np.int32:
                return self._as_int32(self.from_numpy(array.view(np.float32), device), device)
            return tf.identity(tf.constant(array))

    def _as_int32(self, floats: Array, device: str) -> Array:
        """Most of TensorFlow's operations keep a GPU's int32 results on the host, out of a kernel's reach."""
        integers = tf.bitcast(floats, tf.int32)
        if self.device(integers) != device:
            raise TypeError(f"TensorFlow keeps int32 tensors off {device}: use int64")
        return integers

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array.numpy())

    def cast(self, array: Array, dtype: str) -> Array:
        return tf.cast(array, dtype)

    def conjugate(self, array: Array) -> Array:
        return tf.math.conj(array)

    def reshape(self, array: Array, shape: Sequence[int]) -> Array:
        return tf.reshape(array, shape)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return tf.concat(list(arrays), 0)

    def default_dtype(self, dtype: str) -> str:
        return {"float64": "float32", "int64": "int32"}.get(dtype, dtype)

    def product_rounding(self, array: Array) -> float:
        # A graph may place any product on a GPU that there is.
        on_gpu = (
            self.device(array) != "cpu" if tf.executing_eagerly() else tf.config.get_visible_devices("GPU")
        )
        is_single = self.dtype(array) not in ("float64", "complex128")
        return (
            2.0**-10
            if on_gpu and is_single and tf.config.experimental.tensor_float_32_execution_enabled()
            else 0.0
        )

    def empty(self, shape: Sequence[int], dtype: str, device: str) -> Array:
        """Either operation gives a new buffer that nothing else refers to, so it may be written."""
        try:
            with tf.device(_placement(device)):
                if device != "cpu" and dtype == "int32":
                    return self._as_int32(self.empty(shape, "float32", device), device)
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

    def context(self, device: str) -> Context:
        if device != "cpu":
            tf.test.experimental.sync_devices()
        return DEFAULT_CONTEXT

    def finish(self, buffer: Array, device: str, operands: Sequence[Array]) -> Array:
        if device != "cpu":
            _core.synchronize(device, 0)
        return buffer


_TENSORFLOW = TensorFlow()
register(tf.Tensor, _TENSORFLOW)
register(tf.Variable, _TENSORFLOW)
# AutoGraph would else rewrite each of our functions that a traced one reaches, which only takes time.
autograph.CONVERSION_RULES = (autograph.DoNotConvert("tolva"), *autograph.CONVERSION_RULES)
