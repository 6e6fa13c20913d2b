"""Benchmarks the 120-order sweep of Split-MNIST against PyTorch and Avalanche.

    python benchmarks/sweep_speed.py --data-dir DIR [--peers-python PATH] [--lanes N ...]

Our side is the whole `htcl run` process: imports, compilation with an empty cache, checkpoints and
the plot. The peers' side is training and evaluation alone, after any compilation, on a few orders,
scaled to all. They run half before and half after us, so that a drift in the machine's speed falls
on both. On a CPU both sides use every core, and CPU seconds are compared. On a GPU both use one
device, and wall seconds are compared. Run it on an idle machine; docs/performance.md has results.
"""

import dataclasses
import functools
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any, Literal

import jax
import pandas as pd
import tyro
from measuring import Usage, build_command, map_on_pinned_cores, measure_process
from peer_jobs import PEER_NAMES, export_tasks, time_peer

from continual_jax.errors import require
from continual_jax.kernels.target import get_default_precision
from continual_jax.runs.terminal import print_table
from htcl_jax.orders import Order, format_order
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.setup import prepare_experiment

# Each of our methods, its validation fraction, and the peers that do the same job.
WORKLOADS = {
    "er": (0.0, ("loop", "autocast", "compiled", "both", "avalanche")),
    "er+htcl": (0.1, ("search",)),
}
DESCRIBE_DEVICE = "import jax; print(jax.devices()[0].device_kind)"


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Times the sweep beside its peers."""

    data_dir: Path | None = None
    """MNIST's files. Without it they are downloaded."""
    peers_python: Path = Path(sys.executable)
    """A Python that has torch and avalanche-lib."""
    orders: int = 120
    """How many orders the sweep covers."""
    peer_orders: int = 4
    """How many of them each peer is timed on."""
    epochs: int = 10
    """Passes over each task."""
    precision: tuple[Literal["float32", "bfloat16"], ...] = ()
    """The precisions to time `htcl run` with. By default it chooses one."""
    lanes: tuple[int, ...] = ()
    """The lane counts to time `htcl run` with. By default it chooses one."""


def time_htcl_run(flags: dict[str, Any]) -> tuple[Usage, pd.Series[float]]:
    """Returns the resource usage of `htcl run` with `flags`, and each order's final accuracy."""
    with tempfile.TemporaryDirectory() as directory:
        command = build_command("htcl", "run", flags | {"out": f"{directory}/run"})
        usage = measure_process(command, {"JAX_COMPILATION_CACHE_DIR": f"{directory}/compiled"})
        return usage, pd.read_csv(f"{directory}/run/runs.csv").set_index("order")["accuracy"]


def main(benchmark: Benchmark, temp_directory: Path) -> None:
    jax.config.update("jax_platforms", "cpu")  # This process must leave a GPU's memory free.
    device = measure_process([sys.executable, "-c", DESCRIBE_DEVICE]).line
    clock, map_orders = ("cpu", map_on_pinned_cores) if device == "cpu" else ("wall", map)

    def time_peer_orders(peer: str, job: dict[str, Any], orders: list[Order]) -> pd.DataFrame:
        peer_timings = map_orders(
            functools.partial(time_peer, benchmark.peers_python, peer, job), orders
        )
        table = pd.DataFrame(list(peer_timings), index=list(map(format_order, orders)))
        is_same_device = (table["device"] == "cpu") == (device == "cpu")
        require(
            is_same_device.all(), f"JAX runs on {device}, and PyTorch on another kind of device"
        )
        return table

    rows = []
    for method, (validation, peers) in WORKLOADS.items():
        if get_default_precision() == "float32" and device == "cpu":
            # Without bfloat16 instructions, autocast only slows PyTorch down.
            peers = tuple(peer for peer in peers if peer not in ("autocast", "both"))
        flags: dict[str, Any] = {"data": "mnist", "methods": [method], "validation": validation}
        flags |= {name: getattr(benchmark, name) for name in ("data_dir", "orders", "epochs")}
        flags |= {"replay_batch": 50, "devices": None if device == "cpu" else 1}
        prepared = prepare_experiment(Experiment(**flags))
        orders, count = prepared.orders, benchmark.peer_orders
        peer_orders = [orders[i * len(orders) // count] for i in range(count)]
        job = export_tasks(prepared, temp_directory / "tasks.npz")
        first_timings = {peer: time_peer_orders(peer, job, peer_orders[::2]) for peer in peers}
        htcl_results = {
            (precision, lanes): time_htcl_run(flags | {"precision": precision, "lanes": lanes})
            for precision, lanes in itertools.product(
                benchmark.precision or [None], benchmark.lanes or [None]
            )
        }
        for peer in peers:
            peer_timings = pd.concat(
                [first_timings[peer], time_peer_orders(peer, job, peer_orders[1::2])]
            )
            scaled_seconds = peer_timings[clock].mean() * len(orders)
            for choices, (usage, accuracy) in htcl_results.items():
                values = [
                    usage.wall,
                    usage.cpu,
                    scaled_seconds,
                    scaled_seconds / getattr(usage, clock),
                ]
                values += [
                    accuracy.mean(),
                    accuracy[peer_timings.index].mean(),
                    peer_timings["accuracy"].mean(),
                ]
                names = [method, *(str(choice or "default") for choice in choices)]
                rows.append([*names, PEER_NAMES[peer], *(f"{number:.2f}" for number in values)])
    header = ["method", "precision", "lanes", "peer", "our\nwall s", "our\ncpu s"]
    header += [f"their\n{clock} s", "ratio", "accuracy,\nall orders", "on their\norders"]
    print(f"On {device}")
    print_table([*header, "their\naccuracy"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(tyro.cli(Benchmark), Path(temp_directory))
