"""Prints a sweep's results in the terminal."""

import sys

import pandas as pd

from continual_jax.runs.terminal import print_resource_estimate, print_table
from htcl_jax.reports.summary import (
    format_comparison_table,
    format_order_free_note,
    format_search_table,
    format_summary_table,
)
from htcl_jax.study.class_orders import ClassOrderResults
from htcl_jax.study.comparison import Comparison
from htcl_jax.study.results import Results
from htcl_jax.study.scores import METRICS
from htcl_jax.study.tuning import TuningResult
from htcl_jax.sweeping.estimate import Estimate

_COLUMNS = {
    "method": ("method", ""),
    "accuracy": ("accuracy", ".2f"),
    "order_std": ("order\nstd", ".2f"),
    "forgetting": ("forgetting", ".2f"),
    "forgetting_at_groups": ("…at\ngroups", ".2f"),
    "learning_accuracy": ("when\nlearned", ".2f"),
    "orders": ("orders", "d"),
    "seeds": ("seeds", "d"),
    "carried_bytes": ("carried\nbytes", ",d"),
    "trainings": ("trainings", "d"),
    "seconds": ("seconds", ".1f"),
}
_MAX_LISTED_FAILURES = 3


def show(results: Results | ClassOrderResults) -> None:
    """Prints the summary of `results` and any retried merges, and diverged runs to stderr."""
    table = format_summary_table(results.summary, _COLUMNS)
    table["method"] += [*("*" * bool(count) for count in results.summary["diverged"]), ""]
    print_table(table.columns.tolist(), table.to_numpy().tolist())
    if note := format_order_free_note(results.summary):
        print(note)
    by_method = results.merges.groupby("method", sort=False) if isinstance(results, Results) else ()
    for method, merges in by_method:
        if retried_count := (merges["retries"] > 0).sum():
            print(f"{method}: {retried_count} of {len(merges)} merges were retried with a larger λ")
    for method, failures in results.failures.groupby("method", sort=False):
        heading = (
            f"* {method}: {len(failures)} diverged, so it has no mean (failures.csv, runs.csv)"
        )
        print(heading, file=sys.stderr)
        for _, seed, order, cause, *_ in failures.head(_MAX_LISTED_FAILURES).itertuples(
            index=False
        ):
            print(
                f"  {method}, seed {seed}, order {order}: non-finite loss while {cause}",
                file=sys.stderr,
            )


def show_search(table: pd.DataFrame) -> None:
    """Prints the result of `search_orders`."""
    text = format_search_table(table)
    print_table(text.columns.tolist(), text.to_numpy().tolist())
    print("Scores are on fresh seeds, with 95% intervals.")


def show_trials(tuned: TuningResult) -> None:
    """Prints each method's best setting from `tune`, and any values on the grid's boundary."""
    for method, winner in tuned.winners.items():
        method_trials = tuned.trials[tuned.trials["method"] == method]
        if method_trials.empty:
            print(f"{method} has a single setting, so it runs as {winner}")
            continue
        best_trial = method_trials[method_trials["winner"]].iloc[0]
        metric = METRICS[method_trials["metric"].iloc[0]]
        run_counts = method_trials.groupby("setting")["runs"].max()
        print(
            f"{method}: of {len(run_counts)} settings in {run_counts.sum()} runs, "
            f"{winner} is best, "
            f"with a validation {metric.title} of {best_trial['score']:{metric.spec}}"
        )
        if best_trial["edge"]:
            print(f"  It lies at the edge of the grid, so widen that: {best_trial['edge']} tried")


def show_comparison(comparison: Comparison) -> None:
    """Prints the result of `compare`: the methods' scores, and then the settings that differ."""
    for table in (format_comparison_table(comparison), comparison.settings):
        if len(table):
            print_table(table.columns.tolist(), table.to_numpy().tolist())
            print()
    print("Differences have 95% intervals." + " No setting differs." * comparison.settings.empty)


def show_estimate(estimate: Estimate) -> None:
    """Prints the trainings, workers, memory and disk space that a sweep would need."""
    rows = [[name, *(f"{n:,}" for n in counts)] for name, *counts in estimate.trainings.to_numpy()]
    print_table(["method", "trainings,\norders apart", "with\nsharing", "left"], rows)
    print(f"Trainings left, with those that methods share counted once: {estimate.left:,}")
    print(f"Workers: {estimate.workers}, each with {estimate.lanes} under vmap")
    print(f"Memory of each worker's trainings: about {estimate.worker_bytes / 1e6:,.0f} MB")
    print_resource_estimate(estimate.memory_bytes, estimate.disk_bytes)
