import flax.linen as nn
import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from continual_jax.examples import Examples
from continual_jax.network import Inputs, Network
from continual_jax.stream import Head
from htcl_jax.consolidation import layer_memory, moments
from htcl_jax.consolidation.curvature import Curvature

KEY = jax.random.key(0)
gram = jax.jit(moments.compute_gram, static_argnums=1)


def to_dense(moment):
    return np.diag(moment.diagonal) + moment.factor @ moment.factor.T


@given(seed=st.integers(0, 10_000), rank=st.sampled_from([0, 2, 6, 9]))
def test_a_truncated_gram_matrix_preserves_its_leading_directions_and_diagonal(seed, rank):
    rows = np.random.default_rng(seed).normal(size=(20, 6))
    values, vectors = np.linalg.eigh(rows.T @ rows)
    leading = (vectors * values * (np.arange(6) >= 6 - rank)) @ vectors.T
    expected = leading + np.diag(np.diag(rows.T @ rows - leading))
    with jax.enable_x64():
        np.testing.assert_allclose(to_dense(gram(rows, rank, KEY)), expected, atol=1e-8)
        truncated = moments.truncate_rank(Curvature(np.zeros(6), rows.T), rank)
        np.testing.assert_allclose(to_dense(truncated), expected, atol=1e-8)


def test_a_few_directions_of_a_wide_matrix_are_found_by_iteration(float64):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(80, 3)) @ rng.normal(size=(3, 60)) + 0.1 * rng.normal(size=(80, 60))
    _, values, vectors = np.linalg.svd(rows)
    factor, expected = gram(rows, 3, KEY).factor, vectors[:3].T * values[:3]
    np.testing.assert_allclose(factor @ factor.T, expected @ expected.T, atol=1e-6)


@given(arrays(np.float32, (2, 5), elements=st.integers(-(10**6), 10**6)))
def test_packing_moves_an_entry_by_at_most_half_a_step(vectors):
    packed = moments.pack(vectors)
    assert packed.codes.dtype == np.int8
    max_magnitude = np.abs(vectors).max(axis=1, keepdims=True)
    assert (np.abs(packed.values - vectors) <= 1.001 * max_magnitude / 254).all()


def test_the_weighted_step_equals_a_dense_solve(float64):
    rng = np.random.default_rng(0)
    past, present = (Curvature(rng.random(7), rng.normal(size=(7, 2))) for _ in range(2))
    gap, total = rng.normal(size=(7, 3)), to_dense(past) + to_dense(present)
    ridge = 0.1 * np.trace(total) / 7 * np.eye(7)
    expected = np.linalg.solve(total + 2 * ridge, (to_dense(present) + ridge) @ gap)
    np.testing.assert_allclose(
        layer_memory.compute_weighted_step(past, present, gap, 0.1), expected
    )


class ConvDenseModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(2, (2, 2), padding="VALID", name="conv")(x).reshape(len(x), -1)
        x = nn.Dense(2, use_bias=False, name="dense")(x)
        return x + self.param("offset", nn.initializers.ones, (2,))


def test_layers_get_their_inputs_moments_and_other_weights_a_fisher_diagonal(float64):
    x, y = np.random.default_rng(0).normal(size=(10, 3, 3, 1)), np.arange(10) % 2
    network = Network(
        ConvDenseModel(), Head("domain", ((0, 1), (2, 3))), Inputs((3, 3, 1), "float64")
    )
    weights, data = jax.jit(network.init)(KEY), Examples(x, y, 0 * y, np.arange(10) < 9)
    blocks = jax.jit(
        lambda: layer_memory.compute_block_curvatures(network, weights, data, 8, KEY)
    )()

    windows = np.lib.stride_tricks.sliding_window_view(x[:9, ..., 0], (2, 2), axis=(1, 2))
    patches = np.c_[windows.reshape(36, 4), np.ones(36)]
    np.testing.assert_allclose(to_dense(blocks["conv"]), patches.T @ patches / 36, atol=1e-9)
    conv = weights.params["conv"]
    hidden = (patches[:, :4] @ conv["kernel"].reshape(4, 2) + conv["bias"]).reshape(9, 8)
    np.testing.assert_allclose(to_dense(blocks["dense"]), hidden.T @ hidden / 9, atol=1e-9)
    errors = jax.nn.softmax(hidden @ weights.params["dense"]["kernel"]) - np.eye(2)[y[:9]]
    np.testing.assert_allclose(to_dense(blocks["offset"]), np.diag((errors**2).mean(axis=0)))
