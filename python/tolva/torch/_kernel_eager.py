"""The short way for kernels on ordinary tensors.

A kernel can be done in the time that Python takes to check its arguments and lay out its results. Those
depend only on shapes, strides and types, so they are worked out once and kept as a Recipe.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tolva._arrays import ITEM_SIZES, Call
from tolva._arrays.torch import DTYPES, HUGE_PAGES_FROM_BYTES, READ_DIRECTLY, TORCH
from tolva._kernel import operands
from tolva._kernel.operands import Argument, Layout
from tolva.torch import _kernel
from tolva.torch._operators import PLAIN_TYPES, is_intercepted

_MOST_RECIPES = 1024
_recipes: dict[Hashable, "Recipe"] = {}


class Recipe:
    """A job of either kind of kernel, with makers of its results and gradients. It holds no tensor."""

    def __init__(self, call: Call, job: Any, function: Any) -> None:
        self.job = job
        #: The autograd.Function that serves every other case.
        self.function = function
        self.call = Call(call.operation, TORCH, call.device, job.dtype, [], None)
        self.results = [self._maker(layout) for layout in job.layouts(call, job.shape(call.operands))]
        self.gradients = [
            type(value) is not float and self._maker(operands.layout_like(call, value))
            for value in call.operands
        ]

    def _maker(self, layout: Layout) -> Callable[[], Tensor]:
        shape, dtype, order = layout
        careful = functools.partial(self.call.empty, *layout)
        size = math.prod(shape) * ITEM_SIZES[dtype]
        if size >= (HUGE_PAGES_FROM_BYTES if self.call.device == "cpu" else 2**60):
            return careful
        strides, stride = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        options = {"dtype": DTYPES[dtype], "device": torch.device(self.call.device)}
        quick = functools.partial(torch.empty_strided, tuple(shape), tuple(strides), **options)

        def make() -> Tensor:
            try:
                return quick()
            except torch.OutOfMemoryError:
                return careful()  # Which words the error.

        return make

    def run(self, arguments: Sequence[Argument]) -> tuple[Tensor, ...]:
        results = tuple([make() for make in self.results])
        self.job.launch(arguments, results, self.call.context())
        return results


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *arguments: Argument) -> tuple[Tensor, ...]:
        ctx.recipe, results = recipe, recipe.run(arguments)
        recipe.function.setup_context(ctx, (recipe.job, *arguments), results)
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe = ctx.recipe
        if torch.is_grad_enabled() or not _are_ordinary(gradients):
            return recipe.function.backward(ctx, *gradients)
        wanted, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        targets = [make() if flag else None for make, flag in zip(recipe.gradients, wanted, strict=True)]
        arguments, kept = _kernel.join(saved[: len(wanted)], ctx.numbers), saved[len(wanted) :]
        results = gradients[: len(gradients) - len(kept)] + kept
        recipe.job.launch_backward(arguments, results, targets, recipe.call.context())
        return None, *targets


# Function.apply would look for transforms again.
_record = super(torch.autograd.Function, _Recorded).apply


def _are_ordinary(values: Sequence[Any]) -> bool:
    """Whether nothing but backward mode follows the values, and the core can read the tensors among them."""
    if is_intercepted() or forward_ad._current_level >= 0:
        return False
    try:
        for value in values:
            if type(value) in PLAIN_TYPES:
                if not value.data_ptr() or value.is_neg():
                    return False
            elif type(value) is not float and value is not None:
                return False
    except RuntimeError:  # Sparse tensors and wrappers have no pointer.
        return False
    return True


def _signature(entry: Hashable, arguments: Sequence[Argument]) -> tuple[Any, ...]:
    records = False
    parts: list[Any] = [entry]
    for value in arguments:
        if type(value) in PLAIN_TYPES:
            records |= value.requires_grad
            parts.append((value.shape, value.stride(), value.dtype, value.device))
        else:
            parts.append(type(value))
    return records and torch.is_grad_enabled(), *parts


def repeat(entry: Hashable, arguments: Sequence[Any]) -> Sequence[Tensor] | None:
    """The results that a user gets, if a call like this one has been made before."""
    arguments = [float(value) if type(value) is int and abs(value) < 2**63 else value for value in arguments]
    if not _are_ordinary(arguments):
        return None
    signature = _signature(entry, arguments)
    if (recipe := _recipes.get(signature)) is None:
        return None
    results = _record(recipe, *arguments) if signature[0] else recipe.run(arguments)
    return recipe.job.visible(results)


def start(entry: Hashable, call: Call, job: Any, function: Any) -> Sequence[Tensor] | None:
    """Makes a recipe of a checked call and runs it, unless the call needs more than a recipe knows."""
    # Where no tensor has the result's type, that came from torch's default, which may change.
    types = [value.dtype for value in call.operands if type(value) in PLAIN_TYPES]
    if not READ_DIRECTLY or not _are_ordinary(call.operands) or DTYPES[job.dtype] not in types:
        return None
    if len(_recipes) >= _MOST_RECIPES:
        _recipes.clear()
    _recipes[_signature(entry, call.operands)] = Recipe(call, job, function)
    return repeat(entry, call.operands)


operands.SHORT_CUTS.update(dict.fromkeys(PLAIN_TYPES, repeat))
