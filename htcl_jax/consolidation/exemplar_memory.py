"""Class memory that stores exemplars: images as truncated DCT codes, other inputs unchanged.

Many low-pass filtered examples represent a class of photographs better than a Gaussian does.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax.errors import require
from continual_jax.examples import Examples, compute_if, subsample_examples
from continual_jax.learners.order_free import Slots
from continual_jax.network import Network
from continual_jax.type_aliases import PRNGKey
from htcl_jax.consolidation.base import ClassMemory, SampleFn

# Orthonormal rows: luminance, and two colour differences.
_COLOUR_BASIS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
_CODE_BYTES_TO_EXEMPLAR_COUNT_RATIO = 2.4  # Bytes per code, divided by exemplars per class.
_MIN_CODE_BYTES = 48


class Exemplars(NamedTuple):
    """Up to M exemplars for each of S slots. The field names are paths in checkpoints.

    Attributes:
      codes: `[S, M, ...]`, the stored inputs, or for images one int8 per DCT coefficient.
      steps: for images `[S, K]`, the quantisation step of each coefficient.
      targets: for regression `[S, M]`, the exemplars' targets.
      count: `[S]`, the number of valid exemplars in each slot.
    """

    codes: Array
    steps: Array | None
    targets: Array | None
    count: Array  # type: ignore[assignment]  # Shadows tuple.count.


class DctCodec(NamedTuple):
    """Encodes an image as the lowest frequencies of its discrete cosine transform (DCT).

    Attributes:
      vertical_basis: `[U, H]`, the cosines along the height.
      horizontal_basis: `[V, W]`, the cosines along the width.
      colour_basis: `[C, C]`, orthonormal, with luminance first.
      coefficient_indices: `[K]`, the encoded entries of the flattened `[U, V, C]` spectrum.
    """

    vertical_basis: np.ndarray
    horizontal_basis: np.ndarray
    colour_basis: np.ndarray
    coefficient_indices: np.ndarray

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], coefficient_count: int) -> DctCodec:
        """Returns a codec for images of `shape` `[H, W, C]`.

        With three channels, about three quarters of `coefficient_count` encode luminance.
        """
        u, v, colour = np.indices(shape)
        radius = np.hypot(u + 0.5, v + 0.5) * np.where((colour > 0) & (shape[2] == 3), 6**0.5, 1)
        coordinates = np.unravel_index(
            np.argsort(radius.ravel(), kind="stable")[:coefficient_count], shape
        )
        vertical_basis, horizontal_basis = (
            np.cos(np.outer(np.arange(frequencies.max() + 1), np.arange(side) + 0.5) * np.pi / side)
            for frequencies, side in zip(coordinates[:2], shape, strict=False)
        )
        vertical_basis, horizontal_basis = (
            basis / np.linalg.norm(basis, axis=1, keepdims=True)
            for basis in (vertical_basis, horizontal_basis)
        )
        coefficient_indices = np.ravel_multi_index(
            coordinates, (len(vertical_basis), len(horizontal_basis), shape[2])
        )
        return cls(
            vertical_basis,
            horizontal_basis,
            _COLOUR_BASIS if shape[2] == 3 else np.eye(shape[2]),
            coefficient_indices,
        )

    def encode(self, images: Array) -> Array:
        """Returns the coefficients `[N, K]` of `images` `[N, H, W, C]`."""
        spectrum = jnp.einsum("nhwc,uh,vw,dc->nuvd", images, *self[:3])
        return spectrum.reshape(len(images), -1)[:, self.coefficient_indices]

    def decode(self, codes: Array) -> Array:
        """Returns the images `[N, H, W, C]` whose coefficients are `codes` `[N, K]`."""
        shape = tuple(map(len, self[:3]))
        spectrum = (
            jnp.zeros((len(codes), math.prod(shape))).at[:, self.coefficient_indices].set(codes)
        )
        return jnp.einsum("nuvd,uh,vw,dc->nhwc", spectrum.reshape(-1, *shape), *self[:3])


def make_exemplar_memory(network: Network, budget: int) -> ClassMemory:
    """Returns a memory with equally many random exemplars per class and task, in `budget` bytes.

    Images are DCT-coded. A larger budget increases both the exemplar count and the code length.
    """
    slots, shape = Slots.from_head(network.head), network.inputs.shape
    slot_count = len(slots.task)
    is_regression = network.head.regression
    input_size = math.prod(shape)
    slot_bytes, codec = budget // slot_count - 4, None
    exemplar_bytes = input_size * jnp.dtype(network.inputs.dtype).itemsize
    dtype = network.inputs.dtype
    if len(shape) == 3:
        coefficient_count = max(
            round(math.sqrt(_CODE_BYTES_TO_EXEMPLAR_COUNT_RATIO * max(slot_bytes, 0))),
            _MIN_CODE_BYTES,
        )
        codec = DctCodec.from_shape(shape, min(coefficient_count, input_size))
        shape = codec.coefficient_indices.shape
        exemplar_bytes = len(codec.coefficient_indices)
        dtype = "int8"
        slot_bytes -= 4 * exemplar_bytes  # One float32 quantisation step per coefficient.
    max_exemplar_count = slot_bytes // (exemplar_bytes + 4 * is_regression)
    require(
        max_exemplar_count > 0,
        f"htcl-mem's budget of {budget} bytes has no room for one exemplar of each class",
    )

    def make_empty_summary() -> Exemplars:
        steps = codec and jnp.zeros((slot_count, exemplar_bytes))
        targets = jnp.zeros((slot_count, max_exemplar_count))
        codes = jnp.zeros((slot_count, max_exemplar_count, *shape), jnp.result_type(dtype))
        return Exemplars(
            codes, steps, targets if is_regression else None, jnp.zeros(slot_count, jnp.int32)
        )

    def remember(summary: Exemplars, examples: Examples, key: PRNGKey) -> Exemplars:
        slot_indices = slots.get_slot_indices(examples)

        def select_exemplars(slot: Array) -> Exemplars:
            slot_examples = examples._replace(real=examples.real & (slot_indices == slot))
            selection = subsample_examples(
                slot_examples, max_exemplar_count, jax.random.fold_in(key, slot)
            )
            steps = None
            codes = selection.x
            if codec:
                codes = codec.encode(network.scaled(codes))
                steps = jnp.abs(codes).max(axis=0) / 127
                codes = jnp.round(codes / jnp.where(steps > 0, steps, 1)).astype(jnp.int8)
            return Exemplars(codes, steps, selection.y if is_regression else None, selection.size)

        def update_slot(indexed_slot: tuple[Array, Exemplars]) -> Exemplars:
            has_examples = (examples.real & (slot_indices == indexed_slot[0])).any()
            return compute_if(
                has_examples, lambda: select_exemplars(indexed_slot[0]), indexed_slot[1]
            )

        return jax.lax.map(update_slot, (jnp.arange(slot_count), summary))

    def make_sampler(summary: Exemplars, _: PRNGKey) -> SampleFn:
        def sample(
            slots: Array, samples_per_slot: int, key: PRNGKey
        ) -> Array | tuple[Array, Array]:
            slots = jnp.repeat(slots, samples_per_slot)
            row_indices = jax.random.randint(key, slots.shape, 0, summary.count[slots])
            x = summary.codes[slots, row_indices]
            if codec and summary.steps is not None:
                x = network.unscaled(codec.decode(x * summary.steps[slots]))
            return x if summary.targets is None else (x, summary.targets[slots, row_indices])

        return sample

    def blur(x: Array) -> Array:
        return network.unscaled(codec.decode(codec.encode(network.scaled(x)))) if codec else x

    return ClassMemory(make_empty_summary, remember, make_sampler, blur)
