"""Expands methods, seeds and orders into a graph in which equal computations are one node."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax

from continual_jax.errors import require
from continual_jax.learners.base import Learner
from continual_jax.runs import checkpoints
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import PyTree
from htcl_jax.algorithm import update_levels
from htcl_jax.consolidation.base import Level
from htcl_jax.methods.method import Method, count_bytes
from htcl_jax.orders import Order

MAX_NODE_COUNT = 500_000
FRACTION_DENOMINATOR = 1_000_000

Kind = Literal["init", "train", "partial", "join", "select", "start", "merge", "finish", "evaluate"]
type Part = Literal["state", "summary"]  # A field of a `Level`.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The structure of a pytree and its leaves' shapes and dtypes. Equal layouts can be stacked."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def from_tree(cls, tree: PyTree) -> Layout:
        """Returns the layout of a pytree of arrays, scalars or `ShapeDtypeStruct`s."""
        avals, structure = jax.tree.flatten(jax.tree.map(jax.typeof, tree))
        return cls(structure, tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))

    @property
    def template(self) -> PyTree:
        """The pytree, with `ShapeDtypeStruct`s as leaves."""
        return jax.tree.unflatten(self.structure, self.leaves)

    @functools.cached_property
    def nbytes(self) -> int:
        """The size in bytes of one pytree with this layout."""
        return count_bytes(self.leaves)

    def __hash__(self) -> int:
        return self.nbytes  # Schedules hash a layout for each node, and leaves are slow to hash.


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    """One kind of step of a method, independent of its inputs.

    Attributes:
      kind: the step. See `Node`.
      method: the method whose learner or consolidator computes the step.
      stage: the index in `method.stages` of a consolidation step, and None for other steps.
    """

    kind: Kind
    method: Method
    stage: int | None

    @property
    def _settings(self) -> list[Mapping[str, Any]]:
        """The learner's settings, followed by the stage's if there is one."""
        stage_settings = [] if self.stage is None else [self.method.stages[self.stage].settings]
        return [self.method.settings, *stage_settings]

    @functools.cached_property
    def key(self) -> str:
        """A hash of `kind` and the learner's and stage's settings, used in node keys."""
        return compute_digest(self.kind, *[*map(dict, self._settings), None][:2])

    @functools.cached_property
    def traced_hyperparameters(self) -> list[dict[str, float]]:
        """The options that are traced arguments of the program: the learner's, then the stage's."""
        return list(map(self.method.get_traced_hyperparameters, self._settings))

    @functools.cached_property
    def program_kind(self) -> str:
        """`kind`, or `merge` for a `finish` step that reuses the merge's compiled program."""
        if self.stage is None:
            return self.kind
        return self.method.consolidators[self.stage].program(self.kind)

    @functools.cached_property
    def program_key(self) -> str:
        """A hash of `program_kind` and the static settings. Equal hashes can use one program."""
        settings_pairs = zip(self._settings, self.traced_hyperparameters, strict=True)
        settings = [
            {**values, **dict.fromkeys(hyperparameters, "traced")}
            for values, hyperparameters in settings_pairs
        ]
        return compute_digest(self.program_kind, settings)

    @functools.cached_property
    def template(self) -> Level:
        """The structure of the result, with `ShapeDtypeStruct`s in place of arrays."""
        state = self.method.state_shapes
        if self.stage is None:
            return Level(state, 0.0 if self.kind == "select" else None)
        return jax.eval_shape(self.method.consolidators[self.stage].start, state)

    @functools.cached_property
    def layouts(self) -> dict[Part, Layout]:
        """The layout of each part of the result that has arrays. An evaluation has none."""
        parts: dict[Part, PyTree] = {"state": self.template.state, "summary": self.template.summary}
        layouts = {part: Layout.from_tree(tree) for part, tree in parts.items()}
        return {
            part: layout
            for part, layout in layouts.items()
            if layout.leaves and self.kind != "evaluate"
        }

    @functools.cached_property
    def nbytes(self) -> int:
        """The size of the result in bytes."""
        return sum(layout.nbytes for layout in self.layouts.values())

    def build_components(
        self, hyperparameters: list[dict[str, Any]], frozen: PyTree
    ) -> tuple[Learner, Any]:
        """Returns the learner and the stage's consolidator, which is None if there is no stage.

        Args:
          hyperparameters: values, possibly traced, with the structure of `traced_hyperparameters`.
          frozen: the network's frozen weights.
        """
        settings_pairs = zip(self._settings, hyperparameters, strict=True)
        learner_settings, *stage_settings = (
            {**settings, **traced, "frozen": frozen} for settings, traced in settings_pairs
        )
        learner = self.method.build(learner_settings)
        if self.stage is None:
            return learner, None
        return learner, self.method.stages[self.stage].build(learner, *stage_settings)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation applied to the results of its parents.

    | kind | `parents` | `tasks` |
    | --- | --- | --- |
    | `init` | | |
    | `train` | previous state | the tasks to train on |
    | `partial` | previous state | one task, of which only a fraction is trained |
    | `join` | state of the earlier tasks, state of the new task alone | the new task |
    | `select` | state before the group, candidate[, best so far] | the candidate's ordering |
    | `start` | level below | |
    | `merge`, `finish` | state before the group, level below, this level | the group |
    | `evaluate` | state to evaluate | |

    Attributes:
      key: a hash that identifies the result, in the plan and in the journal.
      operation: the step to compute.
      parents: the nodes whose results it reads.
      seed: the run's seed.
      tasks: task ids.
      past: for `merge` and `finish`, the number of tasks in earlier groups. For `partial`, the
        fraction to train, in units of 1 / `FRACTION_DENOMINATOR`. Otherwise 0.
      learned_task_mask: bit t is set if the result depends on task t.
    """

    key: str
    operation: Operation
    parents: tuple[Node, ...]
    seed: int
    tasks: Order
    past: int
    learned_task_mask: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        masks = [
            *(1 << task for task in self.tasks),
            *(parent.learned_task_mask for parent in self.parents),
        ]
        object.__setattr__(self, "learned_task_mask", functools.reduce(int.__or__, masks, 0))

    @property
    def is_training(self) -> bool:
        """Whether the node trains on a task, or on part of one."""
        return self.operation.kind in ("train", "partial")

    @property
    def counts_as_progress(self) -> bool:
        """Whether the progress bar counts the node: true for trainings, merges and finishes."""
        return self.is_training or self.operation.kind in ("merge", "finish")

    def make_level(self, outputs: Mapping[Part, PyTree]) -> Level:
        """Returns the node's result from `outputs`. A part without arrays is the template's."""
        state, summary = self.operation.template
        return Level(outputs.get("state", state), outputs.get("summary", summary))

    def unflatten_result(self, arrays: checkpoints.Arrays) -> Level:
        """Returns the node's result from `arrays`, which are keyed by path as in a checkpoint."""
        return checkpoints.unflatten_tree(self.operation.template, arrays)


