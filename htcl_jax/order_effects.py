"""Explains the effect of task order from the tables of a sweep, without training.

The functions take the table `runs`, or `by_task`: the table `accuracy` or `scores`, with the
column to explain renamed to `score`. A method must have no missing run.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from htcl_jax.orders import Order, parse_order
from htcl_jax.searching.surrogate import Surrogate, read_trajectories

MAX_TASKS = 50  # The maximum task count for which per-task effects are computed.
POSITIONS = {"last": -1, "first": 0}
_SIGNIFICANCE_LEVEL = 0.015  # Per position. The test for extreme orders uses the rest of 5%.
_SHUFFLE_COUNT, _MIN_ARRANGEMENTS = 1000, 500
_FOLD_COUNT, _MIN_ORDERS, _MAX_ORDERS = 5, 10, 300
_INTERFERENCE_COLUMNS = [
    "method",
    "trained_task",
    "affected_task",
    "change",
    "change_low",
    "change_high",
]
_EFFECT_COLUMNS = ["method", "position", "task", "effect", "effect_low", "effect_high", "matters"]


def estimate_interference(by_task: pd.DataFrame, possible_orders: int) -> pd.DataFrame:
    """Returns the mean change in each learned task's score when another task is trained.

    Where the two tasks are equal, it is the task's gain from being trained. A grouped method's
    change is split among the group's tasks by least squares. The 95% interval covers the error
    from seeds and from sampled orders, and needs at least two seeds.

    Args:
      by_task: each task's `score` after each step of each run.
      possible_orders: the number of orders that exist, including those that were not run.
    """
    rows = []
    for method, method_rows in by_task.groupby("method", sort=False):
        is_trained, was_seen, changes = _list_transitions(method_rows)
        is_sampled = method_rows["order"].nunique() < possible_orders
        for task in range(is_trained.shape[1]):
            is_other_task = was_seen[:, task] & ~is_trained[:, task]
            is_same_task = is_trained[:, task]
            for row_mask, x in (
                (is_other_task, is_trained),
                (is_same_task, is_trained * (np.arange(is_trained.shape[1]) == task)),
            ):
                fits = _fit_changes(x[row_mask], changes[:, row_mask, task], is_sampled)
                rows += [
                    (method, trained_task, task, *interval) for trained_task, *interval in fits
                ]
    table = pd.DataFrame(rows, columns=_INTERFERENCE_COLUMNS)
    return table.sort_values(_INTERFERENCE_COLUMNS[1:3], kind="stable").reset_index(drop=True)


def estimate_position_effects(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Returns how far the final `metric` is from its mean when each task comes last, or first.

    The column `matters` is whether the seeds agree on which tasks do well in that position. It
    needs at least two seeds, since the orders of one seed have correlated noise. It requires a
    significant F test and, if the tasks have enough arrangements, a significant permutation test
    that shuffles the tasks within each seed.
    """
    rows = []
    for method, method_runs in runs.groupby("method", sort=False):
        grid = method_runs.pivot(index="seed", columns="order", values=metric)
        centred_scores = grid.sub(grid.mean(axis=1), axis=0)
        orders = list(map(parse_order, grid.columns))
        for position, index in POSITIONS.items():
            by_task = centred_scores.T.groupby(np.array([order[index] for order in orders]))
            effects = by_task.mean().to_numpy().T
            sqrt_order_counts = np.sqrt(by_task.size().to_numpy())
            seed_count, task_count = effects.shape
            if task_count < 2:
                continue
            half_widths, is_significant = np.full(task_count, math.nan), False
            if seed_count > 1:
                variance, degrees_of_freedom = _estimate_noise(
                    effects * sqrt_order_counts, by_task, orders
                )
                half_widths = (
                    _compute_t_quantile(degrees_of_freedom)
                    * math.sqrt(variance)
                    / sqrt_order_counts
                )
                mean_square = np.square(effects.mean(axis=0) * sqrt_order_counts).sum() / (
                    task_count - 1
                )
                p_value = special.fdtrc(
                    task_count - 1, degrees_of_freedom, mean_square / (variance + 1e-18)
                )
                if math.factorial(task_count) ** (seed_count - 1) > _MIN_ARRANGEMENTS:
                    p_value = max(p_value, _test_agreement(effects * sqrt_order_counts))
                is_significant = bool(p_value < _SIGNIFICANCE_LEVEL)
            for task, effect, half_width in zip(
                by_task.groups, effects.mean(axis=0), half_widths, strict=True
            ):
                interval = (effect - half_width, effect + half_width)
                rows.append((method, position, task, effect, *interval, is_significant))
    return pd.DataFrame(rows, columns=_EFFECT_COLUMNS)


