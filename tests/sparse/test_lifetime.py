"""Where a matrix's GPU memory comes from and when it goes back, and calls that are cut short."""

import contextlib
import gc
import threading

import numpy as np
import pytest
import scipy.sparse

import standin
from backends import StandIn, get_backend
from robustness.interrupts import seconds_to_stop
from sparse_cases import assert_close, random_case
from standin import arrays
from tolva import _core, sparse


@pytest.fixture
def stand_in(architecture, monkeypatch):
    """The backend, and a function that gives the bytes in use once dead matrices have let go."""
    if architecture != "sm_90a":
        pytest.skip("memory is the same on each")
    monkeypatch.setattr(arrays.LIBRARY, "stream", 0)
    backend = StandIn()

    def bytes_in_use():
        gc.collect()
        sparse.csr(backend.array(np.ones(1, np.float32)), [0], [0, 1], (1, 1))
        return standin.counters().allocated_bytes

    return backend, bytes_in_use


def test_indices_come_from_the_librarys_allocator(rng, stand_in, monkeypatch):
    backend, bytes_in_use = stand_in
    before = bytes_in_use()
    a, x = random_case(rng, (40, 30)).matrix(backend), backend.array(np.ones(40, np.float32))

    def refuse(shape, dtype, device):
        if dtype == "uint8":
            raise MemoryError("the library is full")
        return arrays.empty(shape, dtype, device)

    with monkeypatch.context() as patch:
        patch.setattr(arrays.LIBRARY, "empty", refuse)
        with pytest.raises(MemoryError, match="the library is full"):
            random_case(rng, (40, 30)).matrix(backend)
        with pytest.raises(MemoryError, match="the library is full"):
            x @ a
    x @ a
    del a, x
    assert standin.counters().allocated_bytes == before


def test_a_graph_keeps_the_indices_that_it_reads(rng, stand_in):
    backend, bytes_in_use = stand_in
    case = random_case(rng, (40, 30))
    data, x = backend.array(case.data), backend.array(np.ones(30, np.float32))
    before = bytes_in_use()
    a = sparse.csr(data, case.indices.tolist(), case.indptr.tolist(), case.shape)
    with_matrix = bytes_in_use()
    arrays.LIBRARY.stream = standin.CAPTURING_STREAM
    a @ x
    with pytest.raises(RuntimeError, match="while a CUDA graph is being captured"):
        case.matrix(backend)
    del a
    with pytest.raises(RuntimeError, match="int32 needs checked indices"):
        random_case(rng, (4, 3), dtype="int32").uninspected(backend).to_dense()
    arrays.LIBRARY.stream = 0
    assert bytes_in_use() == with_matrix > before
    standin.library().standin_destroy_graph()
    assert bytes_in_use() == before


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch-cuda", "cupy", "jax-cuda"])
def test_the_framework_counts_the_indices(rng, name):
    backend = get_backend(name)
    case = random_case(rng, (2000, 2000))
    given, x = case.arrays(backend), backend.array(np.ones(2000, np.float32))

    def bytes_in_use():
        if name == "jax-cuda":
            return x.device.memory_stats()["bytes_in_use"]
        if name == "cupy":
            return backend.cupy.get_default_memory_pool().used_bytes()
        return pytest.importorskip("torch").cuda.memory_allocated()

    gc.collect()
    sparse.csr(*given, case.shape)
    before = bytes_in_use()
    a = sparse.csr(*given, case.shape)
    assert bytes_in_use() - before >= case.indices.nbytes
    assert_close(backend, x @ a, case.dense().sum(0), "float32")
    assert bytes_in_use() - before >= 3 * case.indices.nbytes
    del a
    if name == "jax-cuda":  # What another stream has read goes back when the next matrix is made.
        sparse.csr(x[:1], [0], [0, 1], (1, 1))
    assert bytes_in_use() - before < case.indices.nbytes


@contextlib.contextmanager
def capturing(name):
    """Gives a list that ends up with a function that replays the graph."""
    replay = []
    if name == "torch-cuda":
        torch = pytest.importorskip("torch")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield replay
        replay.append(graph.replay)
    else:
        # The default stream waits for this kind of stream, and not for torch's.
        with get_backend(name).cupy.cuda.Stream() as stream:
            stream.begin_capture()
            yield replay
            replay.append(stream.end_capture().launch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["torch-cuda", "cupy"])
