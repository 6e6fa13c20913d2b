"""Runs one sweep across the processes of `jax.distributed`.

Every process plans the same sweep on its local copy of the data, and all run it synchronously on
one mesh of all their devices. Process 0 determines the pending nodes, and is the only writer.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.sharding import NamedSharding, PartitionSpec

from continual_jax.errors import UserError, require
from continual_jax.runs.devices import MESH_AXIS, count_cores, create_mesh, get_replicated_sharding
from continual_jax.runs.run_directory import compute_digest
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Plan
from htcl_jax.sweeping.schedule import find_pending_nodes


class ProcessGroup:
    """The processes that run one distributed sweep.

    Attributes:
      is_primary: whether this is process 0.
    """

    def __init__(self) -> None:
        self.is_primary = jax.process_index() == 0
        first_devices = [
            jax.local_devices(process_index)[0] for process_index in range(jax.process_count())
        ]
        self._mesh = create_mesh(first_devices)
        self._replicate_rows = jax.jit(
            lambda rows: rows, out_shardings=get_replicated_sharding(self._mesh)
        )
        self._failure: str | None = None

    def run(
        self,
        local_executor: Executor,
        plan: Plan,
        settings: Mapping[str, Any],
        journal: Journal,
        progress: bool,
    ) -> None:
        """Computes the nodes that process 0's `journal` lacks. Every process must call it.

        Args:
          local_executor: has the workload and this process's devices.
          plan: the nodes, which must be equal in all processes.
          settings: other values that must be equal in all processes.
          journal: in process 0, has the results so far and receives records and states. In other
            processes it receives only the records, at the end.
          progress: whether process 0 shows a progress bar.
        """
        executor = self._create_global_executor(local_executor, plan, settings)
        replica_journal = self._broadcast_journal(plan, journal)
        if self.is_primary:
            executor.run(plan, journal, progress, self._broadcast)
        else:
            executor.run(
                plan._replace(checkpoint_nodes={}), replica_journal, False, self._broadcast
            )
        records_json = self._broadcast(json.dumps(journal.records))
        if not self.is_primary:
            journal.commit(json.loads(records_json), {}, {})

    def all_gather(self, message: Any = None, failure: str | None = None) -> list[Any]:
        """Blocks until every process has called it, and returns their messages in process order.

        Args:
          message: a value that msgpack can serialise.
          failure: this process's error message, if it has failed.

        Raises:
          UserError: in every process, if any passes a `failure`, and again on every later call.
        """
        if self._failure is None:
            payload = serialization.msgpack_serialize([failure, message])
            payload_sizes = self._all_gather_array(np.array(len(payload), np.int32))
            padded_length = (
                1 << int(payload_sizes.max()).bit_length()
            )  # A power of 2 limits recompilation.
            rows = self._all_gather_array(np.frombuffer(payload.ljust(padded_length), np.uint8))
            replies = [
                serialization.msgpack_restore(row[:size].tobytes())
                for row, size in zip(rows, payload_sizes, strict=True)
            ]
            failures = [
                f"process {process_index}: {cause}"
                for process_index, (cause, _) in enumerate(replies)
                if cause
            ]
            if not failures:
                return [message for _, message in replies]
            self._failure = failures[0]
        raise UserError(self._failure)

    def _create_global_executor(
        self, local_executor: Executor, plan: Plan, settings: Mapping[str, Any]
    ) -> Executor:
        """Returns an executor for the devices of all processes.

        Raises:
          UserError: if a process has other `settings`, or another `plan`, than process 0.
        """
        nodes_digest = compute_digest([node.key for node in plan.nodes])
        job_json = json.dumps({**settings, "methods, code, orders and seeds": nodes_digest})
        runner = local_executor.mesh_runner
        hardware = [runner.mesh.size, runner.max_width or 0, runner.memory_bytes]
        jobs, device_counts, max_widths, memory_limits = zip(
            *self.all_gather([job_json, *hardware]), strict=True
        )
        for process_index, process_job in enumerate(map(json.loads, jobs)):
            for name, value in json.loads(jobs[0]).items():
                require(
                    process_job.get(name) == value,
                    f"process {process_index} has {name} = {process_job.get(name)}, not {value}: "
                    "give every process the same command and data",
                )
        devices = [
            device
            for process_index, device_count in enumerate(device_counts)
            for device in jax.local_devices(process_index)[:device_count]
        ]
        max_width = min(filter(None, max_widths), default=None)
        return Executor(local_executor.workload, devices, max_width, min(memory_limits))

    def _broadcast_journal(self, plan: Plan, journal: Journal) -> Journal:
        """Returns an in-memory journal with the same pending nodes as process 0's `journal`.

        It has the records of the finished nodes and, in processes other than 0, the states that the
        pending nodes read.
        """
        pending_nodes = find_pending_nodes(plan, journal) if self.is_primary else []
        pending_keys, frontier_keys = {node.key for node in pending_nodes}, journal.frontier_keys
        finished_records = {
            key: record for key, record in journal.records.items() if key not in pending_keys
        }
        parent_keys = {
            parent.key for node in pending_nodes for parent in node.parents
        } - pending_keys
        required_keys = sorted(key for key in parent_keys if key in frontier_keys or key in journal)
        records, required_keys = json.loads(
            self._broadcast(json.dumps([finished_records, required_keys]))
        )
        states = {}
        for key in required_keys:
            local_state = journal.load_state(key) if self.is_primary else None
            states[key] = self._broadcast(local_state)
        replica_journal = Journal()
        replica_journal.commit(records, {} if self.is_primary else states, {})
        return replica_journal

    def _broadcast(self, message: Any) -> Any:
        """Returns process 0's `message` in every process."""
        return self.all_gather(message if self.is_primary else None)[0]

    def _all_gather_array(self, local_array: np.ndarray) -> np.ndarray:
        """Returns every process's `local_array`, stacked as `[process_count, ...]`."""
        sharding = NamedSharding(self._mesh, PartitionSpec(MESH_AXIS))
        return np.asarray(
            self._replicate_rows(
                jax.make_array_from_process_local_data(sharding, local_array[None])
            )
        )


@contextlib.contextmanager
def init_distributed() -> Iterator[ProcessGroup]:
    """Initialises `jax.distributed` if necessary, and yields the `ProcessGroup`.

    An exception inside the context of any process stops all of them, with its message.

    Raises:
      UserError: if `jax.distributed` cannot be initialised, or another process fails.
    """
    if not jax.distributed.is_initialized():
        # The preemption service ignores SIGTERM, which a scheduler sends to cancel a job.
        jax.config.update("jax_enable_preemption_service", False)
        try:
            jax.distributed.initialize()
            jax.config.update("jax_num_cpu_devices", count_cores())
        except (ValueError, RuntimeError) as error:
            raise UserError(
                "--distributed needs srun or mpirun, or an earlier call of "
                f"jax.distributed.initialize ({str(error).splitlines()[0]})"
            ) from error
    process_group = ProcessGroup()
    try:
        yield process_group
    except BaseException as error:
        with contextlib.suppress(UserError):
            process_group.all_gather(failure=str(error) or type(error).__name__)
        raise
    process_group.all_gather()
