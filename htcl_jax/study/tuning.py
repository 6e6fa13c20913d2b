"""`htcl tune`: successive halving on validation data, then a test run of each best setting."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.errors import UserError, require, require_known
from continual_jax.runs.run_directory import (
    MANIFEST_FILE,
    TUNING,
    build_manifest,
    open_run,
    read_manifest,
    require_run_directory,
)
from continual_jax.runs.tables import read_table, write_tables
from htcl_jax.methods.method import Method
from htcl_jax.methods.parsing import find_learner
from htcl_jax.study import config, grids, setup
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.results import Results
from htcl_jax.study.running import run
from htcl_jax.study.scores import METRICS
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.sweep import Sweep

MAX_GRID_SIZE = 1000
_TRIAL_COLUMNS = ["method", "setting", "round", "runs", "metric", "score", "winner", "edge"]

Candidates = dict[str, dict[Method, dict[str, str]]]  # By method name, each candidate's options.


class TuningResult(NamedTuple):
    """The result of `tune`.

    Attributes:
      winners: for each method, the name of its best setting, which is its row in `results`.
      trials: each setting's validation `score` in each `round` that it reached. For a winner,
        `edge` lists the values that are on the boundary of the grid.
      results: the results of the winners on all orders and seeds.
      folder: the run directory.
    """

    winners: dict[str, str]
    trials: pd.DataFrame
    results: Results
    folder: Path


def tune(
    experiment: Experiment,
    grid: Mapping[str, Sequence[Any]] | Sequence[str] = (),
    progress: bool = True,
) -> TuningResult:
    """Selects each method's options by `experiment.metric`, and runs the best settings.

    Every setting is run in the first round, and the best third get more runs in the second. Each
    method has the same run budget as the method with the largest grid. No test data is loaded until
    the winners are saved.

    Args:
      experiment: the settings. An option that is set in a method's name is not tuned.
      grid: values for options, as in `{"lr": [0.01, 0.1]}`. Each method uses the options that it
        has. By default each method gets twelve settings around its defaults.
      progress: whether to show progress bars.

    Returns:
      The best settings, the table of trials, and the results of the final run.
    """
    require(not experiment.distributed, "tune runs in one process: leave out --distributed")
    parsed_grid = grids.parse_grid(grid)
    prepared = setup.prepare_experiment(dataclasses.replace(experiment, evaluate="validation"))
    directory = Path(experiment.out or f"{prepared.directory}-tuned")
    _require_compatible_directory(directory, prepared.settings | {"evaluate": experiment.evaluate})
    sweep_options = (experiment.devices, experiment.lanes, 0, experiment.metric)
    Sweep(prepared.stream, prepared.methods, prepared.orders, experiment.seeds, *sweep_options)
    candidates = _make_candidates(experiment, prepared, parsed_grid)

    tuning_directory = directory / TUNING
    previous_trials = (
        read_table(tuning_directory, "trials")
        if (tuning_directory / "trials.csv").exists()
        else None
    )
    descriptions = {
        m.name: m.describe() for method_candidates in candidates.values() for m in method_candidates
    }
    with open_run(tuning_directory, TUNING, prepared.settings, descriptions):
        grid_arguments = [f"{name}={','.join(texts)}" for name, texts in parsed_grid.items()]
        config.save_experiment(
            experiment, tuning_directory / config.STUDY_FILE, grid=grid_arguments
        )
        trials = _run_trials(experiment, prepared, candidates, Journal(tuning_directory), progress)
        other_method_trials = (
            []
            if previous_trials is None
            else [previous_trials[~previous_trials["method"].isin(candidates)]]
        )
        write_tables(
            tuning_directory, {"trials": pd.concat([*filter(len, other_method_trials), trials])}
        )
    best_settings = dict(trials.loc[trials["winner"], ["method", "setting"]].to_numpy())
    for name, method_candidates in candidates.items():
        require(
            name in best_settings or len(method_candidates) == 1,
            f"every setting of {name} diverged: see {tuning_directory}",
        )
    winners = {
        name: best_settings.get(name, next(iter(method_candidates)).name)
        for name, method_candidates in candidates.items()
    }

    # In the saved method list, a winner replaces its method or that method's previous winner.
    previous_winners: Any = (
        []
        if previous_trials is None
        else previous_trials.loc[previous_trials["winner"], ["method", "setting"]].values
    )
    replacements = winners | {
        setting: winners[name] for name, setting in previous_winners if name in winners
    }
    study = config.add_saved_methods(dataclasses.replace(experiment, out=directory))
    method_names = tuple(dict.fromkeys(replacements.get(name, name) for name in study.methods))
    results, _ = run(dataclasses.replace(study, methods=method_names, only=True), progress)
    return TuningResult(winners, trials, results, directory)


def _require_compatible_directory(directory: Path, settings: Mapping[str, Any]) -> None:
    """Raises `UserError` before tuning if the final run would reject `directory`.

    The data hash is not checked, because that would load the test data.
    """
    require_run_directory(directory)
    if (directory / MANIFEST_FILE).exists():
        saved_settings = read_manifest(directory, "htcl")["settings"]
        build_manifest(
            directory, "htcl", {**settings, "data_hash": saved_settings["data_hash"]}, {}
        )


def _make_candidates(
    experiment: Experiment, prepared: setup.PreparedExperiment, user_grid: grids.Grid
) -> Candidates:
    """Builds each method's candidates from `user_grid`, or if that is empty its default grid."""
    flags = [name for name, value in vars(experiment).items() if value is not None]
    tunable_options = {method: grids.get_tunable_options(method) for method in prepared.methods}
    for name in user_grid:
        require_known("--grid option", name, sorted(set().union(*tunable_options.values())))
        require(name not in flags, f"--{name.replace('_', '-')} and --grid both set {name}")
    candidates: Candidates = {}
    for method, options in tunable_options.items():
        grid = {name: values for name, values in user_grid.items() if name in options}
        if not user_grid:
            entry = find_learner(method.settings["learner"], experiment.learners)
            grid = grids.make_default_grid(method, entry, flags)
        grid_size = math.prod(map(len, grid.values()))
        require(
            grid_size <= MAX_GRID_SIZE,
            f"{method.name} has {grid_size:,} settings: try {MAX_GRID_SIZE:,} at most",
        )
        method_candidates = candidates[method.name] = {}
        for setting_name, point in grids.expand_grid(method, grid).items():
            # A default grid may exceed an option's valid range, so its invalid points are skipped.
            with contextlib.suppress(*(() if user_grid else (UserError,))):
                candidate = setup.build_method(
                    experiment, setting_name, prepared.network, prepared.stream
                )
                method_candidates[candidate] = point
    return candidates


