"""Kernels for a GPU or TPU: mixed precision, convolutions that batch, and no host synchronisation.

`target.Kernels` describes the public functions. A traced loop bound or branch condition would be
copied to the host at every training step, so the control flow here is static and masked.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from continual_jax.models.layers import Precision, extract_patches, has_custom_arithmetic
from continual_jax.models.transformer import Transformer

# A dense layer with fewer inputs multiplies in float32, and one with fewer outputs returns its
# float32 sums. Such layers read raw features or give predictions, and are cheap.
_MIN_BFLOAT16_UNITS = 64
_ATTENTION_MODULES = (nn.MultiHeadDotProductAttention, nn.DenseGeneral, nn.Einsum, Transformer)
_MAX_UNROLLED_PASSES = 4  # For `repeat_steps`, whose step is a pass through a network.
_MAX_UNROLLED_STEPS = 32  # For `repeat_while`, whose step is a few small kernels.


@contextlib.contextmanager
def override_layers(precision: Precision) -> Iterator[None]:
    """Within this context, Flax layers multiply in `precision`, and convolutions use `convolve`.

    In bfloat16, a layer's operands and result are rounded, and the result is cast back to its
    usual dtype. XLA fuses that cast into the consumer, so activations are stored in bfloat16,
    while the model's own arithmetic, such as a softmax or a scan's carry, stays in float32.
    A layer that sets `dtype` or `precision` is not rounded.
    """

    def apply_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_product = isinstance(layer, (nn.Dense, nn.Conv, *_ATTENTION_MODULES))
        if not is_product or context.method_name != "__call__":
            return call(*args, **kwargs)
        is_mixed = precision == "bfloat16" and not has_custom_arithmetic(layer)
        with contextlib.ExitStack() as stack:
            is_attention = is_mixed and isinstance(layer, _ATTENTION_MODULES)
            algorithm = "BF16_BF16_F32" if is_attention else "float32"
            stack.enter_context(jax.default_matmul_precision(algorithm))
            if type(layer) is nn.Conv and layer.conv_general_dilated is None:
                kernel = functools.partial(convolve, is_mixed=is_mixed)
                stack.enter_context(_override_field(layer, "conv_general_dilated", kernel))
            elif type(layer) is nn.Dense and is_mixed:
                stack.enter_context(_override_field(layer, "dot_general", _multiply_mixed))
            return call(*args, **kwargs)

    default_precision = "tensorfloat32" if precision == "bfloat16" else "float32"
    with jax.default_matmul_precision(default_precision), nn.intercept_methods(apply_layer):
        yield


def override_inference_layers() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which float32 products are not lowered to TF32 or bfloat16."""
    return override_layers("float32")


def repeat_steps[Carry](
    count: jax.Array | int, max_count: int, step: Callable[..., Carry], carry: Carry
) -> Carry:
    """Takes `max_count` steps, and discards those from index `count` on."""
    if isinstance(count, int):
        return jax.lax.fori_loop(0, count, step, carry, unroll=count <= _MAX_UNROLLED_PASSES)

    def take_masked_step(index: jax.Array, carry: Carry) -> Carry:
        return compute_if(index < count, lambda: step(index, carry), carry)

    return jax.lax.fori_loop(0, max_count, take_masked_step, carry)


