"""Fitting, merging and quantisation of one class's mixture of low-rank Gaussians."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from continual_jax.compression import Quantised, quantise
from continual_jax.errors import require
from continual_jax.examples import Examples, subsample_examples
from continual_jax.learners.order_free import ColumnMap, sum_batches
from continual_jax.type_aliases import PRNGKey

_LLOYD_STEPS = 10
_POWER_STEPS = 3
_OVERSAMPLING_COUNT = 8  # Extra columns in the subspace iteration.
_EXTRA_EXAMPLES_PER_COMPONENT = 50  # Each component needs D plus this many examples, for D inputs.
_DEVIATION_LEVELS_PER_OCTAVE, _KURTOSIS_LEVELS_PER_OCTAVE = (
    4,
    12,
)  # Quantisation levels per factor of two.


class Layout(NamedTuple):
    """The static sizes of a class's `Components`.

    Attributes:
      input_count: D, the number of inputs.
      max_components: K, the maximum number of components.
      direction_count: R, the total number of principal directions over all components.
      bits: the number of bits per entry of a direction.
      is_adaptive: whether the summary has `exact_deviation`, `kurtosis_codes` and `in_use`,
        instead of `octaves` and `largest`.
    """

    input_count: int
    max_components: int
    direction_count: int
    bits: int
    is_adaptive: bool = False


class Components(NamedTuple):
    """One class's quantised mixture. With k active components, direction j belongs to j mod k.

    The field names are paths in checkpoints.

    Attributes:
      counts: `[K]`, the number of examples in each component.
      mean: `[D]`, the class mean.
      octaves: `[D]`, uint8 codes of the log of each input's standard deviation in the class,
        relative to `largest`. None if the layout is adaptive.
      largest: the maximum of those standard deviations. None if the layout is adaptive.
      offsets: `[K, D]`, each component's mean minus `mean`, in standard deviations.
      codes: `[R, bits · D / 8]`, the bit-packed principal directions, in standard deviations.
      steps: `[R]`, each direction's quantisation step.
      left: the fraction of the class's variance that the offsets and directions do not explain.
      exact_deviation: `[D]`, each input's standard deviation in the class. Adaptive layouts only.
      kurtosis_codes: `[D]`, uint8 codes of the log of each input's kurtosis. Adaptive layouts only.
      in_use: k. Adaptive layouts only.
    """

    counts: Array
    mean: Array
    octaves: Array | None
    largest: Array | None
    offsets: Quantised
    codes: Array
    steps: Array
    left: Array
    exact_deviation: Array | None = None
    kurtosis_codes: Array | None = None
    in_use: Array | None = None

    @classmethod
    def empty(cls, layout: Layout, *batch_shape: int) -> Components:
        """Returns summaries of zero examples, with leading dimensions `batch_shape`."""
        input_count, max_components, direction_count, bits, is_adaptive = layout

        def make_zeros(*shape: int, dtype: DTypeLike = float) -> Array:
            return jnp.zeros((*batch_shape, *shape), dtype)

        offsets = Quantised(
            make_zeros(max_components, input_count, dtype=jnp.int8), make_zeros(max_components, 1)
        )
        codes = make_zeros(direction_count, -(-input_count * bits // 8), dtype=jnp.uint8)
        counts = make_zeros(max_components, dtype=jnp.int32)
        octaves = make_zeros(input_count, dtype=jnp.uint8)
        summary = cls(
            counts,
            make_zeros(input_count),
            octaves,
            make_zeros(),
            offsets,
            codes,
            make_zeros(direction_count),
            make_zeros(),
        )
        if not is_adaptive:
            return summary
        return summary._replace(
            octaves=None,
            largest=None,
            exact_deviation=make_zeros(input_count),
            kurtosis_codes=octaves,
            in_use=make_zeros(dtype=jnp.int32),
        )

    @property
    def deviation(self) -> Array:
        """Each input's standard deviation `[..., D]`, within 10% if it is quantised."""
        if self.octaves is None:
            assert self.exact_deviation is not None
            return self.exact_deviation
        assert self.largest is not None
        ratio = jnp.exp2((self.octaves.astype(float) - 255) / _DEVIATION_LEVELS_PER_OCTAVE)
        return jnp.where(self.octaves > 0, self.largest[..., None] * ratio, 0)

    @property
    def kurtosis(self) -> Array:
        """Each input's fourth moment over its squared variance, `[..., D]`."""
        assert self.kurtosis_codes is not None
        return jnp.exp2(self.kurtosis_codes / _KURTOSIS_LEVELS_PER_OCTAVE)

    def count_components(self, layout: Layout) -> Array:
        """Returns the number k of active components, which is at least 1."""
        if self.in_use is None:
            return _compute_component_count(self.counts.sum(), layout.input_count, layout)
        return jnp.maximum(self.in_use, 1)

    def unpack_levels(self, layout: Layout) -> Array:
        """Returns the directions' codes `[R, D]`, each from 0 to 2^bits − 1."""
        digits = jnp.unpackbits(self.codes, axis=1, count=layout.input_count * layout.bits)
        digits = digits.reshape(layout.direction_count, layout.input_count, layout.bits)
        return (digits << jnp.arange(layout.bits, dtype=jnp.uint8)).sum(axis=2, dtype=float)

    def get_component_indices(self, layout: Layout) -> Array:
        """Returns the index of each direction's component, `[R]`."""
        return jnp.arange(layout.direction_count) % self.count_components(layout)

    def decode_directions(self, layout: Layout) -> Array:
        """Returns the directions `[R, D]`, each scaled by the standard deviation along it."""
        levels = self.unpack_levels(layout)
        return (levels - (2**layout.bits - 1) / 2) * self.steps[:, None] * self.deviation


