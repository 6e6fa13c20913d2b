"""`Network`: a Flax module combined with its input scaling and its output head."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

from continual_jax import sparse
from continual_jax.data.augment import Augment, crop_and_flip
from continual_jax.data.inputs import Inputs
from continual_jax.data.inputs import describe_inputs as describe_inputs
from continual_jax.errors import is_zero, require
from continual_jax.examples import Examples, gather_rows, subsample_examples
from continual_jax.kernels.target import get_kernels
from continual_jax.models.bridges import get_mode_kwargs, to_linen
from continual_jax.models.convnet import ConvNet
from continual_jax.models.gcn import GCN
from continual_jax.models.layers import Precision, unfold_layer_input
from continual_jax.models.mlp import MLP
from continual_jax.models.resnet import CifarResNet
from continual_jax.stream import Head
from continual_jax.type_aliases import AnyArray, Params, PRNGKey, PyTree, Scalar

MASKED_LOGIT = -1e9  # The logit of a class that cannot occur.
_INFERENCE_BATCH_SIZE = 512


class Weights(NamedTuple):
    """A model's trainable `params`, and in `stats` its other Flax collections, by name."""

    params: Params
    stats: PyTree


def interpolate_trees(start: PyTree, end: PyTree, fraction: ArrayLike) -> PyTree:
    """Returns the pytree `start + fraction · (end − start)`; exact where the two are equal."""
    return jax.tree.map(lambda a, b: (a + fraction * (b - a)).astype(a.dtype), start, end)


