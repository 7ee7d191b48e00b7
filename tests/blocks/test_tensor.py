import collections
import pickle

import numpy as np
import pytest

import tolva
from backends import get_backend, parameters
from block_cases import dense, moved, random_blocks, random_sections, random_tensor
from tolva import blocks

SECTIONS = [{-1: 2, 1: 3}, {"a": 1, "b": 0, "c": 4}]


def test_layout():
    t = blocks.tensor({(1, "x"): [[3.0], [4.0]], (0, "y"): [[1.0, 2.0]]}, [{-1: 1}, {}])
    assert (t.shape, t.ndim, t.dtype) == ((4, 3), 2, np.float64)
    assert [list(mode.items()) for mode in t.sections] == [[(-1, 1), (0, 1), (1, 2)], [("x", 1), ("y", 2)]]
    assert t.data.tolist() == [1, 2, 3, 4]
    assert t.to_dense().tolist() == [[0, 0, 0], [0, 1, 2], [3, 0, 0], [4, 0, 0]]
    t.blocks[0, "y"][...] = 0
    assert t.data.tolist() == [0, 0, 3, 4]
    with pytest.raises(TypeError):
        t.blocks[0, "y"] = np.ones((1, 2))
    assert repr(t) == "<tolva.blocks.Tensor of 2 blocks in shape (4, 3), float64>"


def test_no_blocks_and_no_modes():
    t = blocks.tensor({}, SECTIONS)
    assert t.norm() == 0
    np.testing.assert_array_equal((t + t).to_dense(), np.zeros((5, 5)))
    assert blocks.tensor({(): 2.0}).to_dense() == 2


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
def test_every_library(backend, rng, dtype):
    given = random_blocks(rng, SECTIONS, dtype, 0.8)
    t = blocks.tensor({key: backend.array(block) for key, block in given.items()}, SECTIONS)
    assert list(t.blocks) == sorted(given)
    for key, block in t.blocks.items():
        np.testing.assert_array_equal(backend.numpy(block), given[key], strict=True)
    expected = dense(t, backend)
    np.testing.assert_array_equal(backend.numpy(t.to_dense()), expected.astype(dtype), strict=True)
    norm = backend.numpy(t.norm())
    assert norm.dtype == np.empty(0, dtype).real.dtype
    np.testing.assert_allclose(norm, np.linalg.norm(expected), rtol=4 * np.finfo(dtype).eps)


def test_sums(backend, rng):
    for _ in range(4):
        sections = [random_sections(rng) for _ in range(3)]
        t, u = random_tensor(rng, sections), random_tensor(rng, sections, "complex128")
        np.testing.assert_array_equal(
            dense(moved(t, backend) + moved(u, backend), backend), dense(t) + dense(u)
        )
        np.testing.assert_array_equal(
            dense(moved(t, backend) - moved(u, backend), backend), dense(t) - dense(u)
        )


def test_a_sum_joins_the_sections():
    t = blocks.tensor({(1,): np.ones(2)}) - blocks.tensor({(0,): np.ones(1)})
    assert t.to_dense().tolist() == [-1, 1, 1]


@pytest.mark.parametrize("name", parameters("numpy", "torch-cpu", "jax-cpu", "torch-cuda", "cupy"))
def test_multiples_and_pickles(name, rng):
    backend, host = get_backend(name), random_tensor(rng, SECTIONS, "complex128")
    t = pickle.loads(pickle.dumps(moved(host, backend)))
    result = -(np.float64(2) * t.conj() * 1j / 4)
    np.testing.assert_array_equal(dense(result, backend), -0.5j * dense(host).conj())


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_norm_over_the_whole_range(device_backend, dtype):
    info, values = np.finfo(dtype), np.array([3, 4j if "complex" in dtype else 4, 0], dtype)
    exponents = [info.minexp - info.nmant, *range(info.minexp, info.maxexp, 50), info.maxexp - 3]
    for scale in [0, *(2.0**n for n in exponents)]:
        t = moved(blocks.tensor({(0,): values * info.dtype.type(scale)}), device_backend)
        assert device_backend.numpy(t.norm()) == 5 * scale
    for special in (np.inf, np.nan):
        t = moved(blocks.tensor({(0,): np.array([1, special], dtype)}), device_backend)
        np.testing.assert_equal(device_backend.numpy(t.norm()), special)


