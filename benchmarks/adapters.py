"""Measures LoRA on MiniLM: memory per sweep lane, and merging factors against merging products.

    python benchmarks/adapters.py [--data-dir DIR]

The tasks are pairs of newsgroups, truncated to 32 tokens. docs/performance.md has the figures.
"""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import casper_jax
import continual_jax as cj
from casper_jax.protocols import Context, LabelledNetwork, Score
from continual_jax.network import interpolate_trees
from continual_jax.type_aliases import Params
from htcl_jax import Experiment, Sweep
from htcl_jax.methods.method import count_bytes
from htcl_jax.study.setup import PreparedExperiment, prepare_experiment

RANK = 8


def prepare_newsgroups(
    data_dir: Path | None, task_count: int, learner: str, options: str = ""
) -> PreparedExperiment:
    """Prepares `task_count` two-class newsgroup tasks for `learner` with LoRA adapters."""
    settings: dict[str, Any] = {"backbone": "sentence-transformers/all-MiniLM-L6-v2", "tokens": 32}
    settings |= {
        "classes_per_task": 2,
        "tasks": task_count,
        "methods": (f"{learner}:lora={RANK}{options}",),
    }
    return prepare_experiment(Experiment("20newsgroups", data_dir, orders=1, **settings))


class Adapters:
    """A `Suite` for casper_codes.py: an adapter and a head for each of eight pairs of groups."""

    def __init__(self, data_dir: Path | None) -> None:
        prepared = prepare_newsgroups(data_dir, 8, "finetune")
        assert prepared.stream.raw
        self._stream, learner = prepared.stream.raw(), prepared.methods[0].learner
        network, key = cj.with_adapters(prepared.network, RANK), jax.random.key(0)
        self._apply = jax.jit(lambda p, x: network.logits(cj.Weights(p, {}), x, x[:, 0]))
        # Adapters start from the store's seeded weights, which take no storage, with B at zero.
        start = jax.tree.map_with_path(
            lambda path, a: a * ("lora_B" not in jax.tree_util.keystr(path)),
            casper_jax.Cascade().initial(prepared.methods[0].state_shapes.weights.params),
        )
        learn = functools.partial(jax.jit(learner.learn), cj.State(cj.Weights(start, {})))
        tasks = [self._stream.task(task).train for task in range(self._stream.tasks)]
        self.trained = [jax.device_get(learn(task, key)[0].weights.params) for task in tasks]
        self.context = Context(0, [start] * len(tasks))

    def network(self, task: int) -> LabelledNetwork:
        inputs = self._stream.train[task].x[::2]
        return LabelledNetwork(self.trained[task], self._apply, inputs, classifier=True)

    def score(self, task: int, params: Params) -> Score:
        x, y = self._stream.evaluation[task]
        batches = np.resize(x, (-(-len(x) // 64), 64, x.shape[1]))
        logits = np.concatenate([self._apply(params, batch) for batch in batches])[: len(x)]
        return Score(100 * float(np.mean(logits.argmax(1) == y)), logits)


def interpolate_products(old: Params, new: Params, fraction: float) -> Params:
    """Returns adapters of twice the rank whose A B interpolates the `old` and `new` products."""

    def merge_leaf(path: jax.tree_util.KeyPath, a: jax.Array, b: jax.Array) -> jax.Array:
        if "lora_A" in (name := jax.tree_util.keystr(path)):
            return jnp.hstack([a, b])
        return (
            jnp.vstack([(1 - fraction) * a, fraction * b])
            if "lora_B" in name
            else a + fraction * (b - a)
        )

    return jax.tree.map_with_path(merge_leaf, old, new)


def measure_lane_bytes(prepared: PreparedExperiment) -> int:
    """Returns the bytes of one training lane, from the compiler's memory analysis."""
    sweep = Sweep(prepared.stream, prepared.methods, prepared.orders)
    training = next(node for node in sweep.plan.nodes if node.is_training)
    assert sweep.executor.core_runner
    sizes: Any = sweep.executor.core_runner.compile_node(training).result().memory_analysis()
    return 2 * sizes.output_size_in_bytes + sizes.temp_size_in_bytes


def main(data_dir: Path | None = None) -> None:
    prepared = prepare_newsgroups(data_dir, 2, "er")
    (method,), key = prepared.methods, jax.random.key(0)
    sizes = {
        "the backbone, held once": count_bytes(method.frozen),
        "a state": count_bytes(method.state_shapes),
        "a lane in training": measure_lane_bytes(prepared),
        "a lane with batches of one": measure_lane_bytes(
            prepare_newsgroups(data_dir, 2, "er", ",batch_size=1")
        ),
    }
    for name, size in sizes.items():
        print(f"{name}: {size / 1e6:.2f} MB")

    assert prepared.stream.raw
    stream, learn = prepared.stream.raw(), jax.jit(method.learner.learn)
    first_state, _ = learn(method.learner.init(key), stream.task(0).train, key)
    old_params = first_state.weights.params
    new_params = learn(first_state, stream.task(1).train, key)[0].weights.params
    x, y = map(np.concatenate, zip(*stream.evaluation, strict=True))
    predict_merged_factors, predict_merged_products = (
        jax.jit(cj.with_adapters(prepared.network, rank).logits_in_batches)
        for rank in (RANK, 2 * RANK)
    )
    for fraction in (0.5, 0.9):
        factor_predictions = predict_merged_factors(
            cj.Weights(interpolate_trees(old_params, new_params, fraction), {}), x, y
        ).argmax(1)
        product_predictions = predict_merged_products(
            cj.Weights(interpolate_products(old_params, new_params, fraction), {}), x, y
        ).argmax(1)
        print(
            f"η = {fraction}: accuracy {100 * np.mean(factor_predictions == y):.2f} by factors and "
            f"{100 * np.mean(product_predictions == y):.2f} by products; "
            f"{np.sum(factor_predictions != product_predictions)} of {len(y)} answers differ"
        )


if __name__ == "__main__":
    tyro.cli(main)
