"""The report's sections on how the task order affects the results."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from continual_jax.reports.formats import format_columns
from continual_jax.reports.page import Section
from continual_jax.runs.tables import read_table, write_tables
from htcl_jax import order_effects, statistics
from htcl_jax.reports.sections import METHOD_COLUMN
from htcl_jax.reports.summary import format_search_table, format_with_intervals
from htcl_jax.study.restoring import RunFolder
from htcl_jax.study.scores import get_metric

_MAX_LISTED_COUNT, _MAX_LABEL_LENGTH, _MAX_ANNOTATED_TASKS = 3, 18, 8


def explain_orders(run: RunFolder, metric: str) -> tuple[list[str], list[Section]]:
    """Returns advice for each method and the order sections, and writes interference.csv."""
    runs = run.runs[~run.runs["method"].isin(run.failures["method"])]
    task_names = run.tasks.groupby("task")["task_name"].first().tolist()
    if runs.empty:
        return [], []
    by_task_metric = metric if run.has_user_functions else "accuracy"
    by_task = run.scores if run.has_user_functions else run.accuracy
    by_task = by_task.assign(score=by_task[by_task_metric])[by_task["method"].isin(runs["method"])]
    effects = order_effects.estimate_position_effects(runs, metric)
    extremes = statistics.extremes(runs, metric=metric).set_index("method")
    advice = [
        _format_advice(
            str(method),
            method_runs,
            effects[effects["method"] == method],
            extremes.loc[str(method)],
            task_names,
            metric,
        )
        for method, method_runs in runs.groupby("method", sort=False)
        if method_runs["order"].nunique() > 1
    ]
    sections = _make_search_sections(run)
    if advice:
        sections.append(_make_robustness_section(run, runs, by_task, metric, by_task_metric))
        sections.append(_make_position_section(effects, task_names, metric))
    if len(task_names) <= order_effects.MAX_TASKS:
        changes = order_effects.estimate_interference(by_task, run.possible_orders)
        labels = dict(enumerate(task_names))
        name_columns = {
            column: changes[column].map(labels) for column in ("trained_task", "affected_task")
        }
        write_tables(
            run.folder,
            {"interference": changes.assign(**{f"{k}_name": v for k, v in name_columns.items()})},
        )
        sections += _make_interference_sections(changes, task_names, by_task_metric)
    return advice, sections


def _format_advice(
    method: str,
    runs: pd.DataFrame,
    effects: pd.DataFrame,
    extremes: pd.Series | pd.DataFrame,
    task_names: Sequence[str],
    metric: str,
) -> str:
    """Returns advice on which tasks `method` should not train first or last.

    Args:
      method: the method's name.
      runs: its rows of the `runs` table.
      effects: its rows of `order_effects.estimate_position_effects`.
      extremes: its row of `statistics.extremes`.
      task_names: a name for each task id.
      metric: the column of `runs` that the advice is based on.
    """
    title, spec, sign = get_metric(metric)
    if not runs.groupby("seed")[metric].agg(np.ptp).round(9).any():
        return f"With {method}, every order gave the same {title}."
    if runs["seed"].nunique() < 2:
        return f"With {method}, the order's effect was not tested: add --seeds 0 1 2."
    for position in order_effects.POSITIONS:
        significant_effects = effects[(effects["position"] == position) & effects["matters"]]
        if significant_effects.empty:
            continue
        sorted_effects = significant_effects.sort_values("effect", ascending=sign > 0)
        is_harmful = (sign * sorted_effects[["effect_low", "effect_high"]]).max(axis=1) < 0
        harmful_effects = sorted_effects[
            is_harmful | (sorted_effects.index == sorted_effects.index[0])
        ][:_MAX_LISTED_COUNT]
        best_effect = sorted_effects.iloc[-1]
        harmful_text = " or ".join(
            f"“{task_names[t]}” ({e:+{spec}})"
            for t, e in zip(harmful_effects["task"], harmful_effects["effect"], strict=True)
        )
        return (
            f"With {method}, do not put {harmful_text} {position}. "
            f"“{task_names[best_effect['task']]}” does best "
            f"there ({best_effect['effect']:+{spec}} in {title}, against the mean order)."
        )
    if {extremes["best_order"], extremes["worst_order"]} != {"none"}:
        return f"With {method}, some orders stand out, but no first or last task clearly does."
    return (
        f"With {method}, these runs show only noise: no order, first task or last task stands out."
    )


def _make_robustness_section(
    run: RunFolder, runs: pd.DataFrame, by_task: pd.DataFrame, metric: str, by_task_metric: str
) -> Section:
    """Returns the section with each method's worst order, task ranges and explained variance."""
    summary = run.judged_by(metric)
    table = order_effects.add_task_ranges(summary[summary["method"].isin(runs["method"])], by_task)
    table["explained"] = [
        100
        * order_effects.compute_explained_variance(
            runs[runs["method"] == m], by_task[by_task["method"] == m], metric
        )
        for m in table["method"]
    ]
    (title, spec, _), task_metric = get_metric(metric), get_metric(by_task_metric)
    columns = METHOD_COLUMN | {
        metric: (f"mean {title}", spec),
        "worst_order_score": ("worst order run", spec),
    }
    columns |= {f"task_range_{k}": (f"task range, {k}", task_metric.spec) for k in ("mean", "max")}
    text = (
        f"A task's range is its highest less its lowest final {task_metric.title} over the orders. "
        "Ranges and the worst order grow more extreme with more orders, and include the seeds' "
        "noise. The last column is the share of the variance between orders that a model of what "
        "each training does to each task predicts on orders that it was not fitted to. It takes "
        "ten distinct orders, and zero or less means no better than the mean."
    )
    return Section(
        "Order robustness",
        text,
        format_columns(table, columns | {"explained": ("% explained", ".0f")}),
    )


