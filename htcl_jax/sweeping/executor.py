"""Computes the nodes of a plan, with the schedule that suits the devices."""

import contextlib
import logging
from collections.abc import Mapping, Sequence

import jax

from continual_jax.errors import UserError
from continual_jax.kernels.target import is_cpu_target, trace_for
from continual_jax.runs import terminal
from continual_jax.runs.devices import count_cores, create_mesh, find_host_device, get_memory_limit
from htcl_jax.sweeping.core_runner import CoreRunner, make_memory_error
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.levels import LevelSchedule
from htcl_jax.sweeping.mesh_runner import BroadcastFn, MeshRun, MeshRunner
from htcl_jax.sweeping.plan import Node, Plan
from htcl_jax.sweeping.programs import is_out_of_memory
from htcl_jax.sweeping.recorder import Recorder
from htcl_jax.sweeping.schedule import estimate_live_bytes, find_pending_nodes
from htcl_jax.sweeping.workload import Workload


class Executor:
    """Runs plans of one workload, and caches its compiled programs between runs.

    Accelerators run batches of nodes level by level, with `MeshRunner`. So does a CPU that has
    several JAX devices or a `max_width` above 1. Otherwise each core computes one node at a time,
    with `CoreRunner`. Order-free methods use the CPU cores even if there are accelerators, on
    which they would take longer to compile.

    Args:
      workload: defines what the nodes compute.
      devices: from `choose_devices`.
      max_width: the maximum number of lanes on a device. By default 1 on a CPU, and otherwise as
        many as fit in memory.
      memory_bytes: the memory of one device. By default, the limit that the first device reports.
    """

    def __init__(
        self,
        workload: Workload,
        devices: Sequence[jax.Device],
        max_width: int | None = None,
        memory_bytes: int | None = None,
    ) -> None:
        self.workload, self.devices = workload, devices
        mesh, self._is_cpu = create_mesh(list(dict.fromkeys(devices))), is_cpu_target()
        max_width = max_width or (1 if self._is_cpu else None)
        memory_bytes = memory_bytes or get_memory_limit(devices[0])
        self.mesh_runner = MeshRunner(workload, mesh, max_width, memory_bytes)
        self._uses_mesh = not self._is_cpu or mesh.size > 1 or max_width != 1
        host = None if mesh.is_multi_process else find_host_device()
        worker_count = len(devices) if self._is_cpu else count_cores()
        self.core_runner = host and CoreRunner(workload, host, worker_count)

    def run(
        self,
        plan: Plan,
        journal: Journal,
        progress: bool = False,
        broadcast: BroadcastFn = lambda value: value,
        widths: Mapping[Node, int] | None = None,
    ) -> None:
        """Computes the nodes that `journal` lacks. After an out-of-memory error, halves the width.

        Args:
          plan: the nodes, and which of them get a checkpoint.
          journal: has the results so far, and receives the new ones.
          progress: whether to show a progress bar.
          broadcast: returns process 0's value, to synchronise a distributed run's processes.
          widths: if set, every node runs on the mesh at its width here, which reproduces the
            floating-point rounding of an earlier run. An out-of-memory error is then not retried.
        """
        while pending_nodes := find_pending_nodes(plan, journal):
            progress_total = progress * sum(node.counts_as_progress for node in pending_nodes)
            host_nodes, schedule = self._schedule_nodes(plan, pending_nodes, widths)
            mesh_run = None
            try:
                with (
                    terminal.show_progress("trainings and merges", progress_total) as advance,
                    contextlib.closing(
                        Recorder(self.workload, plan, pending_nodes, journal, advance)
                    ) as recorder,
                ):
                    # The mesh's programs compile in the background while the host nodes run.
                    mesh_run = schedule and MeshRun(self.mesh_runner, schedule, recorder)
                    if host_nodes:
                        assert self.core_runner
                        self.core_runner.run(host_nodes, recorder)
                    if mesh_run:
                        mesh_run.run(broadcast)
                return
            except Exception as error:
                if widths or not (mesh_run and is_out_of_memory(error)):
                    raise
                self._halve_width(mesh_run, error)

    def estimate_live_bytes(self, plan: Plan, journal: Journal) -> int:
        """Returns the peak bytes, over all devices, of the states that pending nodes read."""
        host_nodes, schedule = self._schedule_nodes(plan, find_pending_nodes(plan, journal))
        mesh_bytes = schedule.device_bytes * self.mesh_runner.mesh.size if schedule else 0
        worker_count = self.core_runner.worker_count if self.core_runner else 0
        return max(mesh_bytes, estimate_live_bytes(host_nodes, worker_count))

    def estimate_training_memory(self, plan: Plan, journal: Journal) -> tuple[int, int]:
        """Returns the maximum width and the maximum bytes per device among pending trainings."""
        host_nodes, schedule = self._schedule_nodes(plan, find_pending_nodes(plan, journal))
        with trace_for("cpu"):
            widths_and_bytes = [
                (1, self.core_runner.cache.get_program(node).lane_bytes)
                for node in host_nodes
                if node.is_training and self.core_runner
            ]
        for (node, *_), width, _ in schedule.batches if schedule else ():
            if node.is_training:
                program = self.mesh_runner.cache.get_program(node)
                widths_and_bytes.append(
                    (width, width * self.mesh_runner.estimate_lane_bytes(program))
                )
        widths, byte_counts = zip((1, 0), *widths_and_bytes, strict=True)
        return max(widths), max(byte_counts)

    def _schedule_nodes(
        self, plan: Plan, pending_nodes: list[Node], widths: Mapping[Node, int] | None = None
    ) -> tuple[list[Node], LevelSchedule | None]:
        """Returns the `pending_nodes` that run on CPU cores, and the mesh's schedule, if any."""
        host_nodes, mesh_nodes = ([], pending_nodes) if widths else self._split_nodes(pending_nodes)
        if not mesh_nodes:
            return host_nodes, None
        planned_mesh_nodes = plan.nodes if widths else self._split_nodes(plan.nodes)[1]
        return host_nodes, self.mesh_runner.schedule_nodes(planned_mesh_nodes, mesh_nodes, widths)

    def _split_nodes(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Partitions `nodes` into those for the CPU cores and those for the mesh."""
        host_nodes: list[Node] = []
        mesh_nodes: list[Node] = []
        for node in nodes:
            prefers_host = not self._is_cpu and node.operation.method.is_order_free
            is_on_host = self.core_runner and (prefers_host or not self._uses_mesh)
            (host_nodes if is_on_host else mesh_nodes).append(node)
        return host_nodes, mesh_nodes

    def _halve_width(self, failed_run: MeshRun, error: Exception) -> None:
        """Frees the stacks of `failed_run`, and sets `max_width` to half its last batch's width.

        Raises:
          UserError: from `error`, if that width is 1 or the mesh spans several processes.
        """
        width, failed_run.stacks = failed_run.batch.width, []
        if width == 1:
            raise make_memory_error(failed_run.batch.nodes[0]) from error
        if self.mesh_runner.mesh.is_multi_process:  # A retry would desynchronise the processes.
            raise UserError(f"out of memory with {width} lanes: give fewer --lanes") from error
        self.mesh_runner.max_width = width // 2
        logging.getLogger(__name__).warning(
            "note: out of memory with %d lanes, going on with %d", width, width // 2
        )
