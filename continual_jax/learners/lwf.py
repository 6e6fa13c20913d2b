"""Learning without forgetting (Li and Hoiem, 2017)."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require_at_least, require_positive
from continual_jax.examples import Examples, masked_mean
from continual_jax.learners.base import Learner, State
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.losses import Scored, cross_entropy
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import MASKED_LOGIT, Network
from continual_jax.type_aliases import PRNGKey


def lwf(
    network: Network, training: TrainingLike, *, strength: float = 1.0, temperature: float = 2.0
) -> Learner:
    """Returns an LwF learner, which distils from the previous model on the current batch.

    The loss is a weighted mean of cross-entropy, with weight 1, and distillation, as in van de Ven
    and Tolias (2019). Only the labels and heads of earlier tasks are distilled; `state.memory` is
    their mask `[tasks, logits]`.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      strength: the distillation weight per earlier task.
      temperature: the softmax temperature of the distillation term.

    >>> import optax, continual_jax as cj
      >>> learner = cj.lwf(cj.toy_problem()[1], optax.adam(0.001), temperature=2)
    """
    require_at_least(0, strength=strength)
    require_positive(temperature=temperature)
    head, all_heads_network = network.head, dataclasses.replace(network, all_heads=True)

    def attach_targets(start: State, task: Examples) -> Examples:
        return task._replace(
            logits=all_heads_network.logits_in_batches(start.weights, task.x, task.task)
        )

    def compute_objective(start: State, current: Scored) -> Array:
        batch, is_seen = current.examples, start.memory
        assert batch.logits is not None
        is_distilled = is_seen if head.scenario == "task" else is_seen.any(axis=0, keepdims=True)
        student, teacher = (
            jnp.where(
                is_distilled,
                outputs.reshape(len(outputs), *is_distilled.shape) / temperature,
                MASKED_LOGIT,
            )
            for outputs in (current.logits, batch.logits)
        )
        head_losses = optax.softmax_cross_entropy(student, jax.nn.softmax(teacher))
        distillation_loss = temperature**2 * masked_mean(
            head_losses, batch.real[:, None] & is_distilled.any(axis=1)
        )
        task_loss = cross_entropy(Scored(network.select(current.logits, batch.task), batch))
        weight = strength * is_seen.any(axis=1).sum()
        return (task_loss + weight * distillation_loss) / (1 + weight)

    def update_memory(state: State, task: Examples, key: PRNGKey) -> Array:
        return jnp.asarray(state.memory).at[task.task, task.y].max(task.real)

    rule = Rule(
        compute_objective,
        prepare=attach_targets,
        empty_memory=lambda _: jnp.zeros((len(head.classes), head.logits), bool),
        remember=update_memory,
    )
    task_head_learner = gradient_learner(network, rule, training)
    return gradient_learner(all_heads_network, rule, training)._replace(
        loss=task_head_learner.loss, predict=task_head_learner.predict
    )
