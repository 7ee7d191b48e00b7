"""`tolva bench jax`: calls under `jit`, beside JAX's own functions and beside the same call outside JAX."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tolva
import tolva.linalg
from tolva._arrays import Array, numpy_dtype
from tolva._bench.einsum import cases
from tolva._bench.einsum.throughput import TOLERANCES
from tolva._bench.harness import Bench
from tolva._bench.kernels import LIF, TAU, THRESHOLD
from tolva._bench.results import Row
from tolva._bench.timing import Work

_CALLS_IN_A_ROW = 20


def run(bench: Bench) -> None:
    if not importlib.util.find_spec("jax"):
        return
    jax = importlib.import_module("jax")
    try:
        device = jax.devices("cuda" if bench.is_gpu else "cpu")[0]
    except RuntimeError:  # It is installed without its CUDA plugin.
        return
    jax.config.update("jax_enable_x64", True)
    with jax.default_device(device):
        _large_contractions(bench, jax)
        _gradients(bench, jax)
        _workloads(bench, jax)


def _from_library(jax: Any, array: Array) -> Array:
    return jax.numpy.asarray(array) if isinstance(array, np.ndarray) else jax.dlpack.from_dlpack(array).copy()


def _time(bench: Bench, work: Work) -> float:
    """Events cannot time JAX's stream, so calls are queued in a row."""
    return (
        bench.clock.time_in_a_row(work) if bench.is_gpu else bench.clock.time_in_a_row(work, _CALLS_IN_A_ROW)
    )


def _compare(
    bench: Bench, name: str, ours: Work, peers: dict[str, Work], expected: Array, tolerance: float
) -> None:
    error = bench.relative_error(ours().astype(expected.dtype), expected)
    seconds = _time(bench, ours)
    times = {peer: _time(bench, work) for peer, work in peers.items()}
    bench.add(Row(name, seconds, times, error=error, tolerance=tolerance))


def _large_contractions(bench: Bench, jax: Any) -> None:
    extent = 84 if bench.is_gpu else 24 if bench.quick else 48
    large = {
        equation: cases.Case(equation, dict.fromkeys("abcdef", extent), "float64")
        for equation in ("abcd,ebfd->aecf", "abcd,ec->abed")
    }
    title = f"float64 with extents of {extent}, beside a call outside JAX that writes to a given array"
    for name, case in bench.suite("jit-contraction", title, large):
        operands = [bench.random(case.shape(term), case.dtype) for term in case.inputs]
        out = bench.zeros(case.shape(case.output), case.dtype)
        direct = functools.partial(tolva.einsum, case.equation, *operands, out=out)
        bench.clock.synchronize()
        arrays = [_from_library(jax, operand) for operand in operands]
        ours = functools.partial(jax.jit(functools.partial(tolva.einsum, case.equation)), *arrays)
        expected = jax.numpy.einsum(case.equation, *arrays)
        _compare(bench, name, ours, {"direct": direct}, expected, TOLERANCES[case.dtype])


def _gradients(bench: Bench, jax: Any) -> None:
    jnp, rng = jax.numpy, np.random.default_rng(0)
    lif = tolva.scan(LIF, inputs=["x"], params=["tau", "threshold"], state=["v"], outputs=["s"])

    def step(v: Array, x: Array) -> tuple[Array, Array]:
        h = v + (x - v) / TAU
        smooth = jax.nn.sigmoid(4 * (h - THRESHOLD))
        s = (h >= THRESHOLD) + (smooth - jax.lax.stop_gradient(smooth))
        return h * (1 - s), s

    def spectral_loss(eigh: Callable[[Array], Any]) -> Callable[[Array, Array], Array]:
        def loss(a: Array, weights: Array) -> Array:
            w, v = eigh((a + a.mT) / 2)
            return (w[..., None, :] * v**2 * weights).sum()

        return loss

    def matrices() -> np.ndarray:
        """Their values lie apart, so that the gradient is well conditioned."""
        q = np.linalg.qr(rng.standard_normal((2048, 8, 8))).Q
        return (q * (np.arange(8) + rng.random((2048, 1, 8)) / 2)) @ q.swapaxes(1, 2)

    losses = {
        "eigh 2048x8x8": (matrices, spectral_loss(tolva.linalg.eigh), spectral_loss(jnp.linalg.eigh)),
        "LIF 500x8192": (
            lambda: 1 + rng.standard_normal((500, 8192)),
            lambda x, weights: (lif(x, tau=TAU, threshold=THRESHOLD)[0] * weights).sum(),
            lambda x, weights: (jax.lax.scan(step, jnp.zeros_like(x[0]), x)[1] * weights).sum(),
        ),
    }
    title = "jit(grad(...)) in float32, beside jnp.linalg.eigh and lax.scan"
    for name, (draw, *functions) in bench.suite("jit-grad", title, losses):
        x = draw()
        arrays = [jnp.asarray(values, "float32") for values in (x, rng.standard_normal(x.shape))]
        ours, theirs = (functools.partial(jax.jit(jax.grad(function)), *arrays) for function in functions)
        with jax.default_matmul_precision("highest"):
            _compare(bench, name, ours, {"jax": theirs}, theirs(), 2e-4)


def _workloads(bench: Bench, jax: Any) -> None:
    chosen = {name: case for name, case in cases.workloads().items() if bench.has_torch or not case.is_half}
    chosen = bench.select(
        dict(list(chosen.items())[::8]) if bench.quick and not bench.options.cases else chosen
    )
    device = jax.config.jax_default_device

    def compile_both(case: cases.Case) -> Sequence[Callable[..., Array]]:
        own = functools.partial(jax.numpy.einsum, optimize=case.best_order[1], precision="highest")
        shapes = [jax.ShapeDtypeStruct(case.shape(term), numpy_dtype(case.dtype)) for term in case.inputs]
        with jax.default_device(device):
            functions = (functools.partial(einsum, case.equation) for einsum in (tolva.einsum, own))
            return [jax.jit(function).lower(*shapes).compile() for function in functions]

    if not bench.wants("jit-workloads"):
        return
    with (
        bench.console.status("jit-workloads: compiling"),
        ThreadPoolExecutor(tolva.get_num_threads()) as pool,
    ):
        compiled = dict(zip(chosen, pool.map(compile_both, chosen.values()), strict=True))
    for name, case in bench.suite("jit-workloads", "einsums from real programs, beside jnp.einsum", chosen):
        operands = [bench.random(case.shape(term), case.dtype) for term in case.inputs]
        bench.clock.synchronize()
        arrays = [_from_library(jax, operand) for operand in operands]
        ours, theirs = (functools.partial(function, *arrays) for function in compiled[name])
        expected = theirs().astype("float32") if case.is_half else theirs()
        _compare(bench, name, ours, {"jax": theirs}, expected, TOLERANCES[case.dtype])
