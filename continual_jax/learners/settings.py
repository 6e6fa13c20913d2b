"""Training and replay settings."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, get_args

import optax

from continual_jax.errors import (
    is_zero,
    require,
    require_at_least,
    require_between,
    require_known,
    require_positive,
)
from continual_jax.type_aliases import Scalar

Fill = Literal["task", "step"]
Schedule = Literal["constant", "cosine", "linear", "step"]

MAX_EPOCHS = 100_000
MAX_BATCH_SIZE = 1_000_000

# Each maps the fraction of a task's steps that are done to a multiplier of the learning rate.
_DECAY_SCHEDULES: dict[str, Callable[[Scalar], Scalar]] = {
    "constant": optax.constant_schedule(1.0),
    "cosine": optax.cosine_decay_schedule(1.0, 1),
    "linear": optax.linear_schedule(1.0, 0.0, 1),
    "step": optax.piecewise_constant_schedule(1.0, {0.5: 0.1, 0.75: 0.1}),
}


@dataclasses.dataclass(frozen=True)
class Training:
    """Settings for training on one task. The optimiser's state is reset for each task.

    Any float field may be a traced value, so `vmap` can map over it.

    Attributes:
      epochs: the number of passes over the task.
      batch_size: the number of the task's examples in each step.
      optimizer: `"sgd"`, `"adam"`, any Optax optimiser, or a function from `lr` to one.
      lr: the learning rate, or an Optax schedule.
      momentum: the momentum of `"sgd"`.
      weight_decay: the L2 coefficient, added to the gradient as in PyTorch. By default 0.0001 with
        `"sgd"` and `"adam"`, and 0 with a user-defined optimiser.
      proximal: μ in (μ/2)‖w − w₀‖², where w₀ are the parameters at the start of the task.
      schedule: the learning-rate decay over each task: `"constant"`, `"cosine"` or `"linear"` to
        zero, or `"step"`, which divides by 10 at 50% and again at 75% of the steps.

    >>> Training(optimizer=optax.adamw, lr=optax.cosine_decay_schedule(0.01, 500)).weight_decay
    0.0
    """

    epochs: int = 10
    batch_size: int = 64
    optimizer: Any = "sgd"
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float | None = None
    proximal: float = 0.0
    schedule: Schedule = "constant"

    def __post_init__(self) -> None:
        require_between(1, MAX_EPOCHS, epochs=self.epochs)
        require_between(1, MAX_BATCH_SIZE, batch_size=self.batch_size)
        if is_built_in := isinstance(self.optimizer, str):
            require_known("optimizer", self.optimizer, ("sgd", "adam"))
        if self.weight_decay is None:
            object.__setattr__(self, "weight_decay", 1e-4 * is_built_in)
        require_known("schedule", self.schedule, get_args(Schedule))
        require_positive(lr=self.lr)
        require_between(0, 0.9999, momentum=self.momentum)
        require_at_least(0, weight_decay=self.weight_decay, proximal=self.proximal)

    def decay(self, done: Scalar) -> Scalar:
        """Returns the learning-rate multiplier after the fraction `done` of a task's steps."""
        return _DECAY_SCHEDULES[self.schedule](done)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        """Returns the Optax optimiser, preceded by weight decay if that is non-zero."""
        if self.optimizer == "sgd":
            optimizer = optax.sgd(self.lr, None if is_zero(self.momentum) else self.momentum)
        elif self.optimizer == "adam":
            optimizer = optax.adam(self.lr)
        else:
            optimizer = self.optimizer(self.lr) if callable(self.optimizer) else self.optimizer
        weight_decay: Any = self.weight_decay
        return optax.chain(
            *([] if is_zero(weight_decay) else [optax.add_decayed_weights(weight_decay)]), optimizer
        )


@dataclasses.dataclass(frozen=True)
class Replay:
    """Settings of a replay buffer.

    Attributes:
      buffer: the capacity, in examples.
      replay_batch: the size of each replay batch; by default the training batch size.
      fill: whether examples are offered to the buffer after each `"task"` or at every `"step"`. By
        default `"task"`, except for DER, DER++ and ER-ACE.
    """

    buffer: int = 50
    replay_batch: int | None = None
    fill: Fill | None = None

    def __post_init__(self) -> None:
        require_at_least(1, buffer=self.buffer, replay_batch=self.replay_batch)
        require_known("fill", self.fill or "task", get_args(Fill))


# Learners also accept an Optax optimiser for `Training`, and a buffer capacity for `Replay`.
type TrainingLike = Training | optax.GradientTransformation
type ReplayLike = Replay | int


def as_training(training: TrainingLike) -> Training:
    """Returns `training` if it is a `Training`, or the default settings with that optimiser."""
    return training if isinstance(training, Training) else Training(optimizer=training)


def as_replay(replay: ReplayLike, fill: Fill = "task") -> Replay:
    """Returns `replay`, or a buffer capacity, as a `Replay`. `fill` is the default fill mode."""
    replay = replay if isinstance(replay, Replay) else Replay(replay)
    return dataclasses.replace(replay, fill=replay.fill or fill)


def get_constant_learning_rate(training: TrainingLike, learner_name: str) -> float:
    """Returns `training.lr`, for a learner with an inner SGD loop.

    Raises:
      UserError: if `training` is an Optax optimiser, or its `lr` is a schedule.
    """
    require(
        isinstance(training, Training) and not callable(training.lr),
        f"{learner_name} takes inner SGD steps, "
        "so `training` must be a `Training` whose lr is a number",
    )
    return as_training(training).lr
