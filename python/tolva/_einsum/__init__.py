"""Contractions."""

from tolva._einsum.functions import einsum
from tolva._einsum.planning import plan
from tolva._einsum.plans import Plan
from tolva._einsum.special_cases import tensordot, transpose

__all__ = ["Plan", "einsum", "plan", "tensordot", "transpose"]
