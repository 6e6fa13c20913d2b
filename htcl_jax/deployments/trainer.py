"""The interface between a deployment and its two kinds of state, and the settings they share."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from continual_jax.backbones.backbone import Backbone
from continual_jax.data.inputs import Inputs
from continual_jax.data.split import Split
from continual_jax.errors import require
from continual_jax.learners.table import LearnerEntry
from continual_jax.models.trained import Model
from continual_jax.network import Network
from continual_jax.stream import Head
from htcl_jax.methods.method import Method
from htcl_jax.methods.parsing import find_learner
from htcl_jax.study import setup
from htcl_jax.study.experiment import Experiment


class Rows(NamedTuple):
    """A caller's inputs `x` and labels `y`. `features` is a backbone's output, or else `x`."""

    x: ArrayLike
    y: ArrayLike
    features: ArrayLike


class DeploymentConfig(NamedTuple):
    """Everything that is fixed before the first task. `settings` are `experiment`'s, resolved."""

    experiment: Experiment
    settings: dict[str, Any]
    head: Head
    backbone: Backbone | None
    seed: int

    def build_method(self, inputs: Inputs) -> tuple[Network, Method]:
        """Returns the network for `inputs`, and the method that trains it."""
        network, (method,) = setup.build_network_and_methods(
            self.experiment, self.settings, self.head, inputs, None, self.backbone
        )
        return network, method

    def find_entry(self, method: Method) -> LearnerEntry:
        """Returns the table entry of the learner of `method`, with the rank of its adapters."""
        entry = find_learner(method.settings["learner"], self.experiment.learners)
        return entry._replace(lora=method.settings.get("lora", 0))

    def encode_rows(self, inputs: Inputs, rows: Rows, task: int) -> Split:
        """Returns `rows` of `task` as unscaled numbers, with class indices as labels."""
        x, labels = inputs.rows(rows.features), np.asarray(rows.y).tolist()
        require(np.shape(rows.y) == (len(x),), f"y must have one label for each of {len(x)} inputs")
        task_labels = map(self.head.name, self.head.classes[task])
        indices = dict(zip(task_labels, self.head.labels[task], strict=True))
        unknown = [label for label in dict.fromkeys(labels) if label not in indices]
        require(not unknown, f"task {task} has the labels {list(indices)}, and not {unknown[:5]}")
        return Split(x, np.array([indices[label] for label in labels], np.int32))


class Snapshot(NamedTuple):
    """A saved state: `metadata` is written as JSON, and `arrays` as an Orbax checkpoint."""

    metadata: dict[str, Any]
    arrays: dict[str, Any]


class Trainer(Protocol):
    """Holds what a deployment has learned. A call that raises leaves it unchanged."""

    network: Network
    method: Method

    def learn(self, task: int, rows: Rows, validation: Rows | None) -> Split:
        """Learns `rows` of `task`, and returns them encoded."""

    def make_model(self) -> Model:
        """Returns the model that would be deployed if no more tasks came."""

    def make_snapshot(self) -> Snapshot:
        """Returns the state, for `restore`."""

    def restore(self, snapshot: Snapshot) -> None:
        """Sets the state of a new trainer to `snapshot`."""
