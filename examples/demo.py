"""Runs real problems on the CPU, and on a GPU where CuPy finds one. Checks and times them against NumPy."""

import importlib.util
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from rich import box
from rich.console import Console
from rich.table import Table

import tolva

rng = np.random.default_rng(0)

CONTRACTIONS = {
    "AlphaFold triangle update": ("ikc,jkc->ijc", {"i": 256, "j": 256, "k": 256, "c": 128}),
    "attention logits": ("bqhc,bkhc->bhqk", {"b": 32, "q": 256, "k": 256, "h": 8, "c": 32}),
    "Mamba-2 chunk states": ("clhn,hcl,clhp->chpn", {"c": 32, "l": 64, "h": 32, "n": 64, "p": 64}),
    "coupled-cluster triples": ("aged,cbfg->fedcba", dict.fromkeys("adg", 24) | dict.fromkeys("bcef", 12)),
    "tensor times matrix": ("adb,cd->cba", {"a": 256, "b": 256, "c": 24, "d": 256}),
    "permutation": ("abcd->dbac", dict.fromkeys("abcd", 60)),
}


class Problem(NamedTuple):
    name: str
    operands: list[Any]
    with_tolva: Callable[..., Any]
    with_numpy: Callable[..., np.ndarray]


def normal(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def contraction(name: str, equation: str, sizes: dict[str, int]) -> Problem:
    terms = equation.partition("->")[0].split(",")
    return Problem(
        f"{name}: {equation}",
        [normal(*(sizes[label] for label in term)) for term in terms],
        lambda *operands: tolva.einsum(equation, *operands),
        lambda *operands: np.ascontiguousarray(np.einsum(equation, *operands, optimize=True)),
    )


def leaky_integrator() -> Problem:
    scan = tolva.scan("v += (x - v) / 4; y = tanh(v);", inputs=["x"], state=["v"], outputs=["y"])

    def loop(x: np.ndarray) -> np.ndarray:
        v, y = np.zeros_like(x[0]), np.empty_like(x)
        for step in range(len(x)):
            v += (x[step] - v) / 4
            np.tanh(v, out=y[step])
        return y

    return Problem("time loop: 32 steps of 262,144 units", [normal(32, 2**18)], lambda x: scan(x)[0], loop)


def eigenvalues() -> Problem:
    return Problem(
        "eigenvalues of 32,768 matrices of 8x8",
        [normal(2**15, 8, 8)],
        tolva.linalg.eigvalsh,
        np.linalg.eigvalsh,
    )


def pruned_layer() -> Problem:
    weight = scipy.sparse.csr_array(normal(3072, 768) * (rng.random((3072, 768)) < 0.1))
    matrices: dict[str, Any] = {}

    def product(x: Any) -> Any:
        device = "cpu" if isinstance(x, np.ndarray) else "cuda:0"
        if device not in matrices:
            matrices[device] = tolva.sparse.matrix(weight, device=device)
        return matrices[device] @ x

    return Problem(
        "sparse 3072x768 times 256 columns (SciPy)", [normal(768, 256)], product, weight.__matmul__
    )


def problems() -> Iterator[Problem]:
    for name, (equation, sizes) in CONTRACTIONS.items():
        yield contraction(name, equation, sizes)
    yield leaky_integrator()
    yield eigenvalues()
    yield pruned_layer()


def best_time(
    function: Callable[..., Any], operands: list[Any], wait: Callable[[], None] = lambda: None
) -> float:
    best = math.inf
    for _ in range(4):
        start = time.perf_counter()
        function(*operands)
        wait()
        best = min(best, time.perf_counter() - start)
    return best


def find_cupy() -> Any:
    cupy = importlib.import_module("cupy") if importlib.util.find_spec("cupy") else None
    return cupy if cupy and cupy.is_available() else None


def main() -> None:
    tolva.show_config()
    cupy, console = find_cupy(), Console()
    table = Table("problem, in float32", box=box.SIMPLE_HEAD)
    for title in ["NumPy", "tolva, CPU", *["tolva, GPU"] * bool(cupy), "error"]:
        table.add_column(title, justify="right", no_wrap=True)

    for problem in problems():
        with console.status(problem.name):
            operands = problem.operands
            results = [problem.with_tolva(*operands)]
            times = [best_time(problem.with_tolva, operands)]
            if cupy:
                arrays = [cupy.asarray(operand) for operand in operands]
                results.append(problem.with_tolva(*arrays).get())
                times.append(best_time(problem.with_tolva, arrays, cupy.cuda.runtime.deviceSynchronize))
            baseline = best_time(problem.with_numpy, operands)
            exact = problem.with_numpy(*(operand.astype(np.float64) for operand in operands))
            time.sleep(0.3)  # The threads of NumPy's BLAS spin for a while, and would slow the next case.
        error = np.max([abs(result - exact).max() for result in results]) / abs(exact).max()
        if not error < 1e-5:
            raise SystemExit(f"{problem.name}: the relative error is {error:.1e}")
        cells = [f"{1e3 * seconds:.2f} ms, {baseline / seconds:4.1f}x" for seconds in times]
        table.add_row(problem.name, f"{1e3 * baseline:.1f} ms", *cells, f"{error:.0e}")
    console.print(table)
    console.print("Every result agrees with NumPy's in float64. `tolva bench` runs the full benchmarks.")


if __name__ == "__main__":
    main()
