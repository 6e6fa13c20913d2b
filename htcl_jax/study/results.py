"""Converts a finished sweep's records into tables."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from continual_jax import metrics
from continual_jax.confusion import Confusion
from continual_jax.errors import require
from continual_jax.learners.base import State
from continual_jax.sampling_error import compute_standard_error
from continual_jax.stream import Head, Stream
from htcl_jax.majority import compute_mean_predictor_accuracy, majority_accuracy
from htcl_jax.methods.method import Method, count_bytes
from htcl_jax.order_effects import add_task_ranges
from htcl_jax.orders import drop_repeats, format_order
from htcl_jax.study.scores import (
    Scorer,
    add_order_statistics,
    add_standard_errors,
    get_metric_names,
)
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal, Record
from htcl_jax.sweeping.plan import GroupNodes, Plan, Run, find_ancestors
from htcl_jax.sweeping.recover import recover_state

_RUN_COLUMNS = ["method", "seed", "order"]
_GROUP_COLUMNS = ["method", "seed", "history", "group"]
# These are computed from a run's matrix of accuracies by step and task.
_MATRIX_COLUMNS = [
    "forgetting",
    "forgetting_at_groups",
    "backward_transfer",
    "forward_transfer",
    "learning_accuracy",
]
_RUN_LEVEL_METRICS = ("incremental_accuracy", "auc")


@dataclasses.dataclass(frozen=True)
class Results:
    """A sweep's tables. Each is also a CSV file of the same name in the run directory.

    Attributes:
      summary: one row for each method.
      runs: Eqs. 11 and 12, transfer and every metric, for each method, seed and order.
      accuracy: the accuracy on each task, after each step of each run.
      groups: the score of every candidate ordering of each group, and which one was selected.
      merges: each consolidation step, with its retry count.
      failures: the runs that diverged, with the cause. They are in neither `runs` nor `accuracy`.
      tasks: each task's name, and its classes with their example counts.
      steps: the metrics on the tasks learned so far, after each step of each run, and the
        `learning_accuracy` on that step's tasks.
      classes: each class's recall, precision and F1, at the end of each run.
      confusion: the final count of each label and prediction, summed over a method's runs.
      anytime: with `anytime` above 1, the accuracy on the tasks seen so far, during each task.
      folds: each evaluation fold's contribution to the error of each final metric, averaged over a
        method's runs. Two methods' rows give the sampling error of their difference.
    """

    summary: pd.DataFrame
    runs: pd.DataFrame
    accuracy: pd.DataFrame
    groups: pd.DataFrame
    merges: pd.DataFrame
    failures: pd.DataFrame
    tasks: pd.DataFrame
    steps: pd.DataFrame
    classes: pd.DataFrame
    confusion: pd.DataFrame
    anytime: pd.DataFrame
    folds: pd.DataFrame
    _sources: tuple[Plan, Journal, Executor] = dataclasses.field(repr=False)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Returns the tables by name."""
        return {name: t for name, t in vars(self).items() if isinstance(t, pd.DataFrame)}

    def select_methods(self, methods: Sequence[str]) -> Results:
        """Returns only the rows of `methods`, with `summary` sorted in the order of `methods`."""
        selected_tables: Any = {
            n: t[t["method"].isin(methods)] for n, t in self.tables().items() if "method" in t
        }
        selected_tables["summary"] = selected_tables["summary"].sort_values(
            "method", key=lambda m: m.map(methods.index)
        )
        return dataclasses.replace(
            self, **{n: t.reset_index(drop=True) for n, t in selected_tables.items()}
        )

    def final_state(self, method: str, seed: int, order: Sequence[int]) -> State:
        """Returns the final deployed state of one run, recomputing it if it has no checkpoint."""
        plan, journal, executor = self._sources
        run_key = (method, seed, tuple(order))
        matching_runs = [run for run in plan.runs if (run.method.name, *run[1:3]) == run_key]
        require(matching_runs, f"this sweep has no run {run_key}")
        last_visit = matching_runs[0].group_nodes[-1]
        arrays = recover_state(
            plan, executor, journal, matching_runs[0], last_visit, last_visit.deployed
        )
        return last_visit.deployed.unflatten_result(arrays).state


