"""Migrates a `+htcl-mem` level from format 1, which stored one Gaussian per class."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.examples import Examples
from continual_jax.learners.order_free import Slots
from continual_jax.network import Network
from continual_jax.runs import checkpoints
from continual_jax.runs.options import add_default_options, split_options
from htcl_jax.consolidation import entry_memory
from htcl_jax.consolidation.remembered import Memory, make_class_memory

_SAMPLES_PER_TASK = 1000


def migrate_method(text: str, level: Mapping[str, np.ndarray]) -> str:
    """Returns the method string `text` with the options that resume from the format 1 `level`.

    Removed options are dropped. If `level` has layer curvature, `layers` and `rank` match it.
    """
    learner_text, separator, wrapper_options = text.partition("+htcl-mem")
    if not separator:
        return text
    removed_options = ("distil", "past_weight", "budget")
    options = {
        k: v for k, v in split_options(wrapper_options)[1].items() if k not in removed_options
    }
    if ranks := [len(a) - 1 for name, a in level.items() if name.startswith("summary/layers/")]:
        options |= {"layers": "true", "rank": str(max(ranks))}
    return f"{learner_text}+{add_default_options('htcl-mem', options)}"


def migrate_level(level: checkpoints.Arrays, network: Network) -> checkpoints.Arrays:
    """Returns `level` with its class memory refitted to samples from its format 1 summary.

    A level that has no format 1 class summary is returned unchanged.
    """
    old_summary = {k.removeprefix("summary/classes/"): v for k, v in level.items()}
    if "share" not in old_summary:
        return level
    slots, memory = Slots.from_head(network.head), make_class_memory(network, Memory())
    vectors = old_summary["vectors/codes"] * old_summary["vectors/scale"]
    rng = np.random.RandomState(0)
    summary, counts = memory.empty(), np.zeros(len(slots.task), np.int32)
    remember, key = jax.jit(memory.remember), jax.random.key(0)
    for task in np.flatnonzero(old_summary["share"].any(axis=1)):
        task_vectors = vectors[task]
        bounds = old_summary["bounds"][task]
        class_fractions = old_summary["share"][task].astype(float)
        class_indices = rng.choice(
            len(class_fractions), _SAMPLES_PER_TASK, p=class_fractions / class_fractions.sum()
        )
        if network.inputs.sparse:
            sample = entry_memory.make_entry_sampler(
                task_vectors, jnp.asarray(bounds[:, 1]), network.inputs.shape[0]
            )
            x = sample(class_indices, key)
        else:  # The vectors are the mean, the residual standard deviation, then the directions.
            noise = rng.normal(size=(_SAMPLES_PER_TASK, task_vectors.shape[2]))
            x = task_vectors[class_indices, 0] + task_vectors[class_indices, 1] * noise
            for direction in task_vectors.swapaxes(0, 1)[2:]:
                x += direction[class_indices] * rng.normal(size=(_SAMPLES_PER_TASK, 1))
            x = network.unscaled(x.reshape(_SAMPLES_PER_TASK, *network.inputs.shape))
        slot_indices = np.flatnonzero(slots.task == task)[class_indices]
        is_real = jnp.ones(_SAMPLES_PER_TASK, bool)
        examples = Examples(x, slots.label[slot_indices], slots.task[slot_indices], is_real)
        summary = remember(summary, examples, key)
        np.add.at(counts, slot_indices, 1)
    return level | checkpoints.flatten_tree({"summary": {"classes": summary, "counts": counts}})
