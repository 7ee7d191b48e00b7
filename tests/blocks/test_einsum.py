import pickle
import time

import numpy as np
import pytest

import standin
import tolva
from backends import HAS_GPU, get_backend, random_array, random_view
from block_cases import assert_contraction, dense, moved, random_sections, random_tensor
from tolva import blocks
from tolva._arrays import numpy_dtype
from tolva._core import Op

EQUATIONS = [
    "ab,bc->ac",
    "abc,cd->abd",
    "abc,dcb->da",
    "zab,zbc->zca",
    "ab,ab->",
    "ab,ab->ba",
    "a,b->ab",
    "abc,cd->a",
    "aab,bc->ac",
    "abc->cab",
    "abc->b",
    "aa->",
    "ab,bc,cd->ad",
    "ab,bc,ca->",
    "ab,ac,ad->bcd",
    "ab,cd,bc,de,ef->fa",
    "ab,,cd->ac",
]
TYPES = ["float32", "float64", "complex64", "complex128"]


def operands_for(rng, equation, dtype="float64", share=0.6, **options):
    sections = {label: random_sections(rng, **options) for label in sorted(set(equation))}
    terms = equation.partition("->")[0].split(",")
    return [random_tensor(rng, [sections[label] for label in term], dtype, share) for term in terms]


def check(backend, equation, operands, dtype="float64", **options):
    result = tolva.einsum(equation, *(moved(x, backend) for x in operands), **options)
    assert isinstance(result, blocks.Tensor) != equation.endswith(">")
    assert backend.numpy(result.data if isinstance(result, blocks.Tensor) else result).dtype == numpy_dtype(
        dtype
    )
    assert_contraction(result, equation, operands, dtype, backend)
    return result


