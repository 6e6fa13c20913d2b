"""Plots of a sweep's tables."""

import itertools
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from htcl_jax.reports.summary import (
    get_constant_predictor_name,
    get_summary_metric,
    mask_invalid_statistics,
)
from htcl_jax.study.scores import UserMetric, get_metric

_MAX_LABELLED_TASKS = 10
_MAX_CURVES_PER_PANEL = 6


def plot_orders(summary: pd.DataFrame, runs: pd.DataFrame, title: str, evaluated_on: str) -> Figure:
    """Plots the final metric, with a row for each method and a dot for each order and seed.

    Args:
      summary: a row for each method. Its column `metric` names the metric to plot.
      runs: a row for each method, seed and order.
      title: the figure's title.
      evaluated_on: the word for the evaluation data in the axis label, such as "test".
    """
    figure, (axes,) = _make_method_rows(
        summary["method"], row_height=0.55 if len(summary) < 9 else 0.35
    )
    metric, notes = get_summary_metric(summary), []
    spec = get_metric(metric).spec
    for row, (method, mean, order_std) in enumerate(
        mask_invalid_statistics(summary)[["method", metric, "order_std"]].values
    ):
        scores = runs.loc[runs["method"] == method, metric]
        jitter = np.random.RandomState(0).uniform(-0.25, 0.25, len(scores))
        style = {"s": 12, "alpha": 0.55, "color": f"C{row % 10}", "linewidths": 0}
        axes.scatter(scores, row + jitter, rasterized=len(runs) > 5000, **style)
        axes.vlines(mean, row - 0.36, row + 0.36, color="black")
        note = f"{mean:{spec}}" + ("" if np.isnan(order_std) else f" ± {order_std:{spec}}")
        notes.append("diverged" if np.isnan(mean) else note)
    metric_label = _format_axis_label(metric, "mse" in summary)
    label = f"final {evaluated_on} {metric_label}; a dot for each order and seed"
    if metric == "accuracy" and "majority_accuracy" in summary:
        constant_accuracy = summary["majority_accuracy"].iloc[0]
        axes.set_xlim(axes.get_xlim())  # Fix the limits, so that a low baseline cannot widen them.
        axes.axvline(constant_accuracy, color="grey", linestyle="--")
        label += f"; the {get_constant_predictor_name(summary)} scores {constant_accuracy:.1f}"
    axes.secondary_yaxis("right").set_ticks(range(len(summary)), notes)
    axes.set_xlabel(label)
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_title("mean ± std over orders", loc="right", fontsize="small")
    return figure


def plot_comparison(comparison: pd.DataFrame, metric: str = "accuracy") -> Figure:
    """Plots the estimates and intervals in `comparison`, the result of `statistics.compare`."""
    figure, (difference_axes, ratio_axes) = _make_method_rows(comparison["method"], panel_count=2)
    for axes, name, null_value in (
        (difference_axes, "difference", 0),
        (ratio_axes, "spread_ratio", 1),
    ):
        rows = np.arange(len(comparison))
        axes.axvline(null_value, color="black", linewidth=0.8)
        axes.hlines(rows, comparison[f"{name}_low"], comparison[f"{name}_high"].clip(upper=1e3))
        axes.plot(comparison[name], rows, "o", clip_on=False)
    # With few seeds, one ratio's interval can be wide enough to make the others unreadable.
    ratio_axes.set_xlim(
        0, max(min(ratio_axes.get_xlim()[1], 3), 1.1 * comparison["spread_ratio"].fillna(1).max())
    )
    difference_axes.set_xlabel(f"difference in {get_metric(metric).title}")
    ratio_axes.set_xlabel("ratio of order std")
    return figure


def plot_variances(variances: pd.DataFrame, metric: str = "accuracy") -> Figure:
    """Plots `variances`, the result of `statistics.variance_split`, as stacked bars."""
    figure, (axes,) = _make_method_rows(variances["method"])
    components = variances.drop(columns="method").fillna(0)
    for name, start in (components.cumsum(axis=1) - components).items():
        axes.barh(range(len(components)), components[name], left=start, height=0.6, label=name)
    axes.set_xlabel(f"variance of final {get_metric(metric).title}")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def plot_positions(
    positions: pd.DataFrame, task_names: Sequence[str], metric: str = "accuracy"
) -> Figure:
    """Plots a heat map of `statistics.by_position` for each method, on one colour scale."""
    labels = (
        list(map(_truncate_label, task_names)) if len(task_names) <= _MAX_LABELLED_TASKS else None
    )
    return _plot_heat_maps(
        positions, "task", range(len(task_names)), labels, f"final {_format_axis_label(metric)}"
    )


