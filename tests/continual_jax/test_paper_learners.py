"""iCaRL, DualNet, SR, MER and BCL against NumPy implementations of their definitions."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, softmax

from continual_jax.examples import Examples
from continual_jax.learners import dualnet, icarl
from continual_jax.learners.bcl import bcl
from continual_jax.learners.mer import mer
from continual_jax.learners.settings import Replay, Training
from continual_jax.learners.sr import sr
from continual_jax.stream import pool
from tests.toys import assert_trees_close, make_linear_network, make_toy_network, make_toy_stream

pytestmark = pytest.mark.usefixtures("float64")
KEY = jax.random.key(0)
LR = 0.1
ONE_STEP = Training(epochs=1, batch_size=64, lr=LR, momentum=0, weight_decay=0)
FULL_BUFFER_REPLAY = Replay(buffer=6, replay_batch=6)


def get_weight_matrix(state):
    layer = state.weights.params["Dense_0"]
    return np.vstack([layer["kernel"], layer["bias"]])


def append_ones(x):
    return np.c_[x, np.ones(len(x))]


def compute_logit_gradients(w, x, y):
    return softmax(append_ones(x) @ w, axis=1) - np.eye(w.shape[1])[y]


def compute_gradient(w, x, y):
    return append_ones(x).T @ compute_logit_gradients(w, x, y) / len(y)


def train_two_tasks(learner, stream):
    learn = jax.jit(learner.learn)
    first_state, _ = learn(learner.init(KEY), pool(stream.train, [0]), KEY)
    return first_state, learn(first_state, pool(stream.train, [1]), KEY)[0]


def test_mer_interpolates_towards_the_result_of_buffer_and_current_batch_steps():
    stream = make_toy_stream()
    learner = mer(make_linear_network(stream), ONE_STEP, FULL_BUFFER_REPLAY, draws=2, gamma=0.3)
    first_state, second_state = train_two_tasks(learner, stream)
    w = start = get_weight_matrix(first_state)
    for x, y in (first_state.buffer[:2], first_state.buffer[:2], stream.train[1]):
        w = w - LR * compute_gradient(w, x, y)
    np.testing.assert_allclose(
        get_weight_matrix(second_state), start + 0.3 * (w - start), atol=1e-9
    )


def test_bcl_uses_gradients_at_adversarial_inputs_and_lookahead_weights():
    stream = make_toy_stream()
    learner = bcl(make_linear_network(stream), ONE_STEP, FULL_BUFFER_REPLAY, beta=0.7, epsilon=0.4)
    first_state, second_state = train_two_tasks(learner, stream)
    x, y = (np.concatenate(pair) for pair in zip(stream.train[1], first_state.buffer, strict=False))
    w = get_weight_matrix(first_state)
    input_gradient = compute_logit_gradients(w, x, y) @ w[:-1].T
    x_adversarial = x + 0.4 * input_gradient / np.linalg.norm(input_gradient, axis=1, keepdims=True)
    clean_gradient = compute_gradient(w, x, y)
    total = 0.7 * compute_gradient(w, *stream.train[1]) + compute_gradient(w, x_adversarial, y)
    total += compute_gradient(w - LR * clean_gradient, x, y) - clean_gradient
    np.testing.assert_allclose(get_weight_matrix(second_state), w - LR * total, atol=1e-9)


def test_sr_adds_the_gradient_of_its_penalty_at_the_true_singular_value():
    stream = make_toy_stream()
    learner = sr(make_linear_network(stream), ONE_STEP, strength=0.2)
    w = np.random.default_rng(0).normal(size=(5, 2))
    left, (sigma, _), right = np.linalg.svd(w[:-1], full_matrices=False)
    start = learner.init(KEY).with_params({"Dense_0": {"kernel": w[:-1], "bias": w[-1]}})
    learn, task = jax.jit(learner.learn), pool(stream.train, [0])
    for _ in range(60):  # Only the power iteration state is retained.
        start = start._replace(memory=learn(start, task, KEY)[0].memory)
    spectral = 4 * (sigma**2 - 1) * sigma * np.outer(left[:, 0], right[0])
    penalty_gradient = np.vstack([spectral, 4 * (w[-1] @ w[-1]) * w[-1]])
    expected = w - LR * (compute_gradient(w, *stream.train[0]) + 0.2 * penalty_gradient)
    np.testing.assert_allclose(get_weight_matrix(learn(start, task, KEY)[0]), expected, atol=1e-7)


def normalise_rows(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def herd_reference(features, count):
    """Returns the indices that Algorithm 4 of Rebuffi et al. selects."""
    indices = []
    for k in range(1, min(count, len(features)) + 1):
        means = (features[indices].sum(axis=0) + features) / k
        distances = np.linalg.norm(features.mean(axis=0) - means, axis=1)
        distances[indices] = np.inf
        indices.append(int(distances.argmin()))
    return indices


herd = jax.jit(icarl.compute_herding_ranks, static_argnums=(2, 3))


@given(st.integers(0, 1000), st.integers(9, 20))
def test_herding_matches_the_reference_algorithm(seed, real_count):
    features = normalise_rows(np.random.default_rng(seed).normal(size=(20, 5)))
    y, is_real = np.arange(20) % 3, np.arange(20) < real_count
    with jax.enable_x64():
        ranks = np.asarray(herd(features, Examples(features, y, y, is_real), 3, 4))
    assert np.isinf(ranks[~is_real]).all()
    for label in range(3):
        in_class = (y == label) & is_real
        selected_indices = np.argsort(ranks[in_class])[: np.isfinite(ranks[in_class]).sum()]
        assert selected_indices.tolist() == herd_reference(features[in_class], 4)


@pytest.mark.parametrize("scenario", ["class", "domain"])
def test_icarl_distils_old_outputs_and_predicts_by_balanced_exemplar_means(scenario):
    stream = make_toy_stream(scenario=scenario)
    learner = icarl.icarl(make_linear_network(stream), ONE_STEP, buffer=8)
    first_state, second_state = train_two_tasks(learner, stream)
    (x, y), w = stream.train[1], get_weight_matrix(first_state)
    inputs = append_ones(np.concatenate([first_state.buffer.x, x]))
    outputs = expit(inputs @ w)
    targets = np.eye(w.shape[1])[np.concatenate([first_state.buffer.y, y])]
    distilled = np.s_[:, :2] if scenario == "class" else np.s_[:8]
    targets[distilled] = outputs[distilled]
    expected = w - LR * inputs.T @ (outputs - targets) / len(inputs)
    np.testing.assert_allclose(get_weight_matrix(second_state), expected, atol=1e-9)

    classes = [(x[y == label], label) for x, y in stream.train[:2] for label in np.unique(y)]
    exemplars = [x[herd_reference(normalise_rows(x), 2)] for x, _ in classes]
    assert {r.tobytes() for r in np.asarray(second_state.buffer.x)} == {
        row.tobytes() for rows in exemplars for row in rows
    }
    means = normalise_rows(np.array([normalise_rows(rows).mean(axis=0) for rows in exemplars]))
    x = stream.evaluation[0].x
    nearest = np.linalg.norm(normalise_rows(x)[:, None] - means, axis=2).argmin(axis=1)
    predicted = learner.predict(second_state, x, np.zeros(len(x), int)).argmax(axis=1)
    assert predicted.tolist() == [classes[index][1] for index in nearest]


def test_barlow_twins_is_the_distance_of_the_cross_correlation_from_the_identity():
    a, b = 10 * np.random.default_rng(0).normal(size=(2, 30, 4))
    squared = (np.corrcoef(a.T, b.T)[:4, 4:] - np.eye(4)) ** 2
    expected = np.trace(squared) + 2e-3 * (squared.sum() - np.trace(squared))
    assert dualnet.compute_barlow_twins_loss(a, b) == pytest.approx(expected, rel=1e-4)


def test_dualnet_slow_steps_skip_the_fast_path_which_multiplies_the_slow_features():
    stream = make_toy_stream()
    network = make_toy_network(stream)
    zero_lr_training = Training(epochs=1, lr=1e-30, momentum=0, weight_decay=0)
    learner = dualnet.dualnet(network, zero_lr_training, FULL_BUFFER_REPLAY, slow_lr=0.01)
    start = learner.init(KEY)
    state, _ = jax.jit(learner.learn)(start, pool(stream.train, [0]), KEY)
    before, after = start.weights.params, state.weights.params
    for name in ("Dense_0", "Dense_1"):
        assert_trees_close(after[name], before[name])
    change = after["slow"]["Dense_0"]["kernel"] - before["slow"]["Dense_0"]["kernel"]
    assert np.abs(change).max() > 1e-4

    def apply_dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    x = stream.evaluation[0].x
    slow, fast = (
        apply_dense(p["Dense_0"], network.scaled(x)).clip(0) for p in (after["slow"], after)
    )
    logits = learner.predict(state, x, np.zeros(len(x), int))
    np.testing.assert_allclose(logits, apply_dense(after["Dense_1"], slow * fast), atol=1e-9)
