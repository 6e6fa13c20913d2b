"""Reads a pretrained model's preprocessing: its image processor, or its tokenizer and prompt.

Every config key that affects the features is applied, or rejected with an error that names it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Resampling

from continual_jax.backbones.files import ModelFiles
from continual_jax.data.images import Framing
from continual_jax.errors import UserError, require

Json = Mapping[str, Any]
Rgb = tuple[float, ...]

_COMMON_DEFAULTS = {"image_mean": 0.5, "image_std": 0.5, "resample": Resampling.BICUBIC}
# The defaults of each `transformers` image processor, for keys that its config omits.
_PROCESSOR_DEFAULTS: dict[str, Json] = {
    "ViT": _COMMON_DEFAULTS | {"size": 224, "resample": Resampling.BILINEAR},
    "DeiT": _COMMON_DEFAULTS | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "ConvNext": _COMMON_DEFAULTS | {"size": 384, "crop_pct": 224 / 256},
    "Bit": {
        **{"size": 224, "do_center_crop": True, "crop_size": 224, "resample": Resampling.BICUBIC},
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
}
_PROCESSOR_BY_MODEL = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}
_PROCESSOR_KEYS = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "do_convert_rgb"),
    *("do_resize", "size", "resample", "do_center_crop", "crop_size", "crop_pct", "do_rescale"),
    *("rescale_factor", "do_normalize", "image_mean", "image_std", "default_to_square"),
    *("data_format", "return_tensors", "device", "disable_grouping", "transformers_version"),
    *("_valid_processor_keys", "use_square_size"),
}
_CONVNEXT_NO_CROP_SIDE = 384  # At this side length and above, the processor does not crop.


class ImageSteps(NamedTuple):
    """An image model's resizing, and its per-channel mean and standard deviation on [0, 1].

    Its `repr` can be part of `Backbone.content`, so renaming the class or a field changes hashes.
    """

    framing: Framing
    mean: Rgb
    deviation: Rgb


def require_defaults(files: ModelFiles, config: Json, **defaults: Any) -> None:
    """Raises `UserError` if `config` sets a key of `defaults` to a different value."""
    for name, value in defaults.items():
        require(
            config.get(name, value) == value,
            f"the backbone {files.name} has {name} = {config.get(name)}, which is not supported",
        )


def read_image_steps(files: ModelFiles, model_type: str, pixels: int | None) -> ImageSteps:
    """Returns the steps in preprocessor_config.json. `pixels` overrides its resizing and crop."""
    processor_config = {
        k: v for k, v in files.read_json("preprocessor_config.json").items() if v is not None
    }
    steps = legacy_steps = (
        _read_legacy_image_steps(processor_config) if "size" in processor_config else None
    )
    if not (files.is_legacy and legacy_steps):
        steps = _read_processor(files, model_type, processor_config)
    assert steps
    if pixels is not None:
        steps = steps._replace(framing=Framing(pixels))
        legacy_steps = legacy_steps and legacy_steps._replace(framing=steps.framing)
    if steps != legacy_steps:
        files.record_settings(steps)
    return steps


def _read_processor(files: ModelFiles, model_type: str, config: Json) -> ImageSteps:
    """Returns the steps of the `transformers` image processor that `config` describes.

    `model_type` selects the processor if `config` names none.
    """
    name = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    processor_type = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    processor_type = processor_type or _PROCESSOR_BY_MODEL[model_type]
    if processor_type not in _PROCESSOR_DEFAULTS:
        require_defaults(files, {"image_processor_type": name}, image_processor_type=None)
    unknown_keys = {
        key: None for key in config.keys() - _PROCESSOR_KEYS if config[key] is not False
    }
    require_defaults(files, config, do_resize=True, use_square_size=False, **unknown_keys)
    config = {**_PROCESSOR_DEFAULTS[processor_type], **config}

    def get_side(key: str) -> int:
        size = config[key]
        sizes = {k: v for k, v in size.items() if v} if isinstance(size, dict) else {}
        sides = set(sizes.values()) or set(np.ravel(size))
        if len(sides) > 1 or sizes.keys() - {"height", "width", "shortest_edge"}:
            require_defaults(files, config, **{key: None})
        return int(sides.pop())

    side, resample = get_side("size"), Resampling(config["resample"])
    keeps_ratio = isinstance(config["size"], int) and processor_type in ("Bit", "ConvNext")
    keeps_ratio |= isinstance(config["size"], dict) and bool(config["size"].get("shortest_edge"))
    framing = Framing(side, None, resample)
    if processor_type == "ConvNext":
        require_defaults(files, config, do_center_crop=False)
        if side < _CONVNEXT_NO_CROP_SIDE:
            framing = Framing(side, int(side / config["crop_pct"]), resample)
    elif config.get("do_center_crop"):
        framing = Framing(get_side("crop_size"), side, resample, squashes=not keeps_ratio)
    elif keeps_ratio:  # Without a crop, the output shape would vary between images.
        require_defaults(files, {"do_center_crop": False}, do_center_crop=True)
    gain = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    is_normalised = config.get("do_normalize", True)
    mean, deviation = (
        tuple(
            (np.broadcast_to(config[key] if is_normalised else value, 3) / round(gain, 9)).tolist()
        )
        for key, value in (("image_mean", 0.0), ("image_std", 1.0))
    )
    return ImageSteps(framing, mean, deviation)


def _read_legacy_image_steps(config: Json) -> ImageSteps | None:
    """Returns the steps that release 0.3 derived from `config`, or None without a mean and std."""

    def get_side(size: Any) -> int:
        return int(max(filter(None, size.values())) if isinstance(size, dict) else np.max(size))

    if not all(isinstance(config.get(key), list) for key in ("image_mean", "image_std")):
        return None
    side = get_side(config["size"])
    resample = Resampling(config.get("resample", Resampling.BILINEAR))
    framing = Framing(side, None, resample)
    if config.get("do_center_crop"):
        framing = Framing(get_side(config.get("crop_size", side)), side, resample)
    elif config.get("crop_pct") and side < _CONVNEXT_NO_CROP_SIDE:
        framing = Framing(side, int(side / config["crop_pct"]), resample)
    return ImageSteps(framing, tuple(config["image_mean"]), tuple(config["image_std"]))


def read_tokenizer(
    files: ModelFiles, tokens: int | None, max_positions: int
) -> tuple[Any, int, str]:
    """Returns the `tokenizers.Tokenizer`, its maximum token count, and the prefix for each text.

    Args:
      files: the model's files.
      tokens: the maximum token count, or None for the model's default.
      max_positions: the number of position embeddings, which bounds `tokens`.
    """
    from tokenizers import normalizers

    sentence_bert_config = files.read_json("sentence_bert_config.json", {})
    tokenizer_config = files.read_settings("tokenizer_config.json")
    sentence_transformers_config = files.read_settings("config_sentence_transformers.json")
    tokenizer, overrides = _load_tokenizer(files), dict[str, Any]()
    token_limit = tokens or sentence_bert_config.get("max_seq_length") or max_positions
    if not files.is_legacy:
        require_defaults(files, sentence_transformers_config, truncate_dim=None)
        require_defaults(
            files, tokenizer_config, truncation_side="right", auto_map=None, do_basic_tokenize=True
        )
        require_defaults(files, sentence_bert_config, transformer_task="feature-extraction")
        require_defaults(
            files, {k: v for k, v in sentence_bert_config.items() if v}, processing_kwargs=None
        )
        if not (tokens or sentence_bert_config.get("max_seq_length")):
            overrides["limit"] = int(
                min(tokenizer_config.get("model_max_length") or max_positions, max_positions)
            )
        overrides["prompt"] = sentence_transformers_config.get("prompts", {}).get(
            sentence_transformers_config.get("default_prompt_name"), ""
        )
        overrides["lowers"] = bool(sentence_bert_config.get("do_lower_case"))
        # `transformers` builds BERT's normaliser from these keys, whatever tokenizer.json has.
        config_keys = {"lowercase": "do_lower_case", "strip_accents": "strip_accents"}
        for field, key in (
            config_keys | {"handle_chinese_chars": "tokenize_chinese_chars"}
        ).items():
            normalizer = tokenizer.normalizer
            is_set = isinstance(normalizer, normalizers.BertNormalizer) and key in tokenizer_config
            if is_set and getattr(normalizer, field) != tokenizer_config[key]:
                setattr(normalizer, field, tokenizer_config[key])
                overrides[key] = repr(tokenizer_config[key])
    overrides = {k: v for k, v in overrides.items() if v and (k, v) != ("limit", token_limit)}
    if overrides:
        files.record_settings(overrides)
    if overrides.get("lowers"):
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    token_limit = overrides.get("limit", token_limit)
    require(
        4 <= token_limit <= max_positions,
        f"tokens must be from 4 to {max_positions}, not {token_limit}",
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(token_limit)
    return tokenizer, token_limit, overrides.get("prompt", "")


def _load_tokenizer(files: ModelFiles) -> Any:
    """Returns the `tokenizers.Tokenizer` in tokenizer.json, or else one built from vocab.txt."""
    from tokenizers import BertWordPieceTokenizer, Tokenizer

    path = (
        files.find_path("tokenizer.json")
        or files.find_path("vocab.txt")
        or files.get_path("tokenizer.json")
    )
    try:
        if path.name == "vocab.txt":
            return Tokenizer.from_str(BertWordPieceTokenizer(str(path)).to_str())
        return Tokenizer.from_file(str(path))
    except Exception as error:  # `tokenizers` raises the base `Exception`.
        raise UserError(f"{path} is damaged: {error}") from error