def plot_matrices(accuracy: pd.DataFrame, metric: str = "accuracy") -> Figure:
    """Plots the mean of `statistics.with_positions` by step and position, for each method."""
    means = accuracy.groupby(["method", "step", "position"], sort=False)["accuracy"].mean()
    table = means.reset_index().rename(columns={"step": "tasks learned"})
    steps = range(1, accuracy["step"].max() + 1)
    return _plot_heat_maps(table, "tasks learned", steps, None, _format_axis_label(metric))


def plot_curves(steps: pd.DataFrame, metric: str) -> Figure:
    """Plots `metric` after each step, with a band from the 5th to the 95th percentile of the runs.

    Up to `_MAX_CURVES_PER_PANEL` methods are drawn in one panel. With more, each method has a
    separate panel, with all methods' means in grey.
    """
    by_method = {
        m: method_steps.groupby("step")[metric]
        for m, method_steps in steps.groupby("method", sort=False)
    }
    is_single_panel = len(by_method) <= _MAX_CURVES_PER_PANEL
    if is_single_panel:
        figure = Figure(figsize=(10, 4), layout="constrained")
        panels = [figure.subplots()] * len(by_method)
    else:
        figure, panels = _make_method_panels(list(by_method))
    means = [by_step.mean() for by_step in by_method.values()]
    for index, (axes, (method, by_step)) in enumerate(zip(panels, by_method.items(), strict=True)):
        for other_mean in () if is_single_panel else means:
            axes.plot(other_mean, color="0.85", linewidth=0.7, zorder=0)
        mean, colour = means[index], f"C{index * is_single_panel}"
        low, high = by_step.quantile(0.05), by_step.quantile(0.95)
        axes.fill_between(
            mean.index, low, high, color=colour, alpha=0.18, linewidth=6 * (len(mean) == 1)
        )
        marker = "os^vDP"[index * is_single_panel] if len(mean) <= 20 else ""
        axes.plot(
            mean,
            color=colour,
            marker=marker,
            markersize=4,
            label=_wrap_method_name(str(method), 30),
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    if is_single_panel:
        figure.legend(
            *panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False
        )
    figure.supxlabel("tasks learned", fontsize="medium")
    figure.supylabel(
        f"{_format_axis_label(metric, 'mse' in steps)} on those tasks", fontsize="medium"
    )
    return figure


def plot_memory(summary: pd.DataFrame) -> Figure:
    """Plots the metric against `carried_bytes`, on an axis that is logarithmic above 100 bytes."""
    metric, legend_column_count = get_summary_metric(summary), 1 + (len(summary) > 24)
    height = max(3.6, 0.22 * len(summary) / legend_column_count)
    figure = Figure(figsize=(10, height), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(summary.to_dict("records")):
        style: dict[str, Any] = {
            "marker": "os^vDP"[(index + index // 10) % 6],
            "color": f"C{index % 10}",
        }
        name = _wrap_method_name(row["method"], 45)
        axes.errorbar(row["carried_bytes"], row[metric], row["std"], ls="", label=name, **style)
    axes.set_xscale("symlog", linthresh=100, linscale=0.3)
    sizes = summary["carried_bytes"]
    axes.set_xlim(sizes.min() / 2 or -50, max(2 * sizes.max(), 1000))
    axes.xaxis.set_major_formatter(EngFormatter("B"))
    axes.set(
        xlabel="carried between groups",
        ylabel=f"final {_format_axis_label(metric, 'mse' in summary)}",
    )
    axes.grid(alpha=0.3)
    figure.legend(
        loc="outside right upper", frameon=False, fontsize="small", ncols=legend_column_count
    )
    return figure


def plot_bytes(summary: pd.DataFrame, curves: Mapping[str, Sequence[str]]) -> Figure:
    """Plots accuracy against `carried_bytes`, with a line through each method list in `curves`."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, methods in curves.items():
        rows = summary[summary["method"].isin(methods)].sort_values("carried_bytes")
        points = rows["carried_bytes"] / 1000, rows["accuracy"], rows["order_std"]
        axes.errorbar(*points, marker="o", capsize=3, label=name)
    axes.set_xlabel("carried between groups (kB)")
    axes.set_ylabel("final accuracy (%) ± std over orders")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", frameon=False)
    return figure


def _make_method_panels(methods: Sequence[Any]) -> tuple[Figure, list[Any]]:
    """Returns a figure and a titled panel for each method. The panels have a common y-axis."""
    column_count = min(len(methods), 4)
    row_count, panel_size = -(-len(methods) // column_count), 2.0 if column_count > 2 else 2.8
    figure = Figure(
        figsize=(1.8 + panel_size * column_count, 0.5 + panel_size * row_count),
        layout="constrained",
    )
    panels = figure.subplots(row_count, column_count, squeeze=False, sharey=True).ravel().tolist()
    for axes, method in itertools.zip_longest(panels, methods):
        axes.set_title(_wrap_method_name(method or "", 24), fontsize="small")
        axes.set_visible(method is not None)
    return figure, panels[: len(methods)]


def _plot_heat_maps(
    table: pd.DataFrame,
    y_column: str,
    y_values: range,
    y_labels: list[str] | None,
    colorbar_label: str,
) -> Figure:
    """Plots a heat map of the column `accuracy` for each method, on one colour scale.

    Args:
      table: has the columns `method`, `position`, `accuracy` and `y_column`.
      y_column: the column on the vertical axis. The horizontal axis is `position`.
      y_values: the values of `y_column`, from top to bottom.
      y_labels: a tick label for each of `y_values`, or None for numeric ticks.
      colorbar_label: the label of the colour bar.
    """
    methods, position_count = table["method"].unique().tolist(), len(y_values)
    figure, panels = _make_method_panels(methods)
    colour_limits = {"vmin": table["accuracy"].min(), "vmax": table["accuracy"].max()}
    max_magnitude = max(map(abs, colour_limits.values()))
    spec = ".0f" if 10 <= max_magnitude < 1e4 else ".2f" if 0.1 <= max_magnitude < 10 else ".1g"
    extent = (0.5, position_count + 0.5, y_values[-1] + 0.5, y_values[0] - 0.5)
    for axes, method in zip(panels, methods, strict=True):
        pivot_table = table[table["method"] == method].pivot(
            index=y_column, columns="position", values="accuracy"
        )
        grid = pivot_table.reindex(index=y_values, columns=range(1, position_count + 1)).to_numpy()
        image = axes.imshow(
            grid, extent=extent, aspect="auto", interpolation="none", **colour_limits
        )
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True))
        if y_labels:
            axes.set_yticks(y_values, y_labels, parse_math=False)
        for (row, column), value in np.ndenumerate(grid if position_count <= 6 else ()):
            colour = "black" if image.norm(value) > 0.6 else "white"
            text = "" if np.isnan(value) else format(value, spec)
            style = {"ha": "center", "va": "center", "size": 8, "in_layout": False}
            axes.text(column + 1, y_values[row], text, color=colour, **style)
    figure.supxlabel("position in the order", fontsize="medium")
    figure.supylabel(y_column, fontsize="medium")
    figure.colorbar(
        image, ax=panels, label=colorbar_label, shrink=1 / -(-len(methods) // 4), anchor=(0, 1)
    )
    return figure


def _format_axis_label(metric: str, regression: bool = False) -> str:
    """Returns the axis label for `metric`. For regression, accuracy is the variance explained."""
    if isinstance(metric, UserMetric):
        return metric.replace("$", r"\$")  # Matplotlib would parse it as a formula.
    title = (
        "variance explained" if regression and metric == "accuracy" else get_metric(metric).title
    )
    return title + get_metric(metric).unit


def _make_method_rows(
    methods: Sequence[str] | pd.Series, panel_count: int = 1, row_height: float = 0.3
) -> tuple[Figure, Any]:
    """Returns a figure and `panel_count` side-by-side axes, with a y tick for each method."""
    names = [_wrap_method_name(method, 40) for method in methods]
    row_height = max(row_height, *(0.2 * len(name.splitlines()) for name in names))
    figure = Figure(figsize=(10, 1.1 + row_height * len(methods)), layout="constrained")
    panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
    for axes in panels:
        axes.set_yticks(range(len(methods)), names)
        axes.set_ylim(len(methods) - 0.5, -0.5)
        axes.set_axisbelow(True)
        axes.grid(axis="x", alpha=0.3)
    return figure, panels


def _wrap_method_name(method: str, width: int) -> str:
    """Wraps the name `method` to about `width` columns, breaking between its options."""
    spaced_name = re.sub(r"(?<=[:,])|(?=\+)", " ", method)
    return textwrap.fill(
        spaced_name, width + spaced_name.count(" ") // 2, break_on_hyphens=False
    ).replace(" ", "")


def _truncate_label(name: str) -> str:
    """Returns the printable characters of `name`, truncated to 16 with an ellipsis."""
    name = "".join(filter(str.isprintable, name))
    return name if len(name) <= 16 else name[:15] + "…"