class GroupNodes(NamedTuple):
    """The nodes that process one group of tasks, after one history.

    Attributes:
      history: the groups so far, including this one. It is sorted for an order-free method.
      selections: one `select` node for each ordering of the group, if orderings are searched.
      winner: the learner's state after the group, from the best ordering if they are searched.
      levels: the consolidated levels w₁, w₂, …, from which learning continues.
      finish_nodes: the `finish` nodes, which compute the copies of levels that are deployed.
      deployed: the state that is evaluated.
      evaluation: the evaluation of `deployed`.
      anytime_evaluations: evaluations at equal intervals before the end of the group's one task.
    """

    history: tuple[Order, ...]
    selections: tuple[Node, ...]
    winner: Node
    levels: tuple[Node, ...]
    finish_nodes: tuple[Node, ...]
    deployed: Node
    evaluation: Node
    anytime_evaluations: tuple[Node, ...] = ()

    @property
    def states(self) -> dict[str, Node]:
        """The nodes that a user can restore, by name: `deployed`, `local`, `w1`, `w2`, …."""
        levels = {f"w{level_number}": node for level_number, node in enumerate(self.levels, 1)}
        return {"deployed": self.deployed, "local": self.winner, **levels}


class Run(NamedTuple):
    """One method on one task order with one seed.

    Attributes:
      method: the method.
      seed: the seed.
      order: the task ids, in training order.
      group_nodes: the nodes of each group of `order`.
      initial_evaluation: the evaluation of the initial weights.
    """

    method: Method
    seed: int
    order: Order
    group_nodes: tuple[GroupNodes, ...]
    initial_evaluation: Node

    @property
    def steps(self) -> list[int]:
        """The cumulative number of trained tasks after each group."""
        return list(itertools.accumulate(map(len, self.method.split(self.order))))


