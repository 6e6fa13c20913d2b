"""Inter-process file locks with a timeout, released when their holder dies, even without flock."""

import contextlib
import errno
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import filelock

from continual_jax.errors import UserError

LEASE_SECONDS = 30.0
CACHE_TIMEOUT = 3600.0  # For a cache entry that another process is computing.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Terminated(KeyboardInterrupt):
    """Raised on SIGTERM, so that code which saves its work on Ctrl-C also does so on preemption."""


@contextlib.contextmanager
def hold_lock(path: Path, timeout: float, message: str) -> Iterator[None]:
    """Acquires the lock file `path`. Meanwhile SIGTERM raises `Terminated` in the main thread.

    On a file system without flock the lock is a lease that its holder renews, so that a process on
    any host can acquire it `LEASE_SECONDS` after the holder has died.

    Args:
      path: the lock file, whose directory must exist.
      timeout: the seconds to wait for a live holder.
      message: the text of the `UserError` that is raised after `timeout`.
    """
    try:
        lock = _acquire_lock(path, timeout)
    except filelock.Timeout:
        raise UserError(message) from None
    with lock, _interrupt_on_sigterm():
        yield


def _acquire_lock(path: Path, timeout: float) -> contextlib.AbstractContextManager[Any]:
    """Returns an acquired flock on `path`, or a lease if the file system does not support flock."""
    try:
        return filelock.FileLock(path, fallback_to_soft=False).acquire(timeout)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
    return lease.acquire(timeout + 1.5 * LEASE_SECONDS)


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise `Terminated`, if this is the main thread and no handler is installed."""

    def raise_terminated(*_: object) -> NoReturn:
        raise Terminated

    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, raise_terminated)
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield
