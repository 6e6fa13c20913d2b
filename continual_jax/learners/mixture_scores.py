"""Log densities of each slot of `mixture`, from its stored `Components`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from continual_jax.learners.components import Components, Layout, invert_positive
from continual_jax.learners.moments import Means, compute_cholesky
from continual_jax.learners.order_free import Slots
from continual_jax.network import map_in_batches
from continual_jax.type_aliases import AnyArray, Scalar

_PRIOR_EXAMPLES = 4  # The pooled covariance's prior strength, in examples per input.
_VARIANCE_FLOOR = 1e-3  # As a fraction of an input's between-class variance.
_SHRINKAGE = 0.01  # As a fraction of an input's variance, plus one for a category or word.
# The linear model's shrinkage times the example count: per unit of kurtosis, and per input.
_KURTOSIS_SHRINKAGE, _WIDTH_SHRINKAGE = 0.25, 0.15
# An input whose kurtosis exceeds this has the excess added to its variance in the correction.
_MAX_KURTOSIS = 4.5
# The correction's weight rises to its maximum between these ratios of heterogeneity to chance.
_MIN_EVIDENCE, _FULL_EVIDENCE = 1.2, 2.2
# That maximum and the multiplier of the excess kurtosis, interpolated by the fraction of the
# heterogeneity that is in the per-input variances.
_VARIANCE_FRACTIONS, _MAX_WEIGHTS, _DAMPINGS = np.array([[0.3, 0.7], [1.0, 0.65], [0.2, 1.0]])


def score_mixture(
    summaries: Components,
    layout: Layout,
    x: Array,
    noise: Scalar,
    pooled_fraction: Scalar | None,
    is_image: bool,
) -> Array:
    """Returns each slot's log density `[N, S]` of `x` `[N, D]`, up to a constant in each row.

    A component has the covariance (1 − s) FᵀF + s P + N, where s is `pooled_fraction`. If that is
    None, there is no P, and no `[D, D]` matrix is formed.
    """
    means = Means(summaries.counts.sum(axis=1), summaries.mean)
    unit = compute_inverse_noise_scale(summaries, means, noise, is_image)
    if pooled_fraction is None:
        return _score_components(summaries, layout, x - means.overall_mean, lambda v: v * unit, 1.0)
    whitener, _ = _make_whitener(
        pooled_fraction * compute_pooled_covariance(summaries, layout, unit), 1.0, unit
    )
    return _score_components(
        summaries, layout, x - means.overall_mean, lambda v: v @ whitener, 1 - pooled_fraction
    )


def score_adaptively(
    summaries: Components,
    layout: Layout,
    slots: Slots,
    x: Array,
    noise: Scalar,
    is_indicator: AnyArray,
) -> Array:
    """Returns scores `[N, S]` of `x` `[N, D]`: a linear discriminant plus a weighted correction.

    The correction is the log ratio of a slot's mixture to a Gaussian with the pooled covariance.
    Its weight is zero unless the slots' covariances differ by more than sampling explains. Inputs
    with heavy tails, such as rare flags, are damped in it, since their variances are mostly noise.
    `is_indicator` `[D]` marks the inputs that are categories or words.
    """
    means = Means(summaries.counts.sum(axis=1), summaries.mean)
    example_count = jnp.maximum(means.count.sum(), 1)
    weights = means.count / example_count
    x = x - means.overall_mean
    centres = summaries.mean - means.overall_mean
    between_variance = _compute_between_variance(means)
    # Every variance below is in units of the input's total variance.
    unit = jnp.sqrt(invert_positive(weights @ jnp.square(summaries.deviation) + between_variance))
    variances = jnp.square(summaries.deviation * unit)
    variance = weights @ variances
    kurtosis = weights @ (summaries.kurtosis * jnp.square(variances * invert_positive(variance)))
    diagonal = (
        _SHRINKAGE * (noise * variance + is_indicator * unit**2)
        + _VARIANCE_FLOOR * between_variance * unit**2
    )
    diagonal = jnp.where(unit > 0, diagonal, 1)
    damped_diagonal = diagonal + variance * jnp.maximum(kurtosis - _MAX_KURTOSIS, 0)

    within_covariance = _pool_slot_covariances(summaries, layout, unit)
    whitener, _ = _make_whitener(within_covariance, damped_diagonal, jnp.ones_like(unit))
    precision = whitener @ whitener.T
    whitened_covariance = whitener.T @ within_covariance @ whitener
    # The expected squared distance of a slot's whitened covariance from the pooled one, times n.
    excess = jnp.maximum(kurtosis - 3, 0) @ jnp.square(variance * jnp.diagonal(precision))
    sampling_variance = (
        jnp.trace(whitened_covariance) ** 2 + jnp.square(whitened_covariance).sum() + excess
    )
    norms = jax.lax.map(
        lambda summary: _compute_squared_norm(summary, layout, unit, precision), summaries
    )
    heterogeneity = weights @ norms - jnp.square(whitened_covariance).sum()
    # The variance of a binary or count input is determined by its mean, so it adds no information.
    # Differences in the correlations therefore get more weight than those in the variances.
    diagonal_heterogeneity = weights @ jnp.square(
        (variances - variance) / (variance + damped_diagonal)
    ).sum(axis=1)
    correction_weights, variance_fraction = _weigh_corrections(
        means.count, heterogeneity, diagonal_heterogeneity, sampling_variance
    )
    damped_diagonal = diagonal + (damped_diagonal - diagonal) * jnp.interp(
        variance_fraction, _VARIANCE_FRACTIONS, _DAMPINGS
    )
    gaussian_whitener, log_determinant = _make_whitener(within_covariance, damped_diagonal, unit)

    pooled_fraction = compute_pooled_fraction(summaries, layout)
    residual = damped_diagonal + weights * summaries.left @ variances
    mixture_whitener, mixture_log_determinant = _make_whitener(
        pooled_fraction * compute_pooled_covariance(summaries, layout, unit), residual, unit
    )
    correction = _score_components(
        summaries, layout, x, lambda v: v @ mixture_whitener, 1 - pooled_fraction
    )
    correction -= _score_gaussians(x, centres, gaussian_whitener)
    correction += (log_determinant - mixture_log_determinant) / 2

    # Each task's mean of a class is shrunk towards the class mean, less so the more they differ.
    task_offsets = (summaries.mean - means.pool_by_class(slots).mean[slots.classes]) * (
        weights > 0
    )[:, None]
    degrees_of_freedom = (means.count > 0).sum() - (slots.sum_by_class(means.count) > 0).sum()
    distance = means.count @ jnp.square(task_offsets * unit @ whitener).sum(axis=1)
    retained_fraction = jnp.maximum(
        1 - degrees_of_freedom * jnp.trace(whitened_covariance) * invert_positive(distance), 0
    )
    rows = task_offsets * unit * jnp.sqrt(weights * (1 - retained_fraction**2))[:, None]
    shrinkage = (
        _KURTOSIS_SHRINKAGE * kurtosis + _WIDTH_SHRINKAGE * layout.input_count
    ) / example_count
    linear_whitener, _ = _make_whitener(
        within_covariance + rows.T @ rows, diagonal + shrinkage * variance, unit
    )
    scores = _score_gaussians(
        x, centres - (1 - retained_fraction) * task_offsets, linear_whitener, is_relative=True
    )
    return scores + correction_weights * correction


def compute_pooled_fraction(summaries: Components, layout: Layout) -> Array:
    """Returns the default weight s of the pooled covariance: 4 D / (4 D + mean component size)."""
    mean_component_size = summaries.counts.sum() / jnp.maximum((summaries.counts > 0).sum(), 1)
    return 1 / (1 + mean_component_size / (_PRIOR_EXAMPLES * layout.input_count))


def compute_inverse_noise_scale(
    summaries: Components, means: Means, noise: Scalar, is_image: bool
) -> Array:
    """Returns N^(−1/2) `[D]`, or zero for a constant input, which discriminates no classes."""
    weight = means.count / jnp.maximum(means.count.sum(), 1)
    variance = jnp.square(summaries.deviation)
    diagonal = noise * (0.5 if is_image else _SHRINKAGE) * weight @ variance
    diagonal += _VARIANCE_FLOOR * _compute_between_variance(means)
    if is_image:
        diagonal = jnp.full_like(diagonal, diagonal.mean())
    else:
        diagonal += weight * summaries.left @ variance
    return jnp.where(diagonal > 0, jax.lax.rsqrt(diagonal), 0)


def compute_pooled_covariance(summaries: Components, layout: Layout, unit: Array) -> Array:
    """Returns the pooled covariance P `[D, D]` of the inputs multiplied by `unit` `[D]`."""

    def compute_scatter(summary: Components) -> Array:
        rows = (
            summary.decode_directions(layout)
            * unit
            * jnp.sqrt(summary.counts[summary.get_component_indices(layout), None])
        )
        return rows.T @ rows

    return _average_scatter(summaries, layout, compute_scatter)


def _average_scatter(
    summaries: Components, layout: Layout, compute_scatter: Callable[[Components], Array]
) -> Array:
    """Returns the sum of `compute_scatter` over the filled slots, divided by the example count."""

    def add_slot(total: Array, summary: Components) -> tuple[Array, None]:
        return jax.lax.cond(
            summary.counts.any(), lambda: total + compute_scatter(summary), lambda: total
        ), None

    total, _ = jax.lax.scan(
        add_slot, jnp.zeros((layout.input_count, layout.input_count)), summaries
    )
    return total / jnp.maximum(summaries.counts.sum(), 1)


def _compute_between_variance(means: Means) -> Array:
    """Returns each input's variance between slots `[D]`, exactly zero if it is constant."""
    weight = means.count / jnp.maximum(means.count.sum(), 1)
    offsets = means.mean - means.mean[weight.argmax()]
    return weight @ jnp.square(offsets - weight @ offsets)