class Plan(NamedTuple):
    """The computation graph of a sweep.

    Attributes:
      runs: one for each combination of method, seed and order.
      nodes: the distinct nodes of all runs, in depth-first order.
      checkpoint_nodes: an ordered set of the nodes whose states are saved permanently, in
        descending priority. Final models come first.
    """

    runs: list[Run]
    nodes: list[Node]
    checkpoint_nodes: dict[Node, None]

    @property
    def training_count(self) -> int:
        """The number of task trainings, with each shared prefix counted once."""
        return sum(node.is_training for node in self.nodes)


def make_plan(
    methods: Sequence[Method], orders: Sequence[Order], seeds: Sequence[int], anytime: int = 1
) -> Plan:
    """Returns the plan for every combination of `methods`, `orders` and `seeds`.

    `anytime` is the number of evaluations per task, including the one at its end.
    """
    run_specs = itertools.product(seeds, sorted(orders), methods)
    return plan_runs(((method, seed, order) for seed, order, method in run_specs), anytime)


def plan_runs(run_specs: Iterable[tuple[Method, int, Order]], anytime: int = 1) -> Plan:
    """Returns a plan with one run for each (method, seed, order) in `run_specs`.

    `anytime` is as for `make_plan`.
    """
    planner = Planner(anytime)
    runs = list(itertools.starmap(planner.plan_run, run_specs))
    checkpoint_nodes = dict.fromkeys(run.group_nodes[-1].deployed for run in runs)
    # With these checkpoints, a level or a `finish` step can be added later without retraining.
    for group_nodes in planner.groups_by_history.values():
        if group_nodes.levels:
            checkpoint_nodes |= dict.fromkeys(
                (group_nodes.winner, *group_nodes.levels, *group_nodes.finish_nodes)
            )
    return Plan(runs, list(planner.nodes.values()), checkpoint_nodes)


def find_ancestors(
    nodes: Iterable[Node], should_stop: Callable[[Node], bool] = lambda _: False
) -> set[Node]:
    """Returns `nodes` and all their ancestors.

    A node for which `should_stop` is true is included, but its parents are not followed.
    """
    visited_nodes, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()) not in visited_nodes:
            visited_nodes.add(node)
            stack.extend(() if should_stop(node) else node.parents)
    return visited_nodes


