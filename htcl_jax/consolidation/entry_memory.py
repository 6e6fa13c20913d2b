"""Class memory for sparse inputs: each feature's frequency and its mean nonzero value.

Samples from a Gaussian would be dense, unlike a bag of words or a graph node's features.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax import sparse
from continual_jax.compression import Quantised, quantise
from continual_jax.examples import Examples
from continual_jax.learners.order_free import Slots
from continual_jax.network import Network
from continual_jax.type_aliases import AnyArray, PRNGKey
from htcl_jax.consolidation.base import ClassMemory, SampleFn
from htcl_jax.consolidation.moments import make_quantised_zeros

_QUANTILE_COUNT = 1 << 14


def make_entry_memory(network: Network) -> ClassMemory:
    """Returns a memory that stores, per class, two bytes per feature and the mean entry count."""
    slots, feature_count = Slots.from_head(network.head), math.prod(network.inputs.sparse)
    slot_count = len(slots.task)

    def remember(
        summary: tuple[Quantised, Array], examples: Examples, _: PRNGKey
    ) -> tuple[Quantised, Array]:
        slot_indices = slots.get_slot_indices(examples)

        def update_slot(
            indexed_slot: tuple[Array, tuple[Quantised, Array]],
        ) -> tuple[Quantised, Array]:
            is_in_slot = examples.real & (slot_indices == indexed_slot[0])

            def summarise_slot() -> tuple[Quantised, Array]:
                vectors, mean_entry_count = compute_entry_statistics(
                    examples.x, is_in_slot, feature_count
                )
                return quantise(vectors), mean_entry_count

            return jax.lax.cond(is_in_slot.any(), summarise_slot, lambda: indexed_slot[1])

        return jax.lax.map(update_slot, (jnp.arange(slot_count), summary))

    def make_sampler(summary: tuple[Quantised, Array], _: PRNGKey) -> SampleFn:
        sample = make_entry_sampler(summary[0].values, summary[1], network.inputs.shape[0])
        return lambda indices, samples_per_slot, key: sample(
            jnp.repeat(indices, samples_per_slot), key
        )

    return ClassMemory(
        lambda: (make_quantised_zeros(slot_count, 2, feature_count), jnp.zeros(slot_count)),
        remember,
        make_sampler,
    )


def compute_entry_statistics(x: Array, mask: Array, feature_count: int) -> tuple[Array, Array]:
    """Computes per-feature statistics of sparse examples.

    Args:
      x: packed sparse inputs `[N, K, 2]`.
      mask: `[N]`, true for the examples to include.
      feature_count: the length D of a dense input.

    Returns:
      An array `[2, D]`, and the mean number of nonzero entries per example. Row 0 is the square
      root of each feature's frequency, which quantises better than the frequency. Row 1 is the
      feature's mean nonzero value.
    """
    feature_indices, values = sparse.unpack(x)
    is_present = (values != 0) & mask[:, None]
    counts, sums = (
        jnp.zeros(feature_count).at[feature_indices].add(is_present * term)
        for term in (1.0, values)
    )
    frequencies = counts / jnp.maximum(mask.sum(), 1)
    return jnp.stack([jnp.sqrt(frequencies), sums / jnp.maximum(counts, 1)]), frequencies.sum()


def make_entry_sampler(
    vectors: Array, mean_entry_counts: Array, max_entry_count: int
) -> Callable[[AnyArray, PRNGKey], Array]:
    """Returns `(class_indices [M], key) -> [M, max_entry_count, 2]`, which samples sparse inputs.

    `vectors` `[S, 2, D]` and `mean_entry_counts` `[S]` are the stacked results of
    `compute_entry_statistics` for S classes.
    """
    cumulative = jnp.cumsum(jnp.square(vectors[:, 0]), axis=1)
    quantiles = (jnp.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT * cumulative[:, -1:]
    feature_indices = jax.vmap(jnp.searchsorted)(cumulative, quantiles)
    table = jnp.stack(
        [feature_indices, jnp.take_along_axis(vectors[:, 1], feature_indices, axis=1)], axis=-1
    )

    def sample(class_indices: AnyArray, key: PRNGKey) -> Array:
        quantile_indices = (
            jax.random.bits(key, (len(class_indices), max_entry_count), jnp.uint16)
            % _QUANTILE_COUNT
        )
        is_present = jnp.arange(max_entry_count) < mean_entry_counts[class_indices, None]
        return table[class_indices[:, None], quantile_indices] * is_present[..., None]

    return sample
