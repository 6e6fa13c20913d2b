import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.sparse import csr_array

from continual_jax import sparse
from continual_jax.data import graphs
from continual_jax.data.split import Split
from continual_jax.examples import Examples
from continual_jax.learners.dualnet import with_fast_path
from continual_jax.learners.losses import batch_gradient
from continual_jax.models.gcn import GCN
from continual_jax.models.mlp import MLP
from continual_jax.network import Inputs, Network
from continual_jax.stream import Head, Stream
from htcl_jax.consolidation import entry_memory
from tests.toys import assert_trees_close

HEAD, KEY = Head("domain", ((0, 1), (2, 3))), jax.random.key(0)


def to_dense(x, size):
    dense = np.zeros((len(x), size))
    np.add.at(dense, (np.arange(len(x))[:, None], x[..., 0].astype(int)), x[..., 1])
    return dense


@given(arrays(np.int8, (4, 7), elements=st.integers(-9, 9)), st.integers(1, 7))
def test_packing_preserves_each_rows_largest_entries_and_their_indices(matrix, entry_count):
    full = to_dense(sparse.pack(csr_array(matrix)), 7)
    np.testing.assert_array_equal(full, matrix)
    truncated = to_dense(sparse.pack(csr_array(matrix), entry_count), 7)
    assert ((truncated == matrix) | (truncated == 0)).all()
    np.testing.assert_array_equal(
        *(np.sort(np.abs(m))[:, -entry_count:] for m in (truncated, matrix))
    )


@pytest.mark.parametrize("reshape", [lambda network: network, with_fast_path])
def test_sparse_inputs_give_the_dense_gradient_without_being_made_dense(reshape):
    dense = np.random.default_rng(0).normal(size=(3, 997)).astype("f") * (np.arange(997) % 99 == 5)
    x, y = sparse.pack(csr_array(dense), 16), np.array([0, 1, 1])
    network = reshape(
        Network(MLP((4,), 2), HEAD, Inputs((16, 2), "float32", scale=(2,), sparse=(997,)))
    )
    dense_network = dataclasses.replace(network, inputs=Inputs((997,), "float32", scale=(2,)))
    weights = dense_network.init(KEY)
    gradient = jax.jit(batch_gradient, static_argnums=0)
    arguments = (weights, Examples(x, y, y, y >= 0), KEY)
    expected = gradient(dense_network, weights, Examples(dense, y, y, y >= 0), KEY)
    assert_trees_close(gradient(network, *arguments), expected, 1e-5)
    assert "3x997" not in gradient.lower(network, *arguments).as_text()


def make_random_graph(seed, node_count=12, density=0.15):
    rng = np.random.default_rng(seed)
    links = np.triu(rng.random((node_count, node_count)) < density, 1)
    return (links | links.T).astype(float), (rng.random((node_count, 6)) < 0.4).astype(float)


@pytest.mark.parametrize("seed", range(3))
def test_a_node_gets_the_output_of_kipf_and_wellings_gcn_on_the_whole_graph(seed):
    links, features = make_random_graph(seed)
    neighbourhoods = graphs.compute_neighbourhoods(
        csr_array(links), csr_array(features), np.arange(12), row_count=12
    )
    network = Network(GCN((5,), 2), HEAD, Inputs((72, 2), "float32", sparse=(12, 6)))
    weights = network.init(KEY)
    first_layer, second_layer = weights.params.values()
    degree = np.diag((links.sum(axis=1) + 1) ** -0.5)
    a = degree @ (links + np.eye(12)) @ degree
    expected = a @ np.maximum(a @ features @ first_layer["kernel"], 0) @ second_layer["kernel"]
    logits = network.logits(weights, sparse.pack(neighbourhoods, 72), np.zeros(12, int))
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@given(st.integers(0, 1000))
def test_neighbours_past_the_last_row_are_summed_into_it(seed):
    graph = [*map(csr_array, make_random_graph(seed, density=0.5)), np.arange(12)]
    full, truncated = (
        graphs.compute_neighbourhoods(*graph, n).toarray().reshape(12, n, 6) for n in (12, 3)
    )
    np.testing.assert_allclose(truncated[:, :2], full[:, :2])
    np.testing.assert_allclose(truncated[:, 2], full[:, 2:].sum(axis=1))


def test_only_test_nodes_have_neighbours_from_other_tasks():
    links, features = np.ones((12, 12)) - np.eye(12), np.eye(12)
    nodes = [Split(part, part % 2) for part in np.split(np.arange(12), 6)]
    stream = Stream(HEAD, tuple(nodes[:2]), tuple(nodes[2:4]), tuple(nodes[4:]))
    expanded = graphs.expand_neighbourhoods(csr_array(links), csr_array(features), True, stream)

    def get_visible_nodes(split):
        return set(split.x[..., 0][split.x[..., 1] != 0] % 12)

    assert get_visible_nodes(expanded.train[1]) == {2, 3}
    assert get_visible_nodes(expanded.validation[1]) == {2, 3, 6, 7}
    assert get_visible_nodes(expanded.evaluation[1]) == set(range(12))


@pytest.mark.slow
def test_draws_of_a_sparse_class_have_its_frequencies_and_values():
    rows = np.array([[0, 2, 0, 5], [0, 4, 1, 0], [0, 3, 0, 5], [0, 3, 1, 0], [9, 9, 9, 9]])
    x = sparse.pack(csr_array(rows))
    vectors, length = entry_memory.compute_entry_statistics(x, np.arange(5) < 4, 4)
    draw = entry_memory.make_entry_sampler(vectors[None], length[None], 4)
    samples = to_dense(np.asarray(draw(np.zeros(4000, int), KEY)), 4)
    np.testing.assert_allclose(samples.mean(axis=0), rows[:4].mean(axis=0), rtol=0.07)
