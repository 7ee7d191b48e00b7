"""`tolva bench`."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from tolva._bench.harness import Bench, Options
from tolva._bench.report import format_ceilings, write_json, write_plot
from tolva._config import configuration


def run(families: Sequence[str], options: Options, json: Path | None, plot: Path | None) -> int:
    """Runs the benchmarks, and gives the number of wrong results."""
    for path in filter(None, (json, plot)):
        if not path.parent.is_dir() or path.is_dir():
            raise ValueError(f"bench: cannot write a file at {path}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("bench: --plot needs matplotlib: pip install matplotlib")

    def save() -> None:
        if json:
            write_json(json, bench.suites, device=options.device, machine=machine, ceilings=bench.ceilings)

    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200
    bench = Bench(options, console, on_suite=save)
    machine = configuration(with_gpus=bench.is_gpu)
    console.print("\n".join(machine), end="\n\n", markup=False)
    for family in families:
        importlib.import_module(f"tolva._bench.{family}").run(bench)
    if not bench.suites:
        raise ValueError("bench: no suite and case has a name that matches")
    if bench.ceilings:
        console.print(f"Ceilings: {format_ceilings(bench.ceilings)}")
    if plot:
        write_plot(plot, bench.suites)
    return sum(row.is_wrong for suite in bench.suites for row in suite.rows)
