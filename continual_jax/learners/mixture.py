"""A mixture of low-rank Gaussians for each class, in a bounded number of bytes."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax.errors import require, require_between, require_positive
from continual_jax.examples import Examples, compute_if
from continual_jax.learners.base import Learner
from continual_jax.learners.components import (
    Components,
    Layout,
    convert_components,
    fit_components,
    merge_slots,
)
from continual_jax.learners.mixture_scores import (
    compute_pooled_fraction,
    score_adaptively,
    score_mixture,
)
from continual_jax.learners.order_free import (
    ColumnMap,
    Slots,
    get_input_count,
    make_order_free_learner,
    require_classification_summary,
    to_feature_vectors,
)
from continual_jax.network import Network, map_in_batches
from continual_jax.type_aliases import PRNGKey, Scalar

MAX_SHARED_INPUTS = 4096  # With more inputs D, no `[D, D]` matrix is formed.
_MAX_DIRECTIONS = 256
_MIN_COMPONENT_DIRECTIONS = 6  # With fewer, another component is not worth its bytes.
_ADAPTIVE_BYTES = 4  # An adaptive summary's extra bytes per input per class.
_DEFAULT_BYTES = (300_000, 46, 10_000_000)  # Minimum, per input per class, maximum.


def mixture(
    network: Network,
    *,
    budget: int | None = None,
    components: int | None = None,
    bits: int | None = None,
    noise: float = 1.0,
    shared: float | None = None,
    power: float = 1.0,
    side: int = 14,
    adaptive: bool = True,
    balance: bool = True,
) -> Learner:
    """Returns a learner that fits a Gaussian mixture to each class, and predicts by Bayes' rule.

    A component with principal directions F has the covariance (1 − s) FᵀF + s P + N. P is FᵀF
    pooled over all components so far, and N is diagonal. Each class of each task is fitted from
    that task alone, so every task order gives a bitwise identical state. Learning a task again
    merges the new examples into its summary.

    Args:
      network: provides the head and the input scaling. Its module is not used.
      budget: the maximum size of the state in bytes, which determines the number of directions. By
        default 46 per input per class, or 50 if adaptive, clipped to between 300 kB and 10 MB.
      components: the maximum per class. A class gets one for every D + 50 examples of D inputs. By
        default 16 for images and 4 for vectors, or fewer if the budget is small.
      bits: the bits per entry of a direction. By default 8 if the budget allows, and otherwise 4
        for images and 6 for vectors.
      noise: a multiplier of N. For images, N is half the pixels' mean within-class variance. For
        vectors it is 1% of each input's variance, plus the variance not explained by F.
      shared: s. By default 0 for images and for over 4,096 inputs. For other vectors it is
        4 D / (4 D + n), where n is the mean number of examples in a component.
      power: the exponent applied to each input. 0.5 suits non-negative inputs.
      side: larger images are downsampled to this many pixels along their longer side.
      adaptive: whether to use a linear discriminant, plus a mixture correction weighted by the
        evidence that the class covariances differ. It applies to vectors of at most 4,096 inputs,
        if `shared` is None.
      balance: whether the prior is uniform over classes. Otherwise it is uniform over tasks, and
        proportional to the class's example count within a task.

    >>> import jax, continual_jax as cj
      >>> stream, network = cj.toy_problem("class")
      >>> learner, key = cj.mixture(network, budget=2000), jax.random.key(0)
      >>> empty, learn = learner.init(key), jax.jit(learner.learn)
      >>> first, last = (learn(empty, stream.task(task).train, key)[0] for task in (0, 2))
      >>> cj.evaluate(learner, learner.join(last, first), stream).tolist()
      [97.5, 0.0, 100.0]
    """
    require_between(1, 256, components=components)
    require_between(2, 8, bits=bits)
    require_between(0, 1, shared=shared)
    require_positive(noise=noise, side=side)
    require_positive(1, power=power)
    spec = MixtureSpec.from_options(
        network, budget, components, bits, power, side, adaptive and shared is None
    )
    slots, layout, is_image = Slots.from_head(network.head), spec.layout, spec.is_image
    input_count = layout.input_count
    slot_count = len(slots.task)
    exceeds_shared_limit = layout.input_count > MAX_SHARED_INPUTS
    require(
        not exceeds_shared_limit
        or shared is None
        or (isinstance(shared, int | float) and not shared),
        f"mixture shares a covariance of at most {MAX_SHARED_INPUTS:,} inputs, not {input_count:,}",
    )
    has_pooled_covariance = not (exceeds_shared_limit or (is_image and shared is None))

    def compute_logits(summaries: Components, x: Array, task: Array) -> Array:
        x, counts = spec.compute_features(x), summaries.counts.sum(axis=1)
        if layout.is_adaptive:
            is_indicator = ~np.broadcast_to(network.inputs.measured, input_count)
            scores = score_adaptively(summaries, layout, slots, x, noise, is_indicator)
        else:
            pooled_fraction = (
                compute_pooled_fraction(summaries, layout) if shared is None else shared
            )
            scores = score_mixture(
                summaries,
                layout,
                x,
                noise,
                pooled_fraction if has_pooled_covariance else None,
                is_image,
            )
        groups = slots.classes if balance else slots.task
        priors = counts / jnp.maximum(jax.ops.segment_sum(counts, groups, slot_count), 1)[groups]
        scores += jnp.log(jnp.where(counts > 0, priors, 1))
        return slots.compute_logits(scores, counts > 0, task, jax.nn.logsumexp)

    def convert_summaries(summaries: Components, source: Network, columns: ColumnMap) -> Components:
        source_layout = MixtureSpec.from_options(
            source, budget, components, bits, power, side, True
        ).layout
        return jax.vmap(
            lambda summary: convert_components(
                summary, source_layout, layout, columns.apply_power(power)
            )
        )(summaries)

    return make_order_free_learner(
        lambda _: Components.empty(layout, slot_count),
        lambda _, *task: spec.fit_slots(*task),
        functools.partial(merge_slots, layout=layout, same_units=is_image),
        compute_logits,
        convert_summaries if layout.is_adaptive else None,
    )


class MixtureSpec(NamedTuple):
    """The static configuration of `mixture` for one network.

    Attributes:
      network: provides the head and the input scaling.
      layout: the sizes of a class's summary.
      shape: the shape of one input, after any downsampling.
      power: the exponent applied to each input.
    """

    network: Network
    layout: Layout
    shape: tuple[int, ...]
    power: Scalar

    @classmethod
    def from_options(
        cls,
        network: Network,
        budget: int | None,
        components: int | None,
        bits: int | None,
        power: Scalar,
        side: int,
        adaptive: bool = False,
    ) -> MixtureSpec:
        """Returns the configuration for these options, which are those of `mixture`."""
        shape, slot_count = network.inputs.shape, len(Slots.from_head(network.head).task)
        if network.inputs.sparse:
            shape = (get_input_count(network),)
            require(
                shape[0] <= MAX_SHARED_INPUTS,
                f"mixture would make these {shape[0]:,} sparse inputs dense: try bayes or ncm",
            )
        elif len(shape) == 3 and max(shape[:2]) > side:
            shape = (*(max(1, round(n * side / max(shape[:2]))) for n in shape[:2]), shape[2])
        input_count, is_image = math.prod(shape), len(shape) > 1
        adaptive = adaptive and not is_image and input_count <= MAX_SHARED_INPUTS
        layout = _choose_layout(
            input_count, slot_count, budget, components, bits, is_image, adaptive
        )
        require_classification_summary(
            "mixture",
            network,
            slot_count * _count_summary_bytes(layout),
            "give it a smaller budget",
        )
        return cls(network, layout, shape, power)

    @property
    def is_image(self) -> bool:
        """Whether the inputs are images, whose pixels all have the same unit."""
        return len(self.shape) > 1

    def compute_features(self, x: Array) -> Array:
        """Returns the stored inputs `x` as scaled and possibly downsampled vectors `[N, D]`."""

        def downsample_images(x: Array) -> Array:
            images = to_feature_vectors(self.network, x, self.power).reshape(x.shape)
            return jax.image.resize(images, (len(x), *self.shape), "linear").reshape(len(x), -1)

        if self.is_image and self.shape != x.shape[1:]:
            return map_in_batches(downsample_images, x)
        return to_feature_vectors(self.network, x, self.power)

    def fit_slots(self, examples: Examples, key: PRNGKey) -> Components:
        """Returns the summaries `[S]` of `examples`, which are empty for slots with none."""
        slots, layout = Slots.from_head(self.network.head), self.layout
        slot_indices = slots.get_slot_indices(examples)
        examples = examples._replace(x=self.compute_features(examples.x))

        def fit_slot(slot: Array) -> Components:
            slot_examples = examples._replace(real=examples.real & (slot_indices == slot))
            fit_fn = functools.partial(
                fit_components, slot_examples, layout, self.is_image, jax.random.fold_in(key, slot)
            )
            return compute_if(slot_examples.size > 0, fit_fn, Components.empty(layout))

        return jax.lax.map(fit_slot, jnp.arange(len(slots.task)))


def _count_summary_bytes(layout: Layout) -> int:
    """Returns the size in bytes of one class's `Components` with `layout`."""
    shapes = jax.eval_shape(lambda: Components.empty(layout))
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(shapes))


