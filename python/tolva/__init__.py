"""Tensor operations at the speed of the hardware, for NumPy, PyTorch, CuPy, JAX and TensorFlow arrays."""

import importlib as _importlib

from tolva._arrays import imported as _imported
from tolva._config import show_config
from tolva._einsum import Plan, einsum, plan, tensordot, transpose
from tolva._kernel import Elementwise, Scan, elementwise, scan
from tolva._settings import __version__, get_num_threads, set_num_threads

__all__ = [
    "Elementwise",
    "Plan",
    "Scan",
    "__version__",
    "einsum",
    "elementwise",
    "get_num_threads",
    "plan",
    "scan",
    "set_num_threads",
    "show_config",
    "tensordot",
    "transpose",
]

# A stored torch.fx graph names the functions by where they are public.
einsum.__module__ = tensordot.__module__ = transpose.__module__ = __name__


def __getattr__(name: str) -> object:
    """Submodules are imported on first use, since some import a framework."""
    if name in ("blocks", "compat", "jax", "linalg", "sparse", "tensorflow", "torch"):
        return _importlib.import_module(f"tolva.{name}")
    # cotengra asks its back end for these too, when it slices. autoray finds the arrays' own.
    if name in ("abs", "astype", "log10", "max", "stack") and (autoray := _imported("autoray")):
        return getattr(autoray.numpy, name)
    raise AttributeError(f"module 'tolva' has no attribute {name!r}")
