"""Measures how much an accelerator's mixed precision changes the mean accuracy over orders.

    python benchmarks/mixed_precision.py --data-dir DIR [--only NAME ...]

On a CPU the accelerator's kernels are emulated, with the same rounding and at a lower speed.
"""

from pathlib import Path
from typing import Any

import tyro

from continual_jax.kernels.target import trace_for
from continual_jax.runs.terminal import print_table
from htcl_jax import Experiment, Sweep
from htcl_jax.study.setup import prepare_experiment

CASES: dict[str, dict[str, Any]] = {
    "mnist": {"data": "mnist", "epochs": 1},
    "convnet": {"data": "mnist", "model": "convnet", "epochs": 1, "tasks": 4},
    "sine": {"data": "sine", "tasks": 4},
    "wide-sine": {"data": "sine", "tasks": 4, "hidden": (128, 128)},
}


def main(data_dir: Path | None = None, only: tuple[str, ...] = tuple(CASES)) -> None:
    for name in only:
        accuracies = []
        for precision in ("float32", "bfloat16"):
            flags: dict[str, Any] = {"precision": precision, "methods": ("er",), "orders": "all"}
            flags |= CASES[name]
            prepared = prepare_experiment(
                Experiment(data_dir=None if "sine" in name else data_dir, **flags)
            )
            seeds = (0, 1, 2) if "sine" in name else (0,)
            with trace_for("gpu"):
                sweep = Sweep(prepared.stream, prepared.methods, prepared.orders, seeds, lanes=1)
                accuracies.append(sweep.run().runs["accuracy"])
        float32_accuracy, mixed_accuracy = accuracies
        numbers = (
            float32_accuracy.mean(),
            mixed_accuracy.mean(),
            (mixed_accuracy - float32_accuracy).mean(),
            (mixed_accuracy - float32_accuracy).std(),
        )
        header = ["case", "runs", "float32", "bfloat16", "difference", "its std over runs"]
        print_table(
            header, [[name, str(len(float32_accuracy)), *(f"{number:.2f}" for number in numbers)]]
        )


if __name__ == "__main__":
    tyro.cli(main)
