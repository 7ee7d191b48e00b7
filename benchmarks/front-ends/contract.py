"""Prints the median seconds of each EQUATION EXTENT from Python, on NumPy's arrays and on TensorFlow's."""

import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import tensorflow as tf

import tolva
import tolva.tensorflow


def median_seconds(call: Callable[[], object]) -> float:
    call()
    times, total = [], 0.0
    while total < 0.4 or len(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return statistics.median(times)


rng = np.random.default_rng(0)
for equation, extent in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    a, b, out = (rng.random([int(extent)] * len(term)) for term in re.split(",|->", equation))
    on_tensors = partial(tolva.tensorflow.einsum, equation)
    tensors = tf.constant(a), tf.constant(b)
    calls = {
        "Python": partial(tolva.einsum, equation, a, b, out=out),
        "TensorFlow": partial(on_tensors, *tensors),
        "tf.function": partial(tf.function(on_tensors), *tensors),
    }
    for name, call in calls.items():
        print(name, equation, f"{median_seconds(call):.9f}")
