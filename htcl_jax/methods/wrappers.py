"""The wrappers that can follow `+` in a method string.

To add one, write a factory and list it in `WRAPPERS`.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from continual_jax.errors import require, require_at_least
from continual_jax.learners.base import Learner, with_buffer
from continual_jax.learners.table import LearnerEntry
from continual_jax.network import Network
from continual_jax.runs.identity import hash_source
from continual_jax.runs.options import build_from_options, get_field_options, get_keyword_options
from htcl_jax.consolidation.average import running_mean
from htcl_jax.consolidation.base import Consolidator
from htcl_jax.consolidation.curvature import MOST_EXACT_WEIGHTS
from htcl_jax.consolidation.rehearsal import Rehearsal
from htcl_jax.consolidation.remembered import Memory, remembered
from htcl_jax.consolidation.taylor import TaylorStep, make_level_settings, taylor
from htcl_jax.methods.method import Method, Stage
from htcl_jax.orders import compute_group_sizes

GroupSizes = tuple[int, ...]


class BaseLearner(NamedTuple):
    """The learner that a wrapper receives: its name, table entry, network and resolved options."""

    name: str
    entry: LearnerEntry
    network: Network
    options: Mapping[str, Any]

    def make_method(
        self, group_size: GroupSizes = (1,), search: bool = False, **overrides: Any
    ) -> Method:
        """Returns this learner as a `Method` with no levels. `overrides` replace its options."""
        task_count, is_pooled = len(self.network.head.classes), self.entry.pooled
        groups = (
            (task_count,)
            if is_pooled
            else compute_group_sizes(group_size, task_count, self.network.head.fixed_first)
        )
        settings = {"learner": self.name, **self.options, **overrides}
        frozen = self.entry.get_trained_network(self.network).frozen
        return Method(self.name, self.build, settings, groups, search, is_pooled, frozen=frozen)

    def build(self, settings: Mapping[str, Any]) -> Learner:
        """Builds the learner from `settings`.

        The optimiser comes from `self.options`, since `settings` has only its name.
        """
        options = {**settings, "optimizer": self.options.get("optimizer", "sgd")}
        learner = self.entry.build(self.network, options)
        if "buffer" in options and "buffer" not in self.entry.options:
            return with_buffer(
                learner, self.entry.get_trained_network(self.network), options["buffer"]
            )
        return learner


def make_htcl(
    base: BaseLearner,
    step: TaylorStep,
    *,
    levels: int = 2,
    group_size: GroupSizes = (2,),
    search: bool = True,
) -> Method:
    """Returns Algorithm 1 as published, with `step` as the settings of the first level."""
    method = base.make_method(group_size, search)
    weight_count = sum(leaf.size for leaf in jax.tree.leaves(method.state_shapes.weights.params))
    require(weight_count, f"{base.name} has no weights for +htcl to merge")
    require(
        step.curvature != "exact" or weight_count <= MOST_EXACT_WEIGHTS,
        f"curvature=exact takes models of at most {MOST_EXACT_WEIGHTS:,} weights, "
        f"and this one has {weight_count:,}: try low-rank",
    )

    def build_consolidator(learner: Learner, settings: Mapping[str, Any]) -> Consolidator:
        return taylor(learner, build_from_options(TaylorStep, settings))

    stages = [
        Stage(build_consolidator, _make_stage_settings(taylor, s))
        for s in make_level_settings(step, levels)
    ]
    return dataclasses.replace(method, stages=tuple(stages))


def make_htcl_mem(
    base: BaseLearner,
    memory: Memory = Memory(),
    rehearsal: Rehearsal = Rehearsal(),
    *,
    group_size: GroupSizes = (2,),
    search: bool = True,
    budget: int | None = None,
) -> Method:
    """Returns HTCL with rehearsal on a class memory, storing at most `budget` bytes."""
    require(
        budget is None or memory.memory_bytes is None,
        "htcl-mem takes budget or memory_bytes, not both",
    )
    method = base.make_method(group_size, search)
    weights = jax.tree.leaves(method.state_shapes.weights.params)
    require(weights, f"{base.name} has no weights for +htcl-mem to merge")

    def build_consolidator(learner: Learner, settings: Mapping[str, Any]) -> Consolidator:
        network = base.entry.get_trained_network(base.network, settings.get("frozen"))
        return remembered(
            learner, network, *(build_from_options(k, settings) for k in (Memory, Rehearsal))
        )

    def make_method(memory: Memory, rehearsal: Rehearsal = rehearsal) -> Method:
        stage = Stage(build_consolidator, _make_stage_settings(remembered, memory, rehearsal))
        return dataclasses.replace(method, stages=(stage,))

    if budget is not None:
        counter_bytes = 4 * sum(map(len, base.network.head.classes))
        overhead_bytes = make_method(memory, Rehearsal(steps=0)).carried_bytes() + counter_bytes
        require(
            budget > overhead_bytes,
            f"budget must be over {overhead_bytes} bytes here, the buffer included, not {budget}",
        )
        memory = dataclasses.replace(memory, memory_bytes=budget - overhead_bytes)
    return make_method(memory)


def make_same_bytes(base: BaseLearner, *, budget: int | None = None) -> Method:
    """Returns the learner with a buffer of `budget` bytes, by default as many as `+htcl-mem`."""
    require("buffer" in base.options, f"{base.name} has no buffer for +same-bytes to resize")
    budget = make_htcl_mem(base).carried_bytes() if budget is None else budget
    require_at_least(1, budget=budget)
    one_slot_bytes, two_slot_bytes = (
        base.make_method(buffer=slot_count).carried_bytes() for slot_count in (1, 2)
    )
    return base.make_method(
        buffer=max(1, 1 + math.ceil((budget - one_slot_bytes) / (two_slot_bytes - one_slot_bytes)))
    )


def make_same_compute(base: BaseLearner, *, group_size: GroupSizes = (2,)) -> Method:
    """Returns the learner with at least as many total epochs as a search over groups takes."""
    require("epochs" in base.options, f"{base.name} has no epochs for +same-compute to increase")
    groups = base.make_method(group_size, search=True).groups
    training_count = sum(math.factorial(size) * size for size in groups)
    return base.make_method(epochs=base.options["epochs"] * math.ceil(training_count / sum(groups)))


def make_search_only(base: BaseLearner, *, group_size: GroupSizes = (2,)) -> Method:
    """Returns a method that selects the best ordering of each group and does not merge."""
    return base.make_method(group_size, search=True)


def make_fedavg(
    base: BaseLearner, *, group_size: GroupSizes = (1,), search: bool = False
) -> Method:
    """Returns a method that deploys the running mean of the groups' models."""
    stage = Stage(lambda *_: running_mean(), _make_stage_settings(running_mean))
    return dataclasses.replace(base.make_method(group_size, search), stages=(stage,))


