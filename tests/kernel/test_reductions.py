"""The values and gradients of kernels with reductions, on every kind of device."""

import math

import numpy as np
import pytest
import torch

import tolva
from backends import Backend, random_array, random_view
from kernel.programs import assert_close, autograd, both_passes, scan_gradients
from kernel.reducing import (
    RMS_NORM,
    SELECTIVE,
    SOFTMAX,
    ReducingProgram,
    check_passes,
    rms_norm,
    selective,
    selective_arguments,
    selective_shapes,
)
from kernel.test_programs import CLOCK, TOLERANCES, clock_at, part_of
from tolva._arrays import gather, numpy_dtype
from tolva._kernel.definition import op_of

EXTREMES = tolva.elementwise("high = amax(x); low = amin(x);", "x", "high low")
TOTAL = tolva.elementwise("y = sum(x);", "x", "y")


def random_rows(rng):
    outer = [int(rng.choice([1, 2, 3, 19])) for _ in range(rng.integers(3))]
    return (*outer, int(rng.choice([1, 2, 3, 8, 17, 64, 150])))


def skip_unless_supported(backend, dtype):
    if not backend.supports(dtype):
        pytest.skip(f"{backend.name} has no {dtype}")


def cases(backend):
    """Each case costs a GPU two compiles or more."""
    for index in range(2 if backend.is_gpu else 60):
        yield ("float32", True) if index % 3 == 1 else ("float64", False)


def test_random_elementwise_programs(device_backend, rng):
    for dtype, smooth in cases(device_backend):
        shape = random_rows(rng)
        program = ReducingProgram(rng, "abcd", "yz", shape[-1], smooth)
        kernel = tolva.elementwise(program.source + "float unused = sum(a);", "a b c d", "y z")
        shapes = [shape, part_of(rng, shape), (*shape[:-1], 1)]
        arguments = [random_view(rng, random_array(rng, part, dtype)) for part in shapes]

        def reference(a, b, c, d, program=program):
            values = program(a=a, b=b, c=c, d=d)
            return values["y"], values["z"]

        check_passes(kernel, reference, device_backend, rng, [*arguments, 0.75], TOLERANCES[dtype])


def test_random_scans(device_backend, rng):
    for dtype, smooth in cases(device_backend):
        shape, steps = random_rows(rng), int(rng.choice([1, 3, 8, 9, 20]))
        reverse, axis = rng.random() < 0.5, int(rng.choice([0, -1]))
        program = ReducingProgram(rng, ["x", "u", "p", "v", "w", CLOCK], "yvw", shape[-1], smooth)
        source = program.source + "float unused = sum(x);"
        kernel = tolva.scan(source, "x u", "p", "v w", "y w", reverse, axis=axis)
        lengths = rng.integers(0, steps + 1, shape[:1]) if len(shape) > 1 and rng.random() < 0.5 else None
        shared = tuple(n if rng.random() < 0.5 else 1 for n in shape)
        inputs = [np.moveaxis(random_array(rng, (steps, *s), dtype), 0, axis) for s in (shape, shared)]
        others = [random_array(rng, part_of(rng, shape), dtype) for _ in "pv"]
        ends = torch.tensor(steps if lengths is None else lengths.reshape(-1, *[1] * (len(shape) - 1)))

        def reference(x, u, p, v, w, case=(program, steps, reverse, axis, ends)):
            program, steps, reverse, axis, ends = case
            rows = {}
            for t in range(steps)[:: -1 if reverse else 1]:
                now = program(x=x.select(axis, t), u=u.select(axis, t), p=p, v=v, w=w, **clock_at(t))
                v, w = torch.where(t < ends, now["v"], v), torch.where(t < ends, now["w"], w)
                rows[t] = [torch.where(t < ends, now[name], 0) for name in "yw"]
            columns = ([rows[t][index] for t in range(steps)] for index in range(2))
            ones = torch.ones(*x.select(axis, 0).shape[:-1], 1)
            return *(torch.stack(torch.broadcast_tensors(*c, ones)[:-1], axis) for c in columns), v, w

        arguments = [*(random_view(rng, array) for array in inputs + others), 0.25]
        check_passes(kernel, reference, device_backend, rng, arguments, TOLERANCES[dtype], lengths)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 1), "float32"),
        ((130, 7), "float64"),
        ((3, 1000), "bfloat16"),
        ((2, 4096), "float16"),
        ((2, 16384), "float32"),
        ((2, 20001), "float32"),
        ((2, 140001), "float32"),
    ],
)
def test_rms_norm_in_rows_of_any_length(device_backend, rng, shape, dtype):
    skip_unless_supported(device_backend, dtype)
    arguments = [random_array(rng, shape, dtype), random_array(rng, shape[-1:], dtype)]
    check_passes(RMS_NORM, rms_norm, device_backend, rng, arguments, TOLERANCES[dtype])


