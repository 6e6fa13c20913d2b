"""The `Experiment` settings, and the defaults of each named dataset."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from continual_jax.backbones.files import SMALL_RESNET18
from continual_jax.data.choice import DATA_READING_FIELDS
from continual_jax.runs.experiment import RunSettings

# The command line accepts a name or an import path. The Python API also accepts the object.
if TYPE_CHECKING:
    NameOrObject = Any
else:
    NameOrObject = str

_TABLE_4_DEFAULTS = {
    "model": "mlp",
    "classes_per_task": 2,
    "epochs": 10,
    "optimizer": "sgd",
    "lr": 0.01,
    "momentum": 0.9,
    "weight_decay": 1e-4,
    "buffer": 50,
    "augment": "none",
}
_FROZEN_FEATURE_DEFAULTS = _TABLE_4_DEFAULTS | {
    "classes_per_task": 10,
    "batch_size": 32,
    "lr": 5e-4,  # The best for SER on CIFAR-100's validation features; not Table 4's 0.1.
    "buffer": 500,
    "ser": {"alpha": 0.5, "beta": 0.5},
}
PRESETS: dict[str, dict[str, Any]] = {
    "digits": _TABLE_4_DEFAULTS | {"batch_size": 16, "hidden": (100, 100)},
    "mnist": _TABLE_4_DEFAULTS | {"batch_size": 64},
    "permuted-mnist": _TABLE_4_DEFAULTS | {"batch_size": 64},
    "rotated-mnist": _TABLE_4_DEFAULTS | {"batch_size": 64},
    "cifar100": _FROZEN_FEATURE_DEFAULTS,
    "tiny-imagenet": _FROZEN_FEATURE_DEFAULTS,
    "20newsgroups": _TABLE_4_DEFAULTS
    | {"classes_per_task": 4, "hidden": (32,), "batch_size": 32, "lr": 1e-3, "buffer": 100},
    "cora": _TABLE_4_DEFAULTS | {"model": "gcn", "batch_size": 32},
    "sine": _TABLE_4_DEFAULTS | {"batch_size": 32, "hidden": (40, 40)},
}
# Overrides for training these models on the raw pixels of CIFAR-100 or Tiny ImageNet.
_FROM_SCRATCH_OVERRIDES = {
    "convnet": {"lr": 0.01, "augment": "crop-flip"},
    "resnet18": {"lr": 0.1, "augment": "crop-flip"},
}
# A ResNet's features are never negative, and their square roots are nearer to Gaussian.
_RECTIFIED_FEATURE_OPTIONS = {"mixture": {"power": 0.5}, "fecam": {"power": 0.5}}
# `joint` is the upper bound, so it is tuned by grid search on validation data, with each dataset's
# default model and a cosine schedule. Values are (epochs, lr, weight_decay[, smoothing[, noise]]).
_JOINT_HYPERPARAMETERS: dict[str, tuple[float, ...]] = {
    "digits": (100, 0.03, 1e-4, 0.1, 0.5),
    **dict.fromkeys(("mnist", "permuted-mnist", "rotated-mnist"), (10, 0.02, 1e-4)),
    "cifar100": (30, 0.02, 3e-3),
    "tiny-imagenet": (30, 0.03, 3e-3, 0.1, 1.0),
    "20newsgroups": (10, 0.02, 2e-3, 0.1),
    "cora": (10, 0.01, 1e-4),
    "sine": (100, 0.03, 1e-5),
}
_DEFAULT_METHODS = ("ser", "ser+htcl", "mixture")
_MIXTURE_REPLACEMENTS = {"20newsgroups": "bayes", "cora": "bayes", "sine": "ranpac"}
_USER_DATA_DEFAULTS = _TABLE_4_DEFAULTS | {"batch_size": 32}
# These fields select the runs and their output location, or are covered by the data hash.
_NON_SETTING_FIELDS = (
    *DATA_READING_FIELDS,
    *("pixels", "tokens", "methods", "learners"),
    *("orders", "order", "seeds", "metric", "anytime", "only", "keep_mb", "tensorboard", "out"),
    *("devices", "lanes", "distributed"),
)


@dataclasses.dataclass(frozen=True)
class Experiment(RunSettings):
    """The flags of `htcl run`. A setting left as None takes the dataset's default."""

    scenario: Literal["domain", "class", "task"] = "domain"
    """One shared head, one output for each class, or one head for each task."""
    methods: tuple[str, ...] = _DEFAULT_METHODS
    """Each is `LEARNER[:key=value,...][+WRAPPER[:key=value,...]]`, as in ser+htcl:levels=3. A
    user-defined learner is named by its import path, as in study.my_learner. By default a
    replay learner, HTCL as published, and mixture, or for sparse inputs and regression another
    order-invariant learner."""
    learners: Annotated[Mapping[str, Any], tyro.conf.Suppress] = dataclasses.field(
        default_factory=dict
    )
    """Python only: user-defined learners, keyed by their names in `methods`."""
    orders: int | Literal["all"] | None = None
    """All task orders, or this many random ones. By default all of up to 5 tasks, else 30."""
    order: tuple[NameOrObject, ...] | None = dataclasses.field(
        default=None, metadata={"repeats": True}
    )
    """One task order, such as 0 1 2 3 4, or several, such as 2-0-1-4-3 forward reverse. An order
    may omit or repeat tasks, as in 0-3-0."""
    model: NameOrObject | None = None
    """mlp, convnet, resnet18, gcn, or the import path of a Flax module with a field `outputs`. With
    --backbone its input is the features, and the default is an MLP with one layer of 256."""
    hidden: tuple[int, ...] | None = None
    """The hidden layers' widths; for convnet and resnet18, each stage's channels."""
    epochs: int | None = None
    """The number of passes over each task's training data."""
    batch_size: int | None = None
    """The number of examples from the current task in each step."""
    validation: float = 0.1
    """The fraction of the training data that every method holds out."""
    optimizer: NameOrObject | None = None
    """sgd, adam, or an import path such as optax.adamw. Its state is reset for each task."""
    lr: float | None = None
    """The learning rate."""
    momentum: float | None = None
    """SGD's momentum."""
    weight_decay: float | None = None
    """The L2 coefficient. Its term is added to the gradient, as in PyTorch's SGD and Adam."""
    buffer: int | None = None
    """The capacity of a replay buffer, in examples."""
    replay_batch: int | None = None
    """The number of replayed examples in each step. By default the batch size."""
    normalize: Literal["standard", "none"] = "standard"
    """Standardise inputs by the training data, or leave pixels in [0, 1]."""
    precision: Literal["float32", "bfloat16"] | None = None
    """The precision of large matrix products in training and in a transformer backbone. By default
    that of the run directory, and for a new one bfloat16 on devices with native support."""
    devices: int | None = None
    """The number of accelerators or CPU cores that train in parallel. By default all."""
    lanes: int | None = None
    """The maximum number of sweep steps that each device runs under vmap. By default 1 on a CPU,
    and elsewhere as many as are ready and fit in memory."""
    distributed: bool = False
    """Distribute the sweep over the processes started by srun or mpirun, on any number of hosts."""
    keep_mb: float | None = None
    """The maximum size of the run directory's checkpoints, in megabytes. By default every final
    model is checkpointed. Other states are recomputed on request."""
    tasks: int | None = None
    """Use only the first N tasks. For permuted-mnist, rotated-mnist and sine, generate N tasks."""
    augment: Literal["none", "crop-flip"] | None = None
    """Random crops and flips in training. By default only for a convnet or resnet18 on cifar100 or
    tiny-imagenet."""
    metric: str = "accuracy"
    """The metric for ranking, testing and plotting orders and settings: accuracy, pooled_accuracy,
    balanced_accuracy, macro_f1, incremental_accuracy or auc; for regression r2 or mse. All are
    recorded, so changing it needs no retraining."""
    only: bool = False
    """Replace the method list saved in --out instead of appending to it. The results of the other
    methods are not deleted."""
    class_order: tuple[NameOrObject, ...] | None = None
    """The order in which classes are assigned to tasks: icarl, a seed, or a list of all labels."""
    first_task: int | None = None
    """The number of classes in a first task that stays first, such as 50 for B50."""
    schedule: Literal["constant", "cosine", "linear", "step"] | None = None
    """The learning rate schedule within each task. step divides it by 10 halfway, and again at
    three quarters. By default it is constant."""
    blurry: float | None = None
    """The fraction of each task's training examples that is moved to the other tasks."""
    anytime: int = 1
    """For single-pass training: the number of evaluations during each task."""

    def __post_init__(self) -> None:
        """Replaces `mixture` in the default `methods` if it does not suit the data."""
        name = self.data if isinstance(self.data, str) else ""
        replacement = (
            "ranpac" if self.target else not self.backbone and _MIXTURE_REPLACEMENTS.get(name)
        )
        replacement = "ranpac" if self.blurry else replacement
        if self.methods is _DEFAULT_METHODS and replacement:
            object.__setattr__(self, "methods", (*_DEFAULT_METHODS[:-1], replacement))

    @property
    def default_backbone(self) -> tuple[str, int] | None:
        """The dataset's default backbone and its input size in pixels.

        None if the dataset has none, or if `model` is set and so trains on the images directly.
        """
        uses_frozen_features = (
            PRESETS.get(self.preset(PRESETS)) is _FROZEN_FEATURE_DEFAULTS and self.model is None
        )
        return SMALL_RESNET18 if uses_frozen_features else None

    def learner_defaults(self, rectified: bool) -> dict[str, dict[str, Any]]:
        """Returns dataset-specific default options, by the name of the learner or wrapper.

        Args:
          rectified: whether the backbone's features are non-negative.
        """
        options: dict[str, dict[str, Any]] = dict(_RECTIFIED_FEATURE_OPTIONS) if rectified else {}
        name, overrides = self.preset(PRESETS), (self.model, self.backbone, self.optimizer, self.lr)
        if name == "permuted-mnist":  # Downsampling would mix unrelated pixels.
            options["mixture"] = options["htcl-mem"] = {"side": 28}
        if name in _JOINT_HYPERPARAMETERS and overrides == (None,) * len(overrides):
            joint_options = zip(
                ("epochs", "lr", "weight_decay", "smoothing", "noise"),
                _JOINT_HYPERPARAMETERS[name],
                strict=False,
            )
            options["joint"] = {"schedule": "cosine", **dict(joint_options)}
        return options

    def defaults(self) -> dict[str, Any]:
        """Returns the dataset's default values for the fields that are None."""
        preset = PRESETS.get(self.preset(PRESETS), _USER_DATA_DEFAULTS)
        defaults = dict(preset)
        if preset is _FROZEN_FEATURE_DEFAULTS and isinstance(self.model, str):
            defaults |= _FROM_SCRATCH_OVERRIDES.get(self.model, {})
        if self.model not in (None, defaults["model"]):
            defaults.pop("hidden", None)  # These widths are for the dataset's default model.
        if (self.backbone or self.default_backbone) and self.model in (None, "mlp"):
            defaults |= {"model": "mlp", "hidden": (256,)}
        return defaults

    def settings(self) -> dict[str, Any]:
        """Returns the settings that determine a run's result, with defaults in place of None."""
        names = [field.name for field in dataclasses.fields(Experiment)]
        field_values = {
            name: getattr(self, name) for name in names if name not in _NON_SETTING_FIELDS
        }
        explicit_values = {name: value for name, value in field_values.items() if value is not None}
        return field_values | self.defaults() | explicit_values | {"data": self.preset(PRESETS)}
