"""Trains one seed's policies, and scores the policies that a store reconstructs."""

import functools
import itertools
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from casper_jax.hypernetworks.automaton import Recogniser
from casper_jax.protocols import Context, LabelledNetwork, Score
from casper_jax.rl import training
from casper_jax.rl.environments import load_environment
from casper_jax.rl.episodes import PROBE_STEPS, ActionMixture, Episodes, run_rollouts
from casper_jax.rl.policy import Policy, compute_actions, init_policy
from casper_jax.rl.tasks import PPO_SETTINGS, TASKS
from continual_jax.errors import require
from continual_jax.runs import array_files, checkpoints
from continual_jax.runs.identity import hash_source
from continual_jax.runs.run_directory import compute_digest

_PURPOSES = ("train", "validation", "test")
_MAX_OBSERVATION_COUNT = 512
_MIN_GAIT_SPEED, _MIN_GAIT_STEPS, _MAX_RETRIES = 0.6, 980, 3
_POLICY_ACTIONS = ActionMixture(policy=1.0)
_RANDOM_ACTIONS = ActionMixture(noise=1.0)
_ZERO_ACTIONS = ActionMixture()
# A reconstructed policy deviates from the original's trajectory, so the observations on which a
# store measures its error are collected with action noise.
_NOISY_POLICY_ACTIONS = ActionMixture(policy=1.0, noise=0.2)
_PROBE_ACTIONS = ActionMixture(probe=0.5)


