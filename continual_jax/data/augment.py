"""Random on-device augmentation of image batches `[B, H, W, C]`."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.type_aliases import PRNGKey

Augment = Literal["none", "crop-flip"]


def crop_randomly(images: Array, key: PRNGKey) -> Array:
    """Zero-pads `images` by 1/8 of the shorter side (4 pixels of 32), and crops each at random."""
    margin = max(min(images.shape[1:3]) // 8, 1)
    padded_images = jnp.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    offsets = jax.random.randint(key, (len(images), 2), 0, 2 * margin + 1, jnp.int32)

    def crop_image(image: Array, offset: Array) -> Array:
        return jax.lax.dynamic_slice(image, jnp.pad(offset, (0, 1)), images.shape[1:])

    return jax.vmap(crop_image)(padded_images, offsets)


def crop_and_flip(images: Array, key: PRNGKey) -> Array:
    """Applies `crop_randomly`, then flips each image horizontally with probability 0.5."""
    crop_key, flip_key = jax.random.split(key)
    cropped_images = crop_randomly(images, crop_key)
    is_flipped = jax.random.bernoulli(flip_key, 0.5, (len(images), 1, 1, 1))
    return jnp.where(is_flipped, cropped_images[:, :, ::-1], cropped_images)
