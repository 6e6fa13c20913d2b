"""Decodes and resizes images of any Pillow mode and bit depth."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from continual_jax.errors import UserError, require

DEFAULT_SIDE = 32
MAX_BYTES = 16 << 30
_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION = 258, 284  # TIFF tags.


class Framing(NamedTuple):
    """The resizing and centre cropping that make an image square.

    Its `repr` can be part of `Backbone.content`, so renaming the class or a field changes hashes.

    Attributes:
      side: the side length of the result, in pixels.
      shorter: the length that the shorter side is resized to before the centre crop. If None, the
        image is resized to the square without cropping.
      resample: the model's resampling filter. If None, it is bilinear, and a JPEG may be decoded
        at reduced resolution.
      rounds: whether the crop offset is rounded, as by torchvision, rather than floored.
      squashes: whether both sides are resized to `shorter`, ignoring the aspect ratio.
    """

    side: int
    shorter: int | None = None
    resample: Image.Resampling | None = None
    rounds: bool = False
    squashes: bool = False

    def __call__(self, image: Image.Image) -> Image.Image:
        """Returns `image` resized and cropped to `side` by `side` pixels."""
        resample = Image.Resampling.BILINEAR if self.resample is None else self.resample
        if self.shorter is None:
            return image.resize((self.side, self.side), resample)
        width, height = (int(self.shorter * n / min(image.size)) for n in image.size)
        if self.squashes:
            width = height = self.shorter
        margins = [(n - self.side) / 2 for n in (width, height)]
        left, top = (round(m) if self.rounds else math.floor(m) for m in margins)
        return image.resize((width, height), resample).crop(
            (left, top, left + self.side, top + self.side)
        )


def allocate(image_count: int, shape: tuple[int, ...], dtype: type = np.uint8) -> np.ndarray:
    """Returns an uninitialised array `[image_count, *shape]`.

    Raises:
      UserError: if it would exceed `MAX_BYTES`.
    """
    require(
        image_count * math.prod(shape) * np.dtype(dtype).itemsize <= MAX_BYTES,
        f"{image_count:,} images of {shape[0]} pixels take over 16 GiB: lower --pixels",
    )
    return np.empty((image_count, *shape), dtype)


def decode(path: Path, framing: Framing) -> np.ndarray:
    """Decodes the image at `path`, applies its EXIF orientation, and then `framing`.

    Returns:
      `[side, side, 3]`: uint8, or float32 if the file has more than 8 bits per channel.

    Raises:
      UserError: if the file cannot be decoded.
    """
    try:
        with Image.open(path) as file:
            if _has_16_bit_colour(file):
                planes = _read_16_bit_colour(path)
            else:
                if framing.resample is None:  # A JPEG decodes faster at a fraction of its size.
                    file.draft(None, (2 * framing.side, 2 * framing.side))
                image = ImageOps.exif_transpose(file)
                if not image.mode.startswith(("I", "F")):
                    return np.asarray(framing(_flatten_transparency(image).convert("RGB")))
                planes = np.asarray(image, np.float32)[None]
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"the image {path} cannot be read: {error}") from error
    return np.broadcast_to(
        apply_framing(np.dstack(list(planes)), framing, False), (framing.side, framing.side, 3)
    )


def get_white_level(path: Path) -> int:
    """Returns the pixel value of white in the file at `path`, which `decode` reads as float32."""
    with Image.open(path) as file:
        return 1 if file.mode == "F" else 65535


def apply_framing(image: np.ndarray, framing: Framing, as_uint8: bool) -> np.ndarray:
    """Applies `framing` to each channel of `image` `[H, W, C]`.

    The result is uint8 if `as_uint8` is set and `image` is not floating point, and otherwise
    unrounded float32.
    """
    planes = np.moveaxis(image, -1, 0).astype(
        np.uint8 if as_uint8 and image.dtype.kind != "f" else np.float32
    )
    return np.dstack([np.asarray(framing(Image.fromarray(plane))) for plane in planes])


def resize_image(image: Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes an 8-bit `image` to uint8 `shape`, `[H, W, 1 or 3]`, on a white background."""
    image = _flatten_transparency(image).convert("L" if shape[2] == 1 else "RGB")
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)


def _flatten_transparency(image: Image.Image) -> Image.Image:
    """Composites `image` onto a white background if it has transparency."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _has_16_bit_colour(file: Any) -> bool:
    """Returns whether `file` has 16-bit colour channels, which Pillow would truncate to 8 bits."""
    if file.mode.startswith(("I", "F")) or not file.tile:
        return False
    if file.format == "PPM":
        return bool(
            file.tile[0].codec_name != "raw" and file.mode == "RGB" and file.tile[0].args[-1] > 255
        )
    if file.format == "TIFF":
        return bool(np.max(file.tag_v2.get(_BITS_PER_SAMPLE, 8)) > 8)
    return file.format == "PNG" and ";16" in file.tile[0].args


def _read_16_bit_colour(path: Path) -> np.ndarray:
    """Returns the 16-bit channels of the image at `path` as float32 `[3, H, W]`.

    Pillow decodes only the high byte. A second pass with the byte order swapped gives the low byte.
    """
    high_and_low_bytes = []
    for swap_byte_order in (False, True):
        with Image.open(path) as file:
            tiles: list[Any] = file.tile
            is_planar = getattr(file, "tag_v2", {}).get(_PLANAR_CONFIGURATION) == 2
            for index, tile in enumerate(tiles):
                layout, *other_args = [tile.args] if isinstance(tile.args, str) else tile.args
                if is_planar or not re.fullmatch("RGB[AX]?;16[BLN]", layout):
                    raise ValueError("save its 16-bit channels as a grey or RGB PNG")
                layout = (
                    layout[:-1] + ("L" if layout[-1] == "B" else "B") if swap_byte_order else layout
                )
                tiles[index] = tile._replace(args=(layout, *other_args) if other_args else layout)
            high_and_low_bytes.append(np.asarray(ImageOps.exif_transpose(file), np.float32))
    planes = np.moveaxis(256 * high_and_low_bytes[0] + high_and_low_bytes[1], -1, 0)
    opacity = planes[3] / 65535 if len(planes) > 3 else np.float32(1)
    return np.asarray(planes[:3] * opacity + 65535 * (1 - opacity))
