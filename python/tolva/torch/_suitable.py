"""The reasons for leaving one of torch's calls to torch. A function gives None if it finds none.

`tolva bench torch --suites accelerate` times both libraries on each side of the bounds.
"""

import functools
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from tolva._arrays.torch.state import PLAIN_TYPES

REFUSED = "torch may refuse these arguments"
_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")
_FULL_TYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_HALF_TYPES = (torch.float16, torch.bfloat16)
#: From this extent of the rows, the columns and the sum, BLAS takes nearly all the time. It comes sooner
#: where torch need not copy the operands.
_LARGE_PRODUCT, _LARGE_DIRECT_PRODUCT = 512, 32
_LARGEST_MATRIX = 128
#: On a CPU each matrix has a lane of a vector, so a few of them leave most of it idle.
_LEAST_CPU_BATCH = 16
#: The smallest batch in which QR, Cholesky and solves have been timed on a GPU.
_LEAST_GPU_SYSTEMS = 256
_top_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)  # torch 2.6 lacks it.


def against_tensors(tensors: Sequence[Any]) -> str | None:
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or tensor.layout is not torch.strided or tensor.is_nested:
            return "an operand is no ordinary tensor"
        if not (tensor.is_cpu or tensor.is_cuda) or tensor.device != tensors[0].device:
            return "the operands are not all on the CPU or on one CUDA device"
        if tensor.numel() == 0:
            return "an operand is empty"
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return "a tracer or a dispatch mode is active"
    return "it may be part of a checkpoint" if _may_be_run_twice() else None


def _may_be_run_twice() -> bool:
    """A checkpoint runs its function again in the backward pass, which `accelerate` does not reach.

    Both runs must save the same tensors and choose the same signs of vectors, or the gradients are wrong.
    """
    # The reentrant kind makes its first run in the forward of a Function, which turns forward mode off.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or torch._C._current_graph_task_id() != -1 or _has_saved_tensor_hooks()


def _has_saved_tensor_hooks() -> bool:
    if _top_hooks is not None:
        return _top_hooks(True) is not None
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def against_types(tensors: Sequence[Tensor], is_lowered_whole: bool) -> str | None:
    """`is_lowered_whole` says whether autocast on a GPU casts all operands of torch's function."""
    dtypes, on_gpu = {tensor.dtype for tensor in tensors}, tensors[0].is_cuda
    if torch.is_autocast_enabled(tensors[0].device.type):
        is_alike = dtypes <= {torch.float32, *_HALF_TYPES} and all(tensor.ndim for tensor in tensors)
        return None if on_gpu and is_lowered_whole and is_alike else "autocast has rules of its own here"
    if len(dtypes) > 1:
        return "the operands have different types"
    if (dtype := dtypes.pop()) in _HALF_TYPES:
        return None if on_gpu else "torch may have faster instructions for half types on this CPU"
    return None if dtype in _FULL_TYPES else f"torch has rules of its own for {dtype}"