def _factor_covariance(summary: Components, layout: Layout, unit: Array) -> tuple[Array, Array]:
    """Returns A `[R + K, D]` and d `[D]`, where AᵀA + diag(d) is a slot's total covariance.

    As in probabilistic PCA, the variance that the directions do not explain is isotropic.
    """
    fractions = summary.counts / jnp.maximum(summary.counts.sum(), 1)
    directions, varying_count = summary.decode_directions(layout), (summary.deviation > 0).sum()
    residual_rank = varying_count - layout.direction_count / summary.count_components(layout)
    residual_variance = jnp.where(
        residual_rank >= 1, jnp.minimum(summary.left * varying_count / residual_rank, 1), 0
    )
    squared_norms = jnp.square(directions * invert_positive(summary.deviation)).sum(axis=1)
    energies = fractions[summary.get_component_indices(layout)] * jnp.maximum(
        1 - residual_variance * invert_positive(squared_norms), 0
    )
    rows = jnp.concatenate([directions, summary.offsets.values * summary.deviation]) * unit
    return rows * jnp.sqrt(jnp.r_[energies, fractions])[:, None], residual_variance * (
        summary.deviation * unit
    ) ** 2


def _pool_slot_covariances(summaries: Components, layout: Layout, unit: Array) -> Array:
    def compute_scatter(summary: Components) -> Array:
        rows, diagonal = _factor_covariance(summary, layout, unit)
        return summary.counts.sum() * (rows.T @ rows + jnp.diag(diagonal))

    return _average_scatter(summaries, layout, compute_scatter)


