"""Tests of the regularised and projected learners against NumPy references for a linear model."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy.optimize import lsq_linear
from scipy.special import softmax

from continual_jax.kernels.target import trace_for
from continual_jax.learners import ewc, gem
from continual_jax.learners.task_gradients import make_dense_operator
from continual_jax.stream import pool
from tests.continual_jax.test_learners import KEY, append_ones, build_learner, get_linear_weights
from tests.toys import (
    BatchNormMLP,
    assert_trees_close,
    make_linear_network,
    make_toy_network,
    make_toy_stream,
)

pytestmark = pytest.mark.usefixtures("float64")
ORDER = (1, 2, 0)


def compute_cross_entropy_gradient(w, x, y):
    x = append_ones(x)
    return x.T @ (softmax(x @ w, axis=1) - np.eye(w.shape[1])[y]) / len(y)


def run_momentum_sgd(w, gradient_fn):
    """Returns the weights before and after each of three steps of SGD with momentum."""
    path, velocity = [w], 0
    for _ in range(3):
        velocity = 0.9 * velocity + gradient_fn(path[-1])
        path.append(path[-1] - 0.05 * velocity)
    return path


def train_tasks(name, stream, **options):
    """Yields each task in `ORDER`, with the states before and after three full-batch steps."""
    flags = {"epochs": 3, "batch_size": 64, "replay_batch": 64, "weight_decay": 0}
    learner = build_learner(name, make_linear_network(stream), **flags, **options)
    state, learn = learner.init(KEY), jax.jit(learner.learn)
    for task in ORDER:
        before, (state, _) = state, learn(state, pool(stream.train, [task]), KEY)
        yield task, before, state


def to_matrix(state, params):
    return get_linear_weights(state.with_params(params))


def project_reference(gradient, past_gradients, margin):
    if (past_gradients @ gradient >= 0).all():
        return gradient
    matrix = np.vstack([past_gradients.T, np.sqrt(1e-3) * np.eye(len(past_gradients))])
    target = np.concatenate([-gradient, np.zeros(len(past_gradients))])
    return gradient + lsq_linear(matrix, target, (margin, np.inf), "bvls").x @ past_gradients


def test_ewc_penalises_the_distance_from_each_earlier_tasks_weights():
    stream, anchors = make_toy_stream(), []
    for task, before, after in train_tasks("ewc", stream, strength=3.0, samples=64):

        def gradient_fn(w, task=task):
            return compute_cross_entropy_gradient(w, *stream.train[task]) + sum(
                3 * f * (w - a) for f, a in anchors
            )

        expected = run_momentum_sgd(get_linear_weights(before), gradient_fn)[-1]
        np.testing.assert_allclose(get_linear_weights(after), expected, atol=1e-12)
        fisher_increment = to_matrix(after, after.memory.fisher) - to_matrix(
            before, before.memory.fisher
        )
        assert (fisher_increment > 0).all()
        anchors.append((fisher_increment, expected))


def test_the_fisher_estimate_converges_to_the_expectation_over_labels():
    stream = make_toy_stream(scenario="class")
    network, examples = make_linear_network(stream), pool(stream.train, [0])
    state = build_learner("finetune", network).init(KEY)
    estimates = jax.vmap(
        lambda key: ewc.estimate_fisher_diagonal(network, state.weights, examples, key)
    )
    mean = jax.tree.map(lambda a: a.mean(axis=0), estimates(jax.random.split(KEY, 4000)))
    x = append_ones(stream.train[0].x)
    p = softmax(x @ get_linear_weights(state), axis=1)
    np.testing.assert_allclose(to_matrix(state, mean), x.T**2 @ (p * (1 - p)) / len(x), rtol=0.04)


def test_si_importance_is_each_weights_contribution_to_the_loss_decrease():
    stream, importance = make_toy_stream(), 0
    for task, before, after in train_tasks("si", stream, strength=2.0, xi=0.05):
        start, data = get_linear_weights(before), stream.train[task]

        def gradient_fn(w, start=start, data=data, importance=importance):
            return compute_cross_entropy_gradient(w, *data) + 2 * 2.0 * importance * (w - start)

        path = run_momentum_sgd(start, gradient_fn)
        loss_decrease = sum(
            -compute_cross_entropy_gradient(path[i], *data) * (path[i + 1] - path[i])
            for i in range(3)
        )
        importance = np.maximum(importance + loss_decrease / ((path[-1] - start) ** 2 + 0.05), 0)
        np.testing.assert_allclose(get_linear_weights(after), path[-1], atol=1e-12)
        np.testing.assert_allclose(to_matrix(after, after.memory), importance, atol=1e-12)


@pytest.mark.parametrize(
    ("scenario", "task_outputs", "distilled_outputs"),
    [
        ("domain", [[0, 1]] * 3, [[], [[0, 1]], [[0, 1]]]),
        ("class", [list(range(6))] * 3, [[], [[2, 3]], [[2, 3, 4, 5]]]),
        ("task", [[2, 3], [4, 5], [0, 1]], [[], [[2, 3]], [[2, 3], [4, 5]]]),
    ],
)
def test_lwf_distils_only_the_outputs_of_earlier_tasks(scenario, task_outputs, distilled_outputs):
    stream = make_toy_stream(scenario=scenario)
    steps = train_tasks("lwf", stream, strength=0.7, temperature=3.0)
    for past_count, (task, before, after) in enumerate(steps):
        teacher, data = get_linear_weights(before), stream.train[task]

        def gradient_fn(w, past_count=past_count, teacher=teacher, data=data):
            total, x = np.zeros_like(w), append_ones(data.x)
            total[:, task_outputs[past_count]] = compute_cross_entropy_gradient(
                w[:, task_outputs[past_count]], *data
            )
            for columns in distilled_outputs[past_count]:
                p, q = (softmax(x @ m[:, columns] / 3, axis=1) for m in (w, teacher))
                total[:, columns] += (
                    0.7
                    * past_count
                    / len(distilled_outputs[past_count])
                    * 3
                    * x.T
                    @ (p - q)
                    / len(x)
                )
            return total / (1 + 0.7 * past_count)

        np.testing.assert_allclose(
            get_linear_weights(after), run_momentum_sgd(teacher, gradient_fn)[-1], atol=1e-12
        )


@pytest.mark.parametrize("name", ["gem", "agem"])
def test_a_gradient_that_conflicts_with_the_buffer_is_projected(name):
    stream, was_projected = make_toy_stream(scenario="class"), []
    for task, before, after in train_tasks(name, stream, buffer=12, margin=0.2):
        x, y, tasks = (np.asarray(column)[: before.buffer.seen] for column in before.buffer[:3])

        def gradient_fn(w, task=task, x=x, y=y, tasks=tasks):
            raw_gradient = result = compute_cross_entropy_gradient(w, *stream.train[task]).ravel()
            if len(y) and name == "gem":
                past_gradients = [
                    compute_cross_entropy_gradient(w, x[tasks == t], y[tasks == t]).ravel()
                    for t in set(tasks)
                ]
                result = project_reference(raw_gradient, np.array(past_gradients), 0.2)
            elif len(y):
                past_gradients = compute_cross_entropy_gradient(w, x, y).ravel()
                result = (
                    raw_gradient
                    - min(raw_gradient @ past_gradients, 0)
                    / (past_gradients @ past_gradients)
                    * past_gradients
                )
            was_projected.append(not np.allclose(raw_gradient, result))
            return result.reshape(w.shape)

        expected = run_momentum_sgd(get_linear_weights(before), gradient_fn)[-1]
        np.testing.assert_allclose(get_linear_weights(after), expected, atol=1e-10)
    assert any(was_projected)


@jax.jit
def project_gradient(gradient, past_gradients, margin):
    return gem.project_gradient(
        gradient, make_dense_operator(past_gradients, lambda flat: flat), margin
    )


@given(st.integers(0, 2**16), st.sampled_from([0.0, 0.5]), st.sampled_from([12, 9000]))
def test_the_projection_is_the_quadratic_programs_solution(seed, margin, weight_count):
    rng = np.random.default_rng(seed)
    past_gradients = rng.normal(size=(5, weight_count)) * 10 ** rng.uniform(-2, 1, (5, 1))
    past_gradients[rng.integers(5)] = 0  # A task with nothing in the buffer.
    gradient = rng.normal(size=weight_count)
    with jax.enable_x64():
        result = project_gradient(gradient, past_gradients, margin)
    np.testing.assert_allclose(
        result, project_reference(gradient, past_gradients, margin), atol=1e-8
    )


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@given(st.integers(0, 2**16), st.sampled_from([2, 20]), st.sampled_from([0.0, 0.9, 0.999]))
def test_pivoting_solves_badly_conditioned_problems(platform, seed, size, correlation):
    rng = np.random.default_rng(seed)
    rows = correlation * rng.normal(size=30) + (1 - correlation) * rng.normal(size=(size, 30))
    rows *= rng.choice([-1, 1], (size, 1)) * 10 ** rng.uniform(-2, 1, (size, 1))
    matrix, linear = rows @ rows.T + gem.RIDGE * np.eye(size), rows @ rng.normal(size=30)
    factor = np.linalg.cholesky(matrix)
    expected, _ = optimize.nnls(factor.T, -np.linalg.solve(factor, linear))
    with jax.enable_x64(), trace_for(platform):
        actual = jax.jit(gem.solve_nonnegative)(matrix, linear)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("name", ["ewc", "si", "lwf", "gem", "agem"])
def test_padding_and_empty_slots_change_nothing(name):
    stream = make_toy_stream(scenario="task")
    learner = build_learner(name, make_toy_network(stream, BatchNormMLP(6)), samples=64, buffer=40)
    learn, clean_state = jax.jit(learner.learn), learner.init(KEY)
    dirty_state = clean_state._replace(
        buffer=clean_state.buffer and clean_state.buffer._replace(x=clean_state.buffer.x + 1e3)
    )
    for task in (1, 0):
        padded = pool(stream.train, [task])
        dirty_examples = pool(stream.train, [task], round_up=True)
        dirty_examples.x[~dirty_examples.real] = 1e3
        clean_state = learn(clean_state, padded, KEY)[0]
        dirty_state = learn(dirty_state, dirty_examples, KEY)[0]
    assert_trees_close(
        (dirty_state.weights, dirty_state.memory), (clean_state.weights, clean_state.memory), 1e-7
    )