@functools.lru_cache(maxsize=1024)
def against_contraction(equation: str, shapes: tuple[Sequence[int], ...]) -> str | None:
    """tolva's grammar is the wider one. What it refuses by itself is not looked for here."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    is_split = equation.count("...") != (inputs + output).count("...") or arrow not in equation
    terms = inputs.split(",")
    if is_split or not _EQUATION.fullmatch(inputs + arrow + output) or len(terms) != len(shapes):
        return REFUSED
    # An ellipsis becomes labels that count from its end.
    spelt = [_spelt(term, len(shape)) for term, shape in zip(terms, shapes, strict=True)]
    if any(len(labels) != len(shape) for labels, shape in zip(spelt, shapes, strict=True)):
        return REFUSED
    modes = [set(zip(labels, shape, strict=True)) for labels, shape in zip(spelt, shapes, strict=True)]
    letters = output.replace("...", "")
    if len(set(letters)) < len(letters) or any(len(own) > len(dict(own)) for own in modes):
        return REFUSED
    if len(terms) == 1:
        return "with one operand, torch gives a view or a sum"
    if len(terms) > 2:
        return None
    kept: set[Any] = set(letters if arrow else (label for label in inputs if inputs.count(label) == 1))
    if "..." in output or not arrow:
        kept |= {label for labels in spelt for label in labels if isinstance(label, int)}
    left, right = [
        [mode for mode in zip(*pair, strict=True) if mode[1] > 1] for pair in zip(spelt, shapes, strict=True)
    ]
    return _against_pair(left, right, kept)


def _spelt(term: str, rank: int) -> list[Any]:
    before, dots, after = term.partition("...")
    return [*before, *range(rank - len(before + after) if dots else 0, 0, -1), *after]


def _against_pair(left: list[Any], right: list[Any], kept: set[Any]) -> str | None:
    """The operands are lists of a label and its extent."""

    def role(mode: Any) -> str:
        if mode in left and mode in right:
            return "batch" if mode[0] in kept else "sum"
        return ("rows" if mode in left else "columns") if mode[0] in kept else "alone"

    rows, columns, summed = (
        math.prod(mode[1] for mode in {*left, *right} if role(mode) == own)
        for own in ("rows", "columns", "sum")
    )
    if summed == 1:
        return "there is no matrix product, and torch multiplies in one pass"
    runs = [[name for name, _ in itertools.groupby(map(role, modes))] for modes in (left, right)]
    is_direct = all(len(set(run)) == len(run) and "batch" not in run[1:] for run in runs)
    if min(rows, columns, summed) >= (_LARGE_DIRECT_PRODUCT if is_direct else _LARGE_PRODUCT):
        return "it is a large matrix product, for which torch calls BLAS"
    return None


def equation_of_tensordot(a: Tensor, b: Tensor, dims: Any) -> str | None:
    """None unless the axes are plainly valid, and need no broadcasting."""
    if type(dims) is int and 0 <= dims <= min(a.ndim, b.ndim):
        dims = [*range(a.ndim - dims, a.ndim)], [*range(dims)]
    if type(dims) not in (list, tuple) or len(dims) != 2 or a.ndim + b.ndim > len(string.ascii_letters):
        return None
    if any(type(axes) not in (list, tuple) or len(axes) != len(dims[0]) for axes in dims):
        return None
    left, right = string.ascii_letters[: a.ndim], [*string.ascii_letters[a.ndim : a.ndim + b.ndim]]
    for i, j in zip(*dims, strict=True):
        if not (type(i) is type(j) is int and -a.ndim <= i < a.ndim and -b.ndim <= j < b.ndim):
            return None
        if a.shape[i] != b.shape[j] or left[i] in right or right[j] in left:
            return None
        right[j] = left[i]
    output = [label for label in (*left, *right) if (label in left) != (label in right)]
    return f"{left},{''.join(right)}->{''.join(output)}"


def against_decomposition(a: Tensor, must_be_square: bool) -> str | None:
    if a.dtype not in _FULL_TYPES or a.ndim < 2 or (must_be_square and a.shape[-1] != a.shape[-2]):
        return REFUSED
    if max(a.shape[-2:]) > _LARGEST_MATRIX:
        return f"a side is longer than {_LARGEST_MATRIX}"
    if a.is_cpu and math.prod(a.shape[:-2]) < _LEAST_CPU_BATCH:
        return f"there are fewer than {_LEAST_CPU_BATCH} matrices"
    return None


def against_elimination(name: str, operands: Sequence[Tensor]) -> str | None:
    a, b = operands[0], operands[-1]
    takes_vectors = name == "solve"
    if b.dtype != a.dtype or (b.ndim < 2 and not takes_vectors) or torch.is_autocast_enabled(a.device.type):
        return REFUSED
    if name == "cholesky" and ((a.is_complex() and a.requires_grad) or unpack_dual(a).tangent is not None):
        return "torch's derivative does not keep to Hermitian matrices"
    if not a.is_cpu and math.prod(a.shape[:-2]) < _LEAST_GPU_SYSTEMS:
        return f"there are fewer than {_LEAST_GPU_SYSTEMS} matrices"
    return against_decomposition(a, name != "qr")
