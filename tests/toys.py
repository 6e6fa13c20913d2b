"""Tiny problems that the tests share."""

import flax.linen as nn
import jax
import numpy as np

from continual_jax.data.split import Split
from continual_jax.models.mlp import MLP
from continual_jax.network import Inputs, Network, describe_inputs
from continual_jax.stream import Head, consecutive_classes, make_stream

FLAGS = {"epochs": 2, "batch_size": 8, "buffer": 6, "replay_batch": 4, "lr": 0.05}


class BatchNormMLP(nn.Module):
    """A model with BatchNorm and dropout."""

    outputs: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x))
        return nn.Dense(self.outputs)(nn.Dropout(0.2, deterministic=not train)(nn.tanh(x)))


def make_blobs(sizes, seed):
    """Returns overlapping 4-D Gaussian classes, with `sizes[c]` examples of class c."""
    centres = 1.5 * np.random.default_rng(0).normal(size=(len(sizes), 4))
    y = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return Split((centres[y] + np.random.default_rng(seed).normal(size=(len(y), 4))).astype("f"), y)


def make_toy_stream(task_count=3, scenario="domain"):
    """Returns `task_count` tasks of unequal size, none a multiple of the batch size."""
    train = make_blobs([14 + 3 * c for c in range(2 * task_count)], seed=1)
    test = make_blobs([20 + c for c in range(2 * task_count)], seed=2)
    return make_stream(train, test, Head(scenario, consecutive_classes(2 * task_count, 2)), 0.3)


def make_toy_network(stream, module=None):
    return Network(
        module or MLP((5,), stream.head.outputs), stream.head, describe_inputs(stream.train)
    )


def make_linear_network(stream):
    """Returns one dense layer on unscaled inputs, whose gradients have a closed form."""
    return Network(MLP((), stream.head.outputs), stream.head, Inputs((4,), "float32"))


def assert_trees_close(actual, expected, tolerance=1e-9):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
