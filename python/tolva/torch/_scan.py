"""Scans in PyTorch. The forward pass keeps its arguments and a checkpoint of each state every few steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tolva._arrays import Call
from tolva._core.kernel import CHECKPOINT_INTERVAL
from tolva._kernel.operands import Argument, layout_like
from tolva._kernel.scan import OPERATION, Job, native
from tolva.torch import _kernel, _kernel_eager
from tolva.torch._operators import apply, is_differentiated, operator

Tensors = list[Tensor | None]
_CALL = f"str key, str dtype, bool final, bool checkpoints, {_kernel.ARGUMENTS}"


def _unpack(
    key: str, dtype: str, final: bool, checkpoints: bool, tensors: Tensors, numbers: list[float]
) -> tuple[Job, Call]:
    return Job(key, dtype, final, checkpoints), _kernel.call_of(OPERATION, tensors, numbers, dtype)


def _pack(job: Job, arguments: Sequence[Argument]) -> tuple[Any, ...]:
    return job.key, job.dtype, job.final, job.checkpoints, *_kernel.split(arguments)


def _run(*packed: Any) -> Sequence[Tensor]:
    job, call = _unpack(*packed)
    return job.run(call)


def _fake(*packed: Any) -> list[Tensor]:
    job, call = _unpack(*packed)
    count = native(job.key).inputs
    inputs, fixed = (
        call.operands[:count],
        [value for value in call.operands[count:] if isinstance(value, Tensor)],
    )
    time = _kernel.broadcast_shapes(OPERATION, [x.shape[:1] for x in inputs])
    step = _kernel.broadcast_shapes(OPERATION, [x.shape[1:] for x in inputs] + [x.shape for x in fixed])
    return _kernel.fake_results(call, job.layouts(call, time + step))


def _run_backward(results: Tensors, wanted: list[bool], *packed: Any) -> list[Tensor]:
    job, call = _unpack(*packed)
    return job.run_backward(call, _kernel.resolved(results), wanted)


def _fake_backward(results: Tensors, wanted: list[bool], *packed: Any) -> list[Tensor]:
    _, call = _unpack(*packed)
    return _kernel.fake_results(
        call, [layout_like(call, x) for x, flag in zip(call.operands, wanted, strict=True) if flag]
    )


_forward = operator(f"scan({_CALL}) -> Tensor[]", _run, _fake)
_backward = operator(
    f"scan_backward(Tensor?[] results, bool[] wanted, {_CALL}) -> Tensor[]", _run_backward, _fake_backward
)


@dataclasses.dataclass(frozen=True)
class Adjoint:
    job: Job
    wanted: tuple[bool, ...]


def _has_time(job: Job, count: int) -> list[bool]:
    """For the arguments and then the results of a forward pass."""
    scan = native(job.key)
    flags = [True] * scan.inputs + [False] * (len(scan.names) - scan.inputs)
    return (flags + [True] * scan.outputs + [False] * (scan.states * job.final) + [True] * scan.states)[
        :count
    ]


def _batch(job: Job, batch_size: int, values: Sequence[Any], dims: Sequence[int | None]) -> list[Any]:
    """Makes the mapped axis the first of each step."""
    triples = list(zip(values, dims, _has_time(job, len(values)), strict=True))
    rank = max(x.ndim - (dim is not None) - timed for x, dim, timed in triples if isinstance(x, Tensor))
    return [_kernel.batch_ahead(x, dim, batch_size, rank, timed) for x, dim, timed in triples]


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{OPERATION}: a scan has first derivatives in backward mode only, and no {what}"
    )


class ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, *arguments: Argument) -> tuple[Tensor, ...]:
        return tuple(_forward(*_pack(job, arguments)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.job, *arguments = inputs
        checkpoints = ctx.job.split(output)[2]
        ctx.mark_non_differentiable(*checkpoints)
        _kernel.save_arguments(ctx, arguments, *checkpoints)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        arguments = _kernel.join(saved[: len(wanted)], ctx.numbers)
        outputs, final, _ = ctx.job.split(gradients)
        results = *outputs, *final, *saved[len(wanted) :]
        return None, *_kernel.spread(
            apply(ScanBackward, Adjoint(ctx.job, wanted), *arguments, *results), wanted
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse("forward-mode derivative")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], job: Job, *arguments: Argument) -> Any:
        results = apply(ScanFunction, job, *_batch(job, info.batch_size, arguments, in_dims[1:]))
        return results, tuple(map(int, _has_time(job, len(arguments) + len(results))[len(arguments) :]))


class ScanBackward(torch.autograd.Function):
    """Takes the arguments of a forward pass, the gradients of its results and its checkpoints."""

    @staticmethod
    def forward(adjoint: Adjoint, *values: Any) -> tuple[Tensor, ...]:
        count = len(adjoint.wanted)
        return tuple(_backward(values[count:], adjoint.wanted, *_pack(adjoint.job, values[:count])))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> NoReturn:
        _refuse("second derivative")

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse("second derivative")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], adjoint: Adjoint, *values: Any) -> Any:
        size, dims, timed = info.batch_size, in_dims[1:], _has_time(adjoint.job, len(values))
        gradients = apply(ScanBackward, adjoint, *_batch(adjoint.job, size, values, dims))
        indices = [index for index, flag in enumerate(adjoint.wanted) if flag]
        shaped = tuple(
            gradient.movedim(int(timed[index]), 0).reshape(
                size, *_kernel.example_shape(values[index], dims[index])
            )
            for gradient, index in zip(gradients, indices, strict=True)
        )
        return shaped, (0,) * len(shaped)


def evaluate(call: Call, job: Job, outs: Sequence[Tensor] | None) -> Sequence[Tensor]:
    if outs is not None:
        return _kernel.evaluate_into(call, outs, job.run, lambda: evaluate(call, job, None))
    inputs = call.operands[: native(job.key).inputs]
    if is_differentiated(call.operands) and any(x.shape[0] > CHECKPOINT_INTERVAL for x in inputs):
        job = Job(job.key, job.dtype, job.final, checkpoints=True)
    quick = _kernel_eager.start((job.key, job.final), call, job, ScanFunction)
    return quick or job.visible(apply(ScanFunction, job, *call.operands))
