"""Finds the pending nodes of a plan, and orders them for execution on CPU cores."""

import collections
import heapq
from collections.abc import Sequence

from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Node, Plan


def find_pending_nodes(plan: Plan, journal: Journal) -> list[Node]:
    """Returns the nodes of `plan` that must be computed, in plan order.

    They are the nodes that lack a record or a planned checkpoint in `journal`, and the ancestors
    that they need whose states were not saved.
    """

    def is_checkpointed_or_diverged(node: Node) -> bool:
        return node.key in journal or "diverged" in journal.records.get(node.key, {})

    def is_finished(node: Node) -> bool:
        return node.key in journal.records and (
            node not in plan.checkpoint_nodes or is_checkpointed_or_diverged(node)
        )

    def has_state(node: Node) -> bool:
        return is_checkpointed_or_diverged(node) or node.key in journal.frontier_keys

    pending_nodes: set[Node] = set()
    for node in reversed(plan.nodes):
        if node in pending_nodes or not is_finished(node):
            pending_nodes.add(node)
            pending_nodes.update(parent for parent in node.parents if not has_state(parent))
    return [node for node in plan.nodes if node in pending_nodes]


class ReadyQueue:
    """A priority queue of the nodes whose parents have finished, ordered by index in `nodes`.

    A plan is in depth-first order, so the live states are those along one path from the root for
    each worker, regardless of the number of task orders.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._indices = {node: index for index, node in enumerate(nodes)}
        self._children = collections.defaultdict(list)
        self._unfinished_parent_counts = collections.Counter[Node]()
        for node in nodes:
            for parent in filter(self._indices.__contains__, node.parents):
                self._children[parent].append(node)
                self._unfinished_parent_counts[node] += 1
        self._ready_indices = [
            i for i, n in enumerate(nodes) if not self._unfinished_parent_counts[n]
        ]

    def pop(self) -> Node | None:
        """Removes and returns the next ready node, or None if there is none."""
        return self._nodes[heapq.heappop(self._ready_indices)] if self._ready_indices else None

    def mark_finished(self, node: Node) -> None:
        """Marks `node` as finished, and enqueues the children that become ready."""
        for child in self._children[node]:
            self._unfinished_parent_counts[child] -= 1
            if not self._unfinished_parent_counts[child]:
                heapq.heappush(self._ready_indices, self._indices[child])


def estimate_live_bytes(nodes: Sequence[Node], worker_count: int) -> int:
    """Returns the peak size of the live states when `worker_count` threads compute `nodes`.

    Simulates `CoreRunner.run`, assuming that nodes finish in the order in which they start.
    """
    queue, running_nodes = ReadyQueue(nodes), collections.deque[Node]()
    consumer_counts = collections.Counter(parent for node in nodes for parent in node.parents)
    live_bytes: dict[Node, int] = {}
    peak_bytes = 0
    while True:
        while len(running_nodes) <= worker_count and (ready_node := queue.pop()):
            running_nodes.append(ready_node)
        if not running_nodes:
            return peak_bytes
        node = running_nodes.popleft()
        queue.mark_finished(node)
        consumer_counts.subtract(node.parents)
        live_bytes[node] = node.operation.nbytes
        for candidate in (node, *node.parents):
            if not consumer_counts[candidate]:
                live_bytes.pop(candidate, None)
        peak_bytes = max(peak_bytes, sum(live_bytes.values()))
