"""Runs nodes level by level on a mesh of devices, in batches under `vmap`."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered

from continual_jax.runs.devices import get_replicated_sharding
from continual_jax.type_aliases import PyTree
from htcl_jax.consolidation.base import Level
from htcl_jax.sweeping.levels import Batch, LevelSchedule, Slot, group_by_level, make_schedule
from htcl_jax.sweeping.plan import Layout, Node, Part
from htcl_jax.sweeping.programs import Program, ProgramCache
from htcl_jax.sweeping.recorder import Recorder, StateLoader
from htcl_jax.sweeping.stacks import StackPrograms
from htcl_jax.sweeping.widths import choose_widths, estimate_overhead_lanes, split_level
from htcl_jax.sweeping.workload import Workload

type BroadcastFn = Callable[[Any], Any]  # Returns process 0's value in every process.

# Fractions of a device's memory. The rest is for the data, and for states being checkpointed.
_LANE_MEMORY_FRACTION, _STACK_MEMORY_FRACTION = 0.4, 0.2
_MAX_TRAINING_WIDTH_COUNT = 2
_MAX_TRANSFER_BYTES = 64 << 20


class MeshRunner:
    """Chooses the widths and the schedule of batches on a mesh. `MeshRun` executes the schedule.

    Attributes:
      mesh: the devices, which may belong to several processes.
      max_width: the maximum number of lanes on a device, or None for as many as fit in memory.
      memory_bytes: the memory of one device.
      cache: the compiled programs, which later runs reuse.
    """

    def __init__(
        self, workload: Workload, mesh: Mesh, max_width: int | None, memory_bytes: int
    ) -> None:
        self.mesh, self.max_width, self.memory_bytes = mesh, max_width, memory_bytes
        self.cache = ProgramCache(workload, get_replicated_sharding(mesh))

    def schedule_nodes(
        self,
        nodes: Sequence[Node],
        pending_nodes: Sequence[Node],
        widths: Mapping[Node, int] | None = None,
    ) -> LevelSchedule:
        """Returns the schedule that computes `pending_nodes`.

        The block size, widths and capacities are chosen for all `nodes`, so that a resumed run has
        the same programs, and therefore the same rounding, as an uninterrupted one.

        Args:
          nodes: all planned nodes for the mesh, in depth-first order.
          pending_nodes: the subset of `nodes` to compute.
          widths: if set, the width of each node, instead of the chosen ones.
        """
        block_size = len(nodes)
        while True:
            levels = group_by_level(nodes, block_size, self.cache.workload.get_signature)
            node_widths = widths or self._choose_widths(levels)
            full_schedule = make_schedule(levels, node_widths, self.mesh.size)
            if (
                block_size == 1
                or full_schedule.device_bytes <= _STACK_MEMORY_FRACTION * self.memory_bytes
            ):
                break
            block_size = -(-block_size // 2)
        if len(pending_nodes) == len(nodes):
            return full_schedule
        schedule = make_schedule(
            levels, {node: node_widths[node] for node in pending_nodes}, self.mesh.size
        )
        capacities = {
            layout: max(row_count, schedule.capacities.get(layout, 0))
            for layout, row_count in full_schedule.capacities.items()
        }
        return schedule._replace(capacities=capacities)

    def estimate_lane_bytes(self, program: Program) -> int:
        """Returns the bytes of one lane of `program`, including buffers for cross-device inputs."""
        input_bytes = sum(layout.nbytes for layout in program.input_layouts)
        return program.lane_bytes + 2 * (self.mesh.size - 1) * input_bytes

    def _choose_widths(self, levels: list[list[Node]]) -> dict[Node, int]:
        """Returns the `vmap` width of each node in `levels`, chosen separately for each program."""
        levels_by_program = collections.defaultdict(list)
        for level in levels:
            levels_by_program[self.cache.get_program(level[0])].append(level)
        node_widths: dict[Node, int] = {}
        for program, program_levels in levels_by_program.items():
            lane_bytes = max(self.estimate_lane_bytes(program), 1)
            max_width = max(int(_LANE_MEMORY_FRACTION * self.memory_bytes / lane_bytes), 1)
            level_sizes = [-(-len(level) // self.mesh.size) for level in program_levels]
            overhead_lanes = estimate_overhead_lanes(lane_bytes)
            max_width_count = _MAX_TRAINING_WIDTH_COUNT if program.is_training else 1
            max_width = min(max_width, self.max_width or max_width)
            widths = choose_widths(level_sizes, max_width, overhead_lanes, max_width_count)
            for level, level_size in zip(program_levels, level_sizes, strict=True):
                lane_widths = [
                    width
                    for width, batch_count in split_level(level_size, widths, overhead_lanes)
                    for _ in range(batch_count * width)
                ]
                node_widths |= {
                    node: lane_widths[i // self.mesh.size] for i, node in enumerate(level)
                }
        return node_widths


class MeshRun:
    """One execution of `schedule`. The constructor starts compiling all of its programs.

    Attributes:
      batch: the most recently dispatched batch.
      stacks: the stacked states, in the order of the schedule's capacities.
    """

    def __init__(self, runner: MeshRunner, schedule: LevelSchedule, recorder: Recorder) -> None:
        self._cache, self._schedule, self._recorder = runner.cache, schedule, recorder
        self._devices, self._stack_key = runner.mesh.devices, tuple(schedule.capacities.items())
        self._programs = StackPrograms(runner.mesh, schedule.capacities)
        self.batch = schedule.batches[0]
        self.stacks: list[PyTree] = []
        # Training takes longest to compile, so it starts first.
        for batch in sorted(schedule.batches, key=lambda batch: not batch.nodes[0].is_training):
            self._compile_batch(batch)
        self._create_stacks_future = self._cache.compile_async(
            self._stack_key, self._programs.lower_create
        )
        uploads = [node for batch in schedule.batches for node in batch.uploads]
        for layout in {layout for node in uploads for layout in node.operation.layouts.values()}:
            self._compile_transfer(self._programs.lower_write, layout)
        for layout in schedule.capacities:
            self._compile_transfer(self._programs.lower_read, layout)
        for batch in schedule.batches:
            self._cache.upload_shared(batch.nodes[0])

    def run(self, broadcast: BroadcastFn) -> None:
        """Computes every batch. Records and checkpoints are written while later batches run."""
        recorder, nodes_by_key = self._recorder, {node.key: node for node in self._schedule.slots}
        recorder.preload_orbax()
        self.stacks = self._create_stacks_future.result()()
        for batch in self._schedule.batches:
            self.batch = batch
            broadcast(None)  # No process starts a collective after another has failed.
            self._upload_states([node for node in batch.uploads if not recorder.get_failure(node)])
            failed_nodes = {node for node in batch.nodes if recorder.skip_if_parent_failed(node)}
            if len(failed_nodes) < len(batch.nodes):
                self.compute(batch, failed_nodes)
            unsaved_nodes, is_commit_due = recorder.get_states_to_save(batch.nodes)
            keys = broadcast([node.key for node in unsaved_nodes])
            loaders = self._read_states([nodes_by_key[key] for key in keys])
            recorder.add_states({node: loaders[node] for node in unsaved_nodes})
            if is_commit_due:
                recorder.commit()

    def compute(self, batch: Batch, failed_nodes: set[Node]) -> None:
        """Dispatches `batch`, waits for it, and records its nodes, except for `failed_nodes`."""
        workload = self._cache.workload
        slots = self._schedule.slots
        device_count = len(self._devices)
        nodes_by_lane = {
            index % device_count * batch.width + index // device_count: node
            for index, node in enumerate(batch.nodes)
            if node not in failed_nodes
        }
        # A padding lane repeats a node, and its write is out of bounds and therefore dropped.
        first_node = next(iter(nodes_by_lane.values()))
        lane_nodes = [
            nodes_by_lane.get(lane, first_node) for lane in range(batch.width * device_count)
        ]
        program = self._cache.get_program(first_node)
        arguments = jax.tree.map(
            lambda abstract, *values: np.array(values, abstract.dtype),
            program.abstract_arguments,
            *map(workload.get_arguments, lane_nodes),
        )
        sources = [
            np.array(
                [slots.get(parent, {}).get(part, Slot(0, 0)) for parent, part in column], np.int32
            )
            for column in zip(*map(workload.get_inputs, lane_nodes), strict=True)
        ]
        targets = {}
        for part, layout in program.output_layouts.items():
            targets[part] = self._schedule.capacities[layout] + np.arange(
                len(lane_nodes), dtype="i4"
            )
            targets[part][list(nodes_by_lane)] = [
                slots[node][part].row for node in nodes_by_lane.values()
            ]
        executable = self._compile_batch(batch).result()
        shared = self._cache.upload_shared(first_node)
        start_time = time.perf_counter()
        self.stacks, info = executable(self.stacks, shared, arguments, sources, targets)
        jax.block_until_ready(info)
        seconds = (time.perf_counter() - start_time) * device_count / len(nodes_by_lane)
        device_kind = self._devices[0].device_kind
        for lane, node in nodes_by_lane.items():
            self._recorder.add_result(
                node, _LaneInfo(info, lane), seconds, device_kind, batch.width
            )

    def _compile_batch(self, batch: Batch) -> futures.Future[Compiled]:
        """Returns a future of the executable for the program and width of `batch`."""
        program = self._cache.get_program(batch.nodes[0])
        lower_fn = functools.partial(self._programs.lower_batch, program, batch.width)
        key = (program, batch.width, self._stack_key)
        return self._cache.compile_async(key, lower_fn, autotune=program.is_training)

    def _compile_transfer(
        self, lower_fn: Callable[[Layout, int], Lowered], layout: Layout
    ) -> futures.Future[Compiled]:
        """Returns a future of the executable that reads or writes states of `layout`."""
        key = (lower_fn.__name__, layout, self._stack_key)
        return self._cache.compile_async(
            key, lambda: lower_fn(layout, self._count_transfer_rows(layout))
        )

    def _count_transfer_rows(self, layout: Layout) -> int:
        """Returns the number of states of `layout` in one transfer to or from the host."""
        rows_per_device = _MAX_TRANSFER_BYTES // max(layout.nbytes * len(self._devices), 1)
        return min(max(rows_per_device, 1), self._schedule.capacities[layout]) * len(self._devices)

    def _plan_transfers(
        self, nodes: Sequence[Node]
    ) -> Iterator[tuple[Layout, Sequence[tuple[Node, Part]], np.ndarray]]:
        """Yields each transfer for `nodes`: a layout, its (node, part) pairs, and slots `[R, 2]`.

        The slots are padded to R = `_count_transfer_rows(layout)` with rows past the capacity.
        """
        parts_by_layout = collections.defaultdict(list)
        for node in nodes:
            for part, layout in node.operation.layouts.items():
                parts_by_layout[layout].append((node, part))
        for layout, all_parts in parts_by_layout.items():
            row_count = self._count_transfer_rows(layout)
            capacity = self._schedule.capacities[layout]
            for parts in itertools.batched(all_parts, row_count, strict=False):
                slots = [self._schedule.slots[node][part] for node, part in parts]
                slots += [Slot(0, capacity + index) for index in range(len(parts), row_count)]
                yield layout, parts, np.array(slots, np.int32)

    def _upload_states(self, nodes: Sequence[Node]) -> None:
        """Copies the states of `nodes` from the journal to their slots in the stacks."""
        for layout, parts, slots in self._plan_transfers(nodes):
            states = [getattr(self._recorder.load_state(node), part) for node, part in parts]
            states += states[:1] * (len(slots) - len(states))
            stacked_states = jax.tree.map(lambda *rows: np.stack(rows), *states)
            write_fn = self._compile_transfer(self._programs.lower_write, layout).result()
            self.stacks = write_fn(self.stacks, slots, stacked_states)

    def _read_states(self, nodes: Sequence[Node]) -> dict[Node, StateLoader]:
        """Starts to copy the states of `nodes` out of the stacks, and returns a loader for each."""
        sources: dict[Node, dict[Part, tuple[PyTree, int]]] = {node: {} for node in nodes}
        for layout, parts, slots in self._plan_transfers(nodes):
            read_fn = self._compile_transfer(self._programs.lower_read, layout).result()
            stacked_states = read_fn(self.stacks, slots)
            for row, (node, part) in enumerate(parts):
                sources[node][part] = stacked_states, row
        return {node: functools.partial(_fetch_level, node, sources[node]) for node in nodes}


class _LaneInfo(Mapping[str, np.ndarray]):
    """One lane of a batch's `info`. An array is copied to the host once, when first read."""

    def __init__(self, info: Mapping[str, jax.Array], lane: int) -> None:
        self._info, self._lane = info, lane

    def __getitem__(self, name: str) -> np.ndarray:
        return np.asarray(self._info[name])[self._lane]

    def __iter__(self) -> Iterator[str]:
        return iter(self._info)

    def __len__(self) -> int:
        return len(self._info)


def _fetch_level(node: Node, sources: Mapping[Part, tuple[PyTree, int]]) -> Level:
    """Returns the result of `node` on the host. `sources` has (stacked states, row) by part."""

    def fetch_row(stacked_states: PyTree, row: int) -> PyTree:
        return jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[row]), stacked_states)

    return node.make_level({part: fetch_row(*source) for part, source in sources.items()})
