"""Measures the output error of a version of a network, relative to the original.

Two thirds of the caller's inputs estimate the sensitivities. The rest are held out for the error.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax import seeded
from casper_jax.codes import sensitivity
from casper_jax.store import output_errors
from casper_jax.store.records import Measure
from continual_jax.errors import UserError, require
from continual_jax.type_aliases import AnyArray, Params, PyTree

ApplyFn = Callable[[Params, PyTree], PyTree]

DEFAULT_TOLERANCES: dict[Measure, float] = {"each output": 0.001, "decisions": 0.018}
_HELD_OUT_FRACTION = 1 / 3
_BATCH_SIZE = 128
# Limits on the number of values in the per-example gradients.
_MAX_BATCH_GRADIENT_SIZE, _MAX_TOTAL_GRADIENT_SIZE = 1 << 22, 1 << 32
_MASKED_OUTPUT = float(np.finfo(np.float32).min)  # Replaces an output of minus infinity.


class OutputCheck(Protocol):
    """Measures the outputs of a network of a supported architecture, from its tensors by name."""

    measure: Measure

    def estimate_error(self, tensors: Mapping[str, AnyArray]) -> float:
        """Returns an upper confidence bound on the error of `tensors`, in `measure`."""

    def compute_moments(self, names: Sequence[str]) -> dict[str, list[sensitivity.SecondMoment]]:
        """Returns the two Kronecker factors of each tensor in `names` that affects the outputs."""


class ApplyOutputCheck:
    """Compares versions of a network with its original outputs on the caller's inputs."""

    def __init__(
        self,
        apply: ApplyFn,
        inputs: PyTree,
        params: Params,
        measure: Measure,
        label: str,
        shrunk_params: Params = None,
    ) -> None:
        """Computes the reference outputs and the scale of their errors.

        Args:
          apply: `apply(params, inputs)` returns a pytree of float arrays `[N, ...]`.
          inputs: a pytree of distinct, shuffled rows, of which the first third is held out.
          params: the original network.
          measure: `outputs`, `each output` or `decisions`.
          label: the network's name in error messages.
          shrunk_params: `params` with each lossy weight multiplied by a random factor from 0 to 1.
            By default every leaf is halved.
        """
        shrunk_params = (
            jax.tree.map(lambda leaf: leaf / 2, params) if shrunk_params is None else shrunk_params
        )
        self._apply, self._params, self._measure, self._label = apply, params, measure, label
        self._inputs, self._input_count = inputs, len(jax.tree.leaves(inputs)[0])
        self._held_out_count = round(_HELD_OUT_FRACTION * self._input_count)
        arrays = self._compute_outputs(params, self._input_count)
        outputs = _flatten_rows(arrays)
        require(np.isfinite(outputs).all(), f"{label} has outputs that are NaN or plus infinity")
        is_varied = np.ptp(outputs, axis=0).any()
        require(is_varied, f"{label} has the same outputs for all inputs: give varied inputs")
        require(
            measure != "decisions" or len(arrays) == 1,
            f"{label} is a classifier, so apply must return one array of logits, not {len(arrays)}",
        )
        shrunk_outputs = self._compute_outputs(shrunk_params, self._input_count)
        responses = list(map(np.subtract, shrunk_outputs, arrays, strict=True))
        self._reference_outputs = outputs[: self._held_out_count]
        self._decisions = []
        if measure != "outputs":
            self._decisions = list(
                map(output_errors.DecisionErrorEstimator, arrays, responses, strict=True)
            )
        self._logit_shape = arrays[0].shape[1:]
        if measure == "each output":
            self._error_scales = output_errors.compute_error_scales(
                outputs, _flatten_rows(responses)
            )
        else:
            variances = output_errors.compute_variances(outputs, _flatten_rows(responses))
            self._error_scales = np.full_like(variances, variances.sum() or 1.0)

    def sample_gradients(
        self, leaves: Mapping[int, np.ndarray]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns `sensitivity.sample_gradients` on the inputs that are not held out.

        `leaves` maps the index of each leaf to differentiate to its array.
        """
        weight_count = sum(leaf.size for leaf in leaves.values())
        sample_count = min(
            self._input_count - self._held_out_count,
            max(_MAX_TOTAL_GRADIENT_SIZE // weight_count, 2 * _BATCH_SIZE),
        )
        rows = slice(self._held_out_count, self._held_out_count + sample_count)
        noise = seeded.uniform((sample_count, len(self._error_scales)), "output signs")
        if self._measure == "decisions":
            cotangents = self._decisions[0].make_cotangents(
                noise.reshape(-1, *self._logit_shape), rows
            )
        else:
            cotangents = np.sign(noise) / np.sqrt(self._error_scales)
        batch_size = int(np.clip(_MAX_BATCH_GRADIENT_SIZE // weight_count, 1, _BATCH_SIZE))
        examples = jax.tree.map(itemgetter(rows), self._inputs), cotangents.astype(np.float32)
        batch_fn = functools.partial(_sample_batch_gradients, tuple(leaves))
        samples = self._map_batches(batch_fn, self._params, examples, batch_size)
        is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(samples))
        require(is_finite, f"{self._label} has gradients that are not finite on these inputs")
        return samples

    def estimate_error(self, params: Params) -> float:
        """Returns an upper confidence bound on the error of `params`, from the held-out inputs."""
        arrays = self._compute_outputs(params, self._held_out_count)
        outputs = _flatten_rows(arrays)
        if not np.isfinite(outputs).all():
            return np.inf
        squared_errors = np.square(outputs - self._reference_outputs) / self._error_scales
        if self._measure == "outputs":
            return float(np.sqrt(output_errors.compute_upper_bound(squared_errors.sum(axis=1))))
        decision_error = max(
            d.estimate_error(x) for d, x in zip(self._decisions, arrays, strict=True)
        )
        if self._measure == "decisions":
            return decision_error
        # Any output may be logits, so the decision error is included, rescaled to this tolerance.
        decision_error *= DEFAULT_TOLERANCES["each output"] / DEFAULT_TOLERANCES["decisions"]
        return max(
            float(np.sqrt(output_errors.compute_upper_bound(squared_errors).max())), decision_error
        )

    def _compute_outputs(self, params: Params, input_count: int) -> list[np.ndarray]:
        """Returns each output array of `apply` for the first `input_count` inputs, in float64."""
        inputs = jax.tree.map(lambda x: x[:input_count], self._inputs)
        arrays = self._map_batches(_apply_batch, params, inputs, _BATCH_SIZE)
        return [np.maximum(array.astype(np.float64), _MASKED_OUTPUT) for array in arrays]

    def _map_batches(
        self, batch_fn: Callable[..., PyTree], params: Params, rows: PyTree, batch_size: int
    ) -> PyTree:
        """Applies `batch_fn` to batches of `rows`, and concatenates the results.

        Every batch has `batch_size` rows, so that networks of one architecture share a compilation.
        """
        row_count = len(jax.tree.leaves(rows)[0])
        batch_indices = np.resize(np.arange(row_count), (-(-row_count // batch_size), batch_size))
        leaves, treedef = jax.tree.flatten(params)
        python_scalars = tuple(leaf if isinstance(leaf, int | float) else None for leaf in leaves)
        static_args = _StaticArguments(self._apply, treedef, python_scalars)
        try:
            leaves = jax.device_put([None if isinstance(x, int | float) else x for x in leaves])
            results = [
                batch_fn(static_args, leaves, jax.tree.map(itemgetter(b), rows))
                for b in batch_indices
            ]
        # The caller's function may raise anything.
        except Exception as cause:
            first_line = str(cause).partition("\n")[0]
            message = f"apply(params, inputs) failed for {self._label}: {first_line}"
            raise UserError(message) from cause
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:row_count], *results)


def _flatten_rows(arrays: list[np.ndarray]) -> np.ndarray:
    """Flattens each of `arrays` `[N, ...]`, and concatenates them into one matrix `[N, K]`."""
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


class _StaticArguments(NamedTuple):
    """The static arguments with which `apply` is compiled.

    `python_scalars` has the value of each leaf that is a Python number, and None for each array.
    """

    apply: ApplyFn
    treedef: Any
    python_scalars: tuple[float | None, ...]


@functools.partial(jax.jit, static_argnums=0)
def _apply_batch(
    static_args: _StaticArguments, leaves: list[jax.Array | None], batch: PyTree
) -> list[jax.Array]:
    """Returns the non-empty arrays `[B, ...]` that `apply` gives for `batch`."""
    row_count = len(jax.tree.leaves(batch)[0])
    values = [
        x if n is None else n for x, n in zip(leaves, static_args.python_scalars, strict=True)
    ]
    with jax.default_matmul_precision("highest"):
        outputs = jax.tree.leaves(static_args.apply(static_args.treedef.unflatten(values), batch))
    if not all(
        jnp.shape(y)[:1] == (row_count,) and jnp.issubdtype(y, jnp.floating) for y in outputs
    ):
        raise ValueError("it must return floats, with one row for each input")
    return [y.astype(float) for y in outputs if y.size]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample_batch_gradients(
    leaf_indices: tuple[int, ...], static_args: _StaticArguments, leaves: list[Any], batch: PyTree
) -> list[tuple[jax.Array, jax.Array]]:
    """Returns the gradient samples of the leaves at `leaf_indices`.

    `batch` is a pair of inputs and cotangents.
    """

    def compute_flat_outputs(arrays: Sequence[jax.Array], inputs: PyTree) -> jax.Array:
        leaves_by_index = dict(enumerate(leaves)) | dict(zip(leaf_indices, arrays, strict=True))
        return jnp.hstack(
            [y.ravel() for y in _apply_batch(static_args, list(leaves_by_index.values()), inputs)]
        )

    return sensitivity.sample_gradients(
        compute_flat_outputs, [leaves[index] for index in leaf_indices], *batch
    )