def _compute_squared_norm(
    summary: Components, layout: Layout, unit: Array, precision: Array
) -> Array:
    """Returns tr(ΛCΛC) for the slot's covariance C and Λ = `precision`, without forming C."""
    rows, diagonal = _factor_covariance(summary, layout, unit)
    product = rows @ precision
    cross_term = jnp.square(product).sum(axis=0) @ diagonal
    return jnp.square(product @ rows.T).sum() + 2 * cross_term + diagonal @ precision**2 @ diagonal


def _weigh_corrections(
    counts: Array, heterogeneity: Array, diagonal_heterogeneity: Array, sampling_variance: Array
) -> tuple[Array, Array]:
    """Returns the correction weights `[S]`, and the diagonal's fraction of the heterogeneity.

    A slot with fewer examples than the others gets a lower weight.

    Args:
      counts: each slot's number of examples `[S]`.
      heterogeneity: the mean squared distance of the slots' covariances from the pooled one.
      diagonal_heterogeneity: the part of that distance that is on the diagonal.
      sampling_variance: that distance for a slot of n examples with the pooled covariance, times n.
    """
    filled_count = (counts > 0).sum()
    null_heterogeneity = (filled_count - 1) * sampling_variance / jnp.maximum(counts.sum(), 1)
    excess = jnp.maximum(heterogeneity - null_heterogeneity, 0)
    evidence = heterogeneity * invert_positive(null_heterogeneity)
    variance_fraction = jnp.where(excess > 0, diagonal_heterogeneity / excess, 1)
    weight = jnp.clip((evidence - _MIN_EVIDENCE) / (_FULL_EVIDENCE - _MIN_EVIDENCE), 0, 1)
    weight *= jnp.interp(variance_fraction, _VARIANCE_FRACTIONS, _MAX_WEIGHTS)
    reliability = counts * excess * invert_positive(counts * excess + sampling_variance)
    relative_reliability = jnp.minimum(
        reliability * filled_count * invert_positive(reliability.sum()), 1
    )
    return weight * relative_reliability, variance_fraction


