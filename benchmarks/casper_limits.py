"""Measures the loss under the store's defaults on non-paper networks, on 10,000 MNIST images.

    python benchmarks/casper_limits.py [--data-dir DIR]

Every network is trained on 2,000 images, which are also the inputs that the store is given. Takes
about three minutes of one core. docs/results.md has the table.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from scipy import ndimage

from casper_jax import Cascade, TaskNetwork
from continual_jax.data import mnist
from continual_jax.models.mlp import MLP
from continual_jax.runs.terminal import print_table
from continual_jax.type_aliases import Params, PyTree

TRAIN_SIZE, NETWORK_COUNT = 2000, 6
Family = Iterator[tuple[TaskNetwork, np.ndarray, np.ndarray]]  # With unseen inputs and targets.


class BatchNormConvNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(-1, 14, 14, 1)
        for width in (8, 16):
            x = nn.relu(nn.BatchNorm(not train, momentum=0.9)(nn.Conv(width, (3, 3), 2)(x)))
        return nn.Dense(10)(x.reshape(len(x), -1))


@functools.partial(jax.jit, static_argnums=0)
def train_step(
    model: nn.Module, variables: PyTree, opt_state: optax.OptState, x: jax.Array, y: jax.Array
) -> tuple[PyTree, optax.OptState]:
    def loss_fn(params: Params) -> tuple[jax.Array, PyTree]:
        mode: Any = {"train": True} if "batch_stats" in variables else {}
        outputs, stats = model.apply(variables | params, x, mutable=["batch_stats"], **mode)
        is_classification = jnp.issubdtype(y.dtype, jnp.integer)
        compute_losses = (
            optax.softmax_cross_entropy_with_integer_labels if is_classification else optax.l2_loss
        )
        return compute_losses(outputs, y).mean(), stats

    params = {"params": variables["params"]}
    gradient, stats = jax.grad(loss_fn, has_aux=True)(params)
    updates, opt_state = optax.adam(0.003).update(gradient, opt_state)
    return stats | optax.apply_updates(params, updates), opt_state


def train_model(
    model: nn.Module, x: np.ndarray, y: np.ndarray, seed: int, start: PyTree = None
) -> PyTree:
    """Returns the variables after 600 Adam steps, from `start` or from a seeded initialisation."""
    variables = start or jax.jit(model.init)(jax.random.key(seed), x[:1])
    opt_state = optax.adam(0.003).init({"params": variables["params"]})
    for rows in np.random.default_rng(seed).integers(TRAIN_SIZE, size=(600, 64)):
        variables, opt_state = train_step(model, variables, opt_state, x[rows], y[rows])
    return variables


def generate_family(
    model: nn.Module, x: np.ndarray, y: np.ndarray, transform: Callable[[Any], Any]
) -> Family:
    """Yields networks trained from different seeds, with `transform` applied to each array."""
    for seed in range(NETWORK_COUNT):
        params = jax.tree.map(transform, train_model(model, x, y, seed))
        yield TaskNetwork(params, model.apply, x[:TRAIN_SIZE]), x[TRAIN_SIZE:], y[TRAIN_SIZE:]


def generate_fine_tunes(x: np.ndarray, y: np.ndarray) -> Family:
    """Yields fine-tunes of one base network, each on a different rotation of `x`."""
    model = MLP((128,), 10)
    base = train_model(model, x, y, 0)
    for angle in range(10, 10 + 20 * NETWORK_COUNT, 20):
        rotated = ndimage.rotate(x.reshape(-1, 14, 14), angle, (1, 2), False, order=1)
        inputs, x_unseen = np.split(rotated.reshape(x.shape), [TRAIN_SIZE])
        params = train_model(model, inputs, y, angle, base)
        yield TaskNetwork(params, model.apply, inputs, base), x_unseen, y[TRAIN_SIZE:]


def prune_array(array: jax.Array) -> jax.Array:
    """Zeroes the 70% of a matrix's entries that are smallest in magnitude."""
    return array * (jnp.abs(array) >= jnp.quantile(jnp.abs(array), 0.7 * (array.ndim > 1)))


def compute_degradation(
    network: TaskNetwork, params: Params, x: np.ndarray, y: np.ndarray
) -> float:
    """Returns accuracy points lost, or the largest percent rise in an output's squared error."""
    assert network.apply is not None
    before, after = (np.asarray(network.apply(p, x), float) for p in (network.params, params))
    if y.dtype.kind == "f":
        return 100 * np.max(np.square(after - y).sum(0) / np.square(before - y).sum(0) - 1)
    return 100 * (np.mean(before.argmax(1) == y) - np.mean(after.argmax(1) == y))


def load_small_mnist(data_dir: Path | None, evaluate: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns flat 14×14 images and labels: `TRAIN_SIZE` for training, then 10,000 to score."""
    images, y = mnist.load("train", data_dir)
    evaluation_data = (
        mnist.load("test", data_dir) if evaluate == "test" else (images[-10_000:], y[-10_000:])
    )
    images, y = (
        np.concatenate([a[:TRAIN_SIZE], b])
        for a, b in zip((images, y), evaluation_data, strict=True)
    )
    return (images.reshape(-1, 14, 2, 14, 2).mean((2, 4)) / 255).reshape(-1, 196).astype("f4"), y


def main(data_dir: Path | None = None, evaluate: Literal["test", "validation"] = "test") -> None:
    x, y = load_small_mnist(data_dir, evaluate)
    previous_indices = np.r_[
        np.roll(np.arange(TRAIN_SIZE), 1), np.roll(np.arange(TRAIN_SIZE, len(y)), 1)
    ]
    intensity_targets = np.stack([x.mean(1) * 10, x[:, :98].mean(1) / x.mean(1)], axis=1)
    mlp = MLP((128,), 10)
    families = {
        "fine-tunes of one base": generate_fine_tunes(x, y),
        "100 classes": generate_family(
            MLP((128,), 100), np.c_[x, x[previous_indices]], 10 * y + y[previous_indices], jnp.array
        ),
        "convnets with BatchNorm": generate_family(BatchNormConvNet(), x, y, jnp.array),
        "pruned by 70%": generate_family(mlp, x, y, prune_array),
        "bfloat16": generate_family(mlp, x, y, lambda array: array.astype(jnp.bfloat16)),
        "regression": generate_family(MLP((128,), 2), x, intensity_targets, jnp.array),
    }
    rows = []
    for name, members in families.items():
        networks = list(members)
        for classifier in (False, True)[: 1 if name == "regression" else 2]:
            store, losses = Cascade(), []
            for index, (network, *unseen_data) in enumerate(networks):
                store.add(str(index), **vars(network) | {"classifier": classifier})
                losses.append(compute_degradation(network, store.get(str(index)), *unseen_data))
            fraction = store.stored_bytes / sum(4 * stored.weights for stored in store.describe())
            values = (100 * fraction, np.mean(losses), max(losses))
            rows.append([name, str(classifier), *(f"{value:.2f}" for value in values)])
    print_table(["networks", "classifier", "% of float32", "mean loss", "worst loss"], rows)


if __name__ == "__main__":
    tyro.cli(main)
