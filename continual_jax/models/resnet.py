"""ResNets (He et al., 2016): to train on small images, or frozen with ImageNet's weights."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from continual_jax.errors import require
from continual_jax.kernels.target import is_cpu_target
from continual_jax.models.layers import extract_patches

_HIGHEST_PRECISION = jax.lax.Precision.HIGHEST

# `(x, width, size, stride, timm's name for the layer)`: a convolution and its normalisation.
_LayerFn = Callable[[jax.Array, int, int, int, str], jax.Array]


def _apply_stages(
    x: jax.Array,
    widths: Sequence[int],
    layer_fn: _LayerFn,
    depths: Sequence[int] | None = None,
    bottleneck: bool = False,
) -> list[jax.Array]:
    """Applies the residual stages to `x`, and returns the feature map after each.

    Each stage has `depths[stage]` blocks, or two by default. Stages after the first have stride 2.
    """
    feature_maps = []
    for stage, width in enumerate(widths):
        for block in range(depths[stage] if depths else 2):
            name, stride = f"layer{stage + 1}.{block}", 2 if stage and not block else 1
            convolutions = [(width, 3, stride), (width, 3, 1)]
            if bottleneck:
                convolutions = [(width // 4, 1, 1), (width // 4, 3, stride), (width, 1, 1)]
            y = x
            for layer_number, sizes in enumerate(convolutions, 1):
                y = layer_fn(
                    nn.relu(y) if layer_number > 1 else y, *sizes, f"{name}.conv{layer_number}"
                )
            if stride > 1 or x.shape[-1] != width:
                x = layer_fn(x, width, 1, stride, f"{name}.downsample")
            x = nn.relu(y + x)
        feature_maps.append(x)
    return feature_maps


class CifarResNet(nn.Module):
    """A ResNet for training on small images: BatchNorm, a 3×3 stem, and no pooling after the stem.

    With `stages=True`, a call returns each stage's feature map instead of the logits.

    Attributes:
      widths: the number of channels in each stage of two residual blocks.
      outputs: the number of logits.
    """

    widths: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False, stages: bool = False) -> Any:
        require(
            x.ndim == 4,
            f"a resnet18 needs images, of shape [height, width, channels], not {list(x.shape[1:])}",
        )
        require(self.widths, "a resnet18 needs a width for each stage")

        def apply_layer(
            x: jax.Array, width: int, kernel_size: int, stride: int, _: str = ""
        ) -> jax.Array:
            norm = nn.BatchNorm(use_running_average=not train, momentum=0.9)
            return norm(
                nn.Conv(
                    width, (kernel_size, kernel_size), stride, kernel_size // 2, use_bias=False
                )(x)
            )

        feature_maps = _apply_stages(
            nn.relu(apply_layer(x, self.widths[0], 3, 1)), self.widths, apply_layer
        )
        return (
            feature_maps if stages else nn.Dense(self.outputs)(feature_maps[-1].mean(axis=(1, 2)))
        )


class FrozenResNet(nn.Module):
    """Maps normalised images `[B, H, W, 3]` to features `[B, width]`, with BatchNorm folded in."""

    depths: tuple[int, ...]
    bottleneck: bool

    @property
    def width(self) -> int:
        """The number of features."""
        return 2048 if self.bottleneck else 512

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def apply_layer(
            x: jax.Array, width: int, kernel_size: int, stride: int, name: str
        ) -> jax.Array:
            return _Conv(
                width, kernel_size, stride, self.bottleneck and is_cpu_target(), name=name
            )(x)

        x = nn.max_pool(
            nn.relu(apply_layer(x, 64, 7, 2, "conv1")), (3, 3), (2, 2), ((1, 1), (1, 1))
        )
        widths = [self.width // divisor for divisor in (8, 4, 2, 1)]
        return _apply_stages(x, widths, apply_layer, self.depths, self.bottleneck)[-1].mean(
            axis=(1, 2)
        )


class _Conv(nn.Module):
    """A convolution with symmetric padding, as in PyTorch; `"SAME"` differs when strided."""

    features: int
    size: int
    stride: int = 1
    unfolds: bool = False  # Whether to use im2col, which is faster for wide layers.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.size == 3 and self.stride == 1 and max(x.shape[1:3]) <= 2:
            return _convolve_small_map(x, kernel) + bias
        if self.unfolds and self.size <= 3:
            rows = extract_patches(x, shape[:2], [self.stride] * 2, [(self.size // 2,) * 2] * 2)
            return (
                jnp.matmul(rows, kernel.reshape(-1, self.features), precision=_HIGHEST_PRECISION)
                + bias
            )
        padding = [(self.size // 2, self.size // 2)] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        return bias + jax.lax.conv_general_dilated(
            x,
            kernel,
            (self.stride,) * 2,
            padding,
            dimension_numbers=layout,
            precision=_HIGHEST_PRECISION,
        )


def _convolve_small_map(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Computes a 3×3 convolution of a map `x` of at most 2×2 pixels as one matrix product.

    `lax.conv_general_dilated` takes 80 times as long at this size on a CPU.
    """
    batch_size, height, width, _ = x.shape
    pixels = [(row, column) for row in range(height) for column in range(width)]
    matrix = jnp.block([[kernel[1 + i - k, 1 + j - m] for k, m in pixels] for i, j in pixels])
    y = jnp.matmul(x.reshape(batch_size, -1), matrix, precision=_HIGHEST_PRECISION)
    return y.reshape(batch_size, height, width, -1)
