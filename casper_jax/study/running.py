"""Runs a storage experiment, and writes its run directory."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from casper_jax.baselines.store import BaselineStore
from casper_jax.hypernetworks.network import count_levels
from casper_jax.protocols import Suite
from casper_jax.rl.suite import PolicySuite
from casper_jax.rl.tasks import PPO_SETTINGS, TASKS
from casper_jax.store.cascade import Cascade
from casper_jax.study import results
from casper_jax.study.experiment import BRAX, StorageExperiment
from casper_jax.study.heads import Heads
from casper_jax.study.methods import StorageMethod, parse_methods
from casper_jax.study.results import StorageResults
from casper_jax.study.tasks import load_tasks
from casper_jax.study.trial import MonitorFn, Outcome, Trial
from continual_jax.data.labels import Label
from continual_jax.runs import versions
from continual_jax.runs.identity import hash_source
from continual_jax.runs.run_directory import (
    build_manifest,
    compute_digest,
    open_run,
    read_json,
    read_manifest,
)

_FITTING_COPY_COUNT = 8  # Copies of the networks and the root in memory during fitting.
_COMPILER_BYTES = 200_000_000


class _Plan(NamedTuple):
    """An experiment with its data loaded.

    `make_suite(head_settings, seed)` returns the task networks of one seed.
    """

    settings: dict[str, Any]
    directory: Path
    methods: dict[str, StorageMethod]
    task_names: Sequence[Label]
    make_suite: Callable[[Any, int], Suite]


class ResourceEstimate(NamedTuple):
    """The resources that the remainder of an experiment needs.

    Attributes:
      left: for each method, the number of networks still to add.
      memory_bytes: an approximate upper bound on memory.
      disk_bytes: an approximate upper bound on disk space.
    """

    left: dict[str, int]
    memory_bytes: int
    disk_bytes: int


def run(
    experiment: StorageExperiment, watch: MonitorFn = contextlib.nullcontext
) -> tuple[StorageResults, Path]:
    """Runs or resumes an experiment, as `casper run` does.

    Args:
      experiment: the settings.
      watch: returns a context manager that is entered around each addition. If it yields a dict,
        the items become columns of that addition's row in `additions`.

    Returns:
      The result tables, and the run directory.

    Examples:
      >>> import tempfile
      >>> with tempfile.TemporaryDirectory() as out:
      ...     results, _ = run(StorageExperiment(tasks=1, methods=("float32",), out=Path(out)))
      >>> results.summary["kept"].tolist()
      [100.0]
    """
    from casper_jax.study.plots import plot_accuracy

    settings, directory, methods, task_names, make_suite = plan = _make_plan(experiment)
    with open_run(directory, "casper", settings, _describe_methods(plan)):
        saved_methods = read_manifest(directory, "casper")["methods"]
        store_directories = {
            name: versions.activate_method_version(directory / "stores", name, saved_methods)
            for name in methods
        }
        outcomes = []
        for seed in experiment.seeds:
            suites = {m.head_settings: make_suite(m.head_settings, seed) for m in methods.values()}
            seed_outcomes: dict[str | None, Outcome] = {}
            for name in sorted(methods, key=lambda name: methods[name].budget_method is not None):
                method = methods[name]
                budget_outcome = seed_outcomes.get(methods[name].budget_method)
                budget = budget_outcome.stored_bytes if budget_outcome else 0
                trial = Trial(suites[method.head_settings], settings["batch"], watch)
                path = store_directories[name] / f"seed-{seed}{method.suffix}"
                seed_outcomes[name] = trial.run(name, method.open, path, budget)
            outcomes += [seed_outcomes[name] for name in methods]
        tables = results.tabulate_outcomes(outcomes, task_names)
        figure = plot_accuracy(tables, experiment.title, experiment.evaluate)
        experiment.write(directory, tables._asdict(), figure)
    return tables, directory


def dry_run(experiment: StorageExperiment) -> ResourceEstimate:
    """Estimates the additions, memory and disk space that `run` needs.

    It trains nothing and writes no run directory.

    >>> dry_run(StorageExperiment(tasks=3, methods=("auto", "int8"))).left
    {'auto': 3, 'int8': 3}
    """
    settings, directory, methods, task_names, make_suite = plan = _make_plan(experiment)
    saved_methods = build_manifest(directory, "casper", settings, _describe_methods(plan))[
        "methods"
    ]
    get_suite = functools.cache(make_suite)
    remaining_counts, peak_bytes = dict.fromkeys(methods, 0), 0
    disk_bytes: dict[Any, int] = {}
    for (name, method), seed in itertools.product(methods.items(), experiment.seeds):
        store_directory = versions.find_version_directory(directory / "stores", name, saved_methods)
        logs = (
            [read_json(log) for log in store_directory.glob(f"seed-{seed}.json")]
            if store_directory
            else []
        )
        if remaining_count := len(task_names) - sum(log[-1]["tasks"] for log in logs):
            context = get_suite(method.head_settings, seed).context
            raw_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(context.starts))
            store, root_bytes = method.open(context, None), 0
            if isinstance(store, Cascade) and store.settings.steps:
                level_count = count_levels(len(task_names), store.settings.fan_out)
                root_bytes = 4 * store.state._replace(levels=level_count).net.size
            store_bytes = max(raw_bytes + root_bytes // 2, store.stored_bytes)
            disk_bytes |= {(method.head_settings, seed): raw_bytes, (name, seed): store_bytes}
            remaining_counts[name] = remaining_counts[name] + remaining_count
            peak_bytes = max(peak_bytes, _FITTING_COPY_COUNT * (store_bytes + root_bytes))
    memory_bytes = psutil.Process().memory_info().rss + _COMPILER_BYTES + peak_bytes
    return ResourceEstimate(remaining_counts, memory_bytes, sum(disk_bytes.values()))


def _describe_methods(plan: _Plan) -> dict[str, Any]:
    """Returns each method's options and code hash, which identify its version in the manifest.

    With the run's settings and data, they determine the method's results.
    """
    methods, suite_class = plan.methods, PolicySuite if plan.settings["data"] == BRAX else Heads
    common_modules = (suite_class.__module__, Trial.__module__, BaselineStore.__module__)
    descriptions = {
        n: m.options | {"code": hash_source(m.module.__name__, *common_modules)}
        for n, m in methods.items()
    }
    budget_hashes = {
        n: {"size of": compute_digest(descriptions[m.budget_method])}
        for n, m in methods.items()
        if m.budget_method
    }
    return {name: options | budget_hashes.get(name, {}) for name, options in descriptions.items()}


def _make_plan(experiment: StorageExperiment) -> _Plan:
    """Validates `experiment`, loads its data and parses its methods."""
    settings, method_names = experiment.settings(), experiment.chosen_methods
    parse_methods(
        method_names, {"tasks": 1} | settings
    )  # Report invalid methods before loading data.
    tasks = None if settings["data"] == BRAX else load_tasks(settings, experiment)
    if tasks is None:
        settings |= {"data_hash": compute_digest(TASKS[: settings["tasks"]], PPO_SETTINGS)}
    else:
        chunk = min(max(tasks.train.x.shape[1], 32), 1024)
        settings.setdefault("casper", {"width": 64, "chunk": chunk})
        settings |= {"tasks": len(tasks.classes), "data_hash": tasks.data_hash}
    directory = experiment.folder(settings, "casper-")

    def make_suite(head_settings: Any, seed: int) -> Suite:
        return (
            Heads(directory, tasks, head_settings, seed)
            if tasks
            else PolicySuite(directory, settings, seed)
        )

    task_names = tasks.names if tasks else [task.name for task in TASKS[: settings["tasks"]]]
    return _Plan(settings, directory, parse_methods(method_names, settings), task_names, make_suite)
