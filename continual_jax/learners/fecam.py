"""FeCAM: a Mahalanobis distance for each class (Goswami et al., 2023)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from continual_jax.errors import require_positive
from continual_jax.examples import Examples
from continual_jax.learners.base import Learner
from continual_jax.learners.moments import (
    Means,
    compute_cholesky,
    compute_scatter_matrix,
    convert_scatter,
    pack_symmetric,
    unpack_symmetric,
)
from continual_jax.learners.order_free import (
    ColumnMap,
    Slots,
    get_group_indices,
    get_input_count,
    make_order_free_learner,
    require_classification_summary,
    to_feature_vectors,
)
from continual_jax.network import Network, map_in_batches
from continual_jax.type_aliases import PRNGKey


class Covariances(NamedTuple):
    """Each slot's mean, and its packed scatter matrix `[S, D, D // 2 + 1]` about that mean."""

    means: Means
    scatter: Array

    def merge(self, other: Covariances) -> Covariances:
        """Returns the statistics of the union of the examples in `self` and `other`."""
        scatter_correction = jax.lax.map(
            lambda g: pack_symmetric(jnp.outer(g, g)), self.means.compute_merge_offsets(other.means)
        )
        return Covariances(
            self.means.merge(other.means), self.scatter + other.scatter + scatter_correction
        )


def fecam(network: Network, *, shrinkage: float = 1.0, power: float = 1.0) -> Learner:
    """Returns a FeCAM learner, which stores each class's mean μ and covariance Σ.

    The score of x is −(x − μ)ᵀ R⁻¹ (x − μ) / 2. R is the correlation matrix of
    Σ + γ V₁ I + γ V₂ (1 − I), where V₁ is the mean of Σ's diagonal and V₂ that of its off-diagonal
    entries. A class whose examples are all equal has R = I.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      shrinkage: γ.
      power: the exponent of Tukey's transformation. The paper's 0.5 suits non-negative inputs.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.fecam(network), jax.random.key(0)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> cj.evaluate(learner, state, stream).tolist()
      [100.0, 0.0, 0.0]
    """
    require_positive(shrinkage=shrinkage)
    require_positive(1, power=power)
    slots, input_count = Slots.from_head(network.head), get_input_count(network)
    slot_count = len(slots.task)
    require_classification_summary(
        "fecam",
        network,
        2 * slot_count * input_count * (input_count + 4),
        "try mixture, ncm or ranpac",
    )

    def compute_features(batch: Examples) -> Array:
        return to_feature_vectors(network, batch.x, power)

    def init_summary(key: PRNGKey) -> Covariances:
        return Covariances(
            Means.empty(slots, input_count),
            jnp.zeros((slot_count, input_count, input_count // 2 + 1)),
        )

    def summarise_task(_: Covariances, task: Examples, key: PRNGKey) -> Covariances:
        means = Means.from_examples(slots, task, compute_features)
        slot_indices = slots.get_slot_indices(task)

        def compute_slot_scatter(slot: Array) -> Array:
            slot_examples = task._replace(real=task.real & (slot_indices == slot))
            return compute_scatter_matrix(
                slot_examples, lambda batch: compute_features(batch) - means.mean[slot]
            )

        return Covariances(means, jax.lax.map(compute_slot_scatter, jnp.arange(slot_count)))

    def compute_logits(summary: Covariances, x: Array, task: Array) -> Array:
        class_means = summary.means.pool_by_class(slots)
        inputs = to_feature_vectors(network, x, power)
        offsets = summary.means.compute_centring_offsets(class_means.mean[slots.classes])

        def score_class(example_count: Array, mean: Array, slot_indices: Array) -> Array:
            packed_scatters, slot_offsets = (
                a.at[slot_indices].get(mode="fill", fill_value=0)
                for a in (summary.scatter, offsets)
            )
            class_scatter = (
                unpack_symmetric(packed_scatters.sum(axis=0)) + slot_offsets.T @ slot_offsets
            )
            # R is invariant to the scale of Σ, so it would amplify a Σ that is only rounding error.
            has_variance = jnp.trace(class_scatter) > example_count * jnp.square(1e-5 * mean).sum()
            factor = compute_cholesky(
                jnp.where(
                    has_variance,
                    _compute_shrunk_correlation(class_scatter, shrinkage),
                    jnp.eye(input_count),
                )
            )
            whitener = solve_triangular(factor, jnp.eye(input_count), lower=True).T
            return (
                -map_in_batches(lambda v: jnp.square((v - mean) @ whitener).sum(1), inputs)[:, 0]
                / 2
            )

        scores = jax.lax.map(
            lambda c: jax.lax.cond(c[0] > 0, score_class, lambda *_: jnp.zeros(len(x)), *c),
            (*class_means, get_group_indices(slots.classes)),
        )
        return slots.compute_logits(scores.T[:, slots.classes], summary.means.count > 0, task)

    def convert_summary(summary: Covariances, source: Network, columns: ColumnMap) -> Covariances:
        columns = columns.apply_power(power)
        scatters = jax.lax.map(
            lambda packed_scatter: convert_scatter(packed_scatter, columns), summary.scatter
        )
        return Covariances(summary.means.convert(columns), scatters)

    return make_order_free_learner(
        init_summary, summarise_task, Covariances.merge, compute_logits, convert_summary
    )


def _compute_shrunk_correlation(covariance: Array, shrinkage: float) -> Array:
    """Returns the correlation matrix R of `covariance` after `shrinkage`, as defined in `fecam`."""
    size, trace = len(covariance), jnp.trace(covariance)
    off_diagonal_mean = (covariance.sum() - trace) / max(size * (size - 1), 1)
    shrunk_covariance = covariance + shrinkage * jnp.where(
        jnp.eye(size, dtype=bool), trace / size, off_diagonal_mean
    )
    deviation = jnp.sqrt(jnp.diagonal(shrunk_covariance))
    return shrunk_covariance / deviation / deviation[:, None]
