"""The `htcl` command."""

import dataclasses
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tyro

from continual_jax.errors import require
from continual_jax.runs.flags import parse_flags
from continual_jax.runs.terminal import run_command
from htcl_jax.study.experiment import Experiment


@dataclasses.dataclass(frozen=True)
class _StudyFlags(Experiment):
    config: Path | None = None
    """A TOML file of flags, such as a run directory's study.toml. Other flags override it."""


@dataclasses.dataclass(frozen=True)
class Run(_StudyFlags):
    """Train methods on many task orders, and compare them.

    A setting left as None takes that of the study in --out, or else the dataset's default.
    """

    dry_run: bool = False
    """Print the trainings needed and estimate memory and disk, with no training."""
    class_orders: int | None = None
    """Run this many random class orders, which decide the classes that share a task."""


@dataclasses.dataclass(frozen=True)
class Search(_StudyFlags):
    """Find each method's best and worst task order, and confirm them on fresh seeds."""

    budget: int | None = None
    """The maximum number of task trainings for each method, including the confirmation."""
    class_orders: bool = False
    """Search the orders of the classes, and so also which of them share a task."""


@dataclasses.dataclass(frozen=True)
class Tune(_StudyFlags):
    """Choose each method's options on validation data, and run the winners on the test set."""

    grid: tuple[str, ...] = dataclasses.field(default=(), metadata={"repeats": True})
    """Each is OPTION=VALUE,VALUE, as in lr=0.01,0.1. By default each learner has its own."""


@dataclasses.dataclass(frozen=True)
class Compare:
    """Compare the methods of several run directories, and list the settings that differ."""

    folders: tyro.conf.Positional[tuple[Path, ...]] = ()
    """Two or more run directories. The others are compared with the first."""
    baseline: str | None = None
    """The first directory's method to compare with. By default the method of the same name."""
    metric: str | None = None
    """The metric to compare. By default the first study's metric."""
    out: Path | None = None
    """A directory in which to write the comparison as a page, Markdown and LaTeX."""


@dataclasses.dataclass(frozen=True)
class Report:
    """Write a run's statistics and plots as one HTML page, and its table as Markdown and LaTeX."""

    folder: tyro.conf.Positional[Path]
    """A run directory."""
    baseline: str | None = None
    """The method that the others are compared with. By default the first."""
    metric: str | None = None
    """The metric to report, such as macro_f1. By default the study's."""


def main(args: Sequence[str] | None = None) -> int:
    """Runs `htcl` with `args`. Returns the exit status: 2 for bad input, 1 if any run diverged."""
    commands = {"run": Run, "tune": Tune, "search": Search, "report": Report, "compare": Compare}
    handlers: dict[type, Callable[[dict[str, Any]], int]] = {
        Run: _execute_run,
        Tune: _execute_tune,
        Search: _execute_search,
        Report: _execute_report,
        Compare: _execute_compare,
    }

    def dispatch_command() -> int:
        parsed_command = parse_flags("htcl", commands, args)
        return handlers[parsed_command[0]](parsed_command[1]) if parsed_command else 0

    return run_command("htcl", dispatch_command)


# Each command imports what it needs, so that --help does not wait for JAX.


