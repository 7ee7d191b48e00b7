"""`tolva check` passes on sound hardware, reaches every kind of kernel, and reports planted faults."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tolva
from backends import HAS_GPU
from tolva._arrays.numpy import NUMPY
from tolva._check.main import FAMILIES
from tolva._check.trial import MismatchError, Trial, compare
from tolva._cli import main

TESTS = Path(__file__).parent
CASES = {f"{family}: {case.name}, {case.dtype}": case for family in FAMILIES for case in FAMILIES[family]()}


def logged(script, cache):
    """The report and the log of a new process, which has planned nothing yet."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), os.fspath(TESTS)]))
    settings = {"TOLVA_LOG": "1", "TOLVA_CACHE_DIR": os.fspath(cache), "PYTHONPATH": path}
    result = subprocess.run(
        [sys.executable, "-B", "-c", script], env=os.environ | settings, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    return result.stdout, result.stderr


def test_a_cpu_passes_with_every_kind_of_plan(tmp_path):
    script = "import tolva._cli; tolva.set_num_threads(2); exit(tolva._cli.main(['check']))"
    report, log = logged(script, tmp_path)
    assert f"tolva {tolva.__version__}" in report
    assert re.findall(r"^(\w+): \d+ passed, in ", report, re.MULTILINE) == list(FAMILIES)
    kinds = [
        "one tile",
        "scalar loops",
        "permutation",
        "direct contraction",
        "streaming contraction",
        "split",
    ]
    kinds += [f"sparse: {kernel}" for kernel in ("vector", "direct", "panel")]
    kinds += ["AMX"] * tolva._core.has_amx()
    assert [kind for kind in kinds if kind not in log] == []


def gpu_kernels():
    """Those of sparse are read from the source, so that a new one cannot be forgotten."""
    headers = (TESTS.parent / "src" / "sparse" / "gpu").glob("*.cuh")
    entry = r"^TOLVA_DEVICE void (\w+)\(const \w+Params& \w+\)"
    sparse = [name for path in headers for name in re.findall(entry, path.read_text("utf-8"), re.MULTILINE)]
    return {
        *(f"einsum_{kind}" for kind in ("stream", "permute", "direct", "block_tiles", "block_elements")),
        *("tolva_loop", "tolva_rows", "tolva_sum", "matrix_entries"),
        *(
            f"{name}_by_{who}"
            for name in ("eigh", "svd", "qr", "cholesky", "solve")
            for who in ("thread", "team")
        ),
        *(f"sparse_{name}" for name in sparse),
    }


@pytest.mark.skipif(HAS_GPU, reason="the stand-in is for machines without a GPU")
@pytest.mark.parametrize("device", [pytest.param("cuda:0", id="stand-in")])
def test_a_gpu_passes_with_every_kernel(device, tmp_path):
    script = f"""
import standin, standin.arrays, tolva._check.main
standin.activate()
exit(tolva._check.main.run(standin.arrays.LIBRARY, {device!r}))"""
    report, log = logged(script, tmp_path)
    assert set(re.findall(r"compiled kernel (\w+)", log)) == gpu_kernels()
    engines = {"", *(f" on {kind} tensor cores" for kind in ("half", "TF32", "float64"))}
    assert set(re.findall(r"flops: direct([\w ]*),", log)) == engines
    assert set(re.findall(r"skipped: (.*)", report)) == {"cuBLAS was not found", "cuSOLVER was not found"}


@pytest.mark.gpu
@pytest.mark.unfit_for("memcheck", "racecheck", reason="the other tests take these kernels through the tools")
def test_a_real_gpu_passes(capsys):
    assert main(["check", "--device", "cuda"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("name", CASES)
def test_each_case_notices_one_wrong_entry(name, monkeypatch):
    def spoiled(array):
        values = np.array(array)
        values.flat[0] += np.asarray(abs(values[np.isfinite(values)]).max() / 4).astype(values.dtype)
        return values

    monkeypatch.setattr(NUMPY, "to_numpy", spoiled)
    with pytest.raises(MismatchError, match=r"differs in \d+ of"):
        CASES[name].run(Trial(CASES[name], NUMPY, "cpu"))


def test_a_device_that_drops_low_bits_fails_in_every_family(monkeypatch, capsys):
    def in_tf32(array, device):
        is_cut = array.dtype == np.float32
        return np.asarray(array.view(np.uint32) >> 13 << 13, np.uint32).view(np.float32) if is_cut else array

    monkeypatch.setattr(NUMPY, "from_numpy", in_tf32)
    assert main(["check"]) == 1
    report, errors = capsys.readouterr()
    failed = re.findall(
        r"^  (\w+): .*, in (\w+), failed: .* differs in .* it is .*, not ", report, re.MULTILINE
    )
    assert set(failed) == {(family, "float32") for family in FAMILIES}
    assert errors == f"tolva: check: {len(failed)} of the cases failed\n"


def test_an_error_fails_its_case_and_the_rest_still_run(monkeypatch, capsys):
    def broken(*arguments, **options):
        raise OSError("no such library")

    monkeypatch.setattr(tolva.linalg, "svd", broken)
    assert main(["check"]) == 1
    report = capsys.readouterr().out
    assert "linalg: svd of 300x4x3, in float32, failed: OSError: no such library" in report
    assert re.search(r"^sparse: \d+ passed, in ", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("value", "expected"), [(np.nan, 1), (1, np.nan), (1e300, np.inf), (-np.inf, np.inf), (np.nan, np.inf)]
)
def test_no_tolerance_excuses_a_wrong_special_value(value, expected):
    with pytest.raises(MismatchError):
        compare("x", np.array([value], float), np.array([expected], float), np.inf)


@pytest.mark.parametrize(
    ("device", "message"), [("gpu", 'must be "cpu", "cuda" or "cuda:N"'), ("cuda:99", "tolva: ")]
)
def test_a_device_that_is_not_there_gets_one_error(capsys, device, message):
    assert main(["check", "--device", device]) == 1
    report, errors = capsys.readouterr()
    assert message in errors
    assert "failed" not in report
