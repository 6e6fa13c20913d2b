"""Second-moment matrices stored as a low-rank factor plus a diagonal, never as `[D, D]`."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.compression import Quantised, quantise, truncated_svd
from continual_jax.type_aliases import PRNGKey
from htcl_jax.consolidation.curvature import Curvature

Packed = Quantised
pack = quantise

_OVERSAMPLING = 8


def compute_gram(rows: Array, rank: int, key: PRNGKey) -> Curvature:
    """Approximates `rows`ᵀ`rows` by its leading `rank` directions and its exact diagonal.

    `rows` is `[N, D]`. Uses randomised subspace iteration (Halko et al., 2011), in O(N · D · rank)
    time.
    """
    chex.assert_rank(rows, 2)
    probe_count = min(rank + _OVERSAMPLING, rows.shape[1])
    probe = jax.random.normal(key, (rows.shape[1], probe_count), rows.dtype)
    factor = truncated_svd(rows, min(rank, probe_count), probe)
    return _make_moment(factor, jnp.square(rows).sum(axis=0))


def add_moments(a: Curvature, b: Curvature) -> Curvature:
    """Returns the exact sum of `a` and `b`, whose rank is the sum of their ranks."""
    return Curvature(a.diagonal + b.diagonal, jnp.concatenate([a.factor, b.factor], axis=1))


def truncate_rank(moment: Curvature, rank: int) -> Curvature:
    """Returns the leading `rank` directions of `moment`, with its full diagonal preserved."""
    return _make_moment(truncated_svd(moment.factor.T, rank), compute_full_diagonal(moment))


def compute_full_diagonal(moment: Curvature) -> Array:
    """Returns the diagonal `[D]` of the matrix that `moment` represents, factor included."""
    return moment.diagonal + jnp.square(moment.factor).sum(axis=1)


def make_quantised_zeros(*shape: int) -> Quantised:
    """Returns quantised zeros of `shape`. XLA would take seconds to constant-fold `quantise`."""
    return Quantised(jnp.zeros(shape, jnp.int8), jnp.zeros((*shape[:-1], 1)))


def to_vectors(moment: Curvature) -> Array:
    """Returns `[1 + R, D]`: the diagonal's square root (it quantises better), then the factor."""
    return jnp.concatenate([jnp.sqrt(moment.diagonal)[None], moment.factor.T])


def from_vectors(vectors: Array) -> Curvature:
    """Returns the moment that `to_vectors` converted to `vectors` `[1 + R, D]`."""
    return Curvature(jnp.square(vectors[0]), vectors[1:].T)


def _make_moment(factor: Array, total_diagonal: Array) -> Curvature:
    """Returns the moment with `factor` whose full diagonal is `total_diagonal`, where possible."""
    return Curvature(jnp.maximum(total_diagonal - jnp.square(factor).sum(axis=1), 0), factor)
