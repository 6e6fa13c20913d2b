"""Count sketches and coded sensitivities, which estimate an error without the original network."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from casper_jax import seeded
from casper_jax.codes import coding
from casper_jax.codes.coding import CodedArrays
from casper_jax.codes.sensitivity import KroneckerFactor, Sensitivity, apply_sensitivity

Arrays = Sequence[np.ndarray]

BUCKET_COUNT = 128  # A sketched error has a relative standard deviation of 1 / sqrt(2 × 128) = 6%.


def compute_error(
    arrays: Arrays, other_arrays: Arrays, sensitivities: Sequence[Sensitivity]
) -> float:
    """Returns the sensitivity-weighted distance between two versions of a network's arrays."""
    triples = zip(arrays, other_arrays, sensitivities, strict=True)
    return math.hypot(*(np.linalg.norm(apply_sensitivity(a - b, s)) for a, b, s in triples))


def compute_sketch(arrays: Arrays, sensitivities: Sequence[Sensitivity], seed: int) -> np.ndarray:
    """Returns a count sketch `[BUCKET_COUNT]` of the sensitivity-weighted `arrays`.

    The distance between two sketches with the same `seed` estimates `compute_error`.
    """
    weighted_arrays = [
        apply_sensitivity(a, s).ravel() for a, s in zip(arrays, sensitivities, strict=True)
    ]
    flat_values = np.concatenate([np.zeros(0, np.float32), *weighted_arrays])
    rows = np.pad(flat_values, (0, -len(flat_values) % BUCKET_COUNT)).reshape(-1, BUCKET_COUNT)
    return (rows * _generate_signs(len(rows), seed)).sum(axis=0, dtype=np.float64)


@functools.lru_cache(maxsize=8)
def _generate_signs(row_count: int, seed: int) -> np.ndarray:
    """Returns seeded random signs `[row_count, BUCKET_COUNT]`."""
    return np.where(seeded.uniform((row_count, BUCKET_COUNT), "sketch", seed) < 0, -1, 1).astype(
        np.int8
    )


def make_weight_sensitivity(array: np.ndarray) -> Sensitivity:
    """Returns the sensitivity that measures the relative weight error of `array`.

    The root sum of squares over arrays bounds the relative error of each one and of the network.
    """
    return Sensitivity(np.float32(1 / np.linalg.norm(array.astype(np.float64))))


def encode_sensitivities(sensitivities: Sequence[Sensitivity]) -> CodedArrays:
    """Quantises and compresses `sensitivities`.

    Each is written as log₂ of its gain, then each factor's log₂ scales, directions and boosts.
    """
    arrays, steps = [], []
    for gain, *factors in sensitivities:
        arrays.append(np.log2(gain))
        steps.append(1 / 64)
        for scales, directions, boosts in filter(None, factors):
            arrays += [np.log2(scales), directions, boosts]
            steps += [1 / 4, coding.round_to_three_digits(0.5 / math.sqrt(len(scales))), 1 / 16]
    return coding.encode(arrays, steps)


def decode_sensitivities(coded: CodedArrays) -> list[Sensitivity]:
    """Inverts `encode_sensitivities`. The gain is the only scalar, so it delimits a sensitivity."""
    arrays, sensitivities = coding.decode(coded), []
    for index, log_gain in enumerate(arrays):
        if log_gain.ndim == 0:
            next_arrays = arrays[index + 1 : index + 7]
            parts = (
                (next_arrays[:3], next_arrays[3:]) if next_arrays and next_arrays[0].ndim else ()
            )
            factors = [
                KroneckerFactor(np.exp2(scales), *low_rank_terms)
                for scales, *low_rank_terms in parts
            ]
            sensitivities.append(Sensitivity(np.exp2(log_gain), *factors))
    return sensitivities
