"""Prints the median seconds of each EQUATION EXTENT from Python."""

import re
import statistics
import sys
import time

import numpy as np

import tolva

rng = np.random.default_rng(0)
for equation, extent in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    a, b, out = (rng.random([int(extent)] * len(term)) for term in re.split(",|->", equation))
    times, total = [], 0.0
    while total < 0.4 or len(times) < 5:
        start = time.perf_counter()
        tolva.einsum(equation, a, b, out=out)
        times.append(time.perf_counter() - start)
        total += times[-1]
    print("Python", equation, f"{statistics.median(times):.9f}")
