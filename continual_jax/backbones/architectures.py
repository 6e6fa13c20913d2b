"""Converts a pretrained model's config and weights to a Flax module and its preprocessing."""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from PIL.Image import Resampling

from continual_jax.backbones.files import ModelFiles
from continual_jax.backbones.preprocessing import (
    Json,
    Rgb,
    read_image_steps,
    read_tokenizer,
    require_defaults,
)
from continual_jax.data.images import Framing
from continual_jax.errors import UserError, require
from continual_jax.models.resnet import FrozenResNet
from continual_jax.models.transformer import Transformer
from continual_jax.type_aliases import Params

_IMAGENET_STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_BATCH_NORM_EPSILON = 1e-5
# Task heads, tensors used only in pretraining, and counters.
_IGNORED_TENSORS = re.compile(
    r"(pooler|cls|classifier|pre_classifier|qa_outputs|vocab_\w+|decoder|fc)\..*"
    r"|embeddings\.(mask_token|position_ids|token_type_ids)|.*\.num_batches_tracked"
)
_PROJECTIONS = ("query", "key", "value")
_BLOCK_LAYERS = (*_PROJECTIONS, "out", "up", "down", "norm1", "norm2")
_VISION_ATTENTION_NAMES = (
    *(f"attention.attention.{name}" for name in _PROJECTIONS),
    "attention.output.dense",
)
# In `transformers` checkpoints: the prefix of block N, then the name of each of `_BLOCK_LAYERS`.
_CHECKPOINT_NAMES = {
    "vit": (
        "encoder.layer.{}.",
        *_VISION_ATTENTION_NAMES,
        "intermediate.dense",
        "output.dense",
        "layernorm_before",
        "layernorm_after",
    ),
    "dinov2": (
        "encoder.layer.{}.",
        *_VISION_ATTENTION_NAMES,
        "mlp.fc1",
        "mlp.fc2",
        "norm1",
        "norm2",
    ),
    "bert": (
        "encoder.layer.{}.",
        *(f"attention.self.{name}" for name in _PROJECTIONS),
        *("attention.output.dense", "intermediate.dense", "output.dense"),
        *("attention.output.LayerNorm", "output.LayerNorm"),
    ),
    "distilbert": (
        "transformer.layer.{}.",
        *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
        *("ffn.lin1", "ffn.lin2", "sa_layer_norm", "output_layer_norm"),
    ),
}
# BERT's name for each key of DistilBERT's config.
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}


class Pretrained(NamedTuple):
    """A loaded pretrained model and its preprocessing.

    Attributes:
      module: maps normalised images, or token ids, to features.
      params: the module's parameters.
      size: the image side length, or the maximum number of tokens per text.
      framing: how images are resized and cropped. None for a text model.
      mean: the per-channel mean, for pixel values in [0, 1].
      deviation: the corresponding standard deviation.
      tokenizer: a `tokenizers.Tokenizer`, for a text model.
      kind: the config's `model_type`, for a transformer.
      prompt: the prefix added to each text.
      dense_layers: for each dense layer of a block, its weight's name in the checkpoint and the
        scale factor that has been folded into it.
    """

    module: Transformer | FrozenResNet
    params: Params
    size: int
    framing: Framing | None = None
    mean: Rgb = ()
    deviation: Rgb = ()
    tokenizer: Any = None
    kind: str = ""
    prompt: str = ""
    dense_layers: Mapping[str, tuple[str, Any]] = {}


class _TensorReader:
    """Reads a checkpoint's arrays by name, and tracks which have been read.

    Names omit the `kind` prefix that a checkpoint with a task head adds.
    """

    def __init__(self, files: ModelFiles, kind: str, arrays: Mapping[str, Any]) -> None:
        self.arrays = {k.removeprefix(f"{kind}."): v for k, v in arrays.items()}
        self.dense_layers: dict[str, tuple[str, Any]] = {}
        for old_suffix, new_suffix in (
            ("LayerNorm.gamma", "LayerNorm.weight"),
            ("LayerNorm.beta", "LayerNorm.bias"),
        ):
            self.arrays = {
                name.replace(old_suffix, new_suffix): array for name, array in self.arrays.items()
            }
        self._error_prefix = f"the weights of {files.name} are not those of a {kind}"
        self._used_names, self._is_legacy = set[str](), files.is_legacy

    def require_all_used(self) -> None:
        """Raises `UserError` if a tensor that could affect the features has not been read."""
        unused_names = sorted(
            n for n in self.arrays.keys() - self._used_names if not _IGNORED_TENSORS.fullmatch(n)
        )
        require(
            not unused_names or self._is_legacy,
            f"{self._error_prefix}: {unused_names[:3]} would be left unused",
        )

    def __call__(self, name: str, *shape: int) -> np.ndarray:
        """Returns the array `name`, checking that it exists and has `shape`, if that is set."""
        is_valid = name in self.arrays and shape in ((), self.arrays[name].shape)
        require(
            is_valid,
            f"{self._error_prefix}: they have no {name}{f' of shape {shape}' * bool(shape)}",
        )
        self._used_names.add(name)
        return self.arrays[name]