def repeat_while[Carry](
    predicate: Callable[[Carry], jax.Array],
    max_count: int,
    step: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """Takes `max_count` steps, and discards those for which `predicate` fails."""

    def take_masked_step(_: jax.Array, carry: Carry) -> Carry:
        return compute_if(predicate(carry), lambda: step(carry), carry)

    unroll = max_count <= _MAX_UNROLLED_STEPS
    return jax.lax.fori_loop(0, max_count, take_masked_step, carry, unroll=unroll)


def compute_if[Result](
    predicate: jax.Array, compute: Callable[[], Result], default: Result
) -> Result:
    """Evaluates `compute` unconditionally, and selects it or `default` by `predicate`."""
    return optax.tree.where(predicate, compute(), default)


def compute_cross_entropies(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `[B]` losses, selecting each label's logit with a mask.

    The gradient of a gather would be a scatter, which XLA does not fuse.
    """
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    label_logits = jnp.where(is_label.any(axis=1), logits.sum(axis=1, where=is_label), jnp.nan)
    return jax.nn.logsumexp(logits, axis=1) - label_logits


def compute_gram(rows: jax.Array) -> jax.Array:
    """Returns `rows @ rows.T` as a single matrix product."""
    return rows @ rows.T


def convolve(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: Any,
    *,
    is_mixed: bool,
    **options: Any,
) -> jax.Array:
    """Computes `lax.conv_general_dilated` of `x` `[B, ..., I]` and `kernel` `[..., I, O]`.

    Under `vmap` that primitive becomes a grouped convolution, which gains nothing from more lanes.
    This function is a matrix product over patches, which becomes a batched product.

    Args:
      x, kernel, strides, padding, options: as `nn.Conv` passes them.
      is_mixed: whether to round float32 operands to bfloat16.
    """
    dtype, window = x.dtype, kernel.shape[:-2]
    if is_mixed and dtype == jnp.float32:
        x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
        options["precision"] = jax.lax.Precision.DEFAULT
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    if options["feature_group_count"] > 1 or set(dilations) != {1}:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options).astype(dtype)
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:-1], window, strides, padding)
    multiply = functools.partial(jnp.matmul, precision=options["precision"])
    input_count, output_count = kernel.shape[-2:]
    if strides[0] > 1 or math.prod(window[1:]) * input_count <= output_count:
        rows = extract_patches(x, window, strides, padding)
        return multiply(rows, kernel.reshape(-1, output_count)).astype(dtype)
    # A 3x3 patch is nine copies of its input. Unfolding all axes but the first makes three, and
    # three copies of the output, one for each kernel row, which are then shifted and summed.
    rows = extract_patches(x, (1, *window[1:]), strides, [(0, 0), *padding[1:]])
    kernel = kernel.reshape(window[0], -1, output_count).swapaxes(0, 1)
    partial_sums = jnp.split(multiply(rows, kernel.reshape(len(kernel), -1)), window[0], axis=-1)
    (padding_low, padding_high), zero = padding[0], jnp.zeros((), x.dtype)
    output = jnp.zeros((), dtype)
    for row, partial_sum in enumerate(partial_sums):
        shift = [(0, 0, 0)] * x.ndim
        shift[1] = (padding_low - row, padding_high + row + 1 - window[0], 0)
        output += jax.lax.pad(partial_sum, zero, shift).astype(dtype)
    # Without the barrier, XLA would store this sum and its gradient in float32.
    return jax.lax.optimization_barrier(output.astype(x.dtype)).astype(dtype)


def _multiply_mixed(
    x: jax.Array, kernel: jax.Array, dimension_numbers: Any, precision: None
) -> jax.Array:
    """Computes a dense layer's `lax.dot_general` with bfloat16 operands, unless it is narrow."""
    input_count, output_count = kernel.shape
    if x.dtype != jnp.float32 or input_count < _MIN_BFLOAT16_UNITS:
        return jax.lax.dot_general(x, kernel, dimension_numbers)
    return jax.lax.dot_general(
        x.astype(jnp.bfloat16),
        kernel.astype(jnp.bfloat16),
        dimension_numbers,
        jax.lax.Precision.DEFAULT,
        jnp.float32 if output_count < _MIN_BFLOAT16_UNITS else None,
    ).astype(jnp.float32)


@contextlib.contextmanager
def _override_field(layer: nn.Module, name: str, value: Any) -> Iterator[None]:
    """Sets the field `name`, which is None, of a bound `layer` for the duration of one call.

    The layer still reads, unboxes, masks and promotes its own parameters.
    """
    object.__setattr__(layer, name, value)
    try:
        yield
    finally:
        object.__setattr__(layer, name, None)
