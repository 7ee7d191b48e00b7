"""What a benchmark measures, and the ratios that are drawn from it."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass
class Row:
    """One case. Times are in seconds."""

    case: str
    #: tolva's time for a fresh result.
    seconds: float
    #: Each peer's time for the same. The best of them is the one to beat.
    peers: dict[str, float] = dataclasses.field(default_factory=dict)
    roofline: float | None = None
    #: tolva's time with `out=`, which leaves out the page faults of a fresh result.
    seconds_with_out: float | None = None
    #: The relative error of the result that was timed, and the most that is accepted.
    error: float | None = None
    tolerance: float | None = None
    #: Further columns, shown as they are.
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def is_wrong(self) -> bool:
        return self.error is not None and self.tolerance is not None and not self.error <= self.tolerance

    @property
    def share(self) -> float | None:
        return self.roofline and self.roofline / self.seconds

    @property
    def share_with_out(self) -> float | None:
        return self.roofline and self.seconds_with_out and self.roofline / self.seconds_with_out

    def speedup(self, peer: str | None = None) -> float | None:
        """The speed over a peer, by default over the best."""
        seconds = self.peers.get(peer) if peer else min(self.peers.values(), default=None)
        return seconds and seconds / self.seconds


@dataclasses.dataclass
class Figure:
    """A ratio over a suite, where more is better."""

    name: str
    geometric_mean: float
    worst: float
    worst_case: str
    cases: int
    is_share: bool


@dataclasses.dataclass
class Suite:
    name: str
    title: str
    rows: list[Row] = dataclasses.field(default_factory=list)
    #: Cases and peers that could not run, with the reason.
    remarks: list[str] = dataclasses.field(default_factory=list)

    @property
    def peers(self) -> list[str]:
        return list(dict.fromkeys(peer for row in self.rows for peer in row.peers))

    def figures(self) -> list[Figure]:
        figures = []

        def add(name: str, ratio: Callable[[Row], float | None], is_share: bool) -> None:
            if values := [(value, row.case) for row in self.rows if (value := ratio(row))]:
                mean = statistics.geometric_mean(value for value, _ in values)
                figures.append(Figure(name, mean, *min(values), len(values), is_share))

        add("share of the roofline, with out=", lambda row: row.share_with_out, True)
        add("share of the roofline, fresh result", lambda row: row.share, True)
        if len(self.peers) > 1:
            add("speed over the best peer", Row.speedup, False)
        for peer in self.peers:
            add(f"speed over {peer}", lambda row, peer=peer: row.speedup(peer), False)  # type: ignore[misc]
        return figures
