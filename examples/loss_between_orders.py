"""Plots the loss along the line between the final models of a method's best and worst orders.

    python examples/loss_between_orders.py DIR [--method NAME]

A loss barrier in the middle means that the two orders ended in different basins.
"""

from pathlib import Path

import jax
import numpy as np
import optax
import tyro
from matplotlib.figure import Figure

import htcl_jax
from continual_jax.network import Weights
from continual_jax.stream import pool


def main(directory: Path, /, method: str | None = None) -> None:
    """Writes loss_between_orders.png in the run `directory`. `method` defaults to the first."""
    run = htcl_jax.RunFolder(directory)
    method = method or run.runs["method"].iloc[0]
    seed = int(run.runs["seed"].iloc[0])
    runs = run.runs[(run.runs["method"] == method) & (run.runs["seed"] == seed)]
    orders = runs.sort_values("accuracy")["order"].iloc[[0, -1]].tolist()
    worst_weights, best_weights = (run.model(method, seed, order).weights for order in orders)
    examples = pool(run.stream.evaluation, range(run.stream.tasks))

    @jax.jit
    def compute_losses(fraction: float) -> jax.Array:
        weights = Weights(
            *optax.tree.add_scale(
                worst_weights, fraction, optax.tree.sub(best_weights, worst_weights)
            )
        )
        logits = run.network.logits_in_batches(weights, examples.x, examples.task)
        return optax.softmax_cross_entropy_with_integer_labels(logits, examples.y)

    fractions = np.linspace(0, 1, 21)
    example_losses = np.array([compute_losses(fraction) for fraction in fractions])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(title=method, ylabel="cross-entropy")
    for task in range(run.stream.tasks):
        axes.plot(
            fractions, example_losses[:, examples.task == task].mean(axis=1), label=f"task {task}"
        )
    axes.set_xticks([0, 1], [f"worst order\n{orders[0]}", f"best order\n{orders[1]}"])
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(directory / "loss_between_orders.png", dpi=130)
    print(f"Wrote {directory / 'loss_between_orders.png'}")


if __name__ == "__main__":
    tyro.cli(main)
