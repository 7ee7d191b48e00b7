import os
import zlib

import numpy as np
import pytest

from backends import CPU_BACKENDS, GPU_BACKENDS, HAS_GPU, get_backend, parameters

# JAX would otherwise take most of the GPU's memory in each process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(params=parameters(*CPU_BACKENDS, *GPU_BACKENDS))
def backend(request):
    """Every array library on every device: for what depends on the library."""
    return get_backend(request.param)


@pytest.fixture(params=parameters("numpy", "stand-in", "cupy"))
def device_backend(request):
    """One library for each kind of device, with every kind of stride: for what depends on the kernels."""
    return get_backend(request.param)


@pytest.fixture(params=parameters("torch-cpu", "torch-cuda"))
def torch_device(request):
    return get_backend(request.param).device


@pytest.fixture
def rng(request):
    """Seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
