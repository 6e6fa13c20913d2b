"""XLA compiler options, and the persistent compilation cache that the commands enable."""

import contextlib
import time
from pathlib import Path
from typing import Any

import jax
from jax.stages import Lowered

from continual_jax.data.files import get_cache_directory

MAX_CACHE_BYTES = 1 << 30
_PRUNE_INTERVAL_SECONDS = 24 * 3600


def keep_compilations() -> None:
    """Enables JAX's persistent compilation cache, unless the user has already configured one."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(OSError):  # The cache is read-only, or another process prunes it.
            prune_cache(get_cache_directory() / "compiled", MAX_CACHE_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Deletes the least recently used files in `directory` beyond `max_bytes`, at most daily.

    JAX's own size limit scans every entry at each write, which takes seconds in a full cache.
    """
    timestamp_path = directory / ".pruned"
    if (
        timestamp_path.exists()
        and time.time() - timestamp_path.stat().st_mtime < _PRUNE_INTERVAL_SECONDS
    ):
        return
    timestamp_path.touch()
    file_stats = {path: path.stat() for path in directory.glob("[!.]*") if path.is_file()}
    total_bytes = 0
    for path in sorted(file_stats, key=lambda path: file_stats[path].st_atime, reverse=True):
        total_bytes += file_stats[path].st_size
        if total_bytes > max_bytes:
            path.unlink()


def get_compiler_options(device: jax.Device, lowered: Lowered, autotune: bool) -> dict[str, Any]:
    """Returns the XLA options that make `lowered` deterministic from run to run on `device`.

    XLA's flag for deterministic GPU kernels also disables autotuning. So with `autotune`, only
    scatters are made deterministic, and the autotuner's results are cached for later processes.
    A program with a native convolution is never autotuned, since the fastest convolution kernels
    use atomic additions. Devices other than GPUs need no options.
    """
    if device.platform != "gpu":
        return {}
    options: dict[str, Any] = {"xla_gpu_enable_scatter_determinism_expander": True}
    if not autotune or "stablehlo.convolution" in lowered.as_text():
        no_autotune_options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        return options | no_autotune_options | {"xla_gpu_exclude_nondeterministic_ops": True}
    if jax.config.values["jax_compilation_cache_dir"] is None:  # Otherwise JAX saves them there.
        options["xla_gpu_per_fusion_autotune_cache_dir"] = str(get_cache_directory() / "autotuned")
    return options