def tabulate_results(
    methods: Sequence[Method],
    stream: Stream,
    plan: Plan,
    journal: Journal,
    executor: Executor,
    metric: str = "accuracy",
) -> Results:
    """Builds the tables of a finished sweep.

    Args:
      methods: the methods, in the order of the summary's rows.
      stream: the tasks.
      plan: the runs. All of their nodes must have a record in `journal`.
      journal: the records and checkpoints.
      executor: recomputes states that have no checkpoint, for `Results.final_state`.
      metric: the metric for `order_std` and `worst_order_score`.
    """
    scorer, metric_columns = Scorer(stream), get_metric_names(stream.head.regression)
    task_sizes, scores_by_node = scorer.sizes, dict[str, dict[str, float]]()
    tables: list[list[Any]] = [[] for _ in range(10)]
    (
        summary,
        run_rows,
        accuracy,
        groups,
        merges,
        failures,
        curves,
        final_confusions,
        anytime_rows,
        fold_sums,
    ) = tables
    for method in methods:
        runs = [run for run in plan.runs if run.method is method]
        grouped_method = _find_grouped_method(method, methods)
        rows = []
        for run in runs:
            run_key = (method.name, run.seed, format_order(run.order))
            records = [journal.records[visit.evaluation.key] for visit in run.group_nodes]
            if failure := next((r["diverged"] for r in records if "diverged" in r), None):
                failures.append((*run_key, failure))
                continue
            matrix = 100 * np.array([record["correct"] for record in records]) / task_sizes
            accuracy.append((run_key, run.steps, matrix))
            untrained_correct = journal.records[run.initial_evaluation.key].get("correct", np.nan)
            untrained_accuracy = 100 * np.array(untrained_correct) / task_sizes
            matrix_metrics = _compute_matrix_metrics(
                run, grouped_method, matrix, untrained_accuracy
            )
            for index, (start, step) in enumerate(itertools.pairwise([0, *run.steps])):
                key = run.group_nodes[index].evaluation.key
                if key not in scores_by_node:
                    scores_by_node[key] = scorer(records[index], run.order[:step])
                step_accuracy = matrix[index, list(run.order[start:step])].mean()
                curves.append((*run_key, step, *scores_by_node[key].values(), step_accuracy))
            anytime_rows += [
                (*run_key, *point) for point in _iterate_anytime_points(run, journal, task_sizes)
            ]
            final_metrics = _compute_run_metrics(
                [scores_by_node[v.evaluation.key] for v in run.group_nodes], records[-1]
            )
            other_metrics = map(final_metrics.get, metric_columns[1:])
            rows.append((*run_key, final_metrics["accuracy"], *matrix_metrics, *other_metrics))
            final_confusions += (
                [(run_key, records[-1]["confusion"])] if "confusion" in records[-1] else []
            )
            fold_sums.append((method.name, records[-1].get("folds", {})))
        run_rows += rows
        summary.append(
            _summarise_method(_make_runs_table(rows, metric_columns), runs, stream, journal)
        )
        visits = {(run.seed, visit.history): visit for run in runs for visit in run.group_nodes}
        for (seed, history), visit in visits.items():
            history_key = (method.name, seed, "/".join(map(format_order, history[:-1])))
            groups += [
                (*history_key, format_order(history[-1]), *r)
                for r in _iterate_orderings(visit, journal)
            ]
            merges += [
                (*history_key, format_order(history[-1]), *r)
                for r in _iterate_merges(visit, journal)
            ]
    tasks, head = _make_tasks_table(stream), stream.head
    constant_accuracy = (
        compute_mean_predictor_accuracy(stream)
        if head.regression
        else majority_accuracy(tasks, head.scenario)
    )
    means, runs_table = pd.DataFrame(summary), _make_runs_table(run_rows, metric_columns)
    errors = [
        {f"{k}_se": compute_standard_error(v) for k, v in sums.items()} for _, sums in fold_sums
    ]
    runs_table = add_standard_errors(runs_table.join(pd.DataFrame(errors)), tasks)
    means.insert(list(means).index("diverged") + 1, "majority_accuracy", constant_accuracy)
    anytime = pd.DataFrame(anytime_rows, columns=[*_RUN_COLUMNS, "step", "accuracy"])
    if anytime_rows:
        by_method = anytime.groupby("method")["accuracy"].mean(skipna=False)
        means["anytime_accuracy"] = means["method"].map(by_method).mask(means["diverged"] > 0)
    by_task = _make_accuracy_table(accuracy, stream.tasks)
    if head.regression:
        by_task["mse"] = (1 - by_task["accuracy"] / 100) * head.target[1] ** 2
    step_metrics = [name for name in metric_columns if name not in _RUN_LEVEL_METRICS]
    return Results(
        add_task_ranges(
            add_order_statistics(metric, means, runs_table),
            by_task.assign(score=by_task["accuracy"]),
        ),
        runs_table,
        by_task,
        pd.DataFrame(groups, columns=[*_GROUP_COLUMNS, "ordering", "score", "winner"]),
        pd.DataFrame(merges, columns=[*_GROUP_COLUMNS, "level", "stage", "retries"]),
        pd.DataFrame(failures, columns=[*_RUN_COLUMNS, "cause"]),
        tasks,
        pd.DataFrame(curves, columns=[*_RUN_COLUMNS, "step", *step_metrics, "learning_accuracy"]),
        *_make_class_tables(final_confusions, head),
        anytime,
        _average_folds(fold_sums),
        (plan, journal, executor),
    )