def fit_components(
    examples: Examples, layout: Layout, same_units: bool, key: PRNGKey
) -> Components:
    """Clusters one class by k-means, and computes each cluster's principal directions.

    Args:
      examples: the class's examples, with `x` of shape `[N, D]`. Masked rows are ignored.
      layout: the sizes of the result.
      same_units: whether all inputs have the same unit. If not, each is standardised first.
      key: a PRNG key for the initial centroids and the subspace iteration.

    Returns:
      The quantised summary.
    """
    cluster_key, probe_key = jax.random.split(key)
    example_count, reference_input = examples.size, examples.x[examples.real.argmax()]

    def centre_batch(centre: Array, batch: Examples) -> Array:
        return jnp.where(batch.real[:, None], batch.x - centre, 0)

    # Centring on one example makes the mean of a constant input exact.
    mean = (
        reference_input
        + sum_batches(lambda b: centre_batch(reference_input, b).sum(axis=0), examples)
        / example_count
    )
    exact_deviation = jnp.sqrt(
        sum_batches(lambda b: jnp.square(centre_batch(mean, b)).sum(axis=0), examples)
        / example_count
    )
    fourth_power_sum = sum_batches(
        lambda b: ((centre_batch(mean, b) * invert_positive(exact_deviation)) ** 4).sum(axis=0),
        examples,
    )
    summary = _encode_marginals(
        layout, example_count, mean, exact_deviation, fourth_power_sum / example_count
    )
    unit = jnp.ones_like(mean) if same_units else summary.deviation
    examples = examples._replace(x=(examples.x - mean) * invert_positive(unit))

    component_count = summary._replace(counts=example_count).count_components(layout)
    counts, centres, assignments = _run_k_means(
        examples, layout.max_components, component_count, cluster_key
    )
    rank = min(layout.direction_count, layout.input_count)

    def compute_directions(component: Array) -> Array:
        """Returns the top `rank` directions `[rank, D]` of `component`, in descending variance."""
        component_examples = examples._replace(real=examples.real & (assignments == component))

        def multiply_covariance(basis: Array) -> Array:
            def multiply_batch(batch: Examples) -> Array:
                rows = centre_batch(centres[component], batch)
                return (rows @ basis).T @ rows

            return sum_batches(multiply_batch, component_examples).T / component_examples.size

        # Subspace iteration (Halko et al., 2011), which never forms the covariance.
        probe = jax.random.normal(probe_key, (layout.input_count, rank + _OVERSAMPLING_COUNT))
        basis = jax.lax.fori_loop(
            0,
            _POWER_STEPS,
            lambda _, basis: jnp.linalg.qr(multiply_covariance(basis))[0],
            probe[:, : layout.input_count],
        )
        variances, eigenvectors = jnp.linalg.eigh(basis.T @ multiply_covariance(basis))
        return (basis @ eigenvectors * jnp.sqrt(jnp.maximum(variances, 0))).T[::-1][:rank]

    component_directions = jax.lax.map(
        lambda k: jax.lax.cond(
            counts[k] > 1, compute_directions, lambda _: jnp.zeros((rank, len(mean))), k
        ),
        jnp.arange(layout.max_components),
    )
    return _encode_components(
        summary._replace(counts=counts),
        layout,
        exact_deviation,
        unit,
        centres,
        component_directions,
    )


