"""Each family on tensors of more than 2^31 elements, which are zero but for a few marked rows."""

import numpy as np
import pytest

import tolva
from backends import too_large_for_racecheck
from tolva import linalg, sparse

torch = pytest.importorskip("torch")

ROWS, COLUMNS = 2**25 + 2**10, 64
#: The first and the last row, and those on both sides of element 2^31.
MARKED = [0, 2**25 - 1, 2**25, ROWS - 1]
MARKS = (torch.arange(4 * COLUMNS) % 7 + torch.arange(4).repeat_interleave(COLUMNS) + 1).view(4, COLUMNS)


def marked_on_cpu(dtype):
    # Pages that are only read take no memory.
    x = torch.from_numpy(np.zeros((ROWS, COLUMNS), dtype))
    x[MARKED] = MARKS.to(x)
    return x


@pytest.fixture
def x(torch_device, reserve_gpu):
    if torch_device == "cpu":
        yield marked_on_cpu(np.float16)
        return
    reserve_gpu(12)
    x = torch.zeros(ROWS, COLUMNS, dtype=torch.float16, device=torch_device)
    x[MARKED] = MARKS.to(x)
    yield x
    x.set_()  # pytest still holds the tensor.


def assert_marked(result, expected, rows=MARKED):
    """The result has these rows, and is zero elsewhere."""
    torch.testing.assert_close(result[rows].cpu(), expected.to(result.dtype))
    result[rows] = 0
    memory = result.as_strided([result.numel()], [1]).view(torch.int64)
    is_zero = not (memory.any() if memory.is_cuda else memory.numpy().any())
    assert is_zero


@too_large_for_racecheck
def test_einsum(x):
    assert tolva.einsum("ij->j", x).tolist() == MARKS.sum(0).tolist()
    weights = torch.eye(COLUMNS, 4).to(x)
    assert_marked(tolva.einsum("ik,kj->ji", x, weights).T, MARKS[:, :4])
    assert_marked(tolva.transpose(x).T, MARKS)


def test_kernels(x):
    assert_marked(tolva.elementwise("y = a * x;", "x a", "y")(x, 2.0), 2 * MARKS)
    final = tolva.scan("v += x;", "x", state="v")(x.view(-1, 2**10, COLUMNS))
    assert_marked(final, MARKS[:2] + MARKS[2:], [0, 2**10 - 1])


@too_large_for_racecheck
def test_linalg(x):
    expected = torch.linalg.svdvals(MARKS.view(4, 16, 4).double())
    values = linalg.svdvals(x.view(ROWS, 16, 4))
    torch.testing.assert_close(values[MARKED].cpu().double(), expected, rtol=1e-3, atol=1e-3)
    assert_marked(values, values[MARKED].cpu())


def test_sparse(x):
    def indices(values):
        return torch.as_tensor(values, dtype=torch.int32, device=x.device)

    picks = sparse.csr(x.new_ones(4), indices(MARKED), indices(range(5)), (4, ROWS))
    assert (picks @ x).tolist() == MARKS.tolist()
    assert_marked(picks.T @ MARKS.to(x), MARKS)
    # As many stored values, in one column of blocks. A CPU would make a float32 copy of half values.
    x = x if x.is_cuda else marked_on_cpu(np.float32)
    count = ROWS // 64
    indptr = indices(torch.arange(count + 1))
    blocks = sparse.bsr(x.view(count, 64, COLUMNS), indices(torch.zeros(count)), indptr, x.shape)
    assert_marked(blocks @ x.new_ones(COLUMNS), MARKS.sum(1))
