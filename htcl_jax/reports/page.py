"""`htcl report`: writes a run directory's tables and statistics as one HTML page."""

from pathlib import Path

import numpy as np
import pandas as pd

from continual_jax.errors import require
from continual_jax.reports.formats import format_columns
from continual_jax.reports.page import Section, write_report
from continual_jax.runs.run_directory import MANIFEST_FILE, TUNING
from continual_jax.runs.tables import read_table
from htcl_jax import statistics
from htcl_jax.majority import compute_mean_predictor_accuracy, majority_accuracy
from htcl_jax.reports import plots
from htcl_jax.reports.findings import describe_findings
from htcl_jax.reports.function_sections import make_function_sections
from htcl_jax.reports.order_sections import explain_orders
from htcl_jax.reports.sections import (
    METHOD_COLUMN,
    find_best_cells,
    make_difference_sections,
    make_extremes_section,
    make_transfer_section,
    make_variance_section,
)
from htcl_jax.reports.summary import (
    format_comparison_table,
    format_mean_and_std,
    format_order_free_note,
    format_summary_table,
    get_constant_predictor_name,
    mask_invalid_statistics,
)
from htcl_jax.study.comparison import Comparison
from htcl_jax.study.restoring import RunFolder
from htcl_jax.study.scores import METRICS, get_metric

_MAX_LISTED_CLASSES = 12


def report(folder: Path | str, baseline: str | None = None, metric: str | None = None) -> Path:
    """Writes `report.html`, `table.md`, `table.tex` and `figures/` in a run directory.

    Args:
      folder: the run directory.
      baseline: the method that the others are compared with. By default the first.
      metric: the metric to compare. By default that of the study.

    Returns:
      The path of `report.html`.
    """
    run = RunFolder(folder)
    require(len(run.runs), f"every run in {folder} diverged: see its failures.csv")
    metric, runs = run.resolve_metric(metric or run.metric), run.every_run
    summary = mask_invalid_statistics(run.judged_by(metric))
    comparison = statistics.compare(runs, baseline, 0.95, metric, run.possible_orders, run.folds)
    text = (
        "Better and worse are claims with 95% intervals. Order and seed are "
        "compared by the standard deviation that changing only one of them gives."
    )
    advice, order_sections = explain_orders(run, metric)
    sections = [
        Section("Findings", text, findings=[*advice, *describe_findings(runs, comparison, metric)])
    ]
    if run.has_user_functions:
        results_section, *other_sections = make_function_sections(run, summary, comparison, metric)
        sections += [results_section, *order_sections, *other_sections]
        return write_report(run.folder, run.title, sections, run.manifest)
    sections += [
        _make_results_section(run, summary, metric),
        *make_difference_sections(comparison, runs, metric),
    ]
    sections += order_sections
    if (finished_summary := summary[summary["diverged"] == 0]).size:
        sections += _make_step_sections(run, finished_summary, metric)
    sections += [
        *_make_metric_sections(run, summary),
        make_variance_section(runs, metric),
        make_extremes_section(runs, metric),
    ]
    sections += [
        *_make_position_sections(run),
        make_transfer_section(runs),
        *_make_tuning_sections(run),
        _make_tasks_section(run),
    ]
    return write_report(run.folder, run.title, sections, run.manifest)


def report_comparison(comparison: Comparison, folder: Path | str) -> Path:
    """Writes a comparison as `report.html`, `table.md` and `table.tex`.

    Args:
      comparison: the result of `compare`.
      folder: the output directory, which is created if needed. It must not be a run directory.

    Returns:
      The path of `report.html`.
    """
    folder = Path(folder)
    table = format_comparison_table(comparison)
    metric = get_metric(comparison.metric)
    require(
        not (folder / MANIFEST_FILE).exists(), f"{folder} is a run directory: choose another --out"
    )
    folder.mkdir(parents=True, exist_ok=True)
    text = (
        f"Final {metric.title} ± its standard deviation over runs. Differences have 95% intervals."
    )
    best_cells = find_best_cells(comparison.table["score"], metric.sign, metric.spec, metric.title)
    sections = [Section("Results", text, table, bold=best_cells)]
    sections.append(Section("Settings that differ", "", comparison.settings))
    return write_report(folder, "Comparison", sections, {"metric": comparison.metric})


