"""The paper's second-order consolidation: Eqs. 5 to 7 and the catch-up of Algorithm 1."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from continual_jax.errors import require, require_between, require_known, require_positive
from continual_jax.examples import subsample_examples
from continual_jax.learners.base import Learner, State
from continual_jax.type_aliases import Params, PRNGKey, Scalar
from htcl_jax.consolidation import curvature
from htcl_jax.consolidation.base import Consolidator, Group, Info, Level
from htcl_jax.consolidation.curvature import Curvature, Objective

MAX_LEVELS = 16
MAX_RETRIES = 4


@dataclasses.dataclass(frozen=True)
class TaylorStep:
    """The settings of one level. The float fields may be traced values.

    Attributes:
      eta: η, the step size, as a fraction of the step of Eq. 5.
      damping: λ, the weight of the penalty on the distance to the model below.
      clip: the maximum absolute value of an entry of the gradient g.
      catch_up: the number of additional steps, applied only to the deployed copy.
      samples: the number of the group's examples used with the buffer to estimate g and H.
      curvature: the estimator of H.
      probes: the number of Hessian-vector products of `hutchinson`.
      rank: the number of Lanczos steps of `low-rank`.
    """

    eta: float = 0.9
    damping: float = 100.0
    clip: float = 1.0
    catch_up: int = 2
    samples: int = 256
    curvature: Literal["hutchinson", "fisher", "low-rank", "exact", "none"] = "hutchinson"
    probes: int = 10
    rank: int = 20

    def __post_init__(self) -> None:
        require_positive(1, eta=self.eta)
        require_positive(damping=self.damping, clip=self.clip)
        require_between(0, 10_000, catch_up=self.catch_up)
        require_between(1, 100_000, samples=self.samples, probes=self.probes, rank=self.rank)

    def estimate(self, objective: Objective, w: Array, key: PRNGKey) -> Curvature:
        """Estimates the Hessian of `objective` at the flat weights `w` `[D]`, by `curvature`."""
        estimators: dict[str, Callable[[Objective, Array, PRNGKey], Curvature]] = {
            "hutchinson": functools.partial(curvature.hutchinson, probes=self.probes),
            "fisher": curvature.fisher,
            "low-rank": functools.partial(curvature.low_rank, rank=self.rank),
            "exact": curvature.exact,
            "none": curvature.flat,
        }
        require_known("curvature", self.curvature, estimators)
        return estimators[self.curvature](objective, w, key)


def make_level_settings(first_settings: TaylorStep, level_count: int) -> list[TaylorStep]:
    """Returns the settings of w₁, w₂ and so on: `first_settings`, with η halved at each level.

    `level_count` includes the local model, so the result has `level_count - 1` entries.
    """
    require(
        2 <= level_count <= MAX_LEVELS, f"levels must be from 2 to {MAX_LEVELS}, not {level_count}"
    )
    return [
        dataclasses.replace(first_settings, eta=first_settings.eta / 2**i)
        for i in range(level_count - 1)
    ]


def newton_step(gap: Array, gradient: Array, hessian: Curvature, damping: Scalar) -> Array:
    """Computes Eq. 5, Δw = (H + λI)⁻¹ (λ Δd − g), the minimiser of Eq. 4.

    Args:
      gap: Δd `[D]`, the weights of the model below minus this level's weights.
      gradient: g `[D]`, the gradient of the cumulative loss at this level's weights.
      hessian: H, the curvature of the same loss.
      damping: λ.

    Returns:
      The step Δw `[D]`.

    Examples:
      >>> hessian = Curvature(jnp.array([0.0, 3.0]), jnp.zeros((2, 0)))
      >>> newton_step(jnp.ones(2), jnp.zeros(2), hessian, damping=1.0).tolist()
      [1.0, 0.25]
    """
    chex.assert_rank([gap, gradient], 1)
    return hessian.solve(damping, damping * gap - gradient)


def guarded_update(
    objective: Objective, w: Array, target: Array, hessian: Curvature, settings: TaylorStep
) -> tuple[Array, Array]:
    """Applies Eqs. 6 and 7 with gradient clipping, and retries a step that increases the loss.

    The retries are not in the paper. With a diagonal H the step can increase the loss greatly, so
    a step whose loss exceeds those of both `w` and `target` is repeated with ten times the λ, at
    most four times. As λ grows, the step tends to linear interpolation.

    Args:
      objective: the cumulative loss.
      w: this level's flat weights `[D]`.
      target: the flat weights `[D]` of the model below.
      hessian: the curvature of `objective` at `w`.
      settings: supplies the step size η, the damping λ and the gradient clip.

    Returns:
      The new weights `[D]`, and the number of retries.
    """
    loss, gradient = jax.value_and_grad(objective.__call__)(w)
    gradient = jnp.clip(gradient, -settings.clip, settings.clip)
    max_loss = jnp.maximum(loss, objective(target))

    def compute_candidate(retry_count: Array) -> Array:
        damping = settings.damping * 10.0**retry_count
        return w + settings.eta * newton_step(target - w, gradient, hessian, damping)

    def should_retry(retry_count: Array) -> Array:
        can_retry = retry_count < MAX_RETRIES
        return can_retry & ~(objective(compute_candidate(retry_count)) <= max_loss)

    retry_count = jax.lax.while_loop(
        should_retry, lambda retry_count: retry_count + 1, jnp.zeros((), jnp.int32)
    )
    return compute_candidate(retry_count), retry_count


def taylor(learner: Learner, settings: TaylorStep) -> Consolidator:
    """Returns the consolidator for one level of HTCL.

    Args:
      learner: the base learner, which must have a replay buffer. Its `loss` is the objective.
      settings: this level's settings.
    """

    def update(
        level: Level, below: State, group: Group, key: PRNGKey, steps: Array
    ) -> tuple[Level, Info]:
        require(group.buffer, "HTCL needs a learner with a buffer: wrap it in `with_buffer`")
        assert group.buffer is not None
        sample_key, refresh_key, probe_key = jax.random.split(key, 3)
        group_sample = subsample_examples(group.train, settings.samples, sample_key)
        examples = group.with_buffer(group_sample)
        importance = jnp.concatenate(
            [
                group.share * group_sample.real / group_sample.size,
                (1 - group.share) * group.buffer.real / jnp.maximum(group.buffer.size, 1),
            ]
        )
        initial_w, unravel = ravel_pytree(level.state.weights.params)
        target, _ = ravel_pytree(below.weights.params)

        def to_params(w: Array) -> Params:
            return group.unless_frozen(unravel(w), level.state.weights.params)

        def to_state(w: Array) -> State:
            return learner.refresh(below.with_params(to_params(w)), examples, refresh_key)

        def run_step(step_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            w, retry_count = carry
            state = to_state(w)
            objective = Objective(
                lambda w, batch: learner.loss(state.with_params(to_params(w)), batch),
                examples,
                importance,
            )
            hessian = settings.estimate(objective, w, jax.random.fold_in(probe_key, step_index))
            w, step_retry_count = guarded_update(objective, w, target, hessian, settings)
            return w, retry_count + step_retry_count

        with jax.default_matmul_precision("highest"):
            w, retry_count = jax.lax.fori_loop(
                0, steps, run_step, (initial_w, jnp.zeros((), jnp.int32))
            )
        return Level(to_state(w)), {"retries": retry_count}

    merge, catch_up = (jax.tree_util.Partial(update, steps=n) for n in (1, settings.catch_up))
    return Consolidator(merge, catch_up if settings.catch_up else None, merges_first=False)
