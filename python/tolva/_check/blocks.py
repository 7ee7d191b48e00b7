"""Block tensors: products on each kind of job, arithmetic and decompositions."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from tolva import blocks, einsum
from tolva._check.trial import Case, Trial, in_types

#: The equation, the extents of each label's sections, and the types.
_PRODUCTS: dict[str, tuple[str, dict[str, Sequence[int]], list[str]]] = {
    "matrix products in tiles": (
        "ab,cb->ac",
        {"a": (70, 13), "b": (37, 3, 20), "c": (20, 66)},
        ["float32", "float64", "complex128"],
    ),
    "a chain of small blocks": (
        "asb,stu,bc->tauc",
        dict.fromkeys("abcstu", (2, 1, 3)),
        ["float16", "complex64"],
    ),
    "a long sum": ("ab,ab->", {"a": (90, 7), "b": (5, 110)}, ["float32"]),
}


def _drawn(trial: Trial, modes: Sequence[Sequence[int]]) -> tuple[blocks.Tensor, np.ndarray]:
    """A tensor that lacks a third of its blocks, and its dense values."""
    dense, parts = trial.draw(*map(sum, modes)), {}
    for key in itertools.product(*(range(len(mode)) for mode in modes)):
        place = tuple(slice(sum(mode[:i]), sum(mode[: i + 1])) for mode, i in zip(modes, key, strict=True))
        if sum(key) % 3 == 2:
            dense[place] = 0
        else:
            parts[key] = trial.array(dense[place])
    return blocks.tensor(parts, [dict(enumerate(mode)) for mode in modes]), dense


def _product(equation: str, extents: dict[str, Sequence[int]], trial: Trial) -> None:
    terms = equation.partition("->")[0].split(",")
    tensors, arrays = zip(*(_drawn(trial, [extents[label] for label in term]) for term in terms), strict=True)
    result = einsum(equation, *tensors)
    trial.expect(
        "the product",
        result.to_dense() if isinstance(result, blocks.Tensor) else result,
        np.einsum(equation, *arrays, optimize=True),
        np.einsum(equation, *map(abs, arrays), optimize=True),
    )


def _arithmetic(trial: Trial) -> None:
    (t, x), (u, y) = (_drawn(trial, [(9, 30, 4)] * 2) for _ in range(2))
    square = einsum("ab,bc->ac", u, u)
    trial.expect("the difference", (t - square).to_dense(), x - y @ y, abs(x) + abs(y) @ abs(y))
    trial.expect("the norm", t.norm(), np.asarray(np.linalg.norm(x)), np.linalg.norm(x))


def _decompositions(trial: Trial) -> None:
    shapes = [(6, 4), (3, 5), (6, 4)]
    matrices = [trial.draw(*shape) for shape in shapes]
    t = blocks.tensor({(i, i): trial.array(matrix) for i, matrix in enumerate(matrices)})
    dense = trial.values(t.to_dense())
    left, values, right = np.linalg.svd(dense)
    u, s, vh, _ = blocks.svd(t, 1, max_rank=7)
    nearest = left[:, :7] * values[:7] @ right[:7]
    # The vectors are as sensitive as the gap at the cut is narrow.
    scale = values[0] ** 2 / (values[6] - values[7])
    trial.expect("u s vh", einsum("ak,k,kb->ab", u, s, vh).to_dense(), nearest, scale)
    trial.expect("q r", einsum("ak,kb->ab", *blocks.qr(t, 1)).to_dense(), dense, values[0])


def cases() -> Iterator[Case]:
    for name, (equation, extents, dtypes) in _PRODUCTS.items():
        yield from in_types(name, dtypes, partial(_product, equation, extents))
    yield Case("a difference and a norm", "complex128", _arithmetic)
    yield Case("a truncated svd and a qr", "float32", _decompositions)
