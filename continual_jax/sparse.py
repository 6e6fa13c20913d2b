"""Sparse inputs, stored as `[K, 2]` pairs of (flat index, value) and padded with zeros."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax.models.layers import get_parameter


def pack(matrix: Any, entries: int | None = None) -> np.ndarray:
    """Packs the rows of a sparse matrix into a fixed-shape array.

    Args:
      matrix: a SciPy CSR matrix, `[N, D]`.
      entries: K, the number of entries to store per row, by descending magnitude. Defaults to the
        maximum number of non-zeros in a row.

    Returns:
      float32 pairs of (column index, value), `[N, K, 2]`.
    """
    nonzero_counts = np.diff(matrix.indptr)
    row_indices = np.repeat(np.arange(len(nonzero_counts)), nonzero_counts)
    order = np.lexsort((matrix.indices, -np.abs(matrix.data), row_indices))
    rank_in_row = np.arange(len(row_indices)) - matrix.indptr[row_indices]
    packed = np.zeros(
        (len(nonzero_counts), entries or nonzero_counts.max(initial=1), 2), np.float32
    )
    is_stored = rank_in_row < packed.shape[1]
    packed[row_indices[is_stored], rank_in_row[is_stored]] = np.c_[matrix.indices, matrix.data][
        order[is_stored]
    ]
    return packed


def unpack(x: Array) -> tuple[Array, Array]:
    """Splits packed inputs `x` `[..., K, 2]` into flat indices and values, each `[..., K]`."""
    return x[..., 0].astype(jnp.int32), x[..., 1]


def densify(indices: Array, values: Array, shape: tuple[int, ...]) -> Array:
    """Scatters `values` `[B, K]` to flat `indices` of a `[B, *shape]` array, summing duplicates."""
    zeros = jnp.zeros((len(values), math.prod(shape)), values.dtype)
    return zeros.at[jnp.arange(len(values))[:, None], indices].add(values).reshape(-1, *shape)


def use_sparse_matmul(
    indices: Array, values: Array, dense_input: Array
) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `nn.Dense` applied to `dense_input` gathers its kernel's rows.

    `dense_input` must be the `densify` of `indices` and `values`, and is matched by identity. XLA
    then never materialises it, unless the model also uses it in another operation.
    """

    def intercept_dense(next_fn: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        is_default_dense = type(layer) is nn.Dense and layer.dtype is None
        if not (
            is_default_dense
            and context.method_name == "__call__"
            and args
            and args[0] is dense_input
        ):
            return next_fn(*args, **kwargs)
        kernel = jnp.asarray(get_parameter(layer, "kernel"))
        row, column = jnp.divmod(indices, dense_input.shape[-1])
        values_by_row = jax.nn.one_hot(row, math.prod(dense_input.shape[1:-1])) * values[..., None]
        product = jnp.einsum("bkr,bko->bro", values_by_row, kernel.at[column].get(mode="clip"))
        return product.reshape(*dense_input.shape[:-1], -1) + get_parameter(layer, "bias", 0.0)

    return nn.intercept_methods(intercept_dense)