def _make_whitener(covariance: Array, diagonal: Scalar, unit: Array) -> tuple[Array, Array]:
    """Returns W `[D, D]` and log det Σ, where Σ = `covariance` + diag(`diagonal`).

    Σ is of inputs that are multiplied by `unit`, and x W whitens x before that multiplication.
    """
    factor = compute_cholesky(covariance + diagonal * jnp.eye(len(unit)))
    whitener = solve_triangular(factor, jnp.diag(unit), lower=True).T
    return whitener, 2 * jnp.log(jnp.diagonal(factor)).sum()


def _score_gaussians(x: Array, centres: Array, whitener: Array, is_relative: bool = False) -> Array:
    """Returns −‖(x − centre) `whitener`‖² / 2 `[N, S]`, less the x-only term if `is_relative`."""
    whitened_centres = centres @ whitener
    scores = x @ (whitener @ whitened_centres.T) - jnp.square(whitened_centres).sum(axis=1) / 2
    return scores if is_relative else scores - jnp.square(x @ whitener).sum(axis=1)[:, None] / 2


def _score_components(
    summaries: Components,
    layout: Layout,
    x: Array,
    whiten: Callable[[Array], Array],
    component_fraction: Scalar,
) -> Array:
    """Returns each slot's log density `[N, S]` of `whiten(x)`, for `x` centred on the overall mean.

    Each component's FᵀF is multiplied by `component_fraction`.
    """
    overall_mean = Means(summaries.counts.sum(axis=1), summaries.mean).overall_mean
    inputs = whiten(x)

    def score_slot(summary: Components) -> Array:
        directions = whiten(summary.decode_directions(layout)) * component_fraction**0.5
        offsets = whiten(summary.offsets.values * summary.deviation)
        fractions = summary.counts / summary.counts.sum()
        log_density_fn = _make_log_density(
            directions, summary.get_component_indices(layout), offsets, fractions
        )
        mean = whiten(summary.mean - overall_mean)
        return map_in_batches(lambda z: log_density_fn(z - mean), inputs)[:, 0]

    return jax.lax.map(
        lambda summary: jax.lax.cond(
            summary.counts.any(), score_slot, lambda _: jnp.zeros(len(x)), summary
        ),
        summaries,
    ).T


def _make_log_density(
    directions: Array, component_indices: Array, offsets: Array, counts: Array
) -> Callable[[Array], Array]:
    """Returns `z [N, D] -> log Σₖ countₖ N(z; offsetₖ, I + Fₖᵀ Fₖ)`, up to a constant.

    Fₖ is the rows of `directions` whose `component_indices` entry is k. The inverse and the
    determinant use the Woodbury identity.
    """
    memberships = jax.nn.one_hot(component_indices, len(counts))
    factor = compute_cholesky(
        jnp.eye(len(component_indices))
        + (memberships @ memberships.T) * (directions @ directions.T)
    )
    axes = solve_triangular(factor, directions, lower=True)
    constant = jnp.square(offsets).sum(axis=1) + 2 * jnp.log(jnp.diagonal(factor)) @ memberships
    projection = jnp.concatenate([axes, offsets]).T
    centres = (axes * offsets[component_indices]).sum(axis=1)

    def compute_log_density(z: Array) -> Array:
        axis_products, offset_products = jnp.split(z @ projection, [len(component_indices)], axis=1)
        distance = jnp.square(z).sum(axis=1, keepdims=True) - 2 * offset_products + constant
        distance -= jnp.square(axis_products - centres) @ memberships
        return jax.nn.logsumexp(jnp.log(counts) - distance / 2, axis=1)

    return compute_log_density