def test_rows_in_pieces(device_backend, rng):
    source = "float e = exp(a * x - amax(x)); y = e / mean(e); z = amin(y * x) * a + sum(b) / 1e5;"

    def reference(x, a, b):
        e = (a * x - x.amax(-1, True)).exp()
        y = e / e.mean(-1, True)
        return y, (y * x).amin(-1, True) * a + b * x.shape[-1] / 1e5

    arguments = [rng.standard_normal((3, 150_000)), rng.random((3, 1)), rng.random(1)]
    check_passes(tolva.elementwise(source, "x a b", "y z"), reference, device_backend, rng, arguments, 1e-11)


def test_a_very_long_row_takes_little_memory():
    """Its temporaries would take gigabytes."""
    ones = np.broadcast_to(np.float32(1), (2**29 + 2**10,))
    assert TOTAL(ones).tolist() == [2**29 + 2**10]
    with pytest.raises(MemoryError):
        tolva.scan("v += sum(x);", "x", "", "v")(np.broadcast_to(np.float32(1), (1, 2**40)))


def test_the_gradient_of_a_weight_that_many_rows_share(device_backend, rng):
    arguments = [random_array(rng, (1536, 384), "float32"), random_array(rng, (384,), "float32")]
    check_passes(RMS_NORM, rms_norm, device_backend, rng, arguments, 1e-6)


def test_softmax_of_large_scores(device_backend, rng):
    x = (1e4 + rng.standard_normal((9, 130))).astype("float32")
    x[0, 3:] = -np.inf
    check_passes(SOFTMAX, lambda x: [x.softmax(-1)], device_backend, rng, [x], 1e-6)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((2, 21, 37, 16), "float32"),
        ((2, 9, 40, 6), "bfloat16"),
        ((1, 19, 5, 300), "float64"),
        ((2, 18, 1, 4500), "float32"),
    ],
)
def test_a_selective_scan(device_backend, rng, sizes, dtype):
    skip_unless_supported(device_backend, dtype)
    arguments = [array.astype(numpy_dtype(dtype)) for array in selective_arguments(rng, *sizes)]
    y, h = check_passes(SELECTIVE, selective, device_backend, rng, [*arguments, 0.0], TOLERANCES[dtype])[0]
    assert (y.shape, h.shape) == ((*sizes[:3], 1), (sizes[0], *sizes[2:]))


def test_padding_reaches_no_sum(device_backend, rng):
    lengths = np.array([0, 11, 3])
    clean = [*selective_arguments(rng, 3, 11, 20, 4), rng.standard_normal((3, 20, 4))]
    seeds = [rng.standard_normal((3, 11, 20, 1)), rng.standard_normal((3, 20, 4))]
    is_padding = (np.arange(11) >= lengths[:, None])[..., None, None]

    def unpadded(x, dt, b, c, a, h):
        y, last = selective(x, dt * torch.tensor(~is_padding), b, c, a, h)
        return y * torch.tensor(~is_padding), last

    *inputs, seed = (np.where(is_padding, np.nan, array) for array in (*clean[:4], seeds[0]))
    computed = scan_gradients(
        SELECTIVE, device_backend, [*inputs, *clean[4:]], [seed, seeds[1]], lengths=lengths
    )
    for results, wanted in zip(computed, autograd(unpadded, clean, seeds), strict=True):
        assert_close(results, wanted, 1e-12)


