"""`casper report`: writes a run directory's tables and plot as one HTML page."""

from pathlib import Path

from casper_jax.study.display import SUMMARY_COLUMNS, format_policy_tables, format_summary_table
from casper_jax.study.plots import plot_accuracy
from casper_jax.study.results import StorageResults
from continual_jax.reports.formats import format_columns
from continual_jax.reports.page import Section, write_report
from continual_jax.runs.run_directory import read_manifest
from continual_jax.runs.tables import read_table

_MAX_LISTED_TASKS = 3


def report(folder: Path | str) -> Path:
    """Writes `report.html`, `table.md` and `table.tex` in a run directory.

    Args:
      folder: a run directory of `casper run`.

    Returns:
      The path of `report.html`.
    """
    folder = Path(folder)
    manifest = read_manifest(folder, "casper")
    results = StorageResults(*(read_table(folder, name) for name in StorageResults._fields))
    evaluated_on = manifest["settings"]["evaluate"]
    text = (
        f"Mean {evaluated_on} accuracy in percent of the task networks as trained, and as read "
        "back from the saved store. With several seeds, drops and bytes are the worst seed's."
    )
    if policies := format_policy_tables(results):
        text += " A policy's accuracy is its return, with a random one's at 0 and its own at 100."
    columns = SUMMARY_COLUMNS | {
        "beyond_tolerance": ("beyond tolerance", ".0f"),
        "seeds": ("seeds", "d"),
    }
    growth_text = "The networks stored so far, after each addition."
    sections = [
        Section("Results", text, format_summary_table(results.summary, columns)),
        Section(
            "As tasks accumulate", growth_text, figure=plot_accuracy(results, "", evaluated_on)
        ),
        *(
            Section(title, f"Means over the {evaluated_on} episodes.", table)
            for title, table in policies.items()
        ),
        _make_worst_tasks_section(results),
    ]
    return write_report(folder, f"Casper: {folder.resolve().name}", sections, manifest)


def _make_worst_tasks_section(results: StorageResults) -> Section:
    """Returns the section that lists each method's tasks with the largest accuracy drop."""
    tasks = results.tasks.assign(drop=lambda t: t["accuracy_trained"] - t["accuracy_final"])
    largest_drops = tasks.groupby("method", sort=False)["drop"].nlargest(_MAX_LISTED_TASKS)
    worst_rows = tasks.loc[largest_drops[largest_drops > 0].index.get_level_values(-1)]
    columns = {name: (name, "") for name in ("method", "seed", "task")} | {
        "accuracy_trained": ("trained", ".2f"),
        "accuracy_final": ("final", ".2f"),
        "output_error": ("output error", ".3f"),
        "task_name": ("name", ""),
    }
    title = "Tasks that lost most"
    if worst_rows.empty:
        return Section(title, "No task lost any accuracy.")
    text = f"Up to {_MAX_LISTED_TASKS} for each method. tasks.csv has them all."
    return Section(title, text, format_columns(worst_rows, columns))
