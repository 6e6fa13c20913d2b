"""Compares `htcl search` with random orders on a larger budget, and with a sweep of every order.

python benchmarks/order_search.py --data-dir DIR

The problems are small, so that thousands of trainings take a minute: MNIST at 7 by 7 pixels, and
an MLP with 24 hidden units. Selected orders are scored on test data, with unused seeds.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import scipy.ndimage
import tyro

import htcl_jax
from continual_jax.data import mnist
from htcl_jax.orders import choose_orders, parse_order
from htcl_jax.study import setup
from htcl_jax.sweeping.plan import make_plan

_FRESH_SEEDS = range(500, 516)
_ROWS_PER_TASK = 1000  # A fifth is for testing, and a fifth of the rest for validation.


def make_problems(data_dir: Path | None) -> dict[str, htcl_jax.Experiment]:
    """Returns ten rotations, and eight pairs of classes: digits, and transposed digits."""
    images, labels = mnist.load("train", data_dir)
    images = images[..., 0].astype("f")

    def make_experiment(method: str, x: Any, y: Any, task: Any = None, **flags: Any) -> Any:
        data = {"x": x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49, 1) / 255, "y": y}
        data |= {} if task is None else {"task": task}
        small_settings: Any = {
            "hidden": (24,),
            "epochs": 1,
            "lr": 0.03,
            "validation": 0.2,
            "devices": 1,
        }
        return htcl_jax.Experiment(data, methods=(method,), **small_settings | flags)

    count = 10 * _ROWS_PER_TASK
    parts = enumerate(np.split(images[:count], 10))
    rotated = [scipy.ndimage.rotate(x, 18 * k, (1, 2), False, order=1) for k, x in parts]
    rows = np.flatnonzero(labels < 8)[: 4 * _ROWS_PER_TASK]
    pairs = np.r_[images[rows], images[rows].swapaxes(1, 2)], np.r_[labels[rows], labels[rows] + 8]
    tasks = np.arange(count) // _ROWS_PER_TASK
    return {
        "10 rotations": make_experiment("finetune", np.vstack(rotated), labels[:count], tasks),
        "8 pairs": make_experiment("finetune", *pairs),
        "8 pairs, class-incremental replay": make_experiment("er", *pairs, scenario="class"),
    }


def score_orders(experiment: htcl_jax.Experiment, orders: Any, seeds: Any, evaluate: Any) -> Any:
    """Returns each order's mean accuracy over `seeds`, by its name."""
    prepared = setup.prepare_experiment(
        dataclasses.replace(experiment, evaluate=evaluate, orders=1)
    )
    sweep = htcl_jax.Sweep(prepared.stream, prepared.methods, list(set(orders)), seeds, 1, 1, 0)
    return sweep.run().runs.groupby("order")["accuracy"].mean()


def search_extreme_orders(experiment: htcl_jax.Experiment, budget: int, seed: int) -> list[str]:
    """Returns the names of the best and the worst order that a search finds."""
    with tempfile.TemporaryDirectory() as directory:
        seeded_experiment = dataclasses.replace(experiment, seeds=(seed,), out=Path(directory))
        return htcl_jax.search_orders(seeded_experiment, budget, progress=False)["order"].tolist()


def sample_extreme_orders(experiment: htcl_jax.Experiment, budget: int, seed: int) -> list[str]:
    """Returns the best and the worst of as many random orders as `budget` trains, on one seed."""
    prepared = setup.prepare_experiment(dataclasses.replace(experiment, orders=1))
    rng, orders = np.random.RandomState(seed), list[Any]()
    while make_plan(prepared.methods, orders, [seed]).training_count < budget:
        orders += [tuple(rng.permutation(prepared.stream.tasks).tolist()) for _ in range(20)]
    scores = score_orders(experiment, orders, [seed], "validation")
    return [scores.idxmax(), scores.idxmin()]


def main(
    data_dir: Path | None = None, budget: int = 600, factor: int = 5, repeats: int = 3
) -> None:
    """Prints the selected orders' mean scores, and their percentiles among all 7-task orders.

    Args:
      data_dir: the directory with MNIST's files.
      budget: the number of trainings that a search may use.
      factor: the multiple of `budget` that the random orders get.
      repeats: the number of seeds for each search and random sample.
    """
    problems = make_problems(data_dir)
    for name, experiment in problems.items():
        extreme_orders = {
            "search": [search_extreme_orders(experiment, budget, seed) for seed in range(repeats)],
            "random": [
                sample_extreme_orders(experiment, factor * budget, seed) for seed in range(repeats)
            ],
        }
        orders = map(parse_order, np.ravel(list(extreme_orders.values())))
        scores = score_orders(experiment, orders, _FRESH_SEEDS, "test")
        for baseline, pairs in extreme_orders.items():
            best, worst = (scores[list(names)].mean() for names in zip(*pairs, strict=True))
            print(f"{name}, {baseline}: best {best:.2f}, worst {worst:.2f}", flush=True)
    experiment = dataclasses.replace(problems["8 pairs"], tasks=7)
    all_orders, seeds = choose_orders(7, "all"), _FRESH_SEEDS[:3]
    ranks = 100 * score_orders(experiment, all_orders, seeds, "test").rank(pct=True)
    methods = setup.prepare_experiment(dataclasses.replace(experiment, orders=1)).methods
    budget = make_plan(methods, all_orders, seeds).training_count // 20
    for seed in range(repeats):
        best, worst = ranks[search_extreme_orders(experiment, budget, seed)]
        print(f"7 pairs, {budget} trainings: percentiles {best:.1f} and {worst:.1f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
