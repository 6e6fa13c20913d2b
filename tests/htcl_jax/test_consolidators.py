import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from continual_jax.stream import pool
from htcl_jax import parse_method
from htcl_jax.consolidation.base import Group, Level
from tests.toys import FLAGS, make_toy_network, make_toy_stream

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)
STREAM = make_toy_stream()


def flatten_params(state):
    return np.asarray(ravel_pytree(state.weights.params)[0])


def make_group(tasks, state, past_count):
    buffer = state.buffer and state.buffer.examples
    return Group(pool(STREAM.train, tasks), np.array(tasks), buffer, np.int32(past_count))


def test_merge_and_catch_up_are_eq_7_on_the_cumulative_loss():
    text = "er+htcl:levels=3,curvature=exact,damping=5,clip=0.05"
    method = parse_method(text, make_toy_network(STREAM), FLAGS)
    learner, learn = method.learner, jax.jit(method.learner.learn)
    old_state, _ = learn(learner.init(KEY), pool(STREAM.train, [0]), KEY)
    local_state, _ = learn(old_state, pool(STREAM.train, [1]), KEY)
    data = make_group([1, 2], old_state, past_count=1)
    unravel = ravel_pytree(old_state.weights.params)[1]

    def loss_fn(w):
        state = old_state.with_params(unravel(w))
        current_loss = learner.loss(state, data.train)[data.train.real].mean()
        return (2 * current_loss + learner.loss(state, data.buffer).mean()) / 3

    derivatives = jax.jit(lambda w: (jax.grad(loss_fn)(w), jax.hessian(loss_fn)(w)))

    def apply_eq_7(w, eta):
        gradient, hessian = derivatives(w)
        values, vectors = np.linalg.eigh(hessian)
        damped = vectors * (np.maximum(values, 0) + 5) @ vectors.T
        gradient = np.clip(gradient, -0.05, 0.05)
        return w + eta * np.linalg.solve(damped, 5 * (flatten_params(local_state) - w) - gradient)

    first_level, second_level = method.consolidators
    merged, info = jax.jit(first_level.merge)(Level(old_state), local_state, data, KEY)
    assert info["retries"] == 0
    np.testing.assert_allclose(
        flatten_params(merged.state), apply_eq_7(flatten_params(old_state), 0.9), atol=1e-9
    )
    np.testing.assert_array_equal(merged.state.buffer.x, local_state.buffer.x)
    finished, _ = jax.jit(second_level.finish)(Level(old_state), local_state, data, KEY)
    np.testing.assert_allclose(
        flatten_params(finished.state),
        apply_eq_7(apply_eq_7(flatten_params(old_state), 0.45), 0.45),
        atol=1e-9,
    )


def test_fedavg_weights_each_model_by_its_examples():
    method = parse_method("finetune+fedavg", make_toy_network(STREAM), FLAGS)
    merge, _, start, _ = method.consolidators[0]
    states = [method.learner.init(jax.random.key(seed)) for seed in range(3)]
    level = start(states[0])
    for task in range(3):
        level, _ = merge(level, states[task], make_group([task], states[task], task), KEY)
    sizes = [len(task.y) for task in STREAM.train]
    expected = np.average(list(map(flatten_params, states)), axis=0, weights=sizes)
    np.testing.assert_allclose(flatten_params(level.state), expected, atol=1e-12)
