"""Times one feature through the API, in a fresh process. `every_feature.py` runs this.

It takes a kind and its settings as JSON, and prints for each operation the seconds of `start_up`,
of `compilation` (tracing included) and of `steady` work, and a baseline's name (`rival`) and
seconds (`limit`). The default baseline is the time of the matrix products at the peak FLOP rate.
"""

import functools
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

Timings = dict[str, dict[str, Any]]
_compile_spans: list[tuple[float, float]] = []


def record_compile_span(
    event: str, start_time: float, end_time: float, **kwargs: str | int
) -> None:
    if event.startswith("/jax/core/compile/"):
        _compile_spans.append((start_time, end_time))


def get_process_age() -> float:
    return time.time() - psutil.Process().create_time()


def time_operation(
    function: Callable[[], Any], flops: float = 0, start_up: float = 0
) -> dict[str, Any]:
    """Returns the seconds of `function()`, split into `compilation` and `steady` work."""
    _compile_spans.clear()
    start_time = time.time()
    jax.block_until_ready(function())
    seconds, compilation, covered_until = time.time() - start_time, 0.0, start_time
    for start, end in sorted(_compile_spans):  # The spans of nested functions overlap.
        compilation = compilation + max(end - max(start, covered_until), 0)
        covered_until = max(covered_until, end)
    steady = seconds - compilation
    return {"start_up": start_up, "compilation": compilation, "steady": steady, "flops": flops}


def time_baseline(name: str, function: Callable[[], Any]) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore"):
        return {"rival": name, "limit": time_operation(function)["steady"]}


def measure_peak_flop_rate() -> float:
    square, multiply = jax.numpy.ones((1024, 1024)), jax.jit(lambda a: a @ a)
    return 2 * 1024**3 / min(time_operation(lambda: multiply(square))["steady"] for _ in range(10))


def count_flops(function: Callable[..., Any], *arguments: Any) -> float:
    costs: Any = jax.jit(function).lower(*arguments).cost_analysis()
    return costs["flops"]


def time_sweep(settings: dict[str, Any]) -> Timings:
    """Times a sweep. FLOPs count the training steps, on the batch and one replay batch."""
    from continual_jax.learners.table import LEARNERS
    from htcl_jax import Experiment, Sweep
    from htcl_jax.study.setup import prepare_experiment

    _, stream, network, (method,), orders, *_ = prepare_experiment(Experiment(**settings))
    sweep = Sweep(stream, [method], orders, devices=1)
    timing = time_operation(sweep.run, start_up=get_process_age())
    if method.is_order_free:
        return {
            "": timing | time_sklearn_refits(method.settings["learner"], sweep, stream, network)
        }

    options, key = method.settings, jax.random.key(0)
    network = LEARNERS[options["learner"]].wrap_network(network)
    batch_size = options["batch_size"]
    trains_on_buffer = LEARNERS[
        options["learner"]
    ].has_custom_training  # Its steps are on its buffer alone.
    replay_size = (
        0
        if trains_on_buffer
        else min(options.get("buffer", 0), options.get("replay_batch") or batch_size)
    )
    batch = network.blank_examples(batch_size + replay_size)
    gradient = jax.grad(lambda weights: network.train_logits(weights, batch, key)[0].sum())
    trainings = [node for node in sweep.plan.nodes if node.operation.kind == "train"]
    row_count = sum(len(stream.train[task].y) for node in trainings for task in node.tasks)
    row_count = len(trainings) * options["buffer"] if trains_on_buffer else row_count
    step_count = options["passes" if trains_on_buffer else "epochs"] * row_count / batch_size
    return {"": timing | {"flops": step_count * count_flops(gradient, method.state_shapes.weights)}}


