"""A method: a learner, a grouping of tasks, and the levels that consolidate the groups."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from continual_jax.errors import require
from continual_jax.learners.base import Learner, State
from continual_jax.type_aliases import PyTree
from htcl_jax.consolidation.base import Consolidator
from htcl_jax.orders import Order, format_order, split_order

MAX_SEARCH_GROUP_SIZE = 6


def count_bytes(tree: PyTree) -> int:
    """Returns the total size in bytes of the arrays in `tree`."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Stage(NamedTuple):
    """The specification of one level.

    Attributes:
      build: `(learner, settings) -> Consolidator`.
      settings: the level's options, with its consolidator's name and source hash.
    """

    build: Callable[[Learner, Mapping[str, Any]], Consolidator]
    settings: Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """The specification of one method in a sweep.

    Attributes:
      name: the method's name in the result tables.
      build: creates the learner from `settings`.
      settings: determine what the learner computes. Methods with equal settings share results.
      groups: the number of tasks in each group; all ones for a baseline.
      search: whether to train every ordering of a group and select the best.
      pooled: whether a group's tasks are trained jointly, as one task.
      stages: the levels w₁, w₂, …; the last is deployed.
      traced: whether `build` accepts traced values for the floats in `settings`. Methods that
        differ only in those floats then share their compiled programs.
      frozen: the network's non-trainable weights. A sweep stores them once per device and passes
        them to `build` as the setting `frozen`, so that no compiled program embeds a copy.
    """

    name: str
    build: Callable[[Mapping[str, Any]], Learner]
    settings: Mapping[str, Any]
    groups: tuple[int, ...]
    search: bool = False
    pooled: bool = False
    stages: tuple[Stage, ...] = ()
    traced: bool = True
    frozen: PyTree = None

    def __post_init__(self) -> None:
        require(
            not self.search or max(self.groups) <= MAX_SEARCH_GROUP_SIZE,
            f"a group of {max(self.groups)} tasks has too many orderings to search: "
            f"group_size can be at most {MAX_SEARCH_GROUP_SIZE}",
        )

    @functools.cached_property
    def learner(self) -> Learner:
        """The learner that `build` creates from `settings`."""
        return self.build(self.settings)

    @property
    def is_order_free(self) -> bool:
        """Whether the method's state depends only on the set of learned tasks, not their order."""
        return self.learner.join is not None and not self.stages and max(self.groups) == 1

    @functools.cached_property
    def consolidators(self) -> tuple[Consolidator, ...]:
        """The consolidator of each level."""
        return tuple(stage.build(self.learner, stage.settings) for stage in self.stages)

    @functools.cached_property
    def state_shapes(self) -> State:
        """The learner's state, with a `jax.ShapeDtypeStruct` in place of each array."""
        return jax.eval_shape(lambda: self.learner.init(jax.random.key(0)))

    def split(self, order: Order) -> list[Order]:
        """Returns the groups of `order`. If it lacks tasks, the last group may be shorter."""
        if max(self.groups) == 1 and not self.stages:
            return list(zip(order, strict=True))
        require(
            len(set(order)) == len(order),
            f"{self.name} takes each task once, and the order {format_order(order)} repeats one",
        )
        return list(filter(None, split_order(order, self.groups)))

    def carried_bytes(self) -> int:
        """Returns the bytes stored between groups, excluding the deployed model's weights."""
        state = self.state_shapes
        summaries = [
            jax.eval_shape(consolidator.start, state).summary for consolidator in self.consolidators
        ]
        upper_level_weights = [state.weights for _ in self.stages[1:]]
        return count_bytes((state, summaries, upper_level_weights)) - count_bytes(state.weights)

    def get_traced_hyperparameters(self, settings: Mapping[str, Any]) -> dict[str, float]:
        """Returns the entries of `settings` that are traced: the nonzero floats, if `traced`.

        A zero stays static, since it disables a computation at trace time.
        """
        return {k: v for k, v in settings.items() if self.traced and isinstance(v, float) and v}

    def describe(self) -> dict[str, Any]:
        """Returns the resolved settings of the learner and of each level, for the run directory."""
        levels = [dict(stage.settings) for stage in self.stages]
        return {**self.settings, "groups": self.groups, "search": self.search, "levels": levels}
