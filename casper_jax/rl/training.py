"""Trains policies with a checkpoint in the cache after each round, so no round is repeated."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax.rl import ppo
from casper_jax.rl.environments import Physics, load_environment
from casper_jax.rl.policy import Policy
from casper_jax.rl.tasks import ControlTask
from continual_jax.data.files import get_cache_directory
from continual_jax.errors import require
from continual_jax.runs import checkpoints, devices, locks, terminal
from continual_jax.runs.identity import hash_source
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import PRNGKey

type _RoundArgs = tuple[Physics, PRNGKey, ppo.PPOState]


class _TrainingRun:
    """The resumable training state of one policy."""

    def __init__(
        self, task: ControlTask, settings: ppo.PPOSettings, initial_policy: Policy, seed: int
    ):
        arrays = checkpoints.flatten_tree(initial_policy).values()
        name = compute_digest(hash_source(__name__), task, settings, seed, *arrays)
        self.task, self.path = task, Path(get_cache_directory(), "policies", name)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._key = jax.random.fold_in(jax.random.key(seed), int(compute_digest(task)[:7], 16))
        self.state = ppo.init_ppo_state(initial_policy, settings.initial_action_std, self._key)
        self.completed_rounds = 0

    def resume(self) -> None:
        """Loads the cached checkpoint, if there is one."""
        if self.path.exists():
            checkpoint = checkpoints.load_checkpoint(self.path)
            self.state = checkpoints.unflatten_tree(self.state, checkpoint["state"])
            self.completed_rounds = int(checkpoint["rounds"])

    def get_round_args(self) -> _RoundArgs:
        """Returns the per-task arguments of the next `ppo.train_round`: physics, key and state."""
        return self.task.physics, jax.random.fold_in(self._key, self.completed_rounds), self.state

    def save_round(self, state: ppo.PPOState) -> None:
        """Checkpoints `state` as the result of the next round. Raises if it is not finite."""
        arrays = checkpoints.flatten_tree(state)
        is_finite = all(np.isfinite(array).all() for array in arrays.values())
        require(is_finite, f"training the policy for {self.task.name} diverged: try another seed")
        self.state, self.completed_rounds = state, self.completed_rounds + 1
        checkpoints.save_checkpoint(
            self.path, {"state": arrays, "rounds": np.array(self.completed_rounds)}
        )


def train_policies(
    initial_policies: Mapping[ControlTask, Policy],
    settings: ppo.PPOSettings,
    seed: int,
    lane_count: int | None = None,
) -> list[Policy]:
    """Trains policies by PPO, resuming from the cache.

    Args:
      initial_policies: each task's initial policy. All tasks must have the same environment.
      settings: PPO's hyperparameters.
      seed: the run's seed.
      lane_count: the number of tasks in one `vmap`. By default all of them, or one on a CPU.

    Returns:
      The trained policies as host arrays, in the order of `initial_policies`.
    """
    (environment_name,) = {task.environment_name for task in initial_policies}
    lane_count = lane_count or devices.get_default_width(len(initial_policies))
    trainings = [
        _TrainingRun(task, settings, policy, seed) for task, policy in initial_policies.items()
    ]
    with contextlib.ExitStack() as stack:
        for training in sorted(trainings, key=lambda training: training.path):
            message = f"another process is still training {training.task.name}: run again later"
            lock_path = training.path.with_suffix(".lock")
            stack.enter_context(locks.hold_lock(lock_path, locks.CACHE_TIMEOUT, message))
            training.resume()
        remaining_rounds = sum(
            settings.round_count - training.completed_rounds for training in trainings
        )
        name = environment_name if len(trainings) > 1 else trainings[0].task.name
        advance_progress = stack.enter_context(
            terminal.show_progress(f"training {name}", remaining_rounds)
        )
        while batch := [t for t in trainings if t.completed_rounds < settings.round_count][
            :lane_count
        ]:
            states = _compile_round(environment_name)(
                settings, [training.get_round_args() for training in batch], lane_count
            )
            for training, state in zip(batch, states, strict=True):
                training.save_round(state)
            advance_progress(len(batch))
    return jax.device_get([training.state.policy for training in trainings])


@functools.cache
def _compile_round(environment_name: str) -> Callable[..., list[ppo.PPOState]]:
    """Returns `(settings, lane_args, width) -> states`, which runs one round in each lane."""
    train_round = functools.partial(ppo.train_round, load_environment(environment_name))
    unbatched_fn, batched_fn = jax.jit(train_round), jax.jit(jax.vmap(train_round, (None, 0, 0, 0)))

    def run_round(
        settings: ppo.PPOSettings, lane_args: Sequence[_RoundArgs], width: int
    ) -> list[ppo.PPOState]:
        if width == 1:
            return [unbatched_fn(settings, *lane_args[0])]
        # Pad to `width`, so that a partial batch needs no new compilation.
        padded_args = [*lane_args, *[lane_args[0]] * (width - len(lane_args))]
        states = batched_fn(
            settings, *jax.tree.map(lambda *leaves: jnp.array(leaves), *padded_args)
        )
        return [jax.tree.map(operator.itemgetter(i), states) for i in range(len(lane_args))]

    return run_round
