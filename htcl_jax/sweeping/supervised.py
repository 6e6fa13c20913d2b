"""The workload of the built-in learners and consolidators, on a stream of labelled tasks."""

import contextlib
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.examples import Examples, select_rows_lazily, task_key
from continual_jax.learners.evaluation import EvaluationSet
from continual_jax.learners.loop import mask_epoch_prefix
from continual_jax.stream import Stream, pool
from continual_jax.type_aliases import PyTree
from htcl_jax.consolidation.base import Level, consolidate
from htcl_jax.selection import score_ordering, update_best
from htcl_jax.sweeping.journal import Record
from htcl_jax.sweeping.plan import FRACTION_DENOMINATOR, Node
from htcl_jax.sweeping.workload import Info, Input, Outputs

_SPLIT_BY_KIND = {"init": None, "start": None, "select": "validation", "evaluate": "evaluation"}


class SupervisedWorkload:
    """Implements `Workload` for methods that learn from `stream`."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._evaluation_set = EvaluationSet(stream)
        self._get_examples = functools.cache(self._pool_examples)

    def get_signature(self, node: Node) -> Hashable:
        """Returns the operation's program key and the padded number of tasks."""
        return node.operation.program_key, _count_task_slots(node)

    def get_shared(self, node: Node) -> PyTree:
        """Returns (examples, frozen weights, class indices), with None for any that is unused.

        The examples are those of all tasks, in the split that `node` reads. The class indices give
        an evaluation each example's row in the confusion counts.
        """
        kind, method = node.operation.kind, node.operation.method
        split = _SPLIT_BY_KIND.get(kind, "train")
        examples = split and self._get_examples(split, "lora" in method.settings)
        class_indices = self._evaluation_set.class_indices if kind == "evaluate" else None
        return examples, method.frozen, class_indices

    def get_arguments(self, node: Node) -> dict[str, Any]:
        """Returns the traced options and the node's fields. Task ids are padded with -1."""
        padding = [-1] * (_count_task_slots(node) - len(node.tasks))
        return {
            "options": node.operation.traced_hyperparameters,
            "seed": np.int32(node.seed),
            "tasks": np.array([*sorted(node.tasks), *padding], np.int32),
            "past": np.int32(node.past),
            "is_finish": np.bool_(node.operation.kind == "finish"),
            "has_previous": np.bool_(len(node.parents) > 2),
        }

    def get_inputs(self, node: Node) -> list[Input]:
        """Returns the states of the first two parents, then the state and summary of any third.

        The first `select` of a group has no third parent, so it gets placeholders.
        """
        inputs = [Input(parent) for parent in node.parents[:2]]
        if len(node.parents) > 2:
            return [*inputs, Input(node.parents[2]), Input(node.parents[2], "summary")]
        if node.operation.kind == "select":
            return [*inputs, Input(node.parents[1]), Input(None, "summary")]
        return inputs

    def compute(
        self, node: Node, shared: PyTree, arguments: PyTree, inputs: list[PyTree]
    ) -> tuple[Outputs, Info]:
        """Computes one step of a method. See `Workload.compute`.

        The learner receives only the examples of the node's tasks.
        """
        (data, frozen, class_indices), tasks = shared, arguments["tasks"]
        learner, consolidator = node.operation.build_components(arguments["options"], frozen)
        key, kind = jax.random.key(arguments["seed"]), node.operation.program_kind
        if kind == "evaluate":
            scores = learner.predict(inputs[0], data.x, data.task)
            counts = self._evaluation_set.count_predictions(scores, data, class_indices)
            return {}, {"scores": scores, "counts": counts, "finite": jnp.isfinite(scores).all()}
        splits = self.stream.validation if kind == "select" else self.stream.train
        task_sizes = [len(split.y) for split in splits]
        row_count = sum(sorted(task_sizes, reverse=True)[: len(tasks)])
        info: Info = {}
        with select_tasks(data, task_sizes, tasks, row_count) as examples:
            if kind == "init":
                level = Level(learner.init(task_key(key, "init")))
            elif kind in ("train", "partial"):
                key = task_key(key, "train", tasks)
                if kind == "partial":
                    examples = mask_epoch_prefix(
                        examples, key, arguments["past"] / FRACTION_DENOMINATOR
                    )
                state, info["loss"] = learner.learn(inputs[0], examples, key)
                level = Level(state)
            elif kind == "join":
                assert learner.join
                level = Level(learner.join(*inputs))
            elif kind == "select":
                previous_state, candidate, best_state, best_score = inputs
                best_level = Level(
                    best_state, jnp.where(arguments["has_previous"], best_score, -jnp.inf)
                )
                candidate_score = score_ordering(
                    learner, candidate, examples, tasks, previous_state
                )
                level, info = update_best(best_level, candidate, candidate_score)
            elif kind == "start":
                level = consolidator.start(inputs[0])
            else:
                previous_state, lower_state, *previous_level = inputs
                group_arguments = (previous_state, examples, tasks, arguments["past"], key)
                level, info = consolidate(
                    consolidator,
                    kind,
                    arguments["is_finish"],
                    lower_state,
                    Level(*previous_level),
                    *group_arguments,
                )
        values = [jnp.ravel(leaf) for leaf in jax.tree.leaves((level.state.weights, info))]
        is_finite = jnp.isfinite(jnp.concatenate([jnp.zeros(1), *values])).all()
        return {"state": level.state, "summary": level.summary}, info | {"finite": is_finite}

    def make_record(self, node: Node, info: Mapping[str, np.ndarray]) -> Record:
        """Returns `info` as lists or, for an evaluation, a summary of its counts.

        The per-example scores are fetched, for folds and AUCs, only if every task has been learned.
        """
        if node.operation.kind != "evaluate":
            return {name: array.tolist() for name, array in info.items()}
        is_learned = np.array(
            [node.learned_task_mask >> task & 1 for task in range(self.stream.tasks)], bool
        )
        record = self._evaluation_set.summarize_counts(info["counts"], is_learned)
        if is_learned.all():
            record["folds"] = self._evaluation_set.sum_folds(scores := np.asarray(info["scores"]))
            if not self.stream.head.regression:
                record["auc"] = self._evaluation_set.compute_aucs(scores)
        return record

    def _pool_examples(self, split: str, is_raw: bool) -> Examples:
        """Returns all tasks' examples of `split`. With `is_raw`, any raw stream is used."""
        stream = self.stream.raw() if is_raw and self.stream.raw else self.stream
        return pool(getattr(stream, split), range(stream.tasks))


