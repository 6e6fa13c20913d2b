"""Scores generated, interpolated and nearest networks on MNIST rotations that were not stored.

    python benchmarks/casper_family.py [--data-dir DIR]

Each network is fine-tuned from one base on 2,000 images of 14 pixels. The unseen angles lie halfway
between the stored ones. Takes about two minutes of one core. docs/results.md has the table.
"""

from pathlib import Path
from typing import Literal

import jax
import numpy as np
import tyro
from casper_limits import TRAIN_SIZE, load_small_mnist, train_model
from scipy import ndimage

from casper_jax import Cascade, TaskNetwork, fit_family
from continual_jax.models.mlp import MLP
from continual_jax.runs.terminal import print_table
from continual_jax.type_aliases import Params

MODEL = MLP((64,), 10)


def main(data_dir: Path | None = None, evaluate: Literal["test", "validation"] = "test") -> None:
    x, y = load_small_mnist(data_dir, evaluate)
    base, apply = train_model(MODEL, x, y, 0), jax.jit(MODEL.apply)
    rotated_inputs = {
        angle: ndimage.rotate(x.reshape(-1, 14, 14), angle, (1, 2), False, order=1).reshape(x.shape)
        for angle in range(0, 181, 5)
    }
    params_by_angle = {
        angle: train_model(MODEL, inputs, y, 0, base) for angle, inputs in rotated_inputs.items()
    }

    def format_accuracy(networks: dict[int, Params]) -> str:
        predictions = (
            apply(p, rotated_inputs[angle][TRAIN_SIZE:]).argmax(1) for angle, p in networks.items()
        )
        return f"{100 * np.mean([predicted == y[TRAIN_SIZE:] for predicted in predictions]):.2f}"

    rows = []
    for spacing in (10, 30, 60):
        angles, unseen_angles = range(0, 181, spacing), range(spacing // 2, 180, spacing)
        members = [
            TaskNetwork(
                params_by_angle[a], apply, rotated_inputs[a][:TRAIN_SIZE], base, classifier=True
            )
            for a in angles
        ]
        store, family = Cascade(), fit_family(members, angles, chunk=196)
        store.add_many(dict(zip(map(str, angles), members, strict=True)))
        pairs = {
            a: store.get_many([str(a - spacing // 2), str(a + spacing // 2)]) for a in unseen_angles
        }
        candidates = (
            {a: params_by_angle[a] for a in unseen_angles},
            {a: jax.tree.map(lambda stacked: stacked[0], pair) for a, pair in pairs.items()},
            {a: jax.tree.map(lambda stacked: stacked.mean(0), pair) for a, pair in pairs.items()},
            {a: family([a]) for a in unseen_angles},
        )
        sizes = (store.stored_bytes, sum(leaf.nbytes for leaf in jax.tree.leaves(family)))
        rows.append(
            [f"{spacing}°", *map(format_accuracy, candidates), *(f"{size:,}" for size in sizes)]
        )
    header = ["trained there", "nearest", "interpolated", "generated", "store", "hypernetwork"]
    print_table(["stored every", *header], rows)


if __name__ == "__main__":
    tyro.cli(main)
