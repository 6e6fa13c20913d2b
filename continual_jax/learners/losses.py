"""Loss terms for learners' objectives. Every mean excludes the masked rows."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.examples import Examples, masked_mean
from continual_jax.kernels.target import get_kernels
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import PRNGKey


class Scored(NamedTuple):
    """A batch of `examples`, and the model's `logits` `[B, C]` for it."""

    logits: Array
    examples: Examples


def example_losses(batch: Scored) -> Array:
    """Returns each example's cross-entropy `[B]`, or its squared error for float targets."""
    if jnp.issubdtype(batch.examples.y.dtype, jnp.floating):
        return jnp.square(batch.logits[:, 0] - batch.examples.y)
    return get_kernels().compute_cross_entropies(batch.logits, batch.examples.y)


def cross_entropy(*batches: Scored) -> Array:
    """Returns the mean of `example_losses` over the unmasked examples of all `batches`.

    >>> rows = Examples(None, jnp.array([0, 1]), None, real=jnp.array([True, False]))
      >>> round(float(cross_entropy(Scored(jnp.zeros((2, 2)), rows))), 3)
      0.693
    """
    losses = jnp.concatenate([example_losses(batch) for batch in batches])
    return masked_mean(losses, jnp.concatenate([batch.examples.real for batch in batches]))


def logit_error(batch: Scored) -> Array:
    """Returns the mean squared error between `batch.logits` and `batch.examples.logits`."""
    errors = jnp.square(batch.logits - cast(Array, batch.examples.logits)).mean(axis=-1)
    return masked_mean(errors, batch.examples.real)


def batch_loss(network: Network, weights: Weights, batch: Examples, key: PRNGKey) -> Array:
    """Returns the `cross_entropy` of `batch` in training mode, with no replay or penalty term."""
    return cross_entropy(Scored(network.train_logits(weights, batch, key)[0], batch))


def batch_gradient(
    network: Network, weights: Weights, batch: Examples, key: PRNGKey
) -> optax.Updates:
    """Returns the gradient of `batch_loss` with respect to `weights.params`."""
    return jax.grad(lambda p: batch_loss(network, weights._replace(params=p), batch, key))(
        weights.params
    )