def _compute_matrix_metrics(
    run: Run, grouped_method: Method, matrix: np.ndarray, untrained_accuracy: np.ndarray
) -> tuple[metrics.Scalar, ...]:
    """Returns the values of `_MATRIX_COLUMNS`, from the accuracies `matrix` `[steps, tasks]`."""
    steps, group_steps = run.steps, run._replace(method=grouped_method).steps
    group_matrix = matrix[[steps.index(step) for step in group_steps]]
    return (
        metrics.forgetting(matrix, *drop_repeats(run.order, steps)),
        metrics.forgetting(group_matrix, *drop_repeats(run.order, group_steps)),
        *metrics.transfer(matrix, untrained_accuracy, *drop_repeats(run.order, steps)),
        metrics.learning_accuracy(matrix, run.order, steps),
    )


def _average_folds(fold_sums: list[tuple[str, dict[str, list[float]]]]) -> pd.DataFrame:
    """Returns the `folds` table, from each finished run's method and sums by metric."""
    by_method = collections.defaultdict(list)
    for method, sums in fold_sums:
        by_method[method].append(sums)
    rows = [
        {"method": method, "fold": fold} | dict(zip(runs[0], means, strict=True))
        for method, runs in by_method.items()
        if all(runs)
        for fold, means in enumerate(np.mean([list(map(r.get, runs[0])) for r in runs], axis=0).T)
    ]
    return pd.DataFrame(rows, columns=None if rows else ["method", "fold"])


def _iterate_anytime_points(
    run: Run, journal: Journal, task_sizes: np.ndarray
) -> Iterator[tuple[float, float]]:
    """Yields each anytime evaluation's step, such as 1.25, and its accuracy on started tasks."""
    for completed_count, visit in enumerate(run.group_nodes):
        started_tasks = list(set(run.order[: completed_count + 1]))
        for point, node in enumerate(
            (*visit.anytime_evaluations, visit.evaluation) if visit.anytime_evaluations else (), 1
        ):
            correct_fraction = (
                np.array(journal.records[node.key].get("correct", np.nan)) / task_sizes
            )
            yield (
                completed_count + point / (len(visit.anytime_evaluations) + 1),
                100 * correct_fraction[started_tasks].mean(),
            )


def _make_tasks_table(stream: Stream) -> pd.DataFrame:
    """Returns a row for each class of each task, with its example count in each split."""
    head, splits = stream.head, (stream.train, stream.validation, stream.evaluation)
    rows = []
    for task, (classes, labels) in enumerate(zip(head.classes, head.labels, strict=True)):
        class_names = [head.name(c) for c in classes]
        task_name = head.task_names[task] if head.task_names else ", ".join(map(str, class_names))
        for class_name, label in zip(class_names, labels, strict=True):
            counts = (((split[task].y == label) | head.regression).sum() for split in splits)
            rows.append((task, task_name, class_name, *counts))
    return pd.DataFrame(
        rows, columns=["task", "task_name", "label", "train", "validation", "evaluation"]
    )


def _make_accuracy_table(runs: list[Any], task_count: int) -> pd.DataFrame:
    """Returns a row for each task after each step, from `(run_key, steps, accuracy)` for each run.

    `accuracy` has shape `[steps, tasks]`. To save memory, `order` has dtype object, so that a run's
    rows refer to one string.
    """
    rows = [(*run_key, step) for run_key, steps, _ in runs for step in steps]
    table = pd.DataFrame(rows, columns=[*_RUN_COLUMNS, "step"]).astype({"order": object})
    table = table.loc[table.index.repeat(task_count)].reset_index(drop=True)
    values = np.concatenate([[], *(matrix.ravel() for *_, matrix in runs)])
    return table.assign(task=np.arange(len(table)) % task_count, accuracy=values)


def _compute_run_metrics(
    step_metrics: list[dict[str, float]], last_record: Record
) -> dict[str, float]:
    """Returns the last step's metrics, with `incremental_accuracy` and `auc` for classification."""
    if "confusion" not in last_record:
        return step_metrics[-1]
    incremental_accuracy = float(np.mean([step["pooled_accuracy"] for step in step_metrics]))
    return step_metrics[-1] | dict(
        zip(
            _RUN_LEVEL_METRICS,
            (incremental_accuracy, float(np.mean(last_record.get("auc") or np.nan))),
            strict=True,
        )
    )


