"""Runs nodes depth first on a CPU, one per core at a time, which is the fastest CPU schedule."""

import functools
import time
from collections.abc import Sequence
from concurrent import futures

import jax
import numpy as np
from jax.stages import Compiled

from continual_jax.errors import UserError
from continual_jax.kernels.target import trace_for
from continual_jax.runs.devices import create_mesh, get_replicated_sharding
from continual_jax.type_aliases import PyTree
from htcl_jax.consolidation.base import Level
from htcl_jax.sweeping import recorder as recording
from htcl_jax.sweeping.plan import Node
from htcl_jax.sweeping.programs import ProgramCache, compute_checksum, get_layout, is_out_of_memory
from htcl_jax.sweeping.recorder import Recorder
from htcl_jax.sweeping.schedule import ReadyQueue
from htcl_jax.sweeping.workload import Input, Workload


class CoreRunner:
    """Computes nodes without `vmap`, on independent worker threads.

    Attributes:
      worker_count: the number of threads.
      cache: the compiled programs, which later runs reuse.
    """

    def __init__(self, workload: Workload, device: jax.Device, worker_count: int) -> None:
        self.worker_count, self._device = worker_count, device
        self.cache = ProgramCache(workload, get_replicated_sharding(create_mesh([device])))

    def compile_node(self, node: Node) -> futures.Future[Compiled]:
        """Returns a future of the executable for `node`, and starts compiling it if it is new."""
        program = self.cache.get_program(node)

        def lower_program() -> jax.stages.Lowered:
            with trace_for("cpu"), jax.default_device(self._device):
                return program.function.lower(*program.get_abstract_call(self.cache.sharding))

        return self.cache.compile_async(program, lower_program)

    def run(self, nodes: Sequence[Node], recorder: Recorder) -> None:
        """Computes `nodes` and passes their results to `recorder`.

        A parent that is not in `nodes` must have its state in the recorder's journal. On any
        exception, the finished work is committed before the exception propagates.
        """
        for node in nodes:
            self.compile_node(node)
        queue, live_states = ReadyQueue(nodes), dict[Node, Level]()
        running_nodes: dict[futures.Future[tuple[Level, dict[str, np.ndarray], float]], Node] = {}
        thread_pool = futures.ThreadPoolExecutor(self.worker_count)
        enable_x64 = jax.config.read("jax_enable_x64")

        def get_input(node: Node, source: Input) -> PyTree:
            if source.parent is None:
                template = get_layout(node, source).template
                return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), template)
            if source.parent not in live_states:
                live_states[source.parent] = recorder.load_state(source.parent)
            return getattr(live_states[source.parent], source.part)

        def save_states(finished_nodes: Sequence[Node], force: bool = False) -> None:
            unsaved_nodes, is_commit_due = recorder.get_states_to_save(finished_nodes, force)
            recorder.add_states(
                {node: functools.partial(Level, *live_states[node]) for node in unsaved_nodes}
            )
            if is_commit_due:
                recorder.commit()

        def finish_node(node: Node) -> None:
            queue.mark_finished(node)
            save_states([node])
            for candidate in (node, *node.parents):
                if not recorder.is_needed(candidate):
                    live_states.pop(candidate, None)

        try:
            while True:
                # Queue one extra node, so that no worker is idle while this thread records.
                while len(running_nodes) <= self.worker_count and (ready_node := queue.pop()):
                    if recorder.skip_if_parent_failed(ready_node):
                        finish_node(ready_node)
                        continue
                    inputs = [
                        get_input(ready_node, source)
                        for source in self.cache.workload.get_inputs(ready_node)
                    ]
                    call_arguments = (
                        self.compile_node(ready_node),
                        self.cache.upload_shared(ready_node),
                        inputs,
                    )
                    running_nodes[
                        thread_pool.submit(self.compute, ready_node, *call_arguments, enable_x64)
                    ] = ready_node
                if not running_nodes:
                    return
                timeout = recording.SECONDS_BETWEEN_COMMITS or None
                done_futures, _ = futures.wait(running_nodes, timeout, futures.FIRST_COMPLETED)
                for future in done_futures:
                    node = running_nodes.pop(future)
                    live_states[node], info, seconds = future.result()
                    recorder.add_result(node, info, seconds, self._device.device_kind, width=0)
                    finish_node(node)
                save_states([])
        except BaseException:
            thread_pool.shutdown(wait=False, cancel_futures=True)
            save_states([], force=True)
            raise
        finally:
            thread_pool.shutdown(wait=False)

    def compute(
        self,
        node: Node,
        executable: futures.Future[Compiled],
        shared: PyTree,
        inputs: list[PyTree],
        enable_x64: bool,
    ) -> tuple[Level, dict[str, np.ndarray], float]:
        """Computes `node` on a worker thread.

        Args:
          node: the node to compute.
          executable: from `compile_node`.
          shared: the node's shared arrays, on the device.
          inputs: one pytree for each of the workload's inputs of `node`.
          enable_x64: the value of `jax_enable_x64` on the main thread.

        Returns:
          The node's result, its `info` as NumPy arrays, and the elapsed seconds.
        """
        try:
            with jax.enable_x64(enable_x64):  # The setting is thread-local.
                compiled, start_time = executable.result(), time.perf_counter()
                outputs, info = compiled(shared, self.cache.workload.get_arguments(node), inputs)
                info = jax.device_get(jax.block_until_ready(info))
                if outputs:  # Computing the checksum in NumPy adds no compilation time.
                    info["checksum"] = compute_checksum(jax.device_get(outputs))
        except Exception as error:
            if is_out_of_memory(error):
                raise make_memory_error(node) from error
            raise
        return node.make_level(outputs), info, time.perf_counter() - start_time


def make_memory_error(node: Node) -> UserError:
    """Returns the error to raise if `node` runs out of memory even without batching."""
    return UserError(
        f"out of memory in one `{node.operation.kind}` step: use a smaller model, batch size or "
        "buffer, or fewer --devices"
    )
