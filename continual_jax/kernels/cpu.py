"""Kernels for a CPU: layers as row-major matrix products, and loops that skip unneeded work.

`target.Kernels` describes the public functions.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

from continual_jax.models.layers import (
    Precision,
    get_parameter,
    get_unfold_fn,
    has_custom_arithmetic,
)

type RearrangeFn = Callable[[jax.Array], jax.Array]  # It only copies values and pads with zeros.

# (rows, units): below both of these sizes, rounding costs more than a bfloat16 product saves.
_MIN_BFLOAT16_SIZES = ((32, 128), (1024, 16))
_BFLOAT16_NAN_BITS = 0x7FC0
_GRAM_BLOCK_COLUMNS = 4096


def override_layers(precision: Precision) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which dense and convolutional layers use `multiply_unfolded`.

    Large layers have operands in `precision`. Convolutions become matrix products because XLA's
    convolution gradients are over ten times slower inside a compiled loop.
    """

    def apply_layer(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, unfold = context.module, get_unfold_fn(context, args)
        if unfold is None or has_custom_arithmetic(layer):
            return call(*args, **kwargs)
        x, kernel = args[0], get_parameter(layer, "kernel")
        if x.dtype != kernel.dtype:
            return call(*args, **kwargs)
        *positions, input_count = jax.eval_shape(unfold, x).shape
        kernel, row_count = kernel.reshape(input_count, -1), math.prod(positions)
        is_large = any(
            row_count >= min_rows and min(kernel.shape) >= min_units
            for min_rows, min_units in _MIN_BFLOAT16_SIZES
        )
        is_mixed = precision == "bfloat16" and is_large and x.dtype == jnp.float32
        dtype, bias = jnp.bfloat16 if is_mixed else x.dtype, get_parameter(layer, "bias", 0)
        if type(layer) is nn.Dense:
            output = multiply_unfolded(_identity, dtype, x.reshape(row_count, input_count), kernel)
            return output.reshape(*positions, -1) + bias

        # With the batch as the last axis, a window is copied in long runs however few channels
        # it has, and no gradient needs a large transpose.
        def unfold_columns(x: jax.Array) -> jax.Array:
            return unfold(x, axis=0).reshape(input_count, row_count)

        operands = map(_constrain_row_major, (kernel.T, x.swapaxes(0, -1)))
        output = multiply_unfolded(unfold_columns, dtype, *operands) + jnp.reshape(bias, (-1, 1))
        return _constrain_row_major(output.reshape(-1, *positions[1:], len(x))).swapaxes(0, -1)

    return nn.intercept_methods(apply_layer)


def override_inference_layers() -> contextlib.AbstractContextManager[Any]:
    """Returns an empty context: a CPU's float32 products are already in full precision."""
    return contextlib.nullcontext()


def repeat_steps[Carry](
    count: jax.Array | int, max_count: int, step: Callable[..., Carry], carry: Carry
) -> Carry:
    """Applies `step` `count` times. `count` may be traced, and `max_count` is unused."""
    return jax.lax.fori_loop(0, count, step, carry)


def repeat_while[Carry](
    predicate: Callable[[Carry], jax.Array],
    max_count: int,
    step: Callable[[Carry], Carry],
    carry: Carry,
) -> Carry:
    """Applies `step` at most `max_count` times, and exits as soon as `predicate` is false."""
    return jax.lax.while_loop(
        lambda loop_state: (loop_state[0] < max_count) & predicate(loop_state[1]),
        lambda loop_state: (loop_state[0] + 1, step(loop_state[1])),
        (0, carry),
    )[1]


def compute_if[Result](
    predicate: jax.Array, compute: Callable[[], Result], default: Result
) -> Result:
    """Branches, so that `compute` costs nothing unless `predicate` holds."""
    return jax.lax.cond(predicate, compute, lambda: default)


def compute_cross_entropies(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `[B]` losses, selecting each label's logit with a gather."""
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def compute_gram(rows: jax.Array) -> jax.Array:
    """Sums over blocks of columns that fit the cache, which is twice as fast as one product."""
    block_count = rows.shape[1] // _GRAM_BLOCK_COLUMNS

    def add_block(index: jax.Array, total: jax.Array) -> jax.Array:
        start = index * _GRAM_BLOCK_COLUMNS
        block = jax.lax.dynamic_slice_in_dim(rows, start, _GRAM_BLOCK_COLUMNS, axis=1)
        return total + block @ block.T

    remainder = rows[:, block_count * _GRAM_BLOCK_COLUMNS :]
    total = remainder @ remainder.T
    return jax.lax.fori_loop(0, block_count, add_block, total) if block_count else total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def multiply_unfolded(
    unfold: RearrangeFn, dtype: DTypeLike, left: jax.Array, right: jax.Array
) -> jax.Array:
    """Returns `left @ unfold(right)`, `[M, K]` by `[K, N]`, with `dtype` operands in both passes.

    Sums and gradients have the dtype of `right`.
    """
    return _multiply_forward(unfold, dtype, left, right)[0]


def _multiply_forward(
    unfold: RearrangeFn, dtype: DTypeLike, left: jax.Array, right: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    a, b = cast_and_rearrange(_identity, dtype, left), cast_and_rearrange(unfold, dtype, right)
    return jnp.dot(a, b, preferred_element_type=right.dtype), (a, b, right)


def _multiply_backward(
    unfold: RearrangeFn, dtype: DTypeLike, residuals: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b, right = residuals
    dot = functools.partial(jnp.dot, preferred_element_type=right.dtype)
    g = cast_and_rearrange(_identity, dtype, cotangent)
    # A product is fastest with a row-major left operand, so whichever is smaller is transposed.
    if a.size > 2 * (g.size + b.size):
        b_gradient = _constrain_row_major(dot(cast_and_rearrange(transpose, dtype, g), a)).T
    else:
        b_gradient = dot(cast_and_rearrange(transpose, dtype, a), g)
    a_gradient = jnp.einsum("mn,kn->mk", g, b, preferred_element_type=right.dtype)
    return a_gradient, jax.vjp(unfold, right)[1](b_gradient)[0]


multiply_unfolded.defvjp(_multiply_forward, _multiply_backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def cast_and_rearrange(rearrange: RearrangeFn, dtype: DTypeLike, x: jax.Array) -> jax.Array:
    """Returns `rearrange(x.astype(dtype))`, where `dtype` is bfloat16 or that of `x`.

    XLA widens bfloat16 again in order to copy it, and rounds to it at a third of the speed of
    this integer arithmetic. So both are done on the bits.

    Examples:
      >>> cast_and_rearrange(transpose, jnp.bfloat16, jnp.array([[257.0, 259.0]])).tolist()
      [[256.0], [260.0]]
    """
    if dtype != jnp.bfloat16:
        return rearrange(x)
    if x.dtype == dtype:
        return rearrange(x.view(jnp.uint16)).view(dtype)
    bits = x.view(jnp.uint32)
    nearest_bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # Ties round to even.
    rounded_bits = jnp.where(jnp.isnan(x), _BFLOAT16_NAN_BITS, nearest_bits)
    return rearrange(rounded_bits.astype(jnp.uint16)).view(dtype)


@cast_and_rearrange.defjvp
def _cast_and_rearrange_jvp(
    rearrange: RearrangeFn, dtype: DTypeLike, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return cast_and_rearrange(rearrange, dtype, *primals), rearrange(*tangents).astype(dtype)


def transpose(x: jax.Array) -> jax.Array:
    """Returns `x.T`, materialised in row-major order."""
    return _constrain_row_major(_constrain_row_major(x).T)


def _constrain_row_major(x: jax.Array) -> jax.Array:
    """Returns `x`, materialised in row-major order.

    XLA then neither recomputes it for each consumer, nor folds a transpose into an adjacent
    product. That form of the product is slower, and has no bfloat16 kernel.
    """
    return with_layout_constraint(jnp.asarray(x), Layout(tuple(range(x.ndim))))


def _identity(x: jax.Array) -> jax.Array:
    return x
