"""Tensor operations at the speed of the hardware, for NumPy, PyTorch, CuPy, JAX and TensorFlow arrays."""

from tolva._config import show_config
from tolva._settings import __version__, get_num_threads, set_num_threads

__all__ = [
    "__version__",
    "get_num_threads",
    "set_num_threads",
    "show_config",
]
