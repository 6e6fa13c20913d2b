"""After a kill, a signal or a disk error, saved work remains and the resumed results are equal."""

import os
import random
import shutil
import signal
import time

import filelock
import pytest

from casper_jax import Cascade
from htcl_jax import RunFolder
from htcl_jax.sweeping.journal import Journal
from tests.commands import run_command, start_command

pytestmark = pytest.mark.slow
COMMANDS = {
    "htcl": "run --methods er er+fedavg --orders 10 --hidden 6 --epochs 1",
    "casper": "run --methods casper:width=32,chunk=32,steps=20 int8 --tasks 4 --fan-out 4 --batch 1"
    " --hidden 4 --head-steps 40",
}


class Command:
    def __init__(self, name, directory):
        self.name, self.directory = name, directory
        assert run_command(self.build_args(directory))[0] == 0
        self.expected = self.read_results(directory)

    def build_args(self, directory):
        return [self.name, *COMMANDS[self.name].split(), "--out", directory]

    def read_results(self, directory):
        """Returns the accuracy table's text, and the bytes of every final model."""
        if self.name == "htcl":
            run = RunFolder(directory)
            names = run.runs[["method", "seed", "order"]].values
            models = [run.model(*name).params["Dense_0"]["kernel"].tobytes() for name in names]
        else:
            paths = sorted(directory.glob("stores/*/seed-0.*"))
            models = [path.read_bytes() for path in paths if path.suffix != ".json"]
        return (directory / "accuracy.csv").read_text(), models

    def read_saved_work(self, directory):
        """Returns the set of node records or network names saved in `directory`."""
        if self.name == "htcl":
            return {(key, record["seconds"]) for key, record in Journal(directory).records.items()}
        return {name for path in directory.glob("stores/*/*.casper") for name in Cascade.load(path)}

    def assert_resumes(self, directory):
        saved_work = self.read_saved_work(directory)
        assert run_command(self.build_args(directory))[0] == 0
        assert self.read_saved_work(directory) >= saved_work
        assert self.read_results(directory) == self.expected


@pytest.fixture(scope="module", params=COMMANDS)
def command(request, tmp_path_factory):
    return Command(request.param, tmp_path_factory.mktemp(request.param))


def interrupt_command(command, directory, signal_number):
    """Signals the command as soon as it has saved something."""
    process, _ = start_command(command.build_args(directory))
    while process.is_alive() and not command.read_saved_work(directory):
        time.sleep(0.01)
    os.kill(process.pid, signal_number)
    process.join()
    assert process.exitcode == -signal_number


@pytest.mark.parametrize("command", ["htcl"], indirect=True)  # test_run.py kills casper.
def test_sigkills_at_random_times_lose_no_saved_work(command, tmp_path):
    start_time = time.monotonic()
    command.assert_resumes(tmp_path / "timed")
    seconds, rng = time.monotonic() - start_time, random.Random(0)
    directories, saved_work, kill_count, post_save_kill_count = [tmp_path / "0"], set(), 0, 0
    while kill_count < (3 if post_save_kill_count else 40):
        process, _ = start_command(command.build_args(directories[-1]))
        process.join(rng.uniform(0, 0.7 * seconds))
        process.kill()
        process.join()
        before, saved_work = saved_work, command.read_saved_work(directories[-1])
        assert before <= saved_work
        if process.exitcode == -signal.SIGKILL:
            kill_count = kill_count + 1
            post_save_kill_count = post_save_kill_count + bool(saved_work)
        if process.exitcode != -signal.SIGKILL or (directories[-1] / "summary.csv").exists():
            assert process.exitcode in (0, -signal.SIGKILL)
            directories, saved_work = [*directories, tmp_path / str(len(directories))], set()
    assert post_save_kill_count
    for directory in directories:
        command.assert_resumes(directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_sigterm_stops_the_run_and_it_resumes(command, tmp_path, signal_number):
    interrupt_command(command, tmp_path, signal_number)
    assert not (tmp_path / "summary.csv").exists()
    command.assert_resumes(tmp_path)


def test_a_file_size_error_is_reported_and_the_run_resumes(command, tmp_path):
    for max_file_bytes in (0, 3_000, 12_000, 20_000):
        saved_work = command.read_saved_work(tmp_path)
        status, line = run_command(command.build_args(tmp_path), max_file_bytes)
        assert status == 2
        assert "File too large" in line and str(tmp_path) in line
        assert command.read_saved_work(tmp_path) >= saved_work
    command.assert_resumes(tmp_path)


def test_a_truncated_checkpoint_is_reported_and_only_it_is_recomputed(command, tmp_path):
    interrupt_command(command, tmp_path, signal.SIGKILL)
    for path in (*tmp_path.glob("frontier/**/d/*"), *tmp_path.glob("heads/**/d/*")):
        path.write_bytes(path.read_bytes()[:-9])
    status, line = run_command(command.build_args(tmp_path))
    assert status == 2
    assert line.endswith("delete it, and it will be computed again")
    shutil.rmtree(line.split()[3])
    command.assert_resumes(tmp_path)


def test_a_concurrent_process_is_rejected_and_modifies_no_file(command):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in command.directory.rglob("[!.]*")}

    with filelock.FileLock(command.directory / ".lock"):
        before = read_mtimes()
        status, line = run_command(command.build_args(command.directory))
        assert (status, read_mtimes()) == (2, before)
    assert line == f"{command.name}: another process is running in {command.directory}"
