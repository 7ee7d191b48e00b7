"""PyTorch functions and modules."""

from tolva.torch._cutensor import Einsum, EinsumFunction, EinsumGeneral, einsum

__all__ = [
    "Einsum",
    "EinsumFunction",
    "EinsumGeneral",
    "einsum",
]
