"""Locks with and without flock, SIGTERM, and the compilation cache's size."""

import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from continual_jax import UserError
from continual_jax.runs import compilation, locks

EXIT_WITH_LOCK_SCRIPT = """
import errno, fcntl, os, socket, sys
def raise_enosys(*_): raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock, socket.gethostname = raise_enosys, lambda: "another-host"
from continual_jax.runs import locks
locks.LEASE_SECONDS = 0.5
with locks.hold_lock(sys.argv[1], 0, "held"):
    os._exit(0)
"""


@pytest.fixture
def without_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)


def test_the_lease_of_an_exited_process_on_another_host_expires(tmp_path, without_flock):
    subprocess.run([sys.executable, "-c", EXIT_WITH_LOCK_SCRIPT, tmp_path / "lock"], check=True)
    assert (tmp_path / "lock.lease").exists()
    with locks.hold_lock(tmp_path / "lock", 1, "held"):
        assert str(os.getpid()) in (tmp_path / "lock.lease").read_text()


def test_acquiring_a_locked_file_fails_after_the_timeout(tmp_path):
    with locks.hold_lock(tmp_path / "lock", 0, ""), pytest.raises(UserError, match="still held"):
        locks.hold_lock(tmp_path / "lock", 0.1, "still held").__enter__()


def test_sigterm_interrupts_the_holder_of_a_lock_as_ctrl_c_does(tmp_path):
    with pytest.raises(KeyboardInterrupt), locks.hold_lock(tmp_path / "lock", 0, ""):
        signal.raise_signal(signal.SIGTERM)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_the_compilation_cache_is_pruned_by_last_use_and_scanned_once_a_day(tmp_path):
    for index in range(5):
        (tmp_path / str(index)).write_bytes(bytes(10))
        os.utime(tmp_path / str(index), (index, 0))
    for max_bytes in (25, 0):
        compilation.prune_cache(tmp_path, max_bytes)
        assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["3", "4"]
