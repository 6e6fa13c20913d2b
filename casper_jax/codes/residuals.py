"""Codes an array's difference from its start, minimising the sensitivity-weighted error.

An error E costs tr(Eᵀ A E B), where A and B are the input and output Kronecker factors of the
second moment of the array's gradients. The difference is either quantised directly, or truncated to
low rank in that metric and its factors quantised. Each quantisation error is propagated to the
entries not yet quantised, as in GPTQ (Frantar et al., 2023). Decoding needs neither A nor B.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg

from casper_jax import seeded
from casper_jax.codes import bases, coding, entropy
from casper_jax.codes.coding import CodedArrays, Shape, get_matrix_shape
from casper_jax.codes.sensitivity import SecondMoment
from continual_jax.compression import truncated_svd

_FEEDBACK_BLOCK_SIZE = 1024  # Quantisation errors propagate within blocks of this many rows.
_ROW_BATCH_SIZE = 64
# A step has three digits, so a smaller relative correction is ignored.
_MIN_STEP_CORRECTION, _MAX_STEP_FACTOR = 0.005, 1.2
_MAX_RANK = 64  # Or a quarter of the shorter dimension, if that is larger.
_MAX_SHORT_DIMENSION = 2048  # A larger matrix is not tried at low rank.
_MIN_COMPONENT_ENERGY = 1 / 16  # For each value of a component's factors, in squared steps.


class _Candidate(NamedTuple):
    """A code for one array: integer arrays, the step of each, and the estimated squared error."""

    multiples: list[np.ndarray]
    steps: list[float]
    error: float


class _FeedbackQuantiser:
    """Rounds a matrix's columns to integers with error feedback, in the metric of `moment`."""

    def __init__(self, moment: SecondMoment) -> None:
        # A diagonal metric propagates no error.
        self._feedback, pivots = [], [] if len(moment.rows) else [np.sqrt(moment.diagonal)]
        for block_start in range(
            0, len(moment.diagonal) * bool(len(moment.rows)), _FEEDBACK_BLOCK_SIZE
        ):
            # With A = Lᵀ D L for a unit lower triangular L, the cost is that of L E, row by row.
            cholesky = np.linalg.cholesky(
                moment.to_dense(slice(block_start, block_start + _FEEDBACK_BLOCK_SIZE))[::-1, ::-1]
            )
            cholesky = cholesky[::-1, ::-1].T
            self._feedback.append((cholesky / np.diag(cholesky)[:, None]).astype(np.float32))
            pivots.append(np.diag(cholesky))
        # The RMS weighted error of a unit rounding error, after error feedback.
        self.gain = math.sqrt(np.square(np.concatenate(pivots)).mean())

    def __call__(self, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """Returns `x` `[n, m]` rounded to integers. Entries where `mask` is False are unchanged."""
        x = np.ascontiguousarray(x, np.float32)
        if not self._feedback:
            return np.rint(x) if mask is None else np.where(mask, np.rint(x), x)
        errors = np.zeros_like(x)
        quantised = x.copy()
        for batch_start in range(0, len(x), _ROW_BATCH_SIZE):
            block_index, offset = divmod(batch_start, _FEEDBACK_BLOCK_SIZE)
            feedback = self._feedback[block_index][offset : offset + _ROW_BATCH_SIZE]
            targets = (
                x[batch_start : batch_start + _ROW_BATCH_SIZE]
                + feedback[:, :offset] @ errors[batch_start - offset : batch_start]
            )
            for row, weights in enumerate(feedback, batch_start):
                propagated_error = (
                    weights[offset : offset + row - batch_start] @ errors[batch_start:row]
                )
                nearest = np.rint(targets[row - batch_start] + propagated_error)
                quantised[row] = nearest if mask is None else np.where(mask[row], nearest, x[row])
                errors[row] = x[row] - quantised[row]
        return quantised


class Encoder:
    """Codes one array's `difference` at any noise level, with the factorisations precomputed."""

    def __init__(
        self,
        difference: np.ndarray,
        moments: Sequence[SecondMoment],
        mask: np.ndarray | None = None,
        basis: np.ndarray | None = None,
    ) -> None:
        """Precomputes the factorisations.

        Args:
          difference: the array minus its start.
          moments: the Kronecker factors A and B.
          mask: which entries to code, or None for all. A masked array is never coded at low rank.
          basis: a shared basis `[rank, n]` of the longer axis, or None.
        """
        shape = get_matrix_shape(difference.shape)
        self._is_wide = shape[0] < shape[1]
        # From here on, matrices have the longer axis first.
        long_moment, short_moment = moments[::-1] if self._is_wide else moments
        self._mask = None if mask is None else to_tall_matrix(mask)
        self._matrix = (
            to_tall_matrix(difference) if mask is None else to_tall_matrix(difference) * self._mask
        )
        if basis is not None:
            self._matrix = bases.apply_inverse_transform(basis, self._matrix)
            moment_sqrt = np.concatenate([long_moment.rows, np.diag(np.sqrt(long_moment.diagonal))])
            long_moment = SecondMoment(
                bases.apply_transform(basis, moment_sqrt.T).T, np.zeros(max(shape))
            )
        self._weighted_matrix = short_moment.multiply(long_moment.multiply(self._matrix).T).T
        self._min_step = float(np.abs(self._matrix).max()) / 2**22 + 1e-30
        self._quantise_long = _FeedbackQuantiser(long_moment)
        self._gain = self._quantise_long.gain * math.sqrt(short_moment.trace() / min(shape))
        self._energies = np.zeros(0)
        if mask is None and 1 < min(shape) <= _MAX_SHORT_DIMENSION:
            self._short_cholesky = np.linalg.cholesky(short_moment.to_dense())
            # A small matrix can reach full rank, where its error is below float32's precision.
            dtype = np.float64 if min(shape) <= _MAX_RANK else np.float32
            weighted = long_moment.multiply_by_sqrt(self._matrix.astype(dtype, copy=False))
            weighted = weighted @ self._short_cholesky.astype(weighted.dtype)
            factor = _compute_leading_components(weighted, min(shape))
            self._total_energy = np.square(weighted).sum()
            self._energies = np.square(factor).sum(axis=0)
            self._directions = scipy.linalg.solve_triangular(self._short_cholesky.T, factor)
            self._quantise_short = _FeedbackQuantiser(short_moment)

    def encode(self, noise: float) -> _Candidate:
        """Returns the dense or the low-rank code, whichever has the lower rate-distortion cost.

        Each coded value contributes a weighted RMS error of about `noise` / √12.
        """
        step = coding.round_to_three_digits(max(noise / self._gain, self._min_step))
        noise = step * self._gain
        scaled_matrix = self._matrix / step
        value_count = scaled_matrix.size if self._mask is None else self._mask.sum()

        def compute_cost(candidate: _Candidate) -> float:
            # Each additional bit for a value reduces its error by ln(2) / 6 squared steps.
            error_per_bit = noise**2 * math.log(2) / 6
            return (
                sum(map(entropy.estimate_bits, candidate.multiples))
                + candidate.error / error_per_bit
            )

        dense_candidate = _Candidate(
            [np.rint(scaled_matrix).ravel()], [step], value_count * noise**2 / 12
        )
        low_rank_candidates = [self._encode_low_rank(noise)] if len(self._energies) else []
        if low_rank_candidates and compute_cost(*low_rank_candidates) < compute_cost(
            dense_candidate
        ):  # Error feedback only adds bits.
            return low_rank_candidates[0]
        matrix = self._quantise_long(scaled_matrix, self._mask)
        selection = slice(None) if self._mask is None else self._restore_orientation(self._mask)
        multiples = self._restore_orientation(matrix)[selection].ravel()
        dense_candidate = dense_candidate._replace(
            multiples=[multiples], steps=[self._correct_step(matrix, step)]
        )
        return min([dense_candidate, *low_rank_candidates], key=compute_cost)

    def _correct_step(self, multiples: np.ndarray, step: float) -> float:
        """Returns `step`, rescaled so that the code preserves the projection onto the difference.

        Rounding small values to zero and dropping components both shorten the difference, which
        would undo some of the training.
        """
        target_projection, actual_projection = (
            np.einsum("ij,ij->", self._weighted_matrix, x, dtype=float)
            for x in (self._matrix, multiples)
        )
        correction = target_projection / (actual_projection * step) if actual_projection > 0 else 1
        if abs(correction - 1) < _MIN_STEP_CORRECTION:
            return step
        return coding.round_to_three_digits(step * min(correction, _MAX_STEP_FACTOR))

    def _encode_low_rank(self, noise: float) -> _Candidate:
        """Returns the low-rank code at `noise`: two factors and each component's exponent."""
        values_per_component = sum(self._matrix.shape)
        rank = int(np.sum(self._energies > _MIN_COMPONENT_ENERGY * values_per_component * noise**2))
        error = (
            self._total_energy
            - self._energies[:rank].sum()
            + rank * values_per_component * noise**2 / 12
        )
        # Each component is scaled by a power of two, to balance its factors' rounding errors.
        singular_values = np.sqrt(self._energies[:rank])
        step = coding.round_to_three_digits(noise / self._quantise_long.gain)
        exponents = np.rint(np.log2(singular_values * self._quantise_short.gain / noise))
        short_factor = self._quantise_short(
            self._directions[:, :rank] / singular_values * np.exp2(exponents)
        )
        # The long factor is fitted by least squares to the quantised short factor.
        basis = self._short_cholesky.T @ (short_factor * np.exp2(-exponents) * step)
        long_factor = self._quantise_long(
            self._matrix @ (self._short_cholesky @ np.linalg.pinv(basis).T)
        )
        left, right = (short_factor, long_factor) if self._is_wide else (long_factor, short_factor)
        min_exponent = exponents.min() if rank else 0
        step = self._correct_step(
            long_factor @ (short_factor * np.exp2(min_exponent - exponents)).T,
            step / 2**min_exponent,
        )
        return _Candidate([left.T, right.T, exponents - min_exponent], [step, 1, 1], error)

    def _restore_orientation(self, matrix: np.ndarray) -> np.ndarray:
        """Undoes the transpose of `to_tall_matrix`."""
        return matrix.T if self._is_wide else matrix


class ZeroEncoder:
    """An encoder that codes a zero difference of `shape` at rank zero, leaving only the start."""

    def __init__(self, shape: Shape) -> None:
        self._factors = [np.zeros((0, size)) for size in get_matrix_shape(shape)]

    def encode(self, noise: float) -> _Candidate:
        """Returns the same code at any `noise`."""
        return _Candidate([*self._factors, np.zeros(0)], [1, 1, 1], 0.0)


def fit_start_scale(array: np.ndarray, start: np.ndarray) -> float:
    """Returns the least-squares coefficient of `start` in `array`, which weight decay reduces.

    The fit excludes the leading directions of the learned difference. An error in the coefficient
    would add a multiple of `start` to the difference, which would then have full rank.
    """
    a, s = to_tall_matrix(array), to_tall_matrix(start)

    def fit_scale(a: np.ndarray, s: np.ndarray) -> float:
        return float(np.sum(a * s, dtype=float) / (np.sum(s * s, dtype=float) or 1))

    scale, short_dimension = fit_scale(a, s), a.shape[1]
    if 1 < short_dimension <= _MAX_SHORT_DIMENSION and s.any():
        leading_directions = np.linalg.qr(
            _compute_leading_components(a - np.float32(scale) * s, short_dimension // 2)
        )[0]
        scale = fit_scale(*(x - x @ leading_directions @ leading_directions.T for x in (a, s)))
    return coding.round_to_three_digits(scale)


def _compute_leading_components(matrix: np.ndarray, rank: int) -> np.ndarray:
    """Returns the `truncated_svd` of `matrix` at `rank`, capped at the maximum rank of a code."""
    rank, column_count = min(rank, max(_MAX_RANK, matrix.shape[1] // 4)), matrix.shape[1]
    probe = seeded.uniform((column_count, min(column_count, rank + 8)), "subspace")
    return truncated_svd(matrix, rank, probe)


def to_tall_matrix(array: np.ndarray) -> np.ndarray:
    """Returns `array` flattened to a matrix, transposed if needed to put the longer axis first."""
    matrix = array.reshape(get_matrix_shape(array.shape))
    return matrix.T if len(matrix) < matrix.shape[1] else matrix


def encode(encoders: Sequence[Encoder | ZeroEncoder], noise: float) -> CodedArrays:
    """Returns a network's residual at `noise`, from one encoder for each of its arrays."""
    parts = [part for e in encoders for part in zip(*e.encode(noise)[:2], strict=True)]
    return coding.pack([multiples for multiples, _ in parts], [step for _, step in parts])


def decode(
    residual: CodedArrays,
    shapes: Sequence[Shape],
    masks: Sequence[np.ndarray | None],
    array_bases: Sequence[np.ndarray | None],
) -> Iterator[np.ndarray]:
    """Yields each array's float32 difference. The sums are exact, so all machines agree.

    Args:
      residual: the result of `encode`.
      shapes: the shape of each array.
      masks: for each array, which entries were coded, or None for all.
      array_bases: for each array, its shared basis or None.
    """
    for (parts, step), shape, mask, basis in zip(
        _unpack_residual(residual), shapes, masks, array_bases, strict=True
    ):
        multiples = parts[0].astype(float)
        if len(parts) > 1:
            multiples = np.ldexp(multiples.T, -parts[2]) @ parts[1]
        elif mask is not None:
            multiples, values = np.zeros(shape), multiples
            multiples[mask] = values
        multiples = multiples.reshape(shape)
        if basis is not None:
            matrix = to_tall_matrix(multiples)
            matrix[:] = bases.apply_transform(basis, matrix)
        multiples *= step
        yield multiples.astype(np.float32)


def get_long_factors(residual: CodedArrays, shapes: Sequence[Shape]) -> list[np.ndarray]:
    """Returns each array's longer factor `[rank, n]`, which has no rows if the code is dense."""
    matrix_shapes = map(get_matrix_shape, shapes)
    return [
        parts[row_count < column_count]
        if len(parts) > 1
        else np.zeros((0, max(row_count, column_count)))
        for (parts, _), (row_count, column_count) in zip(
            _unpack_residual(residual), matrix_shapes, strict=True
        )
    ]


def _unpack_residual(residual: CodedArrays) -> Iterator[tuple[list[np.ndarray], float]]:
    """Yields each array's integer arrays (one if dense, three if low-rank) and its step."""
    parts = zip(coding.unpack(residual), residual.steps, strict=True)
    for first_array, step in parts:
        yield [first_array, *(next(parts)[0] for _ in range(2 * (first_array.ndim == 2)))], step