def _make_results_section(run: RunFolder, summary: pd.DataFrame, metric: str) -> Section:
    """Returns the section with the summary table and the plot of final scores."""
    columns = METHOD_COLUMN | {
        "order_std": ("order std", ".2f"),
        "forgetting": ("forgetting", ".2f"),
        "forgetting_at_groups": ("forgetting at groups", ".2f"),
        "learning_accuracy": ("learning accuracy", ".2f"),
        "carried_bytes": ("carried bytes", ",d"),
        "orders": ("orders", "d"),
        "seeds": ("seeds", "d"),
    }
    summary, evaluated_on = summary.copy(), run.manifest["settings"]["evaluate"]
    if "majority_accuracy" not in summary:  # Absent in some runs of format 1.
        summary["majority_accuracy"] = (
            compute_mean_predictor_accuracy(run.stream)
            if "mse" in summary
            else majority_accuracy(run.tasks, run.manifest["settings"]["scenario"])
        )
    title, spec, sign = get_metric(metric)
    text = (
        f"Final {evaluated_on} {title}{get_metric(metric).unit} ± its standard deviation over "
        "runs, with the best mean in bold. Order std is that across task orders alone. "
        "Forgetting is of "
        "accuracy, and a grouped method is evaluated only at group ends, so compare its forgetting "
        "with a baseline's forgetting at groups. The last row always answers the "
        f"{get_constant_predictor_name(summary)} of the training data."
    )
    if "mse" in summary:
        text += " The share explained is that of the training targets' variance, by task."
    if len(run.failures):
        columns["diverged"] = ("diverged", "d")
        text += " A method with a diverged run has no means: its finished runs would flatter it."
    text = f"{text} {format_order_free_note(summary)}".strip()
    table = format_summary_table(summary, columns)
    column = table.columns[table.columns.tolist().index("order std") - 1]
    table[column] = [
        *format_mean_and_std(summary[metric], summary["std"], spec),
        table[column].iloc[-1],
    ]
    figure = plots.plot_orders(summary, run.runs, "", evaluated_on)
    return Section(
        "Results", text, table, figure, find_best_cells(summary[metric], sign, spec, column)
    )


def _make_step_sections(run: RunFolder, summary: pd.DataFrame, metric: str) -> list[Section]:
    """Returns the learning curve, accuracy matrix and memory sections for `summary`'s methods."""
    accuracy = statistics.with_positions(
        run.accuracy[run.accuracy["method"].isin(summary["method"])]
    )
    if run.manifest["format"] > 1:
        steps = run.steps[run.steps["method"].isin(summary["method"])]
    else:
        learned_rows = accuracy[accuracy["position"] <= accuracy["step"]]
        steps = (
            learned_rows.groupby(["method", "seed", "order", "step"], sort=False)
            .mean()
            .reset_index()
        )
    curves_text = (
        "On the tasks learned so far. A band holds the middle 90% of runs. A grouped method is "
        "evaluated at group ends, and a pooled one only at the last."
    )
    matrix_text = (
        "Mean accuracy on the task that arrived at each position, after each step. Down a column, "
        "a task is forgotten. Above the diagonal, it has yet to be learned."
    )
    memory_text = (
        "What each method carries between groups besides the deployed model, ± std over runs."
    )
    curves = plots.plot_curves(steps, metric if metric in steps else "accuracy")
    sections = [Section("Learning curves", curves_text, figure=curves)]
    if "learning_accuracy" in steps:  # Release 0.3 did not record it.
        text = "Accuracy on each task just after it was learned. A decline is a loss of plasticity."
        figure = plots.plot_curves(steps.assign(accuracy=steps["learning_accuracy"]), "accuracy")
        figure.supylabel("accuracy on the newest task (%)", fontsize="medium")
        sections.append(Section("Learning accuracy", text, figure=figure))
    return [
        *sections,
        Section("Accuracy matrix", matrix_text, figure=plots.plot_matrices(accuracy)),
        Section("Memory", memory_text, figure=plots.plot_memory(summary)),
    ]


