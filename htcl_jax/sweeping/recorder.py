"""Tracks a running sweep, and writes its records and checkpoints on a background thread."""

import collections
import importlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

import numpy as np

from continual_jax.runs import checkpoints
from htcl_jax.consolidation.base import Level
from htcl_jax.orders import format_order
from htcl_jax.sweeping.journal import Journal, Record
from htcl_jax.sweeping.plan import Node, Plan
from htcl_jax.sweeping.workload import Workload

SECONDS_BETWEEN_COMMITS = 20
MAX_UNSAVED_BYTES = 64 << 20
# Restoring one state reads its whole commit, so many states are split among several commits.
MAX_COMMIT_BYTES = 256 << 20

type StateLoader = Callable[[], Level]


class Recorder:
    """Passes finished nodes to a journal, without blocking the devices on disk writes.

    Args:
      workload: converts each node's `info` to its record.
      plan: specifies which states get a checkpoint.
      pending_nodes: the nodes that will be computed.
      journal: has the results so far, and receives the new ones.
      advance: advances the progress bar. It is called for each finished node, with 1 if the bar
        counts that node and 0 otherwise.
    """

    def __init__(
        self,
        workload: Workload,
        plan: Plan,
        pending_nodes: Sequence[Node],
        journal: Journal,
        advance: Callable[[int], None],
    ) -> None:
        self._workload, self._journal, self._advance = workload, journal, advance
        self._checkpoint_nodes = {node for node in plan.checkpoint_nodes if node.key not in journal}
        self._consumer_counts = collections.Counter(
            parent for node in pending_nodes for parent in node.parents
        )
        self._failures = {
            key: record["diverged"]
            for key, record in journal.records.items()
            if "diverged" in record
        }
        # A state is live if a pending node will read it, and saved once `add_states` has it.
        self._unsaved_live_nodes: dict[Node, None] = {}
        self._saved_live_keys = {
            node.key for node in self._consumer_counts.keys() - set(pending_nodes)
        }
        self._records: dict[str, futures.Future[Record]] = {}
        self._loaders: dict[Node, StateLoader] = {}
        self._unsaved_bytes, self._commit_time = 0, time.monotonic()
        self._writer = futures.ThreadPoolExecutor(1, "writer")
        self._last_commit: futures.Future[None] | None = None

    def preload_orbax(self) -> None:
        """Imports Orbax in the background, so that the last commit does not wait for that."""
        if self._journal.is_persistent:
            self._writer.submit(importlib.import_module, "orbax.checkpoint")

    def get_failure(self, node: Node) -> str | None:
        """Returns a description of the step at which `node` or an ancestor diverged, or None."""
        return self._failures.get(node.key)

    def is_needed(self, node: Node) -> bool:
        """Returns whether an unfinished node will read the state of `node`."""
        return self._consumer_counts[node] > 0

    def load_state(self, node: Node) -> Level:
        """Returns the result of a node that an earlier run finished."""
        return node.unflatten_result(self._journal.load_state(node.key))

    def skip_if_parent_failed(self, node: Node) -> bool:
        """Returns whether a parent of `node` diverged, and if so records `node` as diverged too."""
        if failure := next(filter(None, map(self.get_failure, node.parents)), None):
            self._add_failure(node, failure, seconds=0.0)
        return bool(failure)

    def add_result(
        self,
        node: Node,
        info: Mapping[str, np.ndarray],
        seconds: float,
        device_kind: str,
        width: int,
    ) -> None:
        """Records a computed node, as diverged if `info["finite"]` is false.

        Args:
          node: the finished node.
          info: the arrays that the workload returned for its record.
          seconds: its computation time.
          device_kind: the kind of device that computed it.
          width: the `vmap` width of its batch, or 0 if `CoreRunner` computed it.
        """
        if not info["finite"]:
            self._add_failure(node, _describe_step(node), seconds)
            return

        def make_record() -> Record:
            record = {"seconds": seconds, "device": device_kind, "width": width}
            record |= self._workload.make_record(node, info)
            record |= {"checksum": int(info["checksum"])} if "checksum" in list(info) else {}
            return {name: value for name, value in record.items() if name != "finite"}

        if self.is_needed(node):
            self._unsaved_live_nodes[node] = None
        self._finish_node(node, make_record)

    def get_states_to_save(
        self, finished_nodes: Sequence[Node], force: bool = False
    ) -> tuple[list[Node], bool]:
        """Returns the nodes to pass to `add_states`, and whether to `commit` afterwards.

        The nodes are those of `finished_nodes` that get a checkpoint and, once the commit interval
        has elapsed, all others that a resumed run would need. `force` treats it as elapsed.
        """
        nodes = [
            node
            for node in finished_nodes
            if node in self._checkpoint_nodes and not self.get_failure(node)
        ]
        self._unsaved_bytes += sum(node.operation.nbytes for node in nodes)
        is_interval_over = force or time.monotonic() - self._commit_time >= SECONDS_BETWEEN_COMMITS
        if is_interval_over and self._journal.is_persistent:
            nodes = list(dict.fromkeys(nodes) | self._unsaved_live_nodes)
        return nodes, is_interval_over or self._unsaved_bytes > MAX_UNSAVED_BYTES

    def add_states(self, loaders: Mapping[Node, StateLoader]) -> None:
        """Adds states to the next commit. Each loader is called on the background thread."""
        self._loaders |= loaders
        for node in loaders.keys() & self._unsaved_live_nodes.keys():
            del self._unsaved_live_nodes[node]
            self._saved_live_keys.add(node.key)

    def commit(self) -> None:
        """Waits for the previous commit, then starts to write the added records and states."""
        if self._last_commit:
            self._last_commit.result()
        # Until every live state is saved, a resumed run needs the earlier frontier too.
        retained_keys = None if self._unsaved_live_nodes else set(self._saved_live_keys)
        if self._records or self._loaders:
            commit_arguments = (self._records, self._loaders, retained_keys)
            self._last_commit = self._writer.submit(self._write_commit, *commit_arguments)
        self._records, self._loaders, self._unsaved_bytes = {}, {}, 0
        if retained_keys is not None or not self._journal.is_persistent:
            self._commit_time = time.monotonic()

    def close(self) -> None:
        """Commits the remaining records and states, and blocks until they are written."""
        with self._writer:
            self.commit()
            if self._last_commit:
                self._last_commit.result()

    def _add_failure(self, node: Node, failure: str, seconds: float) -> None:
        self._failures[node.key] = failure
        self._finish_node(node, lambda: {"seconds": seconds, "diverged": failure})

    def _finish_node(self, node: Node, make_record: Callable[[], Record]) -> None:
        """Submits `make_record` to the writer, and releases parents that have no other consumer."""
        self._records[node.key] = self._writer.submit(make_record)
        self._consumer_counts.subtract(node.parents)
        for parent in node.parents:
            if not self.is_needed(parent):
                self._unsaved_live_nodes.pop(parent, None)
                self._saved_live_keys.discard(parent.key)
        self._advance(node.counts_as_progress)

    def _write_commit(
        self,
        record_futures: dict[str, futures.Future[Record]],
        loaders: dict[Node, StateLoader],
        retained_keys: set[str] | None,
    ) -> None:
        """Writes to the journal, starting a new commit whenever one exceeds `MAX_COMMIT_BYTES`.

        Each state is committed together with its record, and the remaining records go last.
        """
        records = {key: future.result() for key, future in record_futures.items()}
        checkpoint_states: dict[str, checkpoints.Arrays] = {}
        frontier_states: dict[str, checkpoints.Arrays] = {}
        commit_bytes = 0
        for node in list(loaders):
            if commit_bytes > MAX_COMMIT_BYTES:
                partial_records = {
                    key: records.pop(key)
                    for key in checkpoint_states | frontier_states
                    if key in records
                }
                self._journal.commit(partial_records, checkpoint_states, frontier_states)
                checkpoint_states, frontier_states, commit_bytes = {}, {}, 0
            states = checkpoint_states if node in self._checkpoint_nodes else frontier_states
            states[node.key] = checkpoints.flatten_tree(loaders.pop(node)())
            commit_bytes += node.operation.nbytes
        self._journal.commit(records, checkpoint_states, frontier_states, retained_keys)


def _describe_step(node: Node) -> str:
    """Returns the step of `node` as `failures.csv` names it, such as `training on task 2`."""
    verbs = {"train": "training on", "select": "scoring", "evaluate": "evaluating after"}
    tasks = (node if node.tasks else (*node.parents, node)[0]).tasks
    noun = "task" if len(tasks) == 1 else "tasks"
    return f"{verbs.get(node.operation.kind, 'merging')} {noun} {format_order(tasks)}"
