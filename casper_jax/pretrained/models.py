"""A `transformers` model or a PEFT adapter as a pure function of its tensors."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from casper_jax.store.references import normalise_path
from continual_jax.backbones.architectures import Pretrained, read_model
from continual_jax.backbones.backbone import normalise_images
from continual_jax.backbones.files import ModelFiles
from continual_jax.backbones.preprocessing import require_defaults
from continual_jax.errors import require
from continual_jax.models.transformer import Transformer
from continual_jax.type_aliases import Scalar

type Tensors = Mapping[str, Any]
# Called at each dense layer: `(weight_name, input, output, weight_scale) -> output`.
type DenseHook = Callable[[str, jax.Array, jax.Array, Scalar], jax.Array]
type Head = Literal["sequence", "token", "image", "embedding"]

_HEAD_BY_PATTERN: dict[str, Head] = {
    "ForSequenceClassification|SEQ_CLS": "sequence",
    "ForTokenClassification|TOKEN_CLS": "token",
    "ForImageClassification": "image",
}
_LORA_PATTERN = re.compile(r"base_model\.model\.(.*)\.lora_([AB])\.weight")
# Maps patterns of module names in `transformers` 5 to the names in its checkpoints.
_CHECKPOINT_RENAMES = {
    r"^layers\.": "encoder.layer.",
    r"attention\.q_proj": "attention.attention.query",
    r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value",
    r"attention\.o_proj": "attention.output.dense",
}


class TransformersModel:
    """Reimplements the forward pass of a `transformers` model with the backbone modules.

    Args:
      files: the model's files, or for an adapter those of its base model.
      tensors: the tensors of the model or the adapter, by name.
      adapter: the adapter's config, or None for a full model.
    """

    def __init__(
        self, files: ModelFiles, tensors: Tensors, adapter: Mapping[str, Any] | None
    ) -> None:
        self._files, self._config = files, files.read_json("config.json")
        self.frozen_tensors: Tensors = {}
        # For each adapted weight, the tensor names of its LoRA factors "A" and "B".
        self.lora_factor_names: dict[str, dict[str, str]] = {}
        self.lora_scale, self._adapter = 0.0, adapter
        task_type = json.dumps(self._config.get("architectures", []))
        if adapter:
            self._read_adapter(tensors, adapter)
            has_classifier = any("classifier" in name for name in tensors)
            task_type = str(adapter.get("task_type") or "ForImageClassification" * has_classifier)
        self.head = next(
            (h for p, h in _HEAD_BY_PATTERN.items() if re.search(p, task_type)), "embedding"
        )
        merged_tensors = self._merge_tensors(tensors, self.frozen_tensors)
        self.head = "image" if "fc.weight" in merged_tensors else self.head
        self.backbone: Pretrained = read_model(files, None, merged_tensors)._replace(params=None)
        require(
            self.head != "image" or self.backbone.framing,
            "the adapter has a classifier and no task_type: set SEQ_CLS or TOKEN_CLS in its config",
        )

    @property
    def is_multi_label(self) -> bool:
        """Whether each output is an independent binary decision."""
        return bool(self._config.get("problem_type") == "multi_label_classification")

    def is_classifier(self, output_count: int) -> bool:
        """Returns whether outputs of this width are logits, and not scores or an embedding."""
        is_regression = self._config.get("problem_type") == "regression" or output_count == 1
        return self.head != "embedding" and not is_regression

    def compute_outputs(
        self, tensors: Tensors, frozen_tensors: Tensors, x: jax.Array, dense_hook: DenseHook
    ) -> jax.Array:
        """Returns the logits or embeddings `[B, C]` or `[B, T, C]` of the prepared inputs `x`.

        `frozen_tensors` are an adapter's base tensors. `dense_hook` can replace the output of
        each dense layer.
        """
        merged_tensors = self._merge_tensors(tensors, frozen_tensors)
        model = read_model(self._files, None, merged_tensors)
        module, params = model.module, model.params
        if model.framing:
            x = normalise_images(x, model.size, model.mean, model.deviation)
        else:
            params = params | {"positions": params["positions"][: x.shape[1]]}
        uses_all_tokens = self.head == "token" or (self.head, model.kind) == ("image", "dinov2")
        if isinstance(module, Transformer) and self.head != "embedding":
            module = module.clone(pooling="none" if uses_all_tokens else "first", unit_length=False)

        def intercept_dense(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            y = call(*args, **kwargs)
            if context.method_name != "__call__" or context.module.name not in model.dense_layers:
                return y
            name, factor = model.dense_layers[context.module.name]
            return dense_hook(name, args[0], y, factor)

        def apply_dense(name: str, x: jax.Array) -> jax.Array:
            require(
                f"{name}.weight" in merged_tensors,
                f"the model {self._files.name} has no {name}.weight",
            )
            return dense_hook(
                f"{name}.weight",
                x,
                x @ merged_tensors[f"{name}.weight"].T + merged_tensors[f"{name}.bias"],
                1,
            )

        with nn.intercept_methods(intercept_dense):
            x = cast(jax.Array, module.apply({"params": params}, x))
        if self.head == "embedding":
            return x
        if self.head == "sequence":
            is_bert = model.kind == "bert"
            x = (
                jnp.tanh(apply_dense("pooler.dense", x))
                if is_bert
                else nn.relu(apply_dense("pre_classifier", x))
            )
        elif uses_all_tokens and self.head == "image":
            x = jnp.hstack([x[:, 0], x[:, 1:].mean(axis=1)])
        names = ("classifier.1", "fc", "classifier")
        return apply_dense(
            next((n for n in names if f"{n}.weight" in merged_tensors), names[-1]), x
        )

    def get_weight_name(self, name: str) -> str:
        """Returns the name that a `DenseHook` receives for the stored tensor `name`."""
        name = normalise_path(name.removeprefix("base_model.model."))
        for pattern, replacement in _CHECKPOINT_RENAMES.items() if self._adapter else ():
            name = re.sub(pattern, replacement, name)
        return name

    def _read_adapter(self, tensors: Tensors, config: Mapping[str, Any]) -> None:
        """Validates the LoRA `config`, loads the base tensors, and pairs the LoRA factors."""
        enabled_options = {key: value for key, value in config.items() if value}
        unsupported_options = (
            "use_dora",
            "fan_in_fan_out",
            "rank_pattern",
            "alpha_pattern",
            "layer_replication",
        )
        require_defaults(
            self._files, enabled_options, peft_type="LORA", **dict.fromkeys(unsupported_options)
        )
        scale_divisor = config["r"] ** (0.5 if config.get("use_rslora") else 1)
        self.lora_scale = config.get("lora_alpha", 8) / scale_divisor
        self.frozen_tensors = {normalise_path(k): v for k, v in self._files.read_tensors().items()}
        for name in tensors:
            if match := _LORA_PATTERN.fullmatch(name):
                weight = self.get_weight_name(f"{match[1]}.weight")
                require(
                    weight in self.frozen_tensors,
                    f"{self._files.name} has no {weight} for {name} to adapt",
                )
                self.lora_factor_names.setdefault(weight, {})[match[2]] = name

    def _merge_tensors(self, tensors: Tensors, frozen_tensors: Tensors) -> dict[str, Any]:
        """Returns `frozen_tensors` overridden by `tensors`, with the LoRA products added."""
        merged_tensors = dict(frozen_tensors) | {
            self.get_weight_name(name): value.astype("float32", copy=False)
            for name, value in tensors.items()
            if not _LORA_PATTERN.fullmatch(name)
        }
        for weight, names in self.lora_factor_names.items():
            a, b = (tensors[names[factor]].astype("float32") for factor in "AB")
            merged_tensors[weight] = merged_tensors[weight] + self.lora_scale * b @ a
        return merged_tensors
