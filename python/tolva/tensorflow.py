"""Einsum for TensorFlow, with gradients, eagerly and inside tf.function."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import forwardprop_util

from tolva import _core
from tolva._arrays import Array, Call, dtype_name, gather
from tolva._arrays.tensorflow import is_watched
from tolva._einsum.equation import Equation, Terms, resolve, result_shape, split_arguments
from tolva._einsum.gradient import Framework, gradient
from tolva._einsum.options import Options
from tolva._einsum.run import run

__all__ = ["einsum"]


def einsum(equation: str, *inputs: Any, name: str | None = None) -> Array:
    """tf.einsum, with tolva's grammar and kernels."""
    with tf.name_scope(name or "einsum"):
        parsed, operands = split_arguments(equation, inputs)
        like = next((operand.dtype for operand in operands if tf.is_tensor(operand)), None)
        tensors = [tf.convert_to_tensor(operand, dtype_hint=like) for operand in operands]
        terms = resolve(parsed, _ranks(parsed, tensors))
        tensors = [
            tf.ensure_shape(tensor, [None] * len(term)) if tensor.shape.rank is None else tensor
            for tensor, term in zip(tensors, terms.inputs, strict=True)
        ]
        return _contract(terms, tensors, Options(), 1)


def _contract_call(call: Call, equation: Equation, options: Options, alpha: complex, beta: complex) -> Array:
    """tolva.einsum, for eager tensors."""
    if call.out is not None or not any(map(is_watched, call.operands)):
        return run(call, equation, options, alpha, beta)
    result_shape(equation, [tensor.shape for tensor in call.operands])
    terms = resolve(equation, _ranks(equation, call.operands))
    return _contract(terms, call.operands, options._replace(dtype=options.dtype or call.dtype), alpha)


def _ranks(equation: Equation, tensors: Sequence[Array]) -> tuple[int, ...]:
    ranks = [tensor.shape.rank for tensor in tensors]
    if None in ranks:
        terms = "".join(str(equation).split()).partition("->")[0].split(",")
        if not isinstance(equation, str) or "." in equation or len(terms) != len(ranks):
            raise ValueError("einsum: an operand of unknown rank needs a term of its own without an ellipsis")
        ranks = [len(term) if rank is None else rank for rank, term in zip(ranks, terms, strict=True)]
    return tuple(ranks)


def _contract(terms: Terms, tensors: Sequence[Array], options: Options, alpha: complex) -> Array:
    dtype = options.dtype or functools.reduce(_core.promote, (dtype_name("einsum", t.dtype) for t in tensors))
    options = options._replace(dtype=dtype)
    is_eager = tf.executing_eagerly()
    if not is_eager:
        if forwardprop_util.pack_tangents(list(tensors))[1]:
            raise NotImplementedError("einsum: a ForwardAccumulator must be outside the tf.function")
        # A gradient's gradient can reach only tensors of the graph that is being built now.
        tensors = [tf.identity(tensor) for tensor in tensors]
    wanted = [not is_eager or is_watched(tensor) for tensor in tensors]
    if not any(wanted):
        return run(gather("einsum", tensors), terms.text, options, alpha)

    def compute(*arrays: Array) -> Array:
        return run(gather("einsum", map(tf.stop_gradient, arrays)), terms.text, options, alpha)

    @tf.custom_gradient
    def differentiable(*arrays: Array) -> Any:
        def backward(grad: Array) -> list[Array]:
            contract = functools.partial(
                _contract, options=options._replace(search="auto", path=None), alpha=1
            )
            framework = Framework(contract, tf.math.conj, tf.expand_dims, _fit)
            grad = (
                tf.convert_to_tensor(grad) if alpha == 1 else alpha.conjugate() * tf.convert_to_tensor(grad)
            )
            return [
                tf.cast(gradient(framework, terms, arrays, _extents(array), index, grad), array.dtype)
                if wanted[index] and (array.dtype.is_floating or array.dtype.is_complex)
                else None
                for index, array in enumerate(arrays)
            ]

        if is_eager:
            return compute(*arrays), backward
        shape = _static_shape(terms, arrays)
        result = tf.py_function(compute, arrays, dtype)
        result.set_shape(shape)
        return result, backward

    return differentiable(*tensors)


def _static_shape(terms: Terms, tensors: Sequence[Array]) -> list[int | None]:
    """Checks the extents that are known. An unknown one may turn out to be 1, or to override a 1."""
    shapes = []
    for term, tensor in zip(terms.inputs, tensors, strict=True):
        known = {label: n for label, n in zip(term, tensor.shape, strict=True) if n is not None}
        shapes.append(
            [known.get(label, 1) if n is None else n for label, n in zip(term, tensor.shape, strict=True)]
        )
    unknown = {
        label
        for term, tensor in zip(terms.inputs, tensors, strict=True)
        for label, extent in zip(term, tensor.shape, strict=True)
        if extent is None
    }
    shape = zip(terms.output, result_shape(terms.text, shapes), strict=True)
    return [None if extent == 1 and label in unknown else extent for label, extent in shape]


@dataclasses.dataclass(eq=False)
class _Unknown:
    """An extent that is known only when the graph runs. It equals no other."""

    value: Array


def _extents(tensor: Array) -> list[int | _Unknown]:
    return [_Unknown(tf.shape(tensor)[axis]) if n is None else n for axis, n in enumerate(tensor.shape)]


def _fit(tensor: Array, extents: Sequence[int | _Unknown]) -> Array:
    """Broadcasts to the extents, after summing along those that turn out to be 1."""
    known = [extent if isinstance(extent, int) else None for extent in extents]
    shape = tf.stack([extent if isinstance(extent, int) else extent.value for extent in extents])
    if None in known:
        axes = tf.where(tf.logical_and(tf.equal(shape, 1), tf.not_equal(tf.shape(tensor), 1)))[:, 0]
        tensor = tf.reduce_sum(tensor, tf.cast(axes, tf.int32), keepdims=True)
    return tf.ensure_shape(tf.broadcast_to(tensor, shape), known)
