"""Times one convnet training step inside a sweep, in a bare JAX loop, and in PyTorch.

    python benchmarks/convnet_step.py [--data-dir DIR] [--peers-python PATH]

Run it on one core. The work is ER on three two-class tasks of CIFAR-100, with 32 current and 32
replayed images a step. The sweep's time includes its evaluations.
docs/performance.md has the results.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax
import tyro
from measuring import time_call
from peer_jobs import PEER_NAMES, export_tasks, time_peer

from continual_jax.kernels.target import get_default_precision
from continual_jax.learners.settings import Training
from continual_jax.runs.terminal import print_table
from continual_jax.type_aliases import Params
from htcl_jax import Experiment, Sweep
from htcl_jax.study.setup import PreparedExperiment, prepare_experiment

EPOCHS, BATCH_SIZE, REPEAT_COUNT = 8, 32, 3


def make_bare_loop(prepared: PreparedExperiment, step_count: int) -> Callable[[], Any]:
    """Returns a function that runs `step_count` jitted steps on one on-device batch."""
    network, optimizer = prepared.network, Training().transformation()
    x, y = prepared.stream.train[0].take(slice(2 * BATCH_SIZE))  # type: ignore[arg-type]
    batch = network.scaled(jax.numpy.asarray(x)), jax.numpy.asarray(y)

    def loss_fn(params: Params, x: jax.Array, y: jax.Array) -> jax.Array:
        logits = network.module.apply({"params": params}, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    @jax.jit
    def train_step(
        params: Params, opt_state: optax.OptState, x: jax.Array, y: jax.Array
    ) -> tuple[Params, optax.OptState]:
        updates, opt_state = optimizer.update(jax.grad(loss_fn)(params, x, y), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    params = network.init(jax.random.key(0)).params

    def run_loop() -> Any:
        carry = params, optimizer.init(params)
        for _ in range(step_count):
            carry = train_step(*carry, *batch)
        return jax.block_until_ready(carry)

    return run_loop


def main(data_dir: Path | None = None, peers_python: Path = Path(sys.executable)) -> None:
    settings: dict[str, Any] = {"model": "convnet", "augment": "none", "methods": ("er",)}
    settings |= {"tasks": 3, "order": (0, 1, 2), "epochs": EPOCHS, "buffer": BATCH_SIZE}
    workloads: dict[str, Callable[[], Any]] = {}
    for precision in dict.fromkeys([get_default_precision(), "float32"]):
        prepared = prepare_experiment(
            Experiment("cifar100", data_dir, classes_per_task=2, precision=precision, **settings)
        )
        workloads[f"in a sweep, {precision}"] = Sweep(
            prepared.stream, prepared.methods, prepared.orders
        ).run
    step_count = EPOCHS * sum(-(-len(split.y) // BATCH_SIZE) for split in prepared.stream.train)
    workloads["bare, with XLA's convolutions"] = make_bare_loop(prepared, step_count)
    # Runs are interleaved, and taking the minimum time excludes compilation.
    rounds = [
        {name: time_call(function) for name, function in workloads.items()}
        for _ in range(REPEAT_COUNT)
    ]
    min_seconds = {name: min(timings[name] for timings in rounds) for name in workloads}
    with tempfile.TemporaryDirectory() as temp_directory:
        job = export_tasks(prepared, Path(temp_directory, "tasks.npz"))
        for peer in ("loop", "autocast"):
            min_seconds[PEER_NAMES[peer]] = time_peer(peers_python, peer, job, prepared.orders[0])[
                "wall"
            ]
    reference_seconds = next(iter(min_seconds.values()))
    rows = [
        [name, f"{1000 * s / step_count:.2f}", f"{s / reference_seconds:.2f}"]
        for name, s in min_seconds.items()
    ]
    print_table(["step", "ms", "over the first"], rows)


if __name__ == "__main__":
    tyro.cli(main)
