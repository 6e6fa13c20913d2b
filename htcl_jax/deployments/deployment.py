"""One method in use: it learns tasks as they arrive, predicts at any time, and can be saved."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from continual_jax.backbones.backbone import Backbone, replace_backbone_fields
from continual_jax.data.inputs import Inputs, infer_inputs
from continual_jax.data.labels import Label
from continual_jax.data.loading import choose_backbone
from continual_jax.errors import require, require_known
from continual_jax.kernels.target import get_default_precision
from continual_jax.models.trained import Model, describe_network, rebuild_network
from continual_jax.runs import user_code
from continual_jax.runs.run_directory import compute_digest, migrate_frozen_model
from continual_jax.stream import Head, Scenario
from htcl_jax.deployments.directory import read_deployment, write_deployment
from htcl_jax.deployments.groups import GroupTrainer
from htcl_jax.deployments.summaries import SummaryTrainer
from htcl_jax.deployments.trainer import DeploymentConfig, Rows, Snapshot, Trainer
from htcl_jax.study import setup
from htcl_jax.study.experiment import Experiment

_BYTE_SCALE = 64.0  # About the standard deviation of a pixel.
_CODE_SETTINGS = ("model", "optimizer", "learners", "backbone")
_SETTINGS = (
    *_CODE_SETTINGS,
    *("hidden", "epochs", "batch_size", "validation", "lr", "momentum", "weight_decay"),
    *("buffer", "replay_batch", "precision", "augment", "pixels", "tokens"),
    *("schedule", "text", "categorical", "missing"),
)


class Deployment:
    """A method that is fed one task at a time, and computes what a sweep would for that order.

    A grouped method holds the data of its open group, and drops it when the group is full.

    Args:
      method: such as `er+htcl-mem`.
      labels: for each task that may come, the labels that it may have. Fewer tasks may come.
      scenario: as for `htcl run`. `class` has one output for each distinct label.
      seed: of the weights, the shuffles and the buffer.
      inputs: the inputs' scaling. By default an order-free learner's scaling, categories and words
        are those of all tasks so far. Another's are fitted on the first task's training data, and
        the scaling is extended to any column that a later task takes far outside its range.
      settings: the fields of `Experiment` that concern the model, its backbone and its training,
        and `text`, `categorical` and `missing` for a DataFrame's columns.
    """

    def __init__(
        self,
        method: str,
        labels: Sequence[Sequence[Label]],
        scenario: Scenario = "class",
        seed: int = 0,
        inputs: Inputs | None = None,
        _backbone: Backbone | None = None,
        **settings: Any,
    ) -> None:
        for name in settings:
            require_known("setting", name, _SETTINGS)
        head = _make_head(scenario, labels)
        experiment = Experiment({}, scenario=scenario, methods=(method,), **settings)  # type: ignore[arg-type]
        resolved = setup.resolve_settings(experiment)
        resolved["precision"] = experiment.precision or get_default_precision()
        require_known("missing", experiment.missing, ("refuse", "impute"))
        require(0 < resolved["validation"] < 1, "validation must be between 0 and 1")
        backbone = _backbone or choose_backbone(experiment)
        require("pixels" not in settings or backbone, "pixels is only for a backbone")
        if backbone:
            resolved["backbone"] = backbone.content  # Its files may move.
            text_columns = tuple(np.atleast_1d(experiment.text).tolist())
            backbone = replace_backbone_fields(
                backbone, precision=resolved["precision"], columns=text_columns
            )
        self._config = DeploymentConfig(experiment, resolved, head, backbone, seed)
        self.order: tuple[int, ...] = ()
        """The ids of the tasks so far, as they arrived."""
        self._manifest_method = method  # As first saved. `load` may migrate the method's options.
        self._history: list[str] = []  # A hash after each `learn`, which identifies a deployment.
        self._model: Model | None = None
        self._trainer: Trainer | None = None
        if inputs is not None:
            self._trainer = GroupTrainer(self._config, inputs, needs_scaling=False)

    def learn(
        self,
        x: ArrayLike,
        y: ArrayLike,
        task: int | None = None,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        """Learns a task: by default the first that has not come yet. A failure changes nothing.

        A method that searches holds out part of the data, unless `validation` is given as (x, y).
        An order-free learner can be given more of a task that it has learned.
        """
        head = self._config.head
        pending = [t for t in range(len(head.classes)) if t not in self.order]
        if not (task in self.order and self._get_trainer().method.is_order_free):
            require(pending, f"all {len(self.order)} tasks that `labels` lists have been learned")
            task = pending[0] if task is None else task
            require(task in pending, f"task must be one of those still to come, {pending}")
        task, rows = int(task), self._extract_features(x, y)
        trainer = self._trainer or _make_trainer(self._config, rows)
        validation_rows = self._extract_features(*validation) if validation else None
        encoded = trainer.learn(task, rows, validation_rows)
        self._trainer, self._model = trainer, None
        self.order += () if task in self.order else (task,)
        labels = (head.scenario, head.classes, head.names)
        self._history = [
            *self._history,
            compute_digest(self._history[-1:], labels, self.order, *encoded),
        ]

    @property
    def model(self) -> Model:
        """The model that would be deployed if no more tasks came."""
        if self._model is None:
            self._model = self._get_trainer().make_model()
        return self._model

    def predict(self, x: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        """Returns the labels that `model` predicts for the raw inputs `x`."""
        return self.model.predict(x, task)

    def save(self, folder: Path | str) -> None:
        """Atomically replaces its earlier save in `folder`. Another deployment's is refused."""
        trainer, experiment = self._get_trainer(), self._config.experiment
        values = vars(experiment) | self._config.settings
        settings = {name: values[name] for name in _SETTINGS if name != "learners"}
        settings |= {
            name: user_code.get_import_path(values[name]) for name in ("model", "optimizer")
        }
        settings |= {"method": self._manifest_method, "seed": self._config.seed}
        metadata, arrays = trainer.make_snapshot()
        metadata |= {
            "method": trainer.method.name,
            "order": list(self.order),
            "network": describe_network(trainer.network, values["model"], values["hidden"]),
            "given": [name for name in settings if getattr(experiment, name, None) is not None],
            "history": self._history,
        }
        write_deployment(Path(folder), settings, Snapshot(metadata, arrays))

    @classmethod
    def load(cls, folder: Path | str, **overrides: Any) -> Deployment:
        """Restores what `save` wrote, so that it can predict and learn more tasks.

        `overrides` can give `model`, `optimizer`, `learners` or `backbone`. Every other setting
        stays as it was saved, and another value for one is refused.
        """
        saved_settings, snapshot = read_deployment(Path(folder))
        for name in overrides.keys() - _CODE_SETTINGS:
            require_known("setting", name, saved_settings)
            require(
                np.array_equal(overrides[name], saved_settings[name]),
                f"this deployment was saved with {name} = {saved_settings[name]}, which cannot "
                "change",
            )
        for name in {"model", "optimizer"} - overrides.keys():
            user_code.require_importable(name, saved_settings[name])
        metadata = snapshot.metadata
        network = rebuild_network(
            migrate_frozen_model(metadata["network"]), *map(overrides.get, ("model", "backbone"))
        )
        names = {"seed", "precision", *metadata["given"]}
        settings = {n: saved_settings[n] for n in names if saved_settings[n] is not None}
        settings |= overrides | {"method": metadata["method"]}
        if network.backbone:
            settings["backbone"] = network.backbone.name
        else:  # Format 1 took `pixels`, and used no backbone.
            settings.pop("pixels", None)
        head = network.head
        labels = [list(map(head.name, task)) for task in head.classes]
        loaded = cls(labels=labels, scenario=head.scenario, _backbone=network.backbone, **settings)
        if metadata.get("summaries"):
            loaded._trainer = SummaryTrainer(loaded._config, network.inputs)
        else:
            loaded._trainer = GroupTrainer(loaded._config, network.inputs, needs_scaling=False)
        loaded._trainer.restore(snapshot)
        loaded._manifest_method, loaded._history = saved_settings["method"], metadata["history"]
        loaded.order = tuple(metadata["order"])
        return loaded

    def _get_trainer(self) -> Trainer:
        require(self.order, "nothing has been learned yet")
        assert self._trainer is not None
        return self._trainer

    def _extract_features(self, x: ArrayLike, y: ArrayLike) -> Rows:
        return Rows(x, y, self._config.backbone(x) if self._config.backbone else x)


