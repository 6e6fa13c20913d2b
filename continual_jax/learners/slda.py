"""Streaming linear discriminant analysis (Hayes and Kanan, 2020)."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from continual_jax.errors import require_positive
from continual_jax.examples import Examples
from continual_jax.learners.base import Learner
from continual_jax.learners.moments import Moments, compute_cholesky
from continual_jax.learners.ncm import compute_nearest_mean_logits
from continual_jax.learners.order_free import (
    Slots,
    get_input_count,
    make_order_free_learner,
    require_classification_summary,
    to_feature_vectors,
)
from continual_jax.network import Network
from continual_jax.type_aliases import PRNGKey


def slda(network: Network, *, shrinkage: float = 0.01, power: float = 1.0) -> Learner:
    """Returns an SLDA learner, which stores each class's mean μ and one shared covariance Σ.

    With Λ = ((1 − ε) Σ + ε I)⁻¹, the score of x is μᵀ Λ x − μᵀ Λ μ / 2. Σ is the exact within-class
    covariance. The paper's running estimate converges to it, but depends on the example order.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      shrinkage: ε. The paper's is 0.0001.
      power: the exponent applied to each input. 0.5 suits non-negative inputs.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.slda(network), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> cj.evaluate(learner, state, stream).tolist()
      [100.0, 0.0, 0.0]
    """
    require_positive(1, shrinkage=shrinkage, power=power)
    slots, input_count = Slots.from_head(network.head), get_input_count(network)
    require_classification_summary(
        "slda", network, 4 * input_count * (input_count + len(slots.task)), "try ncm or ranpac"
    )
    feature_fn = functools.partial(to_feature_vectors, network, power=power)

    def summarise_task(_: Moments, task: Examples, key: PRNGKey) -> Moments:
        return Moments.from_examples(slots, task, lambda batch: feature_fn(batch.x))

    def compute_logits(moments: Moments, x: Array, task: Array) -> Array:
        means = moments.means
        within_scatter = moments.compute_scatter_about(
            means.pool_by_class(slots).mean[slots.classes]
        )
        covariance = within_scatter / jnp.maximum(means.count.sum(), 1)
        factor = compute_cholesky((1 - shrinkage) * covariance + shrinkage * jnp.eye(input_count))
        return compute_nearest_mean_logits(
            slots, means, functools.partial(cho_solve, (factor, True)), feature_fn, x, task
        )

    return make_order_free_learner(
        lambda _: Moments.empty(slots, input_count),
        summarise_task,
        Moments.merge,
        compute_logits,
        lambda moments, _, columns: moments.convert(columns.apply_power(power)),
    )
