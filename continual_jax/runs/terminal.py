"""Terminal output of both commands: progress bars, tables and one-line errors."""

import contextlib
import gc
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

from rich import box
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from continual_jax.errors import UserError
from continual_jax.runs.locks import Terminated

_LOG_INTERVAL_SECONDS = 30
_GC_THRESHOLD = 20_000


def run_command(program: str, command: Callable[[], int]) -> int:
    """Calls `command` and returns its exit status.

    A `UserError`, an `OSError`, Ctrl-C or SIGTERM is reported in one line, prefixed by `program`.
    """
    # At the default threshold, garbage collection of imported objects takes 10% of a short run.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        return command()
    except (UserError, OSError, KeyboardInterrupt) as error:
        return _report_failure(program, error)


def _report_failure(program: str, error: BaseException) -> int:
    """Prints `error` and returns exit status 2. After an interrupt, re-raises its signal."""
    is_interrupt = isinstance(error, KeyboardInterrupt)
    cause = "stopped; run the same command again to resume" if is_interrupt else error
    print(f"{program}: {cause}", file=sys.stderr)
    if is_interrupt:
        sys.stdout.flush()
        # A normal exit would wait for running worker threads, and would not stop a shell loop.
        signal_number = signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)
    return 2


@contextlib.contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar on standard error, and yields a function that advances it.

    If standard error is not a terminal, a line is printed every 30 seconds instead.

    Args:
      description: the bar's label.
      total: the number of steps. With 0, nothing is shown.
    """
    console = Console(stderr=True)
    progress_bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("left"),
        console=console,
        speed_estimate_period=600,
        disable=total == 0,
    )
    task_id = progress_bar.add_task(description, total=total)
    last_log_time = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal last_log_time
        progress_bar.advance(task_id, amount)
        task = progress_bar.tasks[0]
        is_log_due = time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
        if is_log_due and not console.is_terminal and task.time_remaining:
            time_remaining = timedelta(seconds=task.time_remaining)
            print(
                f"{description} {task.completed:.0f}/{total}, {time_remaining} left",
                file=sys.stderr,
            )
            last_log_time = time.monotonic()

    with progress_bar:
        yield advance


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints `rows` under `header`, untruncated. Only the first column is left-aligned."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=10_000).print(table)


def print_resource_estimate(memory_bytes: int, disk_bytes: int) -> None:
    """Prints a dry run's estimates of peak memory and additional disk space, in MB."""
    print(f"Memory of this process: about {memory_bytes / 1e6:,.0f} MB")
    print(f"More disk: about {disk_bytes / 1e6:,.0f} MB")
