"""LoRA (Hu et al., 2022) on a frozen transformer, trained on every task or only the first."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from continual_jax.backbones.backbone import Backbone, normalise_images
from continual_jax.data.inputs import Inputs
from continual_jax.errors import require, require_between
from continual_jax.examples import Examples, compute_if
from continual_jax.learners.base import Learner, State
from continual_jax.learners.finetune import finetune
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.learners.settings import TrainingLike
from continual_jax.models.transformer import ADAPTED_PROJECTIONS, Transformer
from continual_jax.network import Network, Weights
from continual_jax.runs import array_files
from continual_jax.runs.run_directory import write_json
from continual_jax.type_aliases import Params, PRNGKey

_TOKENS_PER_BATCH = 2048
# The module paths in `transformers` of block N's `ADAPTED_PROJECTIONS`. Checkpoint keys differ.
_PEFT_NAMES = {
    "vit": ("layers.{}.attention", ("q_proj", "v_proj")),
    "dinov2": ("encoder.layer.{}.attention", ("q_proj", "v_proj")),
    "bert": ("encoder.layer.{}.attention.self", ("query", "value")),
    "distilbert": ("transformer.layer.{}.attention", ("q_lin", "v_lin")),
}


class Adapted(nn.Module):
    """A transformer with LoRA adapters, followed by a dense layer on its standardised features.

    Attributes:
      encoder: the transformer.
      outputs: the width of the dense layer.
      mean: the per-channel mean for normalising images with values in [0, 1].
      deviation: the corresponding standard deviation.
    """

    encoder: Transformer
    outputs: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.encoder.patch:
            x = normalise_images(x, x.shape[1], self.mean, self.deviation)
        shift, scale = (
            self.param(name, nn.initializers.ones, self.encoder.width)
            for name in ("shift", "scale")
        )
        return nn.Dense(self.outputs, name="head")((self.encoder(x) - shift) / scale)


def with_adapters(network: Network, rank: int, frozen: Params = None) -> Network:
    """Returns a network of `network`'s backbone in which only LoRA adapters and a head train.

    Each block's query and value projections W become W + A B, where B is initialised to zero.

    Args:
      network: a network whose inputs are the features of its `backbone`. Its module is not used.
      rank: the number of columns of A.
      frozen: the result's frozen parameters, if a compiled program receives them as an argument.
        Defaults to the backbone's parameters and `network`'s feature scaling.

    Returns:
      A network whose inputs are those returned by `Backbone.stored`.

    Raises:
      UserError: if `network` has no transformer backbone, has inputs other than its features, or
        `rank` is out of range.
    """
    backbone = network.backbone
    require(backbone, "lora adapts a pretrained model: give --backbone")
    model = backbone.model
    require(isinstance(model.module, Transformer), "lora adapts a transformer, and not a ResNet")
    require(
        network.inputs.shape == (backbone.width,),
        "lora reads only a table's text: leave its other columns out with --ignore",
    )
    require_between(1, backbone.width, lora=rank)
    if frozen is None:
        scaling = {"shift": network.inputs.shift, "scale": network.inputs.scale}
        frozen = {k: np.broadcast_to(np.float32(v), backbone.width) for k, v in scaling.items()}
        frozen["encoder"] = model.params
    inputs, token_count = Inputs((model.size,), "int32"), model.size
    if not backbone.reads_text:
        inputs = Inputs((model.size, model.size, 3), "uint8", scale=(255.0,))
        token_count = (model.size // model.module.patch) ** 2
    return dataclasses.replace(
        network,
        module=Adapted(
            model.module.clone(rank=rank), network.head.outputs, model.mean, model.deviation
        ),
        inputs=inputs,
        frozen=frozen,
        backbone=backbone.stored,
        rows_at_once=max(_TOKENS_PER_BATCH // token_count, 1),
    )


def save_adapters(model: Any, backbone: Backbone, folder: Path | str) -> None:
    """Writes trained adapters to a directory in PEFT's format.

    Args:
      model: a restored `Model`, or only its `params`. A ViT or DINOv2 `Model` is written with its
        head, for `AutoModelForImageClassification` with one label per output. Anything else is
        written for `AutoModel`, and a `Model`'s head on those features goes in head.safetensors.
        No head is written for a learner that does not predict with it, such as `ranpac`.
      backbone: the backbone that was adapted.
      folder: the output directory, which must not exist.
    """
    model_type, head = backbone.model.kind, _fold_head(model)
    attention_path, projections = _PEFT_NAMES[model_type]
    has_classifier = bool(head) and not backbone.reads_text
    prefix, arrays = "base_model.model." + f"{model_type}." * has_classifier, {}
    for name, layer in getattr(model, "params", model)["encoder"].items():
        block, projection, factor = name.split(".")
        module_name = projections[ADAPTED_PROJECTIONS.index(projection)]
        path = f"{attention_path.format(block)}.{module_name}.{factor}"
        arrays[f"{prefix}{path}.weight"] = np.transpose(layer["kernel"])
    rank = min(next(iter(arrays.values())).shape)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": projections}
    if has_classifier:
        if model_type == "dinov2":  # Its classifier also reads the mean of the patches.
            head["weight"] = np.hstack([head["weight"], np.zeros_like(head["weight"])])
        arrays |= {f"base_model.model.classifier.{name}": array for name, array in head.items()}
        config["modules_to_save"] = ["classifier"]
    folder = Path(folder)
    require(not folder.exists(), f"{folder} exists: choose another name")
    folder.mkdir(parents=True)
    array_files.write_arrays(folder / "adapter_model.safetensors", arrays)
    if head and not has_classifier:
        array_files.write_arrays(folder / "head.safetensors", head)
    write_json(
        folder / "adapter_config.json",
        config | {"base_model_name_or_path": backbone.name.partition("@")[0]},
        indent=2,
    )


def _fold_head(model: Any) -> dict[str, np.ndarray]:
    """Returns the head's `weight` and `bias` with the feature standardisation folded in.

    The result is empty if `model` does not predict with its head.
    """
    classify = getattr(model, "classify", False)
    if classify is not None and getattr(classify, "__func__", None) is not Network.predict:
        return {}
    frozen, head = model.network.frozen, model.params["head"]
    weight = np.transpose(head["kernel"]) / frozen["scale"]
    return {"weight": weight, "bias": np.asarray(head["bias"]) - weight @ frozen["shift"]}


class Adaptation(NamedTuple):
    """The memory of `adapt_first`.

    Attributes:
      done: whether the adapters have been trained, a boolean scalar.
      inner: the state of the learner on the adapted features.
    """

    done: Array
    inner: State


def adapt_first(
    network: Network, training: TrainingLike, make_learner: Callable[[Network], Learner]
) -> Learner:
    """Returns a learner that trains the adapters on the first task only, as RanPAC does.

    Every task, including the first, is then learned from the frozen adapted features. If that
    learner is order-invariant, the result depends only on which task was first.

    Args:
      network: a result of `with_adapters`.
      training: the settings for training the adapters.
      make_learner: builds the learner on the features, from a linear network with those inputs.
    """
    assert isinstance(network.module, Adapted)
    inputs = Inputs((network.module.encoder.width,), "float32")
    adapter_learner = finetune(network, training)
    feature_learner = make_learner(Network(nn.Dense(network.head.outputs), network.head, inputs))

    def init(key: PRNGKey) -> State:
        return State(
            network.init(key), memory=Adaptation(jnp.array(False), feature_learner.init(key))
        )

    def learn(state: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        def train_adapters() -> tuple[Weights, Array]:
            adapter_state, loss = adapter_learner.learn(State(state.weights), task, key)
            return adapter_state.weights, loss

        weights, loss = compute_if(
            ~state.memory.done, train_adapters, (state.weights, jnp.zeros(()))
        )
        features = task._replace(x=network.features_in_batches(weights, task.x))
        inner_state, _ = feature_learner.learn(state.memory.inner, features, key)
        return State(weights, memory=Adaptation(jnp.array(True), inner_state)), loss

    def predict(state: State, x: Array, task: Array) -> Array:
        return feature_learner.predict(
            state.memory.inner, network.features_in_batches(state.weights, x), task
        )

    def loss(state: State, examples: Examples) -> Array:
        return example_losses(Scored(predict(state, examples.x, examples.task), examples))

    return Learner(init, learn, loss, lambda state, *_: state, predict)