def _run_trials(
    experiment: Experiment,
    prepared: setup.PreparedExperiment,
    candidates: Candidates,
    journal: Journal,
    progress: bool,
) -> pd.DataFrame:
    """Runs both rounds of successive halving, and returns the table of trials."""
    metric, sign = experiment.metric, METRICS[experiment.metric].sign
    order_indices = np.random.RandomState(0).permutation(len(prepared.orders))
    orders, executors = [prepared.orders[index] for index in order_indices], []

    def score_methods(methods: list[Method], max_run_count: int) -> dict[str, tuple[int, float]]:
        """Returns each method's run count and mean score over at most `max_run_count` runs."""
        orders_and_seeds = (
            orders[:max_run_count],
            experiment.seeds[: max(1, max_run_count // len(orders))],
        )
        distinct_methods = list({method.name: method for method in methods}.values())
        sweep = Sweep(
            prepared.stream,
            distinct_methods,
            *orders_and_seeds,
            experiment.devices,
            experiment.lanes,
            0,
        )
        executors.append(sweep.executor)
        sweep.executor = executors[0]  # Reuse the first executor's compiled programs.
        summary = sweep.run(journal, progress).summary.set_index("method")[metric]
        return {m.name: (math.prod(map(len, orders_and_seeds)), summary[m.name]) for m in methods}

    survivors = {
        name: list(method_candidates)
        for name, method_candidates in candidates.items()
        if len(method_candidates) > 1
    }
    max_grid_size, rows = max(map(len, candidates.values())), []
    for round_number in (1, 2):
        runs = {
            name: _allocate_runs(len(candidates[name]), max_grid_size)[round_number - 1]
            for name in survivors
        }
        methods_by_run_count = collections.defaultdict[Any, list[Any]](list)
        for name, methods in survivors.items():
            methods_by_run_count[runs[name]] += methods
        scores = {
            run_count: score_methods(methods, run_count)
            for run_count, methods in methods_by_run_count.items()
            if methods
        }
        for name, methods in survivors.items():
            method_scores = {m: scores[runs[name]][m.name] for m in methods}
            finite_methods = [m for m in methods if not math.isnan(method_scores[m][1])]
            ranked_methods = sorted(
                finite_methods,
                key={m: -sign * method_scores[m][1] for m in finite_methods}.__getitem__,
            )
            survivors[name] = ranked_methods[: _count_survivors(len(methods))]
            for method, (run_count, value) in method_scores.items():
                is_winner = round_number == 2 and [method] == ranked_methods[:1]
                method_candidates = candidates[name]
                grid_points = list(method_candidates.values())
                edge = (
                    "; ".join(
                        grids.describe_boundary_values(method_candidates[method], grid_points)
                    )
                    * is_winner
                )
                rows.append(
                    (name, method.name, round_number, run_count, metric, value, is_winner, edge)
                )
    return pd.DataFrame(rows, columns=_TRIAL_COLUMNS).astype({"winner": bool})


def _count_survivors(grid_size: int) -> int:
    """Returns the number of settings that advance to the second round: a third, and at least 2."""
    return max(2, math.ceil(grid_size / 3))


def _allocate_runs(grid_size: int, max_grid_size: int) -> tuple[int, int]:
    """Returns the run count per setting in round 1, and the total per survivor after round 2.

    The sum over all settings is at most that of the largest grid, which gets one run per setting
    and three per survivor.

    >>> _allocate_runs(12, 12), _allocate_runs(3, 12)
    ((1, 3), (4, 8))
    """
    first_round_runs = max_grid_size // grid_size
    budget = max_grid_size + 2 * _count_survivors(max_grid_size)
    extra_runs = (budget - first_round_runs * grid_size) // _count_survivors(grid_size)
    return first_round_runs, first_round_runs + extra_runs
