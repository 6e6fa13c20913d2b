"""Measures how the commands' time and memory scale with the workload, and time with core count.

    python benchmarks/growth.py [--only growth cores orders demo] [--data-dir DIR]

Every command is measured with a warm compilation cache. docs/performance.md has the results.
"""

import functools
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import tyro
from measuring import (
    Usage,
    build_command,
    make_cache_environment,
    map_on_pinned_cores,
    measure_process,
)

from continual_jax.runs.terminal import print_table

Part = Literal["growth", "cores", "orders", "demo"]
BASE_SIZES = {"orders": 20, "samples": 1000, "tasks": 6}  # Samples of each class.
# For each command, its flags, and the keys of `BASE_SIZES` that apply to it.
SCALING_CASES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "htcl": ({"methods": ["er", "er+htcl"], "hidden": [64], "epochs": 3}, tuple(BASE_SIZES)),
    "casper": ({"methods": ["casper:steps=100"]}, ("samples", "tasks")),
}


def measure_run(program: str, flags: dict[str, Any], temp_directory: Path) -> tuple[Usage, Path]:
    """Runs `program` with `flags`, and returns its resource usage and output directory."""
    output_directory = Path(tempfile.mkdtemp(dir=temp_directory))
    return measure_process(
        build_command(program, "run", flags | {"out": output_directory}),
        make_cache_environment(temp_directory),
    ), output_directory


def measure_scaled_case(temp_directory: Path, case: tuple[str, str]) -> dict[str, Any]:
    """Measures one command on Gaussian classes, with one of `BASE_SIZES` multiplied by ten."""
    program, scaled_dimension = case
    size = {
        name: count * (10 if name == scaled_dimension else 1) for name, count in BASE_SIZES.items()
    }
    rng, y = np.random.default_rng(0), np.arange(2 * size["tasks"]).repeat(size["samples"])
    x = 0.3 * rng.normal(size=(y.max() + 1, 64))[y] + rng.normal(size=(len(y), 64))
    np.savez(path := temp_directory / f"{program}-{scaled_dimension}.npz", x=x.astype("f4"), y=y)
    flags = SCALING_CASES[program][0] | {"data": path}
    is_sweep = program == "htcl"
    measure_run(program, flags | ({"orders": 1} if is_sweep else {}), temp_directory)
    usage, output_directory = measure_run(
        program, flags | ({"orders": size["orders"]} if is_sweep else {}), temp_directory
    )
    training_count = pd.read_csv(output_directory / "summary.csv")[
        "trainings" if is_sweep else "tasks"
    ].sum()
    return {"work": training_count * size["samples"], "seconds": usage.wall, "MB": usage.megabytes}


def print_size_scaling(temp_directory: Path) -> None:
    cases = [
        (name, size) for name, (_, sizes) in SCALING_CASES.items() for size in ("base", *sizes)
    ]
    results = dict(
        zip(
            cases,
            map_on_pinned_cores(functools.partial(measure_scaled_case, temp_directory), cases),
            strict=True,
        )
    )
    rows = [
        [program, size, f"{result['seconds']:.1f}", f"{result['MB']:.0f}"]
        + [f"{result[name] / results[program, 'base'][name]:.1f}" for name in result]
        for (program, size), result in results.items()
    ]
    print_table(["command", "ten times", "seconds", "MB", "work ×", "time ×", "memory ×"], rows)


def print_core_scaling(temp_directory: Path, data_dir: Path | None) -> None:
    """Times ten MNIST orders on one core, and on two cores before and after that."""
    flags = {"data": "mnist", "data_dir": data_dir, "methods": ["er"], "validation": 0}
    available_cores, seconds = os.sched_getaffinity(0), {1: list[float](), 2: list[float]()}
    for core_count, order_count in ((1, 1), (2, 1), (2, 10), (1, 10), (2, 10)):
        os.sched_setaffinity(0, sorted(available_cores)[:core_count])
        usage, _ = measure_run("htcl", flags | {"orders": order_count}, temp_directory)
        seconds[core_count] += [round(usage.wall, 1)] * (order_count > 1)
    os.sched_setaffinity(0, available_cores)
    ratio = statistics.mean(seconds[1]) / statistics.mean(seconds[2])
    print(f"Seconds on one core: {seconds[1]}. On two: {seconds[2]}. Ratio: {ratio:.2f}")


def print_order_scaling(temp_directory: Path, data_dir: Path | None) -> None:
    """Times 20 and 200 orders of CIFAR-100. A first run extracts the features and compiles."""
    flags = {"data": "cifar100", "data_dir": data_dir, "methods": ["er"], "epochs": 1}
    _, *results = (
        (n, measure_run("htcl", flags | {"orders": n}, temp_directory)[0]) for n in (1, 20, 200)
    )
    rows = [
        [str(order_count), f"{usage.wall:.0f}", f"{usage.megabytes:.0f}"]
        for order_count, usage in results
    ]
    print_table(["orders of 10 tasks", "seconds", "peak MB"], rows)


def print_demo_timings(temp_directory: Path) -> None:
    rows = []
    for program in SCALING_CASES:
        cold_seconds, *warm_seconds = (
            measure_run(program, {}, temp_directory)[0].wall for _ in range(4)
        )
        help_seconds = [
            measure_process([*build_command(program, "run", {}), "--help"]).wall for _ in range(3)
        ]
        seconds = (cold_seconds, statistics.median(warm_seconds), statistics.median(help_seconds))
        rows.append([f"{program} run", *(f"{s:.1f}" for s in seconds)])
    print_table(["seconds", "empty cache", "warm cache", "--help"], rows)


def main(
    only: tuple[Part, ...] = ("growth", "cores", "orders", "demo"), data_dir: Path | None = None
) -> None:
    print_mnist_core_scaling = functools.partial(print_core_scaling, data_dir=data_dir)
    parts: dict[Part, Any] = {
        "growth": print_size_scaling,
        "cores": print_mnist_core_scaling,
        "demo": print_demo_timings,
    }
    parts["orders"] = functools.partial(print_order_scaling, data_dir=data_dir)
    for part in only:
        with tempfile.TemporaryDirectory() as temp_directory:
            parts[part](Path(temp_directory))


if __name__ == "__main__":
    tyro.cli(main)
