"""Clocks. Each gives the median time of a call, in seconds, after a call to warm up."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Work = Callable[[], Any]

_FLUSH_BYTES = 256 << 20
#: Starting a queue and waiting for its end take some tenths of a millisecond, which must count for little.
_QUEUE_SECONDS = 0.025


class CpuClock:
    def __init__(self, budget: float, least: int) -> None:
        #: Runs go on for `budget` seconds, and there are at least `least`.
        self.budget = budget
        self.least = least

    def synchronize(self) -> None:
        pass

    def repeats(self, seconds: float, most: int = 200) -> int:
        if seconds > 10 * self.budget * self.least:
            return 1
        return max(self.least, min(most, int(self.budget / max(seconds, 1e-9))))

    def once(self, work: Work, calls: int = 1) -> float:
        """The wall-clock time of each of `calls` calls in a row."""
        self.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            result = work()
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
        self.synchronize()
        return (time.perf_counter() - start) / calls

    def samples(self, work: Work) -> list[float]:
        work()
        first = self.once(work)
        return [first, *(self.once(work) for _ in range(self.repeats(first) - 1))]

    def time(self, work: Work) -> float:
        return statistics.median(self.samples(work))

    def time_in_a_row(self, work: Work, most: int = 2000) -> float:
        """For calls whose cost is overhead, and for libraries with a stream of their own."""
        self.once(work)
        calls = self.repeats(self.once(work, 2) * self.least, most)
        return statistics.median(self.once(work, calls) for _ in range(self.least))

    def time_graph(self, work: Work) -> float:
        return self.time(work)


class GpuClock(CpuClock):
    """Times the default stream with events, overwriting the L2 cache before each run."""

    def __init__(self, budget: float, least: int, module: Any) -> None:
        super().__init__(budget, least)
        self._module = module
        self._is_torch = module.__name__ == "torch"
        place = {"device": "cuda"} if self._is_torch else {}
        self._scratch = module.zeros(_FLUSH_BYTES // 4, dtype=module.float32, **place)

    def synchronize(self) -> None:
        cuda = self._module.cuda
        (cuda.synchronize if self._is_torch else cuda.runtime.deviceSynchronize)()

    def samples(self, work: Work) -> list[float]:
        work()
        cuda = self._module.cuda
        options = {"enable_timing": True} if self._is_torch else {}
        pairs = [
            (cuda.Event(**options), cuda.Event(**options)) for _ in range(self.repeats(self.once(work), 25))
        ]
        for start, end in pairs:
            self._scratch += 1
            start.record()
            work()
            end.record()
        self.synchronize()
        elapsed = cuda.Event.elapsed_time if self._is_torch else cuda.get_elapsed_time
        return [elapsed(start, end) / 1e3 for start, end in pairs]

    def time_in_a_row(self, work: Work, most: int = 2000) -> float:
        self.once(work)
        calls = max(2, min(most, int(_QUEUE_SECONDS / self.once(work, 4))))
        return statistics.median(self.once(work, calls) for _ in range(self.least))

    def time_graph(self, work: Work) -> float:
        """The time of the kernels alone, by replaying a CUDA graph. Needs torch."""
        cuda = self._module.cuda
        stream = cuda.Stream()
        self.synchronize()
        with cuda.stream(stream):
            work()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=stream):
            work()
        return self.time(graph.replay)
