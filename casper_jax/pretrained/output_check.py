"""Measures the weight sensitivities and the output error of a pretrained model.

A dense layer's sensitivity is estimated from its input and its output gradient at every token, as
in K-FAC (Martens and Grosse, 2015), without forming the gradient of its weight.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from casper_jax import seeded
from casper_jax.codes import sensitivity
from casper_jax.codes.sensitivity import SecondMoment, Sensitivity
from casper_jax.pretrained import inputs
from casper_jax.pretrained.models import Tensors, TransformersModel
from casper_jax.store import output_errors
from casper_jax.store.records import Measure
from continual_jax.errors import require
from continual_jax.type_aliases import Scalar

_SKETCH_ROW_COUNT = 1024  # The tokens are summed into this many rows, with random signs.
# The fraction of an embedding table's sensitivity that is added uniformly, for unseen tokens.
_UNSEEN_FRACTION = 0.5


class PretrainedOutputCheck:
    """An `OutputCheck` against the outputs of `model` with its original `tensors` on `items`.

    The first third of `items` is held out for `estimate_error`.

    Attributes:
      measure: `decisions` for a classifier without a `tolerance`, and otherwise `outputs`.
    """

    def __init__(
        self,
        model: TransformersModel,
        tensors: Tensors,
        items: Sequence[np.ndarray],
        tolerance: float | None,
    ) -> None:
        self._model, self._tensors, self._items = model, tensors, items
        self._frozen_tensors = jax.device_put(model.frozen_tensors)
        self._lengths = inputs.choose_lengths(items, model.backbone.size)
        self._held_out_count = round(len(items) / 3)
        self._forward_fn = jax.jit(
            functools.partial(model.compute_outputs, dense_hook=lambda _, x, y, f: y)
        )
        item_outputs = self._compute_outputs(tensors, len(items))
        self._row_ends = np.cumsum(list(map(len, item_outputs)))
        self._reference_outputs = np.vstack(item_outputs)
        require(
            np.isfinite(self._reference_outputs).all(), "the model has outputs that are not finite"
        )
        is_classifier = tolerance is None and model.is_classifier(self._reference_outputs.shape[1])
        self.measure: Measure = "decisions" if is_classifier else "outputs"
        logits = self._to_logits(self._reference_outputs)
        self._decisions = (
            output_errors.DecisionErrorEstimator(logits, logits) if is_classifier else None
        )
        self._total_variance = self._reference_outputs.var(axis=0).sum()
        require(
            self._total_variance > 0,
            "the model has the same outputs for all inputs: give varied inputs",
        )

    def estimate_error(self, tensors: Tensors) -> float:
        """Returns an upper confidence bound on the error of `tensors`, from the held-out inputs."""
        outputs = np.vstack(self._compute_outputs(tensors, self._held_out_count))
        if not np.isfinite(outputs).all():
            return math.inf
        if self._decisions:
            return self._decisions.estimate_error(self._to_logits(outputs))
        squared_errors = np.square(outputs - self._reference_outputs[: len(outputs)]).sum(axis=1)
        return math.sqrt(output_errors.compute_upper_bound(squared_errors) / self._total_variance)

    def compute_moments(self, names: Sequence[str]) -> dict[str, list[SecondMoment]]:
        """Returns the two Kronecker factors of each tensor in `names` that affects the outputs."""
        model, tensors = self._model, jax.device_put(dict(self._tensors))
        batches = list(inputs.make_batches(self._items[self._held_out_count :], self._lengths[:1]))
        dense_shapes = self._find_dense_output_shapes(tensors, batches[0][1])
        weight_by_factor = {
            name: weight
            for weight, pair in model.lora_factor_names.items()
            for name in pair.values()
        }
        weight_names = {
            name: weight_by_factor.get(name, model.get_weight_name(name)) for name in names
        }
        other_tensors = {
            name: tensors[name] for name in names if weight_names[name] not in dense_shapes
        }
        sketch_fn = jax.jit(self._sketch_gradients, static_argnums=(0, 1))
        shapes = tuple(
            (name, shape) for name, shape in dense_shapes.items() if name in weight_names.values()
        )
        sketches, energies = collections.defaultdict(list), collections.defaultdict[str, Any](float)
        cotangents, row_count = self._draw_cotangents(), -(-_SKETCH_ROW_COUNT // len(batches))
        for indices, x in batches:
            batch_cotangents = self._gather_rows(cotangents, indices + self._held_out_count, x)
            batch_result = sketch_fn(
                shapes, row_count, other_tensors, tensors, self._frozen_tensors, x, batch_cotangents
            )
            for name, rows in jax.device_get(batch_result[0]).items():
                sketches[name].append(rows)
            for name, energy in jax.device_get(batch_result[1]).items():
                energies[name] += energy.astype(float)
        output_count = len(self._reference_outputs) - self._row_ends[self._held_out_count - 1]
        moments = {}
        for name, energy in energies.items():
            column_sketch = (
                np.vstack(sketches.pop(name)) / np.float32(math.sqrt(output_count))
                if energy.ndim
                else None
            )
            if column_sketch is not None and energy.any():
                row_fractions = (energy + _UNSEEN_FRACTION * energy.mean()) / energy.sum()
                moments[name] = [
                    SecondMoment(np.zeros((0, len(energy)), "f"), row_fractions),
                    sensitivity.make_damped_moment(column_sketch),
                ]
            elif energy.any():
                moments[name] = sensitivity.to_moments(
                    tensors[name].shape, Sensitivity(math.sqrt(energy / output_count))
                )
        for weight in list(sketches):
            input_sketch, output_sketch = map(np.vstack, zip(*sketches.pop(weight), strict=True))
            if not (norm := np.linalg.norm(input_sketch)):
                continue
            input_sketch = input_sketch / norm
            output_sketch = output_sketch / np.float32(math.sqrt(output_count))
            for name in (name for name in names if weight_names[name] == weight):
                factor_rows = [output_sketch, input_sketch]
                if name in weight_by_factor:  # Propagate through the other LoRA factor.
                    a, b = (
                        np.float32(self._tensors[model.lora_factor_names[weight][f]]) for f in "AB"
                    )
                    is_a = name == model.lora_factor_names[weight]["A"]
                    factor_rows[not is_a] = (
                        model.lora_scale * factor_rows[not is_a] @ (b if is_a else a.T)
                    )
                if all(factor.any() for factor in factor_rows):
                    moments[name] = list(map(sensitivity.make_damped_moment, factor_rows))
        return moments

    def _compute_outputs(self, tensors: Tensors, item_count: int) -> list[np.ndarray]:
        """Returns the outputs `[decisions, C]` of each of the first `item_count` items."""
        outputs, tensors = [np.empty(0)] * item_count, jax.device_put(dict(tensors))
        with jax.default_matmul_precision("highest"):
            for indices, x in inputs.make_batches(self._items[:item_count], self._lengths):
                for index, y in zip(
                    indices,
                    np.asarray(self._forward_fn(tensors, self._frozen_tensors, x), float),
                    strict=False,
                ):
                    outputs[index] = y[: len(self._items[index])] if y.ndim > 1 else y[None]
        return outputs

    def _to_logits(self, outputs: np.ndarray) -> np.ndarray:
        """Adds a class axis to `outputs` if each one is a separate binary decision."""
        return outputs[..., None] if self._model.is_multi_label else outputs

    def _draw_cotangents(self) -> np.ndarray:
        """Returns random cotangents `[rows, C]` of the outputs, scaled to the error measure."""
        noise = seeded.uniform(self._reference_outputs.shape, "output signs")
        if not self._decisions:
            return np.sign(noise) / math.sqrt(self._total_variance)
        return self._decisions.make_cotangents(self._to_logits(noise), slice(None)).reshape(
            noise.shape
        )

    def _gather_rows(self, rows: np.ndarray, indices: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Returns the `rows` of the items at `indices`, in the shape of the outputs for `x`."""
        length = x.shape[1] if self._model.head == "token" else 1
        batch, row_starts = np.zeros((len(x), length, rows.shape[1]), "f"), np.r_[0, self._row_ends]
        for target, index in zip(batch, indices, strict=False):
            item_rows = rows[row_starts[index] : row_starts[index + 1]][:length]
            target[: len(item_rows)] = item_rows
        return batch if self._model.head == "token" else batch[:, 0]

    def _find_dense_output_shapes(
        self, tensors: Tensors, x: np.ndarray
    ) -> dict[str, tuple[int, ...]]:
        """Returns the output shape of each dense layer, by its weight's name."""
        shapes = {}

        def record_shape(name: str, x: jax.Array, y: jax.Array, factor: Scalar) -> jax.Array:
            shapes[name] = y.shape
            return y

        compute = functools.partial(self._model.compute_outputs, dense_hook=record_shape)
        jax.eval_shape(compute, tensors, self._frozen_tensors, x)
        return shapes

    def _sketch_gradients(
        self,
        shapes: tuple[tuple[str, tuple[int, ...]], ...],
        row_count: int,
        other_tensors: Tensors,
        tensors: Tensors,
        frozen_tensors: Tensors,
        x: jax.Array,
        cotangents: jax.Array,
    ) -> tuple[dict[str, Any], dict[str, jax.Array]]:
        """Sketches the gradients of one batch `x`.

        Args:
          shapes: the weight name and output shape of each dense layer to sketch.
          row_count: the number of rows in each sketch.
          other_tensors: the tensors outside those layers, which are differentiated directly.
          tensors: all the stored tensors.
          frozen_tensors: the base model's tensors, for an adapter.
          x: the prepared inputs.
          cotangents: the random weights of the outputs.

        Returns:
          Sketches and energies, by name. A dense layer has sketches of its inputs and of its output
          gradients. A matrix in `other_tensors` has a sketch of its gradient's rows, and each row's
          squared norm. Any other tensor has only its mean squared gradient.
        """

        def compute_projection(
            offsets: Mapping[str, jax.Array], other_tensors: Tensors
        ) -> tuple[jax.Array, dict[str, jax.Array]]:
            layer_inputs = {}

            def add_offset(name: str, x: jax.Array, y: jax.Array, factor: Scalar) -> jax.Array:
                if name not in offsets:
                    return y
                layer_inputs[name] = x
                return y + offsets[name] * factor

            outputs = self._model.compute_outputs(
                {**tensors, **other_tensors}, frozen_tensors, x, add_offset
            )
            return jnp.vdot(outputs, cotangents), layer_inputs

        offsets = {name: jnp.zeros(shape) for name, shape in shapes}
        (output_gradients, gradients), layer_inputs = jax.grad(
            compute_projection, (0, 1), has_aux=True
        )(offsets, other_tensors)
        sketches: dict[str, Any] = {}
        for name, gradient in output_gradients.items():
            pair = [a.reshape(-1, a.shape[-1]) for a in (layer_inputs[name], gradient)]
            # Scale each token's input and output rows to the norm of its weight gradient.
            norms = [jnp.linalg.norm(a, axis=1, keepdims=True) for a in pair[::-1]]
            sketches[name] = [
                _sketch_rows(a * n, row_count) for a, n in zip(pair, norms, strict=True)
            ]
        energies = {}
        for name, gradient in gradients.items():
            squares = jnp.square(gradient.astype(float))
            energies[name] = squares.sum(axis=1) if gradient.ndim == 2 else squares.mean()
            if gradient.ndim == 2:
                sketches[name] = _sketch_rows(gradient.astype(float), row_count)
        return sketches, energies


def _sketch_rows(rows: jax.Array, bucket_count: int) -> jax.Array:
    """Returns a count sketch of `bucket_count` rows, whose Gram matrix estimates that of `rows`."""
    signs = np.sign(seeded.uniform((len(rows), 1), "row signs"))
    buckets = seeded.permutation(len(rows), "row buckets") % bucket_count
    return jax.ops.segment_sum(rows * signs, buckets, bucket_count)