def _choose_layout(
    input_count: int,
    slot_count: int,
    budget: int | None,
    components: int | None,
    bits: int | None,
    is_image: bool,
    adaptive: bool,
) -> Layout:
    """Returns the layout with as many directions as `budget` bytes allow for `slot_count` slots.

    The count is limited to `components * input_count` and to `_MAX_DIRECTIONS`. Options that are
    None take the defaults described in `mixture`.
    """
    max_components, reduced_bits = (16, 4) if is_image else (4, 6)
    make_layout = functools.partial(Layout, input_count, is_adaptive=adaptive)
    if budget is None and adaptive:  # A summary can then be converted to any number of inputs.
        components = components or max_components
    min_budget = slot_count * _count_summary_bytes(
        make_layout(components or 1, 1, bits or reduced_bits)
    )
    if budget is None:
        min_default, bytes_per_input, max_default = _DEFAULT_BYTES
        bytes_per_input += _ADAPTIVE_BYTES * adaptive
        budget = max(
            min_default, min_budget, min(bytes_per_input * input_count * slot_count, max_default)
        )
    require(
        budget >= min_budget,
        f"mixture's budget must be at least {min_budget} bytes here, not {budget}",
    )
    slot_budget = budget // slot_count
    if components is None:
        component_bytes = _count_summary_bytes(
            make_layout(1, min(input_count, _MIN_COMPONENT_DIRECTIONS), bits or reduced_bits)
        )
        components = min(max(slot_budget // component_bytes, 1), max_components)
    max_directions = min(components * input_count, _MAX_DIRECTIONS)
    if bits is None:
        bits = (
            8
            if _count_summary_bytes(make_layout(components, max_directions, 8)) <= slot_budget
            else reduced_bits
        )
    base_bytes, one_direction_bytes = (
        _count_summary_bytes(make_layout(components, direction_count, bits))
        for direction_count in (0, 1)
    )
    return make_layout(
        components,
        min(max_directions, (slot_budget - base_bytes) // (one_direction_bytes - base_bytes)),
        bits,
    )
