"""Generated kernels: both passes of a LIF neuron, a chain of element-wise operations, and first calls."""

import functools
import importlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from rich.console import Console

import tolva
from tolva._arrays import ITEM_SIZES, Array
from tolva._bench import reductions
from tolva._bench.harness import Bench, Options
from tolva._bench.report import format_seconds
from tolva._bench.results import Row
from tolva._bench.timing import Work
from tolva.compat.auto_cuda import CKernel2D

TAU, THRESHOLD = 2.0, 1.0
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-2}
GPU_SHAPES = [(4, 2**24), (32, 2**21), (500, 8192), (4096, 1024)]
CPU_SHAPES = [(4, 2**21), (32, 2**18), (500, 8192)]
#: torch.compile unrolls the loop, which takes minutes beyond this.
MOST_COMPILED_STEPS = 32
CHECKED_COLUMNS = 256

LIF = """
    float h = v + (x - v) / tau;
    s = surrogate(h >= threshold, sigmoid(4 * (h - threshold)));
    v = h * (1 - s);
"""
CHAIN = "float t = 0.5 * x + 0.25; y = max(x * exp(-(t * t)) + abs(t), 0.125) - 1;"


def run(bench: Bench) -> None:
    for dtype in TOLERANCES:
        _lif(bench, dtype)
    _chain(bench)
    reductions.run(bench)
    _first_calls(bench)


def _define_lif() -> tolva.Scan:
    return tolva.scan(LIF, inputs=["x"], params=["tau", "threshold"], state=["v"], outputs=["s"])


def torch_lif(x: Array) -> Array:
    import torch

    v, spikes = torch.zeros_like(x[0]), []
    for row in x.unbind():
        h = v + (row - v) / TAU
        smooth = torch.sigmoid(4 * (h - THRESHOLD))
        spikes.append((h >= THRESHOLD).to(x.dtype) + (smooth - smooth.detach()))
        v = h * (1 - spikes[-1])
    return torch.stack(spikes)


def both_passes(function: Callable[[Array], Array], x: Array, gradient: Array) -> tuple[Array, Array]:
    import torch

    x = x.detach().requires_grad_()
    spikes = function(x)
    return spikes.detach(), torch.autograd.grad(spikes, x, gradient)[0]


