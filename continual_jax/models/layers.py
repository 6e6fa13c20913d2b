"""Dense and convolutional layers expressed as a matrix product on unfolded inputs (im2col)."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Precision = Literal["float32", "bfloat16"]

_ARITHMETIC_FIELDS = (
    "dtype",
    "precision",
    "dot_general",
    "dot_general_cls",
    "conv_general_dilated",
    "conv_general_dilated_cls",
)


def has_custom_arithmetic(layer: nn.Module) -> bool:
    """Returns whether `layer` sets its dtype, its precision or its multiplication function."""
    return any(getattr(layer, name, None) is not None for name in _ARITHMETIC_FIELDS)


def get_parameter(layer: nn.Module, name: str, default: Any = None) -> Any:
    """Returns a bound `layer`'s parameter `name`, without any partitioning metadata."""
    return nn.meta.unbox(layer.get_variable("params", name, default))


def unfold_layer_input(context: Any, args: tuple[Any, ...]) -> Array | None:
    """Returns the rows `[..., I]` that an intercepted layer call multiplies by its kernel.

    The result is None where `get_unfold_fn` returns None.
    """
    unfold = get_unfold_fn(context, args)
    return unfold and unfold(args[0])


def get_unfold_fn(context: Any, args: tuple[Any, ...]) -> Callable[..., Array] | None:
    """Returns the linear map from an intercepted layer's input to its unfolded rows `[..., I]`.

    The layer's output is `rows @ kernel.reshape(I, -1) + bias`.

    Args:
      context: the interceptor context from `nn.intercept_methods`.
      args: the call's positional arguments.

    Returns:
      The map, or None unless the layer is exactly an `nn.Dense`, or an `nn.Conv` with zero padding
      and no groups, dilation or mask.
    """
    layer = context.module
    if context.method_name != "__call__" or len(args) != 1:
        return None
    if type(layer) is nn.Dense:
        return lambda x: x
    return _get_conv_unfold_fn(layer, args[0]) if type(layer) is nn.Conv else None


def _get_conv_unfold_fn(layer: nn.Conv, x: Array) -> Callable[..., Array] | None:
    """Returns the function that unfolds `x` for `layer`, or None if `layer` is unsupported."""
    window: tuple[int, ...] = get_parameter(layer, "kernel").shape[:-2]
    dilations = (layer.input_dilation or 1, layer.kernel_dilation or 1)
    is_dilated = any(np.any(np.array(dilation) != 1) for dilation in dilations)
    if is_dilated or layer.feature_group_count != 1 or layer.mask is not None:
        return None
    if x.ndim != len(window) + 2 or layer.padding in ("CIRCULAR", "REFLECT", "CAUSAL"):
        return None
    strides = np.broadcast_to(layer.strides or 1, len(window)).tolist()
    if isinstance(layer.padding, str):
        pads: Any = jax.lax.padtype_to_pads(x.shape[1:-1], window, strides, layer.padding)
    else:
        sides = [layer.padding] * len(window) if isinstance(layer.padding, int) else layer.padding
        pads = [(side, side) if isinstance(side, int) else side for side in sides]
    return functools.partial(extract_patches, window=window, strides=strides, pads=pads)


def extract_patches(
    x: Array,
    window: tuple[int, ...],
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    axis: int = -1,
) -> Array:
    """Returns each window of `x` `[B, ..., C]` as one row, in the order of a flattened kernel.

    Args:
      x: the input. If `axis` is 0, it is `[C, ..., B]` and each window is a column.
      window: the kernel size on each spatial axis.
      strides: the stride on each spatial axis.
      pads: the (low, high) zero padding on each spatial axis.
      axis: the channel axis, -1 or 0.
    """
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)])
    window_counts = np.array(x.shape[1:-1]) - window + 1
    slices = [
        jax.lax.slice(
            x, (0, *offset, 0), (len(x), *(window_counts + offset), x.shape[-1]), (1, *strides, 1)
        )
        for offset in itertools.product(*map(range, window))
    ]
    return jnp.concatenate(slices, axis)
