"""Brax environments with variable physics.

Brax no longer maintains its environments, so no other module imports it.
"""

import contextlib
import copy
import functools
import io
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.type_aliases import PRNGKey, PyTree

# The number of Brax steps per action. A step of hopper or walker2d lasts only 8 ms, and action
# noise that is resampled so often explores too little to find a gait.
_ACTION_REPEAT = {"hopper": 4, "walker2d": 4, "ant": 1}
# Brax sets no matmul precision, so an accelerator would simulate in TF32 or bfloat16.
_FLOAT32_PRECISION = jax.default_matmul_precision("float32")


class Physics(NamedTuple):
    """Multipliers of an environment's default gravity, friction and motor strength."""

    gravity: float = 1.0
    friction: float = 1.0
    motors: float = 1.0


class EnvironmentState(NamedTuple):
    """The state of an episode, and the results of the previous action.

    Attributes:
      observation: the policy's input.
      terminated: whether the episode has ended.
      step_count: the number of Brax steps that the action ran before any termination.
      reward: the reward, summed over those steps.
      velocity_sum: the forward velocity in m/s, summed over those steps.
      pipeline_state: Brax's physics state.
    """

    observation: Array
    terminated: Array
    step_count: Array
    reward: Array
    velocity_sum: Array
    pipeline_state: PyTree


class Environment:
    """A Brax environment on the `spring` backend, the fastest on a CPU by a factor of four."""

    def __init__(self, name: str) -> None:
        # Brax prints about optional backends, and warns that its environments are not maintained.
        suppress_stdout = contextlib.redirect_stdout(io.StringIO())
        with suppress_stdout, warnings.catch_warnings(action="ignore"):
            from brax import envs

            self._env = envs.get_environment(name, backend="spring")
        self.action_repeat = _ACTION_REPEAT[name]
        self.action_size: int = self._env.action_size

    @functools.cached_property
    def observation_size(self) -> int:
        """The length of an observation."""
        return len(jax.eval_shape(self.reset, jax.random.key(0)).observation)

    @_FLOAT32_PRECISION
    def reset(self, key: PRNGKey) -> EnvironmentState:
        """Returns an initial state: the rest pose with a small random perturbation."""
        state, zero = self._env.reset(key), jnp.zeros(())
        return EnvironmentState(state.obs, zero > 0, zero, zero, zero, state.pipeline_state)

    @_FLOAT32_PRECISION
    def step(self, physics: Physics, state: EnvironmentState, action: Array) -> EnvironmentState:
        """Returns the state after repeating `action`, clipped to ±1, for `action_repeat` steps.

        `physics` may be traced, so all variants of an environment share one compilation.
        """
        from brax.envs import State

        env, system = copy.copy(self._env), self._env.sys
        # This backend never reads the similarly named fields, such as opt.gravity.
        env.sys = system.tree_replace(
            {
                "gravity": physics.gravity * system.gravity,
                "geom_friction": physics.friction * system.geom_friction,
                "actuator.gear": physics.motors * system.actuator.gear,
            }
        )
        zero = jnp.zeros(())

        def run_brax_step(_: Array, carry: EnvironmentState) -> EnvironmentState:
            brax_state = State(carry.pipeline_state, carry.observation, zero, zero, {})
            result = env.step(brax_state, jnp.clip(action, -1, 1))
            # A non-finite observation or reward terminates the episode.
            is_finite = jnp.isfinite(result.obs).all() & jnp.isfinite(result.reward)
            step_count, reward, velocity_sum = (
                jnp.where(is_finite & ~carry.terminated, total + increment, total)
                for total, increment in zip(
                    carry[2:5], (1, result.reward, result.metrics["x_velocity"]), strict=True
                )
            )
            terminated = carry.terminated | (result.done > 0) | ~is_finite
            return EnvironmentState(
                result.obs, terminated, step_count, reward, velocity_sum, result.pipeline_state
            )

        initial_carry = state._replace(step_count=zero, reward=zero, velocity_sum=zero)
        return jax.lax.fori_loop(0, self.action_repeat, run_brax_step, initial_carry)

    def render_html(self, states: list[EnvironmentState]) -> str:
        """Returns an HTML page with Brax's viewer, which plays `states` in real time."""
        from brax.io import html

        system = self._env.sys.tree_replace({"opt.timestep": self.action_repeat * self._env.dt})
        return str(
            html.render(
                system, [state.pipeline_state for state in states], height="100vh", colab=False
            )
        )


load_environment = functools.cache(Environment)
