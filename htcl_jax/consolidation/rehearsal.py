"""Catch-up training on the cumulative loss, with samples from a class memory for past tasks."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require_between, require_positive
from continual_jax.examples import Examples, shuffle_indices
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.learners.order_free import Slots
from continual_jax.network import MASKED_LOGIT, Network, Weights
from continual_jax.type_aliases import Params, PRNGKey, PyTree
from htcl_jax.consolidation.base import ClassMemory, Group

type _Carry = tuple[Weights, optax.OptState, Array]  # The last entry is the sum of the losses.

_BATCH_SIZE = 96
_SMALL_SLOT_COUNT = 24
_STEPS_PER_ROUND = 16  # A round's batches are sampled together, which is faster.
_MIN_STEP_COUNT = 400
_LABEL_SMOOTHING = 0.1


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """Settings of the catch-up: AdamW with a cosine schedule, on task-balanced batches.

    Attributes:
      steps: the number of optimiser steps. By default `class_steps` per learned class, and at
        least 400. Zero disables rehearsal.
      class_steps: the number of steps per learned class, if `steps` is None.
      rehearsal_lr: the initial learning rate.
      drawn: the fraction of the current tasks' rows that are sampled from the memory instead of
        the real examples. At zero, a model could separate past tasks from current ones by whether
        an input is real.
      decay: the weight decay summed over all steps, which makes it independent of the learning
        rate and `steps`. It shrinks the part of the weights that depends only on the task order.
    """

    steps: int | None = None
    class_steps: float = 60.0
    rehearsal_lr: float = 2e-3
    drawn: float = 0.4
    decay: float = 0.5

    def __post_init__(self) -> None:
        require_between(0, 1_000_000, steps=self.steps)
        require_positive(10_000, rehearsal_lr=self.rehearsal_lr, class_steps=self.class_steps)
        require_between(0, 1, drawn=self.drawn)
        require_between(0, 20, decay=self.decay)


def run_rehearsal(
    network: Network,
    weights: Weights,
    memory: ClassMemory,
    summary: dict[str, PyTree],
    group: Group,
    settings: Rehearsal,
    key: PRNGKey,
) -> tuple[Weights, Array]:
    """Trains `weights` on all learned tasks.

    Args:
      network: the model and its output head.
      weights: the initial weights.
      memory: the class memory that produced `summary["classes"]`.
      summary: `classes`, the memory's summary, and `counts`, each slot's example count.
      group: the current tasks, whose real examples are mixed with samples from `memory`.
      settings: the optimiser and sampling settings.
      key: the key for sampling and for the model.

    Returns:
      The trained weights, and the mean loss over all steps.
    """
    slots, counts, train = Slots.from_head(network.head), summary["counts"], group.train
    order_key, noise_key, round_key = jax.random.split(key, 3)
    task_example_counts = jax.ops.segment_sum(counts, slots.task, len(network.head.classes))
    cumulative_weights = jnp.cumsum(counts / jnp.maximum(task_example_counts, 1)[slots.task])
    slot_count = len(cumulative_weights)
    last_filled_slot = slot_count - 1 - jnp.argmax(counts[::-1] > 0)
    sample = memory.sampler(summary["classes"], noise_key)
    slots_per_round = _BATCH_SIZE if slot_count > _SMALL_SLOT_COUNT else _SMALL_SLOT_COUNT
    # Sort the group's real examples by slot.
    example_order = shuffle_indices(train.real, order_key)
    example_slots = jnp.where(train.real, slots.get_slot_indices(train), slot_count)[example_order]
    example_order = example_order[jnp.argsort(example_slots, stable=True)]
    slot_offsets = jnp.searchsorted(jnp.sort(example_slots), jnp.arange(slot_count))

    step_count: int | Array | None = settings.steps
    if step_count is None:
        class_count = (counts > 0).sum()
        step_count = jnp.maximum(settings.class_steps * class_count, _MIN_STEP_COUNT).astype(int)
    steps_per_round = min(settings.steps or _STEPS_PER_ROUND, _STEPS_PER_ROUND)
    round_count = -(-step_count // steps_per_round)
    step_count = round_count * steps_per_round
    optimizer = optax.adamw(
        lambda step: settings.rehearsal_lr * (1 + jnp.cos(jnp.pi * step / step_count)) / 2,
        weight_decay=settings.decay / (settings.rehearsal_lr * step_count / 2),
    )

    def sample_batches(key: PRNGKey) -> Examples:
        """Returns one round's batches `[_BATCH_SIZE, steps_per_round, ...]`.

        Systematic sampling gives each batch the classes in proportion to their weights.
        """
        slot_key, draw_key, real_key, row_key = jax.random.split(key, 4)
        quantiles = (
            (jax.random.uniform(slot_key) + jnp.arange(slots_per_round))
            / slots_per_round
            * cumulative_weights[-1]
        )
        sampled_slots = jnp.minimum(
            jnp.searchsorted(cumulative_weights, quantiles, side="right"), last_filled_slot
        )
        samples_per_slot = steps_per_round * _BATCH_SIZE // slots_per_round
        x = sample(sampled_slots, samples_per_slot, draw_key)
        row_slots = jnp.repeat(sampled_slots, samples_per_slot)
        task, y = (
            jnp.asarray(column, jnp.int32)[row_slots] for column in (slots.task, slots.label)
        )
        x, y = x if network.head.regression else (x, y)
        is_real = jnp.isin(task, group.tasks) & (
            jax.random.uniform(real_key, y.shape) >= settings.drawn
        )
        index_in_slot = jax.random.randint(row_key, y.shape, 0, counts[row_slots])
        real_examples = train.take(example_order[slot_offsets[row_slots] + index_in_slot])
        x = jnp.where(is_real.reshape(-1, *[1] * (x.ndim - 1)), memory.blur(real_examples.x), x)
        batch = Examples(x, jnp.where(is_real, real_examples.y, y), task, jnp.ones(len(y), bool))
        return jax.tree.map(lambda a: a.reshape(_BATCH_SIZE, steps_per_round, *a.shape[1:]), batch)

    def loss_fn(
        params: Params, stats: PyTree, batch: Examples, key: PRNGKey
    ) -> tuple[Array, PyTree]:
        logits, stats = network.train_logits(Weights(params, stats), batch, key)
        if network.head.regression:
            return example_losses(Scored(logits, batch)).mean(), stats
        soft_labels = jax.nn.one_hot(batch.y, logits.shape[1])
        is_unmasked = logits > MASKED_LOGIT / 2
        uniform_labels = is_unmasked / is_unmasked.sum(axis=1, keepdims=True)
        soft_labels += _LABEL_SMOOTHING * (uniform_labels - soft_labels)
        return optax.softmax_cross_entropy(logits, soft_labels).mean(), stats

    def run_round(round_index: Array, carry: _Carry) -> _Carry:
        batch_key, model_key = jax.random.split(jax.random.fold_in(round_key, round_index))
        round_batches = sample_batches(batch_key)

        def run_step(step_index: Array, carry: _Carry) -> _Carry:
            (params, stats), optimizer_state, loss_sum = carry
            batch = jax.tree.map(lambda a: a[:, step_index], round_batches)
            (loss_value, stats), gradient = jax.value_and_grad(loss_fn, has_aux=True)(
                params, stats, batch, jax.random.fold_in(model_key, step_index)
            )
            updates, optimizer_state = optimizer.update(gradient, optimizer_state, params)
            params = group.unless_frozen(optax.apply_updates(params, updates), params)
            return Weights(params, stats), optimizer_state, loss_sum + loss_value

        return jax.lax.fori_loop(0, steps_per_round, run_step, carry)

    initial_carry = (weights, optimizer.init(weights.params), jnp.zeros(()))
    weights, _, loss_sum = jax.lax.fori_loop(0, round_count, run_round, initial_carry)
    return weights, loss_sum / step_count
