"""Compresses arrays, either losslessly or quantised to integer multiples of a step size."""

import lzma
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from casper_jax.codes import entropy
from continual_jax.errors import require

Shape = tuple[int, ...]

# No context bits, since neighbouring weights are uncorrelated.
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "dict_size": 4096, "lc": 0, "lp": 0, "pb": 0}]
# No LZMA2 stream begins with these bytes. Only format 3 wrote `_UNCHECKED_ANS`.
_DEFLATE, _UNCHECKED_ANS, _ANS = b"\x03", b"\x04", b"\x05"
_DECODE_ERROR_MESSAGE = "the installed constriction decodes this store wrongly: install version 0.5"
_MAX_LZMA_BYTES = 1 << 20  # LZMA2 compresses only one or two megabytes a second.


class CodedArrays(NamedTuple):
    """Quantised and compressed arrays.

    Attributes:
      shapes: the shape of each array.
      steps: the quantisation step of each array.
      data: the compressed integer multiples of the steps.
    """

    shapes: tuple[Shape, ...]
    steps: tuple[float, ...]
    data: bytes


def get_matrix_shape(shape: Shape) -> tuple[int, int]:
    """Returns `shape` flattened to `(fan_in, fan_out)`. The last axis is the output, as in Flax."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def compress(values: np.ndarray, plane_count: int | None = None) -> bytes:
    """Compresses `values` losslessly, with the smaller of Deflate and LZMA2.

    The bytes are reordered into planes: the lowest byte of every value, then the next, and so on.
    If `plane_count` is not None, only that many planes are written.
    """
    values = np.ravel(values).astype(values.dtype.newbyteorder("<"), copy=False)
    byte_planes = values.view(np.uint8).reshape(-1, values.itemsize).T[:plane_count]
    deflate = zlib.compressobj(wbits=-15, memLevel=9, strategy=zlib.Z_RLE)
    # Each plane ends a block, and so has a Huffman code of its own.
    blocks = [
        deflate.compress(plane.tobytes()) + deflate.flush(zlib.Z_BLOCK) for plane in byte_planes
    ]
    streams = [b"".join([_DEFLATE, *blocks, deflate.flush()])]
    if len(streams[0]) <= _MAX_LZMA_BYTES:
        streams.append(lzma.compress(byte_planes.tobytes(), lzma.FORMAT_RAW, filters=_LZMA_FILTERS))
    return min(streams, key=len)


def compress_file(data: bytes) -> bytes:
    """Returns a Deflate stream of `data` for `decompress`, with string matching to suit text."""
    return _DEFLATE + zlib.compress(data, wbits=-15)


def decompress(data: bytes) -> bytes:
    """Returns the bytes of the Deflate or LZMA2 stream `data`."""
    if data.startswith(_DEFLATE):
        return zlib.decompress(data[1:], wbits=-15)
    return lzma.decompress(data, lzma.FORMAT_RAW, filters=_LZMA_FILTERS)


def decompress_array(data: bytes, dtype: np.dtype, value_count: int) -> np.ndarray:
    """Inverts `compress`, returning `value_count` values of `dtype`. Omitted planes are zero."""
    planes = np.frombuffer(decompress(data), np.uint8).reshape(-1, max(value_count, 1))
    values = np.zeros((value_count, dtype.itemsize), np.uint8)
    values[:, : len(planes)] = planes.T[:value_count]
    return values.view(dtype.newbyteorder("<"))[:, 0].astype(dtype, copy=False)


def round_to_three_digits(value: float) -> float:
    """Rounds `value` to three significant digits, so that it is short in the file's header."""
    return float(f"{value:.3g}")


def pack(multiples: Sequence[np.ndarray], steps: Sequence[float]) -> CodedArrays:
    """Compresses the integer arrays `multiples`, which are in units of `steps`.

    The result uses the smaller of zigzag byte planes and ANS entropy coding.
    """
    arrays = [np.asarray(array).astype("i4") for array in multiples]
    signed_values = np.concatenate([np.zeros(0, "i4"), *map(np.ravel, arrays)])
    zigzag = ((signed_values << 1) ^ (signed_values >> 31)).view("u4")
    streams = [compress(zigzag, plane_count=math.ceil(int(zigzag.max(initial=0)).bit_length() / 8))]
    if entropy.can_encode(arrays):
        require(entropy.passes_self_test(), _DECODE_ERROR_MESSAGE)
        streams.append(_ANS + _compute_checksum(arrays) + entropy.encode(arrays))
    return CodedArrays(
        tuple(map(np.shape, arrays)), tuple(map(float, steps)), min(streams, key=len)
    )


def unpack(coded: CodedArrays) -> list[np.ndarray]:
    """Inverts `pack`, returning the integer arrays."""
    if coded.data.startswith(_UNCHECKED_ANS):
        require(entropy.passes_self_test(), _DECODE_ERROR_MESSAGE)
        return entropy.decode(coded.data[1:], coded.shapes)
    if coded.data.startswith(_ANS):
        arrays = entropy.decode(coded.data[5:], coded.shapes)
        require(_compute_checksum(arrays) == coded.data[1:5], _DECODE_ERROR_MESSAGE)
        return arrays
    sizes = [math.prod(shape) for shape in coded.shapes]
    zigzag = decompress_array(coded.data, np.dtype("i8"), sum(sizes))
    parts = np.split((zigzag >> 1) ^ -(zigzag & 1), np.cumsum(sizes, dtype=int))
    return [part.reshape(shape) for part, shape in zip(parts, coded.shapes, strict=False)]


def _compute_checksum(arrays: Sequence[np.ndarray]) -> bytes:
    """Returns the CRC-32 of the values of `arrays` as little-endian 32-bit integers."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.astype("<i4").tobytes(), checksum)
    return checksum.to_bytes(4, "little")


def encode(arrays: Sequence[np.ndarray], steps: Sequence[float]) -> CodedArrays:
    """Quantises each of `arrays` to the nearest multiples of its step, and compresses them."""
    pairs = zip(arrays, steps, strict=True)
    return pack([np.rint(np.asarray(array, np.float64) / step) for array, step in pairs], steps)


def decode(coded: CodedArrays) -> list[np.ndarray]:
    """Returns the dequantised arrays of `coded`, in float32."""
    pairs = zip(unpack(coded), coded.steps, strict=True)
    return [np.asarray(multiples * step, np.float32) for multiples, step in pairs]
