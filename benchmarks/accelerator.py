"""Benchmarks a sweep on this machine's GPU against default and tuned PyTorch.

    python benchmarks/accelerator.py [--peers-python PATH] [--small]
    python benchmarks/accelerator.py [--target-config FILE] [--learners NAME ...]  # With no GPU.

It downloads nothing: the images are generated, in the shapes of MNIST and CIFAR. Each side has
exclusive use of the GPU, in a separate process. Ours is timed as `htcl run` at its defaults,
with an empty compilation cache and then a warm one. PyTorch is timed on its training steps only,
scaled to the same orders. Without a GPU it prints the schedule that an H100 would run.
"""

import dataclasses
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import tyro
from measuring import build_command, make_cache_environment, measure_process
from program_counts import count_step, schedule_for_gpu

import htcl_jax
from continual_jax.runs.terminal import print_table
from htcl_jax.study.setup import PreparedExperiment, prepare_experiment
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import make_plan


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Measures an accelerator."""

    peers_python: Path = Path(sys.executable)
    """A Python that has torch."""
    models: tuple[str, ...] = ("mlp", "resnet18")
    """The workloads to run, by model name."""
    small: bool = False
    """Runs both sides on a hundredth of the work, on any device, to show that they run."""
    target_config: Path | None = None
    """With no GPU: XLA's description of one, such as h100_sxm.txtpb from its repository. With
    jax[cuda13] installed, each training step is then compiled for it and counted."""
    learners: tuple[str, ...] = ("er",)
    """The learners whose training step is compiled and counted."""


class Workload(NamedTuple):
    """ER over all orders of `task_count` tasks, each with two classes of `class_size` images.

    `flags` are those of `htcl run`, and `width` is the vmap width for step counts. `peers` has the
    fields of `gpu_peers.StepJob` for each way to run PyTorch.
    """

    shape: tuple[int, int, int]
    task_count: int
    class_size: int
    flags: dict[str, Any]
    width: int
    peers: dict[str, dict[str, Any]]


_GRAPH = {"graph": True}
_TUNED = {"graph": True, "autocast": True}
WORKLOADS = {
    "mlp": Workload(
        (28, 28, 1),
        5,
        6000,
        {"epochs": 10, "batch_size": 64, "buffer": 50, "replay_batch": 50},
        120,
        {
            "defaults": {},
            "CUDA graph": _GRAPH,
            "batched products, TF32, graph": _GRAPH | {"lane_count": 120, "tf32": True},
            "batched products, autocast, graph": _TUNED | {"lane_count": 120},
            "that, compiled": _TUNED | {"lane_count": 120, "compiled": True},
        },
    ),
    "resnet18": Workload(
        (32, 32, 3),
        4,
        2496,
        {"epochs": 2, "batch_size": 32, "buffer": 500, "replay_batch": 32, "augment": "crop-flip"},
        8,
        {
            "defaults": {},
            "autocast, channels last, graph": _TUNED,
            "that, on 8 streams": _TUNED | {"stream_count": 8},
            "that, compiled, on 4 streams": _TUNED | {"stream_count": 4, "compiled": True},
        },
    ),
}


def generate_images(
    shape: tuple[int, ...], task_count: int, class_size: int
) -> dict[str, np.ndarray]:
    """Returns two noisy classes for each task, with `class_size` training images of each."""
    rng = np.random.default_rng(0)
    centres, arrays = rng.normal(128, 6, (2 * task_count, *shape)), dict[str, np.ndarray]()
    for suffix, count in (("", class_size), ("_test", class_size // 6)):
        y = np.arange(2 * task_count * count) % (2 * task_count)
        x = centres[y] + 40 * rng.standard_normal((len(y), *shape), np.float32)
        arrays |= {f"x{suffix}": x.clip(0, 255).astype(np.uint8), f"y{suffix}": y}
    return arrays


def prepare_workload(
    model: str, temp_directory: Path, small: bool = False, **overrides: Any
) -> tuple[dict[str, Any], PreparedExperiment]:
    """Returns the `htcl run` flags of the workload `model`, and the prepared experiment."""
    workload, path = WORKLOADS[model], temp_directory / f"{model}.npz"
    if not path.exists():
        sizes = (2, 48) if small else (workload.task_count, workload.class_size)
        np.savez(path, allow_pickle=False, **generate_images(workload.shape, *sizes))
    flags: dict[str, Any] = {"data": path, "model": model, "methods": ["er"], "orders": "all"}
    flags |= workload.flags | {"validation": 0}
    flags |= ({"epochs": 1, "hidden": [4, 8]} if small else {}) | overrides
    return flags, prepare_experiment(htcl_jax.Experiment(**flags))


def compare_with_pytorch(benchmark: Benchmark, model: str, temp_directory: Path) -> None:
    """Prints the wall time of `htcl run`, and step and sweep times for it and for PyTorch."""
    flags, prepared = prepare_workload(model, temp_directory, benchmark.small)
    directories = [temp_directory / f"{model}-{cache}" for cache in ("cold", "warm")]
    cold_seconds, warm_seconds = (
        measure_process(
            build_command("htcl", "run", flags | {"out": output_directory}),
            make_cache_environment(temp_directory),
        ).wall
        for output_directory in directories
    )
    cold_table, warm_table = (
        (output_directory / "accuracy.csv").read_bytes() for output_directory in directories
    )
    records = Journal(directories[1]).records
    plan = make_plan(prepared.methods, prepared.orders, [0])
    durations = [records[node.key]["seconds"] for node in plan.nodes if node.is_training]
    step_count = flags["epochs"] * math.ceil(len(prepared.stream.train[0].y) / flags["batch_size"])
    print(
        f"\n{model}: the command takes {cold_seconds:.1f} s with an empty cache, "
        f"and {warm_seconds:.1f} s warm."
    )
    print(f"The two runs' tables are {'equal' if cold_table == warm_table else 'DIFFERENT'}.")

    height, width, channels = WORKLOADS[model].shape
    job = {
        "model": model,
        "hidden": prepared.settings["hidden"],
        "input_shape": [height * width * channels] if model == "mlp" else [channels, height, width],
        "row_count": flags["batch_size"] + flags["replay_batch"],
        "step_count": 2 if benchmark.small else 400 if model == "mlp" else 30,
    }
    timings = {"ours": (sum(durations) / len(durations) / step_count, sum(durations))}
    for name, options in WORKLOADS[model].peers.items():
        script = Path(__file__).with_name("gpu_peers.py")
        step_seconds = float(
            measure_process([benchmark.peers_python, script, json.dumps(job | options)]).line
        )
        training_count = len(prepared.orders) * prepared.stream.tasks
        timings[f"PyTorch: {name}"] = step_seconds, step_seconds * step_count * training_count
    rows = [
        [
            name,
            f"{1e6 * step_seconds:,.1f}",
            f"{total_seconds:,.2f}",
            f"{total_seconds / sum(durations):,.2f}",
        ]
        for name, (step_seconds, total_seconds) in timings.items()
    ]
    print_table(["", "µs a step,\nfor each lane", "training,\nall orders, s", "over ours"], rows)


def check_agreement(temp_directory: Path) -> None:
    """Prints the accuracy difference between this device and the CPU on a float32 digits sweep."""
    runs = []
    for name, environment in (("device", {}), ("cpu", {"JAX_PLATFORMS": "cpu"})):
        flags = {"methods": ["ser", "ser+htcl"], "orders": 6, "epochs": 2, "precision": "float32"}
        measure_process(
            build_command("htcl", "run", flags | {"out": temp_directory / name}), environment
        )
        runs.append(htcl_jax.RunFolder(temp_directory / name).runs["accuracy"])
    differences = (runs[0] - runs[1]).abs()
    print(
        f"Against the CPU, accuracy differs by {differences.mean():.2f}, "
        f"and at most {differences.max():.2f}"
    )


def time_casper_fit(benchmark: Benchmark, temp_directory: Path) -> None:
    """Prints the time of `casper run --methods casper` on this device and on the CPU."""
    flags = {"methods": ["casper:steps=2" if benchmark.small else "casper"]}
    device_seconds, cpu_seconds = (
        measure_process(
            build_command("casper", "run", flags | {"out": temp_directory / name}), environment
        ).wall
        for name, environment in (("fit", {}), ("cpu-fit", {"JAX_PLATFORMS": "cpu"}))
    )
    print(f"Casper's fit takes {device_seconds:.1f} s, and {cpu_seconds:.1f} s on the CPU")


def print_step_counts(benchmark: Benchmark, model: str, temp_directory: Path) -> None:
    """Prints the schedule that an H100 would get and, given its description, each step's cost."""
    _, prepared = prepare_workload(model, temp_directory, precision="bfloat16")
    runner, schedule = schedule_for_gpu(prepared)
    trainings = [batch for batch in schedule.batches if batch.nodes[0].is_training]
    programs = {(runner.cache.get_program(b.nodes[0]), b.width) for b in schedule.batches}
    print(
        f"\n{model}: {sum(len(batch.nodes) for batch in trainings)} trainings in batches of "
        f"{[batch.width for batch in trainings]} lanes. In all, {len(schedule.batches)} batches "
        f"of {len(programs)} programs, on {schedule.device_bytes / 1e6:,.0f} MB of states."
    )
    rows, width = [], WORKLOADS[model].width
    for learner in benchmark.learners if benchmark.target_config else ():
        _, prepared = prepare_workload(
            model, temp_directory, precision="bfloat16", methods=[learner]
        )
        megabytes, *counts = count_step(prepared, width, benchmark.target_config or Path())
        rows.append([learner, f"{megabytes:,.1f}", *map(str, counts)])
    if rows:
        print_table(
            [f"a step at width {width}", "MB a lane", "kernels", "loops and branches"], rows
        )


def main(benchmark: Benchmark, temp_directory: Path) -> None:
    jax.config.update("jax_platforms", "cpu")  # This process must not allocate GPU memory.
    device = measure_process(
        [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    ).line
    print(f"On {device}, with jax {jax.__version__}")
    if device == "cpu" and not benchmark.small:
        for model in benchmark.models:
            print_step_counts(benchmark, model, temp_directory)
        return
    for model in benchmark.models:
        compare_with_pytorch(benchmark, model, temp_directory)
    check_agreement(temp_directory)
    time_casper_fit(benchmark, temp_directory)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(tyro.cli(Benchmark), Path(directory))
