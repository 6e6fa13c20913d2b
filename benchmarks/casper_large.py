"""Measures the time and memory of adding one network of ten million weights to a store.

    python benchmarks/casper_large.py

The network is an untrained MLP, so it is the hardest to compress. It needs Linux, which
measures the memory. docs/results.md has the figures.
"""

import time

import jax
import numpy as np
from casper_scaling import measure_peak_memory

from casper_jax import Cascade
from continual_jax import MLP

if __name__ == "__main__":
    model, x = MLP((2560, 2560), 10), np.random.default_rng(0).normal(size=(1500, 1344)).astype("f")
    params, store = model.init(jax.random.key(0), x[:1]), Cascade()
    with measure_peak_memory() as usage:
        began = time.perf_counter()
        store.add("large", params, apply=model.apply, inputs=x, classifier=True)
        seconds = time.perf_counter() - began
    (stored,) = store.describe()
    print(
        f"{stored.weights:,} weights, {stored.code}, in {store.stored_bytes:,} bytes: "
        f"{seconds:.0f} s and {usage['peak_megabytes']:,.0f} MB"
    )
