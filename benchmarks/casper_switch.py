"""Times a task switch: from a loaded store's root to one network's weights.

    python benchmarks/casper_switch.py STORE [STORE ...]

A store is a .casper file in a run directory. docs/results.md has the figures.
"""

import time
from pathlib import Path

import jax
import numpy as np
import tyro

from casper_jax import Cascade
from continual_jax.runs.terminal import print_table


def main(stores: list[Path], /, switches: int = 1000) -> None:
    """Prints milliseconds. `first` includes decoding the root, and compiling if that is needed."""
    rows = []
    for path in stores:
        cascade = Cascade.load(path)
        root_networks = cascade.state.root_payloads
        for location, names in (
            ("root", list(root_networks)),
            ("other codes", sorted(set(cascade) - set(root_networks))),
        ):
            times = []
            for name in np.random.default_rng(0).choice(names, 1 + switches) if names else ():
                start_time = time.perf_counter()
                jax.block_until_ready(jax.device_put(cascade.get(name)))
                times.append(1000 * (time.perf_counter() - start_time))
            if times:
                milliseconds = (times[0], *np.percentile(times[1:], [50, 99]))
                rows.append(
                    [str(path), location, str(cascade.levels), *(f"{t:.1f}" for t in milliseconds)]
                )
    print_table(["store", "kept in", "levels", "first", "median", "99th percentile"], rows)


if __name__ == "__main__":
    tyro.cli(main)
