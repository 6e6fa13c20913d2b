"""Per-parameter importance estimates, and the quadratic penalty that they weight."""

from collections.abc import Callable

import jax
import optax
from jax import Array

from continual_jax.type_aliases import Params, PyTree


def sum_squared_gradients(
    loss_fn: Callable[[Params, PyTree], Array], params: Params, rows: PyTree, row_weights: Array
) -> Params:
    """Returns Σᵢ `row_weights[i]` · (∇ `loss_fn(params, rows)[i]`)², computed one row at a time.

    Args:
      loss_fn: `(params, batch) -> [B]`, the per-example losses.
      params: the parameters to differentiate with respect to. The result has their structure.
      rows: a pytree of arrays `[N, ...]`.
      row_weights: `[N]`.
    """

    def add_row(total: Params, item: tuple[PyTree, Array]) -> tuple[Params, None]:
        row, row_weight = item
        batch = jax.tree.map(lambda column: column[None], row)
        gradient = jax.grad(lambda params: loss_fn(params, batch)[0])(params)
        return jax.tree.map(lambda t, g: t + row_weight * g**2, total, gradient), None

    return jax.lax.scan(add_row, optax.tree.zeros_like(params), (rows, row_weights))[0]


def compute_weighted_drift(importance: Params, params: Params, anchor: Params) -> Array:
    """Returns Σ `importance` · (`params` − `anchor`)² over all entries."""
    terms = jax.tree.map(lambda i, w, a: i * (w - a) ** 2, importance, params, anchor)
    return optax.tree.sum(terms)