def make_fedprox(base: BaseLearner, *, mu: float = 0.01) -> Method:
    """Returns FedAvg over single tasks with the penalty (μ/2)‖w − w_global‖² (Li et al., 2020)."""
    require_at_least(0, mu=mu)
    require(
        "proximal" in base.options, f"{base.name} takes no gradient steps, which +fedprox requires"
    )
    require(not base.options["proximal"], "fedprox sets proximal itself: use its option mu")
    return make_fedavg(base._replace(options={**base.options, "proximal": mu}))


def _make_stage_settings(factory: Callable[..., Consolidator], *settings: Any) -> dict[str, Any]:
    """Returns a level's identity: the name and source hash of `factory`, and `settings`' fields."""
    values = {name: value for part in settings for name, value in vars(part).items()}
    return {"merge": factory.__name__, "code": hash_source(factory.__module__), **values}


class Wrapper(NamedTuple):
    """An entry of `WRAPPERS`.

    Attributes:
      factory: `(base, *settings, **options) -> Method`.
      settings: dataclass types whose fields are also options. `factory` gets an instance of each.
      needs_buffer: whether a learner without a replay buffer is given one.
      whole_classes: whether all examples of a class must arrive in one task.
    """

    factory: Callable[..., Method]
    settings: tuple[type, ...] = ()
    needs_buffer: bool = False
    whole_classes: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """All options of the wrapper: the fields of `settings`, and the keywords of `factory`."""
        return get_field_options(*self.settings) | get_keyword_options(self.factory)


WRAPPERS = {
    "htcl": Wrapper(make_htcl, (TaylorStep,), needs_buffer=True),
    "htcl-mem": Wrapper(make_htcl_mem, (Memory, Rehearsal), whole_classes=True),
    "same-bytes": Wrapper(make_same_bytes),
    "same-compute": Wrapper(make_same_compute),
    "search": Wrapper(make_search_only),
    "fedavg": Wrapper(make_fedavg),
    "fedprox": Wrapper(make_fedprox),
}
