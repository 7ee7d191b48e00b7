import re
import runpy
import sys
from pathlib import Path

import pytest


def errors_printed(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    return [float(x) for x in re.findall(r"(\S+) degrees", capsys.readouterr().out)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_point_normals(device, monkeypatch, capsys):
    (error,) = errors_printed(
        "point_normals.py", ["--points", "20000", "--device", device], monkeypatch, capsys
    )
    assert error < 2


def test_align_points(torch_device, monkeypatch, capsys):
    errors = errors_printed(
        "align_points.py", ["--pairs", "16", "--device", torch_device], monkeypatch, capsys
    )
    assert errors[-1] < 0.5 < 3 < errors[0]
