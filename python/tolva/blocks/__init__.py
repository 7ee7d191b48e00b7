"""Block-sparse tensors and their decompositions. `tolva.einsum` and `tolva.plan` contract them."""

from tolva.blocks._decompositions import qr, svd
from tolva.blocks._sources import tensor
from tolva.blocks._tensor import Tensor

__all__ = ["Tensor", "qr", "svd", "tensor"]

# Pickles name them by where they are public.
for _name in __all__:
    globals()[_name].__module__ = __name__