def test_a_selective_scan_needs_no_array_of_the_whole_shape(device_backend, rng):
    sizes = (2, 64, 128, 16)
    arrays = [device_backend.array(x.astype("float32")) for x in selective_arguments(rng, *sizes)]
    assert temporary_bytes(device_backend, arrays) < 0.25 * 4 * math.prod(sizes)


def temporary_bytes(backend, arrays):
    """The checkpoints and both workspaces."""

    def views(values):
        return gather("scan", values, keep_numbers=True).views()

    operands, wanted = [*arrays, 0.0], [True] * 5 + [False]
    forward = op_of(SELECTIVE._key).for_derivatives(views(operands), wanted)
    results = [backend.array(np.zeros(spec.shape, spec.dtype)) for spec in forward.results(views(operands))]
    backward = forward.vjp(views(operands), wanted, [True, False, False])
    sources = [[*operands, *results, results[0]][place] for place in backward.sources]
    gradients = [backend.array(backend.numpy(array)) for array in arrays]
    return (
        backend.numpy(results[2]).nbytes
        + forward.workspace_bytes(views(operands), views(results))
        + backward.op.workspace_bytes(views(sources), views(gradients))
    )


def test_ties_and_nan_are_as_in_torch(device_backend):
    x = np.tile(np.array([[-3.0, -1, -1, -2, -3, -3, -2]]), (5, 5))
    x[1, 0] = x[2, -1] = np.nan
    x[3], x[4, 20] = -np.inf, np.inf
    seeds = [np.full((5, 1), 6.0), np.full((5, 1), 30.0)]
    expected = autograd(lambda x: (x.amax(-1, True), x.amin(-1, True)), [x], seeds)
    for results, wanted in zip(scan_gradients(EXTREMES, device_backend, [x], seeds), expected, strict=True):
        np.testing.assert_allclose(results, wanted, rtol=1e-15)


@pytest.mark.parametrize("length", [17, 5000])
def test_a_near_tie_loses_no_gradient(device_backend, rng, length):
    """Whichever elements win, their shares add up to 1, unless the backward pass rounds in two ways."""
    source = "h = 0.7 * h + x * 1.1; y = amin(0.5 * h * (1 + erf(h / sqrt(2))) / 3 + tanh(h) * x + b);"
    x = (1 + 2.0**-23 * rng.integers(3, size=(11, 2, length))).astype("float32")
    for kernel, rest in [
        (tolva.scan(source, "x b", "", "h", "y"), [0.0]),
        (tolva.elementwise("float h = x;" + source, "x b", "y"), []),
    ]:
        seeds = [np.ones((11, 2, 1), "float32"), *[None] * len(rest)]
        _, (_, shares) = scan_gradients(kernel, device_backend, [x, 0 * x, *rest], seeds)
        np.testing.assert_allclose(shares.sum(-1, "float64"), 1, rtol=1e-6)


def test_a_long_sum_is_accurate_and_repeats(device_backend, rng):
    x = np.stack([np.full(3_000_001, 0.1), rng.random(3_000_001)]).astype("float32")
    sums = [device_backend.numpy(TOTAL(device_backend.array(rows))) for rows in (x, x, x.T.copy().T, x[:1])]
    np.testing.assert_allclose(sums[0], x.sum(-1, "float64", keepdims=True), rtol=3e-7)
    assert all((other == sums[0][: len(other)]).all() for other in sums)


def test_the_number_of_threads_changes_no_bit(rng):
    arguments = [*(x.astype("float32") for x in selective_arguments(rng, 3, 40, 100, 7)), 0.0]
    before, found = tolva.get_num_threads(), []
    try:
        for threads in (1, 3):
            tolva.set_num_threads(threads)
            passes = both_passes(SELECTIVE, "float32", arguments, [arguments[0], None], [True] * 5 + [False])
            found.append([array.tobytes() for arrays in passes for array in arrays])
    finally:
        tolva.set_num_threads(before)
    assert found[0] == found[1]


