"""Plots a run's accuracy and stored size."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from casper_jax.study.results import StorageResults

_MARKERS = "os^vDPX*<>"


def plot_accuracy(
    results: StorageResults,
    title: str,
    evaluated_on: str = "test",
    costs: Mapping[str, str] | None = None,
) -> Figure:
    """Plots accuracy, its change from the trained networks', and stored size against task count.

    Args:
      results: the run's tables.
      title: the figure's title.
      evaluated_on: the name of the evaluation split, for the axis label.
      costs: an axis label for each additional column of `results.additions` to plot.
    """
    table = results.additions.assign(
        change=lambda rows: rows["accuracy"] - rows["accuracy_trained"],
        size=lambda rows: rows["stored_bytes"] / 1000,
    )
    metric_title = "normalised return" if "loss" in results.summary else f"{evaluated_on} accuracy"
    labels = {
        "accuracy": f"mean {metric_title} so far (%)",
        "change": "change from as trained (points)",
        "size": "stored size (kB)",
        **(costs or {}),
    }
    figure = Figure(figsize=(2.5 + 3.1 * len(labels), 3.8), layout="constrained")
    panels = dict(zip(labels, figure.subplots(1, len(labels), sharex=True), strict=True))
    for column, axes in panels.items():
        for index, (method, rows) in enumerate(table.groupby("method", sort=False)):
            values, marker = rows.groupby("tasks")[column].mean(), _MARKERS[index % len(_MARKERS)]
            axes.plot(values, label=method, marker=marker, fillstyle="none", ms=5, lw=1.2)
        axes.set(xlabel="tasks added", ylabel=labels[column])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axes.grid(alpha=0.3)
    panels["size"].set_yscale("log")
    panels["accuracy"].set_title(title, loc="left", parse_math=False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
