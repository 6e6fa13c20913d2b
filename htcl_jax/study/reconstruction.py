"""Rebuilds the experiment, data, learners and methods that a run directory describes.

Throughout, `manifest` is the content of `run.json`, `index` is that of `models.json`, `entry` is
one method's entry in `index`, and `overrides` are the `Experiment` fields passed to `RunFolder`.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any

from continual_jax.backbones.files import SMALL_RESNET18
from continual_jax.data.choice import USER_DATA
from continual_jax.data.items import extract_split_features, extract_stream_features
from continual_jax.data.loading import choose_backbone, configure_backbone
from continual_jax.data.split import hold_out
from continual_jax.errors import UserError, require
from continual_jax.learners.base import Learner
from continual_jax.learners.table import LEARNERS
from continual_jax.models.trained import rebuild_network
from continual_jax.network import Network
from continual_jax.runs import user_code
from continual_jax.runs.options import resolve_options
from continual_jax.runs.run_directory import compute_digest
from continual_jax.stream import Stream
from htcl_jax.methods.method import Method, Stage
from htcl_jax.methods.parsing import LearnerFactories, find_learner
from htcl_jax.methods.wrappers import BaseLearner
from htcl_jax.study import setup
from htcl_jax.study.experiment import Experiment

Json = Mapping[str, Any]


def rebuild_experiment(manifest: Json, index: Json, overrides: Json) -> Experiment:
    """Returns the saved experiment, with `overrides` applied."""
    field_names = {field.name for field in dataclasses.fields(Experiment)}
    saved_settings = {
        name: value for name, value in manifest["settings"].items() if name in field_names
    }
    return Experiment(
        **{"augment": "none", **saved_settings, **get_data_source(manifest, index), **overrides}
    )


def get_data_source(manifest: Json, index: Json) -> dict[str, Any]:
    """Returns the saved `DataChoice` fields, with the dataset's default backbone made explicit."""
    fields = dict(index["source"])
    if manifest["settings"].get("backbone") and not fields.get("backbone"):
        name, pixels = SMALL_RESNET18
        fields |= {"backbone": name, "pixels": fields["pixels"] or pixels}
    return fields


def reload_stream(manifest: Json, index: Json, overrides: Json) -> Stream:
    """Reloads the tasks, with the current loader or else the legacy one.

    Raises:
      UserError: if the data's hash differs from the recorded one.
    """
    with contextlib.suppress(UserError):
        return _load_stream(manifest, index, overrides, is_legacy=False)
    return _load_stream(manifest, index, overrides, is_legacy=True)


def _load_stream(manifest: Json, index: Json, overrides: Json, is_legacy: bool) -> Stream:
    """Loads the tasks, and checks their hash against `data_hash` in `manifest`."""
    saved_experiment = rebuild_experiment(manifest, index, overrides)
    settings = manifest["settings"]
    require(
        saved_experiment.data is not None, "this needs the arrays that were trained on: pass data="
    )
    backbone = choose_backbone(saved_experiment, is_legacy=is_legacy)
    dataset, head = setup.load_dataset_and_head(saved_experiment, settings, backbone, is_legacy)
    backbone = backbone and configure_backbone(backbone, dataset, settings["precision"])
    if manifest["format"] > 1:
        tasks = setup.split_into_tasks(dataset, head, saved_experiment)
        hash_inputs = dataset.identity
        target = tuple(index["network"]["head"].get("target", dataset.target))
        hash_inputs += () if is_legacy and target == dataset.target else dataset.interpretation
    else:  # Format 1 ignored groups, scored on its one validation split, and hashed other values.
        if backbone:
            train, *tests = extract_split_features(dataset, backbone, *filter(None, dataset[:2]))
            dataset, backbone = dataset._replace(train=train, test=next(iter(tests), None)), None
        test = dataset.test or hold_out(dataset.train, saved_experiment.validation)[1]
        tasks = setup.split_into_tasks(
            dataset._replace(test=test, groups=None), head, saved_experiment
        )
        parts = (*tasks.train, *tasks.validation, *tasks.evaluation)
        splits = parts if dataset.finalise_stream else (dataset.train, dataset.test or ())
        head_fields = {k: getattr(head, k) for k in ("scenario", "classes", "names", "task_names")}
        names = (head_fields, dataset.columns) if settings["data"] == USER_DATA else ()
        hash_inputs = (*itertools.chain(*splits), *names)
    require(
        compute_digest(*hash_inputs) == settings["data_hash"],
        "the data has changed since this run, or a later release reads it differently",
    )
    return extract_stream_features(dataset, backbone, tasks) if backbone else tasks


