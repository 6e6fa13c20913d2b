"""A surrogate model of each training's effect on every task, which predicts any order's score.

A run evaluates every task after every training, so each training is a data point. One ridge
regression per task maps the scores before a training to that task's score after it, and
iterating these regressions predicts an order's final scores. A second regression, fitted to the
final scores only, corrects that prediction by the tasks' positions and converts it to the metric.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from htcl_jax.orders import parse_order

MAX_TASKS = 100

# Each is a ridge penalty for features of unit scale.
_COMMON_PENALTY, _PAIR_PENALTY, _INTERACTION_PENALTY = 0.1, 1.0, 6.0
_POSITION_PENALTIES = (3.0, 10.0, 30.0, 100.0, 1e4)
_DECAYS = (0.0, 0.5, 0.8)  # Factors by which a task's effect decays per later training.
_COMMON_FEATURE_COUNT, _PAIR_FEATURE_COUNT = 12, 5
_MAX_ROW_COUNT = 6000  # Trainings in one fit, which bounds the fit's time.


class Trajectories(NamedTuple):
    """`N` finished runs of one method, with `T` tasks in `G` groups.

    Attributes:
      seeds: `[N]`.
      orders: `[N, T]`, task ids.
      scores: `[N, G, T]`, each task's score after each group, with columns by task id.
      finals: `[N]`, the final metric, which need not be the mean of the last scores.
      steps: `[G]`, the number of tasks that have been trained at the end of each group.
    """

    seeds: np.ndarray
    orders: np.ndarray
    scores: np.ndarray
    finals: np.ndarray
    steps: tuple[int, ...]

    def select(self, rows: np.ndarray) -> Trajectories:
        """Returns the runs at the indices or mask `rows`."""
        return Trajectories(*(array[rows] for array in self[:4]), self.steps)  # type: ignore[call-arg]

    def find_distinct(self, group: int) -> np.ndarray:
        """Returns the index of one run for each seed and prefix that ends with `group`."""
        keys = np.c_[self.seeds, self.orders[:, : self.steps[group]]]
        return np.unique(keys, axis=0, return_index=True)[1]


class Surrogate:
    """The surrogate model, fitted at construction.

    Args:
      runs: the training data.
      rng: if not None, each seed's runs get a random weight. The variance of such fits estimates
        the model's uncertainty, as in the Bayesian bootstrap.
    """

    def __init__(self, runs: Trajectories, rng: np.random.RandomState | None = None) -> None:
        self._steps, self._task_count = runs.steps, runs.orders.shape[1]
        seeds, seed_indices, run_counts = np.unique(
            runs.seeds, return_inverse=True, return_counts=True
        )
        weights = (rng.exponential(size=len(seeds)) if rng else np.ones(len(seeds)))[seed_indices]
        self._score_means, self._score_std = runs.scores.mean(axis=(0, 1)), runs.scores.std() or 1.0
        self._fit_transitions(runs, weights)
        # Whiten a per-seed random effect, whose variance is taken as half the residual variance.
        features = self._make_final_features(runs.orders)
        table = np.c_[features, runs.finals]
        self._column_means = np.average(table, 0, weights)
        table -= self._column_means
        seed_means = np.zeros((len(seeds), table.shape[1]))
        np.add.at(seed_means, seed_indices, table / run_counts[seed_indices, None])
        shrinkage = 1 - (1 + run_counts / 2) ** -0.5
        table = table - shrinkage[seed_indices, None] * seed_means[seed_indices]
        table *= np.sqrt(weights)[:, None]
        self._final_weights = _fit_positions(table[:, :-1], table[:, -1])

    def predict(self, orders: np.ndarray) -> np.ndarray:
        """Returns the expected final metric `[N]` of `orders` `[N, T]`."""
        features = self._make_final_features(orders) - self._column_means[:-1]
        return features @ self._final_weights + self._column_means[-1]

    def _fit_transitions(self, runs: Trajectories, weights: np.ndarray) -> None:
        """Fits one ridge regression per task to its score changes. `weights` has one per run."""
        task_count, scores = self._task_count, (runs.scores - self._score_means) / self._score_std
        self._min_scores, self._max_scores = scores.min(axis=(0, 1)), scores.max(axis=(0, 1))
        parts = []
        for group in range(len(self._steps)):
            stride = -(-len(weights) * len(self._steps) // _MAX_ROW_COUNT)
            run_indices = runs.find_distinct(group)[::stride]
            previous_scores = scores[run_indices, group - 1] * (group > 0)
            features = self._make_features(runs.orders[run_indices], group, previous_scores)
            parts.append(
                (
                    *features,
                    scores[run_indices, group] - previous_scores,
                    np.sqrt(weights[run_indices]),
                )
            )
        (
            common_features,
            pair_features,
            trained_fractions,
            previous_fractions,
            targets,
            sqrt_weights,
        ) = map(np.concatenate, zip(*parts, strict=True))
        penalties = np.r_[
            np.full(_COMMON_FEATURE_COUNT, _COMMON_PENALTY),
            np.full(task_count, _PAIR_PENALTY),
            np.full(task_count * _PAIR_FEATURE_COUNT, _INTERACTION_PENALTY),
        ]
        solutions = []
        for task in range(task_count):
            products = (pair_features[:, task, :, None] * trained_fractions[:, None]).reshape(
                len(sqrt_weights), -1
            )
            x = (
                np.hstack([common_features[:, task], products, previous_fractions])
                * sqrt_weights[:, None]
            )
            solutions.append(
                np.linalg.solve(
                    x.T @ x + np.diag(penalties), x.T @ (sqrt_weights * targets[:, task])
                )
            )
        self._common_weights, pair_weights, self._previous_group_weights = np.split(
            np.array(solutions), [_COMMON_FEATURE_COUNT, -task_count], 1
        )
        self._pair_weights = pair_weights.reshape(task_count, _PAIR_FEATURE_COUNT, task_count)

    def _make_features(
        self, orders: np.ndarray, group: int, previous_scores: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Returns the regression features for training the group at index `group` of `orders`.

        Args:
          orders: `[N, T]`.
          group: the index of the group that is trained.
          previous_scores: `[N, T]`, the standardised scores before that training.

        Returns:
          Features `[N, T, _COMMON_FEATURE_COUNT]`, whose weights do not depend on which tasks are
          trained; features `[N, T, _PAIR_FEATURE_COUNT]`, which have a weight per trained task; and
          each task's fraction `[N, T]` of this group and of the previous group.
        """
        positions, bounds = np.argsort(orders, axis=1), (0, 0, *self._steps)[group : group + 3]
        was_seen = positions < bounds[1]
        is_trained = ~was_seen & (positions < bounds[2])
        was_in_previous_group = was_seen & (positions >= bounds[0])
        trained_fractions = is_trained / (bounds[2] - bounds[1])
        previous_fractions = was_in_previous_group / max(bounds[1] - bounds[0], 1)
        ones, is_first = np.ones_like(previous_scores), np.full_like(previous_scores, group == 0)
        inverse_group_count = ones / (group + 1)
        progress = ones * (bounds[2] / self._task_count - 0.5)
        mean_score, trained_score = (
            ones * x
            for x in (
                previous_scores.mean(1, keepdims=True),
                (previous_scores * trained_fractions).sum(1, keepdims=True),
            )
        )
        common_features = [
            ones,
            previous_scores,
            is_first,
            inverse_group_count,
            mean_score,
            trained_score,
            was_seen,
            was_seen * previous_scores,
        ]
        common_features += [
            was_seen * inverse_group_count,
            was_in_previous_group,
            is_trained * previous_scores,
            is_trained * inverse_group_count,
        ]
        pair_features = [ones, previous_scores, was_seen - 0.5, progress, is_first]
        return (
            np.stack(common_features, axis=2),
            np.stack(pair_features, axis=2),
            trained_fractions,
            previous_fractions,
        )

    def _make_final_features(self, orders: np.ndarray) -> np.ndarray:
        """Returns the mean final score that the transitions predict, and then position features."""
        scores = np.zeros(orders.shape)
        for group in range(len(self._steps)):
            common_features, pair_features, trained_fractions, previous_fractions = (
                self._make_features(orders, group, scores)
            )
            pair_weights = (
                trained_fractions @ self._pair_weights.reshape(-1, self._task_count).T
            ).reshape(pair_features.shape)
            change = np.einsum("ntf,tf->nt", common_features, self._common_weights) + (
                pair_features * pair_weights
            ).sum(axis=2)
            scores = np.clip(
                scores + change + previous_fractions @ self._previous_group_weights.T,
                self._min_scores,
                self._max_scores,
            )
        lags = self._task_count - 1 - np.argsort(orders, axis=1)
        position_features = [*(decay**lags for decay in _DECAYS), lags == self._task_count - 1]
        return np.hstack([self._score_std * scores.mean(axis=1, keepdims=True), *position_features])


