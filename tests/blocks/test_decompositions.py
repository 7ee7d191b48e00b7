import numpy as np
import pytest

import tolva
from backends import get_backend, random_array
from block_cases import dense, moved, random_sections, random_tensor
from tolva import blocks


def charged(rng, dtype="float64", bond=(3, 6, 4)):
    """Of rank 3, with a group for each charge of the last mode."""
    extents = dict(enumerate(bond))
    keys = [(a, s, a + s) for a in extents for s in (0, 1) if a + s in extents]
    return blocks.tensor(
        {key: random_array(rng, (extents[key[0]], 1, extents[key[2]]), dtype) for key in keys}
    )


def as_matrix(array, left):
    return array.reshape(int(np.prod(array.shape[:left])), int(np.prod(array.shape[left:])))


def check(t, left, backend, tolerance):
    matrix = as_matrix(dense(t), left)
    u, s, vh, discarded = blocks.svd(moved(t, backend), left)
    q, r = blocks.qr(moved(t, backend), left)
    u, q = (as_matrix(dense(x, backend), left) for x in (u, q))
    vh, r = (as_matrix(dense(x, backend), 1) for x in (vh, r))
    s = dense(s, backend)
    assert discarded == 0
    for product in (u * s @ vh, q @ r):
        np.testing.assert_allclose(product, matrix, atol=tolerance * np.linalg.norm(matrix))
    for columns in (u, vh.T, q):
        np.testing.assert_allclose(columns.conj().T @ columns, np.eye(columns.shape[1]), atol=tolerance)


def test_random_structures(rng):
    for trial in range(40):
        t = random_tensor(rng, [random_sections(rng) for _ in range(3)], "complex128", share=0.25)
        check(t, trial % 4, get_backend("numpy"), 1e-13)


def test_every_library(backend, rng):
    check(charged(rng), 2, backend, 1e-13)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-3), ("float32", 1e-5), ("complex64", 1e-5)])
def test_types(rng, dtype, tolerance):
    t = charged(rng, dtype)
    check(t, 2, get_backend("numpy"), tolerance)
    u, s, _, _ = blocks.svd(t)
    assert (u.dtype, s.dtype) == (t.dtype, t.data.real.dtype)


def test_large_groups_beside_small_ones(rng):
    check(charged(rng, bond=(2, 90, 70, 5, 5, 5)), 2, get_backend("numpy"), 1e-13)
    shapes = [(3000, 90), (4, 4), (80, 70)]
    t = blocks.tensor({(i, i): rng.standard_normal(shape) for i, shape in enumerate(shapes)})
    check(t, 1, get_backend("numpy"), 1e-13)


def test_names(rng):
    t = charged(rng)
    assert list(blocks.qr(t)[0].blocks) == [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 2), (2, 0, 2)]
    u, s, vh, _ = blocks.svd(t, name=lambda row: -sum(row))
    assert s.sections == ({-2: 4, -1: 6, 0: 3},)
    np.testing.assert_allclose(dense(tolva.einsum("abk,k,kc->abc", u, s, vh)), dense(t), atol=1e-13)
    with pytest.raises(ValueError, match=r"begin at rows \(0, 0\) and \(0, 1\) need different names"):
        blocks.qr(t, name=lambda row: row[0])


@pytest.mark.parametrize("scale", [1, 1e200, 1e-200])
@pytest.mark.parametrize(("max_rank", "cutoff"), [(5, 0), (None, 0.1), (3, 0.1), (12, 0.1), (0, 0), (99, 0)])
def test_truncation(rng, max_rank, cutoff, scale):
    t = charged(rng)
    values = np.linalg.svd(as_matrix(dense(t), 2), compute_uv=False)
    shares = [np.sum(values[count:] ** 2) / np.sum(values**2) for count in range(len(values) + 1)]
    count = min(
        next(i for i, share in enumerate(shares) if share <= cutoff), 99 if max_rank is None else max_rank
    )
    u, s, vh, discarded = blocks.svd(t * scale, 2, max_rank, cutoff)
    np.testing.assert_allclose(np.sort(s.data)[::-1] / scale, values[:count], rtol=1e-12)
    assert discarded == pytest.approx(shares[count])
    assert (t - tolva.einsum("abk,k,kc->abc", u, s / scale, vh)).norm() ** 2 == pytest.approx(
        discarded * t.norm() ** 2
    )


def test_zeros_ties_and_tiny_values():
    t = blocks.tensor({(i, i): [[value]] for i, value in enumerate([0.0, 1.0, 1.0, 1e-200])})
    assert blocks.svd(t, 1)[1].data.tolist() == [0, 1, 1, 1e-200]
    assert list(blocks.svd(t, 1, max_rank=3)[1].blocks) == [(1,), (2,), (3,)]
    assert list(blocks.svd(t, 1, max_rank=1)[1].blocks) == [(1,)]
    u, s, vh, discarded = blocks.svd(0 * t, 1, cutoff=1e-9)
    assert (u.shape, s.shape, vh.shape, discarded) == ((4, 0), (0,), (0, 4), 0)


@pytest.mark.parametrize("integer", [np.uint64, np.uint8, np.int8])
def test_max_rank_of_any_integer_type(integer):
    t = blocks.tensor({(0, 0): np.eye(3), (1, 1): np.eye(127)})
    assert blocks.svd(t, 1, integer(2))[1].shape == (2,)
    assert blocks.svd(blocks.tensor({(0, 0): np.eye(3)}), 1, integer(9))[1].shape == (3,)


def test_a_nan_is_not_cut():
    t = blocks.tensor({(0, 0): [[np.nan]], (1, 1): [[1.0]]})
    _, s, _, discarded = blocks.svd(t, 1, max_rank=1, cutoff=0.1)
    assert np.isnan([*s.data, discarded]).all()


def test_bad_arguments(rng):
    t = charged(rng)
    for option in [{"left": 4}, {"left": 1.0}, {"max_rank": -1}, {"max_rank": 2.5}, {"cutoff": np.nan}]:
        with pytest.raises(ValueError, match=f"svd: {next(iter(option))} must be"):
            blocks.svd(t, **option)
    with pytest.raises(TypeError, match=r"qr: a name must be hashable, but that for row \(0, 0\)"):
        blocks.qr(t, name=list)
    with pytest.raises(TypeError, match="qr: t must be a block tensor"):
        blocks.qr(np.eye(2))