def rebuild_learner(
    settings: Json, entry: Json, network: Network, overrides: Json
) -> tuple[Network, Learner]:
    """Returns a method's network, with any adapters, and its learner, for prediction only."""
    name, optimizer = settings["learner"], settings.get("optimizer", "sgd")
    learner_entry = find_learner(
        name, _resolve_learner_factories(name, entry, overrides.get("learners", {}))
    )
    learner_entry = learner_entry._replace(lora=settings.get("lora", 0))
    # Prediction takes no optimiser step, so SGD can replace an optimiser that cannot be imported.
    use_sgd = name in LEARNERS or "<" in optimizer
    options = {**learner_entry.legacy_defaults, **settings}
    options["optimizer"] = overrides.get("optimizer", "sgd" if use_sgd else optimizer)
    if name == "icarl":  # Format 1 allowed fewer exemplars than classes.
        options["buffer"] = max(options["buffer"], sum(map(len, network.head.classes)))
    options |= resolve_options(name, {}, learner_entry.options, options)
    with user_code.wrap_user_errors(f"the learner {name}"):
        return learner_entry.get_trained_network(network), BaseLearner(
            name, learner_entry, network, options
        ).build(options)


def rebuild_method(
    name: str, settings: Json, entry: Json, saved_experiment: Experiment, tasks: Stream
) -> Method:
    """Returns the method `name` with its recorded `settings`, so that its node keys match.

    Raises:
      UserError: if the method's code has changed, or this release no longer has it.
    """
    method_name = name.partition("@")[0]
    factories = _resolve_learner_factories(settings["learner"], entry, saved_experiment.learners)
    require(
        not any("past_weight" in level for level in settings["levels"]),
        "this state was not kept, and only release 0.2 has the +htcl-mem that would compute it",
    )
    if isinstance(saved_experiment.optimizer, str):
        user_code.require_importable("optimizer", saved_experiment.optimizer)
    network = rebuild_network(
        entry["network"],
        None if isinstance(saved_experiment.model, str) else saved_experiment.model,
        saved_experiment.backbone,
    )
    # The saved settings do not record which were explicit flags, and defaults vary by learner.
    defaults: dict[str, Any] = {name: settings.get(name) for name in ("momentum", "weight_decay")}
    saved_experiment = dataclasses.replace(
        saved_experiment, methods=(method_name,), learners=factories, **defaults
    )
    resolved_settings = setup.resolve_settings(saved_experiment)
    (current_method,) = setup.build_network_and_methods(
        saved_experiment, resolved_settings, network.head, network.inputs, tasks, network.backbone
    )[1]
    recorded_settings = {
        k: v for k, v in settings.items() if k not in ("groups", "search", "levels")
    }
    require(
        "program" not in recorded_settings
        or recorded_settings["program"] == current_method.settings["program"],
        f"this state was not kept, and the code of {method_name} has changed since it ran",
    )

    def build_stage(current_stage: Stage, learner: Learner, options: Json) -> Any:
        return current_stage.build(learner, {**current_stage.settings, **options})

    pairs = zip(current_method.stages, settings["levels"], strict=True)
    stages = tuple(
        Stage(functools.partial(build_stage, current_stage), level_settings)
        for current_stage, level_settings in pairs
    )
    return dataclasses.replace(current_method, settings=recorded_settings, stages=stages)


def _resolve_learner_factories(
    name: str, entry: Json, factories: LearnerFactories
) -> LearnerFactories:
    """Returns `factories`, or else the learner `name` imported from its path in `entry`."""
    if name in factories or name in LEARNERS or user_code.is_user_defined(name):
        return factories
    try:
        return {name: user_code.resolve_object("learner", entry["learner"])}
    except (KeyError, UserError) as error:
        raise UserError(f"this needs the code of the learner {name}: pass learners=") from error
