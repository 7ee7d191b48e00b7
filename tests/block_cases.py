"""Seeded block structures, and dense references for them."""

import itertools

import numpy as np

from backends import random_array
from tolva import blocks

TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 1e-5, "complex64": 1e-5}


def random_sections(rng, extents=(0, 1, 2, 3, 5), most=3):
    names = sorted(rng.choice(np.arange(-3, 4), rng.integers(1, most + 1), replace=False).tolist())
    return {name: int(rng.choice(extents)) for name in names}


def random_blocks(rng, sections, dtype="float64", share=0.6):
    """At least one, in no order."""
    keys = list(itertools.product(*sections))
    chosen = [keys[i] for i in rng.permutation(len(keys))[: max(1, round(share * len(keys)))]]
    return {
        key: random_array(rng, [mode[name] for mode, name in zip(sections, key, strict=True)], dtype)
        for key in chosen
    }


def random_tensor(rng, sections, dtype="float64", share=0.6):
    return blocks.tensor(random_blocks(rng, sections, dtype, share), sections)


def wide(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def dense(t, backend=None):
    """Laid out by NumPy alone, in double precision."""
    if not isinstance(t, blocks.Tensor):
        return wide(backend.numpy(t) if backend else np.asarray(t))
    t = t.with_data(wide(backend.numpy(t.data))) if backend else t
    result = np.zeros(t.shape, wide(t.data).dtype)
    ends = [dict(zip(mode, itertools.accumulate(mode.values()), strict=True)) for mode in t.sections]
    for key, block in t.blocks.items():
        corner = [end[name] for end, name in zip(ends, key, strict=True)]
        result[tuple(slice(end - n, end) for end, n in zip(corner, block.shape, strict=True))] = block
    return result


def moved(t, backend):
    return t.with_data(backend.array(t.data)) if isinstance(t, blocks.Tensor) else backend.array(t)


def assert_contraction(result, equation, operands, dtype="float64", backend=None):
    """Each element is held to its own sum of absolute products."""
    arrays = list(map(dense, operands))
    expected = np.einsum(equation, *arrays, optimize=True)
    bound = np.einsum(equation, *map(np.abs, arrays), optimize=True)
    actual = dense(result, backend)
    assert actual.shape == expected.shape
    assert np.all(
        np.abs(actual - expected) <= TOLERANCES.get(dtype, 1e-13) * bound + 1e-7 * (dtype == "float16")
    )
