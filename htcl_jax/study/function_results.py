"""The results of `sweep_orders`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from continual_jax import metrics as equations
from continual_jax.errors import require, require_between, require_known
from continual_jax.type_aliases import PyTree
from htcl_jax import statistics
from htcl_jax.order_effects import add_task_ranges
from htcl_jax.orders import drop_repeats, format_order
from htcl_jax.study.scores import UserMetric, add_order_statistics
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Plan, Run, find_ancestors
from htcl_jax.sweeping.recover import recover_state

_RUN_COLUMNS = ["method", "seed", "order"]
_DERIVED_COLUMNS = ["forgetting", "backward_transfer", "forward_transfer"]
RESERVED_COLUMNS = (
    *_RUN_COLUMNS,
    *_DERIVED_COLUMNS,
    *("step", "task", "position", "cause", "order_std", "std", "orders", "seeds", "trainings"),
    *("seconds", "diverged", "metric", "lower_is_better", "worst_order_score"),
    *("task_range_mean", "task_range_max"),
)


@dataclasses.dataclass(frozen=True)
class OrderResults:
    """The tables of `sweep_orders`. Each is also a CSV file of the same name in the run directory.

    Attributes:
      summary: for each method, the means of `runs`, and the `order_std` of `metric`.
      runs: for each method, seed and order, each metric's final mean over the tasks. Forgetting and
        transfer are computed from `metric`, with the sign convention of an accuracy.
      scores: each metric on each task, after each step of each run.
      failures: the runs in which the state or `metric` became non-finite. They are in neither
        `runs` nor `scores`.
      tasks: each task's id and name.
      metric: the name of the metric by which methods are compared.
      output_directory: the run directory, or None if the results are only in memory.
    """

    summary: pd.DataFrame
    runs: pd.DataFrame
    scores: pd.DataFrame
    failures: pd.DataFrame
    tasks: pd.DataFrame
    metric: str
    output_directory: Path | None
    _sources: tuple[Plan, Journal, Executor] = dataclasses.field(repr=False)

    def get_tables(self) -> dict[str, pd.DataFrame]:
        """Returns the tables by name."""
        return {name: t for name, t in vars(self).items() if isinstance(t, pd.DataFrame)}

    def compare_methods(self, baseline: str | None = None) -> pd.DataFrame:
        """Returns paired differences in `metric` with 95% intervals, as `statistics.compare` does.

        Args:
          baseline: the method that the others are compared with. By default the first.
        """
        runs = pd.concat([self.runs, self.failures], ignore_index=True)
        baseline = self.summary["method"].iloc[0] if baseline is None else baseline
        return statistics.compare(runs, baseline, metric=self.metric)

    def write_report(self, baseline: str | None = None) -> Path:
        """Writes the page that `htcl report` writes, and returns its path."""
        from htcl_jax.reports.page import report

        require(self.output_directory, "a report needs the output_directory of sweep_orders")
        return report(self.output_directory or "", baseline)

    def restore_state(
        self,
        method: str | None = None,
        seed: int | None = None,
        order: Sequence[int] | str | None = None,
        step: int | None = None,
        allow_inexact: bool = False,
    ) -> PyTree:
        """Returns a run's state, as the pytree that `train_task` returned.

        Args:
          method: the method's name in the tables. Optional if the sweep has only one method.
          seed: the run's seed. Optional if the sweep has only one seed.
          order: the task ids, or the order's name. Optional if the sweep has only one order.
          step: the number of tasks trained on, from 1. By default all. A state that has no
            checkpoint is recomputed, and rejected unless it has the recorded checksum.
          allow_inexact: whether a checksum mismatch is a warning instead of an error.
        """
        plan, journal, executor = self._sources
        runs = plan.runs
        order = order if order is None or isinstance(order, str) else format_order(order)
        for index, value in enumerate((method, seed, order)):
            column = _RUN_COLUMNS[index]
            choices = {str(_get_run_key(run)[index]): 0 for run in runs}
            require(
                value is not None or len(choices) == 1, f"give a {column}: there are {len(choices)}"
            )
            if value is not None:
                require_known(column, str(value), choices)
                runs = [run for run in runs if str(_get_run_key(run)[index]) == str(value)]
        (run,) = runs
        require_between(1, len(run.order), step=step)
        visit = run.group_nodes[-1 if step is None else step - 1]
        arrays = recover_state(plan, executor, journal, run, visit, visit.deployed, allow_inexact)
        functions: Any = run.method.build({**run.method.settings, "frozen": run.method.frozen})
        return functions.decode_state(visit.deployed.unflatten_result(arrays).state)


def tabulate_functions(
    plan: Plan,
    journal: Journal,
    executor: Executor,
    metrics: Mapping[str, UserMetric],
    primary_metric: UserMetric,
    task_names: Sequence[str],
    output_directory: Path | None,
) -> OrderResults:
    """Builds the tables of a finished `sweep_orders` call.

    Args:
      plan: the runs. All of their nodes must have a record in `journal`.
      journal: the records and checkpoints.
      executor: recomputes states that have no checkpoint, for `OrderResults.restore_state`.
      metrics: all metrics, by name.
      primary_metric: the metric for `order_std`, forgetting and transfer.
      task_names: a name for each task id.
      output_directory: the run directory, if any. It is stored in the result, and not written to.
    """
    task_count, metric_names = len(task_names), list(metrics)
    rows, failures, matrices, summaries = [], [], [], []
    for method in dict.fromkeys(run.method for run in plan.runs):
        method_runs = [run for run in plan.runs if run.method is method]
        for run in method_runs:
            records = [journal.records[visit.evaluation.key] for visit in run.group_nodes]
            failure = next((r["diverged"] for r in records if "diverged" in r), None)
            if not (failure or np.isfinite(records[-1]["metrics"][primary_metric]).all()):
                failure = f"evaluating {primary_metric} after task {run.order[-1]}"
            if failure:
                failures.append((*_get_run_key(run), failure))
                continue
            # [steps, tasks, metrics]
            values = np.array([[r["metrics"][name] for name in metric_names] for r in records]).mT
            signed_scores = primary_metric.sign * values[..., metric_names.index(primary_metric)]
            untrained_scores = primary_metric.sign * np.array(
                journal.records[run.initial_evaluation.key]["metrics"][primary_metric]
            )
            seen_tasks, steps = drop_repeats(run.order, run.steps)
            forgetting = equations.forgetting(signed_scores, seen_tasks, steps)
            transfer = equations.transfer(signed_scores, untrained_scores, seen_tasks, steps)
            final_scores = values[-1, sorted(seen_tasks)].mean(axis=0)
            rows.append((*_get_run_key(run), *final_scores, forgetting, *transfer))
            matrices.append(values.reshape(-1, len(metric_names)))
        summaries.append(_summarise_cost(method_runs, journal))
    numeric_columns = [*metric_names, *_DERIVED_COLUMNS]
    runs = pd.DataFrame(rows, columns=_RUN_COLUMNS + numeric_columns).astype(
        dict.fromkeys(numeric_columns, float)
    )
    failure_table = pd.DataFrame(failures, columns=[*_RUN_COLUMNS, "cause"])

    scores = runs.loc[runs.index.repeat(list(map(len, matrices))), _RUN_COLUMNS]
    step_index, task_ids = np.divmod(scores.groupby(level=0).cumcount().to_numpy(), task_count)
    scores = scores.reset_index(drop=True).assign(step=step_index + 1, task=task_ids)
    scores[metric_names] = np.concatenate([np.zeros((0, len(metric_names))), *matrices])

    costs = pd.DataFrame(summaries).set_index("method")
    costs["diverged"] = failure_table["method"].value_counts().reindex(costs.index, fill_value=0)
    # A mean over only the finished runs would be biased, so a method that diverged has NaN means.
    means = (
        runs.groupby("method")[[*metric_names, "forgetting"]]
        .mean(skipna=False)
        .reindex(costs.index)
    )
    means = means.mask(costs["diverged"] > 0, axis=0)
    means.insert(len(metric_names), "order_std", np.nan)
    summary = add_order_statistics(primary_metric, means.join(costs).reset_index(), runs)
    summary = add_task_ranges(summary, scores.assign(score=scores[primary_metric]))
    tasks = pd.DataFrame({"task": range(task_count), "task_name": task_names})
    tables = (summary, runs, scores, failure_table, tasks)
    return OrderResults(*tables, primary_metric, output_directory, (plan, journal, executor))


def _summarise_cost(runs: Sequence[Run], journal: Journal) -> dict[str, Any]:
    """Returns one method's order, seed and training counts, and its compute time in seconds."""
    nodes = find_ancestors(visit.evaluation for run in runs for visit in run.group_nodes)
    return {
        "method": runs[0].method.name,
        "orders": len({run.order for run in runs}),
        "seeds": len({run.seed for run in runs}),
        "trainings": sum(node.is_training for node in nodes),
        "seconds": round(sum(journal.records[node.key]["seconds"] for node in nodes), 2),
    }


def _get_run_key(run: Run) -> tuple[str, int, str]:
    """Returns the values of `_RUN_COLUMNS` that identify `run`."""
    return run.method.name, run.seed, format_order(run.order)
