"""The operations. Each takes a Matrix, or a sparse matrix of SciPy, torch or CuPy as it is."""

from typing import Any

import tolva
from tolva._arrays import Array, gather, is_compiling, library_of
from tolva.sparse import _dispatch
from tolva.sparse._matrix import Matrix
from tolva.sparse._pattern import owner_of
from tolva.sparse._sources import as_sparse


def matmul(a: Any, b: Any, bias: Array = None, epilogue: Any = None, out: Array = None) -> Array:
    """epilogue(a @ b + bias), where exactly one of `a` and `b` is sparse.

    The other is a vector, a matrix or a batch of matrices. The bias broadcasts against the result.
    """
    sparse, x, on_left = one_sparse("matmul", a, b)
    return apply("matmul", sparse if on_left else sparse.T, x, -2 if on_left else -1, bias, epilogue, out)


def linear(x: Any, w: Any, bias: Array = None, epilogue: Any = None) -> Array:
    """epilogue(x @ w.T + bias), where exactly one of `x` and `w` is sparse."""
    sparse, dense, on_left = one_sparse("linear", x, w)
    if not on_left:
        return apply("linear", sparse, dense, -1, bias, epilogue)
    dense = as_array("linear", dense, sparse)
    if len(dense.shape) not in (1, 2) or dense.shape[-1] != sparse.shape[1]:
        raise ValueError(
            f"linear: the dense weight must have shape (n, {sparse.shape[1]}) but has {tuple(dense.shape)}"
        )
    return apply("linear", sparse, transposed(dense) if len(dense.shape) == 2 else dense, 0, bias, epilogue)


def conv2d(x: Array, w: Any, layout: str = "NCHW", bias: Array = None, epilogue: Any = None) -> Array:
    """The 1x1 convolution with a sparse weight of shape [output channels, input channels].

    `layout` is "NCHW" or "NHWC", for the input and the result. The bias has one value per output channel.
    """
    weight = sparse_operand("conv2d", w)
    if layout not in ("NCHW", "NHWC"):
        raise ValueError(f'conv2d: the layout must be "NCHW" or "NHWC" but is {layout!r}')
    x = as_array("conv2d", x, weight)
    if len(x.shape) not in (3, 4):
        raise ValueError(
            f"conv2d: the input must have four axes, or three without a batch, but has shape {tuple(x.shape)}"
        )
    bias = along_axis("conv2d", bias, weight, 2 if layout == "NCHW" else 0)
    return apply("conv2d", weight, x, -3 if layout == "NCHW" else -1, bias, epilogue)


def add(dense: Array, a: Any) -> Array:
    """dense + a as a dense array. `dense` broadcasts to the shape of `a`."""
    sparse, dense, _ = one_sparse("add", dense, a)
    return _dispatch.add("add", sparse._pattern, sparse._data_beside(dense), dense)


def transpose(a: Any) -> Matrix:
    """The transpose, which shares the values of `a`."""
    return sparse_operand("transpose", a).T


def sddmm(a: Any, x: Array, y: Array) -> Matrix:
    """x @ y at each stored entry of `a`, whose own values play no part."""
    sparse = sparse_operand("sddmm", a)
    if x is None or y is None:
        raise TypeError("sddmm: x and y must be arrays, not None")
    data = _dispatch.sample(sparse._pattern, sparse._data_beside(x), x, y)
    return Matrix(sparse._pattern if is_compiling() else sparse._pattern.windowed_for(owner_of(data)), data)


def contract(a: Any, x: Array, axis: int) -> Array:
    """`a` applied to one axis of `x`, which the rows of `a` replace."""
    return apply("einsum", sparse_operand("einsum", a), x, axis)


def apply(
    operation: str,
    a: Matrix,
    x: Array,
    axis: int,
    bias: Array = None,
    epilogue: Any = None,
    out: Array = None,
) -> Array:
    return _dispatch.multiply(operation, a._pattern, a._data_beside(x), x, axis, bias, epilogue, out)


def sparse_operand(operation: str, value: Any) -> Matrix:
    sparse = as_sparse(operation, value)
    if sparse is None:
        raise TypeError(f"{operation}: the matrix must be sparse but is this {type(value).__name__}")
    return sparse


def one_sparse(operation: str, first: Any, second: Any) -> tuple[Matrix, Array, bool]:
    """The sparse operand, the dense one, and whether the sparse one comes first."""
    left, right = as_sparse(operation, first), as_sparse(operation, second)
    if first is None or second is None:
        raise TypeError(f"{operation}: an operand must be an array or a sparse matrix, not None")
    if left is not None and right is None:
        return left, second, True
    if left is None and right is not None:
        return right, first, False
    found = "neither is" if left is None else "both are"
    raise TypeError(f"{operation}: exactly one operand must be sparse, but {found}")


def as_array(operation: str, value: Any, beside: Matrix) -> Array:
    """Lists and numbers as the call would convert them."""
    if value is None:
        raise TypeError(f"{operation}: the dense operand must be an array, not None")
    if is_compiling() or library_of(value) is not None:
        return value
    return gather(operation, [beside._data, value], names=["the matrix", "the dense operand"]).operands[1]


def transposed(dense: Array) -> Array:
    """A view, except of TensorFlow's tensors, which have none."""
    return dense.T if is_compiling() or hasattr(dense, "T") else tolva.transpose(dense)


def along_axis(operation: str, bias: Array, a: Matrix, later_axes: int) -> Array:
    """A bias of one value per row of `a`, shaped for a result with so many axes after those rows."""
    if bias is None or isinstance(bias, (int, float, complex)):
        return bias
    bias = as_array(operation, bias, a)
    if len(bias.shape) == 0:
        return bias
    if tuple(bias.shape) != (a.shape[0],):
        raise ValueError(f"{operation}: the bias must have shape ({a.shape[0]},) but has {tuple(bias.shape)}")
    return bias[(slice(None), *[None] * later_axes)]
