"""Reads a file of texts or a directory of images, and batches them for a pretrained model."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from casper_jax import seeded
from casper_jax.store.check_inputs import MAX_INPUT_COUNT
from continual_jax.backbones.architectures import Pretrained
from continual_jax.backbones.backbone import Backbone
from continual_jax.data.class_directories import IMAGE_SUFFIX
from continual_jax.data.delimited import read_text
from continual_jax.errors import require
from continual_jax.models.transformer import PADDING_TOKEN_ID

_MAX_TOKEN_COUNT = 30_000  # The total over all inputs, which bounds the time of an addition.
_MIN_INPUT_COUNT, _TOKENS_PER_BATCH, _PATCH_SIZE = 96, 512, 16


def read_inputs(inputs: str | Path | Sequence[Any], model: Pretrained) -> list[np.ndarray]:
    """Returns distinct inputs, shuffled: token ids `[T]`, or pixels `[S, S, 3]` from 0 to 1.

    `inputs` is a file with a text on each line, a directory of images, or a list of either.
    """
    if isinstance(inputs, str | Path):
        path = Path(inputs)
        expected = "a directory of images" if model.framing else "a file with a text on each line"
        require(path.is_dir() if model.framing else path.is_file(), f"{path} is not {expected}")
        if model.framing:
            inputs = sorted(p for p in path.rglob("[!.]*") if IMAGE_SUFFIX.fullmatch(p.suffix))
        else:
            inputs = list(filter(None, map(str.strip, read_text(path, None).splitlines())))
    require(len(inputs), "the inputs have no text or image")
    backbone = Backbone("", None, "")
    vars(backbone)["model"] = model
    items, items_by_bytes, token_count = backbone.items(inputs), dict[bytes, np.ndarray](), 0
    for index in seeded.permutation(len(items), "examples"):
        (x,) = backbone.prepare([items[index]])
        x = np.broadcast_to(x, (*x.shape[:2], 3)) if model.framing else x[x != PADDING_TOKEN_ID]
        if items_by_bytes.setdefault(x.tobytes(), x) is x:
            token_count += _count_tokens(x)
        if len(items_by_bytes) == MAX_INPUT_COUNT or (
            token_count > _MAX_TOKEN_COUNT and len(items_by_bytes) >= _MIN_INPUT_COUNT
        ):
            break
    return list(items_by_bytes.values())


def make_batches(
    items: Sequence[np.ndarray], lengths: Sequence[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields indices into `items` and their batch, padded with copies of its first row.

    A text is padded to the smallest sufficient value of the increasing `lengths`, or truncated to
    the last.
    """
    bucket_indices = np.minimum(np.searchsorted(lengths, list(map(len, items))), len(lengths) - 1)
    for bucket_index in np.unique(bucket_indices).tolist():
        indices, length = np.flatnonzero(bucket_indices == bucket_index), lengths[bucket_index]
        arrays = [
            x
            if x.ndim > 1
            else np.pad(x[:length], (0, max(length - len(x), 0)), constant_values=PADDING_TOKEN_ID)
            for x in map(items.__getitem__, indices.tolist())
        ]
        row_count = max(_TOKENS_PER_BATCH // _count_tokens(arrays[0]), 1)
        for batch_start in range(0, len(indices), row_count):
            batch = arrays[batch_start : batch_start + row_count]
            yield (
                indices[batch_start : batch_start + row_count],
                np.stack(batch + batch[:1] * (row_count - len(batch))),
            )


def choose_lengths(items: Sequence[np.ndarray], max_length: int) -> list[int]:
    """Returns padded lengths for the 75th percentile of `items` and for the longest one.

    Each is a multiple of 8, capped at `max_length`, and needs one compilation.
    """
    lengths = np.quantile(list(map(len, items)), [0.75, 1])
    return sorted({min(8 * math.ceil(length / 8), max_length) for length in lengths})


def _count_tokens(x: np.ndarray) -> int:
    """Returns the number of tokens in a text `[T]`, or of patches in an image `[S, S, 3]`."""
    return len(x) if x.ndim == 1 else (len(x) // _PATCH_SIZE) ** 2