def read_model(
    files: ModelFiles, size: int | None, arrays: Mapping[str, Any] | None = None
) -> Pretrained:
    """Loads the pretrained model in `files`.

    Args:
      files: the model's config, preprocessing and weight files.
      size: the image side length or the maximum token count, or None for the model's default.
      arrays: weights by checkpoint name, to use instead of those in `files`. They may be tracers.

    Raises:
      UserError: if the architecture or a setting is unsupported, or the weights do not match.
    """
    # A standalone weights file is a ResNet with timm's or torchvision's tensor names.
    is_weights_only = files.name.endswith(".safetensors")
    config = {"architecture": "resnet18"} if is_weights_only else files.read_json("config.json")
    kind = str(config.get("model_type") or config.get("architecture"))
    readers: dict[str, Callable[[ModelFiles, Json, int | None, _TensorReader], Pretrained]] = {
        "vit|dinov2": _read_vision_transformer,
        "(distil)?bert": _read_text_encoder,
        "resnet(18|34|50|101|152)?": _read_resnet,
    }
    for pattern, reader in readers.items():
        if re.fullmatch(pattern, kind):
            read_tensor = _TensorReader(
                files,
                kind.rstrip("0123456789") if reader is _read_resnet else kind,
                arrays or files.read_tensors(),
            )
            try:
                model = reader(files, config, size, read_tensor)
                read_tensor.require_all_used()
                return model._replace(dense_layers=read_tensor.dense_layers)
            except KeyError as error:
                raise UserError(f"the config of the backbone {files.name} lacks {error}") from error
    raise UserError(
        f"the backbone {files.name} has the architecture {kind}, and only vit, dinov2, bert, "
        "distilbert and resnet are supported"
    )