def _make_position_section(
    effects: pd.DataFrame, task_names: Sequence[str], metric: str
) -> Section:
    """Returns the section with the effect on `metric` of training each task first or last."""
    title, spec, _ = get_metric(metric)
    cells = effects.assign(text=format_with_intervals(effects, "effect", f"+{spec}"))
    cells["column"] = cells["method"] + ", " + cells["position"]
    table = cells.pivot(index="task", columns="column", values="text")[
        cells["column"].unique()
    ].fillna("-")
    table.insert(0, "task", [task_names[task] for task in table.index])
    text = (
        f"The final {title} when a task comes last or first, less the mean over orders. "
        "Intervals are 95%, take two seeds, and are not adjusted for their number."
    )
    return Section(
        "Last and first task", text, table.reset_index(drop=True).rename_axis(columns=None)
    )


def _make_interference_sections(
    changes: pd.DataFrame, task_names: Sequence[str], metric: str
) -> list[Section]:
    """Returns the section on each method's most harmful task pairs, unless none was observed."""
    cross_task_changes = changes[changes["trained_task"] != changes["affected_task"]]
    if cross_task_changes.empty:
        return []
    title, spec, sign = get_metric(metric)
    worst_pairs = (
        cross_task_changes.sort_values("change", ascending=sign > 0)
        .groupby("method", sort=False)
        .head(_MAX_LISTED_COUNT)
    )
    table = pd.DataFrame(
        {
            "method": worst_pairs["method"],
            "change": format_with_intervals(worst_pairs, "change", f"+{spec}"),
        }
    )
    for index, (column, heading) in enumerate(
        {"trained_task": "training", "affected_task": "on"}.items(), 1
    ):
        table.insert(index, heading, [task_names[task] for task in worst_pairs[column]])
    text = (
        f"The mean change in an earlier task's {title} when another is trained. The table "
        "has each method's most harmful pairs, and interference.csv has all. A grey cell was not "
        "observed."
    )
    table = table.sort_values(
        "method",
        key=lambda m: m.map(list(cross_task_changes["method"].unique()).index),
        kind="stable",
    )
    return [
        Section(
            "Interference", text, table, _plot_interference(cross_task_changes, task_names, metric)
        )
    ]


def _plot_interference(changes: pd.DataFrame, task_names: Sequence[str], metric: str) -> Figure:
    """Returns a heat map of trained by affected task for each method, all on one scale."""
    by_method, task_count = changes.groupby("method", sort=False), len(task_names)
    column_count = min(
        len(by_method), 3 if task_count <= _MAX_ANNOTATED_TASKS else 2 if task_count <= 16 else 1
    )
    row_count = math.ceil(len(by_method) / column_count)
    panel_size = float(np.clip(0.26 * task_count + 1.4, 3.6, 10))
    figure = Figure(
        figsize=(panel_size * column_count + 1.2, panel_size * row_count), layout="constrained"
    )
    panels = figure.subplots(row_count, column_count, squeeze=False).ravel()
    labels = [
        n if len(n) <= _MAX_LABEL_LENGTH else n[: _MAX_LABEL_LENGTH - 1] + "…" for n in task_names
    ]
    limit, (title, _, sign) = changes["change"].abs().max() or 1, get_metric(metric)
    for axes, (method, method_changes) in zip(panels, by_method, strict=False):
        matrix = np.full((task_count, task_count), np.nan)
        matrix[method_changes["trained_task"], method_changes["affected_task"]] = method_changes[
            "change"
        ]
        image = axes.imshow(matrix, cmap="RdBu" if sign > 0 else "RdBu_r", vmin=-limit, vmax=limit)
        for (row, column), value in (
            np.ndenumerate(matrix) if task_count <= _MAX_ANNOTATED_TASKS else ()
        ):
            if not np.isnan(value):
                colour = "white" if abs(value) > 0.6 * limit else "black"
                axes.text(
                    column, row, f"{value:.2g}", ha="center", va="center", size=8, color=colour
                )
        axes.set_xticks(range(task_count), labels, rotation=90, size=8, parse_math=False)
        axes.set_yticks(range(task_count), labels, size=8, parse_math=False)
        axes.set(xlabel="affected task", ylabel="trained task", facecolor="0.8")
        axes.set_title(str(method), size="medium", parse_math=False)
    for axes in panels[len(by_method) :]:
        axes.remove()
    figure.colorbar(
        image, ax=panels[: len(by_method)], shrink=0.7 / row_count, label=f"change in {title}"
    )
    return figure


def _make_search_sections(run: RunFolder) -> list[Section]:
    """Returns the section for search.csv, if the run directory has that file."""
    if not (run.folder / "search.csv").exists():
        return []
    text = "The picks of htcl search, on fresh seeds, with 95% intervals."
    return [Section("Searched orders", text, format_search_table(read_table(run.folder, "search")))]
