"""Sixteen threads that plan, run and destroy at once get the bits that one thread gets."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from backends import get_backend, parameters, uses_threads
from families import matrices

THREADS = 16
#: Batches and sizes that reach each family's kernels for small and for large work, and the vendors' too.
SHAPES = {"numpy": [(300, 4), (9, 37), (2, 150), (2, 300)], "stand-in": [(2, 4)]}
GPU_SHAPES = [(3000, 4), (70, 37), (2, 512)]


def own_stream(backend):
    if backend.name == "cupy":
        return backend.cupy.cuda.Stream(non_blocking=True)
    if backend.is_torch:
        import torch

        return torch.cuda.stream(torch.cuda.Stream())
    return contextlib.nullcontext()


@pytest.mark.parametrize("name", parameters("numpy", "stand-in", "cupy", "torch-cuda"))
@uses_threads
def test_sixteen_threads_get_the_bits_of_one(family, name):
    backend = get_backend(name)
    # Neighbours have different values, so that a buffer which they share by mistake shows.
    batches = [[matrices(*shape, seed) for shape in SHAPES.get(name, GPU_SHAPES)] for seed in range(2)]
    start = threading.Barrier(THREADS)

    def work(index):
        with own_stream(backend):
            return [backend.numpy(family.run(backend.array(values))) for values in batches[index % 2]]

    def work_at_once(index):
        start.wait()
        return work(index)

    # The threads come first, so that they race to fill the caches.
    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(work_at_once, range(THREADS)))
    expected = [work(0), work(1)]
    for result, values in zip(expected[0], batches[0], strict=True):
        family.check(result, values)
    for index, result in enumerate(results):
        assert all(map(np.array_equal, result, expected[index % 2]))