def _make_runs_table(rows: list[Any], metric_columns: list[str]) -> pd.DataFrame:
    """Returns `rows` as the `runs` table. `metric_columns` begins with `accuracy`."""
    numeric_columns = [metric_columns[0], *_MATRIX_COLUMNS, *metric_columns[1:]]
    return pd.DataFrame(rows, columns=_RUN_COLUMNS + numeric_columns).astype(
        dict.fromkeys(numeric_columns, float)
    )


def _make_class_tables(
    final_confusions: list[Any], head: Head
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the `classes` and `confusion` tables, from each run's key and final packed counts."""
    labels, rows, cells = head.label_set, [], collections.Counter[Any]()
    for run_key, packed in final_confusions:
        counts = Confusion.unpack(packed)
        by_class = np.column_stack(list(counts.compute_class_metrics().values())).tolist()
        rows += [(*run_key, labels[int(label)], *scores) for label, *scores in by_class]
        for task, label, predicted, example_count in np.transpose(counts).tolist():
            cells[run_key[0], task, labels[label], labels[predicted]] += example_count
    return (
        pd.DataFrame(rows, columns=[*_RUN_COLUMNS, "label", "recall", "precision", "f1"]),
        pd.DataFrame(
            [(*cell, example_count) for cell, example_count in cells.items()],
            columns=["method", "task", "label", "predicted", "examples"],
        ),
    )


def _find_grouped_method(method: Method, methods: Sequence[Method]) -> Method:
    """Returns the method whose group ends define `forgetting_at_groups` for `method`.

    This is `method` itself if it is grouped or if `methods` has no grouped, unpooled method.
    Otherwise it is the first such method, preferring one with the same learner.
    """
    grouped_methods = [m for m in methods if max(m.groups) > 1 and not m.pooled]
    if max(method.groups) > 1 or not grouped_methods:
        return method
    same_learner = [
        m for m in grouped_methods if m.settings.get("learner") == method.settings.get("learner")
    ]
    return (same_learner or grouped_methods)[0]


def _summarise_method(
    finished_runs: pd.DataFrame, runs: list[Run], stream: Stream, journal: Journal
) -> dict[str, Any]:
    """Returns one method's summary row. `finished_runs` has the `runs` that did not diverge."""
    # A mean over only the finished runs would be biased, so a method that diverged has NaN means.
    method, all_finished = runs[0].method, len(finished_runs) == len(runs)
    means = finished_runs.drop(columns=_RUN_COLUMNS).mean() * (1 if all_finished else np.nan)
    nodes = find_ancestors(visit.evaluation for run in runs for visit in run.group_nodes)
    return {
        "method": method.name,
        "accuracy": means["accuracy"],
        "order_std": np.nan,
        "forgetting": means["forgetting"],
        "forgetting_at_groups": means["forgetting_at_groups"],
        "orders": finished_runs["order"].nunique(),
        "distinct_runs": len({run.group_nodes[-1].history for run in runs}),
        "seeds": finished_runs["seed"].nunique(),
        "carried_bytes": count_bytes(stream.train) if method.pooled else method.carried_bytes(),
        "trainings": sum(node.operation.kind == "train" for node in nodes),
        "seconds": round(sum(journal.records[node.key]["seconds"] for node in nodes), 2),
        "diverged": len(runs) - len(finished_runs),
        **means.drop(["accuracy", *_MATRIX_COLUMNS]),
        "learning_accuracy": means["learning_accuracy"],
        "order_free": method.is_order_free,
    }


def _iterate_orderings(visit: GroupNodes, journal: Journal) -> Iterator[tuple[str, float, bool]]:
    """Yields `(ordering, score, is_winner)` for each ordering tried, unless the last diverged."""
    records = [journal.records[node.key] for node in visit.selections]
    if records and "diverged" not in records[-1]:
        winner_index = max(index for index, record in enumerate(records) if record["leads"])
        for index, node in enumerate(visit.selections):
            yield format_order(node.tasks), records[index]["score"], index == winner_index


def _iterate_merges(visit: GroupNodes, journal: Journal) -> Iterator[tuple[int, str, int]]:
    """Yields `(level, stage, retry_count)` for each consolidation step of `visit`."""
    for level, node in (*enumerate(visit.levels, 1), *enumerate(visit.finish_nodes, 1)):
        if "retries" in (record := journal.records[node.key]):
            yield level, node.operation.kind, record["retries"]
