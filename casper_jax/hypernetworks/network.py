"""The chunked hypernetwork of Eq. 1, and the descent from a root to a task network.

A parent generates its child's difference from a seeded start, through an output layer that starts
at zero. Everything here is part of the store's format.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax import seeded
from casper_jax.codes.coding import Shape
from casper_jax.hypernetworks import sdr
from casper_jax.hypernetworks.chunks import Layout
from continual_jax.type_aliases import AnyArray

Weights = list[Any]  # Each layer's kernel and then its bias, from input to output.
Path = tuple[int, ...]  # The child index at each level, from the root down.

_LAYER_CODE_SIZE, _CHUNK_CODE_SIZE = 8, 24
# One output layer generates all of a child, but its hidden layers need smaller changes.
_HIDDEN_GAIN, _OUTPUT_GAIN = 0.03, 0.1


def hidden_layers(level: int, base: int = 2) -> int:
    """Returns N = B + 2L, the number of hidden layers at `level` L with `base` B (Eq. 1).

    >>> hidden_layers(3)
    8
    """
    return base + 2 * level


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Hypernetwork:
    """The architecture of the hypernetworks at one level.

    Attributes:
      level: level 1 generates task networks, and level L generates hypernetworks of level L - 1.
      width: the number of units in each hidden layer.
      chunk: the number of weights generated at a time.
      seed: the seed of the initial weights.

    >>> Hypernetwork(level=1, width=100, chunk=512, seed=0).size
    88912
    """

    level: int
    width: int
    chunk: int
    seed: int

    @functools.cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """The shapes of each layer's kernel and bias, from input to output."""
        hidden_sizes = [self.width] * hidden_layers(self.level)
        sizes = [sdr.BIT_COUNT + _LAYER_CODE_SIZE + _CHUNK_CODE_SIZE, *hidden_sizes, self.chunk]
        return tuple(shape for pair in itertools.pairwise(sizes) for shape in (pair, pair[1:]))

    @property
    def size(self) -> int:
        """The total number of weights."""
        return sum(map(math.prod, self.shapes))

    @property
    def child(self) -> Hypernetwork:
        """The architecture one level down."""
        return dataclasses.replace(self, level=self.level - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Root:
    """The top hypernetwork, which determines the whole cascade. Its pytree leaves are `weights`.

    See `casper_jax.algorithm` for an example.

    Attributes:
      net: the architecture of the root.
      fan_out: the number of children of each hypernetwork, the paper's N_n.
      weights: each layer's kernel and bias, or None before the first fit.
    """

    net: Hypernetwork = dataclasses.field(metadata={"static": True})
    fan_out: int = dataclasses.field(metadata={"static": True})
    weights: Weights | None = None


@functools.lru_cache(maxsize=16)
def get_initial_weights(net: Hypernetwork) -> Weights:
    """Returns the seeded initial weights shared by all hypernetworks of the architecture `net`."""
    weights = [
        seeded.weights(shape, "hypernetwork", net.seed, net.level, index, gain=2 if index else 4)
        for index, shape in enumerate(net.shapes)
    ]
    weights[-2] = np.zeros_like(weights[-2])
    with jax.ensure_compile_time_eval():  # The cache must never hold a tracer.
        return jax.device_put(weights)


def make_chunk_codes(layout: Layout) -> np.ndarray:
    """Returns each chunk's input `[chunk_count, 32]`: its array's code, then its chunk code."""
    layer_embeddings = seeded.uniform((len(layout.shapes), _LAYER_CODE_SIZE), "layer code")
    chunk_embeddings = seeded.uniform((layout.chunk_count, _CHUNK_CODE_SIZE), "chunk code")
    return np.concatenate([layer_embeddings[layout.get_array_indices()], chunk_embeddings], axis=1)


@functools.partial(jax.jit, static_argnames="layout")
def generate_arrays(weights: Weights, child_sdr: jax.Array, layout: Layout) -> Weights:
    """Returns the arrays of `layout` that the hypernetwork `weights` generates for `child_sdr`."""
    matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
    input_kernel, bias, *hidden_weights, output_kernel, output_bias = weights
    x = matmul(child_sdr, input_kernel[: sdr.BIT_COUNT]) + matmul(
        make_chunk_codes(layout), input_kernel[sdr.BIT_COUNT :]
    )
    x = _apply_activation(x + bias)
    for kernel, bias in zip(hidden_weights[::2], hidden_weights[1::2], strict=True):
        x = 0.8 * x + 0.6 * _apply_activation(matmul(x, kernel) + bias)
    return layout.unpack(matmul(x, output_kernel) + output_bias)


def _apply_activation(x: jax.Array) -> jax.Array:
    """Returns |x| - 0.8, which is centred and even.

    It keeps the features of different chunks distinct, whereas ReLU features become correlated.
    """
    return jnp.abs(x) - 0.8


@functools.partial(jax.jit, static_argnames="child")
def generate_child(
    weights: Weights, child_sdr: jax.Array, child_start: Weights, child: Hypernetwork
) -> Weights:
    """Returns a child hypernetwork's weights: `child_start` plus a scaled generated difference."""
    layout = Layout(child.shapes, child.chunk)
    differences = generate_arrays(weights, child_sdr, layout)
    gains = [_HIDDEN_GAIN] * (len(differences) - 2) + [_OUTPUT_GAIN] * 2
    return [s + gain * d for s, gain, d in zip(child_start, gains, differences, strict=True)]


def generate_task(
    weights: Weights, index: int | AnyArray, shapes: Sequence[Shape], chunk: int
) -> Weights:
    """Returns the arrays of `shapes` for child `index` of the level-1 hypernetwork `weights`."""
    return generate_arrays(
        weights, sdr.geometric_sdr(index), Layout(tuple(map(tuple, shapes)), chunk)
    )


def generate_descendant(root: Root, path: Path) -> Weights:
    """Returns the weights of the hypernetwork at `path` below `root`.

    Only the root, one parent and its child are in memory at a time.
    """
    weights, net = root.weights or get_initial_weights(root.net), root.net
    for index in path:
        net = net.child
        weights = generate_child(weights, sdr.geometric_sdr(index), get_initial_weights(net), net)
    return weights


def get_slot_path(slot: Any, level_count: int, fan_out: int) -> Path:
    """Returns the path to a task network: the `level_count` digits of `slot` in base `fan_out`."""
    return tuple(slot // fan_out**level % fan_out for level in reversed(range(level_count)))


def count_levels(slot_count: int, fan_out: int) -> int:
    """Returns the minimum number of levels with capacity for `slot_count` task networks."""
    return next(
        level_count for level_count in itertools.count(1) if fan_out**level_count >= slot_count
    )
