"""Runs an experiment, and writes its run directory."""

import contextlib
import logging
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

import jax

from continual_jax.runs import user_code
from continual_jax.runs.run_directory import build_manifest, open_run
from htcl_jax.methods.method import Method
from htcl_jax.study import config, model_index
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.results import Results
from htcl_jax.study.setup import PreparedExperiment, prepare_experiment
from htcl_jax.sweeping import hosts
from htcl_jax.sweeping.estimate import Estimate
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.sweep import Sweep

_NETWORK_FLAGS = ("model", "hidden", "augment", "epochs", "batch_size", "optimizer", "weight_decay")


def run(experiment: Experiment, progress: bool = True) -> tuple[Results, Path]:
    """Runs or resumes an experiment, as `htcl run` does.

    Unless `experiment.only` is set, the methods already saved in `experiment.out` are also run, on
    this experiment's seeds and orders, and appear in the written tables.

    Args:
      experiment: the settings.
      progress: whether to show a progress bar.

    Returns:
      The results of `experiment.methods`, and the run directory.
    """
    from htcl_jax.reports.plots import plot_orders

    requested_methods, experiment = list(experiment.methods), config.add_saved_methods(experiment)
    with (
        hosts.init_distributed()
        if experiment.distributed
        else contextlib.nullcontext() as process_group
    ):
        prepared, sweep = _make_sweep(experiment)
        directory, settings = prepared.directory, prepared.settings
        if process_group and not process_group.is_primary:
            return sweep.run(team=process_group, settings=settings).select_methods(
                requested_methods
            ), directory
        title = f"{experiment.title}, {experiment.scenario}-incremental"
        with open_run(
            directory, "htcl", settings, {m.name: m.describe() for m in prepared.methods}
        ):
            config.save_experiment(experiment, directory / config.STUDY_FILE)
            model_index.add_runs(experiment, prepared, sweep, title)
            journal = Journal(directory)
            results = sweep.run(journal, progress, process_group, settings)
            if prepared.total_order_count:
                _set_total_order_count(results, prepared.total_order_count, len(prepared.orders))
            model_index.add_prediction_checks(prepared, sweep.plan, journal)
            figure = plot_orders(results.summary, results.runs, title, experiment.evaluate)
            experiment.write(directory, results.tables(), figure)
    return results.select_methods(requested_methods), directory


def dry_run(experiment: Experiment) -> Estimate:
    """Estimates the trainings, memory and disk space that `run` needs in a single process.

    It trains nothing and writes no run directory.
    """
    prepared, sweep = _make_sweep(config.add_saved_methods(experiment))
    build_manifest(prepared.directory, "htcl", prepared.settings, {})
    return sweep.estimate(Journal(prepared.directory))


def _make_sweep(experiment: Experiment) -> tuple[PreparedExperiment, Sweep]:
    """Loads the data and builds the methods, and returns them with their sweep."""
    with futures.ThreadPoolExecutor(1) as background:
        background.submit(jax.devices)  # An accelerator starts up while the data loads.
        prepared = prepare_experiment(experiment)
    resource_limits = (experiment.devices, experiment.lanes, experiment.keep_mb)
    sweep_axes = (prepared.methods, prepared.orders, experiment.seeds)
    sweep = Sweep(
        prepared.stream, *sweep_axes, *resource_limits, experiment.metric, experiment.anytime
    )
    _warn_of_unused_flags(experiment, prepared.methods)
    return prepared, sweep


def _set_total_order_count(results: Results, total_count: int, sampled_count: int) -> None:
    """Sets the summary's `orders` to `total_count`, and logs that only a sample was run."""
    if total_count < 2**63:  # The column is int64.
        results.summary["orders"] = total_count
    logging.getLogger(__name__).warning(
        "note: the final scores are those of every order; forgetting and the tables by step are "
        "from %d random ones",
        sampled_count,
    )


def _warn_of_unused_flags(experiment: Experiment, methods: Sequence[Method]) -> None:
    """Logs a warning for each training flag set in `experiment` that none of `methods` uses."""
    used_flags = {name for method in methods for name in method.settings}
    if all(method.settings.get("optimizer") != "sgd" for method in methods):
        used_flags.discard("momentum")
    is_user_optimizer = experiment.optimizer is not None and user_code.is_user_defined(
        experiment.optimizer
    )
    if is_user_optimizer and not callable(
        user_code.resolve_object("optimizer", experiment.optimizer)
    ):
        used_flags.discard("lr")
    if any(method.state_shapes.weights.params for method in methods):
        used_flags |= set(_NETWORK_FLAGS)
    for name in ("buffer", "replay_batch", "momentum", "lr", "schedule", *_NETWORK_FLAGS):
        if getattr(experiment, name) is not None and name not in used_flags:
            flag = name.replace("_", "-")
            logging.getLogger(__name__).warning("note: none of these methods uses --%s", flag)
