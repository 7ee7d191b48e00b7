"""The rules for arrays, types, views, out= and threads."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tolva
from backends import Backend, random_array, random_view, uses_threads
from kernel.programs import LIF, SWISH, both_passes, elementwise_gradients, scan_gradients
from tolva._arrays import numpy_dtype
from tolva._core import cuda

AXPY = tolva.elementwise("z = 2 * x + y;", ["x", "y"], ["z"])
BOTH = tolva.elementwise("s = x + y; d = x - y;", ["x", "y"], ["s", "d"])
TOTAL = tolva.scan("v += x;", inputs=["x"], state=["v"], outputs=["v"])
IF = tolva.scan("float h = v + x; s = h >= 1; v = h * (1 - s);", inputs=["x"], state=["v"], outputs=["s"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_types(backend, rng, dtype):
    if not backend.supports(dtype):
        pytest.skip(f"{backend.name} has no {dtype}")
    x, compute = random_array(rng, (20, 7), dtype), "float64" if dtype == "float64" else "float32"
    result = backend.numpy(AXPY(backend.array(x), 0.1))
    np.testing.assert_array_equal(result, (2 * x.astype(compute) + 0.1).astype(x.dtype), strict=True)
    sums, final = map(backend.numpy, TOTAL(backend.array(x), v=backend.array(np.zeros(7))))
    expected = x.astype(compute).cumsum(0)
    np.testing.assert_array_equal(sums, expected.astype(x.dtype), strict=True)
    np.testing.assert_array_equal(final, expected[-1], strict=True)


def test_mixed_types(backend):
    x = backend.array(np.float16([1, 2]))
    for other, dtype in [
        (np.float32([1, 0]), "float32"),
        (np.array([True, False]), "float16"),
        (np.int8([1, 0]), "float16"),
    ]:
        np.testing.assert_array_equal(
            backend.numpy(AXPY(x, backend.array(other))), np.array([3, 4], dtype), strict=True
        )
    for dtype, rule in [
        ("int32", "float32 or float64 but is"),
        ("complex64", "real numbers but 'x' has type"),
    ]:
        with pytest.raises(TypeError, match=f"elementwise: .* {rule} {dtype}"):
            AXPY(backend.array(np.ones(2, dtype)), 1)


def test_a_repeated_call_promotes_as_the_first_did():
    x, steps = np.float32([1, 2]), np.int32([1, 2])
    for _ in range(2):
        with pytest.raises(TypeError, match="but is int32"):
            AXPY(steps, 1)
        assert AXPY(steps, 1.0).dtype == AXPY(x, steps).dtype == np.float64
        assert AXPY(x, 1).dtype == TOTAL(x, v=np.ones(()))[0].dtype == np.float32


def test_lists_and_numbers():
    assert AXPY([1, 2], 1).tolist() == [3, 5]
    assert AXPY(y=np.float32(1), x=True) == 3
    assert TOTAL([[1, 2], [3, 4]], v=[1, 0])[1].tolist() == [5, 6]


def test_views(device_backend, rng):
    for shape in [(), (0, 3), (1,), (67,), (4, 5, 64), (33, 130), (2,) * 9]:
        x, y = (random_array(rng, shape, "float32") for _ in "xy")
        result = AXPY(*(device_backend.array(random_view(rng, array)) for array in (x, y)))
        np.testing.assert_array_equal(device_backend.numpy(result), 2 * x + y, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_odd_and_misaligned_arrays(device_backend, rng, dtype):
    x = random_array(rng, (70004,), dtype)
    for a, b in [(x[:-1], x[:-1]), (x[1:], x[:-1]), (x[:69993].reshape(-1, 77), x[:77])]:
        expected = (2 * a.astype("float32") + b.astype("float32")).astype(x.dtype)
        np.testing.assert_array_equal(
            device_backend.numpy(AXPY(*map(device_backend.array, (a, b)))), expected
        )


def test_transposed_and_expanded_inputs(device_backend, rng):
    x, y = rng.standard_normal((2, 40, 30))
    for a, b in [(x.T, y.T), (np.broadcast_to(x[0], x.shape), y)]:
        np.testing.assert_array_equal(
            device_backend.numpy(AXPY(*map(device_backend.array, (a, b)))), 2 * a + b
        )
        np.testing.assert_array_equal(device_backend.numpy(TOTAL(device_backend.array(a))[0]), a.cumsum(0))


def test_results_keep_the_order_of_the_first_input():
    x = np.zeros((3, 4, 5, 6)).transpose(0, 3, 1, 2)
    sums, final = TOTAL(x)
    assert AXPY(x, np.zeros(x.shape)).strides == sums.strides == x.strides
    assert final.strides == x.strides[1:]


def test_out(backend, rng):
    if not backend.mutable:
        pytest.skip("its arrays cannot be changed")
    x = random_array(rng, (300,), "float32")
    memory = backend.array(np.zeros(600))
    out = memory[::2]
    assert AXPY(backend.array(x), 0.1, out=out) is out
    np.testing.assert_array_equal(backend.numpy(memory).reshape(-1, 2).T, [2 * x + 0.1, 0 * x])
    a = backend.array(x)
    AXPY(a, a, out=a)
    AXPY(a[:-1], 0, out=a[1:])
    np.testing.assert_array_equal(backend.numpy(a)[1:], 2 * (3 * x[:-1]))
    a, b = backend.array(x), backend.array(2 * x)
    BOTH(a, b, out=(a, b))
    np.testing.assert_array_equal([backend.numpy(a), backend.numpy(b)], [3 * x, -x])
    a, v = backend.array(np.ones((20, 3))), backend.array(np.ones(3))
    TOTAL(a, v=v, out=(a, v))
    assert (backend.numpy(a)[:, 0].tolist(), backend.numpy(v).tolist()) == (list(range(2, 22)), [21] * 3)


def test_out_may_be_complex(device_backend):
    out = device_backend.array(np.full(3, 1j))
    assert device_backend.numpy(AXPY(device_backend.array(np.float32([1, 2, 3])), 1, out=out)).tolist() == [
        3,
        5,
        7,
    ]


def test_refused_calls_leave_out_untouched():
    x, out = np.ones(3), np.zeros(3)
    for call, error, message in [
        (lambda: AXPY(x, np.ones(4), out=out), ValueError, r"'y' has \(4,?\) against \(3,?\)"),
        (lambda: BOTH(x, x, out=(out, np.zeros(4))), ValueError, "result 1 must have shape"),
        (lambda: BOTH(x, x, out=(out, np.zeros(3, int))), TypeError, "cannot be cast"),
        (lambda: BOTH(x, x, out=(out, out)), ValueError, "share memory"),
        (lambda: BOTH(x, x, out=out), ValueError, "a tuple of 2 arrays"),
        (lambda: AXPY(x, x, out=np.broadcast_to(out, 3)), ValueError, "read-only"),
        (lambda: AXPY(x, out=out), TypeError, "'y' needs a value"),
        (lambda: AXPY(x, x, x=x), TypeError, "'x' is given twice"),
        (lambda: AXPY(x, None), TypeError, "'y' must be an array or a real number"),
        (lambda: AXPY(x, "1"), TypeError, "y: it must be an array"),
        (lambda: AXPY(x, 10**400), ValueError, "beyond the range"),
        (lambda: AXPY(*[np.broadcast_to(1.0, s) for s in [(2**29, 1), 2**29]]), MemoryError, "elementwise"),
        (lambda: LIF(x, tau=2), TypeError, "scan: 'threshold' needs a value"),
        (lambda: LIF(x, 2, 1), TypeError, "positional"),
        (lambda: LIF(x, tau=2, threshold=1, w=0), TypeError, "'w' is no argument"),
        (lambda: LIF(x, tau=2j * x, threshold=1), TypeError, "'tau' has type complex128"),
        (lambda: TOTAL(1.0), ValueError, "needs a time axis"),
        (
            lambda: tolva.scan("y = a + b;", "a b", outputs="y")(x, np.ones(4)),
            ValueError,
            "equally many steps",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert not out.any()


def test_if_neuron_in_float16(backend):
    spikes, _ = IF(backend.array(np.full((4, 3), 0.5, "float16")))
    assert backend.numpy(spikes).T.tolist() == [[0, 1, 0, 1]] * 3


def test_a_float32_parameter_sums_float16_elements(device_backend):
    x, a = np.ones(131072, "float16"), np.array(1, "float32")
    assert (
        elementwise_gradients(tolva.elementwise("y = a * x;", "x a", "y"), device_backend, [x, a], [x])[1]
        == 131072
    )
    x = x.reshape(4, -1)
    assert (
        scan_gradients(tolva.scan("y = a * x;", "x", "a", outputs="y"), device_backend, [x, a], [x])[1][1]
        == 131072
    )


def test_the_gradient_of_a_product(device_backend):
    kernel = tolva.scan("v = v * a;", inputs=["a"], state=["v"])
    assert scan_gradients(kernel, device_backend, [np.full(3, 2.0), 1.0], [np.array(1.0)])[1][0].tolist() == [
        4,
        4,
        4,
    ]


def test_a_sequence_in_pieces_gives_the_same_bits(device_backend, rng):
    x = random_array(rng, (70, 33), "bfloat16") + numpy_dtype("bfloat16").type(1)
    whole, end = LIF(device_backend.array(x), tau=3.0, threshold=1.0)
    first, v = LIF(device_backend.array(x[:5]), tau=3.0, threshold=1.0)
    second, v = LIF(device_backend.array(x[5:]), tau=3.0, threshold=1.0, v=v)
    np.testing.assert_array_equal(
        np.concatenate([*map(device_backend.numpy, (first, second))]), device_backend.numpy(whole)
    )
    np.testing.assert_array_equal(device_backend.numpy(v), device_backend.numpy(end))


def test_new_lengths_and_scalars_do_not_compile(device_backend):
    if not device_backend.is_gpu:
        pytest.skip("the CPU compiles nothing")
    counts = []
    for steps, tau in [(65, 2.0), (66, 3.0), (67, 2.5)]:
        x = np.ones((steps, 48), "float32")
        scan_gradients(LIF, device_backend, [x, tau, 1.0, 0.0], [x, None])
        SWISH(device_backend.array(x), tau)
        counts.append(cuda.compile_count())
    assert len(set(counts)) == 1


def test_many_operands(device_backend):
    names = [f"x{index}" for index in range(150)]
    kernel = tolva.elementwise(f"y = {' + '.join(names)};", names, ["y"])
    assert device_backend.numpy(kernel(*[device_backend.array(np.ones(5))] * 150)).tolist() == [150] * 5


@uses_threads
def test_threads_share_a_kernel(device_backend):
    def total(value):
        return device_backend.numpy(TOTAL(device_backend.array(np.full((20, 500), float(value))))[1])

    with ThreadPoolExecutor(8) as pool:
        assert [set(final) for final in pool.map(total, range(24))] == [{20 * value} for value in range(24)]


def test_results_do_not_depend_on_the_thread_count(rng):
    x, before, runs = random_array(rng, (20, 50000), "float32"), tolva.get_num_threads(), []
    try:
        for threads in (1, 3):
            tolva.set_num_threads(threads)
            runs.append(scan_gradients(LIF, Backend(), [x, np.float32([2]), 1.0, 0.0], [x, None])[1])
    finally:
        tolva.set_num_threads(before)
    for one, three in zip(*runs, strict=True):
        np.testing.assert_array_equal(one, three)


def test_epilogues_keep_the_shape_and_type_of_the_result():
    def applied(epilogue):
        return tolva.einsum("i->i", np.float16([-1, 0, 2]), epilogue=epilogue)

    np.testing.assert_array_equal(applied("relu"), np.float16([0, 0, 2]), strict=True)
    np.testing.assert_array_equal(applied(AXPY.bind(y=np.ones(3))), np.float16([-1, 1, 5]), strict=True)
    for epilogue, message in [
        ("tanh", "'relu', 'gelu', 'silu'"),
        (AXPY, "bind"),
        (AXPY.bind(10**400), "beyond the range"),
        (AXPY.bind(np.ones((2, 3))), "broadcast"),
    ]:
        with pytest.raises(ValueError, match=message):
            applied(epilogue)


def test_kernels_compile(compile_check):
    def calls():
        for shape, dtype in [((4, 2**24), "bfloat16"), ((32, 2**21), "float32"), ((4096, 1024), "float16")]:
            x = compile_check.empty(shape, dtype)
            scan_passes(x, compile_check.empty((), "float32"))
        extremes = tolva.elementwise("y = clamp(erf(x), 1e-300, 1e300) + pow(x, a);", "x a", "y")
        extremes(compile_check.empty((2**31 + 1,), "float16"), 2)
        source = (
            "y = max(atan2(tan(x), a) + sinh(x) * cosh(x) + exp2(x) * log2(step()) + isnan(x), -INFINITY);"
        )
        x = compile_check.empty((17, 2**20), "float32")
        both_passes(tolva.scan(source, "x", "a", "", "y"), "float32", [x, 2.0], [x], [True, False])
        slopes = tolva.scan("y = zero_absorbs(tanh(clamp_finite(x)) * pow(x, a));", "x", "a", "", "y")
        x = compile_check.empty((17, 2**20), "float64")
        both_passes(slopes, "float64", [x, 2.0], [x], [True, False])

    def scan_passes(x, threshold):
        both_passes(LIF, x.dtype.name, [x, 2.0, threshold, 0.0], [x, None], [True, False, True, False])

    compile_check(calls)


def test_comparisons_after_a_long_chain_compile(compile_check):
    """Some 3^40 paths lead to each comparison's operands, and NVRTC must not walk them."""
    chain = "y = x;" + "y = y * y + y * a; if (y > a) y *= a;" * 40
    ends = "y = min(y, x) + atan2(y, x) + sign(y) + (y && x) + (y || x) + !y + (y == x) + (y <= x);"
    x = compile_check.empty((17, 64), "float32")
    kernel = tolva.scan(chain + ends, "x", "a", "", "y")
    compile_check(lambda: both_passes(kernel, "float32", [x, 2.0], [x], [True, False]))


def test_results_may_interleave_but_not_overlap():
    x, y, memory = np.arange(4.0), np.ones(4), np.zeros(8)
    with pytest.raises(ValueError, match="share memory"):
        BOTH(x, y, out=(memory[:4], memory[2:6]))
    assert not memory.any()
    BOTH(x, y, out=(memory[::2], memory[1::2]))
    assert memory.reshape(4, 2).T.tolist() == [result.tolist() for result in BOTH(x, y)]


def test_numpy_scalars_promote_as_in_numpy():
    for x, y in itertools.product([np.float32(2), np.float16(2), np.ones(2, np.float16), 2.0], repeat=2):
        # NumPy 2's rule, which NumPy 1 does not apply to scalars.
        typed = [value.dtype for value in (x, y) if hasattr(value, "dtype")] or [np.float64]
        assert AXPY(x, y).dtype == np.result_type(*typed)
