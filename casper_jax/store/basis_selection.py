"""Decides when a store creates a shared basis, and which basis each network uses."""

from collections.abc import Sequence

import numpy as np

from casper_jax.codes import bases, residuals
from casper_jax.codes.coding import CodedArrays, get_matrix_shape
from casper_jax.store import reading
from casper_jax.store.records import Record, StoreState
from continual_jax.runs.run_directory import compute_digest

_MIN_NETWORK_COUNT = 16
# The mean reduction in the log norm of the differences, over the arrays that have a basis.
_MIN_LOG_GAIN = 0.02


def maybe_add_basis(state: StoreState, entry: Record) -> StoreState:
    """Returns `state`, with a new basis if one would save bytes for networks shaped like `entry`.

    A basis is tried only when the number of such networks is a power of two.
    """
    shapes = entry.tree_spec.shapes
    if not any(
        min(get_matrix_shape(shape)) > 1 for shape in shapes
    ):  # Only a matrix has a low rank.
        return state
    matching_entries = [
        record for record in state.entries.values() if record.tree_spec.shapes == shapes
    ]
    if len(matching_entries).bit_count() > 1:
        return state
    low_rank_entries = [
        record for record in matching_entries if record.code in ("low-rank", "basis")
    ]
    if len(low_rank_entries) < _MIN_NETWORK_COUNT:
        return state
    factors = [_decode_long_factors(state, record) for record in low_rank_entries]
    existing_bases = [
        reading.decode_bases(state, entry._replace(basis=key))
        for key in ("", *_find_compatible_keys(state, entry))
    ]
    basis = bases.propose_basis(factors, existing_bases)
    if basis is None:
        return state
    return state._replace(
        bases={**state.bases, compute_digest(basis.shapes, basis.data.hex()): basis}
    )


def select_basis_key(state: StoreState, entry: Record, differences: Sequence[np.ndarray]) -> str:
    """Returns the key of the basis that most reduces `differences`, or "" if none does enough."""
    gains = {"": _MIN_LOG_GAIN}
    for key in _find_compatible_keys(state, entry):
        pairs = zip(
            reading.decode_bases(state, entry._replace(basis=key)), differences, strict=True
        )
        ratios = [
            np.linalg.norm(x)
            / np.linalg.norm(bases.apply_normalised_inverse(basis, residuals.to_tall_matrix(x)))
            for basis, x in pairs
            if basis is not None and x.any()
        ]
        gains[key] = float(np.log(ratios or 1).mean())
    return max(gains, key=gains.__getitem__)


def _find_compatible_keys(state: StoreState, entry: Record) -> list[str]:
    """Returns the keys of the bases whose dimensions match the arrays of `entry`."""
    long_dimensions = [max(get_matrix_shape(shape)) for shape in entry.tree_spec.shapes]
    return [
        key for key, basis in state.bases.items() if [n for _, n in basis.shapes] == long_dimensions
    ]


def _decode_long_factors(state: StoreState, entry: Record) -> list[np.ndarray]:
    """Returns the long factors of the residual of `entry`, transformed out of any basis."""
    assert isinstance(entry.payload, CodedArrays)
    factors = residuals.get_long_factors(entry.payload, entry.tree_spec.shapes)
    return [
        rows
        if basis is None
        else bases.apply_transform(basis, rows.T).T / bases.compute_mean_gain(basis)
        for rows, basis in zip(factors, reading.decode_bases(state, entry), strict=True)
    ]