def _make_metric_sections(run: RunFolder, summary: pd.DataFrame) -> list[Section]:
    """Returns the sections with the other classification metrics and the recall by class."""
    if run.manifest["format"] == 1:
        text = "A run of format 1 kept no confusion counts, so it has no other metrics."
        return [Section("Other metrics", text)]
    if "mse" in summary:
        return []
    columns = {name: METRICS[name][:2] for name in METRICS if name in summary}
    text = "Accuracy weighs every task alike. The others take all the examples together."
    best_cells = [
        cell
        for name, (title, spec) in columns.items()
        for cell in find_best_cells(summary[name], 1, spec, title)
    ]
    example_counts = run.tasks.groupby("label", sort=False)["train"].sum()
    rarest_counts = example_counts[
        example_counts.index.isin(example_counts.nsmallest(_MAX_LISTED_CLASSES).index)
    ]
    recall = run.classes.pivot_table("recall", "method", "label").reindex(
        index=summary["method"], columns=rarest_counts.index
    )
    recall.loc[summary["diverged"].to_numpy() > 0] = np.nan
    titles = {
        str(i): (f"{label} ({count:,})", ".1f")
        for i, (label, count) in enumerate(rarest_counts.items())
    }
    table = format_columns(
        recall.set_axis(list(titles), axis=1).reset_index(), METHOD_COLUMN | titles
    )
    recall_text = "Each class's final recall in percent, with its training examples in brackets."
    recall_text += f" These are the {len(rarest_counts)} rarest: classes.csv has all." * (
        len(rarest_counts) < len(example_counts)
    )
    return [
        Section(
            "Other metrics", text, format_columns(summary, METHOD_COLUMN | columns), bold=best_cells
        ),
        Section("Recall by class", recall_text, table),
    ]


def _make_tuning_sections(run: RunFolder) -> list[Section]:
    """Returns the section on the results of `htcl tune`, if any winner is in the summary."""
    if not (run.folder / TUNING / "trials.csv").exists():
        return []
    trials = read_table(run.folder / TUNING, "trials")
    setting_counts = trials.groupby("method")["setting"].nunique()
    winners = trials[trials["winner"].astype(bool) & trials["setting"].isin(run.summary["method"])]
    columns = {"setting": ("winner", ""), "tried": ("settings tried", "d"), "metric": ("by", "")}
    columns |= {"score": ("on validation data", "#.4g"), "edge": ("at the grid's edge", "")}
    table = format_columns(winners.assign(tried=winners["method"].map(setting_counts)), columns)
    return [Section("Tuning", "Every trial is in tuning/trials.csv.", table)] * bool(len(table))


def _make_position_sections(run: RunFolder) -> list[Section]:
    """Returns the section with final accuracy by task position, unless every method diverged."""
    accuracy = run.accuracy[~run.accuracy["method"].isin(run.failures["method"])]
    if accuracy.empty:
        return []
    task_names = run.tasks.groupby("task")["task_name"].first().tolist()
    text = "Each task's final accuracy, by the position at which it arrived."
    figure = plots.plot_positions(statistics.by_position(accuracy), task_names)
    return [Section("Accuracy by position", text, figure=figure)]


def _make_tasks_section(run: RunFolder) -> Section:
    """Returns the section with each task's name, classes and example counts."""
    aggregations = dict.fromkeys(("train", "validation", "evaluation"), "sum")
    tasks = run.tasks.groupby(["task", "task_name"]).agg(aggregations | {"label": ", ".join})
    columns = {"task": ("task", ""), "task_name": ("name", "")}
    columns |= {name: (name, ",d") for name in aggregations} | {"label": ("classes", "")}
    text = "Orders name tasks by these numbers. The counts are examples."
    return Section("Tasks", text, format_columns(tasks.reset_index(), columns))
