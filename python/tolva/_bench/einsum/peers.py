"""The other libraries, each used well and each returning a fresh row-major result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tolva._arrays import Array, numpy_dtype
from tolva._bench.einsum.cases import Case
from tolva._bench.harness import Bench
from tolva._bench.timing import Work


def own_einsum(bench: Bench, case: Case, *operands: Array) -> Array:
    """The einsum of the library that holds the operands."""
    if bench.has_torch:
        return bench.xp.einsum(case.equation, *operands).contiguous()
    return _numpy_style(bench.xp, case, operands)


def _numpy_style(module: Any, case: Case, operands: Sequence[Array]) -> Array:
    result = module.einsum(case.equation, *operands, optimize=["einsum_path", *case.best_order[1]])
    return result if result.flags.c_contiguous else result.copy(order="C")


def eager_peers(bench: Bench, case: Case, operands: Sequence[Array]) -> dict[str, Work]:
    peers: dict[str, Work] = {}
    if bench.peer("torch"):
        peers["torch"] = functools.partial(own_einsum, bench, case, *operands)
    if case.is_half:
        return peers
    if bench.is_gpu:
        if cupy := bench.peer("cupy"):
            arrays = [cupy.from_dlpack(operand) for operand in operands] if bench.has_torch else operands
            peers["cupy"] = functools.partial(_numpy_style, cupy, case, arrays)
        return peers
    arrays = [bench.numpy(operand) for operand in operands]
    if bench.peer("numpy"):
        peers["numpy"] = functools.partial(_numpy_style, np, case, arrays)
    if pytblis := bench.peer("pytblis"):
        path = ["einsum_path", *case.best_order[1]]
        peers["pytblis"] = lambda: np.asarray(
            pytblis.einsum(case.equation, *arrays, optimize=path), order="C"
        )
    if tf := bench.peer("tensorflow"):
        with tf.device("/CPU:0"):
            tensors = [tf.constant(array) for array in arrays]

        def with_tensorflow() -> Array:
            with tf.device("/CPU:0"):
                return tf.einsum(case.equation, *tensors, optimize="optimal")

        peers["tensorflow"] = with_tensorflow
    return peers


class Jax:
    """JAX under jit. Compiling takes seconds a case, so it is done ahead, from any thread."""

    def __init__(self, bench: Bench, jax: Any) -> None:
        jax.config.update("jax_enable_x64", True)
        self._jax = jax
        self._device = jax.devices("cuda" if bench.is_gpu else "cpu")[0]

    @classmethod
    def find(cls, bench: Bench) -> "Jax | None":
        try:
            return (jax := bench.peer("jax")) and cls(bench, jax)
        except RuntimeError:  # It is installed without its CUDA plugin.
            return None

    def compile(self, case: Case, with_backward: bool) -> Callable[..., Any]:
        jax = self._jax

        def forward(*operands: Array) -> Array:
            return jax.numpy.einsum(
                case.equation, *operands, optimize=case.best_order[1], precision="highest"
            )

        def both(*arrays: Array) -> Any:
            result, pull_back = jax.vjp(forward, *arrays[:-1])
            return result, pull_back(arrays[-1])

        terms = case.inputs + [case.output] * with_backward
        arguments = [jax.ShapeDtypeStruct(case.shape(term), numpy_dtype(case.dtype)) for term in terms]
        with jax.default_device(self._device):
            return jax.jit(both if with_backward else forward).lower(*arguments).compile()

    def work(self, compiled: Callable[[], Callable[..., Any]], operands: Sequence[Array]) -> Work:
        """Any failure, including one in compiling, is raised by the first call."""

        @functools.cache
        def prepare() -> Work:
            arrays = [self._jax.device_put(self._import(operand), self._device) for operand in operands]
            return functools.partial(compiled(), *self._jax.block_until_ready(arrays))

        return lambda: self._jax.tree.leaves(prepare()())[-1]

    def _import(self, operand: Array) -> Array:
        if isinstance(operand, np.ndarray):
            return operand
        return self._jax.dlpack.from_dlpack(operand.detach() if hasattr(operand, "detach") else operand)
