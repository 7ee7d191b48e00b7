"""PyTorch functions and modules."""

from tolva.torch import _einsum_eager  # noqa: F401 (it registers a short cut)
from tolva.torch._cutensor import Einsum, EinsumFunction, EinsumGeneral, einsum

__all__ = [
    "Einsum",
    "EinsumFunction",
    "EinsumGeneral",
    "einsum",
]
