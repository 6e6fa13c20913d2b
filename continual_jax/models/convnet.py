"""A small convolutional network."""

from typing import Any

import flax.linen as nn
import jax

from continual_jax.errors import require


class ConvNet(nn.Module):
    """Applies 3×3 stride-2 convolutions with ReLU to `[B, H, W, C]`, then one dense layer.

    With `stages=True`, a call returns the list of hidden feature maps instead of the logits.

    Attributes:
      channels: the number of output channels of each convolution.
      outputs: the number of logits.
    """

    channels: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, stages: bool = False) -> Any:
        require(
            x.ndim == 4,
            f"a convnet needs images, of shape [height, width, channels], not {list(x.shape[1:])}",
        )
        features = []
        for channels in self.channels:
            features.append(x := nn.relu(nn.Conv(channels, (3, 3), strides=2)(x)))
        return features if stages else nn.Dense(self.outputs)(x.reshape(len(x), -1))
