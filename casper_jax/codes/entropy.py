"""Entropy coding of integers concentrated near zero, with asymmetric numeral systems (ANS).

Each row is coded with the best of a fixed family of bell-shaped distributions. Their frequencies
are integers computed with IEEE arithmetic alone, so every machine decodes identically.
"""

import functools
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from constriction import stream

SCALE_COUNT = 64
_TOTAL_FREQUENCY = 1 << 24  # The sum of each distribution's frequencies.
_QUARTER_OCTAVES = (16, 19, 23, 27)
_MIN_ROW_LENGTH = 8  # The rows of an array share a scale if they have fewer values than this.
_SELF_TEST_CHECKSUM = 0xDA0328BE
_SEARCH_RADIUS = 4  # Scales tried below the estimate. Twice as many are tried from it up.


def get_scale(index: int) -> float:
    """Returns the scale of distribution `index`, from 1/32 to 1,728."""
    return _QUARTER_OCTAVES[index % 4] * 2.0 ** (index // 4 - 9)


def get_max_magnitude(index: int) -> int:
    """Returns the largest magnitude that distribution `index` can code."""
    return 4 + math.floor(16 * get_scale(index))


@functools.cache
def compute_frequencies(index: int) -> np.ndarray:
    """Returns the integer frequencies of the values from −m to m, for m = `get_max_magnitude`.

    Distribution `index` is a scaled Student's t with 15 degrees of freedom.
    """
    ratio = np.arange(-get_max_magnitude(index), get_max_magnitude(index) + 1) / get_scale(index)
    weights = 16 / (16 + ratio * ratio)
    for _ in range(3):
        weights = weights * weights
    weights = np.floor(weights * _TOTAL_FREQUENCY).astype(np.int64)
    counts = 1 + weights * (_TOTAL_FREQUENCY - len(weights)) // weights.sum()
    counts[get_max_magnitude(index)] += _TOTAL_FREQUENCY - counts.sum()
    return counts


@functools.cache
def _make_model(index: int | None) -> Any:
    """Returns the entropy model of distribution `index`, or for None a uniform model of indices."""
    counts = (
        np.full(SCALE_COUNT, _TOTAL_FREQUENCY // SCALE_COUNT)
        if index is None
        else compute_frequencies(index)
    )
    # The library gives every value a frequency of one, and divides the rest by these weights.
    return stream.model.Categorical(counts - 1.0, perfect=False)


@functools.cache
def _compute_code_lengths(index: int) -> np.ndarray:
    """Returns the code length in bits of each magnitude under distribution `index`."""
    return np.log2(_TOTAL_FREQUENCY / compute_frequencies(index)[get_max_magnitude(index) :])


_SCALES = np.array([get_scale(index) for index in range(SCALE_COUNT)])
_MAX_MAGNITUDES = np.array([get_max_magnitude(index) for index in range(SCALE_COUNT)])


def estimate_bits(values: np.ndarray) -> float:
    """Estimates the coded size in bits of `values` once rounded, treating each row as Gaussian."""
    mean_squares = np.einsum("...i,...i", values, values, dtype=np.float64) / max(
        values.shape[-1], 1
    )
    return float(values.shape[-1] * np.log2(1 + 2 * math.pi * math.e * mean_squares).sum() / 2)


def can_encode(arrays: Sequence[np.ndarray]) -> bool:
    """Returns whether every value of `arrays` is within the range of the widest distribution."""
    return all(np.abs(array).max(initial=0) <= _MAX_MAGNITUDES[-1] for array in arrays)


def encode(arrays: Sequence[np.ndarray]) -> bytes:
    """Returns the ANS stream of integer `arrays` that `can_encode` accepts, without shapes."""
    coder = stream.stack.AnsCoder()
    for row in reversed([row for array in arrays for row in _iterate_rows(array)]):
        index = _select_distribution(row)
        coder.encode_reverse((row + get_max_magnitude(index)).astype(np.int32), _make_model(index))
        coder.encode_reverse(index, _make_model(None))
    return coder.get_compressed().astype("<u4").tobytes().rstrip(b"\0")


def decode(data: bytes, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    """Inverts `encode`, returning int64 arrays of `shapes`."""
    words = np.frombuffer(data + bytes(-len(data) % 4), "<u4").astype(np.uint32)
    coder, arrays = stream.stack.AnsCoder(words), [np.zeros(shape, np.int64) for shape in shapes]
    for row in (row for array in arrays for row in _iterate_rows(array)):
        index = coder.decode(_make_model(None))
        row[:] = coder.decode(_make_model(index), len(row)) - get_max_magnitude(index)
    return arrays


@functools.cache
def passes_self_test() -> bool:
    """Returns whether the installed coder turns a fixed sample into the stream of version 0.5."""
    rows = [
        np.rint(get_scale(index) * np.arange(-16, 17) / 8).astype(int)
        for index in range(SCALE_COUNT)
    ]
    data = encode(rows)
    is_inverse = np.array_equal(rows, decode(data, [row.shape for row in rows]))
    return is_inverse and zlib.crc32(data) == _SELF_TEST_CHECKSUM


def _iterate_rows(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields views of the parts of `array` that each get a distribution: its rows, or all of it."""
    if array.size:
        yield from (
            array if array.ndim == 2 and array.shape[1] >= _MIN_ROW_LENGTH else [array.reshape(-1)]
        )


def _select_distribution(row: np.ndarray) -> int:
    """Returns the index of the distribution with the shortest code of `row`, by local search."""
    counts = np.bincount(np.abs(row))
    deviation = math.sqrt(counts @ np.square(np.arange(len(counts))) / len(row))
    min_index = int(np.searchsorted(_MAX_MAGNITUDES, len(counts) - 1))
    estimated_index = max(min(int(np.searchsorted(_SCALES, deviation)), SCALE_COUNT - 1), min_index)
    candidates = range(
        max(estimated_index - _SEARCH_RADIUS, min_index),
        min(estimated_index + 2 * _SEARCH_RADIUS, SCALE_COUNT),
    )
    return min(candidates, key=lambda index: counts @ _compute_code_lengths(index)[: len(counts)])
