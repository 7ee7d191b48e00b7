"""TVM's GPU operators. They run on either device, and tolva's kernels gain nothing from the padding."""

import operator
from typing import Any

import numpy as np

from tolva import sparse
from tolva._arrays import Array
from tolva.compat.topi.nn import sparse_dense

__all__ = ["pad_sparse_matrix", "sparse_dense", "sparse_dense_padded"]


def pad_sparse_matrix(matrix: Any, blocksize: int) -> Any:
    """A SciPy BSR matrix of equal value whose block rows each hold a multiple of `blocksize` blocks.

    The added blocks are zeros that repeat their row's last index, so they touch nothing new of the dense
    operand.
    """
    import scipy.sparse

    if operator.index(blocksize) < 1:
        raise ValueError(f"pad_sparse_matrix: blocksize must be at least 1 but is {blocksize}")
    source = sparse.matrix(matrix).to_scipy()
    blocks = source.data if source.data.ndim == 3 else source.data[:, None, None]
    lengths = np.diff(source.indptr).astype(np.int64)
    padded = lengths + -lengths % blocksize
    indptr = np.concatenate([[0], np.cumsum(padded)])
    within = np.arange(indptr[-1]) - np.repeat(indptr[:-1], padded)
    last = np.repeat(lengths - 1, padded)
    origins = np.repeat(source.indptr[:-1], padded) + np.minimum(within, last)
    data = blocks[origins]
    data[within > last] = 0
    dtype = source.indptr.dtype if indptr[-1] < 2**31 else np.int64
    kind = scipy.sparse.bsr_array if isinstance(matrix, scipy.sparse.sparray) else scipy.sparse.bsr_matrix
    return kind((data, source.indices[origins].astype(dtype), indptr.astype(dtype)), shape=source.shape)


def sparse_dense_padded(
    dense_data: Array, sparse_data: Array, sparse_indices: Array, sparse_indptr: Array
) -> Array:
    """X @ W.T for the arrays of a padded matrix."""
    return sparse_dense(dense_data, sparse_data, sparse_indices, sparse_indptr)
