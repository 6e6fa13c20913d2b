import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from continual_jax.learners.table import LEARNERS
from continual_jax.network import Inputs, Network
from continual_jax.runs.options import resolve_options
from continual_jax.stream import pool
from tests.toys import (
    FLAGS,
    BatchNormMLP,
    assert_trees_close,
    make_linear_network,
    make_toy_network,
    make_toy_stream,
)

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)


def build_learner(name, network, **flags):
    entry = LEARNERS[name]
    return entry.build(network, resolve_options(name, {}, entry.options, FLAGS | flags))


def get_linear_weights(state):
    layer = state.weights.params["Dense_0"]
    return np.vstack([layer["kernel"], layer["bias"]])


def append_ones(x):
    return np.column_stack([x, np.ones(len(x))])


def compute_reference_gradient(name, w, teacher, task, buffer):
    """Returns the gradient that defines learner `name` on a linear model, for α = 0.3, β = 0.7."""

    def compute_ce_gradient(x, y):
        return x.T @ (softmax(x @ w, axis=1) - np.eye(2)[y]) / len(y)

    def compute_mse_gradient(x, target):
        return 2 * x.T @ (x @ w - target) / target.size

    x, y = append_ones(task.x), task.y
    if name == "finetune" or not buffer.seen:
        return compute_ce_gradient(x, y)
    old_x, old_y = append_ones(buffer.x), np.asarray(buffer.y)
    if name == "er":
        return compute_ce_gradient(np.vstack([x, old_x]), np.concatenate([y, old_y]))
    der = compute_ce_gradient(x, y) + 0.3 * compute_mse_gradient(old_x, np.asarray(buffer.logits))
    return {
        "der": der,
        "derpp": der + 0.7 * compute_ce_gradient(old_x, old_y),
        "ser": der + compute_ce_gradient(old_x, old_y) + 0.7 * compute_mse_gradient(x, x @ teacher),
    }[name]


@pytest.mark.parametrize("name", ["finetune", "er", "der", "derpp", "ser"])
def test_training_follows_the_learners_definition(name):
    stream = make_toy_stream()
    network = make_linear_network(stream)
    full_batch = {"epochs": 3, "batch_size": 64, "replay_batch": 64, "fill": "task"}
    learner = build_learner(
        name, network, **full_batch, alpha=0.3, beta=0.7, weight_decay=0.1, proximal=2
    )
    state, learn = learner.init(KEY), jax.jit(learner.learn)
    for task in (1, 0):
        w = start = get_linear_weights(state)
        velocity = 0
        for _ in range(3):
            gradient = compute_reference_gradient(name, w, start, stream.train[task], state.buffer)
            velocity = 0.9 * velocity + gradient + 0.1 * w + 2 * (w - start)
            w = w - 0.05 * velocity
        state, _ = learn(state, pool(stream.train, [task]), KEY)
        np.testing.assert_allclose(get_linear_weights(state), w, atol=1e-12)


@pytest.mark.parametrize(("fill", "epochs"), [("task", 2), ("step", 1)])
def test_stored_logits_are_the_models_outputs_at_insertion(fill, epochs):
    stream = make_toy_stream()
    learner = build_learner(
        "der", make_toy_network(stream), fill=fill, epochs=epochs, batch_size=64
    )
    start = learner.init(KEY)
    end, _ = jax.jit(learner.learn)(start, pool(stream.train, [0]), KEY)
    source = end if fill == "task" else start
    assert_trees_close(end.buffer.logits, learner.predict(source, end.buffer.x, end.buffer.task))
    assert end.buffer.seen == len(stream.train[0].y)


@pytest.mark.parametrize(("fill", "optimizer"), [("task", "sgd"), ("step", "adam")])
def test_padding_affects_neither_weights_nor_batch_statistics(fill, optimizer):
    stream = make_toy_stream()
    learner = build_learner(
        "ser", make_toy_network(stream, BatchNormMLP(2)), fill=fill, optimizer=optimizer
    )
    padded = pool(stream.train, [0])
    padded.x[~padded.real] = 1e3
    unpadded = jax.tree.map(lambda column: column[padded.real], padded)
    assert len(unpadded.y) < len(padded.y)
    learn, state = jax.jit(learner.learn), learner.init(KEY)
    # Empty slots are padding too.
    dirty_state = state._replace(buffer=state.buffer._replace(x=jnp.full_like(state.buffer.x, 1e3)))
    assert_trees_close(learn(dirty_state, padded, KEY), learn(state, unpadded, KEY), 1e-7)


def test_refresh_gives_batchnorm_the_statistics_of_the_data():
    stream = make_toy_stream()
    network = Network(BatchNormMLP(2), stream.head, Inputs((4,), "float32"))
    weights, examples = network.init(KEY), pool(stream.train, [2])
    hidden = examples.x @ np.asarray(weights.params["Dense_0"]["kernel"])
    stats = network.refresh(weights, examples, KEY).stats["batch_stats"]["BatchNorm_0"]
    assert_trees_close(stats, {"mean": hidden.mean(axis=0), "var": hidden.var(axis=0)})
