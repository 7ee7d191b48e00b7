"""What every family's benchmark works with: data, peers, clocks, ceilings and the list of results."""

import dataclasses
import functools
import importlib
import importlib.util
import os
import re
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tolva import _core, einsum
from tolva._arrays import Array, library_of, numpy_dtype
from tolva._bench.report import print_suite
from tolva._bench.results import Row, Suite
from tolva._bench.timing import CpuClock, GpuClock, Work
from tolva._settings import get_num_threads

_Case = TypeVar("_Case")

# A shared host has slow spells, and a ceiling measured within one would flatter every share.
_CPU_CEILING_SECONDS = 10


@dataclasses.dataclass
class Options:
    device: str = "cpu"
    quick: bool = False
    #: Regular expressions that the names of suites and of cases must contain a match of.
    suites: str = ""
    cases: str = ""
    #: The peers to run. None means all that are installed.
    peers: Sequence[str] | None = None
    #: A folder of Matrix Market files.
    matrices: str | None = None


class Bench:
    def __init__(
        self, options: Options, console: Console, on_suite: Callable[[], None] = lambda: None
    ) -> None:
        self.options = options
        self.quick = options.quick
        self.is_gpu = options.device == "cuda"
        self.device = "cuda:0" if self.is_gpu else "cpu"
        self.console = console
        self.suites: list[Suite] = []
        #: The ceilings measured so far: bytes a second for "copy", and operations a second for each type.
        self.ceilings: dict[str, float] = {}
        self._on_suite = on_suite
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        #: The library whose arrays tolva is given: torch if it is installed, else CuPy or NumPy.
        self.xp = self._choose_library()
        self.has_torch = self.xp.__name__ == "torch"
        least = 3 if self.quick else 5
        self.clock = (
            GpuClock(0.003 if self.quick else 0.01, least, self.xp)
            if self.is_gpu
            else CpuClock(0.02 if self.quick else 0.1, least)
        )
        self._generator = self.xp.Generator(self.device).manual_seed(0) if self.has_torch else None
        self._rng = None if self.has_torch else self.xp.random.default_rng(0)

    def _choose_library(self) -> Any:
        if importlib.util.find_spec("torch"):
            torch = importlib.import_module("torch")
            if not self.is_gpu or torch.cuda.is_available():
                torch.set_num_threads(get_num_threads())
                return torch
        if self.is_gpu and not importlib.util.find_spec("cupy"):
            raise RuntimeError("bench: --device cuda needs a GPU, and CuPy or a CUDA build of torch")
        return importlib.import_module("cupy" if self.is_gpu else "numpy")

    def peer(self, name: str) -> Any:
        """A peer's module, or None if it is not installed or not asked for."""
        wanted = self.options.peers is None or name in self.options.peers
        if not wanted or (name == "torch" and not self.has_torch) or not importlib.util.find_spec(name):
            return None
        return importlib.import_module(name)

    def wants(self, suite: str) -> bool:
        return re.search(self.options.suites, suite) is not None

    def select(self, cases: Mapping[str, _Case]) -> dict[str, _Case]:
        return {name: case for name, case in cases.items() if re.search(self.options.cases, name)}

    def suite(self, name: str, title: str, cases: Mapping[str, _Case]) -> Iterator[tuple[str, _Case]]:
        """Gives the cases that were asked for, under a progress bar. Call `add` for each."""
        cases = self.select(cases)
        if not self.wants(name) or not cases:
            return
        self.suites.append(Suite(name, title))
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        # No thread redraws the bar while a case is timed.
        with Progress(*columns, console=self.console, transient=True, auto_refresh=False) as progress:
            task = progress.add_task(name, total=len(cases))
            for done, item in enumerate(cases.items()):
                progress.update(task, completed=done, description=f"{name}: {item[0]}", refresh=True)
                yield item
        print_suite(self.console, self.suites[-1])
        self._on_suite()

    def add(self, row: Row) -> None:
        self.suites[-1].rows.append(row)

    def remark(self, text: str) -> None:
        self.suites[-1].remarks.append(text)

    def time(self, work: Work) -> float:
        return self.clock.time(work)

    def time_peers(self, case: str, peers: Mapping[str, Work]) -> dict[str, float]:
        """Each peer's time. One that fails is left out, with a remark."""
        times = {}
        for name, work in peers.items():
            # JAX has a stream of its own, which events cannot time.
            own_stream = self.is_gpu and name.startswith("jax")
            try:
                times[name] = self.clock.time_in_a_row(work) if own_stream else self.time(work)
            except Exception as error:  # Peers fail in ways of their own.
                self.remark(f"{case}: {name} fails: {textwrap.shorten(repr(error), 200)}")
        return times

    def random(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        """Standard normal values, made on the device."""
        if self._rng is None:
            dtype = getattr(self.xp, dtype)
            return self.xp.randn(tuple(shape), dtype=dtype, device=self.device, generator=self._generator)
        real = np.float64 if dtype in ("float64", "complex128") else np.float32
        values = self._rng.standard_normal(tuple(shape), dtype=real)
        if dtype.startswith("complex"):
            values = values + 1j * self._rng.standard_normal(tuple(shape), dtype=real)
        return self.xp.asarray(values).astype(numpy_dtype(dtype), copy=False)

    def zeros(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        if self.has_torch:
            return self.xp.zeros(tuple(shape), dtype=getattr(self.xp, dtype), device=self.device)
        return self.xp.zeros(tuple(shape), numpy_dtype(dtype))

    def array(self, values: np.ndarray) -> Array:
        library = library_of(self.xp.empty(0))
        assert library is not None
        return library.from_numpy(values, self.device)

    def numpy(self, array: Array) -> np.ndarray:
        library = library_of(array)
        assert library is not None
        return library.to_numpy(array)

    def relative_error(self, result: Array, expected: Array) -> float:
        """The largest difference over the largest expected value, computed on the device."""
        return float(abs(result - expected).max()) / (float(abs(expected).max()) or 1.0)

    def roofline(self, traffic: float, flops: float = 0, dtype: str = "float32") -> float:
        """The least time for moving `traffic` bytes and for doing `flops` real operations."""
        return max(traffic / self.bandwidth(), flops / self.flop_rate(dtype) if flops else 0)

    def bandwidth(self) -> float:
        """Bytes read plus bytes written each second by the fastest large copy."""
        if "copy" not in self.ceilings:
            source = self.zeros([1 << (28 if self.is_gpu else 26)]) + 1
            target = self.xp.empty_like(source)
            copies: list[Work] = [lambda: target.__setitem__(..., source)]
            with ThreadPoolExecutor(get_num_threads()) as pool:
                if not self.is_gpu:
                    parts = [np.array_split(self.numpy(x), get_num_threads()) for x in (target, source)]
                    copies.append(lambda: list(pool.map(np.copyto, *parts)))
                self.ceilings["copy"] = 2 * source.nbytes / self._least_time(copies)
        return self.ceilings["copy"]

    def flop_rate(self, dtype: str) -> float:
        """Real operations each second in the fastest large matrix product."""
        if dtype == "float16" and not self.is_gpu:
            dtype = "float32"
        if dtype not in self.ceilings:
            is_complex = dtype.startswith("complex")
            n = (8192 if self.is_gpu else 2048) // (2 if is_complex else 1)
            a, b, c = (self.random((n, n), dtype) for _ in range(3))
            products = [functools.partial(self.xp.matmul, a, b, out=c)]
            if not self.is_gpu:
                if dtype != "bfloat16":
                    products.append(functools.partial(np.matmul, *map(self.numpy, (a, b, c))))
                elif not (self.has_torch and _core.has_amx()):
                    products = []  # torch can take minutes, and NumPy has no such product.
                # On some processors the others are far from what the cores can do.
                products.append(functools.partial(einsum, "ik,kj->ij", a, b, out=c))
            self.ceilings[dtype] = (8 if is_complex else 2) * n**3 / self._least_time(products)
        return self.ceilings[dtype]

    def _least_time(self, works: Sequence[Work]) -> float:
        """The fastest single run of any of these."""
        end = time.perf_counter() + (0 if self.quick or self.is_gpu else _CPU_CEILING_SECONDS)
        times: list[float] = []
        while not times or time.perf_counter() < end:
            times += (min(self.clock.samples(work)) for work in works)
        return min(times)
