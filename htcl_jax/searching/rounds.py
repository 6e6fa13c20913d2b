"""Runs one method's order search on validation data, then confirms the result on new seeds."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.errors import require
from htcl_jax import statistics
from htcl_jax.orders import Order, format_order
from htcl_jax.searching.proposals import Proposer, Trial
from htcl_jax.searching.surrogate import (
    MAX_TASKS,
    Trajectories,
    concatenate_runs,
    read_trajectories,
)
from htcl_jax.study.scores import get_metric

GOALS = ("best", "worst")
_ROUND_FRACTIONS = (0.3, 0.175, 0.175, 0.175, 0.175)  # The first round is random.
_CONFIRMATION_FRACTION, _MIN_SEEDS, _MAX_SEEDS = 0.15, 3, 12
_MIN_SEARCH_RUNS = 10


class Outcome(NamedTuple):
    """The result tables of some trials of one method.

    Attributes:
      runs: `seed`, `order` and the metric, for each trial that did not diverge.
      by_task: `seed`, `order`, `step`, `task` and that task's `score`.
      folds: as in `Results`, or None.
    """

    runs: pd.DataFrame
    by_task: pd.DataFrame
    folds: pd.DataFrame | None = None


class SearchProblem(NamedTuple):
    """One method on one set of evaluation data.

    Attributes:
      method: the method's name.
      steps: the number of tasks that have been trained at each evaluation.
      fixed_count: the number of leading tasks that keep their position.
      is_order_free: whether every order is known to give the same result.
      count_trainings: returns the trainings that some trials need, counting shared prefixes once.
      run_trials: runs the trials that are not cached, and returns the tables of all of them.
      shares_prefixes: whether orders with a common prefix share its trainings.
    """

    method: str
    steps: tuple[int, ...]
    fixed_count: int
    is_order_free: bool
    count_trainings: Callable[[Sequence[Trial]], int]
    run_trials: Callable[[Sequence[Trial]], Outcome]
    shares_prefixes: bool = True


class SelectedOrders(NamedTuple):
    """The result of a search. The field names are keys in picks.json.

    Attributes:
      orders: the selected order for each of `GOALS`.
      seed_count: the number of seeds on which to confirm them.
      trainings: the number of task trainings that the search used.
    """

    orders: tuple[Order, Order]
    seed_count: int
    trainings: int


def count_confirmation_seeds(problem: SearchProblem, budget: int) -> tuple[int, int]:
    """Returns the confirmation's seed count, and the trainings of `budget` left for the search."""
    task_count = problem.steps[-1]
    require(task_count <= MAX_TASKS, f"a search orders at most {MAX_TASKS} tasks, not {task_count}")
    trainings_per_run = problem.count_trainings([(0, tuple(range(task_count)))])
    min_budget = (3 * _MIN_SEEDS + _MIN_SEARCH_RUNS) * trainings_per_run
    require(
        budget >= min_budget,
        f"the budget must be at least {min_budget} trainings for {problem.method}",
    )
    seed_count = int(
        np.clip(_CONFIRMATION_FRACTION * budget // (3 * trainings_per_run), _MIN_SEEDS, _MAX_SEEDS)
    )
    return seed_count, budget - 3 * seed_count * trainings_per_run


def search_extremes(problem: SearchProblem, budget: int, metric: str, seed: int) -> SelectedOrders:
    """Returns the orders that are predicted to be best and worst by `metric`.

    `budget` is the maximum number of task trainings, including the confirmation. Each family of
    orders with a common prefix runs with a new seed, so the result does not depend on one seed.
    """
    seed_count, search_budget = count_confirmation_seeds(problem, budget)
    if problem.is_order_free:
        forward_order = tuple(range(problem.steps[-1]))
        return SelectedOrders((forward_order, forward_order), seed_count, 0)
    proposer = Proposer(problem.steps, problem.fixed_count, np.random.RandomState(seed))
    seeds, total_cost = itertools.count(_get_first_seed(seed) + _MAX_SEEDS), 0
    round_runs: list[Trajectories] = []
    for cost_limit in np.cumsum(_ROUND_FRACTIONS).round(9) * search_budget:
        propose_family = proposer.propose_families(
            concatenate_runs(round_runs) if round_runs else None
        )
        trials: list[Trial] = []
        while family := list(zip(itertools.repeat(next(seeds)), propose_family())):
            family = family if problem.shares_prefixes else family[:1]
            while family and total_cost + (cost := problem.count_trainings(family)) > cost_limit:
                family.pop()
            if not family:
                break
            trials, total_cost = trials + family, total_cost + cost
        if trials and len((outcome := problem.run_trials(trials)).runs):
            round_runs.append(read_trajectories(outcome.runs, outcome.by_task, metric))
    require(round_runs, f"every run of {problem.method} diverged")
    highest, lowest = proposer.select_extremes(concatenate_runs(round_runs))
    return SelectedOrders((highest, lowest)[:: get_metric(metric).sign], seed_count, total_cost)  # type: ignore[arg-type]


def confirm_orders(
    problem: SearchProblem, selection: SelectedOrders, metric: str, seed: int
) -> list[dict[str, Any]]:
    """Returns the rows of search.csv, from running `selection` and random orders on new seeds."""
    seeds = range(_get_first_seed(seed), _get_first_seed(seed) + selection.seed_count)
    proposer = Proposer(problem.steps, problem.fixed_count, np.random.RandomState([seed, 1]))
    random_orders = map(tuple, proposer.draw_orders(len(seeds)).tolist())
    trials = {
        goal: [(s, order) for s in seeds]
        for goal, order in zip(GOALS, selection.orders, strict=True)
    }
    trials["random"] = list(zip(seeds, random_orders, strict=True))
    all_trials = list(dict.fromkeys(itertools.chain(*trials.values())))
    problem.run_trials(all_trials)  # One call, so that the trials fill the vmap lanes.
    outcomes = {name: problem.run_trials(subset) for name, subset in trials.items()}
    runs = pd.concat([outcome.runs.assign(method=name) for name, outcome in outcomes.items()])
    folds = [
        outcome.folds.assign(method=name)
        for name, outcome in outcomes.items()
        if outcome.folds is not None
    ]
    scores = {
        n: o.runs.set_index("seed")[metric].reindex(seeds).to_numpy() for n, o in outcomes.items()
    }

    def estimate_mean(values: np.ndarray, *names: str) -> statistics.Interval:
        if np.isnan(values).any():
            return statistics.Interval(math.nan)
        fold_table = pd.concat(folds) if folds else None
        error = statistics.estimate_evaluation_error(runs, fold_table, names, metric)
        return statistics.mean_interval(values[:, None], 1, evaluation_error=error)

    rows = []
    for goal, order, direction in zip(GOALS, selection.orders, (1, -1), strict=True):
        score = estimate_mean(scores[goal], goal)
        difference = estimate_mean(scores[goal] - scores["random"], goal, "random")
        is_significant = (
            min(direction * get_metric(metric).sign * bound for bound in difference[1:]) > 0
        )
        verdict = f"{('better', 'worse')[direction < 0]} than random orders"
        verdict = verdict if is_significant else "not distinguishable from random orders"
        verdict = "some runs diverged" if math.isnan(difference.value) else verdict
        row = {
            "method": problem.method,
            "goal": goal,
            "order": format_order(order),
            **_make_interval_columns(str(metric), score),
            "trainings": selection.trainings + problem.count_trainings(all_trials),
            "random": scores["random"].mean(),
            **_make_interval_columns("difference", difference),
            "seeds": len(seeds),
            "verdict": "no order changes it" if problem.is_order_free else verdict,
        }
        rows.append(row)
    return rows


def _make_interval_columns(name: str, interval: statistics.Interval) -> dict[str, float]:
    """Returns `interval` as the columns `name`, `name_low` and `name_high`."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))


def _get_first_seed(seed: int) -> int:
    """Returns the first of a range of seeds that a sweep with small seeds has not used."""
    return 1_000_000 * (1 + seed % 2000)
