"""Contractions."""

from tolva._einsum.functions import einsum, tensordot, transpose
from tolva._einsum.plans import Plan, plan

__all__ = ["Plan", "einsum", "plan", "tensordot", "transpose"]
