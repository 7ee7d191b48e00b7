"""Kernels that loop over time."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tolva._arrays import Array, Call, dtype_name, library_of, traceable
from tolva._core import kernel
from tolva._kernel import definition, operands
from tolva._kernel.operands import Argument, Layout

if TYPE_CHECKING:
    from tolva._core import Context

OPERATION = "scan"


class Scan(definition.Defined):
    """A loop over the first axis whose step is a function of each element. Made by `tolva.scan`."""

    def __init__(
        self,
        source: str,
        inputs: str | Iterable[str],
        params: str | Iterable[str] = (),
        state: str | Iterable[str] = (),
        outputs: str | Iterable[str] = (),
        reverse: bool = False,
    ) -> None:
        source = definition.read_source(OPERATION, source)
        self.inputs = definition.read_names(OPERATION, "inputs", inputs)
        self.params = definition.read_names(OPERATION, "params", params)
        self.state = definition.read_names(OPERATION, "state", state)
        self.outputs = definition.read_names(OPERATION, "outputs", outputs)
        self.reverse = bool(reverse)
        self._key = definition.to_key({"source": source, **vars(self)})
        native(self._key)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """The outputs for every step, then each final state: a tuple, unless that is one array in all.

        Params and initial states are given by keyword. `out` takes an array for each result.
        """
        names = self.inputs + self.params + self.state
        if len(inputs) > len(self.inputs):
            raise TypeError(
                f"{OPERATION}: only the inputs {list(self.inputs)} may be positional, "
                f"but {len(inputs)} arguments are"
            )
        out = None if "out" in names else named.pop("out", None)
        for name in self.state:
            if named.get(name) is None:
                named[name] = 0.0
        return call_scan(self._key, operands.by_name(OPERATION, names, inputs, named), out, True)

    def source(self, target: str = "cuda", dtype: Any = "float32") -> str:
        """Both passes for large contiguous arrays: CUDA, or for "cpu" the interpreter's instructions."""
        return native(self._key).code.source(target, dtype_name(OPERATION, dtype))


def scan(
    source: str,
    inputs: str | Iterable[str],
    params: str | Iterable[str] = (),
    state: str | Iterable[str] = (),
    outputs: str | Iterable[str] = (),
    reverse: bool = False,
) -> Scan:
    """A fused, differentiable loop over time, from a few lines of C that make one step.

    >>> decay = scan("v = a * v + x;", inputs=["x"], params=["a"], state=["v"], outputs=["v"])

    Bad source is a ValueError that gives line and column.
    """
    return Scan(source, inputs, params, state, outputs, reverse)


class Native(NamedTuple):
    code: kernel.Scan
    #: Of the inputs, params and states.
    names: list[str]
    inputs: int
    states: int
    outputs: int


@functools.lru_cache(maxsize=1024)
def native(key: str) -> Native:
    stored = definition.from_key(key)
    inputs, params, state, outputs = (stored[role] for role in ("inputs", "params", "state", "outputs"))
    code = kernel.Scan(definition.encode(stored["source"]), inputs, params, state, outputs, stored["reverse"])
    return Native(code, inputs + params + state, len(inputs), len(state), len(outputs))


@dataclasses.dataclass(frozen=True)
class Job:
    """A forward pass. Its results are the outputs and, if it has them, the final states and checkpoints."""

    key: str
    dtype: str
    final: bool = True
    checkpoints: bool = False

    def layouts(self, call: Call, shape: Sequence[int]) -> list[Layout]:
        scan = native(self.key)
        compute = "float64" if self.dtype == "float64" else "float32"
        order = operands.memory_order(call.operands[: scan.inputs], shape)
        step_order = order and [axis - 1 for axis in order if axis > 0]
        layouts = [Layout(shape, self.dtype, order)] * scan.outputs
        if self.final:
            layouts += [Layout(shape[1:], compute, step_order)] * scan.states
        if self.checkpoints:
            count = (shape[0] - 1) // kernel.CHECKPOINT_INTERVAL
            order = step_order and [0, *(axis + 1 for axis in step_order)]
            layouts += [Layout((count, *shape[1:]), compute, order)] * scan.states
        return layouts

    def split(self, results: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        scan = native(self.key)
        end = scan.outputs + (scan.states if self.final else 0)
        return results[: scan.outputs], results[scan.outputs : end], results[end:]

    def visible(self, results: Sequence[Array]) -> Sequence[Array]:
        return results[: len(results) - native(self.key).states] if self.checkpoints else results

    def run(self, call: Call, buffers: Sequence[Array] | None = None) -> Sequence[Array]:
        arguments = operands.views(call, call.operands)
        if buffers is None:
            buffers = [call.empty(*layout) for layout in self.layouts(call, self.shape(arguments))]
        self.launch(arguments, operands.views(call, buffers), call.context())
        return buffers

    def run_backward(self, call: Call, results: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        """`results` are those of run(), with a gradient or None in place of each output and final state."""
        buffers = [
            call.empty(*operands.layout_like(call, argument)) if flag else None
            for argument, flag in zip(call.operands, wanted, strict=True)
        ]
        arguments, results, targets = (
            operands.views(call, arrays) for arrays in (call.operands, results, buffers)
        )
        self.launch_backward(arguments, results, targets, call.context())
        return [buffer for buffer in buffers if buffer is not None]

    # The methods below take the core's views.

    def shape(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return native(self.key).code.shape(arguments, self.dtype)

    def launch(self, arguments: Sequence[Any], results: Sequence[Any], context: "Context") -> None:
        outputs, final, checkpoints = self.split(results)
        native(self.key).code.run(arguments, self.dtype, checkpoints, outputs, final, context)

    def launch_backward(
        self, arguments: Sequence[Any], results: Sequence[Any], targets: Sequence[Any], context: "Context"
    ) -> None:
        scan = native(self.key)
        outputs, final, checkpoints = self.split(results)
        first_state = len(targets) - scan.states
        groups = targets[: scan.inputs], targets[scan.inputs : first_state], targets[first_state:]
        scan.code.backward(arguments, self.dtype, checkpoints, outputs, final, *groups, context)


@traceable
def call_scan(key: str, arguments: Sequence[Argument], out: Any, final: bool) -> Any:
    if out is None and (quick := operands.short_cut((key, final), arguments)):
        return operands.one_or_tuple(quick)
    scan = native(key)
    outs = None if out is None else operands.read_out(OPERATION, out, scan.outputs + scan.states)
    # A list for a param or a state must not be rounded to the half type of the inputs.
    widen_to = "float32" if all(map(library_of, arguments[: scan.inputs])) else None
    call = operands.gather_arguments(OPERATION, scan.names, arguments, outs and outs[0], widen_to)
    inputs = call.operands[: scan.inputs]
    for name, value in zip(scan.names, inputs, strict=False):
        if type(value) is float or value.ndim == 0:
            raise ValueError(f"{OPERATION}: an input needs a time axis but {name!r} has rank 0")
    job = Job(key, operands.result_type(call, call.library.promote(inputs), arguments[: scan.inputs]), final)
    if call.is_torch:
        from tolva.torch import _scan

        results = _scan.evaluate(call, job, outs)
    elif outs is not None:
        results = operands.write_to(call, outs, functools.partial(job.run, call))
    else:
        results = [call.finish(buffer) for buffer in job.run(call)]
    return operands.one_or_tuple(results)
