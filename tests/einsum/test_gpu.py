"""What only a real GPU shows: streams, graphs, vendor libraries and very large arrays."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tolva
from backends import get_backend, too_large_for_racecheck

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")

CHAIN = "ij,jk,lk->li"
for_cublas = pytest.mark.unfit_for("racecheck", reason="its size is for cuBLAS, which is off under racecheck")


def test_torch_side_stream():
    a = torch.zeros(256, 256, device="cuda")
    tolva.einsum(CHAIN, a, a, a)
    tolva.einsum(CHAIN, a, a, a, alpha=2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        a.fill_(1)
        results = tolva.einsum(CHAIN, a, a, a), tolva.einsum(CHAIN, a, a, a, alpha=2) / 2
        assert all((result == 256**2).all() for result in results)


def test_cupy_side_stream():
    cupy = pytest.importorskip("cupy")
    a = cupy.zeros((256, 256), cupy.float32)
    slow_fill = cupy.ElementwiseKernel(
        "", "float32 y", "for (auto t = clock64(); clock64() - t < 50000000;); y = 1;"
    )
    tolva.einsum(CHAIN, a, a, a)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        slow_fill(a)
        assert (tolva.einsum(CHAIN, a, a, a).get() == 256**2).all()


@pytest.mark.unfit_for("racecheck", reason="the product of JAX faults under it")
def test_jax_is_ordered_on_both_sides():
    backend = get_backend("jax-cuda")
    a = backend.array(np.full((2048, 2048), 1 / 2048, np.float32))
    for _ in range(3):
        produced = a @ a @ a @ a
        assert np.allclose(np.asarray(tolva.einsum("ik,kj->ji", produced, a) * 2048), 1, atol=1e-2)


def test_jax_results_are_distinct_buffers():
    backend = get_backend("jax-cuda")
    results = [tolva.einsum("i->", backend.array(np.full(3, value, np.float32))) for value in (1, 2)]
    assert [float(result) for result in results] == [3, 6]


@pytest.mark.parametrize("size", [24, pytest.param(1024, marks=for_cublas)])
def test_cuda_graph(size):
    a, b = (torch.randn(size, size, device="cuda", dtype=torch.float64, requires_grad=True) for _ in range(2))

    def step(module):
        result = module.einsum(CHAIN, a, b, b)
        return module.einsum(CHAIN, *(x.detach() for x in (a, b, a))), *torch.autograd.grad(
            result, (a, b), a.detach()
        )

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(tolva)
    with torch.cuda.graph(graph):
        results = step(tolva)
    with torch.no_grad():
        a.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(torch))


def test_workspace_comes_from_torch():
    a = torch.ones(512, 512, device="cuda")
    plan = tolva.plan(CHAIN, a, a, a)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    plan(a, a, a)
    assert torch.cuda.max_memory_allocated() - before >= plan.workspace_bytes + a.nbytes > a.nbytes


@for_cublas
def test_torchs_matmul_setting_chooses_tf32():
    a = torch.randn(2048, 2048, device="cuda")
    exact = a.double() @ a.double()

    def error(**options):
        return float((tolva.einsum("ik,kj->ij", a, a, **options) - exact).abs().max() / exact.abs().max())

    assert error() < 2e-5 < error(precision="tf32") < 2e-3
    torch.set_float32_matmul_precision("high")
    try:
        assert error(precision="full") < 2e-5 < error() < 2e-3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_everything_runs_without_cublas():
    script = """
        import cupy, numpy as np, tolva
        for dtype, tolerance in dict(float16=2e-3, float32=1e-5, float64=1e-13, complex64=1e-5).items():
            values = np.random.default_rng(0).standard_normal((1024, 1024)).astype(dtype)
            a, exact = cupy.asarray(values), values.astype(complex) @ values
            plan = tolva.plan("ik,kj->ij", a, a)
            assert "cublas" not in str(plan).lower(), str(plan)
            assert abs(plan(a, a).get() - exact).max() < tolerance * abs(exact).max()
    """
    pytest.importorskip("cupy")
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], check=True, env=os.environ | {"TOLVA_CUBLAS": "0"}
    )


@too_large_for_racecheck
def test_offsets_beyond_two_to_the_31(reserve_gpu):
    reserve_gpu(12)
    rows, columns = 2**25 + 2**10, 64
    a = torch.zeros(rows, columns, device="cuda", dtype=torch.float16)
    a[0], a[-1] = 1, torch.arange(columns)
    weights = torch.eye(columns, 16, device="cuda", dtype=torch.float16)
    assert tolva.einsum("ij->j", a).tolist() == list(range(1, columns + 1))
    assert tolva.einsum("ij,j->i", a, a[0])[-2:].tolist() == [0, 2016]
    assert tolva.einsum("ik,kj->ji", a, weights)[:, -1].tolist() == list(range(16))
    assert tolva.transpose(a)[:, -1].tolist() == list(range(columns))
    del a
    outer = tolva.einsum("i,j->ij", torch.ones(rows, device="cuda", dtype=torch.float16), weights[:, 3])
    assert outer[-1].tolist() == weights[:, 3].tolist()


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match=r"einsum: operand 1: .* on cpu, but operand 0 .* on cuda:0"):
        tolva.einsum("i,i", torch.ones(2, device="cuda"), torch.ones(2))