def test_empty_rows(device_backend, rng):
    kernel = tolva.elementwise("y = a * log(x); total = sum(a * log(x)) + a * a;", "x a", "y total")
    x, a = np.ones((3, 0)), rng.standard_normal((3, 1))
    check_passes(
        kernel,
        lambda x, a: (a * x.log(), (a * x.log()).sum(-1, True) + a * a),
        device_backend,
        rng,
        [x, a],
        1e-15,
    )
    mean = tolva.elementwise("y = mean(x);", "x", "y")(device_backend.array(x))
    np.testing.assert_array_equal(device_backend.numpy(mean), np.full((3, 1), np.nan))
    assert tuple(RMS_NORM(device_backend.array(np.ones((0, 5))), 1.0).shape) == (0, 5)


@pytest.mark.parametrize(("steps", "length"), [(11, 0), (0, 3), (11, 3)])
def test_a_narrow_state_beside_empty_axes(device_backend, rng, steps, length):
    kernel = tolva.scan("v = sin(v) + sum(x) + u;", "x u", "", "v", "v")

    def reference(x, u, v):
        states = [v]
        for t in range(steps):
            states.append(states[-1].sin() + x[t].sum(-1, True) + u[t])
        return torch.stack(states)[1:], states[-1]

    arguments = [rng.standard_normal(shape) for shape in [(steps, 2, length), (steps, 2, 1), (2, 1)]]
    states, last = check_passes(kernel, reference, device_backend, rng, arguments, 1e-13)[0]
    assert (states.shape, last.shape) == ((steps, 2, 1), (2, 1))


def test_a_state_that_mixes_its_row_over_many_steps(rng):
    """Its slope along a vector of ones is 1, which must not pass for a state that is kept."""
    kernel = tolva.scan("v = mean(v) + x; y = v;", "x", "", "v", "y")

    def reference(x, v):
        y = x + (x.mean(-1, True).cumsum(0) - x.mean(-1, True)) + v.mean()
        return y, y[-1]

    arguments = [rng.standard_normal((1100, 4)), rng.standard_normal(4)]
    check_passes(kernel, reference, Backend(), rng, arguments, 1e-12)


def test_a_branch_not_taken_adds_nothing_through_a_sum():
    kernel = tolva.elementwise("y = c ? sum(x > 0 ? sqrt(x) : 0) * sum(log(x + 2)) : 0;", "x c", "y")
    x, c = np.array([[-1.0, 4], [-2, -2]]), np.array([[1.0], [0]])
    (gradient,) = both_passes(kernel, "float64", [x, c], [np.ones((2, 1))], [True, False])[1]
    np.testing.assert_allclose(gradient, [[2, np.log(6) / 4 + 1 / 3], [0, 0]])


def test_results_may_overwrite_their_sources(device_backend, rng):
    x = rng.standard_normal((40, 6))
    array = device_backend.array(x.copy())
    SOFTMAX(array, out=array)
    assert_close([device_backend.numpy(array)], [torch.tensor(x).softmax(-1).numpy()], 1e-15)
    scale = device_backend.array(x[:, :1].copy())
    tolva.elementwise("y = sum(a * x);", "a x", "y")(scale, device_backend.array(x), out=scale)
    assert_close([device_backend.numpy(scale)], [(x[:, :1] * x).sum(-1, keepdims=True)], 1e-14)


def test_kernels_compile(compile_check):
    def calls():
        for length, dtype in [(128, "bfloat16"), (4096, "float32"), (16384, "float32"), (200001, "float64")]:
            x, w = compile_check.empty((4096, length), dtype), compile_check.empty((length,), dtype)
            both_passes(RMS_NORM, dtype, [x, w], [x], [True, True])
        x = compile_check.empty((4096, 16384), "float32")
        both_passes(SOFTMAX, "float32", [x], [x], [True])
        arrays = [compile_check.empty(shape, "float32") for shape in selective_shapes(8, 2048, 1536, 16)]
        both_passes(SELECTIVE, "float32", [*arrays, 0.0], [arrays[0], None], [True] * 5 + [False])

    compile_check(calls)