def test_dropping_matrices_during_a_capture(rng, name):
    backend = get_backend(name)
    case = random_case(rng, (300, 200))
    given = case.arrays(backend)
    x, out = backend.array(np.ones(200, np.float32)), backend.array(np.zeros(300, np.float32))
    used, unused = sparse.csr(*given, case.shape), case.matrix(backend)
    # This is the kind that C and C++ make.
    in_own_pool = _core.sparse.Structure(
        case.data.shape, *map(sparse._pattern.view_of, given[1:]), case.shape, (0, None)
    )
    used @ x
    with capturing(name) as replay:
        del unused, in_own_pool
        sparse.matmul(used, x, out=out)
        del used
    others = [random_case(rng, (300, 200), lengths=np.diff(case.indptr)).matrix(backend) for _ in range(4)]
    replay[0]()
    assert_close(backend, out, case.dense().sum(1), "float32")
    del others


@pytest.mark.gpu
def test_the_transpose_is_first_needed_while_torch_warms_up_a_graph(rng):
    torch, backend = pytest.importorskip("torch"), get_backend("torch-cuda")
    case = random_case(rng, (300, 200))
    a = case.matrix(backend)
    step = torch.compile(lambda x: sparse.linear(x, a.T), backend="cudagraphs", fullgraph=True)
    for scale in range(1, 5):
        torch.compiler.cudagraph_mark_step_begin()
        result = step(torch.full((300,), float(scale), device="cuda"))
        assert_close(backend, result, scale * case.dense().sum(0), "float32")


def even_rows(rows, length, block=(), dtype="float32"):
    height, width = block or (1, 1)
    data, indices = np.ones((rows * length, *block), dtype), np.zeros(rows * length, np.int32)
    return (sparse.bsr if block else sparse.csr)(
        data, indices, np.arange(rows + 1) * length, (rows * height, width)
    )


@pytest.mark.parametrize(
    ("rows", "length", "block"), [(1, 1 << 21, ()), (1 << 12, 1 << 9, ()), (1, 1, (2, 1 << 20))]
)
def test_ctrl_c_stops_a_product(rows, length, block):
    a = even_rows(rows, length, block)
    x = np.broadcast_to(np.float32(1), (a.shape[1], 1 << 14))
    assert seconds_to_stop(lambda: a @ x, after=0.05) < 0.5
    assert (a @ x[:, 0] == a.nnz / a.shape[0]).all()


@pytest.mark.parametrize(("length", "block", "depth"), [(1 << 22, (), 1 << 12), (1, (2048, 2048), 1 << 12)])
def test_ctrl_c_stops_an_sddmm(length, block, depth):
    a = even_rows(1, length, block, "complex64")
    x = np.broadcast_to(np.ones(depth, np.complex64), (a.shape[0], depth))
    assert seconds_to_stop(lambda: sparse.sddmm(a, x, x.T), after=0.05) < 0.5


def test_ctrl_c_stops_making_a_matrix():
    count = 1 << 29
    data, indices = (np.broadcast_to(zero, count) for zero in (np.float32(0), np.int32(0)))
    assert seconds_to_stop(lambda: sparse.csr(data, indices, [0, count], (1, 1)), after=0.02) < 0.5


def test_ctrl_c_stops_a_transposition_which_can_then_be_done_again(rng):
    count = 1 << 23
    indices = rng.integers(0, count, count, np.int32)
    a = sparse.csr(np.ones(count, np.float32), indices, [0, count], (1, count))
    x = np.ones(1, np.float32)
    assert seconds_to_stop(lambda: x @ a, after=0.01) < 0.5
    assert (x @ a)[indices[0]] == np.count_nonzero(indices == indices[0])


def test_ctrl_c_stops_a_conversion(rng):
    dense = np.broadcast_to(np.float32(0), (1 << 16, 1 << 16))
    assert seconds_to_stop(lambda: sparse.matrix(dense), after=0.05) < 0.5
    rows, columns = rng.integers(0, 1 << 22, (2, 1 << 22), np.int32)
    source = scipy.sparse.coo_array((np.ones(len(rows), np.float32), (rows >> 20, columns)))
    before = set(threading.enumerate())
    assert seconds_to_stop(lambda: sparse.matrix(source), after=0.05) < 0.5
    for thread in set(threading.enumerate()) - before:
        thread.join()