def select_tasks(
    data: Examples, sizes: Sequence[int], tasks: jax.Array, row_count: int
) -> contextlib.AbstractContextManager[Any]:
    """Yields the examples of `tasks`, padded with masked zeros to `row_count`, as `pool` does.

    Args:
      data: all tasks' examples, in task order.
      sizes: the number of examples in each task.
      tasks: increasing task ids, and then any padding of -1.
      row_count: at least the number of examples in `tasks`.
    """
    if not len(tasks):
        return contextlib.nullcontext()
    task_sizes, start_rows = jnp.array([*sizes, 0])[tasks], jnp.array(np.cumsum([0, *sizes]))[tasks]
    # `[row_count, len(tasks)]`: each row's offset from the first row of each task.
    offsets = jnp.arange(row_count)[:, None] - (jnp.cumsum(task_sizes) - task_sizes)
    is_in_task = (offsets >= 0) & (offsets < task_sizes)
    row_indices = jnp.where(is_in_task, start_rows + offsets, len(data.y)).min(axis=1)
    return select_rows_lazily(data, row_indices)


def _count_task_slots(node: Node) -> int:
    """Returns the length that task ids are padded to, so that all group sizes share a program."""
    is_group_step = node.operation.kind in ("select", "merge", "finish")
    return max(node.operation.method.groups) if is_group_step else len(node.tasks)