@pytest.mark.parametrize("equation", EQUATIONS)
def test_random_structures(device_backend, rng, equation):
    for dtype in TYPES * (1 if device_backend.is_slow else 3):
        check(device_backend, equation, operands_for(rng, equation, dtype), dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_matrix_products_of_several_tiles(device_backend, rng, dtype):
    long, short = {0: 70, 1: 13, 2: 1}, {0: 2, 1: 3}
    sections = {"a": long, "b": {0: 37, 1: 3}, "c": {0: 66, 1: 20}, "s": short, "t": short}
    for equation in ["ab,bc->ac", "ba,cb->ca", "asb,cbs->ac", "bsa,tbc->tasc", "sab,sbc->asc"]:
        terms = equation.partition("->")[0].split(",")
        operands = [random_tensor(rng, [sections[label] for label in term], dtype, 0.9) for term in terms]
        check(device_backend, equation, operands, dtype)


def test_tiles_on_each_architecture(standin_backend, rng):
    t = random_tensor(rng, [{0: 20, 1: 33}] * 2, share=1)
    check(standin_backend, "ab,bc->ac", [t, t])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_are_summed_in_float32(device_backend, rng, dtype):
    if not device_backend.supports(dtype):
        pytest.skip("the library lacks the type")
    check(device_backend, "ab,bc,cd->ad", operands_for(rng, "ab,bc,cd->ad", dtype, extents=(3, 9)), dtype)


def test_only_the_result_is_rounded_to_float16(backend):
    def filled(value, dtype="float16"):
        return moved(blocks.tensor({(0,): np.full(4, value, dtype)}), backend)

    large, small = filled(2.0**10), filled(2.0**-14)
    for result, expected in [
        (tolva.einsum("a,a->", large, large, alpha=2.0**-20), 4),
        (tolva.einsum("a,a->", small, small, alpha=2.0**28), 4),
        (tolva.einsum("a,->", small, 2.0**20), 256),
        (tolva.einsum("a,->", large, 2.0**-30), 2.0**-18),
        (tolva.einsum("a,a->", large, filled(2.0**-30, "float32"), dtype="float16"), 2.0**-18),
    ]:
        assert not isinstance(result, np.generic)
        np.testing.assert_array_equal(backend.numpy(result), np.float16(expected), strict=True)


def test_every_library(backend, rng):
    t, u = operands_for(rng, "abc,cd->", extents=(2, 3))
    check(backend, "abc,cd->abd", [t, u])
    check(backend, "abc,cd->", [t, random_array(rng, u.shape, "complex128")], "complex128")


@pytest.mark.parametrize("equation", ["ab,bc->ac", "abc,cb->a", "ab,bbc->ca", "ab,zb,za->z", "ab,cd->db"])
def test_dense_operands(device_backend, rng, equation):
    for _ in range(4):
        first, *others = operands_for(rng, equation)
        check(
            device_backend,
            equation,
            [first, *(random_view(rng, rng.standard_normal(x.shape)) for x in others)],
        )


def test_strided_and_broadcast_data(device_backend, rng):
    t, u = operands_for(rng, "abc,bcd->", extents=(4, 15))
    for step in (-1, 3, 0):
        pair = [
            x.with_data(np.lib.stride_tricks.as_strided(x.data, x.data.shape, [0]))
            if step == 0
            else x.with_data(rng.standard_normal(x.data.size * abs(step))[::step])
            for x in (t, u)
        ]
        check(device_backend, "abc,bcd->ad", pair)
        check(device_backend, "abc,bcd->", pair)


def test_other_forms_of_the_call(rng):
    t, u = operands_for(rng, "ab,bc->", extents=(2, 3))
    expected = dense(t) @ dense(u)
    for result in [
        tolva.einsum("ab,bc", t, u),
        tolva.einsum("...b,bc->...c", [t, u]),
        tolva.einsum(t, ["x", "y"], u, ["y", "z"]),
        tolva.einsum("ab,,bc", t, 0.5, u, alpha=2),
    ]:
        np.testing.assert_allclose(dense(result), expected, atol=1e-13)
    assert tolva.einsum("ab,bc", t, u, dtype="float32").dtype == np.float32
    diagonal = tolva.einsum("ab->aa", t)
    np.testing.assert_allclose(dense(diagonal), np.diag(dense(t).sum(1)), atol=1e-13)


def test_sections_are_matched_by_name():
    t = blocks.tensor({("up", "x"): np.ones((1, 2)), ("down", "y"): np.ones((1, 3))})
    u = blocks.tensor({("y",): np.full(3, 2.0), ("z",): np.full(7, np.nan)})
    result = tolva.einsum("ab,b->a", t, u)
    assert {key: block.tolist() for key, block in result.blocks.items()} == {("down",): [6.0]}
    assert result.sections == ({"down": 1, "up": 1},)


def test_no_pair_meets(device_backend):
    t, u = (moved(blocks.tensor({(name, name): np.ones((2, 2))}), device_backend) for name in (0, 1))
    assert not tolva.einsum("ab,bc->ac", t, u).blocks
    assert not tolva.einsum("ab,bc,cd->ad", t, u, t).blocks
    assert device_backend.numpy(tolva.einsum("ab,ab->", t, u)) == 0


def test_an_infinity_stays_in_its_pairs(device_backend):
    t = blocks.tensor({(0, 0): np.full((13, 13), np.inf), (1, 1): np.ones((13, 13))})
    result = dense(tolva.einsum("ab,bc->ac", *[moved(t, device_backend)] * 2), device_backend)
    np.testing.assert_array_equal(result, 13 * dense(t))


def test_long_sums_do_not_drift(device_backend, rng):
    count = 3000 if device_backend.is_slow else 30_000
    many = blocks.tensor({(i,): np.full(1 + i % 2, 0.1, np.float32) for i in range(count)})
    few = blocks.tensor({(i, 0): rng.random((5 * count + i, 13), np.float32) for i in range(2)})
    for equation, t in [("a,a->", many), ("ab,ab->b", few), ("ab,ac->bc", few)]:
        result = tolva.einsum(equation, *[moved(t, device_backend)] * 2)
        np.testing.assert_allclose(
            dense(result, device_backend), np.einsum(equation, *[dense(t)] * 2), rtol=2e-6
        )


def test_threads_share_large_blocks_and_results_repeat(rng):
    t = random_tensor(rng, [{0: 300, 1: 45}] * 2, share=1)
    before = tolva.get_num_threads()
    try:
        for threads in (1, 5):
            tolva.set_num_threads(threads)
            first, second = (tolva.einsum("ab,cb->ac", t, t) for _ in range(2))
            assert_contraction(first, "ab,cb->ac", [t, t])
            assert first.data.tobytes() == second.data.tobytes()
    finally:
        tolva.set_num_threads(before)


def test_planning_grows_with_the_pairs():
    def seconds(count):
        t = blocks.tensor({(i, i): np.full((1, 1), 2.0) for i in range(count)})
        start = time.process_time()
        assert tolva.einsum("ab,bc->ac", t, t).data.tolist() == [4.0] * count
        return time.process_time() - start

    assert seconds(100_000) < 40 * max(seconds(10_000), 0.05)


def test_the_dense_shape_costs_nothing():
    t = blocks.tensor({(0, 0, 0): np.ones((2, 2, 2))}, [{1: 10**15}] * 3)
    assert tolva.einsum("abc,cde->abde", t, t).data.tolist() == [2.0] * 16
    with pytest.raises(MemoryError, match="too large"):
        t.to_dense()


def test_the_order_counts_the_blocks_that_meet():
    full = blocks.tensor({(i, j): np.ones((4, 4)) for i in range(6) for j in range(6)})
    single = blocks.tensor({(0, 0): np.ones((4, 4))}, full.sections)
    for search in ("auto", "greedy", "optimal"):
        assert tolva.plan("ab,bc,cd->ad", full, full, single, optimize=search).path[0] == (1, 2)
        assert tolva.plan("ab,bc,cd->ad", single, full, full, optimize=search).path[0] == (0, 1)
    # Of the first product, only the column that the last factor meets is computed.
    assert tolva.plan("ab,bc,cd->ad", full, full, single, optimize=False).flops == (36 + 6) * 2 * 4**3


@pytest.mark.parametrize("optimize", ["greedy", "optimal", False, [(2, 0), (0, 1, 2)]])
def test_every_order_gives_the_result(rng, optimize):
    operands = operands_for(rng, "ab,bcd,ce,de->", extents=(2, 3))
    assert_contraction(
        tolva.einsum("ab,bcd,ce,de->a", *operands, optimize=optimize), "ab,bcd,ce,de->a", operands
    )


def test_a_long_chain(rng):
    t = random_tensor(rng, [{0: 2, 1: 3}] * 2, share=0.75) / 2
    result = tolva.einsum(*[x for i in range(60) for x in (t, [i, i + 1])])
    np.testing.assert_allclose(dense(result), np.linalg.matrix_power(dense(t), 60), rtol=1e-9, atol=1e-300)


def test_plans(rng):
    equation = "ab,bc,cd->ad"
    t, u, v = operands_for(rng, equation, share=1, extents=(2, 3))
    plan = pickle.loads(pickle.dumps(tolva.plan(equation, t, u, dense(v))))
    assert isinstance(plan, tolva.Plan)
    assert (plan.shape, plan.slices, len(plan.path)) == ((t.shape[0], v.shape[1]), 1, 2)
    assert plan.workspace_bytes > 0
    assert str(plan).count("pairs into") == 2
    assert equation in repr(plan)
    assert_contraction(plan(2 * t, u, dense(v), alpha=0.5), equation, [t, u, v])
    with pytest.raises(ValueError, match=r"nothing at block \(9, 9\) of operand 1 but got shape \(1, 1\)"):
        plan(t, u + blocks.tensor({(9, 9): np.ones((1, 1))}), dense(v))
    with pytest.raises(TypeError, match="float64 in operand 0 but got complex128"):
        plan(1j * t, u, dense(v))


def test_errors():
    t, u = blocks.tensor({(0, 1): np.ones((2, 3))}), blocks.tensor({(1, 5): np.ones((4, 3))})
    message = r"section 1 of label 'b' has extent 3 in block \(0, 1\) of operand 0 but 4 in block \(1, 5\) of"
    with pytest.raises(ValueError, match=message):
        tolva.einsum("ab,bc", t, u)
    with pytest.raises(ValueError, match="extent 1 in operand 1, but its sections add up to 3"):
        tolva.einsum("ab,b", t, np.ones(1))
    with pytest.raises(ValueError, match="operand 0"):
        tolva.einsum("abc", t)
    with pytest.raises(TypeError, match="must sort"):
        tolva.einsum("ab,b", t, blocks.tensor({("x",): np.ones(1)}))
    with pytest.raises(ValueError, match="the path must end with one tensor"):
        tolva.einsum("ab,ab,ab", t, t, t, optimize=[(0, 1)])
    with pytest.raises(TypeError, match="cannot be contracted in float64"):
        tolva.einsum("ab", 1j * t, dtype="float64")
    for option in [{"out": np.ones(())}, {"memory_limit": 1}, {"epilogue": "relu"}, {"strip_exponent": True}]:
        with pytest.raises(TypeError, match=f"{next(iter(option))} does not go with block tensors"):
            tolva.einsum("ab,ab", t, t, **option)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": [[[1, 4]], [[0, 4]]]}, "block 0 of term 0 must lie within 4 elements"),
        ({"blocks": [[[0, 4, 2**62]], [[0, 4]]]}, "must lie within"),
        ({"blocks": [[[0, 4, -1]], [[0, 4]]]}, "strides of 1 or more"),
        ({"blocks": [[[0]], [[0, 4]]]}, "must be an offset, 1 extents"),
        ({"blocks": [[[0, 3]], [[0, 4]]]}, "label 0 has extent 3 in meeting 0"),
        ({"meetings": [0, 1]}, "names block 1, which term 1 lacks"),
        ({"meetings": [0]}, "must name 2 blocks"),
        ({"sizes": [5, 4]}, "must have 5 elements"),
        ({"result": 2}, "no term 2"),
    ],
)
def test_the_operation_checks_its_fields(change, message):
    fields = {"terms": [[0], [0]], "sizes": [4, 4], "blocks": [[[0, 4]]] * 2, "meetings": [0, 0]}
    with pytest.raises(ValueError, match=message):
        Op("block_product", **fields | change).results([np.ones(4)])


