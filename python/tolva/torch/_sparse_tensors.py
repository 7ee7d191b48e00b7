"""To and from torch's own sparse layouts."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolva._arrays import Array
from tolva._arrays.torch import TORCH
from tolva.sparse._pattern import owner_of
from tolva.sparse._sources import add_up, distinct


def compressed_arrays(operation: str, source: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    """Data, indices and indptr, and whether they are those of the transpose. Nothing is checked."""
    # torch.func cannot wrap a compressed tensor, as it would for each of these calls.
    is_constant = not torch._C._functorch.is_functorch_wrapped_tensor(source)
    with torch._C._DisableFuncTorch() if is_constant else contextlib.nullcontext():
        values, indices, indptr, by_columns = _compressed_arrays(operation, source)
        # The compiler fails on a view of a sparse tensor. A detached one shares the memory and is no view.
        if is_constant and not values.requires_grad:
            values = values.detach()
    return values, indices, indptr, by_columns


def _compressed_arrays(operation: str, source: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
    if source.ndim != 2 or source.dense_dim() != 0:
        raise ValueError(
            f"{operation}: a sparse tensor must have two sparse axes and no others, but has shape "
            f"{tuple(source.shape)} with {source.dense_dim()} dense axes"
        )
    if source.layout in (torch.sparse_csr, torch.sparse_bsr):
        return source.values(), source.col_indices(), source.crow_indices(), False
    if source.layout in (torch.sparse_csc, torch.sparse_bsc):
        values = source.values()
        return values if values.ndim == 1 else values.mT, source.row_indices(), source.ccol_indices(), True
    if source.layout is not torch.sparse_coo:
        raise TypeError(f"{operation}: tensors of layout {source.layout} are not supported")
    if source.requires_grad:
        source = source.coalesce()
    (rows, columns), values = source._indices(), source.values() if source.requires_grad else source._values()
    # A row outside the matrix leaves indptr starting or ending wrong, which is caught like any fault.
    rows, order = rows.sort(stable=True)
    indptr = torch.searchsorted(rows, torch.arange(source.shape[0] + 1, device=rows.device))
    return values[order], columns[order], indptr, False


def to_sparse_tensor(data: Array, indices: Array, indptr: Array, shape: tuple[int, int]) -> Any:
    library = owner_of(data)
    device = library.device(data)
    values = data if library is TORCH else TORCH.from_numpy(np.array(library.to_numpy(data)), device)
    indices, indptr = library.to_numpy(indices), library.to_numpy(indptr)
    rows, columns, places = distinct(np.repeat(np.arange(len(indptr) - 1), np.diff(indptr)), indices)
    summed = add_up(values, places, len(rows))
    dtype = np.promote_types(indices.dtype, indptr.dtype)
    starts = np.searchsorted(rows, np.arange(len(indptr)))
    arrays = [TORCH.from_numpy(array.astype(dtype), device) for array in (starts, columns)]
    layout = torch.sparse_csr if values.ndim == 1 else torch.sparse_bsr
    return torch.sparse_compressed_tensor(*arrays, summed, shape, layout=layout, check_invariants=False)