def time_sklearn_refits(learner: str, sweep: Any, stream: Any, network: Any) -> dict[str, Any]:
    """Times scikit-learn, fitted to each set of tasks that `sweep` evaluates."""
    from direct_baselines import CLASSIFIERS

    def compute_features(splits: Any) -> np.ndarray:
        x = np.concatenate([network.scaled(split.x).reshape(len(split.x), -1) for split in splits])
        if learner != "ranpac":
            return x
        return np.maximum(
            x @ np.random.default_rng(0).normal(size=(x.shape[1], 2000)).astype("f4"), 0
        )

    x, x_evaluation = compute_features(stream.train), compute_features(stream.evaluation)
    y = np.concatenate([split.y for split in stream.train])
    task = np.repeat(np.arange(stream.tasks), [len(split.y) for split in stream.train])

    def fit_task_subsets() -> None:
        for learned in {
            node.learned_task_mask for node in sweep.plan.nodes if node.operation.kind == "evaluate"
        } - {0}:
            model, rows = CLASSIFIERS[learner](), (learned >> task) & 1 > 0
            model.fit(x[rows], y[rows])
            model.predict(x_evaluation)

    return time_baseline("scikit-learn", fit_task_subsets)


def time_deployment(settings: dict[str, Any]) -> Timings:
    """Times a `Deployment` on one order, task by task. Its baseline is a PyTorch peer."""
    from htcl_jax import Deployment, Experiment
    from htcl_jax.study.setup import prepare_experiment

    prepared = prepare_experiment(Experiment(**settings))
    stream, setting_names = prepared.stream, ("hidden", "epochs", "batch_size", "buffer")
    options = {name: prepared.settings[name] for name in setting_names}
    deployment = Deployment(settings["methods"][0], [[0, 1]] * stream.tasks, "domain", **options)

    def learn_and_predict() -> None:
        for split in stream.train:
            deployment.learn(*split)
        for split in stream.evaluation:
            deployment.predict(split.x)

    return {"": time_operation(learn_and_predict, start_up=get_process_age())}


def time_data_loading(settings: dict[str, Any]) -> Timings:
    """Times loading and validating a user's file, against the library call that only reads it."""
    from direct_baselines import READERS

    from continual_jax.data.loading import load_dataset
    from htcl_jax import Experiment

    path, start_up = Path(settings["data"]), get_process_age()
    READERS[path.suffix](path)  # Neither side pays for imports.
    timing = time_operation(lambda: load_dataset(Experiment(**settings), True), start_up=start_up)
    return {"": timing | time_baseline("a bare read", lambda: READERS[path.suffix](path))}


def time_backbone(settings: dict[str, Any]) -> Timings:
    """Times feature extraction on random images, which are never in the cache."""
    from continual_jax import load_backbone
    from continual_jax.backbones.files import SMALL_RESNET18

    images = np.random.default_rng().integers(256, size=(settings["images"], 32, 32, 3), dtype="u1")
    model, start_up = load_backbone(*SMALL_RESNET18), get_process_age()
    timing = time_operation(lambda: model(images, cache=True), 0, start_up)
    flops = count_flops(model.embed, model.model.params, images[:1].astype("f4"))
    return {"": timing | {"flops": len(images) * flops}}


