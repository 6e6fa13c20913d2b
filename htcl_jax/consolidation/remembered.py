"""`+htcl-mem`: consolidation by rehearsal on a class memory that persists across groups."""

import dataclasses
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp

from continual_jax.errors import require, require_positive
from continual_jax.examples import Examples, subsample_examples
from continual_jax.learners.base import Learner, State
from continual_jax.learners.order_free import Slots
from continual_jax.network import Network, Weights, interpolate_trees
from continual_jax.type_aliases import PRNGKey, PyTree
from htcl_jax.consolidation import layer_memory, moments
from htcl_jax.consolidation.base import ClassMemory, Consolidator, Group, Info, Level
from htcl_jax.consolidation.entry_memory import make_entry_memory
from htcl_jax.consolidation.exemplar_memory import make_exemplar_memory
from htcl_jax.consolidation.mixture_memory import make_mixture_memory
from htcl_jax.consolidation.rehearsal import Rehearsal, run_rehearsal

MAX_RANK = 128
_LAYER_SAMPLE_COUNT = 512
_BYTES_PER_FEATURE, _MIN_CLASS_BYTES, _MAX_CLASS_BYTES = 25, 2000, 1_000_000
_MAX_MIXTURE_IMAGE_SIDE = 32


@dataclasses.dataclass(frozen=True)
class Memory:
    """Settings of what `+htcl-mem` stores between groups.

    Attributes:
      memory: the kind of class memory. `auto` selects `entries` for sparse inputs, `mixture` for
        vectors and small greyscale images, and `exemplars` for the rest, such as photographs.
      memory_bytes: the maximum size of the class memory. By default 25 per feature and class.
      side: `mixture` downscales larger images to this many pixels along their longer side.
      layers: whether to merge by stored per-layer curvature instead of the running mean.
      rank: the number of directions of that curvature, per layer.
      ridge: ε, as a fraction of a layer's mean curvature.
    """

    memory: Literal["auto", "mixture", "exemplars", "entries"] = "auto"
    memory_bytes: int | None = None
    side: int = 14
    layers: bool = False
    rank: int = 24
    ridge: float = 0.1

    def __post_init__(self) -> None:
        require(0 <= self.rank <= MAX_RANK, f"rank must be from 0 to {MAX_RANK}, not {self.rank}")
        require_positive(ridge=self.ridge, side=self.side, memory_bytes=self.memory_bytes)


def make_class_memory(network: Network, memory: Memory) -> ClassMemory:
    """Returns the class memory that `memory.memory` names, resolving `auto` by the inputs."""
    inputs, slot_count = network.inputs, sum(map(len, network.head.classes))
    budget = memory.memory_bytes
    if budget is None:
        class_bytes = max(_BYTES_PER_FEATURE * math.prod(inputs.shape), _MIN_CLASS_BYTES)
        budget = slot_count * min(class_bytes, _MAX_CLASS_BYTES)
    is_photograph = len(inputs.shape) == 3 and (
        inputs.shape[2] > 1 or max(inputs.shape) > _MAX_MIXTURE_IMAGE_SIDE
    )
    factories = {
        "entries": lambda: make_entry_memory(network),
        "mixture": lambda: make_mixture_memory(network, budget, memory.side),
        "exemplars": lambda: make_exemplar_memory(network, budget),
    }
    is_supported = {
        "entries": bool(inputs.sparse),
        "mixture": not (inputs.sparse or network.head.regression or inputs.dtype == "int32"),
        "exemplars": True,
    }
    if memory.memory != "auto":
        require(is_supported[memory.memory], f"memory={memory.memory} does not suit these inputs")
        return factories[memory.memory]()
    entries_fit_budget = (
        memory.memory_bytes is None or slot_count * (2 * math.prod(inputs.sparse) + 12) <= budget
    )
    is_supported |= {
        "entries": is_supported["entries"] and entries_fit_budget,
        "mixture": is_supported["mixture"] and not is_photograph,
    }
    return next(factories[kind] for kind in factories if is_supported[kind])()


def remembered(
    learner: Learner, network: Network, memory: Memory, rehearsal: Rehearsal
) -> Consolidator:
    """Returns the consolidator of `+htcl-mem`.

    Its `merge` merges a group's model into w₁, adds the group's classes to the memory, and then
    rehearses all learned classes.

    Args:
      learner: the base learner, whose `refresh` is called on the merged weights.
      network: the network that `learner` trains.
      memory: the settings of the class memory and of the merge.
      rehearsal: the settings of the catch-up. With `steps=0` no class memory is stored.
    """
    has_rehearsal, slots = rehearsal.steps != 0, Slots.from_head(network.head)
    memory_fns: Any = has_rehearsal and make_class_memory(network, memory)

    def start(below: State) -> Level:
        summary: dict[str, PyTree] = {}
        if memory.layers:
            example = network.blank_examples(1)
            blocks = jax.eval_shape(compute_curvatures, below.weights, example, jax.random.key(0))
            summary["layers"] = jax.tree.map(
                jnp.zeros_like, jax.eval_shape(_quantise_curvatures, blocks)
            )
        if has_rehearsal:
            summary |= {
                "classes": memory_fns.empty(),
                "counts": jnp.zeros(len(slots.task), jnp.int32),
            }
        return Level(below, summary)

    def compute_curvatures(
        weights: Weights, examples: Examples, key: PRNGKey
    ) -> layer_memory.BlockCurvatures:
        return layer_memory.compute_block_curvatures(network, weights, examples, memory.rank, key)

    def merge(level: Level, below: State, group: Group, key: PRNGKey) -> tuple[Level, Info]:
        sample_key, layer_key, class_key, rehearsal_key = jax.random.split(key, 4)
        sample = subsample_examples(group.train, _LAYER_SAMPLE_COUNT, sample_key)
        level_weights, local_weights = level.state.weights, below.weights
        summary: dict[str, PyTree] = {}
        with jax.default_matmul_precision("highest"):
            if memory.layers:
                past = {
                    n: moments.from_vectors(p.values) for n, p in level.summary["layers"].items()
                }
                present = layer_memory.scale_curvatures(
                    compute_curvatures(local_weights, sample, layer_key), group.size
                )
                params = layer_memory.merge_params(
                    level_weights.params, local_weights.params, past, present, memory.ridge
                )
                combined_curvatures = {
                    name: moments.truncate_rank(
                        moments.add_moments(past[name], block), block.factor.shape[1]
                    )
                    for name, block in present.items()
                }
                summary["layers"] = _quantise_curvatures(combined_curvatures)
            else:
                params = interpolate_trees(level_weights.params, local_weights.params, group.share)
            if has_rehearsal:
                slot_indices = slots.get_slot_indices(group.train)
                summary["counts"] = (
                    level.summary["counts"].at[slot_indices].add(group.train.real.astype(jnp.int32))
                )
                summary["classes"] = memory_fns.remember(
                    level.summary["classes"], group.train, class_key
                )
        state = learner.refresh(below.with_params(params), group.with_buffer(sample), layer_key)
        if not has_rehearsal:
            return Level(state, summary), {}
        weights, loss = run_rehearsal(
            network, state.weights, memory_fns, summary, group, rehearsal, rehearsal_key
        )
        return Level(state._replace(weights=weights), summary), {"loss": loss}

    return Consolidator(merge, start=start)


def _quantise_curvatures(blocks: layer_memory.BlockCurvatures) -> dict[str, moments.Packed]:
    """Returns each block's curvature as quantised vectors."""
    return {name: moments.pack(moments.to_vectors(block)) for name, block in blocks.items()}
