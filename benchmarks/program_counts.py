"""Counts what an accelerator would do, on a machine without one. `accelerator.py` prints these."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from continual_jax.kernels.target import trace_for
from continual_jax.runs.compilation import get_compiler_options
from continual_jax.runs.devices import create_mesh
from htcl_jax.study.setup import PreparedExperiment
from htcl_jax.sweeping.levels import LevelSchedule
from htcl_jax.sweeping.mesh_runner import MeshRunner
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.stacks import StackPrograms
from htcl_jax.sweeping.supervised import SupervisedWorkload

_GPU_MEMORY_BYTES = 60 << 30  # What JAX takes of an H100's 80 GB.
_NON_KERNELS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast")
_OPERATION = re.compile(r"^ +(?:ROOT )?(%\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.MULTILINE)


class StepCounts(NamedTuple):
    """The costs of one training step.

    Attributes:
      megabytes: the size of the kernels' operands and results, per lane.
      kernel_count: the number of kernel launches.
      control_flow_count: the loops and branches, each of which may wait for the host.
    """

    megabytes: float
    kernel_count: int
    control_flow_count: int


def schedule_for_gpu(prepared: PreparedExperiment) -> tuple[MeshRunner, LevelSchedule]:
    """Returns the schedule that one H100 would get."""
    mesh = create_mesh(jax.devices()[:1])
    runner = MeshRunner(SupervisedWorkload(prepared.stream), mesh, None, _GPU_MEMORY_BYTES)
    nodes = make_plan(prepared.methods, prepared.orders, [0]).nodes
    with trace_for("gpu"):
        return runner, runner.schedule_nodes(nodes, nodes)


def count_step(prepared: PreparedExperiment, width: int, target_config: Path) -> StepCounts:
    """Compiles the sweep's training program for the GPU in `target_config`, and counts a step."""
    runner, schedule = schedule_for_gpu(prepared)
    node = next(batch.nodes[0] for batch in schedule.batches if batch.nodes[0].is_training)
    gpu = topologies.get_topology_desc(
        platform="cuda", target_config=target_config.read_text(), topology="1x1x1"
    ).devices[0]
    programs = StackPrograms(create_mesh([gpu]), schedule.capacities)
    with trace_for("gpu"):
        lowered = programs.lower_batch(runner.cache.get_program(node), width)
    options = get_compiler_options(gpu, lowered, autotune=True) | {"xla_gpu_autotune_level": 0}
    hlo = lowered.compile(options).as_text() or ""
    computations = dict(re.findall(r"^(%\S+) \(.*?\{$(.*?)^\}$", hlo, re.MULTILINE | re.DOTALL))
    bodies = [computations[name] for name in re.findall(r"body=(%[\w.-]+)", hlo)]
    # Only the loop over steps writes a state's arrays after multiplying matrices.
    steps = [_count_body(body, computations) for body in bodies if "transpose(jvp" in body]
    byte_count, *counts = max(steps)
    return StepCounts(byte_count / 1e6 / width, *counts)


def _count_body(body: str, computations: dict[str, str]) -> tuple[Any, int, int]:
    operations = _OPERATION.findall(body)
    sizes = {name: _count_bytes(shape) for name, shape, *_ in operations}
    byte_count = kernel_count = control_flow_count = 0
    for name, _, opcode, operands, attributes in operations:
        if opcode in ("while", "conditional"):
            control_flow_count += 1
        elif opcode not in _NON_KERNELS:
            fused = "".join(computations[c] for c in re.findall(r"calls=(%[\w.-]+)", attributes))
            # A kernel that indexes an array reads no more of it than it writes.
            limit = sizes[name] if re.search(r" (gather|dynamic-slice)\(", fused) else math.inf
            reads = (min(sizes[operand], limit) for operand in re.findall(r"%[\w.-]+", operands))
            byte_count += sizes[name] + int(sum(reads))
            kernel_count += 1
    return byte_count, kernel_count, control_flow_count


def _count_bytes(shape: str) -> int:
    return sum(
        max(int(bits or 8) // 8, 1) * math.prod(map(int, filter(None, dimensions.split(","))))
        for bits, dimensions in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    )