def compute_explained_variance(runs: pd.DataFrame, by_task: pd.DataFrame, metric: str) -> float:
    """Returns the cross-validated R² of a surrogate's prediction of each order's mean `metric`.

    `runs` and `by_task` are those of one method. The result is NaN with fewer than ten distinct
    orders, more than `MAX_TASKS` tasks, orders that are not permutations, or equal means.
    """
    task_count, rng = by_task["task"].nunique(), np.random.RandomState(0)
    means = runs.groupby("order", sort=False)[metric].mean()
    # A grouped method maps many orders to one run, which must not be in two folds.
    final_scores = by_task[by_task["step"] == by_task["step"].max()]
    distinct_orders = final_scores.pivot(
        index="order", columns=["seed", "task"], values="score"
    ).drop_duplicates()
    order_names = rng.permutation(distinct_orders.index)[:_MAX_ORDERS]
    are_permutations = all(
        sorted(parse_order(name)) == list(range(task_count)) for name in means.index
    )
    if (
        len(order_names) < _MIN_ORDERS
        or task_count > MAX_TASKS
        or not are_permutations
        or not np.ptp(means[order_names])
    ):
        return math.nan
    runs, by_task = (table[table["order"].isin(order_names)] for table in (runs, by_task))
    trajectories, errors = read_trajectories(runs, by_task, metric), []
    for held_out in np.array_split(order_names, _FOLD_COUNT):
        model = Surrogate(trajectories.select(~runs["order"].isin(held_out).to_numpy()))
        errors += list(model.predict(np.array(list(map(parse_order, held_out)))) - means[held_out])
    return float(1 - np.square(errors).mean() / means[order_names].var(ddof=0))


def compute_task_ranges(by_task: pd.DataFrame) -> pd.DataFrame:
    """Returns each task's range of final scores over orders (max − min), averaged over seeds.

    This is the order-normalised performance disparity (Yoon et al., 2020), with a row for each
    method and a column for each task. It grows with the number of orders.
    """
    codes, order_names = pd.factorize(by_task["order"])
    lengths = np.array([len(parse_order(name)) for name in order_names], int)
    final_scores = by_task[by_task["step"].to_numpy() == lengths[codes]]
    if min(len(set(parse_order(name))) for name in order_names) < by_task["task"].nunique():
        pairs = zip(final_scores["task"], final_scores["order"], strict=True)
        final_scores = final_scores[[task in parse_order(name) for task, name in pairs]]
    scores = final_scores.groupby(["method", "seed", "task"], sort=False)["score"]
    ranges = (scores.max() - scores.min()).groupby(["method", "task"], sort=False).mean()
    return ranges.unstack()


def add_task_ranges(summary: pd.DataFrame, by_task: pd.DataFrame) -> pd.DataFrame:
    """Returns `summary` with the mean and the maximum over tasks of `compute_task_ranges`."""
    ranges = compute_task_ranges(by_task) if len(by_task) else pd.DataFrame({0: []}, dtype=float)
    columns = {"task_range_mean": ranges.mean(axis=1), "task_range_max": ranges.max(axis=1)}
    has_all_runs = summary["diverged"] == 0
    return summary.assign(
        **{k: summary["method"].map(v).where(has_all_runs) for k, v in columns.items()}
    )


