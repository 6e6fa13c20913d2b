"""The `StorageExperiment` settings, and the defaults of each named dataset."""

import dataclasses
from typing import Any

from continual_jax.backbones.files import SMALL_RESNET18
from continual_jax.data.choice import DATA_READING_FIELDS
from continual_jax.errors import require, require_at_least, require_distinct, require_positive
from continual_jax.runs.experiment import RunSettings

BRAX = "brax"
MAX_TASKS = 10_000
_POLICY_METHODS = ("casper", "flat", "auto", "float32", "int8", "finetune")
_HEAD_METHODS = ("auto", "casper", "flat", "float32", "int8", "low-rank", "linear")

# All of these values, including those of the linear heads, were chosen on validation data.
_HEAD_DEFAULTS: dict[str, Any] = {
    "classes_per_task": 2,
    "fan_out": 5,
    "hidden": (32,),
    "head_steps": 300,
    "head_lr": 0.1,
    "head_weight_decay": 0.03,
    "linear": {"lr": 0.03, "weight_decay": 0.1},
}
_FROZEN_FEATURE_DEFAULTS = _HEAD_DEFAULTS | dict(
    zip(("backbone", "pixels"), SMALL_RESNET18, strict=True)
)
_TEN_CLASS_OVERRIDES = {
    "classes_per_task": 10,
    "head_lr": 0.03,
    "head_weight_decay": 0.1,
    "linear": {"lr": 0.01, "weight_decay": 0.1},
}
_SMALL_CASCADE_OPTIONS = {"width": 48, "chunk": 64, "bits": 9, "steps": 200, "lr": 0.016}
# Policies share few directions, so chunks are long: the width must exceed their number.
_POLICY_CASCADE_OPTIONS = {"width": 40, "chunk": 4096, "bits": 9, "steps": 2000, "tolerance": 0.2}
PRESETS: dict[str, dict[str, Any]] = {
    "digits": _HEAD_DEFAULTS | {"tasks": 20, "casper": _SMALL_CASCADE_OPTIONS},
    "mnist": _HEAD_DEFAULTS | {"tasks": 20, "casper": {"width": 64, "chunk": 784}},
    "cifar100": _FROZEN_FEATURE_DEFAULTS
    | {"tasks": 50, "casper": {"width": 128, "bits": 9, "steps": 500}},
    "tiny-imagenet": _FROZEN_FEATURE_DEFAULTS
    | _TEN_CLASS_OVERRIDES
    | {"tasks": 20, "casper": {"width": 160, "bits": 9}},
    BRAX: {"tasks": 10, "fan_out": 2, "episodes": 128, "casper": _POLICY_CASCADE_OPTIONS},
}
_POLICY_FLAGS = ("episodes", "rounds")
# These fields select the runs and their output location, or are covered by the data hash.
_NON_SETTING_FIELDS = (*DATA_READING_FIELDS, "methods", "seeds", "tensorboard", "out", "dry_run")


@dataclasses.dataclass(frozen=True)
class StorageExperiment(RunSettings):
    """The flags of `casper run`. A setting left as None takes the dataset's default.

    >>> StorageExperiment("mnist", fan_out=4).settings()["batch"]
    4
    """

    tasks: int | None = None
    """The number of tasks. Consecutive classes come first, and then other combinations."""
    fan_out: int | None = None
    """The number of children of each hypernetwork."""
    batch: int | None = None
    """The number of tasks per addition. By default the fan-out, as in the paper's Algorithm 1."""
    methods: tuple[str, ...] | None = None
    """Each is NAME[:key=value,...], as in casper:fit=levelwise or low-rank:rank=2."""
    hidden: tuple[int, ...] | None = None
    """The widths of a head's hidden layers."""
    head_steps: int | None = None
    """The number of SGD steps for each head."""
    head_lr: float | None = None
    """The heads' initial learning rate, which decays linearly to zero."""
    head_weight_decay: float | None = None
    """The heads' L2 coefficient. Its term is added to the gradient, as in PyTorch's SGD."""
    episodes: int | None = None
    """For brax: the number of episodes that each policy is scored on."""
    rounds: int | None = None
    """For brax: PPO iterations of 65,536 actions. By default 8 to 12, by environment."""

    @property
    def chosen_methods(self) -> tuple[str, ...]:
        """`methods`, or the dataset's default ones."""
        default = _POLICY_METHODS if self.preset(PRESETS) == BRAX else _HEAD_METHODS
        return default if self.methods is None else self.methods

    def settings(self) -> dict[str, Any]:
        """Returns the validated settings that determine the results, with defaults applied."""
        preset = self.preset(PRESETS)
        self.check()
        explicit_values = {
            k: v for k, v in vars(self).items() if k not in _NON_SETTING_FIELDS and v is not None
        }
        settings: dict[str, Any] = (
            PRESETS.get(preset, _HEAD_DEFAULTS) | explicit_values | {"data": preset}
        )
        if self.backbone and self.pixels is None:
            settings.pop("pixels", None)
        require_at_least(2, fan_out=settings["fan_out"])
        require_at_least(1, batch=settings.setdefault("batch", settings["fan_out"]))
        require_at_least(1, tasks=settings.get("tasks", 1))
        max_task_count = PRESETS[BRAX]["tasks"] if preset == BRAX else MAX_TASKS
        require(
            settings.get("tasks", 1) <= max_task_count,
            f"tasks must be at most {max_task_count:,}, not {settings.get('tasks')}",
        )
        require_distinct("method", self.chosen_methods)
        return (
            self._validate_policy_settings(settings)
            if preset == BRAX
            else self._validate_head_settings(settings)
        )

    def _validate_policy_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns `settings`, after checking the ranges and that no flag for classifiers is set."""
        reading_flags = [
            name for name in DATA_READING_FIELDS if getattr(self, name) not in (None, (), "refuse")
        ]
        unused_flags = [
            *reading_flags,
            *sorted(settings.keys() & {*_FROZEN_FEATURE_DEFAULTS, "tokens"} - {"fan_out"}),
        ]
        require(
            not unused_flags,
            f"--{''.join(unused_flags[:1]).replace('_', '-')} does not apply to brax",
        )
        require(
            2 <= settings["episodes"] <= 4096,
            f"episodes must be from 2 to 4,096, not {settings['episodes']}",
        )
        require(
            1 <= settings.get("rounds", 1) <= 10_000,
            f"rounds must be from 1 to 10,000, not {settings.get('rounds')}",
        )
        return settings

    def _validate_head_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns `settings`, after checking the ranges and that no flag for policies is set."""
        for name in _POLICY_FLAGS:
            require(name not in settings, f"--{name} is only for brax")
        require_at_least(2, classes_per_task=settings["classes_per_task"])
        require(
            1 <= settings["head_steps"] <= 10**6,
            f"head_steps must be from 1 to 1,000,000, not {settings['head_steps']}",
        )
        hidden = tuple(settings["hidden"])
        require(
            all(1 <= width <= 1024 for width in hidden),
            f"hidden widths must be from 1 to 1024, not {hidden}",
        )
        require(len(hidden) <= 4, f"a head can have at most four hidden layers, not {len(hidden)}")
        require_positive(head_lr=settings["head_lr"])
        require_at_least(0, head_weight_decay=settings["head_weight_decay"])
        return settings | {"hidden": hidden}


Experiment = StorageExperiment  # As `casper_jax` exports it.
