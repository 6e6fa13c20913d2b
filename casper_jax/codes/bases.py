"""A basis shared by networks: the principal directions of their differences from their starts.

With the directions as the rows of U, a difference D is coded as G⁻¹D, for the transform
G = I + UᵀU. Components along the directions shrink and take fewer bits. The orthogonal components
are still coded, so a basis restricts no network. G acts on the longer axis of an array's matrix.
"""

import math
from collections.abc import Sequence

import numpy as np

from casper_jax.codes import coding, entropy
from casper_jax.codes.coding import CodedArrays

MAX_DIMENSION = 2048
_RANKS = (4, 8, 16, 32)
_MIN_SAVING_FRACTION = 0.03
_GAIN_EXPONENT = 0.5  # A direction's gain is its relative variance to this power.


def apply_transform(basis: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns G `x`, for `basis` `[rank, n]` and `x` `[n, m]`."""
    return x + basis.T @ (basis @ x)


def apply_inverse_transform(basis: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns G⁻¹ `x`, computed with the Woodbury identity."""
    return x - basis.T @ np.linalg.solve(_compute_capacitance_matrix(basis), basis @ x)


def compute_mean_gain(basis: np.ndarray) -> float:
    """Returns det(G)^(1/n), the geometric mean of the factors by which G amplifies an error."""
    return math.exp(np.linalg.slogdet(_compute_capacitance_matrix(basis))[1] / basis.shape[1])


def apply_normalised_inverse(basis: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Returns G⁻¹ `x`, scaled so that rounding it causes the same error as rounding `x`."""
    return apply_inverse_transform(basis, x) * compute_mean_gain(basis)


def propose_basis(
    factors: Sequence[Sequence[np.ndarray]], existing_bases: Sequence[Sequence[np.ndarray | None]]
) -> CodedArrays | None:
    """Fits a basis for each array, if it would save bytes over twice as many similar networks.

    Args:
      factors: for each network and each of its arrays, the rows `[rank, n]` of the longer factor,
        in units of the quantisation step.
      existing_bases: the available alternatives, each with a basis or None for each array.

    Returns:
      The coded bases, or None if they save less than `_MIN_SAVING_FRACTION` of the bits.
    """
    pooled_factors = [np.concatenate(by_network).T for by_network in zip(*factors, strict=True)]
    current_bits = min(
        sum(
            entropy.estimate_bits((x if u is None else apply_normalised_inverse(u, x)).T)
            for u, x in zip(candidate, pooled_factors, strict=True)
        )
        for candidate in existing_bases
    )
    arrays, factor_bits, basis_bits = zip(
        *map(_select_basis, zip(*factors, strict=True)), strict=True
    )
    if sum(factor_bits) + sum(basis_bits) / 2 >= (
        1 - _MIN_SAVING_FRACTION
    ) * current_bits or not any(map(len, arrays)):
        return None
    return coding.pack(arrays, [_get_step_size(array.shape[1]) for array in arrays])


def _select_basis(factors: Sequence[np.ndarray]) -> tuple[np.ndarray, float, float]:
    """Selects the rank of one array's basis by two-fold cross-validation over the networks.

    Returns:
      The basis, the estimated bits of `factors` in it, and the estimated bits of the basis.
    """
    halves = [np.concatenate(factors[half::2]) for half in (0, 1)]
    rows, dimension = np.concatenate(halves), halves[0].shape[1]
    bits_by_rank = {0: (entropy.estimate_bits(rows), 0.0)}
    for rank in _RANKS if dimension <= MAX_DIMENSION else ():
        if 2 * rank <= min(dimension, *map(len, halves)):
            half_bases = [_fit_basis(half, rank) for half in halves]
            factor_bits = sum(
                entropy.estimate_bits(
                    apply_normalised_inverse(_get_step_size(dimension) * basis, held_out_rows.T).T
                )
                for basis, held_out_rows in zip(half_bases, halves[::-1], strict=True)
            )
            bits_by_rank[rank] = factor_bits, entropy.estimate_bits(half_bases[0])
    rank = min(bits_by_rank, key=lambda rank: bits_by_rank[rank][0] + bits_by_rank[rank][1] / 2)
    return _fit_basis(rows, rank) if rank else rows[:0], *bits_by_rank[rank]


def _fit_basis(rows: np.ndarray, rank: int) -> np.ndarray:
    """Returns a basis `[rank, n]` for `rows` `[N, n]`, in units of `_get_step_size`.

    Rows of small magnitude get less weight, since they have fewer bits to save.
    """
    rows = rows / np.sqrt(1 + np.square(rows).mean(axis=1, keepdims=True))
    _, singular_values, directions = np.linalg.svd(rows, full_matrices=False)
    residual_variance = (
        np.square(singular_values[rank:]).sum() / (rows.shape[1] - rank)
        + 1e-6 * singular_values[0] ** 2
    )
    gains = (
        np.maximum(np.square(singular_values[:rank]) / (residual_variance or 1), 1)
        ** _GAIN_EXPONENT
    )
    return np.rint(directions[:rank] * np.sqrt(gains - 1)[:, None] / _get_step_size(rows.shape[1]))


def _get_step_size(dimension: int) -> float:
    """Returns a basis's quantisation step: a power of two, so that products with it are exact."""
    return 2.0 ** -math.floor(math.log2(dimension) / 2)


def _compute_capacitance_matrix(basis: np.ndarray) -> np.ndarray:
    """Returns I + UUᵀ `[rank, rank]` for U = `basis`, the small matrix of the Woodbury identity."""
    return np.eye(len(basis)) + basis @ basis.T
