"""Proximal policy optimisation (Schulman et al., 2017), one round at a time.

Brax's trainer is not used, because it calls a function that JAX has removed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from casper_jax.rl.environments import Environment, EnvironmentState, Physics
from casper_jax.rl.policy import (
    Layers,
    Policy,
    apply_layers,
    compute_actions,
    normalise_observations,
)
from continual_jax.type_aliases import Params, PRNGKey, PyTree

ENVIRONMENT_COUNT = 128
_UNROLL_LENGTH = 16
_UPDATES_PER_ROUND = 32
ACTIONS_PER_ROUND = ENVIRONMENT_COUNT * _UNROLL_LENGTH * _UPDATES_PER_ROUND
_EPOCH_COUNT, _MINIBATCH_SIZE = 8, 256
_CLIP_EPSILON = 0.2
_MIN_VARIANCE = 1e-4
_ADAM = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(eps=1e-5))


class PPOSettings(NamedTuple):
    """PPO's hyperparameters for one environment.

    Attributes:
      round_count: the number of rounds, each of `ACTIONS_PER_ROUND` actions.
      lr: Adam's initial learning rate, which decays linearly to zero.
      discount: γ.
      gae_lambda: λ of generalised advantage estimation.
      initial_action_std: the initial standard deviation of the action noise.
      entropy_weight: the weight of the entropy bonus, which keeps that noise from vanishing.
      max_rewarded_speed: the speed in m/s above which the training reward stops increasing, so
        that falling forward is never optimal.
      velocity_reward_weight: the weight of the velocity reward that training adds to Brax's.
    """

    round_count: int
    lr: float = 1e-3
    discount: float = 0.99
    gae_lambda: float = 0.95
    initial_action_std: float = 0.5
    entropy_weight: float = 0.0
    max_rewarded_speed: float = 2.0
    velocity_reward_weight: float = 0.0


class PPOState(NamedTuple):
    """The training state between rounds. The field names are paths in checkpoints.

    Attributes:
      policy: the policy's parameters and observation normaliser.
      critic: the value network's parameters.
      log_noise: `[A]`, the log standard deviation of the action noise.
      optimizer: Adam's state.
      updates: the number of completed updates.
    """

    policy: Policy
    critic: Params
    log_noise: Array
    optimizer: optax.OptState
    updates: Array


class _Transitions(NamedTuple):
    """T transitions from each of B environments. Each field is `[T, B, ...]`."""

    observation: Array
    action: Array
    reward: Array
    terminated: Array
    speed: Array


@jax.jit
def init_ppo_state(policy: Policy, action_std: float, key: PRNGKey) -> PPOState:
    """Returns the state for training `policy`, with a new critic and optimiser."""
    observation = policy["normaliser"]["mean"]
    critic = Layers(1).init(key, observation)["params"]
    log_noise = jnp.full_like(compute_actions(policy, observation), jnp.log(action_std))
    opt_state = _ADAM.init((policy["params"], critic, log_noise))
    return PPOState(policy, critic, log_noise, opt_state, jnp.zeros((), jnp.int32))


def compute_gae(rewards: Array, values: Array, terminated: Array, settings: PPOSettings) -> Array:
    """Returns generalised advantage estimates `[T, ...]`.

    `rewards` and `terminated` are `[T, ...]`. `values` `[T + 1, ...]` ends in the bootstrap value.
    """
    discounts = settings.discount * ~terminated
    td_errors = rewards + discounts * values[1:] - values[:-1]

    def accumulate_advantage(
        next_advantage: Array, step: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * settings.gae_lambda * next_advantage
        return advantage, advantage

    return jax.lax.scan(
        accumulate_advantage, jnp.zeros_like(td_errors[0]), (td_errors, discounts), reverse=True
    )[1]


def train_round(
    environment: Environment, settings: PPOSettings, physics: Physics, key: PRNGKey, state: PPOState
) -> PPOState:
    """Returns `state` after one round: `_UPDATES_PER_ROUND` alternations of rollout and update."""
    reset_key, key = jax.random.split(key)
    reset_states = jax.vmap(environment.reset)(jax.random.split(reset_key, ENVIRONMENT_COUNT))

    def run_update(
        carry: tuple[PPOState, EnvironmentState], key: PRNGKey
    ) -> tuple[tuple[PPOState, EnvironmentState], None]:
        collect_key, learn_key = jax.random.split(key)
        environment_states, transitions = _collect_transitions(
            environment, physics, *carry, reset_states, collect_key
        )
        state = _update_networks(
            carry[0], transitions, environment_states.observation, settings, learn_key
        )
        return (_update_normaliser(state, transitions.observation), environment_states), None

    keys = jax.random.split(key, _UPDATES_PER_ROUND)
    return jax.lax.scan(run_update, (state, reset_states), keys)[0][0]


def _collect_transitions(
    environment: Environment,
    physics: Physics,
    state: PPOState,
    environment_states: EnvironmentState,
    reset_states: EnvironmentState,
    key: PRNGKey,
) -> tuple[EnvironmentState, _Transitions]:
    """Returns the environments' states after `_UNROLL_LENGTH` noisy actions, and the transitions.

    An environment that terminates restarts from its entry of `reset_states`.
    """

    def run_step(
        current_states: EnvironmentState, noise: Array
    ) -> tuple[EnvironmentState, _Transitions]:
        action = (
            compute_actions(state.policy, current_states.observation)
            + jnp.exp(state.log_noise) * noise
        )
        next_states = jax.vmap(environment.step, (None, 0, 0))(physics, current_states, action)
        reward = next_states.reward / environment.action_repeat
        speed = next_states.velocity_sum / environment.action_repeat
        terminated = next_states.terminated
        states_after_reset = jax.tree.map(
            functools.partial(jax.vmap(jnp.where), terminated), reset_states, next_states
        )
        return states_after_reset, _Transitions(
            current_states.observation, action, reward, terminated, speed
        )

    return jax.lax.scan(
        run_step,
        environment_states,
        jax.random.normal(key, (_UNROLL_LENGTH, ENVIRONMENT_COUNT, environment.action_size)),
    )


def _compute_log_density(mean: Array, log_std: Array, action: Array) -> Array:
    """Returns the diagonal Gaussian log density of `action`, up to an additive constant."""
    return -(jnp.square((action - mean) * jnp.exp(-log_std)) / 2 + log_std).sum(axis=-1)


def _update_networks(
    state: PPOState,
    transitions: _Transitions,
    last_observation: Array,
    settings: PPOSettings,
    key: PRNGKey,
) -> PPOState:
    """Returns `state` after `_EPOCH_COUNT` epochs of the clipped PPO loss on `transitions`."""
    x = normalise_observations(
        state.policy, jnp.concatenate([transitions.observation, last_observation[None]])
    )
    values = apply_layers(state.critic, x)[..., 0]
    capped_speeds = jnp.minimum(transitions.speed, settings.max_rewarded_speed)
    rewards = (
        transitions.reward
        - transitions.speed
        + (1 + settings.velocity_reward_weight) * capped_speeds
    )
    # This factor keeps the values near 1 for any discount.
    rewards *= (1 - settings.discount) / (1 + settings.velocity_reward_weight / 2)
    estimates = compute_gae(rewards, values, transitions.terminated, settings)
    means = apply_layers(state.policy["params"], x[:-1])
    old_log_densities = _compute_log_density(means, state.log_noise, transitions.action)
    standardised_advantages = (estimates - estimates.mean()) / (estimates.std() + 1e-8)
    columns = (
        x[:-1],
        transitions.action,
        old_log_densities,
        standardised_advantages,
        estimates + values[:-1],
    )
    columns = jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:]), columns)
    lr = settings.lr * (1 - state.updates / (settings.round_count * _UPDATES_PER_ROUND))

    def loss_fn(trainable_params: Params, row_indices: Array) -> Array:
        params, critic, log_noise = trainable_params
        x, action, old_log_density, advantage, target = (column[row_indices] for column in columns)
        log_density = _compute_log_density(apply_layers(params, x), log_noise, action)
        ratio = jnp.exp(log_density - old_log_density)
        clipped_ratio = jnp.clip(ratio, 1 - _CLIP_EPSILON, 1 + _CLIP_EPSILON)
        surrogate = jnp.minimum(ratio * advantage, clipped_ratio * advantage)
        value_loss = jnp.square(apply_layers(critic, x)[:, 0] - target)
        return (value_loss - surrogate).mean() - settings.entropy_weight * log_noise.sum()

    def run_minibatch_step(carry: PyTree, row_indices: Array) -> tuple[PyTree, None]:
        updates, opt_state = _ADAM.update(jax.grad(loss_fn)(carry[0], row_indices), carry[1])
        return (optax.tree.add_scale(carry[0], -lr, updates), opt_state), None

    epoch_indices = jnp.tile(jnp.arange(_UNROLL_LENGTH * ENVIRONMENT_COUNT), (_EPOCH_COUNT, 1))
    epoch_indices = jax.random.permutation(key, epoch_indices, axis=1, independent=True)
    batches = epoch_indices.reshape(-1, _MINIBATCH_SIZE)
    initial_carry = (state.policy["params"], state.critic, state.log_noise), state.optimizer
    ((params, critic, log_noise), opt_state), _ = jax.lax.scan(
        run_minibatch_step, initial_carry, batches
    )
    policy = state.policy | {"params": params}
    return PPOState(policy, critic, log_noise, opt_state, state.updates + 1)


def _update_normaliser(state: PPOState, observations: Array) -> PPOState:
    """Returns `state` with `observations` `[T, B, O]` added to the running mean and variance."""
    old_normaliser, fraction = state.policy["normaliser"], 1 / state.updates
    mean, variance = observations.mean(axis=(0, 1)), observations.var(axis=(0, 1))
    mean_difference = mean - old_normaliser["mean"]
    old_variance_term = jnp.exp(2 * old_normaliser["log_scale"]) + fraction * mean_difference**2
    variance = (1 - fraction) * old_variance_term + fraction * (variance + _MIN_VARIANCE)
    normaliser = {
        "mean": old_normaliser["mean"] + fraction * mean_difference,
        "log_scale": jnp.log(variance) / 2,
    }
    return state._replace(policy=state.policy | {"normaliser": normaliser})
