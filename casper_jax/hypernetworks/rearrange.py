"""Node rearrangement (Appendix A.5): reorders a layer's hidden nodes without changing outputs."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from casper_jax import seeded
from casper_jax.codes.coding import Shape
from casper_jax.hypernetworks import sdr
from continual_jax.type_aliases import AnyArray, Params

# For each array, the permutations of its input and output axes. None is the identity.
Orders = list[list[np.ndarray | None]]


class HiddenLayer(NamedTuple):
    """The array indices of a hidden layer's incoming kernel, bias and outgoing kernel."""

    incoming: int
    bias: int | None
    outgoing: int


def average_weighted_sum(kernel: AnyArray) -> Any:
    """Computes Σᵢ i · wᵢ / n for each node, with i counted from 1 (Eq. 5).

    Args:
      kernel: the incoming weights `[n, nodes]`.

    Returns:
      An array `[nodes]`.

    Examples:
      >>> average_weighted_sum(np.array([[1.0], [2.0]])).tolist()
      [2.5]
    """
    return np.arange(1, len(kernel) + 1) @ kernel / len(kernel)


def compute_node_order(kernel: AnyArray, variant: str, task: int, fan_out: int) -> np.ndarray:
    """Returns the permutation `[nodes]` of a hidden layer's nodes.

    Args:
      kernel: the incoming weights `[n, nodes]`.
      variant: `none` is the identity, and `random` ignores the weights. The others sort the nodes
        by Eq. 5 and then apply a pattern. For `complementary`, adjacent siblings use opposite
        directions, and the offsets of their pairs are evenly spaced. For `sdr`, the pattern is a
        projection of the task's SDR.
      task: the task id.
      fan_out: the number of siblings.
    """
    node_count = kernel.shape[1]
    if variant == "none":
        return np.arange(node_count)
    if variant == "random":
        return seeded.permutation(node_count, "arrangement", task)
    sorted_nodes = average_weighted_sum(kernel).argsort(stable=True)
    if variant == "complementary":
        pair_index, is_reversed = divmod(task % fan_out, 2)
        rotated_nodes = sorted_nodes[
            np.roll(np.arange(node_count), node_count * pair_index // ((fan_out + 1) // 2))
        ]
        return rotated_nodes[::-1] if is_reversed else rotated_nodes
    pattern = sdr.geometric_sdr(task % sdr.ID_COUNT) @ seeded.uniform(
        (sdr.BIT_COUNT, node_count), "arrangement"
    )
    return sorted_nodes[np.argsort(pattern)]


def find_hidden_layers(paths: Sequence[str], shapes: Sequence[Shape]) -> list[HiddenLayer]:
    """Returns the hidden layers between consecutive dense layers, as `Dense_0` and `Dense_1`."""
    index_by_path = {path: index for index, path in enumerate(paths)}
    layers = []
    for path, incoming in index_by_path.items():
        if match := re.fullmatch(r"(.*_)(\d+)/kernel", path):
            outgoing = index_by_path.get(f"{match[1]}{int(match[2]) + 1}/kernel")
            bias = index_by_path.get(f"{match[1]}{match[2]}/bias")
            node_shape = shapes[incoming][1:]
            if (
                outgoing is not None
                and len(node_shape) == 1
                and shapes[outgoing][:-1] == node_shape
                and (bias is None or shapes[bias] == node_shape)
            ):
                layers.append(HiddenLayer(incoming, bias, outgoing))
    return layers


def to_array_orders(
    layers: Sequence[HiddenLayer], orders: Sequence[np.ndarray], array_count: int
) -> Orders:
    """Converts the node order of each of `layers` to the axis permutations of each array."""
    array_orders: Orders = [[None, None] for _ in range(array_count)]
    for layer, order in zip(layers, orders, strict=True):
        array_orders[layer.incoming][1] = array_orders[layer.outgoing][0] = order
        if layer.bias is not None:
            array_orders[layer.bias][1] = order
    return array_orders


def permute_array(
    array: np.ndarray, input_order: np.ndarray | None, output_order: np.ndarray | None
) -> np.ndarray:
    """Permutes the first axis of `array` by `input_order` and the last by `output_order`."""
    array = array if input_order is None else array[input_order]
    return array if output_order is None else array[..., output_order]


def rearrange_nodes(params: Params, variant: str, task: int, fan_out: int = 5) -> Params:
    """Permutes the hidden nodes of an MLP without changing the function that it computes.

    Args:
      params: the parameters of consecutive dense layers, such as `Dense_0` and `Dense_1`.
      variant: `none`, `random`, `complementary` or `sdr`.
      task: the task id of the network.
      fan_out: the number of children of each hypernetwork.

    Returns:
      The permuted parameters, in the structure of `params`.

    Examples:
      >>> mlp = {"Dense_0": {"kernel": np.array([[3, 1, 2]])}, "Dense_1": {"kernel": np.eye(3)}}
      >>> rearrange_nodes(mlp, "complementary", task=0)["Dense_0"]["kernel"].tolist()
      [[1, 2, 3]]
    """
    leaves, treedef = jax.tree.flatten_with_path(params)
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
    arrays = [leaf for _, leaf in leaves]
    layers = find_hidden_layers(paths, [array.shape for array in arrays])
    orders = [
        compute_node_order(arrays[layer.incoming], variant, task, fan_out) for layer in layers
    ]
    array_orders = to_array_orders(layers, orders, len(arrays))
    return jax.tree.unflatten(
        treedef,
        [
            permute_array(array, *axis_orders)
            for array, axis_orders in zip(arrays, array_orders, strict=True)
        ],
    )
