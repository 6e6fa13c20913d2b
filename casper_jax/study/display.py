"""Formats a run's results as text tables."""

import pandas as pd

from casper_jax.study.results import StorageResults
from continual_jax.reports.formats import format_columns
from continual_jax.runs.terminal import print_table

SUMMARY_COLUMNS = {
    "method": ("method", ""),
    "accuracy_trained": ("trained", ".2f"),
    "accuracy_final": ("final", ".2f"),
    "kept": ("kept\n%", ".2f"),
    "worst_drop": ("worst\ndrop", ".2f"),
    "stored_bytes": ("stored\nbytes", ",.0f"),
    "raw_bytes": ("raw\nbytes", ",.0f"),
    "in_root": ("in\nroot", ".0f"),
    "levels": ("levels", ".0f"),
    "seconds": ("seconds", ".1f"),
}
_POLICY_COLUMNS = {
    "task_name": ("policy", ""),
    "speed": ("m/s", ".2f"),
    "steps": ("steps\nsurvived", ".0f"),
    "return": ("return", ".0f"),
    "random_return": ("if\nrandom", ".0f"),
    "idle_return": ("if\nidle", ".0f"),
    "recognised": ("recognised\n%", ".1f"),
}
_LOSS_COLUMNS = {
    "method": ("method", ""),
    "loss": ("% of normalised\nreturn lost", ".2f"),
    "loss_low": ("95% interval:\nfrom", ".2f"),
    "loss_high": ("to", ".2f"),
}


def format_policy_tables(results: StorageResults) -> dict[str, pd.DataFrame]:
    """Returns tables by title of the trained policies' scores and each method's loss of return.

    The result is empty for a run of classifiers.
    """
    if "loss" not in results.summary:
        return {}
    by_task = results.tasks.groupby(["task", "task_name"]).mean(numeric_only=True).reset_index()
    return {
        "The policies as trained": format_columns(by_task, _POLICY_COLUMNS),
        "Loss of normalised return": format_columns(results.summary, _LOSS_COLUMNS),
    }


def format_summary_table(
    summary: pd.DataFrame, columns: dict[str, tuple[str, str]]
) -> pd.DataFrame:
    """Formats `columns` of `summary`. For classifiers, adds a row with the majority accuracy."""
    majority_accuracy = summary.get("majority_accuracy")
    extra_rows = (
        []
        if majority_accuracy is None
        else [{"method": "(commonest class)", "accuracy_final": majority_accuracy[0]}]
    )
    return format_columns(summary, columns, extra_rows)


def show(results: StorageResults) -> None:
    """Prints the summary of `results`, and the methods whose networks exceed their tolerance."""
    for table in (
        *format_policy_tables(results).values(),
        format_summary_table(results.summary, SUMMARY_COLUMNS),
    ):
        print_table(table.columns.tolist(), table.to_numpy().tolist())
    for row in results.summary.to_dict("records"):
        if row["beyond_tolerance"] > 0:
            count_text = f"{row['beyond_tolerance']:.0f} of {row['tasks']} networks"
            print(f"{row['method']}: {count_text} are beyond their tolerance, as residuals are off")