def test_equal_names_of_other_types_stay_what_they_are():
    charge = collections.namedtuple("charge", "n")
    for name in [1, 1.0, True, np.int8(1), (1,), (1.0,), charge(1)]:
        t = blocks.tensor({(name, name): ONE})
        other = blocks.tensor({(0, 0): ONE})
        for result in [
            tolva.einsum("ab,bc", t, t),
            t + t,
            blocks.qr(t, 1)[0],
            blocks.svd(other, 1, name=lambda _, name=name: name)[1],
        ]:
            assert repr(next(iter(result.blocks))[0]) == repr(next(iter(result.sections[0]))) == repr(name)


def test_a_plan_takes_numpy_integers_for_python_integers():
    t, u = (blocks.tensor({(name,): np.ones(2)}) for name in (1, np.int64(1)))
    assert tolva.plan("a->", t)(u) == 2


def test_negation_keeps_a_complex_infinity():
    assert (-blocks.tensor({(0,): [complex(np.inf, 1)]})).data.tolist() == [complex(-np.inf, -1)]


def test_a_later_pickle_is_refused():
    with pytest.raises(ValueError, match="reads format 1, but the pickle has 2"):
        blocks.Tensor.__new__(blocks.Tensor).__setstate__({"format": 2})


ONE = np.ones((1, 1))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([{(0, 0): ONE, (1,): ONE}], ValueError, r"block \(1,\) has a key of length 1"),
        ([{(0, 0): np.ones(1)}], ValueError, r"block \(0, 0\) has a key of length 2 and shape \(1,\)"),
        (
            [{(0, 0): ONE, (0, 1): np.ones((2, 1))}],
            ValueError,
            r"2 in block \(0, 1\) but 1 in block \(0, 0\)",
        ),
        ([{(0, 0): ONE}, [{0: 2}, {}]], ValueError, r"1 in block \(0, 0\) but 2 in sections"),
        ([{(0, 0): ONE}, [{1: -1}, {}]], ValueError, "section 1 of mode 0 must be an integer of 0 or more"),
        ([{}, [{0: np.ones(2, int)}]], ValueError, "section 0 of mode 0 must be an integer of 0 or more"),
        ([{}, [{0: 2**63}]], ValueError, "section 0 of mode 0 must be an integer of 0 or more"),
        ([{(0, 0): ONE, ("a", 0): ONE}], TypeError, "sections of mode 0 must sort"),
        ([{(0, 0): ONE, (np.nan, 0): ONE}], TypeError, "sections of mode 0 must sort"),
        ([{0: np.ones(1)}], TypeError, "a key must be a tuple"),
        ([{(0,): [1]}], TypeError, r"block \(0,\) is int64"),
        ([{(0,): None}], TypeError, r"block \(0,\) must be an array"),
        ([{}], ValueError, "sections must be given"),
        ([ONE], TypeError, "must be a dict"),
    ],
)
def test_bad_blocks(arguments, error, message):
    with pytest.raises(error, match=message):
        blocks.tensor(*arguments)


def test_blocks_on_two_devices(device_backend):
    if not device_backend.is_gpu:
        pytest.skip("needs a second device")
    with pytest.raises(ValueError, match=r"block \(1, 1\): it is a NumPy array on cpu, but block \(0, 0\)"):
        blocks.tensor({(0, 0): device_backend.array(ONE), (1, 1): ONE})


def test_bad_arithmetic():
    t = blocks.tensor({(0, 0): ONE})
    with pytest.raises(ValueError, match=r"shape \(1,\), but has \(2,\)"):
        t.with_data(np.ones(2))
    with pytest.raises(ValueError, match=r"extent 1 in block \(0, 0\) of the left but 2 in block \(0, 1\)"):
        t + blocks.tensor({(0, 1): np.ones((2, 1))})
    with pytest.raises(ValueError, match="one rank"):
        t - blocks.tensor({(0,): np.ones(1)})
    for action in [lambda: t * t, lambda: np.ones(1) * t, lambda: t + 1, lambda: np.asarray(t)]:
        with pytest.raises(TypeError):
            action()
