"""A cascade's settings."""

import dataclasses
import numbers
from typing import Literal, get_args

from continual_jax.errors import require, require_known

Fit = Literal["through", "levelwise"]
Arrangement = Literal["none", "random", "complementary", "sdr"]

_INTEGER_RANGES = {
    "fan_out": (2, 10_000),
    "width": (4, 512),
    "chunk": (32, 8192),
    "bits": (4, 24),
    "steps": (0, 1_000_000),
    "subtrees": (1, 10_000),
    "seed": (0, 2**31 - 1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a cascade, fixed at its creation and saved with it.

    Attributes:
      fan_out: the number of children of each hypernetwork, the paper's N_n.
      width: the number of units in each hidden layer.
      chunk: the number of weights generated at a time, ideally the task networks' largest fan-in.
      bits: the precision of each of the root's weights, before entropy coding.
      fit: `through` trains the root through its descendants on the task networks' weights.
        `levelwise` fits each hypernetwork to its children, as in Algorithm 1.
      steps: the number of optimiser steps in one addition, tripled when the root is new. With 0
        there is no root.
      lr: the peak learning rate.
      replay: the fraction of the root's earlier networks that an addition replays.
      subtrees: the maximum number of groups of five siblings in one step, which bounds its work.
      arrangement: how hidden nodes are ordered inside the store (Eq. 5).
      tolerance: the maximum relative error, of the outputs for a network that has inputs and
        otherwise of the weights. The root accepts only networks that have a tolerance.
      residuals: whether a network that would exceed the tolerance is stored as a residual. If
        False, it degrades with a warning, and `tolerance` defaults to 0.05. The default is True,
        except for `levelwise`, as in the paper.
      max_bytes: the maximum file size. An addition that would exceed it is refused.
      seed: the seed of the initial weights, sketches and sampling.

    >>> Settings(fit="levelwise").residuals
    False
    """

    fan_out: int = 5
    width: int = 100
    chunk: int = 512
    bits: int = 12
    fit: Fit = "through"
    steps: int = 400
    lr: float = 0.008
    replay: float = 1.0
    subtrees: int = 10
    arrangement: Arrangement = "none"
    tolerance: float | None = None
    residuals: bool | None = None
    max_bytes: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        limits = _INTEGER_RANGES | ({} if self.max_bytes is None else {"max_bytes": (1, 2**62)})
        for name, (low, high) in limits.items():
            value = getattr(self, name)
            require(
                isinstance(value, numbers.Integral) and low <= int(value) <= high,
                f"{name} must be a whole number from {low} to {high}, not {value!r}",
            )
            object.__setattr__(self, name, int(value))
        require_known("fit", self.fit, get_args(Fit))
        require_known("arrangement", self.arrangement, get_args(Arrangement))
        require(0 < self.lr <= 1, f"lr must be above 0 and at most 1, not {self.lr}")
        require(0 <= self.replay <= 1, f"replay must be a fraction from 0 to 1, not {self.replay}")
        require_tolerance(self.tolerance)
        if self.residuals is None:
            object.__setattr__(self, "residuals", self.fit == "through")
        require(self.steps or self.residuals, "steps=0 needs residuals, or nothing would be stored")
        if not self.residuals and self.tolerance is None:
            object.__setattr__(self, "tolerance", 0.05)


def require_tolerance(tolerance: float | None) -> None:
    """Raises `UserError` unless `tolerance` is None or in the range that float32 can verify."""
    message = f"tolerance must be from 0.0001 to 1, not {tolerance}"
    require(tolerance is None or 1e-4 <= tolerance <= 1, message)
