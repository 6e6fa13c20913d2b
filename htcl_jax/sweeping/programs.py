"""Traces a workload's nodes once for each signature, and compiles ahead of time."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered, Traced
from jax.typing import ArrayLike

from continual_jax.errors import require
from continual_jax.runs.compilation import get_compiler_options
from continual_jax.runs.devices import count_cores, replicate_array
from continual_jax.type_aliases import AnyArray, PyTree
from htcl_jax.sweeping.memory import estimate_peak_bytes
from htcl_jax.sweeping.plan import Layout, Node
from htcl_jax.sweeping.workload import Info, Input, Outputs, Workload


class Program:
    """The computation of one lane, for all nodes with the signature of `node`.

    Attributes:
      name: the kind of operation.
      is_training: whether it trains on a task, in which case it is worth autotuning.
      function: `(shared, arguments, inputs) -> (outputs, info)`, under `jit`.
      shared: the host arrays for the first argument of `function`.
      abstract_arguments: the shapes and dtypes of the second argument.
      input_layouts: the layout of each of `inputs`.
      output_layouts: the layout of each of `outputs`, by part.
    """

    def __init__(self, workload: Workload, node: Node) -> None:
        self.name, self.is_training = node.operation.program_kind, node.is_training
        self.shared = workload.get_shared(node)
        self.abstract_arguments = get_abstract_tree(workload.get_arguments(node))
        self.input_layouts = [get_layout(node, source) for source in workload.get_inputs(node)]
        self.output_layouts = node.operation.layouts

        def compute_lane(
            shared: PyTree, arguments: PyTree, inputs: list[PyTree]
        ) -> tuple[Outputs, Info]:
            results, info = workload.compute(node, shared, arguments, inputs)
            outputs = {
                part: _cast_to_layout(results[part], layout, f"the `{self.name}` step's {part}")
                for part, layout in self.output_layouts.items()
            }
            return outputs, info

        compute_lane.__name__ = self.name
        self.function = jax.jit(compute_lane)

    def get_abstract_call(
        self, sharding: Sharding | None = None
    ) -> tuple[PyTree, PyTree, list[PyTree]]:
        """Returns the shapes and dtypes of `function`'s three arguments."""
        inputs = [layout.template for layout in self.input_layouts]
        return get_abstract_tree((self.shared, self.abstract_arguments, inputs), sharding)

    @functools.cached_property
    def traced(self) -> Traced:
        """The trace of `function`, which is reused for every width.

        It is traced outside any mesh, so a layer's partitioning never refers to the mesh of lanes.
        """
        return self.function.trace(*self.get_abstract_call())

    @functools.cached_property
    def lane_bytes(self) -> int:
        """An estimate of the device memory that one lane needs, from its trace alone."""
        input_bytes = sum(layout.nbytes for layout in self.input_layouts)
        return estimate_peak_bytes(self.traced.jaxpr) + input_bytes


@dataclasses.dataclass
class ProgramCache:
    """The programs, executables and shared arrays of one workload on one set of devices.

    Attributes:
      workload: what the programs compute.
      sharding: replicates an array on those devices.
    """

    workload: Workload
    sharding: Sharding
    _programs: dict[Hashable, Program] = dataclasses.field(default_factory=dict)
    _executables: dict[Hashable, futures.Future[Compiled]] = dataclasses.field(default_factory=dict)
    _arrays: dict[int, tuple[AnyArray, jax.Array]] = dataclasses.field(default_factory=dict)
    _compiler: futures.Executor = dataclasses.field(
        default_factory=lambda: futures.ThreadPoolExecutor(count_cores(), "compiler")
    )

    def get_program(self, node: Node) -> Program:
        """Returns the program for the signature of `node`."""
        signature = self.workload.get_signature(node)
        if signature not in self._programs:
            self._programs[signature] = Program(self.workload, node)
        return self._programs[signature]

    def compile_async(
        self, key: Hashable, lower_fn: Callable[[], Lowered], autotune: bool = False
    ) -> futures.Future[Compiled]:
        """Returns a future of the executable for `key`, compiled in the background if it is new.

        Args:
          key: identifies the executable in the cache.
          lower_fn: returns the lowered program. It is called on this thread, since JAX's
            configuration contexts are thread-local.
          autotune: as for `get_compiler_options`.
        """
        if key not in self._executables:
            lowered, device = lower_fn(), next(iter(self.sharding.device_set))
            options = get_compiler_options(device, lowered, autotune)
            self._executables[key] = self._compiler.submit(lowered.compile, options or None)
        return self._executables[key]

    def upload_shared(self, node: Node) -> PyTree:
        """Returns the shared arrays of `node` on the devices. Each array is transferred once."""

        def upload_array(array: AnyArray) -> jax.Array:
            if id(array) not in self._arrays:  # The reference keeps its id from being reused.
                self._arrays[id(array)] = array, replicate_array(array, self.sharding)
            return self._arrays[id(array)][1]

        return jax.tree.map(upload_array, self.workload.get_shared(node))


def get_layout(node: Node, source: Input) -> Layout:
    """Returns the layout of `source`, one of the inputs of `node`."""
    return Layout.from_tree(getattr((source.parent or node).operation.template, source.part))


def get_abstract_tree(tree: PyTree, sharding: Sharding | None = None) -> PyTree:
    """Returns `tree` with a `ShapeDtypeStruct` for each leaf. Python scalars stay weakly typed."""

    def get_abstract_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(
            aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type
        )

    return jax.tree.map(get_abstract_leaf, tree)


def compute_checksum(outputs: PyTree) -> AnyArray:
    """Returns a `uint32` that depends on every bit of a pytree's arrays, and on their positions.

    It gives the same value for NumPy arrays on the host as for JAX arrays in a program.
    """
    leaves = jax.tree.leaves(outputs)
    xp = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    unsigned_leaves = [
        xp.ravel(leaf).view(f"uint{8 * min(leaf.dtype.itemsize, 4)}") for leaf in leaves
    ]
    words = xp.concatenate([xp.zeros(0, "uint32"), *unsigned_leaves])
    odd_weights = 2 * xp.arange(len(words), dtype="uint32") + 1
    # A product only carries bits upwards, so the high bits are also folded into the low ones.
    return xp.sum((words ^ words >> 15) * odd_weights, dtype="uint32")


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether `error` reports a failed allocation on the host or on a device."""
    if isinstance(error, jax.errors.JaxRuntimeError):
        return bool(re.search("RESOURCE_EXHAUSTED|out of memory", str(error), re.IGNORECASE))
    return isinstance(error, MemoryError)


def _cast_to_layout(tree: PyTree, layout: Layout, description: str) -> PyTree:
    """Returns `tree` cast to the dtypes of `layout`.

    Raises:
      UserError: if the structure or a shape differs, or a dtype does not promote to the layout's.
        The message starts with `description`.
    """
    structure = jax.tree.structure(tree)
    require(
        structure == layout.structure,
        f"{description} has the structure {structure}, but the initial one has {layout.structure}",
    )

    def cast_leaf(
        path: jax.tree_util.KeyPath, leaf: ArrayLike, expected: jax.ShapeDtypeStruct
    ) -> jax.Array:
        require(
            jnp.shape(leaf) == expected.shape
            and jnp.result_type(leaf, expected.dtype) == expected.dtype,
            f"{description}{jax.tree_util.keystr(path)} is {jax.typeof(leaf).str_short()}, but "
            f"starts as {jax.typeof(expected).str_short()}: shapes and dtypes must be constant",
        )
        return jax.lax.convert_element_type(leaf, expected.dtype)

    return jax.tree.map_with_path(cast_leaf, tree, layout.template)
