"""The benchmarks. Each family has a module here with a function `run(bench: Bench) -> None`."""

from tolva._bench.harness import Bench, Options
from tolva._bench.results import Row, Suite

FAMILIES = ("einsum", "networks", "blocks", "kernels", "linalg", "sparse", "jax", "torch")

__all__ = ["FAMILIES", "Bench", "Options", "Row", "Suite"]
