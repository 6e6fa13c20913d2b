"""The `casper` command."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import tyro

from casper_jax.store.commands import AddFlags, GetFlags, ListFlags, RemoveFlags
from casper_jax.study.experiment import StorageExperiment
from continual_jax.runs.flags import parse_command
from continual_jax.runs.terminal import print_resource_estimate, print_table, run_command


@dataclasses.dataclass(frozen=True)
class RunFlags(StorageExperiment):
    """Train a head or a policy for each task, and compare ways to store them all.

    A setting left as None takes the dataset's default.
    """

    dry_run: bool = False
    """Print the number of networks to add and estimate memory and disk use, without training."""

    def execute(self) -> int:
        self.settings()
        # Imported here so that --help and a mistyped flag do not wait for JAX.
        from casper_jax.study.display import show
        from casper_jax.study.running import dry_run, run
        from continual_jax.runs.compilation import keep_compilations

        keep_compilations()
        if self.dry_run:
            pending_counts, *resource_estimates = dry_run(self)
            print_table(
                ["method", "networks to add"], [[m, f"{n:,}"] for m, n in pending_counts.items()]
            )
            print_resource_estimate(*resource_estimates)
            return 0
        results, run_directory = run(self)
        show(results)
        print(f"Tables, stores and the plot accuracy.png are in {run_directory}")
        return 0


@dataclasses.dataclass(frozen=True)
class InspectFlags:
    """Check a store, and show its networks and a breakdown of its size."""

    path: tyro.conf.Positional[Path]
    """A run directory, or a store's file."""

    def execute(self) -> int:
        from casper_jax.store.listing import inspect_path

        return int(not inspect_path(self.path))


@dataclasses.dataclass(frozen=True)
class ReportFlags:
    """Write a run's tables and plots as one HTML page, and its table as Markdown and LaTeX."""

    folder: tyro.conf.Positional[Path]
    """A run directory."""

    def execute(self) -> int:
        from casper_jax.study.reporting import report

        print(f"Wrote {report(self.folder)}, table.md and table.tex")
        return 0


@dataclasses.dataclass(frozen=True)
class WatchFlags:
    """Write a page that plays a policy read back from its store, in Brax's viewer."""

    folder: tyro.conf.Positional[Path]
    """A run directory of --data brax."""
    task: int = 0
    """The task's number, as in tasks.csv."""
    method: str | None = None
    """The method whose store is read. By default the first method."""
    seed: int = 0
    """The seed of that store."""

    def execute(self) -> int:
        from casper_jax.study.policy_viewer import write_policy_page
        from continual_jax.runs.compilation import keep_compilations

        keep_compilations()
        print(f"Open {write_policy_page(**vars(self))} in a browser")
        return 0


_COMMANDS = {"run": RunFlags, "inspect": InspectFlags, "report": ReportFlags, "watch": WatchFlags}
_COMMANDS |= {"add": AddFlags, "get": GetFlags, "list": ListFlags, "remove": RemoveFlags}


def main(args: Sequence[str] | None = None) -> int:
    """Runs the `casper` command with `args`, by default those of the process.

    Returns:
      The exit status: 0 on success, 1 if `inspect` finds a network beyond its tolerance, and 2 for
      invalid input.
    """

    def execute_command() -> int:
        flags = parse_command("casper", _COMMANDS, args)
        return flags.execute() if flags else 0

    return run_command("casper", execute_command)
