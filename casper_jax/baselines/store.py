"""Adapts a continual learner to the `Store` protocol, by saving its entire state."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from casper_jax.protocols import LabelledNetwork
from continual_jax.runs import array_files, checkpoints
from continual_jax.type_aliases import Params, PyTree


class Baseline(NamedTuple):
    """A continual learner as pure functions over one pytree, all of which counts as stored bytes.

    Attributes:
      initial_state: the state before any task.
      learn: `(state, task, inputs, labels) -> state`. It does not receive the trained network.
      get_params: `(state, task) -> params`, in the shapes of that task's network.
    """

    initial_state: PyTree
    learn: Callable[[PyTree, int, Any, Any], PyTree]
    get_params: Callable[[PyTree, int], Params]


class BaselineStore:
    """A store whose tasks, named "0", "1" and so on, are learned by a `Baseline`."""

    def __init__(self, baseline: Baseline, path: Path | None = None) -> None:
        """Loads the store at `path`, or creates an empty one if `path` is None."""
        self._baseline = baseline
        self._contents = {"tasks": np.array(0), "state": baseline.initial_state}
        if path is not None:
            self._contents = checkpoints.unflatten_tree(
                self._contents, array_files.read_arrays(path)
            )

    def add_many(self, networks: Mapping[str, LabelledNetwork]) -> None:
        """Trains on the inputs and labels of each of `networks`, in iteration order."""
        for task in networks.values():
            state = self._baseline.learn(
                self._contents["state"], len(self), task.inputs, task.labels
            )
            self._contents = {"tasks": np.array(len(self) + 1), "state": jax.device_get(state)}

    def get(self, name: str) -> Params:
        """Returns the current parameters for the task `name`."""
        return self._baseline.get_params(self._contents["state"], int(name))

    def save(self, path: Path) -> None:
        """Writes the store to `path`, replacing any existing file."""
        array_files.write_arrays(path, checkpoints.flatten_tree(self._contents))

    @property
    def stored_bytes(self) -> int:
        """The size of the file that `save` writes."""
        return len(array_files.serialize_arrays(checkpoints.flatten_tree(self._contents)))

    def __len__(self) -> int:
        return int(self._contents["tasks"])
