"""Programs over stacked states, whose leading axis is sharded over a mesh.

All live states of one layout are the rows of one stack. A program gathers its inputs by index and
writes its results in place, so a batch is one dispatch and no state is replicated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Lowered

from continual_jax.runs.devices import MESH_AXIS, get_replicated_sharding
from continual_jax.type_aliases import PyTree
from htcl_jax.sweeping.plan import Layout, Part
from htcl_jax.sweeping.programs import Program, compute_checksum, get_abstract_tree

_REPLICATED, _SHARDED = PartitionSpec(), PartitionSpec(MESH_AXIS)


class StackPrograms:
    """Lowers the programs for stacks with `capacities[layout]` rows on each device of `mesh`.

    Every program takes the list of all stacks, in the order of `capacities`. A slot is passed as
    `[device, row]`. A row at or past the capacity is not written, and rows must be distinct.
    """

    def __init__(self, mesh: Mesh, capacities: dict[Layout, int]) -> None:
        self._mesh, self._layouts = mesh, list(capacities)
        self._replicated = get_replicated_sharding(mesh)
        self._sharded = NamedSharding(mesh, _SHARDED)
        self._abstract_stacks = [
            _add_leading_axis(layout.template, row_count * mesh.size, self._sharded)
            for layout, row_count in capacities.items()
        ]

    def lower_create(self) -> Lowered:
        """Lowers `() -> stacks` of zeros."""

        def create_stacks() -> list[PyTree]:
            return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), self._abstract_stacks)

        return jax.jit(create_stacks, out_shardings=self._sharded).lower()

    def lower_batch(self, program: Program, width: int) -> Lowered:
        """Lowers `(stacks, shared, arguments, sources, targets) -> (stacks, info)`.

        With L = `width` times the number of devices, `arguments` and `info` have a leading axis of
        L lanes, device by device. `sources` has the slots `[L, 2]` of each input, and `targets` the
        rows `[L]` of each output part, on the lane's own device. `stacks` is donated.
        """
        traced = program.traced

        def compute_lane(*arguments: PyTree) -> PyTree:
            outputs = jaxpr_as_fun(traced.jaxpr)(*jax.tree.leaves(arguments))
            return jax.tree.unflatten(traced.out_tree, outputs)

        def compute_batch(
            stacks: list[PyTree],
            shared: PyTree,
            arguments: PyTree,
            sources: list[jax.Array],
            targets: dict[Part, jax.Array],
        ) -> PyTree:
            inputs = [
                self._gather_rows(stacks[self._layouts.index(layout)], slots)
                if layout.leaves
                else layout.template
                for layout, slots in zip(program.input_layouts, sources, strict=True)
            ]
            outputs, info = _map_lanes(compute_lane, width, shared, (arguments, inputs))
            if outputs:
                info["checksum"] = jax.vmap(compute_checksum)(outputs)
            stacks = list(stacks)
            for part, layout in program.output_layouts.items():
                index = self._layouts.index(layout)
                stacks[index] = _scatter_rows(stacks[index], targets[part], outputs[part])
            return stacks, info

        lane_count = width * self._mesh.size
        specs = (_SHARDED, _REPLICATED, _SHARDED, _REPLICATED, _SHARDED)
        return jax.jit(
            self._map_devices(compute_batch, specs, program.name),
            out_shardings=(self._sharded, self._replicated),
            donate_argnums=0,
        ).lower(
            self._abstract_stacks,
            get_abstract_tree(program.shared, self._replicated),
            _add_leading_axis(program.abstract_arguments, lane_count, self._replicated),
            [self._get_abstract_indices(lane_count, 2) for _ in program.input_layouts],
            {part: self._get_abstract_indices(lane_count) for part in program.output_layouts},
        )

    def lower_read(self, layout: Layout, row_count: int) -> Lowered:
        """Lowers `(stacks, slots [R, 2]) -> states [R, ...]`, for R = `row_count`.

        R must be a multiple of the number of devices. Every process can address the result.
        """

        def read_states(stacks: list[PyTree], slots: jax.Array) -> PyTree:
            return self._gather_rows(stacks[self._layouts.index(layout)], slots)

        return jax.jit(
            self._map_devices(read_states, (_SHARDED, _REPLICATED), "read_states"),
            out_shardings=self._replicated if self._mesh.is_multi_process else self._sharded,
        ).lower(self._abstract_stacks, self._get_abstract_indices(row_count, 2))

    def lower_write(self, layout: Layout, row_count: int) -> Lowered:
        """Lowers `(stacks, slots [R, 2], states [R, ...]) -> stacks`. `stacks` is donated."""

        def write_states(stacks: list[PyTree], slots: jax.Array, states: PyTree) -> list[PyTree]:
            index = self._layouts.index(layout)
            capacity = len(jax.tree.leaves(stacks[index])[0])
            is_local = slots[:, 0] == self._get_device_index()
            rows = jnp.where(is_local, slots[:, 1], capacity + jnp.arange(row_count))
            updated_stack = _scatter_rows(stacks[index], rows, states)
            return [*stacks[:index], updated_stack, *stacks[index + 1 :]]

        return jax.jit(
            self._map_devices(write_states, (_SHARDED, _REPLICATED, _REPLICATED), "write_states"),
            out_shardings=self._sharded,
            donate_argnums=0,
        ).lower(
            self._abstract_stacks,
            self._get_abstract_indices(row_count, 2),
            _add_leading_axis(layout.template, row_count, self._replicated),
        )

    def _gather_rows(self, stack: PyTree, slots: jax.Array) -> PyTree:
        """Returns the rows of `stack` at this device's segment of `slots`, from any device.

        `slots` is `[R, 2]`, in equal consecutive segments by device. The result's leaves are
        `[R / device_count, ...]`.
        """
        device_count = self._mesh.size
        source_devices, rows = jnp.unstack(slots.reshape(device_count, -1, 2), axis=-1)

        def gather_leaf(shard: jax.Array) -> jax.Array:
            send_buffer = jnp.take(shard, rows, axis=0, mode="clip")
            if device_count == 1:
                return send_buffer[0]
            receive_buffer = jax.lax.all_to_all(send_buffer, MESH_AXIS, 0, 0)
            return receive_buffer[
                source_devices[self._get_device_index()], jnp.arange(rows.shape[1])
            ]

        return jax.tree.map(gather_leaf, stack)

    def _map_devices(
        self, function: Callable[..., Any], in_specs: tuple[PartitionSpec, ...], name: str
    ) -> Callable[..., Any]:
        """Returns `function`, renamed to `name`, under `shard_map` on a multi-device mesh."""
        function.__name__ = name
        if self._mesh.size == 1:
            return function
        return jax.shard_map(
            function, mesh=self._mesh, in_specs=in_specs, out_specs=_SHARDED, check_vma=False
        )

    def _get_device_index(self) -> jax.Array | int:
        return jax.lax.axis_index(MESH_AXIS) if self._mesh.size > 1 else 0

    def _get_abstract_indices(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self._replicated)


def _map_lanes(
    function: Callable[..., Any], width: int, shared: PyTree, lanes: Sequence[PyTree]
) -> PyTree:
    """Applies `function(shared, *lane)` along the leading axis of `lanes`."""
    compute_lane = functools.partial(function, shared)
    if width > 1:
        return jax.vmap(compute_lane)(*lanes)
    # Without `vmap`, a branch that is not taken costs nothing.
    outputs = compute_lane(*jax.tree.map(lambda a: a[0], lanes))
    return jax.tree.map(lambda a: jnp.asarray(a)[None], outputs)


def _scatter_rows(stack: PyTree, rows: jax.Array, states: PyTree) -> PyTree:
    """Returns `stack` with `states` written at the distinct `rows`, dropping any out of bounds."""

    def scatter_leaf(shard: jax.Array, values: jax.Array) -> jax.Array:
        return shard.at[rows].set(values, mode="drop", unique_indices=True)

    return jax.tree.map(scatter_leaf, stack, states)


def _add_leading_axis(template: PyTree, size: int, sharding: NamedSharding) -> PyTree:
    """Returns the abstract arrays of `template` with a leading axis of `size` and `sharding`."""
    return jax.tree.map(lambda a: a.update(shape=(size, *a.shape), sharding=sharding), template)
