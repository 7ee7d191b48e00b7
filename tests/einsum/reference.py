"""NumPy's einsum in 64 bits, with a bound on what rounding may do."""

import collections

import numpy as np

import tolva
from backends import random_array, random_view
from tolva._arrays import numpy_dtype

ROUNDOFF = {"float16": 2**-11, "bfloat16": 2**-8, "float32": 2**-24, "float64": 2**-53}
ROUNDOFF |= {"complex64": ROUNDOFF["float32"], "complex128": ROUNDOFF["float64"]}


def widened(array):
    array = np.asarray(array)
    return array.astype(
        {"c": np.complex128, "i": np.int64, "u": np.int64, "b": np.int64}.get(array.dtype.kind, float)
    )


def reference(equation, *operands):
    """Takes an explicit output, in which labels may repeat."""
    inputs, output = equation.split("->")
    distinct = "".join(dict.fromkeys(output)) if "." not in output else output
    values = np.einsum(f"{inputs}->{distinct}", *map(widened, operands), optimize=("greedy", 2**26))
    if distinct == output:
        return np.asarray(values)
    result = np.zeros([values.shape[distinct.index(label)] for label in output], values.dtype)
    np.einsum(f"{output}->{distinct}", result)[...] = values
    return result


def assert_right(result, equation, operands, dtype, alpha=1, addend=0):
    expected = alpha * reference(equation, *operands) + addend
    assert result.shape == expected.shape, equation
    if dtype not in ROUNDOFF:
        np.testing.assert_array_equal(result, np.asarray(expected).astype(dtype), err_msg=equation)
        return
    inputs, output = equation.split("->")
    owners = collections.Counter(label for term in inputs.split(",") for label in set(term))
    is_summed_alone = any(count == 1 and label not in output for label, count in owners.items())
    is_broadcast = any(1 in np.shape(operand) for operand in operands)
    intermediates = len(operands) - 2 + len(operands) * (is_summed_alone or is_broadcast)
    stored, summed = ROUNDOFF[dtype], min(ROUNDOFF[dtype], ROUNDOFF["float32"])
    magnitude = abs(alpha) * reference(equation, *(abs(widened(operand)) for operand in operands)) + abs(
        addend
    )
    bound = (24 * summed + max(intermediates, 0) * stored) * magnitude + 1.01 * stored * abs(expected)
    bound = bound + (1e-6 if dtype == "float16" else 1e-30)
    wrong = ~(abs(widened(result) - expected) <= bound)
    shapes = [np.shape(operand) for operand in operands]
    assert not wrong.any(), f"{equation} {shapes}: {wrong.sum()} wrong, first at {np.argwhere(wrong)[0]}"


def make_operands(rng, equation, sizes, dtype):
    terms = equation.partition("->")[0].split(",")
    return [random_array(rng, [sizes[label] for label in term], dtype) for term in terms]


def check(backend, rng, equation, operands, views=False, **options):
    """Runs a contraction for a new result and, with `views`, on random views and into one."""
    dtype = operands[0].dtype.name
    if views:
        operands = [random_view(rng, operand) for operand in operands]
    arrays = [backend.array(operand) for operand in operands]
    if views and backend.mutable:
        before = random_array(rng, reference(equation, *operands).shape, dtype)
        alpha, beta = (1, 0) if dtype == "bool" else [(1, 0), (2, 0), (2, 3)][rng.integers(3)]
        out = backend.array(random_view(rng, before))
        assert tolva.einsum(equation, *arrays, out=out, alpha=alpha, beta=beta, **options) is out
        assert_right(backend.numpy(out), equation, operands, dtype, alpha, beta * widened(before))
    else:
        result = backend.numpy(tolva.einsum(equation, *arrays, **options))
        assert result.dtype == numpy_dtype(dtype)
        assert result.flags.c_contiguous
        assert_right(result, equation, operands, dtype)
    for array, operand in zip(arrays, operands, strict=True):
        assert backend.numpy(array).tobytes() == operand.tobytes(), "an input was changed"


def random_problem(rng, operands, extents, most_terms):
    """An equation with diagonals, broadcasting and repeated output labels, and its operands' shapes."""
    while True:
        sizes = {label: int(rng.choice(extents)) for label in "abcdefg"[: rng.integers(1, 8)]}
        if np.prod([max(size, 1) for size in sizes.values()], dtype=float) <= most_terms:
            break

    def term(labels):
        chosen = list(rng.permutation(labels)[: rng.integers(0, len(labels) + 1) + (rng.random() < 0.6)])
        if chosen and rng.random() < 0.12 and sizes[chosen[0]] < 10:
            chosen.insert(rng.integers(len(chosen) + 1), chosen[0])
        return "".join(chosen)

    terms = [term(list(sizes)) for _ in range(operands)]
    shapes = []
    for labels in terms:
        own = {label: 1 if rng.random() < 0.07 else sizes[label] for label in labels}
        shapes.append([own[label] for label in labels])
    return f"{','.join(terms)}->{term(sorted(set(''.join(terms))))}", shapes
