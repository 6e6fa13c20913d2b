"""Runs batches of 1,000-step episodes."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from casper_jax import seeded
from casper_jax.rl.environments import Environment, EnvironmentState, Physics
from casper_jax.rl.policy import Policy, compute_actions
from continual_jax.type_aliases import PRNGKey, PyTree

EPISODE_STEPS = 1000
PROBE_STEPS = 64


class ActionMixture(NamedTuple):
    """The weights of the three terms whose sum is the action.

    Attributes:
      policy: the weight of the policy's action.
      noise: the weight of independent uniform noise in [−1, 1].
      probe: the weight of a fixed action sequence that all tasks share. If positive, episodes last
        exactly `PROBE_STEPS` steps, even after termination.
    """

    policy: float = 0.0
    noise: float = 0.0
    probe: float = 0.0


class Episodes(NamedTuple):
    """The results of N episodes of at most T actions. The field names are keys in cached files.

    Attributes:
      returns: `[N]`, the total reward.
      steps: `[N]`, the number of Brax steps until termination.
      speeds: `[N]`, the mean forward velocity in m/s.
      observations: `[T, N, O]`, the observation after each action.
      alive: `[T, N]`, whether the episode was still running after each action.
    """

    returns: Array
    steps: Array
    speeds: Array
    observations: Array
    alive: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_rollouts(
    environment: Environment,
    episode_count: int,
    physics: Physics,
    policy: Policy,
    action_mixture: ActionMixture,
    key: PRNGKey,
) -> Episodes:
    """Runs `episode_count` episodes in one `vmap`.

    The initial states depend only on `key`, so the episodes of two policies can be paired.
    """
    reset_key, noise_key = jax.random.split(key)
    max_action_count = EPISODE_STEPS // environment.action_repeat
    probe_action_count = PROBE_STEPS // environment.action_repeat
    probe_actions = jnp.asarray(
        seeded.uniform((probe_action_count, environment.action_size), "probe actions")
    )

    def should_continue(carry: PyTree) -> Array:
        action_index, states, *_ = carry
        return jnp.where(
            action_mixture.probe > 0,
            action_index < probe_action_count,
            (action_index < max_action_count) & ~states.terminated.all(),
        )

    def run_step(carry: PyTree) -> PyTree:
        action_index, states, totals, observations, alive = carry
        noise = jax.random.uniform(
            jax.random.fold_in(noise_key, action_index), (episode_count, environment.action_size)
        )
        policy_action = compute_actions(policy, states.observation)
        action = action_mixture.policy * policy_action + action_mixture.noise * (2 * noise - 1)
        action += action_mixture.probe * probe_actions[action_index % probe_action_count]
        next_states = jax.vmap(environment.step, (None, 0, 0))(physics, states, action)
        totals += jnp.stack([next_states.reward, next_states.step_count, next_states.velocity_sum])
        observations = observations.at[action_index].set(next_states.observation)
        return (
            action_index + 1,
            next_states,
            totals,
            observations,
            alive.at[action_index].set(~next_states.terminated),
        )

    initial_states = jax.vmap(environment.reset)(jax.random.split(reset_key, episode_count))
    empty_history = (
        jnp.zeros((max_action_count, *initial_states.observation.shape)),
        jnp.zeros((max_action_count, episode_count), bool),
    )
    carry = jax.lax.while_loop(
        should_continue,
        run_step,
        (0, initial_states, jnp.zeros((3, episode_count)), *empty_history),
    )
    _, _, (returns, step_counts, velocity_sums), observations, alive = carry
    return Episodes(
        returns, step_counts, velocity_sums / jnp.maximum(step_counts, 1), observations, alive
    )


@functools.partial(jax.jit, static_argnums=0)
def record_trajectory(
    environment: Environment, physics: Physics, policy: Policy, key: PRNGKey
) -> EnvironmentState:
    """Returns the states `[T, ...]` of one episode, which continues after termination."""

    def run_step(state: EnvironmentState, _: None) -> tuple[EnvironmentState, EnvironmentState]:
        next_state = environment.step(physics, state, compute_actions(policy, state.observation))
        return next_state, next_state

    return jax.lax.scan(
        run_step, environment.reset(key), length=EPISODE_STEPS // environment.action_repeat
    )[1]