def merge_slots(
    summaries: Components, other_summaries: Components, layout: Layout, same_units: bool
) -> Components:
    """Merges two summaries `[S]` slot by slot. A slot filled in only one is copied exactly."""

    def merge_slot(pair: tuple[Components, Components]) -> Components:
        old, new = pair
        branch_index = jnp.where(new.counts.any(), 1 + old.counts.any(), 0)
        return jax.lax.switch(
            branch_index,
            [lambda: old, lambda: new, lambda: _merge_classes(old, new, layout, same_units)],
        )

    return jax.lax.map(merge_slot, (summaries, other_summaries))


def convert_components(
    summary: Components, source: Layout, layout: Layout, columns: ColumnMap
) -> Components:
    """Maps one class's adaptive `summary` from layout `source` to `layout`, through `columns`.

    Directions beyond `layout.direction_count` are dropped, and additional ones are zero.
    """
    require(
        source.max_components <= layout.max_components,
        f"mixture's budget leaves {layout.max_components} components for these inputs: "
        "set components=",
    )
    assert summary.kurtosis_codes is not None
    deviation = columns.select(summary.deviation) * columns.gain
    levels = columns.select(summary.unpack_levels(source))
    ratio = 2.0 ** (layout.bits - source.bits)
    levels, steps = jnp.floor((levels + 0.5) * ratio), summary.steps / ratio
    energies = jnp.square(
        summary.decode_directions(source) * invert_positive(summary.deviation)
    ).sum(axis=1)
    dropped_variance = (summary.counts[summary.get_component_indices(source)] * energies)[
        layout.direction_count :
    ].sum()

    def resize_rows(array: Array, length: int) -> Array:
        return array.at[jnp.arange(length)].get(mode="fill", fill_value=0)

    offsets = Quantised(columns.select(summary.offsets.codes), summary.offsets.scale)
    return summary._replace(
        counts=resize_rows(summary.counts, layout.max_components),
        mean=columns.transform(summary.mean) * summary.counts.any(),
        offsets=jax.tree.map(lambda array: resize_rows(array, layout.max_components), offsets),
        codes=_pack_levels(resize_rows(levels, layout.direction_count), layout.bits),
        steps=resize_rows(steps, layout.direction_count),
        left=summary.left
        + dropped_variance * invert_positive(summary.counts.sum() * (summary.deviation > 0).sum()),
        exact_deviation=deviation,
        kurtosis_codes=columns.select(summary.kurtosis_codes),
    )