class Planner:
    """Builds runs, and memoises their nodes so that equal histories reuse the same nodes.

    Args:
      anytime: as for `make_plan`.

    Attributes:
      nodes: all nodes so far, by key, in order of creation.
      groups_by_history: the `GroupNodes` for each (method, seed, history).
    """

    def __init__(self, anytime: int = 1) -> None:
        self._anytime_numerators = [
            FRACTION_DENOMINATOR * point // anytime for point in range(1, anytime)
        ]
        self.nodes: dict[str, Node] = {}
        self.groups_by_history: dict[tuple[Method, int, tuple[Order, ...]], GroupNodes] = {}
        self._get_operation = functools.cache(Operation)

    def plan_run(self, method: Method, seed: int, order: Order) -> Run:
        """Returns the run of `method` on `order` with `seed`, and registers its new nodes.

        If `order` has only some of the tasks, the run ends early and its last group may be shorter.
        """
        init_node = self._make_node(self._get_operation("init", method, None), (), seed, (), 0)
        initial_evaluation = self._make_node(
            self._get_operation("evaluate", method, None), (init_node,), seed, (), 0
        )
        planned_groups: list[GroupNodes] = []
        history: tuple[Order, ...] = ()
        for group in method.split(order):
            history += (tuple(sorted(group)) if method.search or method.pooled else group,)
            history = tuple(sorted(history)) if method.is_order_free else history
            if (method, seed, history) not in self.groups_by_history:
                previous_group = planned_groups[-1] if planned_groups else None
                self.groups_by_history[method, seed, history] = (
                    self._plan_order_free_task(init_node, history, group, previous_group)
                    if method.is_order_free
                    else self._plan_group(method, seed, history, previous_group)
                )
            previous_state = planned_groups[-1].deployed if planned_groups else init_node
            partial_operation = self._get_operation("partial", method, None)
            partial_states = (
                self._make_node(partial_operation, (previous_state,), seed, group, numerator)
                for numerator in self._anytime_numerators
            )
            anytime_evaluations = tuple(
                self._make_node(initial_evaluation.operation, (state,), seed, (), 0)
                for state in partial_states
            )
            group_nodes = self.groups_by_history[method, seed, history]
            planned_groups.append(
                group_nodes._replace(anytime_evaluations=anytime_evaluations)
                if anytime_evaluations
                else group_nodes
            )
        return Run(method, seed, order, tuple(planned_groups), initial_evaluation)

    def _plan_order_free_task(
        self,
        init_node: Node,
        history: tuple[Order, ...],
        task: Order,
        previous_group: GroupNodes | None,
    ) -> GroupNodes:
        """Returns the nodes of an order-free method for `task`.

        The task is trained once from `init_node`, and the result is joined to `previous_group`'s.
        """
        method, seed = init_node.operation.method, init_node.seed
        state = self._make_node(
            self._get_operation("train", method, None), (init_node,), seed, task, 0
        )
        if previous_group:
            # The key depends only on the set of tasks. Parents are from the first such order.
            operation = self._get_operation("join", method, None)
            key = compute_digest([operation.key, seed, history])
            state = self._register_node(
                Node(key, operation, (previous_group.deployed, state), seed, task, 0)
            )
        evaluation = self._make_node(
            self._get_operation("evaluate", method, None), (state,), seed, (), 0
        )
        return GroupNodes(history, (), state, (), (), state, evaluation)

    def _plan_group(
        self,
        method: Method,
        seed: int,
        history: tuple[Order, ...],
        previous_group: GroupNodes | None,
    ) -> GroupNodes:
        """Returns the nodes that compute `algorithm.update` for the last group of `history`."""

        def make_node(
            kind: Kind, *parents: Node, tasks: Order = (), past: int = 0, stage: int | None = None
        ) -> Node:
            return self._make_node(
                self._get_operation(kind, method, stage), parents, seed, tasks, past
            )

        group, past = history[-1], sum(map(len, history[:-1]))
        previous_state = (
            (*previous_group.levels, previous_group.winner)[0]
            if previous_group
            else make_node("init")
        )

        selections: list[Node] = []
        is_searched = method.search and len(group) > 1
        for ordering in itertools.permutations(group) if is_searched else (group,):
            winner = previous_state
            for tasks in (ordering,) if method.pooled else zip(ordering):
                winner = make_node("train", winner, tasks=tasks)
            if is_searched:
                # A running maximum has two live states, where one final argmax would have k!.
                winner = make_node(
                    "select", previous_state, winner, *selections[-1:], tasks=ordering
                )
                selections.append(winner)

        def make_level_node(kind: Kind, stage: int, lower_level: Node, *level: Node) -> Node:
            if kind == "start":
                return make_node(kind, lower_level, stage=stage)
            return make_node(
                kind,
                previous_state,
                lower_level,
                *level,
                tasks=tuple(sorted(group)),
                past=past,
                stage=stage,
            )

        merged_levels, deployed_levels = update_levels(
            method.consolidators,
            previous_group.levels if previous_group else (),
            winner,
            make_level_node,
        )
        finish_nodes = tuple(
            level_node for level_node in deployed_levels if level_node.operation.kind == "finish"
        )
        fields = (
            tuple(selections),
            winner,
            tuple(merged_levels[1:]),
            finish_nodes,
            deployed_levels[-1],
        )
        return GroupNodes(history, *fields, make_node("evaluate", deployed_levels[-1]))

    def _make_node(
        self, operation: Operation, parents: tuple[Node, ...], seed: int, tasks: Order, past: int
    ) -> Node:
        """Returns the node with these fields, which is created if it does not exist yet."""
        key = compute_digest([operation.key, [parent.key for parent in parents], seed, tasks, past])
        return self._register_node(Node(key, operation, parents, seed, tasks, past))

    def _register_node(self, node: Node) -> Node:
        """Returns the registered node with the key of `node`, and registers `node` if it is new."""
        require(
            len(self.nodes) < MAX_NODE_COUNT,
            f"this sweep has over {MAX_NODE_COUNT:,} nodes: use fewer orders, seeds or methods, "
            "or smaller groups",
        )
        return self.nodes.setdefault(node.key, node)
