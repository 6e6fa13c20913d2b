"""Estimates the training count, memory and disk space of a sweep without running it."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import psutil

from htcl_jax.methods.method import Method
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Node, Plan, Run, find_ancestors
from htcl_jax.sweeping.recorder import MAX_COMMIT_BYTES, MAX_UNSAVED_BYTES
from htcl_jax.sweeping.schedule import find_pending_nodes

_COMMIT_COPY_COUNT = 4  # The states, their stacked array, Orbax's copy and its compressed form.
_DISK_BYTES_PER_NODE = 260
_DISK_BYTES_PER_ROW = 50
# An accuracy row's entry in a record, in the table, and in the copies made while writing it.
_MEMORY_BYTES_PER_ROW = 300
_LIBRARY_MEMORY_BYTES = 100 << 20  # Orbax and matplotlib, which are imported during the run.


class Estimate(NamedTuple):
    """The cost of the unfinished part of a sweep.

    Attributes:
      trainings: one row per `method`, with its number of task trainings if orders ran
        independently (`apart`), the number with common prefixes computed once (`shared`), and
        how many of the latter are pending (`left`).
      left: the number of pending trainings. One that several methods have in common counts once.
      workers: the number of accelerators or CPU cores that this process uses.
      lanes: the maximum `vmap` width of a training program.
      worker_bytes: the device memory that one worker's trainings need.
      memory_bytes: the peak memory of the process, which on a CPU includes the workers'.
      disk_bytes: the peak growth of the run directory, before compression.
    """

    trainings: pd.DataFrame
    left: int
    workers: int
    lanes: int
    worker_bytes: int
    memory_bytes: int
    disk_bytes: int


def estimate_cost(
    methods: Sequence[Method], plan: Plan, executor: Executor, journal: Journal
) -> Estimate:
    """Returns the cost of computing the nodes of `plan` that `journal` lacks.

    Traces each training program to estimate its memory, and simulates the schedule.

    Args:
      methods: each gets a row in `Estimate.trainings`.
      plan: the nodes, with the checkpoints that `select_checkpoints` selected.
      executor: supplies the devices and the schedule.
      journal: the results so far.
    """
    pending_nodes, worker_count = find_pending_nodes(plan, journal), len(executor.devices)
    is_cpu = executor.devices[0].platform == "cpu"
    pending_trainings = {node for node in pending_nodes if node.operation.kind == "train"}
    rows = []
    for method in methods:
        runs = [run for run in plan.runs if run.method is method]
        independent_count = len(runs) * len(_find_training_nodes(runs[:1]))
        distinct_trainings = _find_training_nodes(runs)
        rows.append(
            (
                method.name,
                independent_count,
                len(distinct_trainings),
                len(distinct_trainings & pending_trainings),
            )
        )
    lane_count, worker_bytes = executor.estimate_training_memory(plan, journal)
    live_bytes = executor.estimate_live_bytes(plan, journal)
    checkpoint_bytes = sum(node.operation.nbytes for node in plan.checkpoint_nodes)
    commit_bytes = (
        _COMMIT_COPY_COUNT
        * min(min(checkpoint_bytes, MAX_UNSAVED_BYTES) + live_bytes, MAX_COMMIT_BYTES)
        + live_bytes
    )
    accuracy_row_count = sum(len(run.group_nodes) * len(run.order) for run in plan.runs)
    return Estimate(
        pd.DataFrame(rows, columns=["method", "apart", "shared", "left"]),
        len(pending_trainings),
        worker_count,
        lane_count,
        worker_bytes,
        psutil.Process().memory_info().rss
        + _LIBRARY_MEMORY_BYTES
        + _MEMORY_BYTES_PER_ROW * accuracy_row_count
        + commit_bytes
        + is_cpu * worker_count * worker_bytes,
        checkpoint_bytes
        + 2 * live_bytes
        + _DISK_BYTES_PER_NODE * len(pending_nodes)
        + _DISK_BYTES_PER_ROW * accuracy_row_count,
    )


def _find_training_nodes(runs: list[Run]) -> set[Node]:
    """Returns the `train` nodes on which the final evaluations of `runs` depend."""
    nodes = find_ancestors(run.group_nodes[-1].evaluation for run in runs)
    return {node for node in nodes if node.operation.kind == "train"}