def _resolve_experiment(
    flags: dict[str, Any], command: type, *command_flag_names: str
) -> tuple[Experiment, list[Any]]:
    """Merges the run directory's saved study, the config file and `flags`, in rising priority.

    Returns:
      The experiment, and the value or None for each of `command_flag_names`, which are the flags
      of `command` that `Experiment` lacks.
    """
    from continual_jax.runs.compilation import keep_compilations
    from continual_jax.runs.run_directory import TUNING
    from htcl_jax.study import config

    keep_compilations()
    layers = [config.read_config(flags.pop("config"), command) if "config" in flags else {}, flags]
    if output_directory := (layers[0] | flags).get("out"):
        saved_settings = config.load_saved_settings(output_directory)
        if command is Tune and (
            tuning_settings := config.load_saved_settings(output_directory / TUNING, Tune)
        ):
            # The saved study lists the tuned methods, so restore the untuned ones. The saved grid
            # is dropped if the user passes other methods, to which it may not apply.
            saved_settings = (saved_settings or tuning_settings) | {
                "methods": tuning_settings["methods"]
            }
            saved_settings["grid"] = (
                () if "methods" in layers[0] | flags else tuning_settings.get("grid", ())
            )
        require(
            saved_settings or not (output_directory / TUNING).exists(),
            f"{output_directory} holds a tuning that has not finished: "
            "resume it with htcl tune --out",
        )
        if command is Search:  # A search chooses its orders and seeds itself.
            saved_settings = {
                k: v for k, v in saved_settings.items() if k not in ("orders", "order", "seeds")
            }
        layers.insert(0, saved_settings)
    values = [
        [None, *(layer.pop(name) for layer in layers if name in layer)][-1]
        for name in command_flag_names
    ]
    return config.merge_settings(*layers), values


def _execute_run(flags: dict[str, Any]) -> int:
    from htcl_jax.reports.terminal import show, show_estimate
    from htcl_jax.study.class_orders import sweep_class_orders
    from htcl_jax.study.config import add_saved_methods
    from htcl_jax.study.running import dry_run, run

    experiment, (is_dry_run, class_orders) = _resolve_experiment(
        flags, Run, "dry_run", "class_orders"
    )
    if class_orders is not None:
        require(not is_dry_run, "--dry-run counts one class order: leave out --class-orders")
        show(results := sweep_class_orders(experiment, class_orders))
        print(
            f"The tables are in {results.output_directory}, and each class order's run directory "
            "below it"
        )
        return int(len(results.failures) > 0)
    experiment = dataclasses.replace(add_saved_methods(experiment), only=True)
    if is_dry_run:
        show_estimate(dry_run(experiment))
        return 0
    return _print_results(*run(experiment))


def _execute_tune(flags: dict[str, Any]) -> int:
    from htcl_jax.reports.terminal import show_trials
    from htcl_jax.study.tuning import tune

    experiment, (grid,) = _resolve_experiment(flags, Tune, "grid")
    tuning = tune(experiment, grid or ())
    show_trials(tuning)
    print(f"Every trial is in {tuning.folder / 'tuning' / 'trials.csv'}\n")
    return _print_results(tuning.results, tuning.folder)


def _execute_search(flags: dict[str, Any]) -> int:
    from htcl_jax.reports.terminal import show_search
    from htcl_jax.study.order_search import get_search_directory, search_experiment

    experiment, (budget, class_orders) = _resolve_experiment(
        flags, Search, "budget", "class_orders"
    )
    require(budget is not None, "give --budget, the maximum number of task trainings per method")
    table = search_experiment(experiment, budget, bool(class_orders))
    show_search(table)
    print(f"The table is {get_search_directory(experiment) / 'search.csv'}")
    return int(table["difference"].hasnans)


def _print_results(results: Any, directory: Path) -> int:
    """Prints `results` on the primary process. Returns the exit status: 1 if any run diverged."""
    import jax

    from htcl_jax.reports.terminal import show

    if jax.process_index() == 0:
        show(results)
        print(f"Tables, checkpoints and the plot accuracy.png are in {directory}")
        print(f"For intervals and more plots: htcl report {shlex.quote(str(directory))}")
    return int(len(results.failures) > 0)


def _execute_report(flags: dict[str, Any]) -> int:
    from htcl_jax.reports.page import report

    print(f"Wrote {report(**flags)}, with its table as table.md and table.tex, and figures/*.pdf")
    return 0


def _execute_compare(flags: dict[str, Any]) -> int:
    from htcl_jax.reports.terminal import show_comparison
    from htcl_jax.study.comparison import compare

    arguments = Compare(**flags)
    comparison = compare(arguments.folders, arguments.metric, arguments.baseline)
    show_comparison(comparison)
    if arguments.out:
        from htcl_jax.reports.page import report_comparison

        print(f"Wrote {report_comparison(comparison, arguments.out)}, table.md and table.tex")
    return 0
