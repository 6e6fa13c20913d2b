"""Runs a command in a process that is forked with the libraries loaded, to start many quickly."""

import contextlib
import io
import multiprocessing
import resource
import signal

import casper_jax.cli
import htcl_jax.cli
from htcl_jax.sweeping import recorder

_MAINS = {"htcl": htcl_jax.cli.main, "casper": casper_jax.cli.main}
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(
            "htcl_jax.study.running",
            "htcl_jax.reports.plots",
            "orbax.checkpoint",
            "sklearn.datasets",
        ),
        *("casper_jax.study.running", "casper_jax.study.plots"),
    ]
)


def start_command(args, max_file_bytes=None):
    """Starts a command that commits every 0.05 s. Returns its process and a pipe for its output."""
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_run_main, args=(list(map(str, args)), max_file_bytes, sender)
    )
    process.start()
    return process, receiver


def run_command(args, max_file_bytes=None):
    """Runs a command, and returns its exit status and the last line of its output."""
    process, receiver = start_command(args, max_file_bytes)
    errors = receiver.recv()
    process.join()
    return process.exitcode, errors.rstrip().rpartition("\n")[2]


def _run_main(args, max_file_bytes, sender):
    recorder.SECONDS_BETWEEN_COMMITS = 0.05
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if max_file_bytes is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    with contextlib.redirect_stderr(io.StringIO()) as errors, contextlib.redirect_stdout(errors):
        status = _MAINS[args[0]](args[1:])
    sender.send(errors.getvalue()[-2000:])
    raise SystemExit(status)