class PolicySuite:
    """The `Suite` of control tasks.

    Accuracy is the episode return, scaled to 0 for random actions and 100 for the trained policy.
    """

    def __init__(self, directory: Path, settings: dict[str, Any], seed: int) -> None:
        self._directory, self._settings, self._seed = directory, settings, seed
        self._tasks, self._held_out_split = TASKS[: settings["tasks"]], settings["evaluate"]
        self._source_hash = hash_source(__name__)
        self._environments = [load_environment(task.environment_name) for task in self._tasks]
        initial_policies = [
            init_policy(environment.observation_size, environment.action_size, seed)
            for environment in self._environments
        ]
        self.context = Context(seed, initial_policies, train_policy=self._train_task)

    @functools.cached_property
    def trained_params(self) -> list[Policy]:
        """Each task's trained policy, which is cached in the run directory."""
        path = self._directory / "policies" / f"seed-{self._seed}-{self._source_hash[:8]}"
        if not path.exists():
            policies: list[Policy] = []
            for _, environment_tasks in itertools.groupby(
                enumerate(self._tasks), lambda pair: pair[1].environment_name
            ):
                initial_policies = {
                    index: self.context.starts[index] for index, _ in environment_tasks
                }
                stable_policies: list[Policy] = []
                for task, policy in zip(
                    initial_policies, self._train_tasks(initial_policies), strict=True
                ):
                    policies.append(self._retrain_until_stable(task, policy, stable_policies))
            checkpoints.save_checkpoint(
                path, {str(task): policy for task, policy in enumerate(policies)}
            )
        checkpoint = checkpoints.load_checkpoint(path)
        return [checkpoint[str(task)] for task in range(len(self._tasks))]

    def get_network(self, task: int) -> LabelledNetwork:
        """Returns the policy for `task`, with observations from episodes that no score uses."""
        summary = self._get_rollout_summary(
            task, self.trained_params[task], _NOISY_POLICY_ACTIONS, "train"
        )
        return_loss_fn = functools.partial(self._compute_return_loss, task)
        return LabelledNetwork(
            self.trained_params[task],
            compute_actions,
            summary["observations"],
            return_loss_fn=return_loss_fn,
        )

    def _compute_return_loss(self, task: int, params: Policy) -> float:
        """Returns the score points that `params` loses against the trained policy.

        It uses the training episodes, which no reported score uses.
        """
        trained_returns, actual_returns, random_returns = (
            self._get_rollout_summary(task, policy, action_mixture, "train")["returns"]
            for policy, action_mixture in (
                (self.trained_params[task], _POLICY_ACTIONS),
                (params, _POLICY_ACTIONS),
                (self.trained_params[task], _RANDOM_ACTIONS),
            )
        )
        return_range = max(trained_returns.mean() - random_returns.mean(), 1e-9)
        return float(100 * (trained_returns - actual_returns).mean() / return_range)

    def score(self, task: int, params: Policy) -> Score:
        """Scores `params` on the held-out episodes, whose initial states are fixed for `task`."""
        trained_summary = self._get_reference_summary(task)
        random_return = self._get_reference_summary(task, _RANDOM_ACTIONS)["returns"].mean()
        return_range = trained_summary["returns"].mean() - random_return
        name = self._tasks[task].name
        require(
            return_range > 0, f"the policy for {name} is no better than random: increase --rounds"
        )
        returns = self._get_rollout_summary(task, params, _POLICY_ACTIONS, self._held_out_split)[
            "returns"
        ]
        scores = 100 * (returns - random_return) / return_range
        return Score(
            float(scores.mean()),
            np.asarray(compute_actions(params, trained_summary["observations"])),
            scores,
        )

    def compute_task_columns(self, task: int) -> dict[str, Any]:
        """Returns the tasks.csv columns of `task`: episode statistics and recognition rates."""
        summary = self._get_reference_summary(task)
        return {
            "speed": summary["speeds"].mean(),
            "steps": summary["steps"].mean(),
            "return": summary["returns"].mean(),
            "random_return": self._get_reference_summary(task, _RANDOM_ACTIONS)["returns"].mean(),
            "idle_return": self._get_reference_summary(task, _ZERO_ACTIONS)["returns"].mean(),
        } | self._recognition_rates[task]

    @functools.cached_property
    def _recognition_rates(self) -> list[dict[str, float]]:
        """Each task's recognition rates in percent: by the automaton, and by the nearest mean."""
        recogniser, means, rates = Recogniser(), {}, []
        for task in range(len(self._tasks)):
            sequences = self._collect_probe_observations(task, "train")
            recogniser.add(str(task), sequences)
            means[task] = sequences.mean(axis=0)
        recogniser.save(self._directory / "policies" / f"recogniser-seed-{self._seed}.safetensors")
        for task, task_mean in means.items():
            sequences = self._collect_probe_observations(task, self._held_out_split)
            same_shape_tasks = [
                other_task for other_task, mean in means.items() if mean.shape == task_mean.shape
            ]
            distances = [
                np.square(sequences - means[other_task]).sum(axis=(1, 2))
                for other_task in same_shape_tasks
            ]
            sdr_rate = np.equal(recogniser.identify(sequences), str(task)).mean()
            nearest_mean_rate = np.mean(
                np.take(same_shape_tasks, np.argmin(distances, axis=0)) == task
            )
            rates.append(
                {"recognised": 100 * sdr_rate, "recognised_by_mean": 100 * nearest_mean_rate}
            )
        return rates

    def _retrain_until_stable(
        self, task: int, policy: Policy, stable_policies: list[Policy]
    ) -> Policy:
        """Retrains `policy` until its gait is stable, at most `_MAX_RETRIES` times.

        If no attempt is stable, it logs a warning and returns the best. With `--rounds` it returns
        `policy` unchanged. `stable_policies` lists the stable policies of the same environment, and
        a stable result is appended to it.
        """
        if "rounds" in self._settings:
            return policy
        attempts = []
        for remaining_retries in reversed(range(_MAX_RETRIES + 1)):
            summary = self._get_rollout_summary(task, policy, _POLICY_ACTIONS, "train")
            speed, step_count = summary["speeds"].mean(), summary["steps"].mean()
            if speed >= _MIN_GAIT_SPEED and step_count >= _MIN_GAIT_STEPS:
                stable_policies.append(policy)
                return policy
            attempts.append(
                (min(speed / _MIN_GAIT_SPEED, 1) * step_count, speed, step_count, policy)
            )
            if remaining_retries and speed >= _MIN_GAIT_SPEED:  # It falls: lengthen the horizon.
                policy = self._train_task(task, policy, horizon_scale=1.5)
            elif remaining_retries:  # Standing still is a local optimum, so restart training.
                initial_policy = (*stable_policies, self.context.starts[task])[0]
                policy = self._train_task(
                    task, initial_policy, velocity_reward_weight=len(attempts)
                )
        _, speed, step_count, policy = max(attempts, key=lambda attempt: attempt[0])
        logging.getLogger(__name__).warning(
            "note: the policy for %s found no steady gait: %.2f m/s for %.0f steps",
            *(self._tasks[task].name, speed, step_count),
        )
        return policy

    def _train_task(
        self, task: int, policy: Policy, horizon_scale: float = 1, velocity_reward_weight: float = 0
    ) -> Policy:
        return self._train_tasks({task: policy}, horizon_scale, velocity_reward_weight)[0]

    def _train_tasks(
        self,
        initial_policies: dict[int, Policy],
        horizon_scale: float = 1,
        velocity_reward_weight: float = 0,
    ) -> list[Policy]:
        """Trains `initial_policies`, which are keyed by tasks of one environment.

        `horizon_scale` multiplies the environment's default horizon 1 / (1 − γ).
        """
        ppo_settings = PPO_SETTINGS[self._tasks[min(initial_policies)].environment_name]
        discount = 1 - (1 - ppo_settings.discount) / horizon_scale
        round_count = self._settings.get("rounds", ppo_settings.round_count)
        ppo_settings = ppo_settings._replace(
            round_count=round_count,
            discount=discount,
            velocity_reward_weight=float(velocity_reward_weight),
        )
        policies_by_task = {self._tasks[task]: policy for task, policy in initial_policies.items()}
        return training.train_policies(policies_by_task, ppo_settings, self._seed)

    def _get_reference_summary(
        self, task: int, action_mixture: ActionMixture = _POLICY_ACTIONS
    ) -> checkpoints.Arrays:
        """Returns the summary of the held-out episodes for the trained policy of `task`."""
        return self._get_rollout_summary(
            task, self.trained_params[task], action_mixture, self._held_out_split
        )

    def _collect_probe_observations(self, task: int, purpose: str) -> np.ndarray:
        """Returns observations `[N, T, O]` under the probe actions.

        The task's trained policy is not used, since its actions would leak the task's identity.
        """
        observations = self._run_episodes(
            task, self.context.starts[task], _PROBE_ACTIONS, purpose
        ).observations
        probe_action_count = PROBE_STEPS // self._environments[task].action_repeat
        return np.asarray(observations[:probe_action_count]).swapaxes(0, 1)

    def _get_rollout_summary(
        self, task: int, policy: Policy, action_mixture: ActionMixture, purpose: str
    ) -> checkpoints.Arrays:
        """Returns the episodes' statistics and a sample of their observations.

        The result is cached in the run directory, since most policies are evaluated repeatedly.
        """
        arrays = checkpoints.flatten_tree(policy).values()
        name = compute_digest(self._source_hash, task, self._seed, action_mixture, purpose, *arrays)
        path = self._directory / "episodes" / f"{name}.safetensors"
        if not path.exists():
            *scores, observations, alive = map(
                np.asarray, self._run_episodes(task, policy, action_mixture, purpose)
            )
            valid_observations = observations[alive]
            row_indices = np.random.RandomState(0).permutation(len(valid_observations))
            sample = valid_observations[row_indices[:_MAX_OBSERVATION_COUNT]]
            path.parent.mkdir(exist_ok=True)
            array_files.write_arrays(
                path, dict(zip(Episodes._fields, (*scores, sample), strict=False))
            )
        return array_files.read_arrays(path)

    def _run_episodes(
        self, task: int, policy: Policy, action_mixture: ActionMixture, purpose: str
    ) -> Episodes:
        """Runs the episodes of `task` for `purpose`, and returns the results as host arrays."""
        key = jax.random.fold_in(jax.random.key(self._seed), 3 * task + _PURPOSES.index(purpose))
        episode_count, physics = self._settings["episodes"], self._tasks[task].physics
        return jax.device_get(
            run_rollouts(
                self._environments[task], episode_count, physics, policy, action_mixture, key
            )
        )
