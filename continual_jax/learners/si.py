"""Synaptic intelligence (Zenke et al., 2017)."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from continual_jax.errors import require_at_least, require_positive
from continual_jax.examples import Examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.importance import compute_weighted_drift
from continual_jax.learners.loop import gradient_learner
from continual_jax.learners.rule import Rule, Step
from continual_jax.learners.settings import TrainingLike
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params, PRNGKey


def si(
    network: Network, training: TrainingLike, *, strength: float = 10.0, xi: float = 0.1
) -> Learner:
    """Returns an SI learner, which trains on cross-entropy plus `si_penalty`.

    Args:
      network: the network to train.
      training: a `Training`, or an Optax optimiser.
      strength: c, the weight of the penalty.
      xi: ξ, the damping term of the importance update.

    >>> import optax, continual_jax as cj
      >>> learner = cj.si(cj.toy_problem()[1], optax.adam(0.001), strength=3000)
    """
    return gradient_learner(network, si_penalty(strength, xi), training)


def si_penalty(strength: float, xi: float = 0.1) -> Rule:
    """Returns the rule that adds c Σ Ω (w − w₀)², where w₀ are the task's initial parameters.

    Each task adds ω / (Δw² + ξ) to Ω, where ω is the sum of −gradient · update over its steps. Ω is
    clipped at zero, since the loss would otherwise be unbounded below.

    Args:
      strength: c.
      xi: ξ.
    """
    require_at_least(0, strength=strength)
    require_positive(xi=xi)

    def compute_penalty(start: State, params: Params) -> Array:
        return strength * compute_weighted_drift(start.memory, params, start.weights.params)

    # `state.memory` is Ω between tasks. During a task it is ω, and Ω is `start.memory`.
    def accumulate_path_integral(state: State, step: Step) -> State:
        assert state.progress is not None
        path_integral = optax.tree.scale(state.progress.steps > 1, state.memory)
        loss_change = optax.tree.mul(step.gradient, step.updates)
        return state._replace(memory=optax.tree.sub(path_integral, loss_change))

    def update_importance(importance: Array, path_integral: Array, displacement: Array) -> Array:
        return jnp.maximum(importance + path_integral / (displacement**2 + xi), 0)

    def update_memory(state: State, task: Examples, key: PRNGKey) -> Params:
        assert state.progress is not None
        start = state.progress.start
        displacement = optax.tree.sub(state.weights.params, start.weights.params)
        return jax.tree.map(update_importance, start.memory, state.memory, displacement)

    def init_memory(weights: Weights) -> Params:
        return optax.tree.zeros_like(weights.params)

    return Rule(
        penalty=compute_penalty,
        empty_memory=init_memory,
        track=accumulate_path_integral,
        remember=update_memory,
    )
