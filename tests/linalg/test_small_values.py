"""Small values beside large ones, which must be as accurate as LAPACK's in the same type."""

import numpy as np
import pytest
import scipy.linalg

from backends import get_backend
from linalg.spectra import (
    adjoint,
    check_eigh,
    check_svd,
    gradings,
    hermitian,
    precise_eigh,
    precise_svd,
    run,
    uneven_matrices,
    with_spectrum,
)
from tolva import linalg


def errors(exact_values, exact_vectors, values_alone, values, vectors):
    """For each matrix, the worst relative error of both sets of values, and of a vector times its gap."""
    x, y = exact_values[:, :, None], exact_values[:, None]
    leaks = abs(adjoint(exact_vectors) @ vectors) * abs(x - y) / (abs(x) + abs(y))
    return [*(abs(w / exact_values - 1).max(-1) for w in (values_alone, values)), leaks.max((-2, -1))]


def check_families(names, ours, lapack, unit):
    """Compares the middle and the worst matrix of each family, since a single one is down to luck."""
    ours, lapack = (np.array(x).reshape(3, len(names), -1).swapaxes(0, 1) for x in (ours, lapack))
    for name, own, theirs in zip(names, ours, lapack, strict=True):
        for measure, slack in ((np.median, 4), (np.max, 30)):
            allowed = slack * measure(theirs, -1) + 4 * unit
            # Where LAPACK has no digit left there is nothing to compare with.
            assert ((measure(own, -1) <= allowed) | (allowed > 0.5)).all(), name


def by_lapack(function, a, **options):
    results = [function(matrix, check_finite=False, **options) for matrix in a]
    return map(np.array, zip(*results, strict=True)) if isinstance(results[0], tuple) else np.array(results)


def families_for(backend, rng, m, n, dtype, is_hermitian):
    """Fewer as the size grows, since the reference is slow."""
    size = min(m, n)
    if (size > 50 and backend.name == "stand-in") or (size > 100 and not backend.is_gpu):
        pytest.skip("left to a real GPU")
    count = 1 if size > 20 else 8 if backend.is_slow or size > 8 else 32
    # LAPACK's error on a single matrix can be far below its usual one.
    if is_hermitian and size > (100 if backend.is_slow else 20):
        count = 5
    families = uneven_matrices(rng, count, m, n, dtype, is_hermitian)
    if size <= 20:
        return families
    names = ["graded down", "band graded up", "blocks up", "blocks far apart", "ill-conditioned"]
    return {name: families[name] for name in names}


