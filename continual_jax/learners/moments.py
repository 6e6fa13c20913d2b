"""Counts, means and scatter matrices that can be merged in any order."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.examples import Examples
from continual_jax.learners.order_free import ColumnMap, Slots, sum_batches

FeatureFn = Callable[[Examples], Array]


class Means(NamedTuple):
    """The number of examples `[S]` and their mean `[S, D]`, for each slot or each class."""

    count: Array  # type: ignore[assignment]  # It shadows `tuple.count`, and is in checkpoints.
    mean: Array

    @classmethod
    def empty(cls, slots: Slots, feature_count: int) -> Means:
        """Returns the means of zero examples, with `feature_count` features per slot."""
        return cls(
            jnp.zeros(len(slots.task), jnp.int32), jnp.zeros((len(slots.task), feature_count))
        )

    @classmethod
    def from_examples(cls, slots: Slots, examples: Examples, feature_fn: FeatureFn) -> Means:
        """Returns each slot's count and mean of `feature_fn` `[B, D]` over unmasked `examples`."""

        def sum_slots(batch: Examples) -> list[Array]:
            slot_indices = jnp.where(batch.real, slots.get_slot_indices(batch), -1)
            terms = (jnp.ones(len(slot_indices), jnp.int32), feature_fn(batch))
            return [jax.ops.segment_sum(term, slot_indices, len(slots.task)) for term in terms]

        count, total = sum_batches(sum_slots, examples)
        return cls(count, total / jnp.maximum(count, 1)[:, None])

    def merge(self, other: Means) -> Means:
        """Returns the means of the union. A slot filled in only one operand is copied exactly."""
        count = self.count + other.count
        fraction = (other.count / jnp.maximum(count, 1))[:, None]
        merged_mean = self.mean + fraction * (other.mean - self.mean)
        return Means(count, jnp.where(self.count[:, None] > 0, merged_mean, other.mean))

    def convert(self, columns: ColumnMap) -> Means:
        """Returns these means mapped through `columns`."""
        return Means(self.count, columns.transform(self.mean) * (self.count > 0)[:, None])

    def compute_merge_offsets(self, other: Means) -> Array:
        """Returns g `[S, D]`, where merging adds g gᵀ to a slot's scatter (Chan et al., 1979)."""
        weight = self.count * (other.count / jnp.maximum(self.count + other.count, 1))
        return jnp.sqrt(weight)[:, None] * (other.mean - self.mean)

    def pool_by_class(self, slots: Slots) -> Means:
        """Returns each class's count and mean, pooled over the tasks that contain it."""
        count = slots.sum_by_class(self.count)
        fraction = self.count / jnp.maximum(count, 1)[slots.classes]
        return Means(count, slots.sum_by_class(fraction[:, None] * self.mean))

    def compute_centring_offsets(self, centres: Array) -> Array:
        """Returns g `[S, D]`, where centring a slot's scatter on `centres` adds g gᵀ to it."""
        return jnp.sqrt(self.count)[:, None] * (self.mean - centres)

    @property
    def overall_mean(self) -> Array:
        """The mean of all examples `[D]`."""
        return self.count / jnp.maximum(self.count.sum(), 1) @ self.mean


class Moments(NamedTuple):
    """Each slot's mean, and the packed scatter matrix of all examples about their slots' means.

    The scatter is the double-word sum `high + low`, which has twice the precision of one float, so
    the order of the terms does not change how `high` is rounded.
    """

    means: Means
    high: Array
    low: Array

    @classmethod
    def empty(cls, slots: Slots, feature_count: int) -> Moments:
        """Returns the moments of zero examples, with `feature_count` features per slot."""
        zeros = jnp.zeros((feature_count, feature_count // 2 + 1))
        return cls(Means.empty(slots, feature_count), zeros, zeros)

    @classmethod
    def from_examples(cls, slots: Slots, examples: Examples, feature_fn: FeatureFn) -> Moments:
        """Returns the moments of `feature_fn` `[B, D]` over the unmasked `examples`."""
        means = Means.from_examples(slots, examples, feature_fn)
        packed_scatter = compute_scatter_matrix(
            examples, lambda batch: feature_fn(batch) - means.mean[slots.get_slot_indices(batch)]
        )
        return cls(means, packed_scatter, jnp.zeros_like(packed_scatter))

    def merge(self, other: Moments) -> Moments:
        """Returns the moments of the union of the examples in `self` and `other`."""
        offsets = self.means.compute_merge_offsets(other.means)
        high, error = _add_with_error(self.high, other.high)
        low = error + (self.low + other.low) + pack_symmetric(offsets.T @ offsets)
        return Moments(self.means.merge(other.means), *_add_with_error(high, low))

    def convert(self, columns: ColumnMap) -> Moments:
        """Returns these moments mapped through `columns`."""
        high = convert_scatter(self.high + self.low, columns)
        return Moments(self.means.convert(columns), high, jnp.zeros_like(high))

    def compute_scatter_about(self, centres: Array) -> Array:
        """Returns the scatter `[D, D]` about `centres`, which is `[D]` or `[S, D]`."""
        offsets = self.means.compute_centring_offsets(centres)
        return unpack_symmetric(self.high) + offsets.T @ offsets


def compute_scatter_matrix(examples: Examples, deviation_fn: FeatureFn) -> Array:
    """Returns the packed Σ d dᵀ over unmasked `examples`, where d is a row of `deviation_fn`."""

    def sum_outer_products(batch: Examples) -> Array:
        rows = jnp.where(batch.real[:, None], deviation_fn(batch), 0)
        return rows.T @ rows

    return pack_symmetric(sum_batches(sum_outer_products, examples))


def convert_scatter(packed_scatter: Array, columns: ColumnMap) -> Array:
    """Returns `packed_scatter` mapped through `columns`, packed again."""
    matrix = unpack_symmetric(packed_scatter)[columns.index[:, None], columns.index]
    return pack_symmetric(matrix * columns.gain[:, None] * columns.gain)


def pack_symmetric(matrix: Array) -> Array:
    """Packs a symmetric `matrix` `[D, D]` into `[D, D // 2 + 1]`.

    Row i holds the entries of row i from the diagonal onwards, wrapping around.
    """
    row = jnp.arange(len(matrix))[:, None]
    return matrix[row, (row + jnp.arange(len(matrix) // 2 + 1)) % len(matrix)]


def unpack_symmetric(packed_matrix: Array) -> Array:
    """Returns the symmetric matrix `[D, D]` that `pack_symmetric` packed as `packed_matrix`."""
    size = len(packed_matrix)
    row, column = jnp.arange(size)[:, None], jnp.arange(size)
    offset = (column - row) % size
    return packed_matrix[
        jnp.where(offset <= size // 2, row, column), jnp.minimum(offset, size - offset)
    ]


def compute_cholesky(matrix: Array) -> Array:
    """Returns the lower Cholesky factor of `matrix`, with diagonal jitter for stability."""
    jitter = 64 * jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix)
    return jnp.linalg.cholesky(matrix + jnp.diag(jitter))


def _add_with_error(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the rounded `a + b` and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    b_virtual = total - a
    return total, (a - (total - b_virtual)) + (b - b_virtual)
