"""Measures accuracy, bytes, time and peak memory per addition, up to 500 CIFAR-100 class pairs.

    python benchmarks/casper_scaling.py [--data-dir DIR]

Takes `casper run`'s flags, and resumes as it does. It needs Linux, which measures the memory.
docs/results.md has the figures.
"""

import contextlib
import dataclasses
import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tyro

import casper_jax
from casper_jax.study.plots import plot_accuracy

SCALING = casper_jax.Experiment(
    data="cifar100",
    tasks=500,
    batch=50,
    methods=("auto", "int8"),
)


@contextlib.contextmanager
def measure_peak_memory() -> Iterator[dict[str, float]]:
    """Yields a dict that gets the process's `peak_megabytes` on exit, libraries included."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    usage: dict[str, float] = {}
    yield usage
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    usage["peak_megabytes"] = int(kibibytes) * 1024 / 1e6


def main(experiment: casper_jax.Experiment) -> None:
    # A process for each method, so that its peak excludes memory allocated by the others.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for method in experiment.chosen_methods:
            single_method = dataclasses.replace(experiment, methods=(method,))
            pool.submit(casper_jax.run, single_method, measure_peak_memory).result()
    results, directory = casper_jax.run(experiment)
    casper_jax.show(results)
    costs = {"seconds": "seconds for the addition", "peak_megabytes": "peak memory (MB)"}
    plot_accuracy(results, experiment.title, experiment.evaluate, costs).savefig(
        directory / "scaling.png", dpi=110
    )
    print(f"additions.csv and scaling.png are in {directory}")


if __name__ == "__main__":
    main(tyro.cli(casper_jax.Experiment, default=SCALING))
