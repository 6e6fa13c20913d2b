import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import continual_jax as cj
from continual_jax.learners.joint import joint
from tests.toys import make_linear_network, make_toy_stream


@pytest.mark.slow
def test_er_ace_excludes_earlier_classes_from_the_current_batch_softmax():
    stream, key = make_toy_stream(scenario="class"), jax.random.key(0)
    learner = cj.er_ace(make_linear_network(stream), optax.sgd(0.1), replay=5)
    old_task, new_task = (stream.task(task).train for task in (0, 1))
    state = learner.end(learner.begin(learner.init(key), old_task)[0], old_task, key)
    state = state._replace(buffer=cj.buffer.offer(state.buffer, old_task, key))
    _, loss = jax.jit(learner.step)(*learner.begin(state, new_task), key)

    def compute_cross_entropy(x, y, first_class):
        logits = x @ np.asarray(state.weights.params["Dense_0"]["kernel"])
        return np.mean(logsumexp(logits[:, first_class:], axis=1) - logits[range(len(y)), y])

    expected = compute_cross_entropy(*stream.train[1], 2) + compute_cross_entropy(
        *map(np.asarray, state.buffer[:2]), 0
    )
    np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.slow
def test_gdumb_balances_its_buffer_and_is_independent_of_earlier_weights():
    stream, key = make_toy_stream(scenario="domain"), jax.random.key(0)
    learner = cj.gdumb(make_linear_network(stream), buffer=12, passes=1)
    learn, final_kernels = jax.jit(learner.learn), []
    for seed in (0, 1):
        state = learner.init(jax.random.key(seed))
        for task, count_per_class in enumerate((6, 3, 2)):
            state, _ = learn(state, stream.task(task).train, key)
            classes = 2 * state.buffer.task + state.buffer.y
            assert np.bincount(classes).tolist() == [count_per_class] * (2 * task + 2)
        final_kernels.append(state.weights.params["Dense_0"]["kernel"])
    np.testing.assert_array_equal(*final_kernels)


def test_joint_label_smoothing_matches_optax_and_noise_scales_with_the_inputs():
    stream, key = make_toy_stream(scenario="class"), jax.random.key(0)
    network, task = make_linear_network(stream), stream.task(0).train
    learner = joint(network, optax.sgd(0.1), smoothing=0.2)
    state = learner.init(key)
    _, loss = jax.jit(learner.step)(*learner.begin(state, task), key)
    (x, y), weights = stream.train[0], state.weights
    labels = optax.smooth_labels(jax.nn.one_hot(y, 6), 0.2)
    expected = optax.softmax_cross_entropy(network.logits(weights, x, y), labels).mean()
    np.testing.assert_allclose(loss, expected, rtol=1e-5)

    inputs = cj.Inputs((6,), "float32", scale=(40.0,))
    noisy_network = cj.Network(nn.Sequential([lambda x: x]), stream.head, inputs, noise=0.5)
    noisy_inputs, _ = noisy_network.train_logits(
        cj.Weights({}, {}), noisy_network.blank_examples(2000), key
    )
    np.testing.assert_allclose(noisy_inputs.std(), 0.5, rtol=0.03)