def _merge_classes(
    old: Components, new: Components, layout: Layout, same_units: bool
) -> Components:
    """Merges two summaries of one class by moment matching.

    Each component of `old` and `new` is assigned to the nearest of the k most populated ones.
    """
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), old, new)
    counts, example_count = stacked.counts.ravel(), stacked.counts.sum()
    fractions = stacked.counts.sum(axis=1) / example_count
    mean = old.mean + fractions[1] * (new.mean - old.mean)
    mean_offsets = stacked.mean - mean
    exact_deviation = jnp.sqrt(
        fractions @ (jnp.square(stacked.deviation) + jnp.square(mean_offsets))
    )
    within_variance, between_variance = (
        jnp.square(a * invert_positive(exact_deviation)) for a in (stacked.deviation, mean_offsets)
    )
    kurtosis = stacked.kurtosis if layout.is_adaptive else 3.0  # Skewness is not stored.
    merged_kurtosis = fractions @ (
        kurtosis * within_variance**2 + 6 * within_variance * between_variance + between_variance**2
    )
    summary = _encode_marginals(layout, example_count, mean, exact_deviation, merged_kurtosis)
    unit = jnp.ones_like(mean) if same_units else summary.deviation
    component_means = mean_offsets[:, None] + jax.vmap(
        lambda operand: operand.offsets.values * operand.deviation
    )(stacked)
    component_means = component_means.reshape(len(counts), -1) * invert_positive(unit)

    seeds = jnp.argsort(-counts)[: layout.max_components]
    component_count = summary._replace(counts=example_count).count_components(layout)
    is_seed = (jnp.arange(layout.max_components) < component_count) & (counts[seeds] > 0)
    distances = jnp.square(component_means[:, None] - component_means[seeds]).sum(axis=2)
    assignments = jnp.where(is_seed, distances, jnp.inf).argmin(axis=1)
    merged_counts = jax.ops.segment_sum(counts, assignments, layout.max_components)
    weights = counts * invert_positive(merged_counts[assignments])
    centres = jax.ops.segment_sum(
        weights[:, None] * component_means, assignments, layout.max_components
    )
    row_components = jnp.r_[
        old.get_component_indices(layout),
        layout.max_components + new.get_component_indices(layout),
        : len(counts),
    ]
    rows = jnp.concatenate(
        [operand.decode_directions(layout) * invert_positive(unit) for operand in (old, new)]
    )
    rows = (
        jnp.concatenate([rows, component_means - centres[assignments]])
        * jnp.sqrt(weights[row_components])[:, None]
    )

    def compute_directions(component: Array) -> Array:
        _, singular_values, singular_vectors = jnp.linalg.svd(
            rows * (assignments[row_components] == component)[:, None], False
        )
        return (singular_vectors * singular_values[:, None])[: layout.direction_count]

    component_directions = jax.lax.map(compute_directions, jnp.arange(layout.max_components))
    return _encode_components(
        summary._replace(counts=merged_counts),
        layout,
        exact_deviation,
        unit,
        centres,
        component_directions,
    )


def _encode_marginals(
    layout: Layout, example_count: Array, mean: Array, deviation: Array, kurtosis: Array
) -> Components:
    """Returns a summary with only the per-input statistics and, if adaptive, `in_use` set."""
    summary = Components.empty(layout)._replace(mean=mean)
    if layout.is_adaptive:
        codes = jnp.clip(
            jnp.round(_KURTOSIS_LEVELS_PER_OCTAVE * jnp.log2(jnp.maximum(kurtosis, 1))), 0, 255
        )
        component_count = _compute_component_count(
            example_count, (deviation > 0).sum(), layout
        ).astype(jnp.int32)
        return summary._replace(
            exact_deviation=deviation,
            kurtosis_codes=codes.astype(jnp.uint8),
            in_use=component_count,
        )
    octaves = jnp.nan_to_num(
        255 + _DEVIATION_LEVELS_PER_OCTAVE * jnp.log2(deviation / deviation.max())
    )
    octaves = jnp.clip(jnp.round(octaves), 0, 255).astype(jnp.uint8)
    return summary._replace(octaves=octaves, largest=deviation.max())


def _encode_components(
    summary: Components,
    layout: Layout,
    exact_deviation: Array,
    unit: Array,
    centres: Array,
    component_directions: Array,
) -> Components:
    """Returns `summary` with quantised `centres` `[K, D]` and `component_directions` `[K, r, D]`.

    Both are in units of `unit` `[D]`. `exact_deviation` `[D]` is the class's standard deviation
    before quantisation.
    """
    counts, example_count, deviation = summary.counts, summary.counts.sum(), summary.deviation
    rank_indices, component_indices = jnp.divmod(
        jnp.arange(layout.direction_count), summary.count_components(layout)
    )
    directions = component_directions.at[component_indices, rank_indices].get(
        mode="fill", fill_value=0
    )
    explained_variance = counts[component_indices] @ jnp.square(directions).sum(
        1
    ) + counts @ jnp.square(centres).sum(1)
    residual_fraction = 1 - explained_variance / example_count * invert_positive(
        jnp.square(exact_deviation * invert_positive(unit)).sum()
    )
    standardising_scale = unit * invert_positive(deviation)
    codes, steps = _quantise_directions(
        directions * standardising_scale, deviation * invert_positive(unit), layout.bits
    )
    offsets = quantise(centres * standardising_scale)
    return summary._replace(
        offsets=offsets, codes=codes, steps=steps, left=jnp.maximum(residual_fraction, 0)
    )


