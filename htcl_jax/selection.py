"""Scores the orderings of a group and selects the best one."""

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.examples import Examples, concatenate_examples, masked_mean
from continual_jax.learners.base import Learner, State
from continual_jax.learners.evaluation import score_examples
from htcl_jax.consolidation.base import Info, Level


def score_ordering(
    learner: Learner, state: State, validation: Examples, tasks: Array, initial_state: State
) -> Array:
    """Returns the mean accuracy of `state` in percent over `tasks` (line 6 of Algorithm 1).

    The buffer of `initial_state`, the state before the group, counts as one more task. Every
    ordering is therefore scored on the same examples. A task id of −1 is padding.
    """
    buffer = initial_state.buffer and initial_state.buffer.examples
    examples = concatenate_examples(validation, *([buffer] if buffer else []))
    validation_scores, buffer_scores = jnp.split(
        100 * score_examples(learner, state, examples), [len(validation.y)]
    )
    accuracy_sum = sum(
        masked_mean(validation_scores, validation.real & (validation.task == task))
        for task in tasks
    )
    task_count = jnp.sum(jnp.asarray(tasks) >= 0)
    if not buffer:
        return accuracy_sum / task_count
    return (accuracy_sum + masked_mean(buffer_scores, buffer.real)) / (
        task_count + (buffer.size > 0)
    )


def update_best(best: Level, candidate: State, candidate_score: Array) -> tuple[Level, Info]:
    """Returns the higher-scoring of `best` and `candidate`, and diagnostics.

    This is line 8 of Algorithm 1. `best.summary` is the best score so far. A tie returns `best`.
    """
    is_better = candidate_score > best.summary
    best = jax.tree.map(
        lambda new, old: jnp.where(is_better, new, old), Level(candidate, candidate_score), best
    )
    return best, {"score": candidate_score, "leads": is_better}