def _list_transitions(by_task: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lists the R distinct trainings in `by_task`, excluding each run's first.

    Returns:
      A mask `[R, T]` of the trained tasks, a mask `[R, T]` of the tasks trained earlier, and the
      changes in the scores `[seeds, R, T]`.
    """
    table = by_task.pivot(index=["order", "step"], columns=["seed", "task"], values="score")
    table, task_count = table.sort_index().sort_index(axis=1), by_task["task"].nunique()
    values = table.to_numpy(float).reshape(len(table), -1, task_count).swapaxes(0, 1)
    rows: dict[tuple[int, ...], tuple[int, int]] = {}
    for row, ((previous_name, start), (name, end)) in enumerate(itertools.pairwise(table.index), 1):
        if name == previous_name:
            rows.setdefault(parse_order(name)[:end], (row, start))
    is_trained, was_seen = np.zeros((2, len(rows), task_count), bool)
    for index, (prefix, (_, start)) in enumerate(rows.items()):
        is_trained[index, list(prefix[start:])] = was_seen[index, list(prefix[:start])] = True
    row_indices = np.array([row for row, _ in rows.values()], int)
    return is_trained, was_seen, values[:, row_indices] - values[:, row_indices - 1]


def _fit_changes(
    x: np.ndarray, y: np.ndarray, is_sampled: bool
) -> Iterator[tuple[int, float, float, float]]:
    """Regresses `y` `[seeds, R]` on `x` `[R, T]`.

    Yields `(column, weight, low, high)` for each column whose weight is identifiable.
    `is_sampled` adds the error from sampling the orders to the 95% interval.
    """
    columns = np.flatnonzero(x.any(axis=0))
    if not len(columns):
        return
    x = x[:, columns].astype(float)
    inverse = np.linalg.pinv(x.T @ x, hermitian=True)
    weights = y @ x @ inverse
    means, squared_half_widths = weights.mean(axis=0), np.full(len(columns), math.nan)
    if len(y) > 1:
        squared_half_widths = (
            _compute_t_quantile(len(y) - 1) ** 2 * weights.var(axis=0, ddof=1) / len(y)
        )
        if is_sampled:
            degrees_of_freedom = len(x) - np.linalg.matrix_rank(inverse)
            variance = (
                np.square(y.mean(axis=0) - x @ means).sum() / degrees_of_freedom
                if degrees_of_freedom
                else math.nan
            )
            squared_half_widths += (
                _compute_t_quantile(max(degrees_of_freedom, 1)) ** 2 * variance * np.diag(inverse)
            )
    is_determined = np.diag(inverse @ x.T @ x) > 0.999
    for index in np.flatnonzero(is_determined):
        half_width = math.sqrt(squared_half_widths[index])
        yield (
            int(columns[index]),
            means[index],
            means[index] - half_width,
            means[index] + half_width,
        )


def _estimate_noise(
    scaled_effects: np.ndarray, by_task: Any, orders: Sequence[Order]
) -> tuple[float, float]:
    """Returns the variance of one order's mean about its task's, and its degrees of freedom.

    Args:
      scaled_effects: `[seeds, tasks]`, each task's effect times the square root of its order count.
      by_task: the centred scores `[orders, seeds]`, grouped by the task in the position.
      orders: the orders that were run.
    """
    seed_count, task_count = scaled_effects.shape
    degrees_of_freedom = [(seed_count - 1) * (task_count - 1)]
    variances = [
        np.square(scaled_effects - scaled_effects.mean(axis=0)).sum()
        / degrees_of_freedom[0]
        / seed_count
    ]
    # Orders also differ in other positions, which adds variance if only a sample is run.
    if len(orders) < math.factorial(len(set(orders[0]))):
        residuals = by_task.transform(lambda scores: scores - scores.mean()).mean(axis=1)
        degrees_of_freedom.append(len(orders) - task_count)
        variances.append(
            np.square(residuals).sum() / degrees_of_freedom[1]
            if degrees_of_freedom[1]
            else math.nan
        )
    total_variance = sum(variances)
    denominator = sum(v**2 / max(f, 1) for v, f in zip(variances, degrees_of_freedom, strict=True))
    return (
        total_variance,
        total_variance**2 / denominator if denominator > 0 else degrees_of_freedom[0],
    )


def _test_agreement(effects: np.ndarray) -> float:
    """Returns the permutation-test p-value that the rows of `effects` `[seeds, tasks]` agree."""
    permutations = (
        np.random.RandomState(0).random_sample((_SHUFFLE_COUNT, *effects.shape)).argsort(axis=2)
    )
    permuted_effects = np.take_along_axis(effects[None], permutations, axis=2)
    observed_statistic = np.square(effects.sum(axis=0)).sum() * (1 - 1e-9)
    return float(
        (1 + np.sum(np.square(permuted_effects.sum(axis=1)).sum(axis=1) >= observed_statistic))
        / (1 + _SHUFFLE_COUNT)
    )


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    """Returns the 97.5% quantile of Student's t distribution."""
    return float(special.stdtrit(degrees_of_freedom, 0.975))
