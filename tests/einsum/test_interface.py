"""The ways of calling einsum, plan, tensordot and transpose."""

import base64
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tolva
from backends import random_array, random_view, uses_threads

A, B, C = (np.arange(float(m * n)).reshape(m, n) for m, n in [(2, 3), (3, 4), (4, 5)])


@pytest.mark.parametrize(
    "equation",
    ["ik,kj->ij", "ik,kj", " i k ,\tk j -> i j\r\n", "\ufeffik,kj", "Zk,ka", "αβ,βγ", "...k,kj", b"ik,kj"],
)
def test_spellings_of_an_equation(equation):
    assert_array_equal(tolva.einsum(equation, A, B), A @ B)


def test_forms_of_operands():
    assert_array_equal(tolva.einsum("ik,kj", [A, B]), A @ B)
    assert_array_equal(tolva.einsum("ik,kj", A.tolist(), B), A @ B)
    assert_array_equal(tolva.einsum("ik,kj", (A.tolist(), B.tolist())), A @ B)
    assert_array_equal(tolva.einsum("ij->ji", [A]), A.T)
    assert_array_equal(tolva.einsum("ik,kj", A.astype(">f8"), B.view(np.matrix)), A @ B)
    assert tolva.einsum("i->", [1, 2, 3]) == 6
    assert tolva.einsum(",->", 2, 2.5) == 5
    assert_array_equal(tolva.einsum("i->ii", [1, 2]), np.diag([1, 2]))


def test_interleaved_form():
    assert_array_equal(tolva.einsum(A, ["site", 0], B, [0, 99], ["site", 99]), A @ B)
    assert_array_equal(tolva.einsum(A, [10**20, -5], B, np.array([-5, 3])), (A @ B).T)
    assert_array_equal(tolva.einsum(A, (..., ("x", 1)), B, [("x", 1), None], [None, ...]), (A @ B).T)
    assert_array_equal(tolva.einsum(A, "ba"), A.T)


def test_a_thousand_operands(rng):
    matrices = [np.linalg.qr(rng.standard_normal((3, 3)))[0] for _ in range(1000)]
    arguments = [part for i, matrix in enumerate(matrices) for part in (matrix, [i, i + 1])]
    expected = np.eye(3)
    for matrix in matrices:
        expected = expected @ matrix
    assert_allclose(tolva.einsum(*arguments), expected, atol=1e-11)


@pytest.mark.parametrize(
    "optimize",
    ["auto", "greedy", "optimal", True, False, np.True_, [(1, 2), (0, 1)], ["einsum_path", (0, 1, 2)]],
    ids=str,
)
def test_orders(optimize):
    assert_array_equal(tolva.einsum("ij,jk,kl", A, B, C, optimize=optimize), A @ B @ C)


def test_a_given_path_is_followed():
    for path, flops in [([(0, 1), (0, 1)], 2 * (24 + 40)), ([(1, 2), (0, 1)], 2 * (60 + 30))]:
        plan = tolva.plan("ij,jk,kl", A, B, C, optimize=np.array(path))
        assert (plan.path, plan.flops) == (path, flops)


def test_types(backend):
    small = backend.array(np.full(3, 100, np.int8))
    assert backend.numpy(tolva.einsum("i,i", small, small)) == np.array(30000).astype(np.int8)
    for dtype in np.int32, "int32", np.dtype("int32"), backend.array(np.ones(1, np.int32)).dtype:
        assert backend.numpy(tolva.einsum("i,i", small, small, dtype=dtype)) == 30000
    mixed = backend.numpy(tolva.einsum("i,i", small, backend.array(np.full(3, 0.5, np.float32))))
    assert (mixed, mixed.dtype) == (150, np.float32)


def test_alpha_and_beta():
    out = np.ones((2, 4), complex)
    tolva.einsum("ik,kj", A + 0j, B, out=out, alpha=np.complex64(2j), beta=np.array(0.5))
    assert_array_equal(out, 2j * A @ B + 0.5)
    assert tolva.einsum("i->", np.ones(1, np.int64), alpha=2**62 + 1) == 2**62 + 1


def test_out_that_the_core_cannot_address():
    out = np.ones((2, 4), ">f8")
    assert tolva.einsum("ik,kj", A, B, out=out, beta=1) is out
    assert_array_equal(out, A @ B + 1)


