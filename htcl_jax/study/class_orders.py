"""Sweeps and searches over class orders, which determine the classes of each task.

Each class order defines different tasks, so it has a separate stream, network and journal. In the
tables its name is the sequence of class ids in arrival order.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from continual_jax.data.labels import sort_labels
from continual_jax.errors import require, require_between
from continual_jax.runs.run_directory import compute_digest, open_run
from continual_jax.runs.tables import write_tables
from continual_jax.stream import Head
from htcl_jax.methods.method import Method
from htcl_jax.orders import MAX_ORDER_COUNT, Order, format_order, parse_order
from htcl_jax.searching.proposals import Trial
from htcl_jax.searching.rounds import Outcome, SearchProblem
from htcl_jax.study import setup
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.running import run
from htcl_jax.study.scores import add_order_statistics
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import plan_runs

_RUN_KIND = "class-orders"
_SUMMED_COLUMNS = ["orders", "distinct_runs", "trainings", "seconds", "diverged"]


class ClassOrderResults(NamedTuple):
    """The tables of `sweep_class_orders`, as in `Results`, and the directory that contains them.

    `runs` and `failures` have the additional column `class_order`: the seed of the class order,
    which is also the name of its run directory under `class-orders/`.
    """

    summary: pd.DataFrame
    runs: pd.DataFrame
    failures: pd.DataFrame
    output_directory: Path


def sweep_class_orders(
    experiment: Experiment, count: int, progress: bool = True
) -> ClassOrderResults:
    """Runs `experiment` on `count` random class orders, and concatenates the tables.

    Args:
      experiment: the settings, with no `class_order`. Unless it sets `orders` or `order`, the tasks
        of each class order are trained in the forward order only.
      count: the number of class orders. Their seeds are 0 to `count` - 1.
      progress: whether to show progress bars.

    Returns:
      The combined `summary`, `runs` and `failures` tables, and their directory.
    """
    require_between(1, MAX_ORDER_COUNT, class_orders=count)
    require(experiment.class_order is None, "give --class-order or --class-orders, not both")
    require(not experiment.distributed, "--class-orders runs in one process")
    if experiment.orders is None and experiment.order is None:
        experiment = dataclasses.replace(experiment, order=("forward",))
    settings = {name: str(value) for name, value in experiment.settings().items()}
    directory, seed_tables = experiment.folder(settings, prefix="classes-"), []
    with open_run(directory, _RUN_KIND, {"command": _RUN_KIND}, {}):
        for seed in range(count):
            seed_experiment = dataclasses.replace(
                experiment, class_order=(seed,), out=directory / _RUN_KIND / str(seed)
            )
            results, _ = run(seed_experiment, progress)
            classes_by_task = (
                results.tasks.assign(id=_get_class_ids(results.tasks))
                .groupby("task")["id"]
                .agg(list)
            )
            class_order_names = {
                name: format_order(list(itertools.chain(*classes_by_task[list(parse_order(name))])))
                for name in (*results.runs["order"], *results.failures["order"])
            }
            tables = (
                t.assign(order=t["order"].map(class_order_names), class_order=seed)
                for t in (results.runs, results.failures)
            )
            seed_tables.append((results.summary, *tables))
        summaries, runs, failures = (
            pd.concat(t, ignore_index=True) for t in zip(*seed_tables, strict=True)
        )
        by_method = summaries.groupby("method", sort=False)
        summary = by_method.first(skipna=False)
        float_columns = summary.select_dtypes(float).columns
        summary[float_columns] = by_method[float_columns].mean(skipna=False)
        summary[_SUMMED_COLUMNS] = by_method[_SUMMED_COLUMNS].sum()
        # Any method can depend on the grouping of classes, and tasks differ between the runs.
        summary = summary.drop(columns=["task_range_mean", "task_range_max"]).assign(
            order_free=False
        )
        summary = add_order_statistics(experiment.metric, summary.reset_index(), runs)
        write_tables(directory, {"summary": summary, "runs": runs, "failures": failures})
    return ClassOrderResults(summary, runs, failures, directory)


def make_problems(
    experiment: Experiment,
    prepared: setup.PreparedExperiment,
    directory: Path,
    make_runner: Callable[
        [setup.PreparedExperiment, Journal], Callable[[Method, Sequence[Trial]], Outcome]
    ],
) -> list[SearchProblem]:
    """Returns a search problem for each method, whose orders permute classes instead of tasks.

    Args:
      experiment: the settings, with no `class_order`.
      prepared: the result of `setup.prepare_experiment` for `experiment`.
      directory: the parent of each class order's journal directory.
      make_runner: `(prepared, journal) -> run`, where `run(method, trials)` runs task-order trials
        on the stream of one class order.
    """
    head: Head = prepared.stream.head
    require(not head.task_names, "the data names its tasks, so --class-orders does not apply")
    require(
        experiment.tasks is None, "a search of class orders needs every class: leave out --tasks"
    )
    class_counts = list(map(len, head.classes))
    cumulative_class_counts = np.cumsum(class_counts)
    forward_order = tuple(range(len(class_counts)))

    def run_trial(name: str, seed: int, order: Order) -> Outcome:
        trial_experiment = dataclasses.replace(
            experiment, methods=(name,), class_order=tuple(map(head.name, order))
        )
        trial_prepared = setup.prepare_experiment(trial_experiment)
        (journal_directory := directory / _RUN_KIND / compute_digest(order)).mkdir(
            parents=True, exist_ok=True
        )
        runs, by_task, _ = make_runner(trial_prepared, Journal(journal_directory))(
            trial_prepared.methods[0], [(seed, forward_order)]
        )
        # Each class is assigned the score of its task.
        classes = pd.DataFrame({"task": np.repeat(forward_order, class_counts), "class": order})
        by_class = by_task.merge(classes).assign(
            task=lambda t: t["class"], step=lambda t: cumulative_class_counts[t["step"] - 1]
        )
        # Folds are defined per task, so they cannot pair two class orders and are omitted.
        return Outcome(*(table.assign(order=format_order(order)) for table in (runs, by_class)))

    def make_problem(method: Method) -> SearchProblem:
        training_count = plan_runs([(method, 0, forward_order)]).training_count
        outcomes = dict[Trial, Outcome]()

        def run_trials(trials: Sequence[Trial]) -> Outcome:
            outcomes.update({t: run_trial(method.name, *t) for t in trials if t not in outcomes})
            return Outcome(*(pd.concat([outcomes[t][part] for t in trials]) for part in (0, 1)))

        steps = tuple(cumulative_class_counts[np.cumsum(method.groups) - 1].tolist())
        return SearchProblem(
            method.name,
            steps,
            0,
            False,
            lambda trials: training_count * len(trials),
            run_trials,
            False,
        )

    return list(map(make_problem, prepared.methods))


def _get_class_ids(tasks: pd.DataFrame) -> pd.Series:
    """Returns the class id of each row of `tasks`: the rank of its label among all labels."""
    labels = tasks["label"].tolist()
    return tasks["label"].map({label: index for index, label in enumerate(sort_labels(labels))})
