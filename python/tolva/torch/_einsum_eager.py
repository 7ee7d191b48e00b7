"""The short cut for plain tensors of one type, with default options.

A training step on a GPU is often bound by the host. So all that follows from the equation and the shapes is
worked out once, and a whole chain of contractions is one node to autograd.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tolva._arrays.dtypes import name_of
from tolva._arrays.torch import READ_DIRECTLY, TORCH
from tolva._core import View, is_readable
from tolva._core import einsum as native
from tolva._einsum.equation import Terms, parse
from tolva._einsum.gradient import adjoint_inputs, split_into_steps
from tolva._einsum.options import Options, to_native
from tolva._einsum.run import DEFAULT_OPTIONS, QUICK, Target
from tolva.torch._einsum import allows_tf32, contract, gradients, is_split, run_quickly
from tolva.torch._operators import PLAIN_TYPES, autocast, is_intercepted, is_plain

_TF32_OPTIONS = to_native(Options(precision="tf32"))


class _Pass(NamedTuple):
    """A contraction of the tensors in some slots. The operands come first, then each step's result."""

    terms: Terms
    equation: native.Equation
    inputs: tuple[int, ...]
    #: Forward: the result's slot. Backward: the slot whose gradient this is.
    slot: int


class _Schedule:
    def __init__(
        self, terms: Terms, shapes: Sequence[torch.Size], needs: Sequence[bool], device: str, options: Options
    ) -> None:
        self.terms, self.shapes, self.options, self.native_options = (
            terms,
            shapes,
            options,
            to_native(options),
        )
        count = len(shapes)
        steps = [(tuple(range(count)), terms)]
        if is_split(needs):
            steps = split_into_steps(terms, tuple(shapes), device, options)
        pending, needed = list(range(count)), list(needs)
        self.forward: list[_Pass] = []
        #: The first input of each is the slot whose gradient it takes, and the others are saved tensors.
        self.backward: list[_Pass] = []
        for slot, (positions, step) in enumerate(steps, count):
            inputs = tuple(pending[position] for position in positions)
            pending = [*(other for other in pending if other not in inputs), slot]
            needed.append(any(needed[other] for other in inputs))
            self.forward.append(_Pass(step, parse(step.text), inputs, slot))
            for index, own in enumerate(inputs):
                if needed[own]:
                    adjoint = Terms(adjoint_inputs(step, index), step.inputs[index])
                    others = inputs[:index] + inputs[index + 1 :]
                    self.backward.insert(0, _Pass(adjoint, parse(adjoint.text), (slot, *others), own))
        # The operands are also kept for a backward pass that is itself differentiated.
        used = {slot for adjoint in self.backward for slot in adjoint.inputs[1:]}
        self.saved = [sum(needs) > own for own in needs] + [
            slot in used for slot in range(count, len(needed))
        ]

    def is_direct(self) -> bool:
        """Whether each gradient is one contraction: nothing is broadcast, or summed alone."""
        modes = {
            mode
            for term, shape in zip(self.terms.inputs, self.shapes, strict=True)
            for mode in zip(term, shape, strict=True)
        }
        return len(modes) == len(dict(modes)) and all(
            set(adjoint.terms.output) <= set("".join(adjoint.terms.inputs)) for adjoint in self.backward
        )

    def run(self, step: _Pass, tensors: tuple[Tensor, ...]) -> Tensor:
        result = run_quickly(step.equation, tensors, None, self.native_options)
        return contract(step.terms, tensors, self.options) if result is None else result


@functools.lru_cache(maxsize=256)
def _schedule(
    equation: native.Equation,
    shapes: tuple[torch.Size, ...],
    needs: tuple[bool, ...],
    dtype: Any,
    device: Any,
    tf32: bool,
) -> _Schedule | None:
    equation.shape([View(0, "bool", "cpu", shape) for shape in shapes])
    inputs, output = equation.resolve([len(shape) for shape in shapes])
    terms = Terms(tuple("".join(map(chr, term)) for term in inputs), "".join(map(chr, output)))
    schedule = _Schedule(
        terms, shapes, needs, str(device), Options(name_of(dtype), precision="tf32" if tf32 else "full")
    )
    return schedule if schedule.is_direct() else None


class EagerContraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, *tensors: Tensor) -> Tensor:
        slots = list(tensors)
        for step in schedule.forward:
            slots.append(schedule.run(step, tuple([slots[slot] for slot in step.inputs])))
        ctx.schedule = schedule
        ctx.save_for_backward(
            *[tensor if saved else None for tensor, saved in zip(slots, schedule.saved, strict=True)]
        )
        return slots[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        schedule, slots = ctx.schedule, ctx.saved_tensors
        count = len(schedule.shapes)
        if torch.is_grad_enabled() or forward_ad._current_level >= 0 or not is_plain(grad):
            needs = ctx.needs_input_grad[1:]
            return None, *gradients(
                schedule.terms, schedule.options, slots[:count], schedule.shapes, needs, grad
            )
        if grad.is_complex():
            slots = [tensor if tensor is None else tensor.conj() for tensor in slots]
        grads: list[Any] = [None] * (len(slots) - 1) + [grad]
        for step in schedule.backward:
            source, *others = step.inputs
            del grads[source + 1 :]  # Those of later steps are done with.
            grads[step.slot] = schedule.run(step, (grads[source], *[slots[slot] for slot in others]))
        return None, *grads[:count]


# Function.apply would first look for torch.func's transforms, which are ruled out by then.
_apply = super(torch.autograd.Function, EagerContraction).apply


def _with_gradients(equation: native.Equation, tensors: tuple[Tensor, ...], tf32: bool) -> Tensor | None:
    dtype, device = tensors[0].dtype, tensors[0].device
    for tensor in tensors:
        if tensor.dtype is not dtype or tensor.device != device or not is_readable(tensor):
            return None
    shapes, needs = tuple([t.shape for t in tensors]), tuple([t.requires_grad for t in tensors])
    schedule = _schedule(equation, shapes, needs, dtype, device, tf32)
    return None if schedule is None else _apply(schedule, *tensors)


def _quick(target: Target, tensors: tuple[Any, ...], out: Any) -> Tensor | None:
    if is_intercepted() or forward_ad._current_level >= 0:
        return None
    requires_grad = False
    for tensor in tensors if out is None else (*tensors, out):
        if type(tensor) not in PLAIN_TYPES:
            return None
        requires_grad |= tensor.requires_grad
    if torch._C._is_any_autocast_enabled():
        if out is not None or type(target) is not native.Equation or not is_readable(tensors[0]):
            return None
        tensors = tuple(autocast(tensors, TORCH.device(tensors[0])))
    tf32 = tensors[0].is_cuda and allows_tf32()
    if requires_grad and torch.is_grad_enabled():
        return (
            _with_gradients(target, tensors, tf32)
            if out is None and type(target) is native.Equation
            else None
        )
    options = _TF32_OPTIONS if tf32 else DEFAULT_OPTIONS
    if out is None:
        return run_quickly(target, tensors, None, options)
    if out.is_inference() or run_quickly(target, tensors, out, options) is None:
        return None
    TORCH.commit(out, out)
    return out


if READ_DIRECTLY:
    QUICK.update(dict.fromkeys(PLAIN_TYPES, _quick))
