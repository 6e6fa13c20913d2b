"""`models.json`: the node key of each state of each run, and the network needed to use it.

With this index, loading a checkpointed state needs neither the planner nor the dataset.
"""

import dataclasses
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from continual_jax.backbones.adapters import with_adapters
from continual_jax.data.choice import USER_DATA, DataChoice
from continual_jax.learners.table import LEARNERS
from continual_jax.models.trained import Model, describe_network
from continual_jax.runs import user_code
from continual_jax.runs.run_directory import (
    MODEL_INDEX_FILE,
    compute_digest,
    merge_versions,
    migrate_frozen_model,
    read_json,
    write_json,
)
from htcl_jax.orders import format_order
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.scores import UserMetric
from htcl_jax.study.setup import PreparedExperiment
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.plan import Plan
from htcl_jax.sweeping.sweep import Sweep

USER_TASKS = "<sweep_orders>"  # The setting `data` of a directory written by `sweep_orders`.


def read_index(directory: Path) -> dict[str, Any]:
    """Returns the index in `directory`. In format 1, all methods use the top-level network."""
    index = read_json(directory / MODEL_INDEX_FILE)
    index["network"] = migrate_frozen_model(index["network"])
    methods = {name: {"network": index["network"]} | m for name, m in index["methods"].items()}
    return index | {"methods": methods}


def add_runs(
    experiment: Experiment, prepared: PreparedExperiment, sweep: Sweep, title: str
) -> None:
    """Adds the runs of `sweep` to the index. A changed method's old runs move to `NAME@VERSION`."""
    directory, settings = prepared.directory, prepared.settings
    model = experiment.model or settings["model"]
    network = describe_network(prepared.network, model, settings["hidden"])
    methods = _index_methods(directory, sweep.plan, network)
    for method in prepared.methods:
        learner = method.settings["learner"]
        methods[method.name]["learner"] = user_code.get_import_path(
            experiment.learners.get(learner, learner)
        )
    source = {
        field.name: getattr(experiment, field.name) for field in dataclasses.fields(DataChoice)
    }
    for name in ("data_dir", "data") if settings["data"] == USER_DATA else ("data_dir",):
        is_path = isinstance(source[name], str | Path)  # In-memory arrays have no path.
        source[name] = str(Path(source[name]).absolute()) if is_path else None
    source["backbone"] = (
        getattr(prepared.network.backbone, "name", None) if experiment.backbone else None
    )
    metadata = {"title": title, "source": source, "network": network}
    write_json(directory / MODEL_INDEX_FILE, metadata | {"methods": methods})


def add_function_runs(directory: Path, plan: Plan, metrics: Iterable[UserMetric]) -> None:
    """Adds the runs of `sweep_orders`, which have no network, and the sign of each metric."""
    index = {"title": directory.resolve().name, "network": {}}
    signs = {metric: metric.sign for metric in metrics}
    write_json(
        directory / MODEL_INDEX_FILE,
        index | {"metrics": signs, "methods": _index_methods(directory, plan, {})},
    )


def _index_methods(directory: Path, plan: Plan, network: dict[str, Any]) -> dict[str, Any]:
    """Returns the index entries by method, with the node keys of the states in `plan` added."""
    new_entries = {
        method.name: {"version": compute_digest(method.describe()), "network": network, "runs": {}}
        for method in dict.fromkeys(run.method for run in plan.runs)
    }
    saved_entries = (
        read_index(directory)["methods"] if (directory / MODEL_INDEX_FILE).exists() else {}
    )
    methods = merge_versions(saved_entries, new_entries, operator.itemgetter("version"))
    for run in plan.runs:
        steps = zip(run.steps, run.group_nodes, strict=True)
        methods[run.method.name]["runs"].setdefault(str(run.seed), {})[format_order(run.order)] = {
            step: {level: node.key for level, node in visit.states.items()} for step, visit in steps
        }
    return methods


def add_prediction_checks(prepared: PreparedExperiment, plan: Plan, journal: Journal) -> None:
    """Records reference predictions of one final model of each method with a user-defined learner.

    `RunFolder.model` compares against them to detect that the learner's code has changed.
    """
    final_nodes = {
        run.method: run.group_nodes[-1].deployed
        for run in plan.runs
        if run.method.settings["learner"] not in LEARNERS
        and run.group_nodes[-1].deployed.key in journal
    }
    if final_nodes:
        index = read_index(prepared.directory)
        for method, node in final_nodes.items():
            state = node.unflatten_result(journal.load_state(node.key)).state
            predict, network = method.learner.predict, prepared.network
            if rank := method.settings.get("lora"):
                network = with_adapters(network, rank)
            check = {
                "key": node.key,
                "answers": Model(network, state, predict).answers().tolist(),
            }
            # A learner that predicts with the network's logits can be restored without its code.
            check["logits"] = predict == prepared.network.predict
            index["methods"][method.name]["check"] = check
        write_json(prepared.directory / MODEL_INDEX_FILE, index)
