"""Results as tables, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tolva._bench.results import Row, Suite

JSON_FORMAT = 1


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    scale, unit = next(
        ((s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "us")] if seconds >= s), (1e-9, "ns")
    )
    return f"{seconds / scale:.3g} {unit}" if seconds / scale < 999.5 else f"{seconds / scale:.0f} {unit}"


def _ratio(value: float | None, is_share: bool) -> str:
    return "" if value is None else f"{value:.0%}" if is_share else f"{value:.2f}x"


def _columns(suite: Suite) -> dict[str, list[str]]:
    def column(cell: Callable[[Row], str]) -> list[str]:
        return [cell(row) for row in suite.rows]

    columns = {
        "case": column(lambda row: row.case),
        "roofline": column(lambda row: format_seconds(row.roofline)),
        "with out=": column(lambda row: format_seconds(row.seconds_with_out)),
        "share": column(lambda row: _ratio(row.share_with_out or row.share, True)),
        "tolva": column(lambda row: format_seconds(row.seconds)),
        **{peer: [format_seconds(row.peers.get(peer)) for row in suite.rows] for peer in suite.peers},
        "over best": column(lambda row: _ratio(row.speedup(), False)),
        "error": column(lambda row: "" if row.error is None else f"{row.error:.0e}{' WRONG' * row.is_wrong}"),
    }
    for note in dict.fromkeys(note for row in suite.rows for note in row.notes):
        columns[note] = [str(row.notes.get(note, "")) for row in suite.rows]
    return {title: cells for title, cells in columns.items() if any(cells)}


def print_suite(console: Console, suite: Suite) -> None:
    columns = _columns(suite)
    table = Table(title=Text(f"{suite.name}: {suite.title}"), title_justify="left", box=box.SIMPLE_HEAD)
    for index, title in enumerate(columns):
        table.add_column(Text(title), justify="right" if index else "left", overflow="fold")
    for row, cells in zip(suite.rows, zip(*columns.values(), strict=True), strict=True):
        table.add_row(*map(Text, cells), style="red" if row.is_wrong else None)
    console.print(table)
    for figure in suite.figures():
        mean, worst = (_ratio(value, figure.is_share) for value in (figure.geometric_mean, figure.worst))
        console.print(
            Text(f"  {figure.name}: {mean} in {figure.cases} cases; worst {worst}, {figure.worst_case}")
        )
    for remark in suite.remarks:
        console.print(Text(f"  {remark}", "yellow"))
    console.print()


def format_ceilings(ceilings: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value / 1e9:,.1f} {'GB/s' if name == 'copy' else 'GFLOP/s'}"
        for name, value in ceilings.items()
    )


def write_json(path: Path, suites: Sequence[Suite], **header: Any) -> None:
    entries = [
        dataclasses.asdict(suite) | {"figures": [dataclasses.asdict(figure) for figure in suite.figures()]}
        for suite in suites
    ]
    path.write_text(json.dumps({"format": JSON_FORMAT, **header, "suites": entries}, indent=1, default=str))


def write_plot(path: Path, suites: Sequence[Suite]) -> None:
    """A panel per suite: each contestant's share of the roofline, or its time where there is none."""
    from matplotlib.figure import Figure

    suites = [suite for suite in suites if suite.rows]
    figure = Figure(figsize=(12, 4 * len(suites)), layout="constrained")
    for axes, suite in zip(figure.subplots(len(suites), squeeze=False)[:, 0], suites, strict=True):
        has_roofline = all(row.roofline for row in suite.rows)
        for name in ["tolva", *suite.peers]:
            times = [
                row.seconds if name == "tolva" else row.peers.get(name, float("nan")) for row in suite.rows
            ]
            if has_roofline:
                times = [100 * (row.roofline or 0) / t for row, t in zip(suite.rows, times, strict=True)]
            axes.plot(times, "o" if name == "tolva" else "x", label=name)
        axes.set_xticks(range(len(suite.rows)), [row.case for row in suite.rows], rotation=90, fontsize=7)
        axes.set(title=suite.title, ylabel="% of the roofline" if has_roofline else "seconds")
        axes.set_yscale("linear" if has_roofline else "log")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)