def _thread_per_neuron(x: Array, gradient: Array) -> Work:
    """A baseline: plain hand-written kernels, which store both potentials at every step."""
    import torch

    forward, backward = CKernel2D("lif_forward"), CKernel2D("lif_backward", reverse=True)
    forward.core = f"""
        h[t] = v[t] + (x[t] - v[t]) * {1 / TAU}f;
        s[t] = h[t] >= {THRESHOLD}f;
        v[t + dt] = h[t] * (1.0f - s[t]);"""
    backward.pre_core = "float dv = 0.0f;"
    backward.core = f"""
        const float smooth = __fdividef(1.0f, 1.0f + __expf(-4.0f * (h[t] - {THRESHOLD}f)));
        const float dh = (ds[t] - dv * h[t]) * 4.0f * smooth * (1.0f - smooth) + dv * (h[t] < {THRESHOLD}f);
        dx[t] = dh * {1 / TAU}f;
        dv = dh * {1 - 1 / TAU}f;"""
    steps, columns = x.shape
    h, s, dx, v = (x.new_zeros(rows, columns) for rows in (steps, steps, steps, steps + 1))
    sizes = {name: torch.tensor(n, device=x.device) for name, n in (("numel", x.numel()), ("N", columns))}
    launches = [(forward, {"x": x, "h": h, "s": s, "v": v}), (backward, {"ds": gradient, "h": h, "dx": dx})]
    for kernel, arrays in launches:
        for name in arrays:
            kernel.add_param("const float *" if name in ("x", "ds") else "float *", name)

    def work() -> tuple[Array, Array]:
        for kernel, arrays in launches:
            kernel((-(-columns // 512),), (512,), arrays | sizes)
        return s, dx

    return work


def _spikingjelly(x: Array, gradient: Array) -> Work:
    """The multi-step node of SpikingJelly 2, which chooses its own GPU kernels."""
    neuron = importlib.import_module("spikingjelly.activation_based.neuron")
    node = neuron.LIFNode(tau=TAU, v_threshold=THRESHOLD, step_mode="m")

    def work() -> tuple[Array, Array]:
        node.reset()
        return both_passes(node, x, gradient)

    return work


def _lif_error(bench: Bench, work: Work, x: Array, gradient: Array) -> float:
    """Against the loop in float32, whose potentials round alike, so that not one spike may differ."""
    columns = slice(None, None, x.shape[1] // CHECKED_COLUMNS)
    expected = both_passes(torch_lif, x[:, columns].float().cpu(), gradient[:, columns].float().cpu())
    pairs = zip(work(), expected, strict=True)
    return max(bench.relative_error(result[:, columns].float().cpu(), wanted) for result, wanted in pairs)


def _lif(bench: Bench, dtype: str) -> None:
    shapes = {f"T={steps} N={n}": (steps, n) for steps, n in (GPU_SHAPES if bench.is_gpu else CPU_SHAPES)}
    lif, torch = _define_lif(), bench.peer("torch")
    for name, shape in bench.suite(f"lif-{dtype}", f"LIF forward and backward, {dtype}", shapes):
        if not bench.has_torch:
            bench.remark(f"{name}: the backward pass needs torch")
            continue
        x, gradient = bench.random(shape, dtype) + 1, bench.random(shape, dtype)
        ours = functools.partial(both_passes, lambda x: lif(x, tau=TAU, threshold=THRESHOLD)[0], x, gradient)
        peers: dict[str, Work] = {}
        if torch and not (bench.quick and shape[0] > MOST_COMPILED_STEPS):
            peers["torch"] = functools.partial(both_passes, torch_lif, x, gradient)
        if torch and not bench.quick and shape[0] <= MOST_COMPILED_STEPS:
            peers["torch.compile"] = functools.partial(
                both_passes, torch.compile(torch_lif, dynamic=False), x, gradient
            )
        row = Row(
            name,
            bench.time(ours),
            bench.time_peers(name, peers),
            roofline=bench.roofline(5 * x.numel() * ITEM_SIZES[dtype]),
            error=_lif_error(bench, ours, x, gradient),
            tolerance=TOLERANCES[dtype],
        )
        if bench.is_gpu:
            replayed = bench.clock.time_graph(ours)
            row.notes["by graph replay"] = f"{format_seconds(replayed)}, {(row.roofline or 0) / replayed:.0%}"
            rivals = {"a thread per neuron": _thread_per_neuron}
            if bench.peer("spikingjelly"):
                rivals["SpikingJelly"] = _spikingjelly
            for rival, prepare in rivals.items() if dtype == "float32" else ():
                work = prepare(x, gradient)
                row.error = max(row.error or 0, _lif_error(bench, work, x, gradient))
                seconds = bench.clock.time_graph(work)
                row.notes[f"{rival}, by replay"] = f"{format_seconds(seconds)}, {seconds / replayed:.1f}x"
        bench.add(row)


def plain_chain(xp: Any, x: Array) -> Array:
    t = 0.5 * x + 0.25
    return (x * xp.exp(-(t * t)) + abs(t)).clip(min=0.125) - 1


def _chain(bench: Bench) -> None:
    chain, torch = tolva.elementwise(CHAIN, inputs=["x"], outputs=["y"]), bench.peer("torch")
    cases = {dtype: dtype for dtype in (TOLERANCES if bench.has_torch else ["float32"])}
    for name, dtype in bench.suite("chain", "ten element-wise operations on 2^26 elements", cases):
        x = bench.random([2**26], dtype)
        out, plain = bench.xp.empty_like(x), functools.partial(plain_chain, bench.xp)
        peers: dict[str, Work] = {}
        if bench.peer(bench.xp.__name__):
            peers[bench.xp.__name__] = functools.partial(plain, x)
        if torch and not bench.quick:
            peers["torch.compile"] = functools.partial(torch.compile(plain_chain, dynamic=False), torch, x)
        row = Row(name, bench.time(functools.partial(chain, x)), bench.time_peers(name, peers))
        row.seconds_with_out = bench.time(functools.partial(chain, x, out=out))
        row.roofline = bench.roofline(2 * x.nbytes)
        sample = x[::257].double() if bench.has_torch else x[::257].astype("float64")
        row.error, row.tolerance = bench.relative_error(out[::257], plain(sample)), TOLERANCES[dtype]
        bench.add(row)


def _first_calls(bench: Bench) -> None:
    """In a new process with an empty cache, from the kernel's definition to its results."""
    shapes = GPU_SHAPES if bench.is_gpu else [(32, 4096)]
    cases: dict[str, tuple[int, ...]] = {f"LIF T={steps} N={n}": (steps, n) for steps, n in shapes[:3]}
    cases["chain"] = (shapes[0][0] * shapes[0][1],)
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn) as process:
        for name, shape in bench.suite("first-call", "the first call, with an empty cache", cases):
            if len(shape) == 1 or bench.has_torch:
                forward, *backward = process.submit(_first_call, shape, bench.options.device, cache).result()
                notes = {"then the first backward pass": format_seconds(backward[0])} if backward else {}
                bench.add(Row(name, forward, notes=notes))


@functools.cache
def _new_bench(device: str, cache: str) -> Bench:
    os.environ["TOLVA_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own.
    bench = Bench(Options(device), Console())
    if bench.has_torch:
        # torch's first backward pass imports for a second, whatever it differentiates.
        both_passes(torch_lif, bench.random((2, 2)), bench.random((2, 2)))
    return bench


def _first_call(shape: tuple[int, ...], device: str, cache: str) -> list[float]:
    bench = _new_bench(device, cache)
    x = bench.random(shape)
    if len(shape) == 1:
        return [bench.clock.once(lambda: tolva.elementwise(CHAIN, inputs=["x"], outputs=["y"])(x))]
    x, spikes = x.requires_grad_(), []
    forward = bench.clock.once(lambda: spikes.append(_define_lif()(x, tau=TAU, threshold=THRESHOLD)[0]))
    return [forward, bench.clock.once(lambda: bench.xp.autograd.grad(spikes, x, x))]
