"""Validates an experiment's settings, and builds its stream, network and methods."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_args

from continual_jax.backbones.backbone import Backbone
from continual_jax.data.augment import Augment
from continual_jax.data.inputs import describe_dataset_inputs
from continual_jax.data.items import extract_stream_features
from continual_jax.data.loading import choose_backbone, configure_backbone, load_dataset
from continual_jax.data.split import Dataset
from continual_jax.errors import require, require_known
from continual_jax.kernels.target import get_default_precision
from continual_jax.learners.settings import Replay
from continual_jax.models.layers import Precision
from continual_jax.models.table import MODELS, build_module
from continual_jax.network import Inputs, Network
from continual_jax.runs import user_code
from continual_jax.runs.run_directory import (
    MANIFEST_FILE,
    MODEL_INDEX_FILE,
    compute_digest,
    read_json,
    read_manifest,
)
from continual_jax.stream import (
    Head,
    Scenario,
    Stream,
    blurred,
    group_ordered_classes,
    make_stream,
    parse_class_order,
)
from htcl_jax.methods.method import Method
from htcl_jax.methods.parsing import parse_method
from htcl_jax.orders import MAX_ORDER_COUNT, Order, choose_orders, parse_order_flag
from htcl_jax.study.experiment import Experiment
from htcl_jax.study.scores import METRICS

_DEFAULT_ORDER_COUNT = 30
_MAX_TASK_COUNT = 1000


class PreparedExperiment(NamedTuple):
    """An experiment with its data loaded and its methods built.

    Attributes:
      settings: the resolved settings, as JSON-compatible values.
      stream: the tasks.
      network: the network that the methods train.
      methods: one for each name in `Experiment.methods`.
      orders: the task orders to run.
      directory: the run directory.
      total_order_count: the number of all orders, if all were requested, they are too many to list,
        and every method is order-free. `orders` is then a sample, for the per-step tables.
        Otherwise None.
    """

    settings: dict[str, Any]
    stream: Stream
    network: Network
    methods: list[Method]
    orders: list[Order]
    directory: Path
    total_order_count: int | None


def prepare_experiment(experiment: Experiment) -> PreparedExperiment:
    """Validates `experiment`, loads its data, and builds its network, methods and orders."""
    settings = resolve_settings(experiment)
    backbone = choose_backbone(experiment, experiment.default_backbone)
    dataset, head = load_dataset_and_head(experiment, settings, backbone)
    settings["backbone"] = backbone and backbone.title
    possible_order_count = math.factorial(len(head.classes) - head.fixed_first)
    exceeds_order_limit = (
        experiment.orders == "all"
        and possible_order_count > MAX_ORDER_COUNT
        and not experiment.order
    )
    order_experiment = (
        dataclasses.replace(experiment, orders=None) if exceeds_order_limit else experiment
    )
    orders = _select_orders(order_experiment, len(head.classes), head.fixed_first)
    stream = split_into_tasks(dataset, head, experiment)
    identifiers = {
        name: user_code.get_import_path(settings[name]) for name in ("model", "optimizer")
    }
    identifiers["data_hash"] = hash_data(dataset, experiment.out)
    directory = experiment.folder(settings | identifiers)
    # The machine that creates a run directory sets its precision; a resumed run reuses it.
    saved_settings = (
        read_manifest(directory, "htcl")["settings"] if (directory / MANIFEST_FILE).exists() else {}
    )
    settings["precision"] = (
        experiment.precision or saved_settings.get("precision") or get_default_precision()
    )
    if backbone:  # Build the methods first, to report a mistyped one before feature extraction.
        backbone = configure_backbone(backbone, dataset, settings["precision"])
        width = backbone.width + stream.train[0].x.shape[1] - 1
        build_network_and_methods(
            experiment, settings, head, Inputs((width,), "float32"), None, backbone
        )
        stream = extract_stream_features(dataset, backbone, stream)
        dataset = dataset._replace(brightest=1)
    inputs = describe_dataset_inputs(dataset, stream.train, experiment.normalize == "standard")
    network, methods = build_network_and_methods(
        experiment, settings, head, inputs, stream, backbone
    )
    for method in methods if exceeds_order_limit else ():
        require(
            method.is_order_free,
            f"all orders of {len(head.classes)} tasks is more than the limit of "
            f"{MAX_ORDER_COUNT:,} for {method.name}: sample some, as with --orders 100",
        )
    total_order_count = possible_order_count if exceeds_order_limit else None
    return PreparedExperiment(
        settings | identifiers, stream, network, methods, orders, directory, total_order_count
    )


def hash_data(dataset: Dataset, directory: Path | str | None) -> str:
    """Returns the hash of `dataset`, in the format of the run in `directory` if there is one.

    The hash of release 0.3 omits `Dataset.interpretation`, so for such a run the target is compared
    with that of the recorded network instead.
    """
    if (
        dataset.interpretation
        and directory
        and (path := Path(directory, MODEL_INDEX_FILE)).exists()
    ):
        network, legacy_hash = read_json(path)["network"], compute_digest(*dataset.identity)
        is_legacy = read_manifest(path.parent, "htcl")["settings"]["data_hash"] == legacy_hash
        if is_legacy and tuple(network["head"].get("target", dataset.target)) == dataset.target:
            return legacy_hash
    return compute_digest(*dataset.identity, *dataset.interpretation)


def resolve_settings(experiment: Experiment) -> dict[str, Any]:
    """Returns the settings with defaults applied, after all checks that do not need the data."""
    settings = experiment.settings()
    require(settings["model"] != "frozen-resnet18", "for frozen features, give --backbone")
    if not user_code.is_user_defined(settings["model"]):
        require_known("model", settings["model"], MODELS)
        if settings["hidden"] is None:
            settings["hidden"] = MODELS[settings["model"]].hidden
    if user_code.is_user_defined(settings["optimizer"]) and experiment.weight_decay is None:
        settings["weight_decay"] = 0.0
    require_known("precision", settings["precision"] or "float32", get_args(Precision))
    require_known("metric", experiment.metric, METRICS)
    settings["class_order"] = experiment.class_order and list(map(str, experiment.class_order))
    require_known("normalize", experiment.normalize, ("standard", "none"))
    experiment.check()
    require_known("scenario", experiment.scenario, ("domain", "class", "task"))
    require_known("augment", settings["augment"], get_args(Augment))
    require(
        2 <= (2 if experiment.tasks is None else experiment.tasks) <= _MAX_TASK_COUNT,
        f"tasks must be from 2 to {_MAX_TASK_COUNT}, not {experiment.tasks}",
    )
    Replay(settings["buffer"], settings["replay_batch"])
    return settings


def load_dataset_and_head(
    experiment: Experiment,
    settings: Mapping[str, Any],
    backbone: Backbone | None,
    is_legacy: bool = False,
) -> tuple[Dataset, Head]:
    """Returns the dataset, before feature extraction by `backbone`, and the head of its tasks."""
    dataset = load_dataset(
        experiment,
        experiment.evaluate == "test",
        backbone,
        experiment.tasks,
        experiment.validation,
        is_legacy,
    )
    for flag in ("class_order", "first_task"):
        require(
            not dataset.tasks or getattr(experiment, flag) is None,
            f"the data names its tasks, so --{flag.replace('_', '-')} does not apply",
        )
    classes = tuple(dataset.tasks.values()) or group_ordered_classes(
        parse_class_order(experiment.class_order or (), dataset.names),
        settings["classes_per_task"],
        experiment.first_task,
    )
    task_count = experiment.tasks or len(classes)
    require(task_count <= len(classes), f"this data makes {len(classes)} tasks, not {task_count}")
    require(
        task_count <= _MAX_TASK_COUNT,
        f"this data makes {task_count:,} tasks, and the limit is {_MAX_TASK_COUNT:,}: "
        "give --tasks, or a larger --classes-per-task",
    )
    require(
        not dataset.regression or experiment.scenario == "domain",
        f"these tasks are regression, which has no {experiment.scenario} scenario",
    )
    scenario: Scenario = "regression" if dataset.regression else experiment.scenario
    names = (dataset.names, tuple(dataset.tasks)[:task_count])
    head = Head(scenario, classes[:task_count], *names, dataset.target, bool(experiment.first_task))
    return dataset, head


def split_into_tasks(dataset: Dataset, head: Head, experiment: Experiment) -> Stream:
    """Splits `dataset` into the tasks of `head`, using `experiment.validation` and `blurry`."""
    stream = make_stream(
        dataset.train,
        dataset.test,
        head,
        experiment.validation,
        dataset.groups,
        dataset.test_groups,
    )
    stream = dataset.finalise_stream(stream) if dataset.finalise_stream else stream
    return blurred(stream, experiment.blurry) if experiment.blurry else stream


def build_network_and_methods(
    experiment: Experiment,
    settings: Mapping[str, Any],
    head: Head,
    inputs: Inputs,
    stream: Stream | None = None,
    backbone: Backbone | None = None,
) -> tuple[Network, list[Method]]:
    """Returns the network, and a method for each name in `experiment.methods`."""
    require(
        settings["augment"] == "none" or len(inputs.shape) == 3,
        "--augment is for a model that learns from images: frozen features are extracted only once",
    )
    module = build_module(settings["model"], settings["hidden"], head.outputs)
    network = Network(
        module, head, inputs, settings["precision"], augment=settings["augment"], backbone=backbone
    )
    return network, [build_method(experiment, t, network, stream) for t in experiment.methods]


def build_method(
    experiment: Experiment, method_name: str, network: Network, stream: Stream | None
) -> Method:
    """Returns the method `method_name`, with the experiment's flags and the dataset's defaults."""
    flags = {name: value for name, value in vars(experiment).items() if value is not None}
    rectified = bool(network.backbone and network.backbone.rectified)
    preset = experiment.defaults() | experiment.learner_defaults(rectified)
    return parse_method(method_name, network, flags, experiment.learners, preset, stream)


def _select_orders(experiment: Experiment, task_count: int, fixed_first: bool) -> list[Order]:
    """Returns the requested orders. The default is all for up to 5 movable tasks, else a sample."""
    if experiment.order is not None:
        require(experiment.orders is None, "give --orders or --order, not both")
        return parse_order_flag(experiment.order, task_count, fixed_first)
    if experiment.orders is None:
        return choose_orders(
            task_count,
            "all" if task_count - fixed_first <= 5 else _DEFAULT_ORDER_COUNT,
            fixed_first,
        )
    return choose_orders(task_count, experiment.orders, fixed_first)