def test_tensordot_and_transpose(backend, rng):
    a, b = rng.standard_normal((3, 4, 5)), rng.standard_normal((4, 5, 3))
    for axes in [2, np.int64(0), (0, -1), ([2, 0], [1, 2]), [(1,), (0,)]][: 2 if backend.is_gpu else None]:
        result = tolva.tensordot(backend.array(a), backend.array(b), axes)
        assert_allclose(backend.numpy(result), np.tensordot(a, b, axes), atol=1e-13)
    for axes in None, (1, -1, 0):
        result = backend.numpy(tolva.transpose(backend.array(a), axes))
        assert_array_equal(result, np.transpose(a, axes))
        assert result.flags.c_contiguous


def test_a_result_never_shares_an_operands_memory():
    assert not np.shares_memory(tolva.einsum("ij->ij", A), A)
    assert not np.shares_memory(tolva.transpose(A), A)


def test_a_plan_takes_any_strides(backend, rng):
    plan = tolva.plan("ij,jk,kl", *map(backend.array, (A, B, C)), alpha=2)
    operands = [random_view(rng, rng.standard_normal(x.shape)) for x in (A, B, C)]
    result = plan(*map(backend.array, operands))
    assert_allclose(backend.numpy(result), 2 * np.linalg.multi_dot(operands), atol=1e-13)
    assert plan.shape == (2, 5)
    assert "ij,jk,kl" in repr(plan)
    assert "float64" in str(plan)


def test_an_autotuned_plan(device_backend, rng):
    operands = [random_array(rng, shape, "float32") for shape in [(40, 3, 50), (50, 60)]]
    arrays = [device_backend.array(operand) for operand in operands]
    plan = tolva.plan("ibk,kj->jbi", *arrays, autotune=True, beta=1)
    out = device_backend.array(np.zeros((60, 3, 40), np.float32))
    for runs in (1, 2):
        plan(*arrays, out=out)
        assert_allclose(device_backend.numpy(out), runs * np.einsum("ibk,kj->jbi", *operands), atol=1e-4)


STORED_PLAN = b"""
gASVrAAAAAAAAACMBXRvbHZhlIwEUGxhbpSTlCmBlH2UKIwGZm9ybWF0lEsBjARwbGFulChLAEsB
hpRLAUsChpSGlEsCSwCGlIwBaZSMATGUjAFqlIeUh5SMB2Zsb2F0NjSUSwJLA4aUSwNLAYaUh5SM
B2Zsb2F0NjSUSwNLBIaUSwRLAYaUh5SGlIwDY3B1lIwHZmxvYXQ2NJQoTowEYXV0b5ROSkBCDwBO
iXSUSwJLAHSUdWIu
"""


def test_plans_are_pickled_with_a_format():
    plan = tolva.plan(A, ["i", 1], B, [1, "j"], ["j", "i"], alpha=2, memory_limit=1e6)
    for restored in pickle.loads(pickle.dumps(plan)), pickle.loads(base64.b64decode(STORED_PLAN)):
        assert_array_equal(restored(A, B), 2 * (A @ B).T)
    with pytest.raises(ValueError, match="reads format 1, but the pickle has 99"):
        plan.__setstate__({"format": 99})


@uses_threads
def test_many_threads_get_the_same_bits(device_backend, rng):
    arrays = [device_backend.array(random_array(rng, (48, 48), "float32")) for _ in range(3)]
    plan = tolva.plan("ij,jk,lk", *arrays)
    calls = [lambda: plan(*arrays), lambda: tolva.einsum("ij,jk,lk", *arrays)] * 8
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: device_backend.numpy(call()), calls))
    for result in results:
        assert_array_equal(result, device_backend.numpy(plan(*arrays)))


def _large_product():
    ones = np.ones((300, 300), np.float32)
    assert (tolva.einsum("ik,kj->ji", ones, ones) == 300).all()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_computing():
    _large_product()
    child = multiprocessing.get_context("fork").Process(target=_large_product, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    ("source", "number", "dtype"),
    [("float16", 1e5, "float32"), ("float32", 0.1, "float64"), ("int8", 300, "int32")],
)
def test_a_number_is_not_rounded_on_its_way_to_dtype(source, number, dtype):
    arguments = "i,->i", np.ones(1, source), number
    assert tolva.einsum(*arguments, dtype=dtype).item() == number
    assert tolva.plan(*arguments, dtype=dtype)(*arguments[1:]).item() == number
