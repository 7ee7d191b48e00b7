"""An Op in TensorFlow: a node of a graph or an eager call, and its derivatives."""

import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import control_flow_util, gradients_util
from tensorflow.python.saved_model import save_context

from tolva import _core
from tolva._arrays.call import gather
from tolva._arrays.library import Array
from tolva._arrays.symbols import result_shapes
from tolva._core import Derivative, Op, Spec

_OP_TYPE = _core.register_tensorflow_op(str(Path(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2")))
_TYPICAL_EXTENT = 64
_MOST_GUESSES = 4096


class _Traced(NamedTuple):
    """A call with stand-ins for the extents that are known only when the graph runs."""

    specs: list[Spec]
    #: Of the results, with None for those extents. Without them they follow from the Op's modes.
    shapes: Sequence[Any] | None = None
    #: Whether the stand-in is 1, which says nothing of the axes that it belongs with.
    broadcasts: bool = False


def _specs(tensors: Sequence[Array], shapes: Sequence[Sequence[int]]) -> list[Spec]:
    return [Spec(tensor.dtype.name, shape) for tensor, shape in zip(tensors, shapes, strict=True)]


def _trace(op: Op, tensors: Sequence[Array]) -> _Traced:
    shapes = [tensor.shape.as_list() for tensor in tensors]
    count = sum(shape.count(None) for shape in shapes)
    if count == 0:
        return _Traced(_specs(tensors, shapes))

    def checked(stand_ins: Sequence[int]) -> _Traced:
        rest = iter(stand_ins)
        specs = _specs(tensors, [[next(rest) if n is None else n for n in shape] for shape in shapes])
        op.results(specs)
        return _Traced(specs, broadcasts=1 in stand_ins)

    # An unknown extent may have to equal a known one, or a number among the Op's fields.
    known = [extent for shape in shapes for extent in shape if extent is not None]
    numbers = map(int, re.findall(r"\d{1,9}", repr(op)))
    choices = [n for n in dict.fromkeys([_TYPICAL_EXTENT, *known, *numbers]) if n > 1]
    alike = [[n] * count for n in (*choices, 1)]
    # Those that mix only the first few choices come first.
    mixed = (
        guess
        for last in range(1, len(choices))
        for guess in itertools.product(choices[: last + 1], repeat=count)
        if choices[last] in guess
    )
    for guess in itertools.chain(alike, itertools.islice(mixed, _MOST_GUESSES)):
        with contextlib.suppress(ValueError):
            return checked(guess)
    return checked(alike[-1])  # Its error is about the extents that are known.


def _narrowest(op: Op, tensors: Sequence[Array], specs: list[Spec]) -> list[Spec]:
    """The results if each unknown extent that may broadcast turns out to be 1."""
    shapes, results = [list(spec.shape) for spec in specs], op.results(specs)
    for tensor, shape in zip(tensors, shapes, strict=True):
        for axis in (axis for axis, extent in enumerate(tensor.shape.as_list()) if extent is None):
            stand_in, shape[axis] = shape[axis], 1
            try:
                results = op.results(_specs(tensors, shapes))
            except ValueError:
                shape[axis] = stand_in
    return results


def _static_shapes(op: Op, tensors: Sequence[Array], traced: _Traced) -> Sequence[Any]:
    if traced.shapes is not None:
        return traced.shapes
    if all(tensor.shape.is_fully_defined() for tensor in tensors):
        return [spec.shape for spec in op.results(traced.specs)]
    shapes = result_shapes(op.modes(traced.specs), [tensor.shape.as_list() for tensor in tensors])
    # After a reduction, a kernel's result is as wide as only some of the operands that broadcast.
    return [
        [
            n if n == m and not (traced.broadcasts and n == 1) else None
            for n, m in zip(shape, spec.shape, strict=True)
        ]
        for shape, spec in zip(shapes, _narrowest(op, tensors, traced.specs), strict=True)
    ]


def _runs_on_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU")) and not save_context.in_save_context()


def _run(name: str, op: Op, tensors: Sequence[Array], traced: _Traced) -> Sequence[Array]:
    if tf.executing_eagerly():
        with record.stop_recording():
            return gather(name, tensors).run(op)
    if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        raise NotImplementedError(f"{name}: XLA cannot compile tolva's TensorFlow op: set jit_compile=False")
    types = [tf.as_dtype(spec.dtype) for spec in op.results(traced.specs)]
    if _runs_on_gpu():  # The C API lends no stream, so the op has no kernel there.
        with record.stop_recording():
            results = tf.py_function(lambda *operands: list(apply(name, op, operands)), tensors, types)
    else:
        shapes = json.dumps([spec.shape for spec in traced.specs])
        results = op_def_library.apply_op(_OP_TYPE, operands=tensors, op=op.stored, traced=shapes, Tout=types)
    for result, shape in zip(results, _static_shapes(op, tensors, traced), strict=True):
        result.set_shape(shape)
    return results


def _is_watched(tensor: Array) -> bool:
    """Whether a gradient tape or a forward accumulator follows it."""
    return gradients_util.PossibleTapeGradientTypes([tensor]) != gradients_util.POSSIBLE_GRADIENT_TYPES_NONE


def apply(name: str, op: Op, tensors: Sequence[Array], traced: _Traced | None = None) -> Sequence[Array]:
    """Tapes and accumulators get the Op's own rules. A graph that is differentiated later has `_gradient`."""
    traced = traced or _trace(op, tensors)
    count = len(op.results(traced.specs))
    if not tf.executing_eagerly():
        # A gradient's gradient can reach only tensors of the graph that is being built now.
        tensors = [tf.identity(tensor) for tensor in tensors]
    followed = [record.could_possibly_record() and _is_watched(tensor) for tensor in tensors]
    if not any(followed):
        return _run(name, op, tensors, traced)
    if not traced.broadcasts:
        op = op.for_derivatives(traced.specs, followed)
    results = _run(name, op, tensors, traced)
    call = _Call(name, op, tensors, results, traced.specs)
    record.record_operation(
        _OP_TYPE,
        list(results),
        list(tensors),
        lambda *gradients: call.pull_back(gradients, followed),
        lambda *tangents: call.push_forward(tangents),
    )
    return results[:count]


def _unless_filler(seed: Array) -> Array:
    """None for the zeros that TensorFlow makes up where a result is not used, or an operand does not move."""
    if seed is None:
        return None
    seed = tf.convert_to_tensor(seed)
    is_zero = getattr(seed, "_is_zeros_tensor", False)
    if not is_zero and not tf.is_symbolic_tensor(seed):
        key = tuple(seed.shape), seed.dtype, context.context().device_name
        is_zero = context.context().zeros_cache().get(key) is seed
    return None if is_zero and not _is_watched(seed) else seed


def _zeros(likes: Sequence[Array], flags: Sequence[bool]) -> list[Array]:
    """TensorFlow makes up zeros only beside a real seed. If all are zeros, the caller expects zeros back."""
    pairs = zip(likes, flags, strict=True)
    return [
        tf.zeros_like(x) if flag and (x.dtype.is_floating or x.dtype.is_complex) else None
        for x, flag in pairs
    ]


class _Call(NamedTuple):
    name: str
    op: Op
    operands: Sequence[Array]
    results: Sequence[Array]
    specs: list[Spec]

    def pull_back(self, gradients: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        gradients = list(map(_unless_filler, gradients))
        if all(gradient is None for gradient in gradients):
            return _zeros(self.operands, wanted)
        derivative = self.op.vjp(self.specs, wanted, [gradient is not None for gradient in gradients])
        return self._derive(derivative, gradients, self.op.results(self.specs), self.operands)

    def push_forward(self, tangents: Sequence[Array]) -> list[Array]:
        tangents = list(map(_unless_filler, tangents))
        if all(tangent is None for tangent in tangents):
            return _zeros(self.results, self.op.differentiable(self.specs, [True] * len(tangents)))
        derivative = self.op.jvp(self.specs, [tangent is not None for tangent in tangents])
        return self._derive(derivative, tangents, self.specs, self.results)

    def _derive(
        self, derivative: Derivative, seeds: Sequence[Array], seed_specs: list[Spec], likes: Sequence[Array]
    ) -> list[Array]:
        found = {}
        if derivative.targets:
            tensors = [*self.operands, *self.results, *seeds]
            specs = [*self.specs, *self.op.results(self.specs), *seed_specs]
            traced = _Traced(
                [specs[i] for i in derivative.sources], [likes[i].shape for i in derivative.targets]
            )
            made = apply(self.name, derivative.op, [tensors[i] for i in derivative.sources], traced)
            found = dict(zip(derivative.targets, made, strict=True))
        return [found.get(place) for place in range(len(likes))]


@tf.RegisterGradient(_OP_TYPE)
def _gradient(node: Any, *gradients: Array) -> list[Array]:
    """Here the gradients that a caller gives come through an Identity, so they are not taken for fillers."""
    op, operands = Op(node.get_attr("op").decode()), list(node.inputs)
    call = _Call(op.name, op, operands, node.outputs, _specs(operands, json.loads(node.get_attr("traced"))))
    skipped = getattr(node, "skip_input_indices", None) or ()
    return call.pull_back(gradients, [i not in skipped for i in range(len(operands))])
