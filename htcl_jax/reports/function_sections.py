"""The report's sections for a run directory of `sweep_orders`."""

import pandas as pd

from continual_jax.reports.formats import format_columns
from continual_jax.reports.page import Section
from htcl_jax import statistics
from htcl_jax.reports import plots
from htcl_jax.reports.sections import (
    METHOD_COLUMN,
    find_best_cells,
    make_difference_sections,
    make_extremes_section,
    make_transfer_section,
    make_variance_section,
)
from htcl_jax.reports.summary import format_mean_and_std
from htcl_jax.study.restoring import RunFolder
from htcl_jax.study.scores import get_metric


def make_function_sections(
    run: RunFolder, summary: pd.DataFrame, comparison: pd.DataFrame, metric: str
) -> list[Section]:
    """Returns the sections that follow the findings.

    Args:
      run: the run directory.
      summary: the result of `run.judged_by(metric)`.
      comparison: the result of `statistics.compare` for its runs.
      metric: a column of `run.scores`.
    """
    runs = run.every_run
    sections = [_make_results_section(run, summary, metric)]
    sections += make_difference_sections(comparison, runs, metric)
    scores = run.scores[~run.scores["method"].isin(run.failures["method"])]
    sections += _make_step_sections(scores, run.tasks["task_name"].tolist(), metric)
    sections += [make_variance_section(runs, metric), make_extremes_section(runs, metric)]
    tasks = format_columns(run.tasks, {"task": ("task", ""), "task_name": ("name", "")})
    sections += [make_transfer_section(runs, run.metric)]
    return [*sections, Section("Tasks", "Orders name tasks by these numbers.", tasks)]


def _make_results_section(run: RunFolder, summary: pd.DataFrame, metric: str) -> Section:
    """Returns the section with the summary table and the plot of final scores."""
    title, spec, sign = get_metric(metric)
    metric_columns = run.scores.columns[5:]
    columns = METHOD_COLUMN | {name: (name, spec) for name in metric_columns}
    columns |= {"order_std": ("order std", spec), "forgetting": ("forgetting", spec)}
    columns |= {name: (name, "d") for name in ("orders", "seeds", "diverged")}
    table = format_columns(summary, columns)
    table[title] = format_mean_and_std(summary[metric], summary["std"], spec)
    text = (
        f"Each metric's final mean over the tasks. Methods are judged by {title}, of which "
        f"{'more' if sign > 0 else 'less'} is better: it has its standard deviation over runs, and "
        f"order std is that across task orders alone. Forgetting is of {run.metric}. A method with "
        "a diverged run has no means, since its finished runs would flatter it."
    )
    figure = plots.plot_orders(summary, run.runs, "", "mean")
    return Section(
        "Results", text, table, figure, find_best_cells(summary[metric], sign, spec, title)
    )


def _make_step_sections(scores: pd.DataFrame, task_names: list[str], metric: str) -> list[Section]:
    """Returns the learning curves and the heat maps, unless every method has diverged."""
    if scores.empty:
        return []
    keys = ["method", "seed", "order", "step"]
    # The per-task statistics and plots read the column `accuracy`, whatever the metric.
    table = statistics.with_positions(scores[[*keys, "task"]].assign(accuracy=scores[metric]))
    learned_rows = table[table["position"] <= table["step"]]
    steps = learned_rows.groupby(keys, sort=False)["accuracy"].mean().reset_index(name=str(metric))
    return [
        Section(
            "Learning curves",
            "On the tasks learned so far. A band holds the middle 90% of runs.",
            figure=plots.plot_curves(steps, metric),
        ),
        Section(
            "By step and task",
            f"Mean {metric} on the task that arrived at each position, after each step.",
            figure=plots.plot_matrices(table, metric),
        ),
        Section(
            "By position",
            f"Each task's final {metric}, by the position at which it arrived.",
            figure=plots.plot_positions(statistics.by_position(table), task_names, metric),
        ),
    ]