@pytest.mark.parametrize(
    ("n", "dtype", "uplo"),
    [
        (3, "float32", "L"),
        (4, "complex128", "U"),
        (8, "float32", "U"),
        (12, "complex64", "L"),
        (42, "float64", "L"),
        (66, "float32", "U"),
        (130, "float32", "L"),
    ],
)
def test_eigh_of_uneven_matrices(device_backend, rng, n, dtype, uplo):
    families = families_for(device_backend, rng, n, n, dtype, True)
    a = np.concatenate(list(families.values()))
    # On a GPU, only small batches of the largest size go to cuSOLVER.
    parts = families.values() if n > 128 else [a]
    found = [
        (run(device_backend, linalg.eigvalsh, x, uplo), *run(device_backend, linalg.eigh, x, uplo))
        for x in parts
    ]
    ours = [np.concatenate(results) for results in zip(*found, strict=True)]
    options = {"lower": uplo == "L", "driver": "evd"}
    lapack = by_lapack(scipy.linalg.eigvalsh, a, **options), *by_lapack(scipy.linalg.eigh, a, **options)
    check_eigh(a, *ours[1:])
    exact = precise_eigh(a)
    check_families(families, errors(*exact, *ours), errors(*exact, *lapack), n * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("m", "n", "dtype"),
    [
        (3, 3, "float32"),
        (5, 4, "float64"),
        (12, 12, "float32"),
        (6, 40, "complex64"),
        (70, 66, "float32"),
        (400, 170, "float32"),
    ],
)
def test_svd_of_uneven_matrices(device_backend, rng, m, n, dtype):
    families = families_for(device_backend, rng, m, n, dtype, False)
    a = np.concatenate(list(families.values()))
    u, s, vh = run(device_backend, linalg.svd, a)
    check_svd(a, u, s, vh)
    ours = run(device_backend, linalg.svdvals, a), s, u[..., : min(m, n)]
    u, s, _ = by_lapack(scipy.linalg.svd, a, full_matrices=False)
    lapack = by_lapack(scipy.linalg.svdvals, a), s, u
    exact = precise_svd(a)[1::-1]
    check_families(families, errors(*exact, *ours), errors(*exact, *lapack), max(m, n) * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "ratio"),
    [("float32", 1e2), ("float32", 1e4), ("complex64", 1e9), ("float64", 1e4), ("complex128", 1e9)],
)
def test_one_huge_row_of_a_large_matrix_may_be_anywhere(device_backend, rng, dtype, ratio):
    """By themselves LAPACK and cuSOLVER lose digits of the small values, and with the larger ratios all."""
    if device_backend.name == "stand-in":
        pytest.skip("left to a real GPU")
    n = 170 if device_backend.is_gpu else 66
    accuracy = 1e-6 if np.finfo(dtype).bits == 32 else 1e-7
    sizes = np.r_[ratio, np.ones(n - 1)]
    a = (sizes[:, None] * with_spectrum(rng, rng.uniform(1, 4, n), dtype) * sizes).astype(dtype)
    a = (a + adjoint(a)) / 2
    exact = precise_eigh(a)

    def error(*found):
        return max(errors(*(x[None] for x in (*exact, *found))))

    for shift in (0, n // 2, n - 1):
        moved = np.roll(a, shift, (0, 1))
        w, v = run(device_backend, linalg.eigh, moved)
        assert error(run(device_backend, linalg.eigvalsh, moved), w, np.roll(v, -shift, 0)) < accuracy
        # Further rows of zeros change no value.
        tall = np.roll(np.concatenate([a, 0 * a[:4]]), (shift + 4, shift), (0, 1))
        u, s, vh = run(device_backend, linalg.svd, tall)
        check_svd(tall, u, s, vh)
        alone = run(device_backend, linalg.svdvals, tall)
        assert error(alone[::-1], s[::-1], np.roll(adjoint(vh), -shift, 0)[:, ::-1]) < accuracy


@pytest.mark.parametrize(("n", "batch"), [(3, 1), (12, 1), (48, 2), (100, 1), (100, 512), (200, 1)])
def test_a_small_block_beside_a_large_entry(device_backend, n, batch):
    if device_backend.is_slow and (batch > 2 or n > 50):
        pytest.skip("left to a faster back end")
    a = np.diag(np.linspace(5, 9, n, dtype="float32"))
    block = slice(n // 2, n // 2 + 2)
    a[0, 0], a[block, block] = 2e7, [[2, 1], [1, 2]]
    a = np.broadcast_to(a, (batch, n, n))
    np.testing.assert_allclose(run(device_backend, linalg.eigvalsh, a)[:, :2], [[1, 3]] * batch, rtol=1e-6)
    np.testing.assert_allclose(run(device_backend, linalg.svdvals, a)[:, -2:], [[3, 1]] * batch, rtol=1e-6)
    assert np.abs(run(device_backend, linalg.polar, a) - np.eye(n)).max() < 1e-6


@pytest.mark.parametrize("order", ["down", "up", "valley", "peak", "shuffled"])
def test_the_order_of_a_grading_does_not_matter(device_backend, rng, order):
    """LAPACK has no digit of the smallest value for some of these."""
    sizes = gradings(8, 1e-4)[order]
    a = with_spectrum(rng, rng.uniform(1, 4, (20 if device_backend.is_slow else 200, 8)), "float64")
    a = (sizes[:, None] * a * sizes).astype("float32")
    a = np.tril(a) + adjoint(np.tril(a, -1))
    exact = precise_eigh(a)[0]
    for values in (
        run(device_backend, linalg.eigvalsh, a, "L"),
        run(device_backend, linalg.eigvalsh, a, "U"),
        run(device_backend, linalg.svdvals, a)[:, ::-1],
    ):
        assert np.abs(values / exact - 1).max() < 0.01


@pytest.mark.parametrize(
    ("dtype", "large", "small"), [("float32", 1e25, 1e-20), ("float32", 1, 1e-36), ("float64", 1e200, 1e-200)]
)
@pytest.mark.parametrize("n", [3, 12, 140])
def test_scaling_lets_no_value_underflow(device_backend, n, dtype, large, small):
    if device_backend.name == "stand-in" and n > 100:
        pytest.skip("left to a real GPU")
    a = np.eye(n, dtype=dtype) * large
    a[-2:, -2:] = np.array([[2, 1], [1, 2]]) * small
    np.testing.assert_allclose(run(device_backend, linalg.eigh, a)[0][:2], [small, 3 * small], rtol=1e-6)
    if n < 100:  # LAPACK's own routine for singular values squares them.
        np.testing.assert_allclose(run(device_backend, linalg.svdvals, a)[-2:], [3 * small, small], rtol=1e-6)


@pytest.mark.parametrize("n", [3, 12])
def test_an_uneven_matrix_changes_nothing_for_its_neighbours(device_backend, rng, n):
    a = hermitian(rng, (40, n, n), "float32")
    mixed = a.copy()
    uneven = np.concatenate(list(uneven_matrices(rng, 1, n, n, "float32", True).values()))[-20:]
    mixed[1::2] = uneven
    for function in (linalg.eigh, linalg.svd):
        results = [run(device_backend, function, x) for x in (mixed, a, uneven)]
        for both, even, odd in zip(*results, strict=True):
            assert (both[::2] == even[::2]).all()
            assert (both[1::2] == odd).all()


@pytest.mark.parametrize("n", [3, 12])
def test_exchanged_rows_keep_a_rotation_proper(device_backend, rng, n):
    a = np.concatenate(list(uneven_matrices(rng, 2, n, n, "float32", False).values()))
    np.testing.assert_allclose(np.linalg.det(run(device_backend, linalg.polar, a, True)), 1, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "dtype"), [(200, "float32"), (260, "float32"), (512, "complex64")])
def test_large_ill_conditioned_matrices_beside_others(rng, n, dtype):
    spectra = np.stack([np.geomspace(1e-4, 1, n), np.linspace(1, 2, n)] * 4)
    a, backend = with_spectrum(rng, spectra, dtype), get_backend("cupy")
    a = (a + adjoint(a)) / 2
    ours = run(backend, linalg.eigvalsh, a), *run(backend, linalg.eigh, a)
    check_eigh(a, *ours[1:])
    exact = np.linalg.eigh(a.astype(complex))
    lapack = by_lapack(scipy.linalg.eigvalsh, a), *by_lapack(scipy.linalg.eigh, a, driver="evd")
    own, theirs = (np.median(np.array(errors(*exact, *x))[:, ::2], -1) for x in (ours, lapack))
    assert (own <= 4 * theirs).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "complex64", "float64"])
