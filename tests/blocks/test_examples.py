import importlib.util
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from rich.console import Console

import tolva
from tolva._bench import Bench, Options
from tolva._bench import blocks as dmrg
from tolva._cli import main


def printed(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
    return capsys.readouterr().out


def test_dmrg_finds_the_exact_energy(monkeypatch, capsys):
    *_, found, exact = map(
        float, re.findall(r"energy ([-.\d]+)", printed("dmrg.py", [], monkeypatch, capsys))
    )
    assert found == pytest.approx(exact, abs=1e-9)
    assert exact == pytest.approx(-6.9117371456, abs=1e-9)


def test_clebsch_gordan(monkeypatch, capsys):
    text = printed("clebsch_gordan.py", ["--edges", "100"], monkeypatch, capsys)
    assert max(map(float, re.findall(r"error (\S+)", text))) < 1e-13


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bench(device, monkeypatch, tmp_path):
    monkeypatch.setattr("tolva._bench.Bench.roofline", lambda *arguments: 1e-6)
    assert (
        main(["bench", "blocks", "--quick", f"--device={device}", f"--json={tmp_path / 'results.json'}"]) == 0
    )
    suites = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert len(suites) == (2 if importlib.util.find_spec("torch") else 1)
    for suite in suites:
        assert suite["rows"][0]["peers"]
        assert not suite["remarks"]


@pytest.mark.parametrize("peer", ["symmray", "tenpy"])
def test_peers_of_the_bench_compute_the_same_product(peer):
    pytest.importorskip(peer)
    bench = Bench(Options(peers=[peer]), Console())
    tensors = dmrg.operands(bench, 16)
    expected = float(tolva.einsum(f"{','.join(dmrg.TERMS)}->{dmrg.OUTPUT}", *tensors).norm())
    ways = dmrg.cpu_peers(bench, tensors, dmrg.plan_loop(tensors)[0])
    assert [way().norm() for way in ways.values()] == pytest.approx([expected] * 2, rel=1e-12)
