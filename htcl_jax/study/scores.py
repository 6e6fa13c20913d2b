"""The metrics by name, and their computation from a run's evaluation records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.confusion import Confusion
from continual_jax.errors import require, require_known
from continual_jax.stream import Stream


class Metric(NamedTuple):
    """How a metric is displayed and ranked.

    Attributes:
      title: its name in plots and reports.
      spec: its format specification, as for `format`.
      sign: 1 if higher is better, and -1 if lower is better.
    """

    title: str
    spec: str = ".2f"
    sign: int = 1

    @property
    def unit(self) -> str:
        """The suffix of an axis label: " (%)" for a percentage, and otherwise empty."""
        return " (%)" * (self.spec == ".2f")


METRICS = {
    "accuracy": Metric("accuracy"),
    "pooled_accuracy": Metric("pooled accuracy"),
    "balanced_accuracy": Metric("balanced accuracy"),
    "macro_f1": Metric("macro F1"),
    "incremental_accuracy": Metric("average incremental accuracy"),
    "auc": Metric("AUC"),
    "r2": Metric("R²", ".4f"),
    "mse": Metric("MSE", "#.4g", -1),
}
_REGRESSION_METRICS = ("r2", "mse")
LOWER_IS_BETTER = ("loss", "error", "mse", "mae", "rmse", "nll", "perplexity", "regret")


class UserMetric(str):
    """The name of a metric of `sweep_orders`, with its `sign`: 1 to maximise, -1 to minimise."""

    sign: int

    def __new__(cls, name: str, sign: int = 1) -> UserMetric:
        metric = super().__new__(cls, name)
        metric.sign = sign
        return metric


def get_metric(name: str) -> Metric:
    """Returns the title, format and sign of a built-in or user-defined metric."""
    if isinstance(name, UserMetric):
        return Metric(str(name), "#.4g", name.sign)
    return METRICS.get(name) or Metric(name, "#.4g", -1 if name in LOWER_IS_BETTER else 1)


def get_metric_names(regression: bool) -> list[str]:
    """Returns the built-in metrics of regression tasks, or else those of classification tasks."""
    return [m for m in METRICS if m == "accuracy" or (m in _REGRESSION_METRICS) == regression]


def require_metric(metric: str, columns: Collection[str]) -> None:
    """Raises `UserError` unless `metric` is built in, suits the tasks, and is in `columns`."""
    require_known("metric", metric, METRICS)
    regression = "mse" in columns
    require(
        metric in get_metric_names(regression),
        f"{metric} is no metric of {'regression' if regression else 'classification'}: "
        f"choose from {', '.join(get_metric_names(regression))}",
    )
    require(
        metric in columns,
        f"a run of format 1 kept no counts that give {metric}: `htcl run --out DIR` trains it "
        "again, and keeps the earlier results",
    )


def require_column(metric: str, runs: pd.DataFrame) -> None:
    """Raises `UserError` unless `metric` is a metric column of `runs`."""
    if "forgetting" in runs and "forgetting_at_groups" not in runs:  # From `sweep_orders`.
        require_known("metric", metric, runs.columns[3:].tolist())
    else:
        require_metric(metric, runs.columns.tolist())


class Scorer:
    """Computes the metrics of an evaluation record, over the tasks learned so far.

    Attributes:
      sizes: the number of evaluation examples of each task, `[tasks]`.
    """

    def __init__(self, stream: Stream) -> None:
        self._head, targets = stream.head, [split.y for split in stream.evaluation]
        self.sizes = np.array(list(map(len, targets)))
        self._means = np.array([y.mean(dtype=float) for y in targets])
        self._variances = np.array([y.var(dtype=float) for y in targets])

    def __call__(self, record: Mapping[str, Any], tasks: Sequence[int]) -> dict[str, float]:
        """Returns the metrics of `record` on `tasks`, except `incremental_accuracy` and `auc`."""
        seen_tasks = sorted(set(tasks))
        correct_fraction = np.array(record["correct"])[seen_tasks] / self.sizes[seen_tasks]
        sizes = self.sizes[seen_tasks]
        scores = {"accuracy": float((100 * correct_fraction).mean())}
        if not self._head.regression:
            return scores | Confusion.unpack(record["confusion"]).compute_metrics()
        error, means = np.average(1 - correct_fraction, weights=sizes), self._means[seen_tasks]
        between_task_variance = np.square(means - np.average(means, weights=sizes))
        variance = np.average(self._variances[seen_tasks] + between_task_variance, weights=sizes)
        r2 = 1 - error / variance if variance else float(error == 0)
        return scores | {"r2": r2, "mse": error * self._head.target[1] ** 2}


def add_standard_errors(runs: pd.DataFrame, tasks: pd.DataFrame) -> pd.DataFrame:
    """Returns `runs` with a column `METRIC_se` for each metric: its evaluation standard error.

    Where the error is missing because there are no folds, the binomial standard error is used, or
    for regression that of normal residuals. `tasks` has the number of evaluation examples in each
    class.
    """
    by_task = tasks.groupby("task")["evaluation"].sum()
    by_class = tasks.groupby("label")["evaluation"].sum().loc[lambda counts: counts > 0]
    errors = {}
    for metric in (name for name in METRICS if name in runs):
        sizes = by_task if metric.endswith("accuracy") or "mse" in runs else by_class
        sizes = by_class if metric == "balanced_accuracy" else sizes
        values, inverse_sample_size = runs[metric].astype(float), (1 / sizes).mean() / len(sizes)
        # Errors in AUC and F1 are correlated across classes, and early steps have fewer examples.
        inverse_sample_size *= 2 if metric in ("auc", "macro_f1", "incremental_accuracy") else 1
        perfect_score = {"accuracy": 100, "r2": 1, "mse": 0}.get(metric, 0)
        variances = 2 * (perfect_score - values) ** 2 if "mse" in runs else values * (100 - values)
        fallback_error = np.sqrt(inverse_sample_size * variances.clip(lower=0))
        errors[f"{metric}_se"] = runs.get(f"{metric}_se", fallback_error).fillna(fallback_error)
    return runs.assign(**errors)


def add_order_statistics(metric: str, summary: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """Returns `summary` with the columns `order_std`, `worst_order_score` and `metric`.

    `order_std` is Eq. 13 for `metric` within each seed, averaged over seeds. `worst_order_score` is
    the worst of the orders' means over seeds. Both are NaN for a method with a diverged run.
    """
    require_column(metric, runs)
    by_seed = runs.groupby(["method", "seed"])[metric].std(ddof=0)
    order_std = summary["method"].map(by_seed.groupby("method").mean()).astype(float)
    if "order_free" in summary:  # Absent in format 1.
        order_std = order_std.mask(summary["order_free"], 0.0)  # Exact, despite rounding errors.
    if isinstance(metric, UserMetric):
        summary = summary.assign(lower_is_better=metric.sign < 0)
    sign = get_metric(metric).sign
    by_order = sign * runs.groupby(["method", "order"])[metric].mean()
    worst_score = summary["method"].map(sign * by_order.groupby("method").min()).astype(float)
    order_std, worst_score = (
        column.mask(summary["diverged"] > 0) for column in (order_std, worst_score)
    )
    return summary.assign(order_std=order_std, metric=str(metric), worst_order_score=worst_score)
