"""DualNet's architecture (Pham et al., 2021): a fast path that multiplies a slow one's features."""

import inspect
from typing import Any

import flax.linen as nn
import jax

from continual_jax.errors import require

_EMBEDDING_WIDTH = 64


class Dual(nn.Module):
    """Returns logits from a fast path that modulates the hidden features of a slow network.

    Attributes:
      slow: the slow network. `slow(x, stages=True)` must return its hidden features in order.
      outputs: the number of logits.
      projects: whether to return the slow network's Barlow Twins embedding instead of logits.
    """

    slow: nn.Module
    outputs: int
    projects: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        parameter_names = inspect.signature(self.slow.__call__).parameters
        require("stages" in parameter_names, "dualnet needs a model with the argument `stages`")
        mode_kwargs: dict[str, Any] = {"train": train} if "train" in parameter_names else {}
        stages = self.slow(x, stages=True, **mode_kwargs)
        require(stages, "dualnet needs a model with a hidden layer")
        fast_features = x.reshape(len(x), -1) if stages[0].ndim == 2 else x
        for slow_features in stages:
            # With a bias of one, the fast path starts by passing the slow features on.
            width, ones = slow_features.shape[-1], nn.initializers.ones
            if slow_features.ndim == 4:
                stride = -(-fast_features.shape[1] // slow_features.shape[1])
                layer: nn.Module = nn.Conv(width, (3, 3), stride, bias_init=ones)
            else:
                layer = nn.Dense(width, bias_init=ones)
            fast_features = nn.relu(layer(fast_features)) * slow_features
        logits = nn.Dense(self.outputs)(_pool_features(fast_features))
        embedding = nn.Dense(_EMBEDDING_WIDTH)(
            nn.relu(nn.Dense(_EMBEDDING_WIDTH)(_pool_features(stages[-1])))
        )
        return embedding if self.projects else logits


def _pool_features(features: jax.Array) -> jax.Array:
    """Returns `[B, F]`: the mean over an image's pixels, or the sum over a node's neighbours."""
    if features.ndim == 3:
        return features.sum(axis=1)
    return features.mean(axis=tuple(range(1, features.ndim - 1)))
