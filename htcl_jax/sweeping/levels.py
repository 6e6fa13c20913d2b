"""The mesh's schedule: batches of nodes, level by level, and the slots of their states."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from htcl_jax.sweeping.plan import Layout, Node, Part


class Slot(NamedTuple):
    """A state's position in its layout's stack: a device index, and a row in that shard."""

    device: int
    row: int


class Batch(NamedTuple):
    """Nodes of one signature that run in one dispatch. Node i runs on device i % device_count.

    Attributes:
      nodes: at most `width` for each device.
      width: the number of lanes on each device.
      uploads: the parents whose states must first be copied from the journal to the devices.
    """

    nodes: list[Node]
    width: int
    uploads: list[Node]


class LevelSchedule(NamedTuple):
    """The batches and the memory assignment of a run, fixed before the first dispatch.

    Attributes:
      batches: in dispatch order.
      slots: the slot of each part of each node's result, valid until its last consumer has run.
      capacities: for each layout, the number of rows on each device.
    """

    batches: list[Batch]
    slots: dict[Node, dict[Part, Slot]]
    capacities: dict[Layout, int]

    @property
    def device_bytes(self) -> int:
        """The size of the stacked states on one device."""
        return sum(layout.nbytes * row_count for layout, row_count in self.capacities.items())


def group_by_level(
    nodes: Sequence[Node], block_size: int, get_signature: Callable[[Node], Hashable]
) -> list[list[Node]]:
    """Returns lists of independent nodes of one signature, in topological order.

    Trainings at the same training depth form one level, regardless of the selections and merges
    between them, since training benefits the most from wide batches.

    Args:
      nodes: in depth-first order.
      block_size: the number of consecutive nodes that are scheduled together. A smaller block has
        fewer live states.
      get_signature: as in `Workload`.
    """
    levels: list[list[Node]] = []
    for block in itertools.batched(nodes, block_size, strict=False):
        # A rank is (trainings up to and including the node, other steps since the last training).
        ranks: dict[Node, tuple[int, float]] = {}
        groups = collections.defaultdict(list)
        for node in block:
            training_depth, step_count = max(
                (ranks.get(parent, (0, 0)) for parent in node.parents), default=(0, 0)
            )
            step_count = (
                step_count + 1 if node.operation.layouts else math.inf
            )  # Evaluations come last.
            ranks[node] = (
                (training_depth + 1, 0) if node.is_training else (training_depth, step_count)
            )
            groups[ranks[node], get_signature(node)].append(node)
        levels += [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    return levels


def make_schedule(
    levels: Sequence[Sequence[Node]], widths: Mapping[Node, int], device_count: int
) -> LevelSchedule:
    """Splits `levels` into batches, and assigns each state the lowest free row of its device.

    Args:
      levels: from `group_by_level`.
      widths: the `vmap` width for each node. Nodes that are missing from it are not scheduled.
      device_count: the size of the mesh.
    """
    schedule = LevelSchedule([], {}, collections.Counter[Layout]())
    consumer_counts = collections.Counter(parent for node in widths for parent in node.parents)
    free_rows: dict[tuple[Layout, int], list[int]] = collections.defaultdict(list)
    row_counts = collections.Counter[tuple[Layout, int]]()
    live_counts = [0] * device_count

    def allocate_slots(node: Node, device: int) -> None:
        schedule.slots[node] = {}
        live_counts[device] += bool(node.operation.layouts)
        for part, layout in node.operation.layouts.items():
            if not free_rows[layout, device]:
                free_rows[layout, device].append(row_counts[layout, device])
                row_counts[layout, device] += 1
            schedule.slots[node][part] = Slot(device, heapq.heappop(free_rows[layout, device]))
            capacity = max(schedule.capacities[layout], row_counts[layout, device])
            schedule.capacities[layout] = capacity

    def release_slots(node: Node) -> None:
        for part, (device, row) in schedule.slots[node].items():
            heapq.heappush(free_rows[node.operation.layouts[part], device], row)
            live_counts[device] -= part == "state"

    for nodes, width in _split_into_batches(levels, widths, device_count):
        parents = [parent for node in nodes for parent in node.parents]
        uploads = [parent for parent in dict.fromkeys(parents) if parent not in schedule.slots]
        for parent in uploads:
            allocate_slots(parent, live_counts.index(min(live_counts)))
        # A batch reads all its inputs before it writes, so its results can replace them.
        consumer_counts.subtract(parents)
        for parent in dict.fromkeys(parents):
            if not consumer_counts[parent]:
                release_slots(parent)
        for index, node in enumerate(nodes):
            allocate_slots(node, index % device_count)
        for node in nodes:
            if not consumer_counts[node]:
                release_slots(node)
        schedule.batches.append(Batch(nodes, width, uploads))
    return schedule


def _split_into_batches(
    levels: Sequence[Sequence[Node]], widths: Mapping[Node, int], device_count: int
) -> Iterator[tuple[list[Node], int]]:
    """Yields (nodes, width) for each batch. A batch has at most `width * device_count` nodes."""
    for level in levels:
        for width, nodes in itertools.groupby(filter(widths.get, level), widths.__getitem__):
            for batch in itertools.batched(nodes, width * device_count, strict=False):
                yield list(batch), width
