"""A small synthetic problem for examples and tests."""

import numpy as np

from continual_jax.data.split import Split
from continual_jax.models.mlp import MLP
from continual_jax.network import Network, describe_inputs
from continual_jax.stream import Head, Scenario, Stream, consecutive_classes, make_stream


def toy_problem(scenario: Scenario = "domain") -> tuple[Stream, Network]:
    """Returns a stream of three tasks for `scenario`, and a small MLP network for it.

    Each task has two Gaussian classes in four dimensions.

    Examples:
      >>> stream, network = toy_problem()
      >>> stream.tasks, stream.task(0).train.x.shape, network.head.outputs
      (3, (36, 4), 2)
    """
    rng, y = np.random.RandomState(0), np.arange(120, dtype=np.int32) % 6
    train, test = (3 * rng.randn(6, 4)[y] + rng.randn(2, 120, 4)).astype(np.float32)
    head = Head(scenario, consecutive_classes(6, 2))
    stream = make_stream(Split(train, y), Split(test, y), head)
    return stream, Network(MLP((16,), head.outputs), head, describe_inputs(stream.train))
