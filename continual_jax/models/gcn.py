"""A two-layer graph convolutional network (Kipf and Welling, 2017)."""

from typing import Any

import flax.linen as nn
import jax

from continual_jax.errors import require


class GCN(nn.Module):
    """Computes Â relu(Â X W₁) W₂ + b for each node, from its neighbourhood `[B, neighbours, D]`.

    `continual_jax.data.graphs` builds the neighbourhoods. With `stages=True`, a call returns a list
    of the hidden features instead of the logits.

    Attributes:
      hidden: the width of the hidden layer, as a tuple of length one.
      outputs: the number of logits.
    """

    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, stages: bool = False) -> Any:
        require(x.ndim == 3, "a gcn needs a graph, such as --data cora")
        require(
            len(self.hidden) == 1,
            f"a gcn has one hidden layer: give --hidden one width, not {len(self.hidden)}",
        )
        x = nn.relu(nn.Dense(self.hidden[0], use_bias=False)(x))
        return [x] if stages else nn.Dense(self.outputs)(x.sum(axis=1))
