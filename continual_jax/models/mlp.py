"""A multilayer perceptron."""

from typing import Any

import flax.linen as nn
import jax


class MLP(nn.Module):
    """Flattens `[B, ...]` inputs, applies ReLU layers, and returns `[B, outputs]` logits.

    With `stages=True`, a call returns the list of hidden activations instead of the logits.

    Attributes:
      hidden: the width of each hidden layer.
      outputs: the number of logits.
    """

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, stages: bool = False) -> Any:
        x, features = x.reshape(len(x), -1), []
        for width in self.hidden:
            features.append(x := nn.relu(nn.Dense(width)(x)))
        return features if stages else nn.Dense(self.outputs)(x)
