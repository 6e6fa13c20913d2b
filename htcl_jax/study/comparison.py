"""`htcl compare`: compares the methods of several run directories."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.data.choice import USER_DATA
from continual_jax.errors import require, require_known
from continual_jax.runs.run_directory import compute_digest
from htcl_jax import statistics
from htcl_jax.methods.parsing import split_method
from htcl_jax.study.restoring import RunFolder

_RUN_KEY_COLUMNS = ["seed", "order"]


class Comparison(NamedTuple):
    """The result of `compare`.

    Attributes:
      table: a row for each method of each directory. Rows of directories after the first also have
        `against` (the baseline in the first directory), the `difference` from it with its 95%
        interval, `paired` (the number of paired runs), and a `verdict`.
      settings: a row for each setting that differs, with a column for each directory.
      metric: the metric of the columns `score`, `std`, `order_std` and `difference`.
    """

    table: pd.DataFrame
    settings: pd.DataFrame
    metric: str


def compare(
    folders: Sequence[Path | str], metric: str | None = None, baseline: str | None = None
) -> Comparison:
    """Compares each method of the later run directories with a baseline from the first.

    If two directories have the same data, runs with the same seed and order are paired.

    Args:
      folders: at least two distinct run directories.
      metric: the metric to compare. By default that of the first directory.
      baseline: a method of the first directory. By default the method with the same name, else one
        that differs only in its options, else the first method.

    Returns:
      The scores, the differences with 95% intervals, and the settings that differ.
    """
    require(len(folders) > 1, f"compare needs at least two run directories, got {len(folders)}")
    require(
        len({Path(f).resolve() for f in folders}) == len(folders),
        f"a directory is given twice in {list(map(str, folders))}",
    )
    runs_by_directory = {str(directory): RunFolder(directory) for directory in folders}
    baseline_run, rows = next(iter(runs_by_directory.values())), []
    metric = baseline_run.resolve_metric(metric or baseline_run.metric)
    baseline_names = baseline_run.summary["method"].tolist()
    require_known("baseline", baseline or baseline_names[0], baseline_names)
    for name, run in runs_by_directory.items():
        summary = run.judged_by(metric)
        for row in summary.to_dict("records"):
            method, method_runs = row["method"], _get_method_runs(run, row["method"])
            output_row = {
                "folder": name,
                "method": method,
                "score": method_runs[metric].mean(skipna=False),
            }
            output_row |= {key: row[key] for key in ("std", "order_std", "orders", "seeds")}
            if run is not baseline_run:
                matches = [m for m in baseline_names if m == method] or [
                    m for m in baseline_names if _strip_options(m) == _strip_options(method)
                ]
                baseline_method = baseline or (matches or baseline_names)[0]
                output_row |= {"against": baseline_method} | _estimate_difference(
                    run, method, baseline_run, baseline_method, metric
                )
            rows.append(output_row)
    return Comparison(pd.DataFrame(rows), _tabulate_differing_settings(runs_by_directory), metric)


def _get_method_runs(run: RunFolder, method: str) -> pd.DataFrame:
    """Returns the rows of `run.every_run` for `method`, including diverged runs."""
    return run.every_run[run.every_run["method"] == method]


def _strip_options(method: str) -> list[str]:
    """Returns the learner and wrapper names in `method`, without their options."""
    return [part.partition(":")[0] for part in split_method(method)]


def _has_same_data(run: RunFolder, other_run: RunFolder) -> bool:
    """Returns whether both runs were evaluated on the same examples in the same tasks."""
    settings, other_settings = run.manifest["settings"], other_run.manifest["settings"]
    if run.has_user_functions or other_run.has_user_functions:
        return bool(settings["data_hash"] == other_settings["data_hash"])
    # Format 1 hashed data differently, so a named dataset is identified by its name.
    keys = ("evaluate", "data_hash" if settings["data"] == USER_DATA else "data")
    columns = ["task", "label", "evaluation"]
    return all(settings[k] == other_settings[k] for k in keys) and run.tasks[columns].equals(
        other_run.tasks[columns]
    )


def _estimate_difference(
    run: RunFolder, method: str, baseline_run: RunFolder, baseline: str, metric: str
) -> dict[str, Any]:
    """Returns the comparison columns for `method` in `run` minus `baseline` in `baseline_run`.

    The estimate is paired if the data is the same and some seed and order are in both runs.
    """
    method_runs = _get_method_runs(run, method)
    baseline_runs = _get_method_runs(baseline_run, baseline)
    if method_runs[metric].hasnans or baseline_runs[metric].hasnans:
        return {"paired": 0, "verdict": "no claim: some runs diverged"}
    common_keys = method_runs[_RUN_KEY_COLUMNS].merge(baseline_runs[_RUN_KEY_COLUMNS])
    if len(common_keys) and _has_same_data(run, baseline_run):
        paired_runs = [
            t.merge(common_keys).assign(method=n)
            for n, t in (("a", baseline_runs), ("b", method_runs))
        ]
        possible_order_count = max(baseline_run.possible_orders, run.possible_orders)
        folds = None
        if baseline_run.folds is not None and run.folds is not None:
            fold_sources = (("a", baseline_run.folds, baseline), ("b", run.folds, method))
            folds = pd.concat(
                [t[t["method"] == m].assign(method=name) for name, t, m in fold_sources]
            )
        comparison = statistics.compare(
            pd.concat(paired_runs), None, 0.95, metric, possible_order_count, folds
        )
        columns = ["difference", "difference_low", "difference_high", "verdict"]
        return {"paired": len(common_keys), **comparison.iloc[0][columns]}
    # Unpaired means are independent, so their errors add in quadrature.
    means = [
        statistics.mean_interval(
            table.pivot(index="seed", columns="order", values=metric).to_numpy(),
            source_run.possible_orders,
            evaluation_error=statistics.estimate_evaluation_error(
                table, source_run.folds, [name], metric
            ),
        )
        for table, source_run, name in (
            (method_runs, run, method),
            (baseline_runs, baseline_run, baseline),
        )
    ]
    difference = means[0].value - means[1].value
    half_width = math.hypot(*(m.high - m.value for m in means))
    verdict = statistics.get_verdict_words(metric)[difference < 0]
    verdict = verdict if abs(difference) > half_width else "no clear difference"
    verdict = statistics.ONE_SEED if np.isnan(half_width) else verdict
    cause = "no seed and order in common" if _has_same_data(run, baseline_run) else "other data"
    return {
        "paired": 0,
        "difference": difference,
        "difference_low": difference - half_width,
        "difference_high": difference + half_width,
        "verdict": f"{verdict} (unpaired: {cause})",
    }


def _tabulate_differing_settings(runs_by_directory: dict[str, RunFolder]) -> pd.DataFrame:
    """Returns a table of the settings, method options and library versions that differ.

    Options are compared only for methods that have the same name in every directory.
    """
    columns = {}
    for name, run in runs_by_directory.items():
        settings, runs = run.manifest["settings"], run.every_run
        values = settings | {"seeds": sorted(set(runs["seed"].tolist()))}
        orders = sorted(set(runs["order"]))
        values["orders"] = orders if len(orders) < 4 else len(orders)
        columns[name] = values | run.manifest["versions"][-1]
    differing_keys = {
        k
        for c in columns.values()
        for k in c
        if len({_format_setting(d.get(k)) for d in columns.values()}) > 1
    }
    for method in set.intersection(
        *(set(run.summary["method"]) for run in runs_by_directory.values())
    ):
        for name, run in runs_by_directory.items():
            options = run.manifest["methods"][method].items()
            columns[name] |= {f"{method}: {k}": v for k, v in options if k not in differing_keys}
    keys = sorted({key for values in columns.values() for key in values})
    table = pd.DataFrame(
        {n: [_format_setting(c.get(key)) for key in keys] for n, c in columns.items()}, keys
    )
    return table[table.nunique(axis=1) > 1].rename_axis("setting").reset_index()


def _format_setting(value: Any) -> str:
    """Formats a setting as a table cell. A list that contains dicts is shown as a short hash."""
    if isinstance(value, list):
        return (
            compute_digest(value)[:8]
            if any(isinstance(v, dict) for v in value)
            else " ".join(map(str, value))
        )
    return "-" if value is None else str(value)
