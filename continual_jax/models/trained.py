"""`Model`, a trained model for inference, and the serialisation of its network."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

from continual_jax.backbones.backbone import Backbone
from continual_jax.errors import require
from continual_jax.learners.base import State
from continual_jax.models.bridges import NNXBridge, restore_nnx_model
from continual_jax.models.table import build_module
from continual_jax.network import MASKED_LOGIT, Inputs, Network, Weights
from continual_jax.runs import user_code
from continual_jax.stream import Head
from continual_jax.type_aliases import Params


@dataclasses.dataclass(frozen=True)
class Model:
    """A learner's state, with the input scaling and the labels that it was trained with.

    Attributes:
      network: the module, its inputs and its head.
      state: the weights, and any buffer and memory.
      classify: the learner's `predict`. By default the network's logits.
    """

    network: Network
    state: State
    classify: Callable[[State, Array, Array], Array] | None = None

    @property
    def weights(self) -> Weights:
        """The parameters and statistics of `network.module`."""
        return self.state.weights

    @property
    def params(self) -> Params:
        """The Flax parameters of `network.module`."""
        return self.weights.params

    def logits(self, x: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        """Returns the logits `[N, C]` of unscaled inputs.

        Args:
          x: inputs as the dataset stores them, or flattened. A DataFrame's columns are selected by
            name. With a backbone, images, image paths or texts.
          task: one task id, or one for each input. Only the task scenario requires it.
        """
        backbone, head = self.network.backbone, self.network.head
        x = self.network.inputs.conform(backbone(x) if backbone else x)
        require(task is not None or head.scenario != "task", "the task scenario needs `task`")
        return np.asarray(self._predict_fn(self.state, x, self._broadcast_task_ids(task, len(x))))

    def predict(self, x: ArrayLike, task: ArrayLike | None = None) -> np.ndarray:
        """Returns the predicted dataset labels `[N]`, or for regression the predicted values.

        `x` and `task` are as for `logits`. The domain scenario also requires `task` if the tasks
        have different classes, since an output is then an index within a task. An index beyond a
        small task's classes is an incorrect prediction, as in a sweep, and gives the label at that
        index in the largest task.
        """
        logits, head = self.logits(x, task), self.network.head
        if head.regression:
            return head.target[0] + head.target[1] * logits[:, 0].astype(float)
        require(
            task is not None or head.one_label_set,
            "in the domain scenario an output stands for another label in each task: pass task=, "
            "use logits(x).argmax(axis=1) for the output's index, or train with the class scenario",
        )
        task_ids = self._broadcast_task_ids(task, len(logits))
        return np.array(head.label_set)[head.label_index(task_ids, logits.argmax(axis=-1))]

    def to_nnx(self) -> nnx.Module:
        """Returns a user-defined NNX model with these weights, in inference mode.

        It takes scaled inputs, `network.scaled(network.inputs.conform(x))`.
        """
        bridge = self.network.module
        require(isinstance(bridge, NNXBridge), f"{type(bridge).__name__} is not an NNX model")
        variables = self.network.get_variables(self.weights)
        module = restore_nnx_model(bridge.build, variables, jax.random.key(0))
        module.eval()
        return module

    def answers(self) -> np.ndarray:
        """Returns the scores of 16 fixed random inputs, as a fingerprint of the model."""
        x = _sample_inputs(self.network, np.random.RandomState(0), 16)
        task_ids = np.arange(16) % len(self.network.head.classes)
        with jax.default_matmul_precision("highest"):
            return np.nan_to_num(self._predict_fn(self.state, x, task_ids))

    def gives(self, answers: ArrayLike) -> bool:
        """Returns whether `answers` equals `self.answers()`, up to rounding error."""
        actual, magnitudes = self.answers(), np.abs(np.asarray(answers))
        typical_magnitude = np.quantile(magnitudes[magnitudes < -MASKED_LOGIT / 2], 0.9)
        return actual.shape == magnitudes.shape and np.allclose(
            actual, answers, 1e-3, 1e-4 * typical_magnitude
        )

    def _broadcast_task_ids(self, task: ArrayLike | None, row_count: int) -> np.ndarray:
        """Validates `task`, and returns it as int32 ids `[row_count]`. None means task 0."""
        task_ids = np.asarray(0 if task is None else task)
        task_count = len(self.network.head.classes)
        require(
            task_ids.shape in ((), (row_count,)),
            f"give one task id, or one for each input: "
            f"task has shape {task_ids.shape} for {row_count} inputs",
        )
        is_valid = task_ids.dtype.kind in "iu" and np.isin(task_ids, range(task_count)).all()
        require(is_valid, f"task ids run from 0 to {task_count - 1}")
        return np.broadcast_to(task_ids, row_count).astype(np.int32)

    @functools.cached_property
    def _predict_fn(self) -> Callable[..., Array]:
        return jax.jit(self.classify or self.network.predict)


def describe_network(network: Network, model: Any, hidden: Sequence[int] | None) -> dict[str, Any]:
    """Returns the JSON-serialisable description of `network` that `rebuild_network` reads.

    `model` and `hidden` are the arguments from which `build_module` built its module.
    """
    return {
        "model": user_code.get_import_path(model),
        "hidden": hidden,
        "head": dataclasses.asdict(network.head),
        "inputs": network.inputs._asdict(),
        "precision": network.precision,
        "augment": network.augment,
        "backbone": network.backbone and dataclasses.asdict(network.backbone),
        "probe": _compute_probe_outputs(network).tolist()
        if user_code.is_user_defined(model)
        else None,
    }


def rebuild_network(
    description: dict[str, Any], model: Any = None, backbone: Any = None
) -> Network:
    """Returns the network that `describe_network` described.

    Args:
      description: the result of `describe_network`.
      model: replaces a user-defined model that cannot be imported.
      backbone: the name or path of the backbone, if it has moved.

    Raises:
      UserError: if a user-defined model's outputs differ from those recorded in `description`.
    """
    name, head = description["model"], Head(**to_tuples(description["head"]))
    if model is None:
        user_code.require_importable("model", name)
    require(model is None or description["probe"], f"this was trained with the built-in {name}")
    module = build_module(name if model is None else model, description["hidden"], head.outputs)
    inputs, augment = Inputs(**to_tuples(description["inputs"])), description.get("augment", "none")
    network = Network(module, head, inputs, description["precision"], augment=augment)
    if fields := to_tuples(description.get("backbone")):
        overrides = {"name": str(backbone)} if backbone else {}
        network = dataclasses.replace(network, backbone=Backbone(**fields | overrides))
    if expected_outputs := description["probe"]:
        actual_outputs = _compute_probe_outputs(network)
        is_unchanged = (
            actual_outputs.shape == np.shape(expected_outputs)
            and np.abs(actual_outputs - expected_outputs).max()
            <= 1e-3 * np.abs(expected_outputs).max()
        )
        require(is_unchanged, f"the model {name} computes something else than when it was trained")
    return network


def _sample_inputs(network: Network, rng: np.random.RandomState, row_count: int) -> Array:
    """Returns `row_count` random unscaled inputs for `network`."""
    x = network.unscaled(rng.normal(size=(row_count, *network.inputs.shape)))
    if network.inputs.sparse:
        return x.at[..., 0].set(rng.randint(np.prod(network.inputs.sparse), size=x.shape[:2]))
    return x


def _compute_probe_outputs(network: Network) -> np.ndarray:
    """Returns the module's outputs for fixed weights and inputs.

    They come from `RandomState`, whose stream is the same in every library version.
    """
    rng = np.random.RandomState(0)
    with user_code.wrap_user_errors("building the model"), jax.default_matmul_precision("highest"):
        params, stats = jax.eval_shape(lambda: network.init(jax.random.key(0)))
        weights = Weights(
            jax.tree.map(lambda a: rng.normal(0, 0.3, a.shape).astype(a.dtype), params),
            jax.tree.map(lambda a: rng.uniform(1, 2, a.shape).astype(a.dtype), stats),
        )
        logits = jax.jit(network.logits)(
            weights, _sample_inputs(network, rng, 4), np.zeros(4, np.int32)
        )
    return np.nan_to_num(np.asarray(logits))[:, : len(network.head.classes[0])]


def to_tuples(value: Any) -> Any:
    """Returns the JSON `value` with tuples in place of its lists."""
    if isinstance(value, dict):
        return {key: to_tuples(item) for key, item in value.items()}
    return tuple(map(to_tuples, value)) if isinstance(value, list) else value
