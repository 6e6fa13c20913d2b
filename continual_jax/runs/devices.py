"""Device selection, meshes, shardings and memory limits for a sweep."""

import os
from collections.abc import Sequence

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from continual_jax.errors import require
from continual_jax.type_aliases import AnyArray

MESH_AXIS = "lanes"
_MAX_DEFAULT_WIDTH = 32


def count_cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_devices(device_count: int | None = None) -> list[jax.Device]:
    """Returns one local device for each worker. A single CPU device is repeated once per core.

    Args:
      device_count: the number of workers. By default, one per accelerator or CPU core.

    Raises:
      UserError: if `device_count` is below 1 or above the number available.
    """
    devices = jax.local_devices()
    if jax.default_backend() == "cpu" and len(devices) == 1:
        devices = devices * count_cores()
    require(
        device_count is None or 1 <= device_count <= len(devices),
        f"devices must be from 1 to {len(devices)} on this machine, not {device_count}",
    )
    return devices[:device_count]


def find_host_device() -> jax.Device | None:
    """Returns this process's first CPU device, or None if `JAX_PLATFORMS` excludes the CPU."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def get_default_width(lane_count: int) -> int:
    """Returns the `vmap` width for `lane_count` trainings outside a sweep. On a CPU it is 1."""
    return 1 if jax.default_backend() == "cpu" else min(lane_count, _MAX_DEFAULT_WIDTH)


def get_memory_limit(device: jax.Device) -> int:
    """Returns the bytes that JAX may allocate on `device`. CPU devices split host memory evenly."""
    host_bytes = psutil.virtual_memory().total // jax.local_device_count()
    return (device.memory_stats() or {}).get("bytes_limit", host_bytes)


def create_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Returns a 1-D mesh with axis `MESH_AXIS`. `devices` may belong to several processes."""
    return Mesh(devices, MESH_AXIS)


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that replicates an array on every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def replicate_array(array: AnyArray, sharding: Sharding) -> jax.Array:
    """Copies `array` to the devices of `sharding`. All processes must pass the same values."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    # `device_put` would first compare the values across processes.
    return jax.make_array_from_process_local_data(sharding, np.asarray(array))
