"""Class memory for vectors and greyscale images: the Gaussians of the `mixture` learner."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.examples import Examples
from continual_jax.learners import mixture, mixture_scores
from continual_jax.learners.components import Components
from continual_jax.learners.moments import Means, compute_cholesky
from continual_jax.learners.order_free import Slots
from continual_jax.network import Network
from continual_jax.type_aliases import PRNGKey, Scalar
from htcl_jax.consolidation.base import ClassMemory, SampleFn

_NOISE_POOL_SIZE = 1024
# A network learns better from samples with more variance than the fit. These factors multiply the
# low-rank directions, a vector's residual standard deviation, and a pixel's standard deviation.
_DIRECTION_SCALE, _RESIDUAL_NOISE_SCALE, _PIXEL_NOISE_SCALE = 1.3, 1.2, 0.5


def make_mixture_memory(network: Network, budget: int, side: int) -> ClassMemory:
    """Returns a memory with a few low-rank Gaussians per class and task, in at most `budget` bytes.

    Images are downscaled to `side` pixels, so that `budget` fits more components.
    """
    power = 0.5 if getattr(network.backbone, "rectified", False) else 1.0
    form = mixture.MixtureSpec.from_options(network, budget, None, None, power, side)
    layout, shape = form.layout, network.inputs.shape

    def remember(summary: Components, examples: Examples, key: PRNGKey) -> Components:
        fitted_summary = form.fit_slots(
            examples, key
        )  # Each task arrives once, so its slots are empty.
        return jax.vmap(lambda a, b: jax.tree.map(partial(jnp.where, b.counts.any()), b, a))(
            summary, fitted_summary
        )

    def to_stored_inputs(features: Array) -> Array:
        """Returns inputs in stored units for `features`, the inverse of the fit's feature map."""
        x = features.reshape(len(features), *form.shape)
        if form.shape != shape:
            x = jax.image.resize(x, (len(features), *shape), "cubic")
        if power == 1:
            return network.unscaled(x)
        return jnp.square(jnp.maximum(x, 0)) * jnp.array(network.inputs.scale)

    def make_sampler(summary: Components, key: PRNGKey) -> SampleFn:
        # New noise for every sample would cost as much as training, so samples reuse this pool.
        noise = jax.random.normal(key, (_NOISE_POOL_SIZE, *shape))
        shared_fraction: Scalar = 0.0
        if form.is_image:
            noise *= _PIXEL_NOISE_SCALE * jnp.array(network.inputs.scale)
        else:
            noise_unit = mixture_scores.compute_inverse_noise_scale(
                summary, Means(summary.counts.sum(axis=1), summary.mean), 1.0, False
            )
            if layout.input_count <= mixture.MAX_SHARED_INPUTS:
                shared_fraction = mixture_scores.compute_pooled_fraction(summary, layout)
                pooled_covariance = shared_fraction * mixture_scores.compute_pooled_covariance(
                    summary, layout, noise_unit
                )
                noise @= compute_cholesky(pooled_covariance + jnp.eye(layout.input_count)).T
            noise *= _RESIDUAL_NOISE_SCALE * jnp.where(noise_unit > 0, 1 / noise_unit, 0)
        directions = jax.vmap(lambda components: components.decode_directions(layout))(summary)
        directions *= _DIRECTION_SCALE * (1 - shared_fraction) ** 0.5
        direction_components = jax.vmap(
            lambda components: components.get_component_indices(layout)
        )(summary)
        centres = summary.mean[:, None] + summary.offsets.values * summary.deviation[:, None]

        def sample(slot_indices: Array, samples_per_slot: int, key: PRNGKey) -> Array:
            component_key, normal_key, row_key = jax.random.split(key, 3)
            logits = jnp.log(summary.counts[slot_indices])[:, None]
            component_indices = jax.random.categorical(
                component_key, logits, shape=(len(slot_indices), samples_per_slot)
            )
            normal = jax.random.normal(
                normal_key, (len(slot_indices), samples_per_slot, layout.direction_count)
            )
            mask = direction_components[slot_indices][:, None] == component_indices[..., None]
            displacements = normal * mask @ directions[slot_indices]
            row_indices = jax.random.randint(
                row_key, (2, len(slot_indices) * samples_per_slot), 0, _NOISE_POOL_SIZE
            )
            sampled_centres = centres[slot_indices[:, None], component_indices]
            features = (sampled_centres + displacements).reshape(-1, layout.input_count)
            if form.is_image:
                return to_stored_inputs(features) + noise[row_indices[0]]
            return to_stored_inputs(
                features + (noise[row_indices[0]] - noise[row_indices[1]]) * 0.5**0.5
            )

        return sample

    slot_count = len(Slots.from_head(network.head).task)
    return ClassMemory(lambda: Components.empty(layout, slot_count), remember, make_sampler)
