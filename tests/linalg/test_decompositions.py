"""The decompositions, on every device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg

import standin
import tolva
from backends import get_backend, random_array, random_view
from linalg.spectra import DTYPES, adjoint, check_eigh, check_svd, hard_matrices, hermitian, run, wide
from robustness.interrupts import seconds_to_stop
from tolva import linalg
from tolva._arrays import gather, numpy_dtype
from tolva._core import Op

SIZES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 48, 64, 65, 128, 129, 200]
OBLONG = [
    (1, 5),
    (5, 1),
    (3, 2),
    (4, 7),
    (16, 3),
    (40, 9),
    (12, 50),
    (100, 40),
    (300, 5),
    (70, 140),
    (260, 130),
]


def for_backend(backend, dtype, a):
    """The stand-in is slow, so it takes each kernel in one type, and only a few large matrices."""
    m, n = a.shape[-2:]
    if backend.name == "stand-in" and (max(m, n) > 100 or dtype != DTYPES[(m + n // 2) % 4]):
        pytest.skip("left to a real GPU")
    if backend.is_slow and min(m, n) > 100:
        return a[[12]]
    if backend.is_slow and max(m, n) > 20:
        return a[[6, 12] if min(m, n) > 40 else [2, 6, 8, 12, 17]]
    # Checking a double result takes long doubles, which NumPy multiplies slowly.
    return a[2::4] if min(m, n) > 60 and np.finfo(dtype).bits == 64 else a


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", SIZES)
def test_eigh_is_accurate(device_backend, rng, n, dtype):
    a = for_backend(device_backend, dtype, hard_matrices(rng, n, n, dtype, True))
    w, v, info = run(device_backend, linalg.eigh_ex, a)
    assert (w.dtype, v.dtype, info.dtype) == (a.real.dtype, a.dtype, np.int32)
    assert not info.any()
    check_eigh(a, w, v)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(n, n) for n in SIZES] + OBLONG, ids=str)
def test_svd_is_accurate(device_backend, rng, shape, dtype):
    a = for_backend(device_backend, dtype, hard_matrices(rng, *shape, dtype, False))
    u, s, vh, info = run(device_backend, linalg.svd_ex, a, full_matrices=False)
    assert [x.shape[1:] for x in (u, s, vh)] == [
        (shape[0], min(shape)),
        (min(shape),),
        (min(shape), shape[1]),
    ]
    assert not info.any()
    check_svd(a, u, s, vh)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("shape", [(3, 2), (2, 5), (20, 6), (9, 70), (150, 131)], ids=str)
def test_full_svd(device_backend, rng, shape, dtype):
    if device_backend.name == "stand-in" and min(shape) > 100:
        pytest.skip("left to a real GPU")
    a = hard_matrices(rng, *shape, dtype, False)[6:13:2]
    u, s, vh = run(device_backend, linalg.svd, a)
    assert (u.shape[1:], vh.shape[1:]) == ((shape[0],) * 2, (shape[1],) * 2)
    check_svd(a, u, s, vh)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [9, 40, 70, 150])
def test_a_batch_of_one(rng, n, dtype):
    for a in hard_matrices(rng, n, n, dtype, True)[2 :: 4 if n < 50 else 10]:
        check_eigh(a, *linalg.eigh(a))
        check_svd(a[:, 2:], *linalg.svd(a[:, 2:]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [2, 3, 4, 7])
def test_small_integers_and_wild_scales(device_backend, rng, n, dtype):
    """Exact ties, zeros and splits in every position."""
    count = 200 if device_backend.is_slow else 100000 if device_backend.is_gpu else 20000
    a = rng.integers(-1, 2, (count, n, n)).astype(dtype)
    a[::2] *= np.finfo(dtype).eps ** (rng.integers(0, 6, a[::2].shape) / 2)
    a[::3] += np.eye(n, dtype=dtype)
    check_svd(a, *run(device_backend, linalg.svd, a))
    a = a + adjoint(a)
    check_eigh(a, *run(device_backend, linalg.eigh, a))


@pytest.mark.parametrize(("n", "dtype"), [(4, "float32"), (3, "float64"), (9, "float32")])
def test_clusters_as_narrow_as_rounding_converge(device_backend, rng, n, dtype):
    """With too small a threshold, a few in 100,000 of these cycle for ever."""
    count = 100 if device_backend.is_slow else 1200000 // n
    noise = np.finfo(dtype).eps * rng.integers(-2, 3, (count, n, n))
    a = (np.eye(n) * rng.uniform(1, 2, (count, 1, 1)) + noise).astype(dtype)
    for function in (linalg.eigh_ex, linalg.svd_ex):
        assert not run(device_backend, function, a, max_sweeps=6)[-1].any()


@pytest.mark.parametrize("n", [3, 12, 140])
def test_values_alone_and_rank(device_backend, rng, n):
    if device_backend.name == "stand-in" and n > 100:
        pytest.skip("left to a real GPU")
    a, b = hermitian(rng, (5, n, n), "complex64"), random_array(rng, (5, n, n + 2), "float32")
    close = {"rtol": 0, "atol": 2e-6 * n}
    np.testing.assert_allclose(run(device_backend, linalg.eigvalsh, a), np.linalg.eigvalsh(wide(a)), **close)
    u, s, vh = np.linalg.svd(wide(b))
    np.testing.assert_allclose(run(device_backend, linalg.svdvals, b), s, **close)
    left, values, right = run(device_backend, linalg.svd, b, rank=2)
    np.testing.assert_allclose(
        left * values[:, None] @ right, u[..., :2] * s[:, None, :2] @ vh[:, :2], atol=1e-3
    )


def test_every_library_gets_named_tuples(backend, rng):
    a = hermitian(rng, (2, 3, 4, 4), "float32")
    pairs, factors = linalg.eigh(backend.array(a)), linalg.svd(backend.array(a))
    check_eigh(a, backend.numpy(pairs.eigenvalues), backend.numpy(pairs.eigenvectors))
    check_svd(a, backend.numpy(factors.U), backend.numpy(factors.S), backend.numpy(factors.Vh))


@pytest.mark.parametrize("n", [3, 12, 130])
def test_only_one_triangle_is_read(device_backend, rng, n):
    if device_backend.name == "stand-in" and n > 100:
        pytest.skip("left to a real GPU")
    a = hermitian(rng, (3, n, n), "complex64")
    above = np.triu(np.ones((n, n), bool), 1)
    spoiled = a + 5j * np.eye(n, dtype="float32")
    check_eigh(a, *run(device_backend, linalg.eigh, np.where(above, np.nan, spoiled)))
    check_eigh(a, *run(device_backend, linalg.eigh, np.where(above.T, np.inf, spoiled), "U"))


def test_unsorted_values_keep_their_vectors(device_backend):
    a = np.diag(np.float32([3, 1, 2]))
    w, v = run(device_backend, linalg.eigh, a, sort=False)
    assert w.tolist() == [3, 1, 2]
    assert (v == np.eye(3)).all()


@pytest.mark.parametrize("n", [3, 12])
def test_views(device_backend, rng, n):
    a = hermitian(rng, (2, 3, n, n), "complex64")
    windows = np.lib.stride_tricks.sliding_window_view(random_array(rng, 3 * n, "complex64"), n)
    hankel = np.lib.stride_tricks.sliding_window_view(windows, n, axis=0)
    for view in [random_view(rng, a) for _ in range(4)] + [np.broadcast_to(a[:1, :1], a.shape)]:
        moved = device_backend.array(view)
        check_eigh(view, *run(device_backend, linalg.eigh, moved))
        check_svd(view, *run(device_backend, linalg.svd, moved))
        assert (device_backend.numpy(moved) == view).all()
    check_svd(hankel, *run(device_backend, linalg.svd, hankel))


@pytest.mark.parametrize(("dtype", "n"), [("float16", 3), ("bfloat16", 12), ("float16", 130)])
def test_half_types(device_backend, rng, dtype, n):
    if not device_backend.supports(dtype) or (device_backend.name == "stand-in" and n > 100):
        pytest.skip("left to another back end")
    a = hermitian(rng, (3, n, n), "float32").astype(numpy_dtype(dtype))
    for function in (linalg.eigh, linalg.svd):
        results, exact = run(device_backend, function, a), run(device_backend, function, a.astype("float32"))
        for result, expected in zip(results, exact, strict=True):
            assert result.dtype == a.dtype
            np.testing.assert_allclose(result.astype("float32"), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (0, 0), (2, 3, 0), (2, 0, 3), (3, 0, 4, 2)], ids=str)
def test_empty(backend, shape):
    a = np.zeros(shape, "float32")
    for full in (False, True):
        *factors, info = run(backend, linalg.svd_ex, a, full)
        assert info.tolist() == np.zeros(shape[:-2]).tolist()
        for result, expected in zip(factors, np.linalg.svd(a, full), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
    assert run(backend, linalg.polar, a).shape == shape
    if shape[-1] == shape[-2]:
        assert [x.shape for x in run(backend, linalg.eigh_ex, a)] == [shape[:-1], shape, shape[:-2]]
        assert run(backend, linalg.sqrtmh, a).shape == shape


@pytest.mark.parametrize("poison", [np.nan, -np.inf])
@pytest.mark.parametrize("n", [3, 12, 130])
def test_a_bad_matrix_spoils_only_itself(device_backend, rng, n, poison):
    if device_backend.name == "stand-in" and n > 100:
        pytest.skip("left to a real GPU")
    good = hermitian(rng, (3, n, n), "float32")
    bad = good.copy()
    bad[1, n - 1, 0] = poison
    for function, columns in ((linalg.eigh_ex, n), (linalg.svd_ex, n - 1)):
        *results, info = run(device_backend, function, bad[..., :columns])
        assert info.tolist() == [0, 2, 0]
        for result, expected in zip(
            results, run(device_backend, function, good[..., :columns]), strict=False
        ):
            assert np.isnan(result[1]).all()
            np.testing.assert_array_equal(result[::2], expected[::2])


@pytest.mark.parametrize("n", [4, 12])
def test_no_convergence(device_backend, rng, n):
    a = np.stack([np.eye(n, dtype="float32"), hermitian(rng, (n, n), "float32")])
    for plain, effort, b in ((linalg.eigh, linalg.eigh_ex, a), (linalg.svd, linalg.svd_ex, a[..., 1:])):
        *results, info = run(device_backend, effort, b, max_sweeps=0)
        assert info.tolist() == [0, 1]
        assert all(np.isfinite(x).all() for x in results)
        for x in run(device_backend, plain, b, max_sweeps=0):
            assert np.isfinite(x[0]).all()
            assert np.isnan(x[1]).all()


def test_tol_is_relative_to_each_value(rng):
    a = scipy.linalg.block_diag(1e12, hermitian(rng, (6, 6), "float64") + 20 * np.eye(6))
    np.testing.assert_allclose(linalg.eigh(a, tol=1e-3)[0], np.linalg.eigvalsh(a), rtol=1e-3)
    np.testing.assert_allclose(linalg.svd(a, tol=1e-3)[1][::-1], np.linalg.eigvalsh(a), rtol=1e-3)


def test_tol_trades_accuracy(rng):
    a = hermitian(rng, (20, 12, 12), "float64")
    w, v = linalg.eigh(a, tol=1e-3)
    error = np.linalg.norm(v * w[:, None] @ adjoint(v) - a, axis=(1, 2)) / np.linalg.norm(a, axis=(1, 2))
    assert 1e-8 < error.max() < 2e-3
    check_eigh(a, *linalg.eigh(a, tol=1e-300))


@pytest.mark.parametrize("scale", [1e19, 1e-25, 1e-42])
def test_extreme_scales(device_backend, scale):
    a = (np.float64([[2, 1, 0], [1, 2, 0], [0, 0, 5]]) * scale).astype("float32")
    expected = np.linalg.eigvalsh(wide(a))
    np.testing.assert_allclose(run(device_backend, linalg.eigh, a)[0], expected, rtol=1e-6, atol=2e-45)
    np.testing.assert_allclose(run(device_backend, linalg.svd, a)[1], expected[::-1], rtol=1e-6, atol=2e-45)


def test_a_huge_batch_is_solved_as_its_pieces_are(device_backend, rng):
    a = hermitian(rng, (1001, 4, 4), "float32")
    copies = 3 if device_backend.is_slow else 2100
    for function in (linalg.eigh, linalg.svd):
        wholes = run(device_backend, function, np.tile(a, (copies, 1, 1)))
        for whole, piece in zip(wholes, run(device_backend, function, a), strict=True):
            assert (whole.reshape(copies, *piece.shape) == piece).all()


@pytest.mark.parametrize("shape", [(8, 2000, 9), (2, 9, 9000), (2, 70000, 3), (700, 300, 100)], ids=str)
def test_tall_matrices(device_backend, rng, shape):
    if device_backend.is_slow or not device_backend.is_gpu:
        shape = (1 if device_backend.is_slow else min(shape[0], 8), *shape[1:])
    if device_backend.name == "stand-in" and min(shape[1:]) > 9:
        pytest.skip("left to a real GPU")
    a = random_array(rng, shape, "float32") + 1
    u, s, vh = run(device_backend, linalg.svd, a, False)
    np.testing.assert_allclose(s[-8:], np.linalg.svd(wide(a[-8:]), compute_uv=False), rtol=2e-5)
    np.testing.assert_allclose(u * s[:, None] @ vh, a, atol=1e-3)
    assert np.abs(adjoint(wide(u)) @ wide(u) - np.eye(s.shape[-1])).max() < 1e-5


@pytest.mark.parametrize("batch", [1, 3])
def test_long_columns_sum_without_drift(device_backend, batch):
    m = 20000 if device_backend.is_slow else 2000000 if batch == 1 else 100000
    a = np.full((batch, m, 2), 0.1, "float32")
    a[:, ::2, 1] = 0.3
    u, s, _ = run(device_backend, linalg.svd, a, False)
    np.testing.assert_allclose(s, np.linalg.svd(wide(a), compute_uv=False), rtol=3e-6)
    assert np.abs(adjoint(wide(u)) @ wide(u) - np.eye(2)).max() < 3e-6


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (linalg.eigh, (20000, 64, 64)),
        (lambda a: linalg.svd(a, False), (200000, 64)),
        (lambda a: linalg.svd(a, True), (4000, 128, 64)),
        (lambda a: linalg.polar(a, rotation=True), (1500, 1500)),
    ],
    ids=["batch", "tall", "full", "large"],
)
def test_ctrl_c_stops_the_solver(rng, function, shape):
    a = np.broadcast_to(rng.standard_normal(shape[-2:], "float32"), shape)
    assert seconds_to_stop(lambda: function(a), after=0.1) < 0.5
    assert linalg.eigvalsh(np.diag([2.0, 1.0])).tolist() == [1, 2]


@pytest.mark.gpu
def test_full_factors_of_tall_matrices(rng):
    a = random_array(rng, (2, 2000, 9), "float32")
    check_svd(a, *run(get_backend("cupy"), linalg.svd, a))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_large_matrices_singly(rng, dtype):
    backend = get_backend("cupy")
    for a in for_backend(backend, dtype, hard_matrices(rng, 300, 300, dtype, True)):
        check_eigh(a, *run(backend, linalg.eigh, a))
        check_svd(a[:, 20:], *run(backend, linalg.svd, a[:, 20:]))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(reserve_gpu):
    reserve_gpu(7)
    cupy = get_backend("cupy").cupy
    a = cupy.zeros((3, 2**30 + 8), "float16")[:, :9].reshape(3, 3, 3)
    a[:] = cupy.eye(3) * cupy.arange(1, 4)[:, None, None]
    assert linalg.eigvalsh(a).tolist() == [[1] * 3, [2] * 3, [3] * 3]


def test_small_shared_memory_falls_back_to_a_workspace(rng, standin_backend):
    if standin_backend.device != standin.DEVICES["sm_75"]:
        pytest.skip("the others hold these matrices in shared memory")
    a = random_array(rng, (1, 48, 48), "complex128")
    waits = standin.counters().waits
    factors = linalg.svd(standin_backend.array(a))
    assert standin.counters().waits == waits
    check_svd(a, *map(standin_backend.numpy, factors))


def test_threads_give_the_same_bits(rng):
    a = random_array(rng, (500, 7, 5), "float64")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(linalg.svd, [a] * 8))
    tolva.set_num_threads(1)
    try:
        expected = linalg.svd(a)
    finally:
        tolva.set_num_threads(0)
    assert all((x == y).all() for result in results for x, y in zip(result, expected, strict=True))


def test_arguments_as_people_write_them():
    assert linalg.eigvalsh([[2, 0], [0, 1]], "u").tolist() == [1, 2]
    assert linalg.svd(np.eye(3), rank=np.int64(2), tol=np.float32(0), max_sweeps=10**30).S.tolist() == [1, 1]
    assert linalg.svd(np.eye(3), rank=0).U.shape == (3, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: linalg.eigh(np.ones(3)), ValueError, r"eigh: a must have at least two dimensions .* \(3,\)"),
        (lambda: linalg.eigvalsh(np.ones((2, 3))), ValueError, r"eigvalsh: .* square .* \(2, 3\)"),
        (lambda: linalg.svd(None), TypeError, "svd: a"),
        (lambda: linalg.eigh(np.eye(2), "X"), ValueError, "UPLO must be 'L' or 'U' but is 'X'"),
        (lambda: linalg.eigh(np.eye(2), tol=-1), ValueError, "tol must be finite and not negative but is -1"),
        (lambda: linalg.svd_ex(np.eye(2), tol=np.nan), ValueError, "svd_ex: tol"),
        (lambda: linalg.svd(np.eye(2), max_sweeps=1.5), TypeError, "max_sweeps must be an integer"),
        (lambda: linalg.svd(np.eye(2), rank=3), ValueError, "rank must be from 0 to 2 .* but is 3"),
        (lambda: linalg.powmh(np.eye(2), "2"), TypeError, "powmh: p must be a real number"),
        (lambda: linalg.logmh(np.eye(2), np.nan), ValueError, "logmh: floor must be finite"),
        (lambda: linalg.polar(np.ones((2, 3)), True), ValueError, "a rotation needs square"),
        (lambda: linalg.polar(np.eye(2, dtype=complex), True), TypeError, "a rotation needs real"),
        (lambda: linalg.eigh_backward(np.ones(3), np.eye(2)), ValueError, r"w must have shape \(2,?\)"),
        (lambda: linalg.svd_backward(np.eye(2), np.eye(2), None, np.eye(2)), TypeError, "s must be an array"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_kernels_compile(compile_check):
    def calls():
        for n, dtype in [
            (3, "float32"),
            (8, "float32"),
            (32, "float32"),
            (64, "float64"),
            (128, "complex64"),
        ]:
            a = compile_check.empty((1024, n, n), dtype)
            (linalg.eigh if compile_check.architecture == "sm_80" else linalg.svd)(a)
        linalg.sqrtmh(compile_check.empty((1024, 3, 3), "float32"))

    compile_check(calls)


def test_the_steps_of_a_tiny_gradient_share_a_launch(compile_check):
    m, v = compile_check.empty((1024, 8, 8), "float32"), compile_check.empty((1024, 8), "float32")

    def calls():
        for op, operands in [
            (Op("eigh_backward"), [v, m, v, m]),
            (Op("svd_backward"), [m, m, v, m, m, v, m]),
            (Op("function_backward", function="sqrtmh"), [v, m, m]),
        ]:
            gather(op.name, operands).apply(op)

    with standin.recording() as kernels:
        calls()
    assert len(kernels) == 3
    compile_check(calls)
