"""The state of a deployment that trains as a sweep does, one group of tasks at a time."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from continual_jax.data.copies import find_copies
from continual_jax.data.inputs import Inputs
from continual_jax.data.split import Split, make_held_out_mask
from continual_jax.errors import require
from continual_jax.examples import Task, task_key
from continual_jax.models.trained import Model
from continual_jax.network import Network
from continual_jax.runs import checkpoints, user_code
from continual_jax.runs.devices import get_default_width
from continual_jax.stream import pool
from htcl_jax.algorithm import Hierarchy
from htcl_jax.consolidation.base import Level
from htcl_jax.consolidation.migration import migrate_level
from htcl_jax.deployments.trainer import DeploymentConfig, Rows, Snapshot
from htcl_jax.methods.hierarchical import hierarchical
from htcl_jax.methods.method import Method
from htcl_jax.orders import format_order

_Group = dict[
    int, tuple[Split, Split]
]  # Training and validation data by task id, in arrival order.


class GroupTrainer:
    """A `Trainer` that holds the data of the open group, and trains on it when it is full.

    Args:
      config: the deployment's settings.
      inputs: the encoding and scaling of the inputs.
      needs_scaling: whether to fit the scaling on the first task, in place of that of `inputs`.
    """

    network: Network
    method: Method

    def __init__(self, config: DeploymentConfig, inputs: Inputs, needs_scaling: bool) -> None:
        self._config, self._inputs, self._needs_scaling = config, inputs, needs_scaling
        self._open_group: _Group = {}
        self._state: Hierarchy | None = None
        self._build_method(inputs)

    def learn(self, task: int, rows: Rows, validation: Rows | None) -> Split:
        config, inputs = self._config, self._inputs
        encoded = config.encode_rows(inputs, rows, task)
        has_search = self.method.search and max(self.method.groups) > 1
        fraction = config.settings["validation"] * (has_search and validation is None)
        copies = find_copies(encoded.x, len(config.head.classes[task]))
        is_held_out = make_held_out_mask(encoded.y, fraction, copies)
        train, held_out = encoded.take(~is_held_out), encoded.take(is_held_out)
        if validation:
            held_out = config.encode_rows(inputs, validation, task)
        require(len(held_out.y) or not has_search, "this task is too small to hold any of it out")

        inputs = inputs.fitted(train.x) if self._needs_scaling else inputs.extended(train.x)
        train, held_out = inputs.store(*train), inputs.store(*held_out)
        if config.backbone and "lora" in self.method.settings:  # Adapters read pixels or tokens.
            x = config.backbone.stored(rows.x)
            held_out_x = config.backbone.stored(validation.x) if validation else x[is_held_out]
            train, held_out = Split(x[~is_held_out], train.y), Split(held_out_x, held_out.y)
        if self._needs_scaling:
            self._build_method(inputs)

        group = self._open_group | {task: (train, held_out)}
        task_count = len(group) + int(self._state.past if self._state else 0)
        if task_count > 1:
            inputs.warn_of_unknown_values(rows.features)
        if self.method.is_order_free or task_count in itertools.accumulate(self.method.groups):
            self._state, group = self._train_group(group), {}
        self._open_group, self._inputs, self._needs_scaling = group, inputs, False
        # Only the conversion of raw rows has changed, so no program is compiled again.
        self.network = dataclasses.replace(self.network, inputs=inputs)
        return encoded

    def make_model(self) -> Model:
        state = self._train_group(self._open_group) if self._open_group else self._state
        assert state is not None
        network = self._config.find_entry(self.method).get_trained_network(self.network)
        return Model(network, state.deployed, self.method.learner.predict)

    def make_snapshot(self) -> Snapshot:
        levels = _name_levels(self._state) if self._state else {}
        arrays = {name: checkpoints.flatten_tree(level) for name, level in levels.items()}
        for task, splits in self._open_group.items():
            for prefix, split in zip(("train", "held"), splits, strict=True):
                arrays |= {f"{prefix}{task}": split._asdict()} if len(split.y) else {}
        return Snapshot({"open": list(self._open_group)}, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        arrays = dict(snapshot.arrays)
        for task in snapshot.metadata["open"]:
            train, held_out = Split(**arrays.pop(f"train{task}")), arrays.pop(f"held{task}", None)
            empty = train.take(np.arange(0))
            self._open_group[task] = train, Split(**held_out) if held_out else empty
        if not arrays:
            return
        if "w1" in arrays:
            arrays["w1"] = migrate_level(arrays["w1"], self.network)
        shapes = self.method.state_shapes
        task_count = jnp.int32(len(snapshot.metadata["order"]) - len(self._open_group))
        level_shapes = tuple(jax.eval_shape(c.start, shapes) for c in self.method.consolidators)
        templates = _name_levels(Hierarchy(shapes, level_shapes, shapes, task_count))
        with user_code.wrap_user_errors("restoring the learner's state"):
            deployed, local, *levels = (
                checkpoints.unflatten_tree(level, arrays[name]) for name, level in templates.items()
            )
        self._state = Hierarchy(local.state, tuple(levels), deployed.state, task_count)

    def _build_method(self, inputs: Inputs) -> None:
        self.network, self.method = self._config.build_method(inputs)
        method, width = self.method, get_default_width(math.factorial(max(self.method.groups)))
        self._algorithm = hierarchical(method.learner, method.consolidators, method.search, width)

    def _train_group(self, group: _Group) -> Hierarchy:
        """Returns the state after training on `group`, without changing this trainer."""
        key, task_ids = jax.random.key(self._config.seed), list(group)
        state = self._state or self._algorithm.init(key)
        train, held_out = ({task: pair[i] for task, pair in group.items()} for i in (0, 1))
        if self.method.pooled:
            task_ids.sort()
            local, loss = jax.jit(self.method.learner.learn)(
                state.local, pool(train, task_ids, True), task_key(key, "train", task_ids)
            )
            state, info = Hierarchy(local, (), local, state.past + len(task_ids)), {"loss": loss}
        else:
            tasks = [Task(pool(train, [t], True), pool(held_out, [t], True)) for t in task_ids]
            state, info = self._algorithm.update(state, tasks, key)
        require(
            all(np.isfinite(a).all() for a in jax.tree.leaves((state.deployed.weights, info))),
            f"{self.method.name} had a non-finite loss while training on task "
            f"{format_order(task_ids)}",
        )
        return state


def _name_levels(state: Hierarchy) -> dict[str, Level]:
    """Returns the parts of `state` by their names in a checkpoint."""
    levels = {f"w{number}": level for number, level in enumerate(state.levels, 1)}
    return {"deployed": Level(state.deployed), "local": Level(state.local), **levels}