@dataclasses.dataclass(frozen=True)
class Network:
    """Maps stored inputs to the logits of a scenario.

    Attributes:
      module: maps `[B, ...]` floats to `[B, head.outputs]`. If its `__call__` has a parameter
        named `train`, `training` or `deterministic`, it is passed, for dropout and BatchNorm. An
        NNX module, or an object with `init` and `apply`, is wrapped in a Linen module.
      head: the tasks and the scenario.
      inputs: the inputs' shape, dtype and scaling.
      precision: the precision of matrix products in training. All else is in full precision.
      all_heads: whether to return the outputs of all heads, for the caller to pass to `select`.
      augment: the random augmentation applied to each image in training.
      frozen: the module's non-trainable parameters, such as a pretrained backbone's, as a nested
        Flax dict. They are not part of any state, so are never copied, counted or checkpointed.
      backbone: a function from raw images or texts to the inputs, if those are its features.
      rows_at_once: the maximum batch size for inference.
      noise: the scale of Gaussian noise added to each input in training, in units of that input's
        standard deviation.

    Examples:
      >>> import jax, continual_jax as cj
      >>> stream, _ = cj.toy_problem()
      >>> network = cj.Network(cj.MLP((8,), 2), stream.head, cj.describe_inputs(stream.train))
      >>> first_layer = network.init(jax.random.key(0)).params["Dense_0"]
      >>> network = dataclasses.replace(network, frozen={"Dense_0": first_layer})
      >>> list(network.init(jax.random.key(1)).params)
      ['Dense_1']
    """

    module: nn.Module
    head: Head
    inputs: Inputs
    precision: Precision = "float32"
    all_heads: bool = False
    augment: Augment = "none"
    frozen: Params = dataclasses.field(default=None, hash=False, repr=False)
    backbone: Any = None
    rows_at_once: int = _INFERENCE_BATCH_SIZE
    noise: Scalar = dataclasses.field(default=0.0, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "module", to_linen(self.module))

    @property
    def may_block_gradients(self) -> bool:
        """Whether the module may stop a parameter's gradient. False only for built-in models."""
        return type(self.module) not in (MLP, ConvNet, CifarResNet, GCN)

    def init(self, key: PRNGKey) -> Weights:
        """Returns initial weights without the `frozen` parameters, in float64 if x64 is enabled.

        Raises:
          UserError: if the module's output shape is not `(head.outputs,)`, or `frozen` has a path
            that the module lacks.
        """
        x = self.scaled(jnp.zeros((1, *self.inputs.shape)))
        rngs = {"params": key, "dropout": key}
        outputs, variables = self.module.init_with_output(
            rngs, x, **self._get_mode_kwargs(train=False)
        )
        require(
            outputs.shape == (1, self.head.outputs),
            f"the model's outputs have shape {outputs.shape[1:]}, but the {self.head.scenario} "
            f"scenario needs ({self.head.outputs},)",
        )
        stats = dict(jax.tree.map(lambda a: a.astype(jnp.result_type(a, x)), variables))
        params = stats.pop("params", {})
        if self.frozen:
            params, frozen_params = map(traverse_util.flatten_dict, (params, self.frozen))
            for path in frozen_params:
                require(path in params, f"the model has no parameter {'/'.join(path)} to freeze")
            params = traverse_util.unflatten_dict(
                {p: params[p] for p in params if p not in frozen_params}
            )
        return Weights(params, stats)

    def logits(self, weights: Weights, x: Array, task: Array) -> Array:
        """Returns the logits `[B, C]` of stored inputs `x` `[B, ...]`, in inference mode.

        The task ids `task` `[B]` are used only in the task scenario.
        """
        with self._prepare_inputs(x) as scaled_x, get_kernels().override_inference_layers():
            outputs: Any = self.module.apply(
                self.get_variables(weights), scaled_x, **self._get_mode_kwargs(train=False)
            )
        return outputs if self.all_heads else self.select(outputs, task)

    def logits_in_batches(self, weights: Weights, x: Array, task: Array) -> Array:
        """Returns `logits` for any number of rows, computed `rows_at_once` rows at a time."""
        return map_in_batches(
            functools.partial(self.logits, weights), x, task, max_batch_size=self.rows_at_once
        )

    def predict(self, state: Any, x: Array, task: Array) -> Array:
        """Returns the logits `[N, C]` under `state.weights`; the default `Learner.predict`."""
        return self.logits_in_batches(state.weights, x, task)

    def features_in_batches(self, weights: Weights, x: Array) -> Array:
        """Returns the input `[N, F]` of the model's last dense layer for `x`, in inference mode."""

        def compute_features(x: Array) -> Array:
            dense_inputs = []

            def record_dense_input(next_fn: Any, args: Any, kwargs: Any, context: Any) -> Any:
                if isinstance(context.module, nn.Dense) and context.method_name == "__call__":
                    dense_inputs.append(args[0])
                return next_fn(*args, **kwargs)

            with nn.intercept_methods(record_dense_input):
                self.logits(weights, x, jnp.zeros(len(x), jnp.int32))
            require(dense_inputs, "this learner needs a model that ends in a dense layer")
            return dense_inputs[-1]

        return map_in_batches(compute_features, x, max_batch_size=self.rows_at_once)

    def train_logits(self, weights: Weights, batch: Examples, key: PRNGKey) -> tuple[Array, PyTree]:
        """Returns the logits `[B, C]` of `batch` in training mode, and the updated `stats`.

        `key` seeds augmentation, input noise and dropout.
        """
        x = batch.x
        if self.augment == "crop-flip":
            x = crop_and_flip(x, jax.random.fold_in(key, 1))
        if not is_zero(self.noise):
            standard_noise = jax.random.normal(jax.random.fold_in(key, 2), x.shape)
            x = x + self.noise * jnp.array(self.inputs.scale) * standard_noise
        with self._prepare_inputs(x) as scaled_x, get_kernels().override_layers(self.precision):
            outputs, stats = self.module.apply(
                self.get_variables(weights),
                scaled_x,
                **self._get_mode_kwargs(train=True),
                rngs={"dropout": key},
                mutable=list(weights.stats),
            )
        return outputs if self.all_heads else self.select(outputs, batch.task), stats

    def refresh(self, weights: Weights, examples: Examples, key: PRNGKey) -> Weights:
        """Returns `weights` with BatchNorm's running statistics set to those of `examples`."""
        if "batch_stats" not in weights.stats:
            return weights
        examples = subsample_examples(examples, len(examples.y), key)  # This replaces any padding.

        def update_stats_from(value: float) -> PyTree:
            initial_batch_stats = jax.tree.map(
                lambda a: jnp.full_like(a, value), weights.stats["batch_stats"]
            )
            stats = {**weights.stats, "batch_stats": initial_batch_stats}
            return self.train_logits(Weights(weights.params, stats), examples, key)[1]

        # An update is m * old + (1 - m) * batch, so updates from old = 0 and old = 1 determine
        # the batch statistics for any momentum m.
        from_zero = update_stats_from(0)["batch_stats"]
        from_one = update_stats_from(1)["batch_stats"]
        batch_stats = jax.tree.map(lambda a, b: a / (1 - (b - a)), from_zero, from_one)
        return weights._replace(stats={**weights.stats, "batch_stats": batch_stats})

    def layer_inputs(self, weights: Weights, x: Array) -> dict[str, Array]:
        """Returns the input rows `[B, positions, I]` of each dense or convolutional layer.

        The result is keyed by the layer's path, joined with "/". Frozen layers are omitted.
        """
        trainable_params = traverse_util.flatten_dict(weights.params)

        def record_layer_input(next_fn: Any, args: Any, kwargs: Any, context: Any) -> Any:
            rows = unfold_layer_input(context, args)
            if (
                rows is not None
                and len(rows) == len(x)
                and (*context.module.path, "kernel") in trainable_params
            ):
                context.module.sow("layer_inputs", "rows", rows.reshape(len(x), -1, rows.shape[-1]))
            return next_fn(*args, **kwargs)

        with nn.intercept_methods(record_layer_input):
            _, variables = self.module.apply(
                self.get_variables(weights),
                self.scaled(x),
                **self._get_mode_kwargs(train=False),
                mutable=["layer_inputs"],
            )
        rows_by_path = traverse_util.flatten_dict(variables.get("layer_inputs", {}))
        return {
            "/".join(path[:-1]): jnp.concatenate(rows, axis=1)
            for path, rows in rows_by_path.items()
        }

    def blank_examples(self, rows: int) -> Examples:
        """Returns `rows` all-zero examples with this network's shapes and dtypes, for tracing."""
        x = jnp.zeros((rows, *self.inputs.shape), jnp.result_type(self.inputs.dtype))
        zeros = jnp.zeros(rows, jnp.int32)
        y = zeros.astype(jnp.float32) if self.head.regression else zeros
        return Examples(x, y, zeros, zeros == 0)

    def unscaled(self, x: AnyArray) -> Array:
        """Returns the stored inputs for scaled inputs `x`. Inverts `scaled` for dense inputs."""
        return jnp.multiply(x, jnp.array(self.inputs.scale)) + jnp.array(self.inputs.shift)

    def scaled(self, x: Array) -> Array:
        """Converts stored inputs `x` to the module's inputs: dense, shifted and scaled floats."""
        if self.inputs.sparse:
            return sparse.densify(*self._unpack_sparse_inputs(x), self.inputs.sparse)
        # XLA broadcasts along flattened rows several times faster than along a short channel axis.
        shift, scale = (
            jnp.array(np.broadcast_to(a, self.inputs.shape).ravel() if np.size(a) > 1 else a)
            for a in (self.inputs.shift, self.inputs.scale)
        )
        flat_x = jnp.asarray(x, float).reshape(-1, math.prod(self.inputs.shape))
        return ((flat_x - shift) / scale).reshape(jnp.shape(x))

    def select(self, out: Any, task: Array) -> Array:
        """Returns each row's logits `[B, C]` from the head of its `task` `[B]`.

        `out` `[B, head.outputs]` is the module's output, and is returned unchanged unless the
        scenario is "task". Logits beyond a task's class count are set to `MASKED_LOGIT`.
        """
        if self.head.scenario != "task":
            return out
        head_logits = jnp.reshape(out, (len(out), -1, self.head.logits))
        is_task = jnp.reshape(task, (-1, 1, 1)) == jnp.arange(head_logits.shape[1])[:, None]
        logits = head_logits.sum(axis=1, where=is_task)
        class_counts = jnp.array([len(classes) for classes in self.head.classes])[task]
        return jnp.where(jnp.arange(self.head.logits) < class_counts[:, None], logits, MASKED_LOGIT)

    def _unpack_sparse_inputs(self, x: Array) -> tuple[Array, Array]:
        """Returns the flat indices and the scaled values of packed sparse inputs `x`."""
        indices, values = sparse.unpack(jnp.asarray(x, float))
        return indices, values / self.inputs.scale[0]

    @contextlib.contextmanager
    def _prepare_inputs(self, x: Array) -> Iterator[Array]:
        """Yields `scaled(x)`, with a sparse matmul in the first dense layer if `x` is sparse."""
        scaled_x = self.scaled(x)
        with contextlib.ExitStack() as exit_stack:
            if self.inputs.sparse:
                exit_stack.enter_context(
                    sparse.use_sparse_matmul(*self._unpack_sparse_inputs(x), scaled_x)
                )
            yield scaled_x

    def _get_mode_kwargs(self, train: bool) -> dict[str, Any]:
        """Returns the keyword arguments that select the module's training or inference mode."""
        # `nnx.bridge.to_linen` passes its arguments on to the NNX class.
        module = getattr(self.module, "nnx_class", self.module)
        return get_mode_kwargs(module.__call__, train)

    def get_variables(self, weights: Weights) -> dict[str, PyTree]:
        """Returns the Flax variables for `weights`, with the `frozen` parameters merged in."""
        params = weights.params
        if self.frozen:
            flat_trees = map(traverse_util.flatten_dict, (self.frozen, params))
            params = traverse_util.unflatten_dict(dict(collections.ChainMap(*flat_trees)))
        return {"params": params, **weights.stats}


def map_in_batches(
    batch_fn: Callable[..., Array], *columns: Array, max_batch_size: int = _INFERENCE_BATCH_SIZE
) -> Array:
    """Applies `batch_fn` to batches of at most `max_batch_size` rows of `columns`, each `[N, ...]`.

    Batches are of equal size, the last filled with repeated rows. Returns the results as `[N, -1]`.
    """
    row_count = len(columns[0])
    batch_count = -(-row_count // max_batch_size)
    batch_indices = (
        jnp.arange(batch_count * -(-row_count // batch_count)).reshape(batch_count, -1) % row_count
    )
    outputs = jax.lax.map(
        lambda batch: batch_fn(*(gather_rows(c, batch) for c in columns)), batch_indices
    )
    return outputs.reshape(batch_indices.size, -1)[:row_count]