def _compute_component_count(
    example_count: Array, input_count: Array | int, layout: Layout
) -> Array:
    """Returns the number of components, from 1 to K, that `example_count` examples support."""
    return jnp.clip(
        example_count // (input_count + _EXTRA_EXAMPLES_PER_COMPONENT), 1, layout.max_components
    )


def invert_positive(a: Array) -> Array:
    """Returns 1 / `a` where `a` is positive, and zero elsewhere."""
    return jnp.where(a > 0, 1 / a, 0)


def _run_k_means(
    examples: Examples, max_clusters: int, k: Array, key: PRNGKey
) -> tuple[Array, Array, Array]:
    """Runs Lloyd's algorithm with `k` <= `max_clusters` clusters, from random examples.

    Returns:
      The counts `[max_clusters]`, the centres `[max_clusters, D]` and each row's cluster `[N]`.
    """

    def assign_clusters(centres: Array, x: Array) -> Array:
        distances = jnp.square(centres).sum(axis=1) - 2 * x @ centres.T
        return jnp.where(jnp.arange(max_clusters) < k, distances, jnp.inf).argmin(axis=1)

    def take_lloyd_step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def sum_clusters(batch: Examples) -> tuple[Array, Array]:
            memberships = (
                jax.nn.one_hot(assign_clusters(carry[1], batch.x), max_clusters)
                * batch.real[:, None]
            )
            return memberships.sum(axis=0).astype(jnp.int32), memberships.T @ batch.x

        counts, totals = sum_batches(sum_clusters, examples)
        return counts, totals / jnp.maximum(counts, 1)[:, None], carry[1]

    initial_centres = subsample_examples(examples, max_clusters, key).x
    carry = (jnp.zeros(max_clusters, jnp.int32), initial_centres, initial_centres)
    counts, centres, previous_centres = jax.lax.fori_loop(
        0, jnp.where(k > 1, _LLOYD_STEPS, 1), take_lloyd_step, carry
    )
    return counts, centres, assign_clusters(previous_centres, examples.x)


def _quantise_directions(vectors: Array, weight: Array, bits: int) -> tuple[Array, Array]:
    """Quantises each row of `vectors` to `bits` bits, at the step of highest cosine similarity.

    Similarities and norms are those of `vectors * weight`, for `weight` `[D]`.

    Returns:
      The packed codes `[R, bits · D / 8]`, and the steps `[R]` that preserve each row's norm.
    """
    max_level = 2**bits - 1
    max_step = 2 * jnp.abs(vectors).max(axis=1, keepdims=True) / max_level

    def round_to_levels(fraction: Array) -> Array:
        return jnp.clip(
            jnp.round(vectors * invert_positive(fraction * max_step) + max_level / 2), 0, max_level
        )

    def compute_norms(v: Array) -> Array:
        return jnp.linalg.norm(v * weight, axis=1)

    def compute_similarity(fraction: Array) -> Array:
        centred_levels = round_to_levels(fraction) - max_level / 2
        return (
            (centred_levels * vectors)
            @ jnp.square(weight)
            * invert_positive(compute_norms(centred_levels))
        )

    step_fractions = jnp.geomspace(1, 1 / 8, 10)
    levels = round_to_levels(
        step_fractions[jax.lax.map(compute_similarity, step_fractions).argmax(axis=0), None]
    )
    return _pack_levels(levels, bits), compute_norms(vectors) * invert_positive(
        compute_norms(levels - max_level / 2)
    )


def _pack_levels(levels: Array, bits: int) -> Array:
    """Packs `levels` `[R, D]` of `bits` bits each into uint8 rows."""
    digits = levels.astype(jnp.uint8)[..., None] >> jnp.arange(bits, dtype=jnp.uint8) & 1
    return jnp.packbits(digits.reshape(len(levels), levels.shape[1] * bits), axis=1)
