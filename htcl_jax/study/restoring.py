"""Reads a run directory for analysis: its tables, models, levels, buffers and curvature."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from flax import traverse_util

from continual_jax.data.choice import DATA_READING_FIELDS
from continual_jax.errors import require, require_known
from continual_jax.learners.base import State
from continual_jax.models.trained import Model, rebuild_network
from continual_jax.network import Network, Weights
from continual_jax.runs import checkpoints, user_code
from continual_jax.runs.checkpoints import Arrays
from continual_jax.runs.devices import choose_devices
from continual_jax.runs.run_directory import compute_digest, read_manifest
from continual_jax.runs.tables import read_table
from continual_jax.stream import Stream
from htcl_jax.consolidation.base import Level
from htcl_jax.consolidation.curvature import Curvature
from htcl_jax.consolidation.moments import Packed, from_vectors
from htcl_jax.methods.method import Method
from htcl_jax.orders import format_order
from htcl_jax.study import model_index, reconstruction
from htcl_jax.study.scores import UserMetric, add_order_statistics, add_standard_errors
from htcl_jax.sweeping.executor import Executor
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.recover import load_checkpointed_state, recover_state
from htcl_jax.sweeping.supervised import SupervisedWorkload

OrderLike = Sequence[int] | str


def _make_table_property(name: str) -> functools.cached_property[pd.DataFrame]:
    """Returns a cached property of `RunFolder` that reads the table `name`."""

    def load_table(run: RunFolder) -> pd.DataFrame:
        is_missing = (
            name in ("steps", "classes", "confusion", "anytime") and run.manifest["format"] == 1
        )
        require(
            not is_missing, f"a run of format 1 kept no confusion counts, so it has no {name} table"
        )
        require(
            not run.has_user_functions or (run.folder / f"{name}.csv").exists(),
            f"{run.folder} has no {name} table: sweep_orders puts its metrics in scores",
        )
        return read_table(run.folder, name)

    return functools.cached_property(load_table)


class RunFolder:
    """Read-only access to a run directory written by `htcl run` or `sweep_orders`.

    A state is identified by a method, a seed, an order (task ids, or its name in the tables), and:
      step: the number of tasks seen, which must be at the end of a group. By default all.
      level: `deployed`; `local`, the group's best model before any merge; or `w1`, `w2` and so on.

    A state with no checkpoint is recomputed from the data, and rejected unless it has the recorded
    checksum. If a method was rerun with different code, its earlier models are available under the
    name `METHOD@VERSION`, which `run.json` lists.

    Args:
      folder: the run directory.
      allow_inexact: whether to return, with a warning, a recomputed state that differs from the
        recorded one, as happens with rounding on different hardware.
      **overrides: `Experiment` fields that cannot be recovered from the directory: `data` that was
        in-memory arrays or has moved, a `backbone` that has moved, and a `model`, `optimizer` or
        `learners` that cannot be imported.
    """

    summary = _make_table_property("summary")
    runs = _make_table_property("runs")
    accuracy = _make_table_property("accuracy")
    groups = _make_table_property("groups")
    merges = _make_table_property("merges")
    failures = _make_table_property("failures")
    tasks = _make_table_property("tasks")
    steps = _make_table_property("steps")
    scores = _make_table_property("scores")
    classes = _make_table_property("classes")
    confusion = _make_table_property("confusion")
    anytime = _make_table_property("anytime")

    def __init__(
        self, folder: Path | str, *, allow_inexact: bool = False, **overrides: Any
    ) -> None:
        for name in overrides:
            require_known(
                "argument",
                name,
                ("data", *DATA_READING_FIELDS, "backbone", "model", "optimizer", "learners"),
            )
        self.folder, self._overrides, self._allow_inexact = Path(folder), overrides, allow_inexact
        self.manifest = read_manifest(self.folder, "htcl")
        self._index = model_index.read_index(self.folder)
        self.title: str = self._index["title"]
        self._rebuilt_methods: dict[str, Method] = {}

    @property
    def metric(self) -> str:
        """The name of the study's primary metric."""
        name = str(self.summary["metric"].iloc[0]) if "metric" in self.summary else "accuracy"
        return self.resolve_metric(name)

    @property
    def has_user_functions(self) -> bool:
        """Whether `sweep_orders` wrote the directory, so that it has states but no network."""
        return bool(self.manifest["settings"].get("data") == model_index.USER_TASKS)

    def resolve_metric(self, name: str) -> str:
        """Returns `name`, as a `UserMetric` with its sign if it is a metric of `sweep_orders`."""
        if not self.has_user_functions:
            return name
        require_known("metric", name, self._index["metrics"])
        return UserMetric(name, self._index["metrics"][name])

    @property
    def possible_orders(self) -> int:
        """The number of possible task orders, whether or not they were run."""
        fixed_first = bool(self.manifest["settings"].get("first_task"))
        return math.factorial(self.tasks["task"].nunique() - fixed_first)

    @functools.cached_property
    def every_run(self) -> pd.DataFrame:
        """The rows of `runs` and `failures`, in the method order of `summary`.

        A diverged run's metrics are NaN.
        """
        runs = pd.concat([self.runs, self.failures], ignore_index=True)
        dtypes = dict.fromkeys(self.runs.columns[3:], float) | {"seed": int}
        get_method_index = self.summary["method"].tolist().index
        runs = runs.astype(dtypes).sort_values(
            "method", key=lambda m: m.map(get_method_index), kind="stable"
        )
        return runs if self.has_user_functions else add_standard_errors(runs, self.tasks)

    @functools.cached_property
    def folds(self) -> pd.DataFrame | None:
        """The table `folds`, or None if there is none, as for a run of `sweep_orders`."""
        return read_table(self.folder, "folds") if (self.folder / "folds.csv").exists() else None

    def judged_by(self, metric: str) -> pd.DataFrame:
        """Returns `summary` with the `order_std` of `metric`, and its `std` over all runs."""
        summary = add_order_statistics(self.resolve_metric(metric), self.summary, self.every_run)
        std_by_method = self.every_run.groupby("method")[metric].std(skipna=False)
        return summary.assign(std=summary["method"].map(std_by_method))

    @functools.cached_property
    def network(self) -> Network:
        """The Flax module, with its input scaling and its head."""
        return self._rebuild_network(self._index)

    @functools.cached_property
    def stream(self) -> Stream:
        """The reloaded task data, in the input format of `Model.predict`."""
        return self._stream.map(self.network.inputs.raw)

    def model(
        self,
        method: str,
        seed: int,
        order: OrderLike,
        step: int | None = None,
        level: str = "deployed",
    ) -> Model:
        """Returns the model of one state, which predicts as it did in the sweep.

        Args:
          method: the method's name in the tables.
          seed: the run's seed.
          order: the task ids, or the order's name in the tables.
          step: the number of tasks seen, at the end of a group. By default all.
          level: `deployed`, `local`, or `w1`, `w2` and so on.

        Raises:
          UserError: if a user-defined learner no longer reproduces its recorded predictions.
        """
        arrays = self._load_state_arrays(method, seed, order, step, level)
        entry, settings = self._index["methods"][method], self._get_method_settings(method)
        network = self._rebuild_network(entry)
        check = entry.get("check", {})

        def restore_with_learner(arrays: Arrays) -> Model:
            trained_network, learner = reconstruction.rebuild_learner(
                settings, entry, network, self._overrides
            )
            shapes = Level(jax.eval_shape(learner.init, jax.random.key(0)))
            with user_code.wrap_user_errors(f"restoring the state of {method}"):
                state = checkpoints.unflatten_tree(shapes, arrays).state
            return Model(trained_network, state, learner.predict)

        def restore_weights_only(arrays: Arrays) -> Model:
            weights = traverse_util.unflatten_dict(arrays, sep="/")["state"]["weights"]
            state = State(Weights(weights["params"], weights.get("stats", {})))
            return Model(network, state)

        restore_model = restore_weights_only if check.get("logits") else restore_with_learner
        require(
            check.get("key") not in self._journal
            or restore_model(self._journal.load_state(check["key"])).gives(check["answers"]),
            f"{method} now predicts something else than when it ran: its code has changed",
        )
        return restore_model(arrays)

    def state(
        self,
        method: str,
        seed: int,
        order: OrderLike,
        step: int | None = None,
        level: str = "deployed",
    ) -> dict[str, Any]:
        """Returns a state as nested dicts of arrays. The arguments are those of `model`.

        The keys are `weights` and, where they exist, `buffer`, `memory` and the level's `summary`.
        """
        arrays = self._load_state_arrays(method, seed, order, step, level)
        tree = traverse_util.unflatten_dict(arrays, sep="/")
        # A selection node's summary is only a score, so it is omitted.
        return tree["state"] | {
            k: v for k, v in tree.items() if k == "summary" and isinstance(v, dict)
        }

    def curvature(
        self, method: str, seed: int, order: OrderLike, step: int | None = None
    ) -> dict[str, Curvature]:
        """Returns the curvature that `+htcl-mem` stores, by layer name.

        Each is diag(`diagonal`) + `factor` `factor`ᵀ. The arguments are those of `model`.
        """
        summary = self.state(method, seed, order, step).get("summary", {})
        require("layers" in summary, f"{method} remembers no curvature")
        packed_by_layer = traverse_util.flatten_dict(
            summary["layers"], is_leaf=lambda _, v: "codes" in v, sep="/"
        )
        return {
            name: from_vectors(Packed(**packed).values) for name, packed in packed_by_layer.items()
        }

    def _require_network(self) -> None:
        require(
            not self.has_user_functions,
            f"this needs the functions and tasks that wrote {self.folder}: call sweep_orders with "
            "them again, which trains nothing, and use restore_state of its result",
        )

    def _rebuild_network(self, entry: dict[str, Any]) -> Network:
        self._require_network()
        return rebuild_network(entry["network"], *map(self._overrides.get, ("model", "backbone")))

    @functools.cached_property
    def _journal(self) -> Journal:
        return Journal(self.folder)

    def _load_state_arrays(
        self, method: str, seed: int, order: OrderLike, step: int | None, level: str
    ) -> Arrays:
        """Returns a state's arrays by path, from its checkpoint or else by recomputing it."""
        name = order if isinstance(order, str) else format_order(order)
        require_known("method", method, self._index["methods"])
        entries = self._index["methods"][method]["runs"]
        for kind, value in (("seed", str(seed)), ("order", name)):
            require_known(kind, value, entries)
            entries = entries[value]
        steps = list(entries)
        step_name = steps[-1] if step is None else str(step)
        require_known("step", step_name, steps)
        require_known("level", str(level), entries[step_name])
        if (key := entries[step_name][level]) in self._journal:
            return load_checkpointed_state(self._journal, key, self._allow_inexact)
        if method not in self._rebuilt_methods:
            entry, stream = self._index["methods"][method], self._stream
            experiment = reconstruction.rebuild_experiment(
                self.manifest, self._index, self._overrides
            )
            self._rebuilt_methods[method] = reconstruction.rebuild_method(
                method, self._get_method_settings(method), entry, experiment, stream
            )
        plan = make_plan(
            [self._rebuilt_methods[method]], [tuple(map(int, name.split("-")))], [int(seed)]
        )
        run, visit = plan.runs[0], plan.runs[0].group_nodes[steps.index(step_name)]
        sources = (plan, self._executor, self._journal)
        return recover_state(*sources, run, visit, visit.states[level], self._allow_inexact)

    @functools.cached_property
    def _stream(self) -> Stream:
        self._require_network()
        return reconstruction.reload_stream(self.manifest, self._index, self._overrides)

    @functools.cached_property
    def _executor(self) -> Executor:
        return Executor(SupervisedWorkload(self._stream), choose_devices())

    def _get_method_settings(self, method: str) -> dict[str, Any]:
        """Returns the manifest's settings for the version of `method` that the index records."""
        versions = {
            compute_digest(settings): settings for settings in self.manifest["methods"].values()
        }
        return versions[self._index["methods"][method]["version"]]


def restore(
    folder: Path | str, method: str, seed: int, order: OrderLike, **overrides: Any
) -> Model:
    """Returns the final model of one run. Short for `RunFolder(directory, **overrides).model(...)`.

    Args:
      folder: the run directory.
      method: the method's name in the tables.
      seed: the run's seed.
      order: the task ids, or the order's name in the tables.
      **overrides: keyword arguments of `RunFolder`.
    """
    return RunFolder(folder, **overrides).model(method, seed, order)
