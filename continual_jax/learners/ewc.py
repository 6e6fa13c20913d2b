"""Elastic weight consolidation (Kirkpatrick et al., 2017)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require_at_least, require_between
from continual_jax.examples import Examples, subsample_examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.importance import compute_weighted_drift, sum_squared_gradients
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.rule import Rule
from continual_jax.learners.settings import (
    MAX_BATCH_SIZE,
    TrainingLike,
)
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params, PRNGKey


class Anchor(NamedTuple):
    """EWC's memory.

    Attributes:
      fisher: the sum of the earlier tasks' Fisher diagonals.
      anchor: the Fisher-weighted mean of those tasks' final parameters.
    """

    fisher: Params
    anchor: Params


def ewc(
    network: Network, training: TrainingLike, *, strength: float = 100.0, samples: int = 1024
) -> Learner:
    """Returns an EWC learner, which trains on cross-entropy plus `ewc_penalty`.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      strength: λ, the weight of the penalty.
      samples: the number of examples per task in the Fisher estimate.

    >>> import optax, continual_jax as cj
      >>> learner = cj.ewc(cj.toy_problem()[1], optax.adam(0.001), strength=200)
    """
    return gradient_learner(network, ewc_penalty(network, strength, samples), training)


def ewc_penalty(network: Network, strength: float, samples: int = 1024) -> Rule:
    """Returns the rule that adds (λ/2) Σₜ Fₜ (w − wₜ)² to the loss, summed over earlier tasks t.

    Fₜ is the Fisher diagonal at task t's final parameters wₜ. A sum of quadratics is one
    quadratic, so the memory is two pytrees for any number of tasks.

    Args:
      network: the network whose Fisher diagonal is estimated.
      strength: λ.
      samples: the number of task t's examples from which Fₜ is estimated.
    """
    require_at_least(0, strength=strength)
    require_between(1, MAX_BATCH_SIZE, samples=samples)

    def init_memory(weights: Weights) -> Anchor:
        return Anchor(optax.tree.zeros_like(weights.params), weights.params)

    def compute_penalty(start: State, params: Params) -> Array:
        return (
            strength / 2 * compute_weighted_drift(start.memory.fisher, params, start.memory.anchor)
        )

    def update_anchor(anchor: Array, w: Array, task_fisher: Array, total_fisher: Array) -> Array:
        return anchor + task_fisher / jnp.where(total_fisher > 0, total_fisher, 1) * (w - anchor)

    def update_memory(state: State, task: Examples, key: PRNGKey) -> Anchor:
        sample_key, sign_key = jax.random.split(key)
        task_fisher = estimate_fisher_diagonal(
            network, state.weights, subsample_examples(task, samples, sample_key), sign_key
        )
        total_fisher = optax.tree.add(state.memory.fisher, task_fisher)
        anchor = jax.tree.map(
            update_anchor, state.memory.anchor, state.weights.params, task_fisher, total_fisher
        )
        return Anchor(total_fisher, anchor)

    return Rule(penalty=compute_penalty, empty_memory=init_memory, remember=update_memory)


def estimate_fisher_diagonal(
    network: Network, weights: Weights, examples: Examples, key: PRNGKey
) -> Params:
    """Returns an unbiased estimate of the Fisher diagonal: the examples' mean Σ_c p_c (∇ log p_c)².

    It squares the gradient of Σ_c ±√p_c log p_c, whose random signs cancel the cross terms. A
    sampled label would also need one gradient, but for a confident model it is nearly always the
    most probable label, whose term is the smallest.
    """

    def compute_signed_sum(params: Params, rows: tuple[Examples, Array]) -> Array:
        batch, signs = rows
        logits = network.logits(weights._replace(params=params), batch.x, batch.task)
        if network.head.regression:  # Squared error is a Gaussian NLL with variance ½.
            return 2**0.5 * logits[:, 0]
        log_p = jax.nn.log_softmax(logits)
        return (signs * jax.lax.stop_gradient(jnp.exp(log_p / 2)) * log_p).sum(axis=-1)

    signs = jax.random.rademacher(key, (len(examples.y), network.head.logits))
    example_weights = examples.real / examples.size.astype(float)
    return sum_squared_gradients(
        compute_signed_sum, weights.params, (examples, signs), example_weights
    )
