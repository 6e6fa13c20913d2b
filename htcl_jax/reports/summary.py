"""Formats a sweep's summary for the terminal, the plots and the report."""

import pandas as pd

from continual_jax.reports.formats import format_columns
from htcl_jax.study.comparison import Comparison
from htcl_jax.study.scores import METRICS, UserMetric, get_metric

_DIFFERENCE_COLUMNS = ["difference", "difference_low", "difference_high"]
_MEAN_COLUMNS = (*METRICS, "order_std", "forgetting", "forgetting_at_groups", "learning_accuracy")


def get_summary_metric(summary: pd.DataFrame) -> str:
    """Returns the metric that the `order_std` column of `summary` was computed from."""
    name = str(summary["metric"].iloc[0])
    if "lower_is_better" in summary:
        return UserMetric(name, -1 if summary["lower_is_better"].iloc[0] else 1)
    return name


def format_summary_table(
    summary: pd.DataFrame, columns: dict[str, tuple[str, str]]
) -> pd.DataFrame:
    """Formats `summary` as text, with a row for each method and one for the constant predictor.

    `columns` maps each column to its `(title, format spec)`. The summary's metric is inserted just
    before `order_std`.
    """
    metric, regression = get_summary_metric(summary), "mse" in summary
    output_columns = {"method": columns["method"]}
    for name in (*(m for m in ("mse", "r2", "accuracy") if m in summary and m != metric), metric):
        output_columns[name] = METRICS[name][:2]
    if regression:
        output_columns["accuracy"] = ("% explained", ".2f")
    output_columns["order_std"] = (columns["order_std"][0], get_metric(metric).spec)
    output_columns |= {
        name: column for name, column in columns.items() if name not in output_columns
    }
    constant_row = {
        "method": f"({get_constant_predictor_name(summary)})",
        "accuracy": summary["majority_accuracy"].iloc[0],
    }
    return format_columns(mask_invalid_statistics(summary), output_columns, [constant_row])


def format_comparison_table(comparison: Comparison) -> pd.DataFrame:
    """Formats `comparison.table` as text, with a row for each method of each run directory."""
    table, (title, spec, _) = comparison.table, get_metric(comparison.metric)
    table = table.reindex(columns=table.columns.union(_DIFFERENCE_COLUMNS, sort=False))
    table["score"] = format_mean_and_std(table["score"], table["std"], spec)
    table["difference"] = format_with_intervals(table, "difference", f"+{spec}")
    table["order_std"] = table["order_std"].mask(table["orders"] < 2)
    columns = {name: (name, "") for name in ("folder", "method")} | {"score": (title, "")}
    columns |= {"order_std": ("order std", spec), "against": ("against", "")}
    columns |= {"difference": ("difference", ""), "paired": ("paired runs", ".0f")}
    return format_columns(table, columns | {"verdict": ("verdict", "")})


def format_search_table(table: pd.DataFrame) -> pd.DataFrame:
    """Formats the table of `search_orders` as text."""
    metric = table.columns[3]
    title, spec, _ = get_metric(metric)
    intervals = {metric: format_with_intervals(table, metric, spec)}
    intervals["difference"] = format_with_intervals(table, "difference", f"+{spec}")
    columns = {name: (name, "") for name in ("method", "goal", "order")} | {metric: (title, "")}
    columns |= {"random": ("random orders", spec), "difference": ("difference", "")}
    columns |= {"trainings": ("trainings", "d"), "verdict": ("verdict", "")}
    return format_columns(table.assign(**intervals), columns)


def format_mean_and_std(means: pd.Series, stds: pd.Series, spec: str) -> list[str]:
    """Formats each pair as `mean ± std`. A NaN mean is shown as "-", and a NaN std is omitted."""
    return [
        "-" if pd.isna(mean) else f"{mean:{spec}}" + ("" if pd.isna(std) else f" ± {std:{spec}}")
        for mean, std in zip(means, stds, strict=True)
    ]


def format_with_intervals(table: pd.DataFrame, column: str, spec: str) -> list[str]:
    """Formats `column` as `value [low, high]`, with bounds from its `_low` and `_high` columns.

    A NaN value is shown as "-", and NaN bounds are omitted.
    """
    return [
        ("-" if pd.isna(value) else f"{value:{spec}}")
        + ("" if pd.isna(low) else f" [{low:{spec}}, {high:{spec}}]")
        for value, low, high in table[[column, f"{column}_low", f"{column}_high"]].to_numpy()
    ]


def format_order_free_note(summary: pd.DataFrame) -> str:
    """Returns a sentence that lists the order-free methods, or "" if there are none."""
    order_free_methods = (
        summary["method"][summary["order_free"]].tolist() if "order_free" in summary else []
    )
    note = "Every order ends in one state, so the order std is zero by construction, for "
    return note + ", ".join(order_free_methods) + "." if len(order_free_methods) else ""


def get_constant_predictor_name(summary: pd.DataFrame) -> str:
    """Returns the name of the constant prediction whose score is `majority_accuracy`."""
    return "mean target" if "mse" in summary else "commonest class"


def mask_invalid_statistics(summary: pd.DataFrame) -> pd.DataFrame:
    """Returns `summary` with NaN in place of misleading statistics.

    These are the means of a method with a diverged run, and the `order_std` of a single order
    unless the method is order-free.
    """
    means = {
        name: summary[name].mask(summary["diverged"] > 0)
        for name in _MEAN_COLUMNS
        if name in summary
    }
    means["order_std"] = means["order_std"].where(
        summary.get("order_free", False) | (summary["orders"] > 1)
    )
    return summary.assign(**means)
