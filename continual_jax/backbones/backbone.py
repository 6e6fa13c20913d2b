"""A frozen pretrained model, as a function from raw images or texts to features."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from continual_jax.backbones import extraction
from continual_jax.backbones.architectures import Pretrained, read_model
from continual_jax.backbones.files import ModelFiles
from continual_jax.data import images
from continual_jax.data.columns import join_texts
from continual_jax.data.inputs import has_channels_first, select_columns
from continual_jax.errors import UserError, require
from continual_jax.kernels.target import get_kernels
from continual_jax.models.layers import Precision
from continual_jax.models.resnet import FrozenResNet
from continual_jax.models.transformer import PADDING_TOKEN_ID
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import Params

_CACHE_VERSION = 2  # Part of the cache key: increment it when preprocessing or a network changes.
_TOKEN_BUCKET_SIZE = 32  # Texts are padded to a multiple of this; each length compiles once.
_TOKENS_PER_BATCH = 512  # On a CPU, a larger batch would not fit in the cache.
_MAX_RESAMPLING_OVERSHOOT = 1.5  # Resampled values can exceed the maximum input value.
_PIXELS_PER_BATCH = 250 * 64 * 64


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A pretrained ViT, DINOv2, ResNet or BERT-style encoder. Create one with `load_backbone`.

    Attributes:
      name: a path, or a Hugging Face repository with its commit hash.
      size: the side length that images are resized to, without cropping, or the maximum number of
        tokens per text. If None, the model's default size and preprocessing are used.
      content: a hash of the model's files.
      precision: the precision of a transformer's large matrix products.
      brightest: the pixel value of white. If 1, uint8 and uint16 images use their dtype's maximum.
      columns: the names of a table's text columns.
    """

    name: str
    size: int | None
    content: str
    precision: Precision = "float32"
    brightest: float = 1
    columns: tuple[str, ...] = ()

    @functools.cached_property
    def model(self) -> Pretrained:
        """The Flax module, its parameters and its preprocessing, loaded on first access."""
        with contextlib.suppress(UserError):
            self.require_same_files(reloaded := load_backbone(self.name, self.size))
            return reloaded.model
        self.require_same_files(reloaded := load_backbone(self.name, self.size, is_legacy=True))
        return reloaded.model

    def require_same_files(self, found: Backbone) -> None:
        """Raises `UserError` unless the newly loaded backbone `found` has the same `content`."""
        is_unchanged = found.content == self.content
        require(
            is_unchanged, f"the files of the backbone {self.name} have changed since it was used"
        )

    @property
    def width(self) -> int:
        """The number of features."""
        return self.model.module.width

    @property
    def title(self) -> str:
        """The model's name, without a commit hash or parent directories."""
        return (
            Path(self.name).name if Path(self.name).is_absolute() else self.name.partition("@")[0]
        )

    @property
    def rectified(self) -> bool:
        """Whether the features are non-negative, as a ResNet's are after its final ReLU."""
        return isinstance(self.model.module, FrozenResNet)

    @property
    def reads_text(self) -> bool:
        """Whether the inputs are texts rather than images."""
        return self.model.tokenizer is not None

    def __call__(self, x: Any, cache: bool = False) -> Any:
        """Computes the features of images, texts, or image files.

        Args:
          x: a sequence of images, texts or image paths, an array of images `[N, H, W, C]`, or a
            DataFrame with the text `columns`. A float array `[N, width]` is assumed to hold
            features already, and is returned unchanged.
          cache: whether to cache the features on disk and show a progress bar.

        Returns:
          The features `[N, width]`. If `x` is a DataFrame and `columns` is set, a DataFrame in
          which the features replace those columns.
        """
        if (
            isinstance(x, np.ndarray | jax.Array)
            and x.shape[1:] == (self.width,)
            and x.dtype.kind == "f"
        ):
            return x
        precision = "float32" if self.rectified else self.precision
        cache_key = compute_digest(
            (self.content, self.size, self.brightest), precision, _CACHE_VERSION
        )
        features = extraction.extract_features(
            self._encoder, self.items(x), cache_key if cache else None
        )
        if not (self.columns and isinstance(x, pd.DataFrame)):
            return features
        other_columns = x.drop(columns=select_columns(x, self.columns).columns).reset_index(
            drop=True
        )
        return pd.DataFrame(features, columns=self.feature_names).join(other_columns)

    def stored(self, x: Any) -> np.ndarray:
        """Converts raw `x` for adapters: token ids `[N, T]` or uint8 `[N, side, side, 3]`."""
        items, size = self.items(x) if len(x) else [], self.model.size
        if self.reads_text:
            ids = np.full((len(items), size), PADDING_TOKEN_ID, np.int32)
            for row, token_ids in enumerate(self.prepare(items)):
                ids[row, : len(token_ids)] = token_ids
            return ids
        pixels = images.allocate(len(items), (size, size, 3))
        for row, item in enumerate(items):
            image = images.apply_framing(
                self._prepare_image(item), images.Framing(size), as_uint8=False
            )
            pixels[row] = np.rint(255 * image.clip(0, 1))
        return pixels

    @property
    def feature_names(self) -> list[str]:
        """The names of the feature columns that replace a table's text columns."""
        return [f"{'+'.join(self.columns)}[{index}]" for index in range(self.width)]

    def items(self, x: Any) -> Sequence[Any]:
        """Validates raw inputs `x`, and returns a sequence of texts, or of images and paths."""
        if self.reads_text:
            if isinstance(x, pd.DataFrame):
                x = join_texts(select_columns(x, self.columns) if self.columns else x)
            is_text_sequence = not isinstance(x, str) and all(isinstance(text, str) for text in x)
            require(is_text_sequence and len(x), f"the backbone {self.name} needs a list of texts")
            return list(x)
        if isinstance(x, np.ndarray | jax.Array) and x.dtype.kind in "biuf":
            require(x.ndim in (3, 4), f"the backbone {self.name} needs images [N, H, W, C]")
            x = np.asarray(x)
            return np.moveaxis(x, 1, -1) if has_channels_first(x.shape[1:]) else x
        require(
            not isinstance(x, str | Path | pd.DataFrame) and len(x),
            f"the backbone {self.name} needs a list of images",
        )
        return [Path(item) if isinstance(item, str | Path) else np.asarray(item) for item in x]

    def prepare(self, items: Sequence[Any]) -> list[np.ndarray]:
        """Converts each of `items` to an input of `embed`: pixels in [0, 1], or padded tokens."""
        if not self.reads_text:
            return list(map(self._prepare_image, items))
        token_arrays = []
        for encoded in self.model.tokenizer.encode_batch(
            [self.model.prompt + text for text in items]
        ):
            ids = np.array(encoded.ids, np.int32)
            length = min(-(-len(ids) // _TOKEN_BUCKET_SIZE) * _TOKEN_BUCKET_SIZE, self.model.size)
            token_arrays.append(
                np.pad(ids, (0, length - len(ids)), constant_values=PADDING_TOKEN_ID)
            )
        return token_arrays

    def embed(self, params: Params, x: Array) -> Array:
        """Returns the features `[B, width]` of `x`, a batch of prepared items, under `params`."""
        model = self.model
        if self.reads_text:
            params = params | {"positions": params["positions"][: x.shape[1]]}
        else:
            x = normalise_images(x, model.size, model.mean, model.deviation)
        with get_kernels().override_layers(self.precision):
            return cast(Array, model.module.apply({"params": params}, x))

    @functools.cached_property
    def _encoder(self) -> extraction.Encoder:
        """The jitted `embed`, with a batch size chosen for the architecture."""
        module, size = self.model.module, self.model.size
        is_single_batch = isinstance(module, FrozenResNet) and not module.bottleneck

        def get_batch_size(shape: tuple[int, ...]) -> int:
            if isinstance(module, FrozenResNet):
                return max(_PIXELS_PER_BATCH // (1 if is_single_batch else 16) // size**2, 1)
            token_count = (size // module.patch) ** 2 if module.patch else shape[0]
            return max(_TOKENS_PER_BATCH // token_count, 1)

        return extraction.Encoder(
            self.prepare,
            self.embed,
            self.model.params,
            self.width,
            get_batch_size,
            is_single_batch,
        )

    def _prepare_image(self, item: Any) -> np.ndarray:
        """Returns `item`, an image array or path, as float32 `[H, W, C]` with white scaled to 1."""
        framing, white_level = self.model.framing, self.brightest
        assert framing
        if isinstance(item, Path):
            image = images.decode(item, framing)
            if image.dtype == np.uint8:
                return image.astype(np.float32) / 255
            # Without high-bit-depth training images, the file format determines the white level.
            if white_level in (1, 255):
                white_level = images.get_white_level(item)
                message = (
                    f"the image {item} has values above {white_level}: save it with 8 or 16 bits"
                )
                require(image.max() <= _MAX_RESAMPLING_OVERSHOOT * white_level, message)
            return image.astype(np.float32) / white_level
        image = item.reshape(*item.shape[:2], -1) if item.ndim in (2, 3) else item
        if white_level == 1 and image.dtype in (np.uint8, np.uint16):
            white_level = np.iinfo(image.dtype).max
        require(
            image.ndim == 3
            and image.shape[2] in (1, 3)
            and 0 <= image.min() <= image.max() <= white_level,
            f"the backbone needs images [height, width, 1 or 3 channels], from 0 to {white_level}",
        )
        if self.size is None:  # Otherwise the device resizes it, with no rounding.
            image = images.apply_framing(image, framing, as_uint8=white_level == 255)
        return image.astype(np.float32) / white_level


def load_backbone(
    name: str | Path,
    size: int | None = None,
    precision: Precision = "float32",
    is_legacy: bool = False,
) -> Backbone:
    """Loads a pretrained model from Hugging Face or from a local path.

    Args:
      name: a path, or a repository such as `facebook/dinov2-small` with an optional `@REVISION`.
      size: the side length to resize images to, without cropping, or the maximum number of tokens
        per text. If None, the model's default preprocessing is used.
      precision: the precision of a transformer's large matrix products.
      is_legacy: whether to ignore the settings that release 0.3 ignored, to restore its runs.

    Returns:
      The backbone, with its weights loaded.

    Raises:
      UserError: if the model is unavailable or unsupported, or `size` is out of range.
    """
    files = ModelFiles(str(name), is_legacy)
    model = read_model(files, size)
    require(
        model.tokenizer or 32 <= model.size <= 1024, f"pixels must be from 32 to 1,024, not {size}"
    )
    backbone = Backbone(
        files.pinned_name, size, compute_digest(files.compute_content_hashes()), precision
    )
    vars(backbone)["model"] = model
    return backbone


def replace_backbone_fields(backbone: Backbone, **fields: Any) -> Backbone:
    """Returns `dataclasses.replace(backbone, **fields)`, reusing the loaded `model`."""
    new_backbone = dataclasses.replace(backbone, **fields)
    vars(new_backbone)["model"] = backbone.model
    return new_backbone


def normalise_images(
    images: Array, side: int, mean: Sequence[float], deviation: Sequence[float]
) -> Array:
    """Resizes greyscale or RGB `images` `[B, H, W, C]` bilinearly, and standardises each channel.

    Pixel values must be in [0, 1]. The result is `[B, side, side, 3]`.
    """
    resized_images = jax.image.resize(
        images, (len(images), side, side, images.shape[-1]), "bilinear"
    )
    return (resized_images - jnp.array(mean)) / jnp.array(deviation)
