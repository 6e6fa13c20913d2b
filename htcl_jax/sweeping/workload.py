"""The interface between the executor and the code that a sweep runs."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

import jax
import numpy as np
from chex import ArrayTree

from continual_jax.type_aliases import PyTree
from htcl_jax.sweeping.journal import Record
from htcl_jax.sweeping.plan import Node, Part

type Outputs = dict[Part, PyTree]
type Info = dict[str, jax.Array]


class Input(NamedTuple):
    """One field of a parent's `Level`.

    Attributes:
      parent: the node that computed it. None denotes a placeholder whose value is ignored, with
        the shapes of the same field in the consumer's result.
      part: the field's name.
    """

    parent: Node | None
    part: Part = "state"


class Workload(Protocol):
    """Defines what a plan's nodes compute: built-in learners, or user-defined functions."""

    def get_signature(self, node: Node) -> Hashable:
        """Returns a key that is equal for nodes that can run the same compiled program."""

    def get_shared(self, node: Node) -> ArrayTree:
        """Returns the arrays that all nodes of this signature read, such as the data.

        Repeated calls must return the same array objects, which are sent to a device once.
        """

    def get_arguments(self, node: Node) -> PyTree:
        """Returns a pytree of the scalars and small arrays that are specific to `node`."""

    def get_inputs(self, node: Node) -> list[Input]:
        """Returns the parents' results that `node` reads."""

    def compute(
        self, node: Node, shared: PyTree, arguments: PyTree, inputs: list[PyTree]
    ) -> tuple[Outputs, Info]:
        """Computes any node with the signature of `node`, as a pure function of the arrays.

        Args:
          node: a representative of the signature. Only its static properties may be used.
          shared: from `get_shared`.
          arguments: from `get_arguments`.
          inputs: one pytree for each entry of `get_inputs`.

        Returns:
          The parts of the result, and the arrays for its record. The latter include `finite`, which
          is False if the computation diverged.
        """

    def make_record(self, node: Node, info: Mapping[str, np.ndarray]) -> Record:
        """Converts `info` to JSON values. An entry is copied from the device when it is read."""
