"""Kernels with reductions: RMSNorm, softmax, and the selective scan of a state-space model."""

import functools
from collections.abc import Callable, Sequence

import tolva
from tolva._arrays import Array
from tolva._bench.harness import Bench
from tolva._bench.report import format_seconds
from tolva._bench.results import Row
from tolva._bench.timing import Work

EPSILON = 1e-6
RMS_NORM = f"y = x * rsqrt(mean(x * x) + {EPSILON}) * w;"
SOFTMAX = "float e = exp(x - detach(amax(x))); y = e / sum(e);"
SELECTIVE = "h = exp(dt * A) * h + dt * x * B; y = sum(h * C);"
ROW_LENGTHS = [128, 1024, 4096, 16384]
#: Batch, time, channels and states.
GPU_SCANS = [(4, 1024, 1536, 16), (8, 2048, 1536, 16)]
CPU_SCANS = [(2, 256, 1536, 16)]
TOLERANCE = 1e-5
#: A state that decays slowly gathers the rounding of hundreds of steps.
SCAN_TOLERANCE = 1e-4

Function = Callable[..., Array]


def run(bench: Bench) -> None:
    _rows(bench, "rms-norm", "RMSNorm", tolva.elementwise(RMS_NORM, "x w", "y"), torch_rms_norm)
    _rows(bench, "softmax", "softmax", tolva.elementwise(SOFTMAX, "x", "y"), torch_softmax)
    _selective_scan(bench)


def torch_rms_norm(x: Array, w: Array) -> Array:
    import torch

    return torch.nn.functional.rms_norm(x, w.shape, w, EPSILON)


def torch_softmax(x: Array) -> Array:
    return x.softmax(-1)


def torch_step(h: Array, x: Array, dt: Array, b: Array, c: Array, a: Array) -> tuple[Array, Array]:
    h = (dt * a).exp() * h + dt * x * b
    return h, (h * c).sum(-1, keepdim=True)


def torch_selective(step: Callable[..., tuple[Array, Array]], *arguments: Array) -> Array:
    import torch

    *inputs, a = arguments
    h, outputs = a.new_zeros(len(inputs[0]), *a.shape), []
    for slices in zip(*(array.unbind(1) for array in inputs), strict=True):
        h, y = step(h, *slices, a)
        outputs.append(y)
    return torch.stack(outputs, 1)


def both_passes(function: Function, arguments: Sequence[Array], gradient: Array) -> list[Array]:
    """The result, and the gradient of each argument."""
    import torch

    leaves = [array.detach().requires_grad_() for array in arguments]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]


def _largest_error(bench: Bench, results: Sequence[Array], expected: Sequence[Array]) -> float:
    return max(bench.relative_error(*pair) for pair in zip(results, expected, strict=True))


def _note_replay(bench: Bench, row: Row, works: dict[str, Work]) -> None:
    """Eager times on a GPU include the host's."""
    for name, work in works.items() if bench.is_gpu else ():
        seconds = bench.clock.time_graph(work)
        row.notes[f"{name}, by replay"] = f"{format_seconds(seconds)}, {(row.roofline or 0) / seconds:.0%}"


def _rows(bench: Bench, suite: str, title: str, kernel: tolva.Elementwise, plain: Function) -> None:
    cases = {
        f"n={length}, {passes}": (length, passes) for length in ROW_LENGTHS for passes in ("forward", "both")
    }
    elements, torch = 2 ** (26 if bench.is_gpu else 22), bench.peer("torch")
    for name, (length, passes) in bench.suite(suite, f"{title} over rows of n, float32", cases):
        if not bench.has_torch:
            bench.remark(f"{name}: this suite needs torch")
            continue
        x, gradient = (bench.random((elements // length, length)) for _ in range(2))
        arguments = [x, bench.random([length])][: len(kernel.inputs)]
        functions: dict[str, Function] = {"tolva": kernel}
        if torch:
            functions["torch"] = plain
        if torch and not bench.quick:
            torch.compiler.reset()  # It gives up on a function after a few shapes.
            functions["torch.compile"] = torch.compile(plain, dynamic=False)
        works: dict[str, Work] = {
            label: functools.partial(function, *arguments)
            if passes == "forward"
            else functools.partial(both_passes, function, arguments, gradient)
            for label, function in functions.items()
        }
        peers = bench.time_peers(name, {label: work for label, work in works.items() if label != "tolva"})
        expected = both_passes(plain, [array.double() for array in arguments], gradient.double())
        row = Row(
            name,
            bench.time(works["tolva"]),
            peers,
            roofline=bench.roofline((2 if passes == "forward" else 5) * x.nbytes),
            error=_largest_error(bench, both_passes(kernel, arguments, gradient), expected),
            tolerance=TOLERANCE,
        )
        _note_replay(bench, row, {label: works[label] for label in ("tolva", *peers)})
        bench.add(row)


def _selective_scan(bench: Bench) -> None:
    kernel, torch = tolva.scan(SELECTIVE, "x dt B C", "A", "h", "y", axis=1), bench.peer("torch")
    sizes = GPU_SCANS if bench.is_gpu else CPU_SCANS
    cases = {"B={} T={} D={} N={}".format(*size): size for size in sizes}

    def selective(*arguments: Array) -> Array:
        return kernel(*arguments[:4], A=arguments[4])[0]

    loop = functools.partial(torch_selective, torch_step)
    title = "a selective scan, forward and backward, float32"
    for name, (batch, steps, channels, states) in bench.suite("selective-scan", title, cases):
        if not bench.has_torch:
            bench.remark(f"{name}: this suite needs torch")
            continue
        x, dt, gradient = (bench.random((batch, steps, channels, 1)) for _ in range(3))
        b, c = (bench.random((batch, steps, 1, states)) for _ in range(2))
        arguments = [x, (dt - 3).sigmoid(), b, c, -bench.random((channels, states)).exp()]
        ours = functools.partial(both_passes, selective, arguments, gradient)
        peers: dict[str, Work] = {}
        if torch:
            peers["torch"] = functools.partial(both_passes, loop, arguments, gradient)
        if torch and not bench.quick:
            # Compiling the whole loop would unroll it, which takes minutes.
            compiled = functools.partial(torch_selective, torch.compile(torch_step, dynamic=False))
            peers["torch.compile"] = functools.partial(both_passes, compiled, arguments, gradient)
        first = [array[:1] for array in arguments[:4]] + arguments[4:]
        expected = both_passes(loop, [array.double() for array in first], gradient[:1].double())
        row = Row(
            name,
            bench.time(ours),
            bench.time_peers(name, peers),
            roofline=bench.roofline(8 * x.nbytes),
            # The gradient of A is a sum over the batch.
            error=_largest_error(bench, [array[:1] for array in ours()[:-1]], expected[:-1]),
            tolerance=SCAN_TOLERANCE,
        )
        _note_replay(bench, row, {"tolva": ours})
        if bench.is_gpu:
            forward = bench.clock.time_graph(functools.partial(selective, *arguments))
            row.notes["forward, by replay"] = format_seconds(forward)
            row.notes["added memory"] = f"{_added_bytes(bench, ours) / 2**20:.0f} MiB"
        bench.add(row)


def _added_bytes(bench: Bench, work: Work) -> int:
    cuda = bench.xp.cuda
    cuda.reset_peak_memory_stats()
    before = cuda.memory_allocated()
    work()
    return int(cuda.max_memory_allocated() - before)