def test_large_matrices_of_every_spread_in_one_batch(rng, dtype):
    """Each takes another way round cuSOLVER."""
    scales = np.array([1, 1e4, 1e12, 1, 1e12, 1e4])[:, None]
    values = np.sort(rng.uniform(1, 2, (len(scales), 300)))
    a = np.zeros((len(scales), 300, 300), dtype)
    values[:, 150:] = (values[:, 150:] + 1) * scales
    a[:, :150, :150], a[:, 150:, 150:] = (with_spectrum(rng, half, dtype) for half in np.split(values, 2, -1))
    backend, close = get_backend("cupy"), {"rtol": 300 * np.finfo(dtype).eps}
    w, v = run(backend, linalg.eigh, a)
    check_eigh(a[1:3], w[1:3], v[1:3])
    np.testing.assert_allclose(w, values, **close)
    np.testing.assert_allclose(run(backend, linalg.eigvalsh, a, "U"), values, **close)
    np.testing.assert_allclose(run(backend, linalg.svdvals, a[:3])[:, ::-1], values[:3], **close)
    assert np.abs(run(backend, linalg.polar, a[:3]) - np.eye(300)).max() < close["rtol"]


@pytest.mark.parametrize(
    ("n", "count", "dtype"), [(4, 50, "float32"), (9, 1, "complex64"), (16, 20, "float32")]
)
@pytest.mark.parametrize("width", [1, 2])
def test_a_graded_band_with_shuffled_sizes_on_a_cpu(rng, n, count, dtype, width):
    """In single precision, LAPACK has no digit of the least value for most of these."""
    band = abs(np.arange(n) - np.arange(n)[:, None]) <= width
    sizes = rng.permuted(np.tile(np.geomspace(1, 1e-4, n), (count, 1, 1)), axis=-1)
    a = (hermitian(rng, (count, n, n), dtype) / 8 + 2 * np.eye(n)) * band * (sizes * adjoint(sizes))
    a = a.astype(dtype)
    exact = precise_eigh(a)
    for uplo in "LU":
        w, v = linalg.eigh(a, uplo)
        check_eigh(a, w, v)
        assert np.max(errors(*exact, linalg.eigvalsh(a, uplo), w, v)) < 1e-6
