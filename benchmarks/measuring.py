"""Runs a child process and measures it. Pinning it to cores needs Linux."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Usage(NamedTuple):
    """Wall and CPU seconds, peak memory in megabytes, and the last line of standard output."""

    wall: float
    cpu: float
    megabytes: float
    line: str


def measure_process(command: Sequence[Any], environment: Mapping[str, Any] = {}) -> Usage:
    """Runs `command` and returns its `Usage`. Raises RuntimeError with its stderr if it fails."""
    args, start_time = list(map(str, command)), time.perf_counter()
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        child = subprocess.Popen(args, stdout=stdout, stderr=stderr, env=variables)
        _, status, rusage = os.wait4(child.pid, 0)
        wall, child.returncode = time.perf_counter() - start_time, os.waitstatus_to_exitcode(status)
        stdout.seek(0)
        stderr.seek(0)
        if child.returncode:
            raise RuntimeError(f"{' '.join(args)} failed:\n{stderr.read()}")
        line = stdout.read().rstrip().rpartition("\n")[2]
    return Usage(wall, rusage.ru_utime + rusage.ru_stime, rusage.ru_maxrss * 1024 / 1e6, line)


def time_call(function: Callable[[], Any]) -> float:
    """Returns the wall seconds of `function()` in this process."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def make_cache_environment(directory: Path) -> dict[str, Any]:
    """Returns environment variables that make JAX cache every compilation under `directory`."""
    return {
        "JAX_COMPILATION_CACHE_DIR": directory / "compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }


def build_command(program: str, command: str, flags: Mapping[str, Any]) -> list[Any]:
    """Returns the argv of `htcl` or `casper`, with the `Experiment` fields in `flags` as flags."""
    args: list[Any] = [sys.executable, "-m", f"{program}_jax", command]
    for name, value in flags.items():
        if value is not None:
            args += [f"--{name.replace('_', '-')}", *(value if type(value) is list else [value])]
    return args


def map_on_pinned_cores[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Maps `function` over `items`, pinning each call and its child processes to one core."""
    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(
        len(cores), initializer=lambda: os.sched_setaffinity(0, {cores.pop()})
    ) as pool:
        yield from pool.map(function, items)