def _make_head(scenario: Scenario, labels: Sequence[Sequence[Label]]) -> Head:
    """Returns the head for `labels`, with consecutive class ids."""
    tasks = [np.asarray(task).tolist() for task in labels]
    for task in tasks:
        is_label_list = isinstance(task, list) and all(isinstance(label, Label) for label in task)
        require(
            is_label_list and len(set(task)) == len(task),
            "labels takes a list of distinct whole numbers or texts for each task",
        )
    class_ids = iter(range(sum(map(len, tasks))))
    classes = tuple(tuple(next(class_ids) for _ in task) for task in tasks)
    return Head(scenario, classes, tuple(label for task in tasks for label in task))


def _make_trainer(config: DeploymentConfig, rows: Rows) -> Trainer:
    """Returns the trainer that suits the method, for inputs with the columns of `rows`."""
    choice = (
        dataclasses.replace(config.experiment, text=()) if config.backbone else config.experiment
    )
    inputs = infer_inputs(rows.features, rows.y, choice)
    trainer = GroupTrainer(config, inputs, needs_scaling=True)
    method = trainer.method
    if not method.is_order_free:
        return trainer
    if method.learner.convert:
        return SummaryTrainer(config, inputs)
    # This state cannot be converted to another scaling, so it needs one that no task decides.
    has_one_unit = config.backbone or len(inputs.shape) > 1 or inputs.dtype == "uint8"
    require(
        (has_one_unit or config.find_entry(method).is_scale_invariant) and not inputs.encoding,
        f"{method.name} cannot follow a scaling or vocabulary that changes, so the first task "
        "would decide its results: pass inputs=, such as a run's network.inputs, or use mixture, "
        "slda or ridge",
    )
    inputs = inputs._replace(scale=(_BYTE_SCALE,)) if inputs.dtype == "uint8" else inputs
    return GroupTrainer(config, inputs, needs_scaling=False)
