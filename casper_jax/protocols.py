"""The interfaces between a run, its tasks (classifiers or policies) and a storage method."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from casper_jax.store.sources import TaskNetwork
from continual_jax.type_aliases import Params


@dataclasses.dataclass(frozen=True)
class LabelledNetwork(TaskNetwork):
    """A task's trained network, with the extra data that some storage methods need.

    Attributes:
      labels: the labels of `inputs`, for methods that train on the task themselves.
      return_loss_fn: for a policy, maps parameters to the points of score that they lose.
    """

    labels: Any = None
    return_loss_fn: Callable[[Params], float] | None = None


class Store(Protocol):
    """The interface of a `Cascade` and of the baselines that it is compared with."""

    def add_many(self, networks: Mapping[str, LabelledNetwork]) -> None: ...
    def get(self, name: str) -> Params: ...
    def save(self, path: Path) -> None: ...
    def __len__(self) -> int: ...
    @property
    def stored_bytes(self) -> int: ...


class Context(NamedTuple):
    """The arguments with which a method opens its store.

    Attributes:
      seed: the seed of the run.
      starts: the initial weights of each task's network.
      budget_bytes: the stored size of the method named by `sized_as`, or 0 if there is none.
      train_policy: for policies, `(task, policy) -> policy`, which trains with PPO.
    """

    seed: int
    starts: Sequence[Params]
    budget_bytes: int = 0
    train_policy: Callable[[int, Params], Params] | None = None


class Score(NamedTuple):
    """The evaluation of one network.

    Attributes:
      accuracy: the accuracy in percent.
      outputs: the network's outputs `[N, K]`.
      episodes: for a policy, the score of each episode.
    """

    accuracy: float
    outputs: np.ndarray
    episodes: np.ndarray | None = None


class Suite(Protocol):
    """The task networks of one seed, and their evaluation."""

    @property
    def context(self) -> Context:
        """The arguments with which a method opens its store."""

    @property
    def trained_params(self) -> Sequence[Params]:
        """The trained parameters of each task."""

    def get_network(self, task: int) -> LabelledNetwork:
        """Returns the trained network of `task`, with its inputs."""

    def score(self, task: int, params: Params) -> Score:
        """Evaluates `params` on `task`."""

    def compute_task_columns(self, task: int) -> dict[str, Any]:
        """Returns the additional columns of tasks.csv for `task`."""
