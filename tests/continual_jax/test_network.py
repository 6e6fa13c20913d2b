import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from continual_jax.errors import UserError
from continual_jax.examples import Examples
from continual_jax.kernels.cpu import multiply_unfolded
from continual_jax.models.mlp import MLP
from continual_jax.network import Inputs, Network, describe_inputs
from continual_jax.stream import Head
from tests.toys import make_toy_network, make_toy_stream

KEY = jax.random.key(0)
HEAD = Head("task", ((0, 1), (2, 3, 4)))
sample_normal = np.random.default_rng(0).standard_normal


def test_the_task_scenario_reads_that_tasks_head_and_no_surplus_output():
    network = Network(MLP((), 6), HEAD, Inputs((1,), "float32"))
    params = {"Dense_0": {"kernel": np.zeros((1, 6)), "bias": np.arange(6.0)}}
    weights = network.init(KEY)._replace(params=params)
    logits = network.logits(weights, np.zeros((2, 1)), np.array([0, 1]))
    assert logits[0, :2].tolist() == [0, 1] and logits[1].tolist() == [3, 4, 5]
    assert logits[0].argmax() == 1


def test_a_model_with_the_wrong_output_count_is_rejected():
    with pytest.raises(UserError, match=r"needs \(6,\)"):
        Network(MLP((), 5), HEAD, Inputs((1,), "float32")).init(KEY)


def test_scaling_is_fitted_only_on_training_data():
    stream = make_toy_stream()
    train, inputs = np.concatenate([task.x for task in stream.train]), describe_inputs(stream.train)
    np.testing.assert_allclose(inputs.shift, train.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(inputs.scale, train.std(axis=0), rtol=1e-5)


def test_batched_logits_equal_those_of_one_pass():
    network = make_toy_network(make_toy_stream())
    weights, x, task = network.init(KEY), sample_normal((1201, 4), "f"), np.zeros(1201, int)
    batched = network.logits_in_batches(weights, x, task)
    np.testing.assert_allclose(batched, network.logits(weights, x, task), atol=1e-5)


@pytest.mark.parametrize(
    "row_count, input_count, output_count", [(5, 7, 3), (5, 20, 3), (1024, 4, 3)]
)
def test_bfloat16_products_are_exact_on_small_integers_to_second_order(
    row_count, input_count, output_count
):
    shapes = ((row_count, input_count), (input_count, output_count), (row_count, output_count))
    x, kernel, cotangent = (np.round(2 * sample_normal(shape, "f")) for shape in shapes)

    def differentiate_twice(dot):
        def compute_output_and_vjp(x, kernel):
            output, pullback = jax.vjp(dot, x, kernel)
            return output, pullback(cotangent)

        return jax.jit(lambda *primals: jax.jvp(compute_output_and_vjp, primals, primals))(
            x, kernel
        )

    bfloat16_dot = functools.partial(multiply_unfolded, lambda x: x, jnp.bfloat16)
    jax.tree.map(
        np.testing.assert_array_equal,
        differentiate_twice(bfloat16_dot),
        differentiate_twice(jnp.dot),
    )


def test_bfloat16_affects_training_logits_but_not_inference():
    float32_network = Network(MLP((128,), 6), HEAD, Inputs((128,), "float32"))
    bfloat16_network = dataclasses.replace(float32_network, precision="bfloat16")
    weights = jax.tree.map(lambda w: w + 0.01, float32_network.init(KEY))
    batch = Examples(sample_normal((32, 128), "f"), None, np.ones(32, int), None)
    expected = float32_network.logits(weights, batch.x, batch.task)
    np.testing.assert_array_equal(bfloat16_network.logits(weights, batch.x, batch.task), expected)
    assert (
        1e-5 < np.abs(bfloat16_network.train_logits(weights, batch, KEY)[0] - expected).max() < 0.02
    )
