"""Inputs that have broken other libraries."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import tolva
from backends import random_array
from einsum.reference import assert_right, check, make_operands


def run(backend, equation, *operands, **options):
    return backend.numpy(tolva.einsum(equation, *map(backend.array, operands), **options))


def test_half_types_are_summed_in_float32(device_backend):
    assert run(device_backend, "i,ji->", np.ones(2, np.float16), np.eye(2, dtype=np.float16)) == 2
    assert run(device_backend, "i->", np.ones(5000, np.float16)) == 5000


def test_out_of_another_type_with_gaps(device_backend):
    buffer = device_backend.array(np.full((2, 4), 7.0))
    ones = device_backend.array(np.ones((2, 2), np.float32))
    tolva.einsum("ik,kj->ij", ones, ones, out=buffer[:, ::2])
    assert device_backend.numpy(buffer).tolist() == [[2, 7, 2, 7]] * 2


def test_broadcasting_beside_an_ellipsis(device_backend):
    assert run(device_backend, "t...i,ti->t...", np.ones((10, 2)), np.ones((1, 2))).tolist() == [2] * 10


def test_an_ellipsis_left_out_is_summed(device_backend):
    assert run(device_backend, "i...->i", np.ones((3, 3, 3))).tolist() == [9] * 3


@pytest.mark.parametrize("order", [1, -1])
def test_plans_are_not_confused_by_the_same_buffers(device_backend, rng, order):
    operands = [rng.standard_normal((4,) * 4), rng.standard_normal((4, 4))]
    arrays = [device_backend.array(operand) for operand in operands]
    for equation in ["ijkl,ik->jl", "ijkl,jl->ik"][::order]:
        assert_right(device_backend.numpy(tolva.einsum(equation, *arrays)), equation, operands, "float64")


def test_offset_operands_and_sliding_windows(device_backend, rng):
    signal, taps = random_array(rng, 257, "float32"), random_array(rng, 16 * 8 + 1, "float32")
    windows = np.lib.stride_tricks.sliding_window_view(signal[1:], 16)
    operands = [windows, taps[1:].reshape(16, 8)]
    check(device_backend, rng, "tw,wc->tc", operands)
    plan = tolva.plan("tw,wc->tc", *map(device_backend.array, operands), memory_limit=0)
    assert plan.workspace_bytes == 0


def test_many_modes(device_backend, rng):
    # The operands are views, so that 2^28 elements take little memory. The stand-in gets fewer modes.
    rank = 16 if device_backend.name == "stand-in" else 24
    rows, columns = random_array(rng, 2**12 + 64, "float32"), random_array(rng, 2**12 + 64, "float32")
    strides = [4 * 2 ** (mode % 11) for mode in range(rank + 4)]
    a = np.lib.stride_tricks.as_strided(np.tile(rows, 2), (2,) * rank, strides[:rank][::-1])
    b = np.lib.stride_tricks.as_strided(np.tile(columns, 2), (2,) * (rank + 4), strides)
    labels = list(range(rank + 4))
    output = labels[:1] + labels[rank:][::-1]
    arrays = device_backend.array(a), labels[:rank], device_backend.array(b), labels, output
    result = device_backend.numpy(tolva.einsum(*arrays))
    for index in [(0, 0, 0, 0, 0), (1, 0, 1, 1, 0)]:
        part = b[(index[0], ..., *index[:0:-1])]
        # Flat copies, since NumPy is slow on so many short modes.
        terms = a[index[0]].astype(float).ravel() * part.ravel()
        assert abs(result[index] - terms.sum()) <= 1e-5 * abs(terms).sum()


def test_diagonal_of_many_modes(device_backend, rng):
    check(device_backend, rng, "abcdefgabcdefg->gfedcba", [random_array(rng, (2,) * 14, "float32")])
    check(device_backend, rng, "a" * 14 + "->a", [random_array(rng, (2,) * 14, "float32")])


def test_a_label_of_one_operand_is_summed_first():
    operands = np.empty((64, 64), np.float32), np.empty((64,) * 4, np.float32)
    assert tolva.plan("jk,ijkl->il", *operands).workspace_bytes < operands[1].nbytes / 16
    pairs = np.empty((1048576, 2), np.float32)
    assert tolva.plan("nc,nc->n", pairs, pairs).workspace_bytes < pairs.nbytes / 16


def test_a_network_gets_a_good_order(rng):
    equation = "gfl,egh,efj,mjk,cdn,bck,bdi,oih->lmno"
    operands = [rng.standard_normal((4, 4, 4) if i in (3, 7) else (6, 6, 4)) for i in range(8)]
    plan = tolva.plan(equation.partition("->")[0], *operands)
    assert plan.flops < 50_000
    assert_right(plan(*operands), equation, operands, "float64")


def test_memory_limit(device_backend, rng):
    shapes = dict(a=100_000, b=100, c=20, e=100)
    large = [np.empty([shapes[label] for label in term], np.float32) for term in ("ab", "cbe", "ae")]
    assert tolva.plan("ab,cbe,ae->ac", *large, memory_limit=64 << 20).workspace_bytes <= 64 << 20
    operands = make_operands(rng, "ab,cbe,ae->ac", dict(a=300, b=12, c=10, e=12), "float32")
    arrays = [device_backend.array(operand) for operand in operands]
    assert tolva.plan("ab,cbe,ae->ac", *arrays, memory_limit=40_000).workspace_bytes <= 40_000
    check(device_backend, rng, "ab,cbe,ae->ac", operands, memory_limit=40_000)


def test_out_is_not_read_without_beta(device_backend):
    for k, expected in [(3, 3), (0, 0)]:
        out = device_backend.array(np.full((2, 2), np.nan))
        tolva.einsum("ik,kj->ij", *map(device_backend.array, (np.ones((2, k)), np.ones((k, 2)))), out=out)
        assert device_backend.numpy(out).tolist() == [[expected] * 2] * 2


def test_out_may_overlap_an_input(device_backend, rng):
    values = rng.standard_normal((40, 40))
    a = device_backend.array(values)
    tolva.einsum("ik,kj->ji", a, a, out=a, beta=1)
    assert_right(device_backend.numpy(a), "ik,kj->ji", [values, values], "float64", addend=values)


def test_infinity_and_nan_stay_where_they_belong(device_backend, rng):
    a, b = random_array(rng, (37, 21), "float32"), random_array(rng, (21, 35), "float32")
    a[36, 20], b[0, 34] = np.inf, np.nan
    result = run(device_backend, "ik,kj->ij", a, b)
    assert np.isfinite(result[:36, :34]).all()
    assert np.isinf(result[36, :34]).all()
    assert np.isnan(result[:, 34]).all()


def test_a_contraction_takes_little_memory_beyond_its_result():
    script = """
        import resource, numpy as np, tolva
        tolva.set_num_threads(2)
        a, b = np.ones((300, 320, 300), np.float32), np.ones((24, 320), np.float32)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = tolva.einsum("adb,cd->cba", a, b)
        extra = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) - result.nbytes
        assert (result == 320).all() and extra <= 64 << 20, extra
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_offsets_beyond_two_to_the_31_on_the_cpu():
    # Pages that are never touched take no memory.
    memory = np.zeros(2**31 + 2**20, np.int8)
    a = np.lib.stride_tricks.as_strided(memory, (3, 4), (2**30 + 5, 1))
    a[...] = np.arange(12).reshape(3, 4)
    assert tolva.einsum("ik,jk->ij", a, a, dtype="int32").tolist() == (a.astype(int) @ a.T).tolist()
    tolva.einsum("ij->ji", np.ones((4, 3), np.int8), out=a)
    assert memory[2**31 + 10 : 2**31 + 15].tolist() == [1, 1, 1, 1, 0]
