"""Converts graph nodes to self-contained examples for a two-layer GCN.

With Â the normalised adjacency, a GCN gives node v the output Σᵤ Â_vu relu((ÂX)ᵤ W₁) W₂. Since Â_vu
is positive it moves inside the ReLU, so an example is the rows Â_vu (ÂX)ᵤ, one for each neighbour u
and one for v. A replay buffer then stores features, and no node ids that would give access to an
earlier task's graph.
"""

import dataclasses

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from continual_jax import sparse
from continual_jax.data.split import Split
from continual_jax.stream import Stream

NEIGHBOUR_ROW_COUNT = 8  # Further neighbours, of lowest weight, are summed into the last row.
MAX_ENTRY_COUNT = 512  # Non-zeros per training or validation example. Test examples keep all.


def compute_neighbourhoods(
    edges: csr_array, features: csr_array, node_ids: np.ndarray, row_count: int
) -> csr_array:
    """Returns the examples `[len(node_ids), row_count · D]` of the subgraph induced by `node_ids`.

    Args:
      edges: the full graph's symmetric adjacency matrix, `[V, V]`.
      features: the node features X, `[V, D]`.
      node_ids: the nodes of the subgraph.
      row_count: the number of rows per example. Neighbours are sorted by descending weight, and
        any excess is summed into the last row.
    """
    node_count = len(node_ids)
    adjacency = ((edges[node_ids][:, node_ids] + eye_array(node_count)) > 0).astype(float)
    scale = diags_array(adjacency.sum(axis=1) ** -0.5)
    normalised_adjacency = (scale @ adjacency @ scale).tocoo()
    order = np.lexsort(
        (normalised_adjacency.col, -normalised_adjacency.data, normalised_adjacency.row)
    )
    node = normalised_adjacency.row[order]
    neighbour = normalised_adjacency.col[order]
    weight = normalised_adjacency.data[order]
    row = np.minimum(np.arange(len(node)) - np.searchsorted(node, node), row_count - 1)
    row_weights = csr_array(
        (weight, (node * row_count + row, neighbour)), shape=(node_count * row_count, node_count)
    )
    return (
        (row_weights @ (normalised_adjacency @ features[node_ids]))
        .reshape((node_count, -1))
        .tocsr()
    )


def expand_neighbourhoods(
    edges: csr_array, features: csr_array, has_test: bool, stream: Stream
) -> Stream:
    """Replaces the node indices in `stream` with packed sparse neighbourhoods.

    A training node's subgraph is its task's training nodes. A validation node's also includes its
    task's validation nodes. If `has_test` is set, evaluation nodes use the full graph, since their
    task is unknown.
    """

    def expand_split(
        split: Split, context_ids: np.ndarray, max_entry_count: int | None = MAX_ENTRY_COUNT
    ) -> Split:
        node_ids = np.union1d(split.x, context_ids)
        examples = compute_neighbourhoods(edges, features, node_ids, NEIGHBOUR_ROW_COUNT)[
            np.searchsorted(node_ids, split.x)
        ]
        return Split(sparse.pack(examples, max_entry_count), split.y)

    train = tuple(expand_split(split, split.x) for split in stream.train)
    validation, evaluation = (
        tuple(
            expand_split(held_out_split, train_split.x)
            for held_out_split, train_split in zip(part, stream.train, strict=True)
        )
        for part in (stream.validation, stream.evaluation)
    )
    if has_test:
        all_node_ids = np.arange(edges.shape[0])
        full_graph_x = expand_split(Split(all_node_ids, all_node_ids), all_node_ids, None).x
        evaluation = tuple(Split(full_graph_x[nodes], y) for nodes, y in stream.evaluation)
    return dataclasses.replace(stream, train=train, validation=validation, evaluation=evaluation)