def time_cascade(settings: dict[str, Any]) -> Timings:
    """Times each operation on a store of `networks` heads, each a rank-one change of the start."""
    from casper_jax import Cascade, TaskNetwork
    from continual_jax.models.mlp import MLP
    from continual_jax.runs import checkpoints

    rng, model, network_count = np.random.default_rng(0), MLP((32,), 2), settings.pop("networks")
    inputs = rng.normal(size=(256, settings.pop("inputs"))).astype("f4")
    store = Cascade(**settings)
    start = store.initial(model.init(jax.random.key(0), inputs))

    def perturb_array(array: jax.Array) -> np.ndarray:
        sides = [rng.normal(size=length) for length in array.shape]
        return np.asarray(array + 0.02 * functools.reduce(np.multiply.outer, sides), "f4")

    def make_network() -> TaskNetwork:
        return TaskNetwork(jax.tree.map(perturb_array, start), model.apply, inputs, classifier=True)

    networks = {str(number): make_network() for number in range(network_count)}
    replacement = make_network()
    start_up = get_process_age()
    timings = {"add": time_operation(lambda: store.add_many(networks), start_up=start_up)}
    # The default store needs each input's gradient, and the outputs of a few candidates.
    forward_flops = count_flops(model.apply, start, inputs)
    refit_flops = 6 * forward_flops
    generation_flops = 2.0 * sum(leaf.size for leaf in jax.tree.leaves(start))
    timings["add"]["flops"] = network_count * refit_flops
    if store.levels:
        refit_flops, generation_flops = count_root_flops(store, start, network_count)
        # Fitted through its descendants, a new root takes three times the steps.
        timings["add"]["flops"] = refit_flops * (3 if store.settings.fit == "through" else 1)
    if store.settings.fit != "through":
        return timings
    names = list(store) * 100
    arrays = checkpoints.flatten_tree(
        {name: make_network.params for name, make_network in networks.items()}
    )
    with tempfile.TemporaryDirectory() as directory:
        path, npz_path = Path(directory, "store.casper"), Path(directory, "store.npz")
        write_baseline = time_baseline(
            "NumPy's zip", lambda: np.savez_compressed(npz_path, allow_pickle=False, **arrays)
        )
        read_baseline = time_baseline("NumPy's zip", lambda: dict(np.load(npz_path)))
        scaled_read_baseline = read_baseline | {
            "limit": read_baseline["limit"] * 100 / network_count
        }
        return timings | {
            "replace": time_operation(lambda: store.replace("0", **vars(replacement)), refit_flops),
            "get 100 times": time_operation(
                lambda: [*map(store.get, names[:100])], 100 * generation_flops
            )
            | ({} if store.levels else scaled_read_baseline),
            "describe": time_operation(store.describe) | read_baseline,
            "save": time_operation(lambda: store.save(path)) | write_baseline,
            "load": time_operation(lambda: Cascade.load(path).get("0")) | read_baseline,
        }


def count_root_flops(store: Any, start: Any, network_count: int) -> tuple[float, float]:
    """Returns the FLOPs of one refit of the root, and of generating one network."""
    from casper_jax.hypernetworks.chunks import Layout

    net, shapes = store.state.net, tuple(leaf.shape for leaf in jax.tree.leaves(start))
    descent_flops = 0.0
    for _ in range(1, store.levels):
        descent_flops = (
            descent_flops + 2 * net.size * Layout(net.child.shapes, net.chunk).chunk_count
        )
        net = net.child
    head_flops, options = 2 * net.size * Layout(shapes, net.chunk).chunk_count, store.settings
    subtree_count = min(options.subtrees, -(-network_count // options.fan_out))
    # A gradient takes three times the forward products.
    step_flops = (
        subtree_count * 3 * (descent_flops + min(options.fan_out, network_count) * head_flops)
    )
    return options.steps * step_flops, descent_flops + head_flops


def time_study(settings: dict[str, Any]) -> Timings:
    """Times `casper run`, from the data to the plot. FLOPs count the training of the heads."""
    from casper_jax import Experiment, run

    experiment = Experiment(**settings)
    timing = time_operation(lambda: run(experiment), start_up=get_process_age())
    resolved_settings = experiment.settings()
    weight_count = (784 if resolved_settings["data"] == "mnist" else 64) * resolved_settings[
        "hidden"
    ][0]
    flops = resolved_settings["tasks"] * resolved_settings["head_steps"] * 64 * 4 * weight_count
    return {"": timing | {"flops": flops}}


if __name__ == "__main__":
    jax.monitoring.register_event_time_span_listener(record_compile_span)
    probes = {
        "sweep": time_sweep,
        "deployment": time_deployment,
        "data": time_data_loading,
        "backbone": time_backbone,
        "cascade": time_cascade,
        "study": time_study,
    }
    timings, peak_flop_rate = probes[sys.argv[1]](json.loads(sys.argv[2])), measure_peak_flop_rate()
    limits = {
        name: {"rival": "products", "limit": t["flops"] / peak_flop_rate}
        for name, t in timings.items()
    }
    print(json.dumps({name: limits[name] | timing for name, timing in timings.items()}))