def test_kernels_compile_without_spills(compile_check):
    tiles = blocks.tensor({(i, j): np.empty((20 + i, 20 + j)) for i in range(5) for j in range(5)})

    def calls():
        for dtype in TYPES:
            t = tiles.with_data(compile_check.empty(tiles.data.shape, dtype))
            tolva.einsum("ab,bc->ac", t, t)
            tolva.einsum("ab,ab->ab", t, t)

    compile_check(calls)


def test_launches_waits_and_captures(rng, monkeypatch):
    if HAS_GPU:
        pytest.skip("the stand-in counts them")
    backend, host = get_backend("stand-in"), random_tensor(rng, [dict(enumerate([13, 1, 2, 7, 11]))] * 2)
    t = moved(host, backend)

    def counts():
        before = standin.counters()
        result = tolva.einsum("ab,bc,cd->ad", t, t, t)
        after = standin.counters()
        assert_contraction(result, "ab,bc,cd->ad", [host] * 3, backend=backend)
        return after.launches - before.launches, after.waits - before.waits

    with monkeypatch.context() as patch:
        patch.setattr(backend.library, "stream", standin.CAPTURING_STREAM)
        assert counts() == (2, 0)
    counts()
    assert counts() == (2, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [True, False])
def test_cuda_graphs(torch, rng, is_warm):
    def on_gpu(t):
        return t.with_data(torch.from_numpy(t.data).cuda())

    small, host = (random_tensor(rng, [{0: n + is_warm, 1: 3}] * 2, share=1) for n in (20, 40))
    t = on_gpu(host)
    tolva.einsum("ab,bc->ac", *[t if is_warm else on_gpu(small)] * 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tolva.einsum("ab,bc->ac", t, t)
    for scale in (2, 4):
        t.data *= 2
        graph.replay()
        assert_contraction(result.with_data(result.data.cpu().numpy()), "ab,bc->ac", [scale * host] * 2)


@pytest.mark.gpu
def test_a_second_stream_finds_the_tables(torch, rng):
    host = random_tensor(rng, [{0: 47, 1: 5}] * 2, share=1)
    t, results = host.with_data(torch.from_numpy(host.data).cuda()), []
    torch.cuda.synchronize()
    for delay in (10**8, 0):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            results.append(tolva.einsum("ab,bc->ac", t, t))
    torch.cuda.synchronize()
    for result in results:
        assert_contraction(result.with_data(result.data.cpu().numpy()), "ab,bc->ac", [host] * 2)