def _read_vision_transformer(
    files: ModelFiles, config: Json, pixels: int | None, read_tensor: _TensorReader
) -> Pretrained:
    """Loads a ViT or DINOv2. `pixels` overrides its image side length."""
    require_defaults(files, config, use_swiglu_ffn=False, qkv_bias=True, num_channels=3)
    framing, mean, deviation = read_image_steps(files, config["model_type"], pixels)
    module, params = _read_transformer_blocks(
        files, config, read_tensor, patch=config["patch_size"]
    )
    patch_prefix = "embeddings.patch_embeddings.projection"
    kernel = read_tensor(f"{patch_prefix}.weight", module.width, 3, module.patch, module.patch)
    positions = read_tensor("embeddings.position_embeddings")[0]
    class_token = positions[:1] + read_tensor("embeddings.cls_token")[0]
    params |= {
        "patches": {
            "kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, module.width),
            "bias": read_tensor(f"{patch_prefix}.bias"),
        },
        "positions": class_token.__array_namespace__().vstack(
            [
                class_token,
                _interpolate_position_embeddings(positions[1:], framing.side // module.patch),
            ]
        ),
        "norm": _read_layer_norm(read_tensor, "layernorm"),
    }
    return Pretrained(
        module, params, framing.side, framing, mean, deviation, None, config["model_type"]
    )


def _read_text_encoder(
    files: ModelFiles, config: Json, tokens: int | None, read_tensor: _TensorReader
) -> Pretrained:
    """Loads a BERT or DistilBERT with any sentence-transformers pooling, limited to `tokens`."""
    config = {_DISTILBERT_KEYS.get(key, key): value for key, value in config.items()}
    require_defaults(files, config, position_embedding_type="absolute", is_decoder=False)
    module_paths = {
        step["type"].rpartition(".")[2]: step["path"]
        for step in files.read_json("modules.json", [])
    }
    unsupported_modules = module_paths.keys() - {"Transformer", "Pooling", "Normalize"}
    require(
        not unsupported_modules,
        f"the backbone {files.name} has {sorted(unsupported_modules)}, which is not supported",
    )
    pooling = (
        files.read_json(f"{module_paths['Pooling']}/config.json")
        if "Pooling" in module_paths
        else {}
    )
    modes = [
        key.removeprefix("pooling_mode_")
        for key, is_enabled in pooling.items()
        if is_enabled is True and "mode" in key
    ]
    mode = " and ".join(modes) or str(pooling.get("pooling_mode", "mean"))
    pooling_by_mode = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
    require(
        mode in pooling_by_mode,
        f"the backbone {files.name} pools by {mode}, which is not supported",
    )
    max_positions = config["max_position_embeddings"]
    tokenizer, tokens, prompt = read_tokenizer(files, tokens, max_positions)
    if prompt:
        require_defaults(files, pooling, include_prompt=True)
    module_kwargs = {"pooling": pooling_by_mode[mode], "unit_length": "Normalize" in module_paths}
    module, params = _read_transformer_blocks(
        files, config, read_tensor, vocabulary=config["vocab_size"], **module_kwargs
    )
    positions = read_tensor("embeddings.position_embeddings.weight", max_positions, module.width)
    if config["model_type"] == "bert":
        positions = positions + read_tensor("embeddings.token_type_embeddings.weight")[0]
    params |= {
        "words": read_tensor("embeddings.word_embeddings.weight", module.vocabulary, module.width),
        "positions": positions[:tokens],
        "norm": _read_layer_norm(read_tensor, "embeddings.LayerNorm"),
    }
    return Pretrained(
        module, params, tokens, tokenizer=tokenizer, kind=config["model_type"], prompt=prompt
    )


def _read_transformer_blocks(
    files: ModelFiles, config: Json, read_tensor: _TensorReader, **module_kwargs: Any
) -> tuple[Transformer, dict[str, Params]]:
    """Returns the `Transformer` for `config` and `module_kwargs`, and its blocks' parameters."""
    kind, width = config["model_type"], config["hidden_size"]
    require_defaults(
        files, config, hidden_act="gelu", head_dim=width // config["num_attention_heads"]
    )
    if not files.is_legacy:
        require_defaults(files, config, auto_map=None, quantization_config=None, is_causal=False)
        if kind == "dinov2" and "layer_norm_eps" not in config:
            config = {**config, "layer_norm_eps": 1e-6}
            files.record_settings(1e-6)
    mlp_width = (
        int(width * config["mlp_ratio"]) if kind == "dinov2" else config["intermediate_size"]
    )
    sizes = (width, config["num_hidden_layers"], config["num_attention_heads"], mlp_width)
    module = Transformer(*sizes, config.get("layer_norm_eps", 1e-12), **module_kwargs)
    block_pattern, *names = _CHECKPOINT_NAMES[kind]
    params: dict[str, Params] = {}
    for layer, (part, name) in itertools.product(
        range(module.layers), zip(_BLOCK_LAYERS, names, strict=True)
    ):
        prefix, param_name = block_pattern.format(layer), f"{layer}.{part}"
        if part.startswith("norm"):
            params[param_name] = _read_layer_norm(read_tensor, prefix + name)
            continue
        # DINOv2's LayerScale on each residual branch is folded into that branch's last layer.
        layer_scale_index = {"out": 1, "down": 2}.get(part) if kind == "dinov2" else None
        scale = (
            read_tensor(f"{prefix}layer_scale{layer_scale_index}.lambda1")
            if layer_scale_index
            else 1
        )
        shape = {"up": (mlp_width, width), "down": (width, mlp_width)}.get(part, (width, width))
        kernel = read_tensor(f"{prefix}{name}.weight", *shape).T
        bias = read_tensor(f"{prefix}{name}.bias")
        params[param_name] = {
            "kernel": kernel * scale if layer_scale_index else kernel,
            "bias": bias * scale,
        }
        read_tensor.dense_layers[param_name] = (f"{prefix}{name}.weight", scale)
    return module, params


def _read_layer_norm(read_tensor: _TensorReader, name: str) -> dict[str, np.ndarray]:
    """Returns the Flax parameters of the checkpoint's LayerNorm `name`."""
    return {"scale": read_tensor(f"{name}.weight"), "bias": read_tensor(f"{name}.bias")}


def _interpolate_position_embeddings(positions: np.ndarray, side: int) -> np.ndarray:
    """Resizes a square grid of position embeddings `[S², D]` to `[side², D]`.

    It matches PyTorch's bicubic interpolation, which has the kernel parameter −0.75 and no
    antialiasing, unlike JAX's and Pillow's.
    """
    source_side = math.isqrt(len(positions))
    source_coordinates = (np.arange(side) + 0.5) * source_side / side - 0.5
    taps = np.floor(source_coordinates)[:, None] + np.arange(-1, 3)
    distance = np.abs(source_coordinates[:, None] - taps)
    kernel = np.where(
        distance <= 1,
        np.polyval([1.25, -2.25, 0, 1], distance),
        np.polyval([-0.75, 3.75, -6, 3], distance),
    )
    matrix = np.einsum(
        "st,sth->sh", kernel, np.eye(source_side)[taps.clip(0, source_side - 1).astype(int)]
    )
    grid = positions.__array_namespace__().einsum(
        "ai,bj,ijd->abd",
        matrix,
        matrix,
        positions.reshape(source_side, source_side, -1),
        optimize=True,
    )
    return grid.reshape(side**2, -1).astype(np.float32)


def _read_resnet(
    files: ModelFiles, config: Json, pixels: int | None, read_tensor: _TensorReader
) -> Pretrained:
    """Loads a ResNet from timm, torchvision or `transformers`, folding BatchNorm into its convs."""
    require_defaults(files, config, downsample_in_first_stage=False, downsample_in_bottleneck=False)
    require_defaults(files, config, hidden_act="relu", model_args={})
    if "model_type" in config:
        framing, mean, deviation = read_image_steps(files, config["model_type"], pixels)
    else:
        timm_config = {"input_size": [224], "crop_pct": 0.875, **_IMAGENET_STATISTICS} | config.get(
            "pretrained_cfg", {}
        )
        if not files.is_legacy:
            require_defaults(files, config, global_pool="avg")
            require_defaults(files, timm_config, crop_mode="center")
        side = timm_config["input_size"][-1]
        resample = Resampling[timm_config.get("interpolation", "bilinear").upper()]
        framing = Framing(side, int(side / timm_config["crop_pct"]), resample, rounds=True)
        framing = framing if pixels is None else Framing(pixels)
        mean, deviation = tuple(timm_config["mean"]), tuple(timm_config["std"])
    read_tensor.arrays = {_to_timm_name(name): array for name, array in read_tensor.arrays.items()}
    block_matches = [
        re.fullmatch(r"layer(\d)\.\d+\.conv1\.weight", name) for name in read_tensor.arrays
    ]
    depths = tuple(max(1, sum(m[1] == stage for m in block_matches if m)) for stage in "1234")
    module = FrozenResNet(depths, "layer1.0.conv3.weight" in read_tensor.arrays)

    def fold_batch_norm(path: tuple[Any, ...], leaf_shape: jax.ShapeDtypeStruct) -> np.ndarray:
        layer = ".".join(step.key for step in path[:-1])
        conv = layer.replace("downsample", "downsample.0")
        norm = layer.replace("downsample", "downsample.1").replace("conv", "bn")
        weight, bias, running_mean, variance = (
            read_tensor(f"{norm}.{name}", leaf_shape.shape[-1])
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = weight / variance.__array_namespace__().sqrt(variance + _BATCH_NORM_EPSILON)
        if path[-1].key == "bias":
            return bias - running_mean * gain
        kernel = read_tensor(
            f"{conv}.weight", leaf_shape.shape[3], leaf_shape.shape[2], *leaf_shape.shape[:2]
        )
        return kernel.transpose(2, 3, 1, 0) * gain

    shapes = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, 64, 64, 3)))["params"]
    params = jax.tree.map_with_path(fold_batch_norm, shapes)
    return Pretrained(module, params, framing.side, framing, mean, deviation)


def _to_timm_name(name: str) -> str:
    """Converts a ResNet tensor's `name` from the `transformers` convention to timm's."""
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    name = name.replace("embedder.embedder", "layer.0")
    name = name.replace("shortcut.convolution", "downsample.0")
    name = name.replace("shortcut.normalization", "downsample.1")
    timm_layer_names = {"convolution": "conv", "normalization": "bn"}
    return re.sub(
        r"layer\.(\d)\.([a-z]+)", lambda m: f"{timm_layer_names[m[2]]}{int(m[1]) + 1}", name
    )
