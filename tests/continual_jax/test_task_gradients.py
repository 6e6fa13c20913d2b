import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from continual_jax.learners import task_gradients
from continual_jax.learners.losses import batch_gradient
from continual_jax.models.mlp import MLP
from continual_jax.stream import pool
from tests.toys import BatchNormMLP, assert_trees_close, make_toy_network, make_toy_stream

KEYS = jax.random.split(jax.random.key(0), 3)


@pytest.mark.parametrize(
    ("scenario", "module", "row_count", "is_factored"),
    [
        ("task", MLP((7, 5), 6), 4, True),
        ("class", MLP((5,), 6), 30, False),
        ("class", BatchNormMLP(6), 4, False),
    ],
)
def test_the_three_products_are_those_of_the_matrix_of_gradients(
    scenario, module, row_count, is_factored, float64, monkeypatch
):
    stream = make_toy_stream(scenario=scenario)
    network, rng = make_toy_network(stream, module), np.random.default_rng(0)
    weights, examples = jax.jit(network.init)(KEYS[0]), pool(stream.train, [0, 1, 2])
    batches = examples.take(rng.integers(len(examples.y), size=(3, row_count)))
    batches = batches._replace(real=np.arange(row_count) < np.array([[row_count], [0], [2]]))
    flat, unravel = ravel_pytree(weights.params)
    g, v = rng.normal(size=len(flat)), rng.normal(size=3)
    monkeypatch.delattr(
        task_gradients, "make_dense_operator" if is_factored else "make_factored_operator"
    )

    @jax.jit
    def compute_products():
        gradients = task_gradients.make_gradient_operator(network, weights, batches, KEYS)
        return (
            gradients.matvec(unravel(g)),
            gradients.compute_gram(),
            ravel_pytree(gradients.rmatvec(v))[0],
        )

    compute_gradient_rows = jax.jit(
        jax.vmap(lambda *args: ravel_pytree(batch_gradient(network, weights, *args))[0])
    )
    matrix = np.asarray(compute_gradient_rows(batches, KEYS))
    assert matrix.any(axis=1).tolist() == [True, False, True]
    assert_trees_close(compute_products(), (matrix @ g, matrix @ matrix.T, v @ matrix))
