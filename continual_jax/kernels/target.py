"""The platform that a program is traced for, and the kernels that suit it."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import jax

from continual_jax.kernels import accelerator, cpu
from continual_jax.models.layers import Precision

# The value is part of `jit`'s cache key, so a trace for one platform is never reused for another.
_TARGET_PLATFORM = jax.make_user_context(default_value=None)
_FIRST_BFLOAT16_COMPUTE_CAPABILITY = 8.0  # NVIDIA's Ampere.


class Kernels(Protocol):
    """The functions of `cpu` and `accelerator`. Both give the same values, except for rounding."""

    def override_layers(self, precision: Precision, /) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which Flax layers train in `precision`."""

    def override_inference_layers(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which Flax layers compute in full precision."""

    def repeat_steps[Carry](
        self, count: jax.Array | int, max_count: int, step: Callable[..., Carry], carry: Carry, /
    ) -> Carry:
        """Applies `step(index, carry)` for each index below `count`, which is <= `max_count`."""

    def repeat_while[Carry](
        self,
        predicate: Callable[[Carry], jax.Array],
        max_count: int,
        step: Callable[[Carry], Carry],
        carry: Carry,
        /,
    ) -> Carry:
        """Applies `step` while `predicate(carry)` holds, at most `max_count` times."""

    def compute_if[Result](
        self, predicate: jax.Array, compute: Callable[[], Result], default: Result, /
    ) -> Result:
        """Returns `compute()` if `predicate` holds, and `default` otherwise."""

    def compute_cross_entropies(self, logits: jax.Array, labels: jax.Array, /) -> jax.Array:
        """Returns `[B]` losses of `logits` `[B, C]`, which are NaN for a label of C or more."""

    def compute_gram(self, rows: jax.Array, /) -> jax.Array:
        """Returns `rows @ rows.T`."""


def is_cpu_target() -> bool:
    """Returns whether the program being traced will run on a CPU."""
    return (_TARGET_PLATFORM.value or jax.default_backend()) == "cpu"


def trace_for(platform: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which programs are traced for `platform`, on any machine."""
    return _TARGET_PLATFORM(platform)


def get_kernels() -> Kernels:
    """Returns the kernels for the program being traced."""
    return cpu if is_cpu_target() else accelerator


def get_default_precision() -> Precision:
    """Returns bfloat16 if the default device multiplies it natively, and float32 otherwise."""
    device, cpu_info = jax.local_devices()[0], Path("/proc/cpuinfo")
    if device.platform == "cpu":
        is_native = cpu_info.exists() and "avx512_bf16" in cpu_info.read_text()
    else:
        # TPUs have no compute capability, and AMD's is a name such as gfx942.
        capability = str(getattr(device, "compute_capability", "tpu"))
        is_native = capability[0].isalpha() or (
            float(capability) >= _FIRST_BFLOAT16_COMPUTE_CAPABILITY
        )
    return "bfloat16" if is_native else "float32"
