"""Report sections that need only the `runs` table, and so apply to any sweep."""

import numpy as np
import pandas as pd

from continual_jax.reports.formats import format_columns
from continual_jax.reports.page import Section
from htcl_jax import statistics
from htcl_jax.reports import plots
from htcl_jax.reports.summary import (
    format_with_intervals,
)
from htcl_jax.study.scores import get_metric

METHOD_COLUMN = {"method": ("method", "")}


def find_best_cells(values: pd.Series, sign: int, spec: str, title: str) -> list[tuple[int, str]]:
    """Returns `(row, title)` for each value that is best once rounded by the format `spec`.

    `sign` is 1 to maximise and -1 to minimise. The result is empty if all values are tied.
    """
    rounded_values = sign * np.array([float(format(value, spec)) for value in values])
    best_rows = np.flatnonzero(rounded_values == np.nanmax([*rounded_values, -np.inf]))
    return [(int(row), title) for row in best_rows] if len(best_rows) < len(values) else []


def make_difference_sections(
    comparison: pd.DataFrame, runs: pd.DataFrame, metric: str
) -> list[Section]:
    """Returns the section for `comparison`, from `statistics.compare`, unless that is empty."""
    if comparison.empty:
        return []
    title, spec, _ = get_metric(metric)
    columns = {
        f"difference in {title}": format_with_intervals(comparison, "difference", f"+{spec}")
    }
    columns["ratio of order std"] = format_with_intervals(comparison, "spread_ratio", "#.3g")
    table = comparison[["method"]].assign(**columns, verdict=comparison["verdict"])
    sources = "seeds and sampled orders, for this evaluation data"
    if f"{metric}_se" in runs:
        sources = "seeds, sampled orders and, for the difference, evaluation examples"
    text = (
        f"Paired by seed and order, with 95% intervals over {sources}. They are not adjusted for "
        "the number of comparisons. "
        "A collapse on orders that were not run cannot show in them."
    )
    if runs["seed"].nunique() < 2:
        text = "Orders share their trainings, so one seed gives no interval: add --seeds 0 1 2."
    text = f"The baseline is {comparison['baseline'].iloc[0]}. {text}"
    return [Section("Differences", text, table, plots.plot_comparison(comparison, metric))]


def make_variance_section(runs: pd.DataFrame, metric: str) -> Section:
    """Returns the split of the variance of `metric` into order, seed and their interaction."""
    title, variances = "Order, seed or both", statistics.variance_split(runs, metric)
    if variances["order"].isna().all():
        return Section(title, "It takes two seeds, and no diverged run, to tell them apart.")
    columns = METHOD_COLUMN | {name: (name, ".4g") for name in statistics.Variances._fields}
    text = (
        f"The variance of the final {get_metric(metric).title}: the part that an order has with "
        "every seed, the part that a seed has on every order, and their interaction."
    )
    return Section(
        title, text, format_columns(variances, columns), plots.plot_variances(variances, metric)
    )


def make_extremes_section(runs: pd.DataFrame, metric: str) -> Section:
    """Returns the section with each method's best and worst order by `metric`, if significant."""
    columns = METHOD_COLUMN | {
        "best": ("best", get_metric(metric).spec),
        "best_order": ("its order", ""),
        "worst": ("worst", get_metric(metric).spec),
        "worst_order": ("its order ", ""),
    }
    text = (
        "The best and the worst of the orders that were run, with their means over seeds. One is "
        "named only where it differs from the median order by more than the seeds' noise explains. "
        "That takes two seeds, and no diverged run."
    )
    return Section(
        "Best and worst orders",
        text,
        format_columns(statistics.extremes(runs, metric=metric), columns),
    )


def make_transfer_section(runs: pd.DataFrame, metric: str = "accuracy") -> Section:
    """Returns the section with each method's mean backward and forward transfer in `metric`."""
    title, spec, sign = get_metric(metric)
    columns = {
        f"{direction}_transfer": (direction, f"+{spec}") for direction in ("backward", "forward")
    }
    means = runs.groupby("method", sort=False)[list(columns)].mean(skipna=False).reset_index()
    text = (
        f"Backward: a task's final {title}, less its {title} when it had just been learned. "
        f"Forward: its {title} just before it arrived, less the untrained model's. For a grouped "
        "method, both are taken at group ends."
    )
    text += " Signs are reversed, so that a positive transfer is a gain." * (sign < 0)
    return Section("Transfer", text, format_columns(means, METHOD_COLUMN | columns))
