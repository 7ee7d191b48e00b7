"""Runs the cases and writes the report."""

import collections
import time
from collections.abc import Callable, Iterable

import numpy as np

import tolva
from tolva._arrays import Library
from tolva._check import blocks, einsum, kernels, linalg, sparse
from tolva._check.trial import Case, MismatchError, Trial, UnavailableError
from tolva._config import configuration

FAMILIES: dict[str, Callable[[], Iterable[Case]]] = {
    "einsum": einsum.cases,
    "blocks": blocks.cases,
    "kernels": kernels.cases,
    "linalg": linalg.cases,
    "sparse": sparse.cases,
}


def _say(line: str) -> None:
    # What was printed before a crash shows where it happened.
    print(line, flush=True)


def _outcome(case: Case, library: Library, device: str) -> tuple[str, str]:
    try:
        case.run(Trial(case, library, device))
    except UnavailableError as error:
        return "skipped", str(error)
    except MismatchError as error:
        return "failed", str(error)
    except Exception as error:  # The report must go on, whatever a broken installation raises.
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def run(library: Library, device: str) -> int:
    """Checks every family with this library's arrays, and gives the number of cases that failed."""
    _say("\n".join(configuration(with_gpus=device != "cpu")))
    _say(f"Checking {device} with {library.name} arrays.")
    # A device that can run nothing gets one error, and not one for each case.
    tolva.einsum("i->", library.from_numpy(np.ones(2, np.float32), device))
    failures = 0
    for family, cases in FAMILIES.items():
        start, counts = time.perf_counter(), collections.Counter[str]()
        for case in cases():
            outcome, reason = _outcome(case, library, device)
            counts[outcome] += 1
            if outcome != "passed":
                _say(f"  {family}: {case.name}, in {case.dtype}, {outcome}: {reason}")
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        _say(f"{family}: {tally}, in {time.perf_counter() - start:.1f} s")
        failures += counts["failed"]
    return failures