def _fit_positions(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns ridge weights at the penalty of highest marginal likelihood.

    The first column of `x` is effectively unpenalised.
    """
    candidates, gram = [], x.T @ x
    for penalty in _POSITION_PENALTIES:
        matrix = gram + np.diag([1e-9 * gram[0, 0] + 1e-30, *[penalty] * (len(gram) - 1)])
        weights = np.linalg.solve(matrix, x.T @ y)
        log_determinant = np.linalg.slogdet(matrix)[1] - (len(gram) - 1) * np.log(penalty)
        residual = max(y @ y - weights @ x.T @ y, 1e-300)
        candidates.append((len(y) * np.log(residual) + log_determinant, weights))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def concatenate_runs(parts: Sequence[Trajectories]) -> Trajectories:
    """Returns the runs of all `parts`, which have equal `steps`."""
    seeds, orders, scores, finals = map(np.concatenate, zip(*(p[:4] for p in parts), strict=True))
    return Trajectories(seeds, orders, scores, finals, parts[0].steps)


def read_trajectories(runs: pd.DataFrame, by_task: pd.DataFrame, metric: str) -> Trajectories:
    """Returns one method's `runs`, whose orders are permutations, with its table `by_task`.

    `by_task` has the columns `seed`, `order`, `step`, `task` and `score`.
    """
    table = by_task.pivot(index=["seed", "order"], columns=["step", "task"], values="score")
    table = table.sort_index(axis=1).loc[list(zip(runs["seed"], runs["order"], strict=True))]
    steps = tuple(sorted(by_task["step"].unique().tolist()))
    orders = np.array(list(map(parse_order, runs["order"])))
    scores = np.nan_to_num(
        table.to_numpy(float).reshape(len(runs), len(steps), -1), posinf=0, neginf=0
    )
    return Trajectories(
        runs["seed"].to_numpy(), orders, scores, runs[metric].to_numpy(float), steps
    )
