"""The sparse operators of TVM's operator inventory, as functions on arrays."""

from tolva.compat.topi import cuda, nn, sparse

__all__ = ["cuda", "nn", "sparse"]
