"""Adds networks to a store, each in the smallest code whose error is within its tolerance."""

import dataclasses
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from casper_jax.codes import coding, residuals
from casper_jax.codes.coding import CodedArrays
from casper_jax.store import basis_selection, reading, references, root
from casper_jax.store.records import SEEDED_START, Record, StoreState
from casper_jax.store.sources import EMPTY_RESIDUAL, Source, TaskNetwork, prepare_source
from casper_jax.store.tree_spec import make_leaves_exact

# The fraction of the tolerance available to the residual of a network evicted from the root.
_EVICTED_TOLERANCE_FRACTION = 0.3
_MAX_NOISE_FACTOR, _MAX_TRIAL_COUNT = 4.0, 12
_PROGRESS_PER_NETWORK = 100  # The progress bar's units for one network.
_MAX_CODED_WEIGHT_COUNT = 8_000_000
# A code below this fraction of the float32 size is not compared with the lossless code.
_SMALL_CODE_FRACTION = 1 / 16
_TARGET_ERROR_FRACTION = 0.95  # The search stops once the error reaches this fraction of its limit.


def add_networks(
    state: StoreState, networks: Mapping[str, TaskNetwork], advance_progress: Callable[[int], None]
) -> StoreState:
    """Returns `state` with `networks` added, replacing any entries of the same names.

    The items of `state.entries` with those names are set in place, since a copy would make each
    addition linear in the size of the store. After an error the caller must restore them.
    `advance_progress` receives increments that total `_PROGRESS_PER_NETWORK` for each network.
    """
    initial_state, root_sources = state, {}
    replaced_entries = {name: state.entries[name] for name in networks if name in state.entries}
    for name, network in networks.items():
        state, source = prepare_source(state, name, network)
        if source.sensitivities is None:
            state = basis_selection.maybe_add_basis(state, source.entry)
            state.entries[name] = _encode_record(state, source, 1, advance_progress)
        else:
            root_sources[name] = source
    if root_sources:
        existing_names = [
            name for name in state.entries if name in replaced_entries or name not in networks
        ]
        replaced_entries = state.entries | replaced_entries
        state, rejected_sources = root.add_to_root(state, root_sources)
        for name, source in rejected_sources.items():
            entry = _encode_record(state, source, _EVICTED_TOLERANCE_FRACTION, lambda _: None)
            state = state._replace(entries=state.entries | {name: entry})
        state = state._replace(
            entries={name: state.entries[name] for name in (*existing_names, *networks)}
        )
        advance_progress(_PROGRESS_PER_NETWORK * len(root_sources))
    has_new_parts = (
        state.starts is not initial_state.starts or state.bases is not initial_state.bases
    )
    if replaced_entries or root_sources or has_new_parts:
        return state.record_superseded(replaced_entries).drop_unused_data()
    return state


def _encode_record(
    state: StoreState,
    source: Source,
    tolerance_fraction: float,
    advance_progress: Callable[[int], None],
) -> Record:
    """Returns the record of `source` with the smallest residual within `tolerance_fraction`.

    The record is lossless if no residual meets that fraction of the tolerance, or none is smaller.
    """
    entry, lossy_leaves = source.entry, source.entry.tree_spec.lossy_leaves
    lossy_entry = (
        _search_coarsest_residual(
            state, source, tolerance_fraction * entry.tolerance, advance_progress
        )
        if source.moments
        else None
    )
    if lossy_entry is None:
        advance_progress(_PROGRESS_PER_NETWORK * (not source.moments))
        return _make_exact_record(source)
    assert isinstance(lossy_entry.payload, coding.CodedArrays)
    mask_bytes = sum(len(leaf.zeros or b"") for leaf in lossy_leaves.values())
    code_bytes = len(lossy_entry.payload.data) + mask_bytes
    # A start's bytes count towards its first network, whose total must not exceed the float32 size.
    start = state.starts.get(entry.start)
    is_start_counted = not isinstance(start, CodedArrays) or any(
        e.start == entry.start for e in state.entries.values()
    )
    total_bytes = code_bytes + (0 if is_start_counted else len(getattr(start, "data", b"")))
    raw_bytes = sum(array.nbytes for array in source.arrays)
    if total_bytes > raw_bytes * _SMALL_CODE_FRACTION:
        exact_entry = _make_exact_record(source)
        if (
            code_bytes
            >= sum(len(exact_entry.tree_spec.leaves[index].exact or b"") for index in lossy_leaves)
            or total_bytes > raw_bytes
        ):
            return exact_entry
    return lossy_entry._replace(
        error=min(coding.round_to_three_digits(entry.error + lossy_entry.error), entry.tolerance)
    )


def _make_exact_record(source: Source) -> Record:
    """Returns a lossless record, with leaves relative to a referenced start where smaller."""
    entry, relative_indices = source.entry, []
    values = source.original_leaves or dict(
        zip(entry.tree_spec.lossy_leaves, source.arrays, strict=True)
    )
    leaves = list(make_leaves_exact(entry.tree_spec, values).leaves)
    for index, start in (source.matched_start or {}).items():
        if index in values:
            array = np.asarray(values[index], jnp.dtype(leaves[index].dtype))
            data = coding.compress(references.subtract_bits(array, start))
            if len(data) < len(leaves[index].exact or b""):
                leaves[index] = leaves[index]._replace(exact=data)
                relative_indices.append(index)
    tree_spec = dataclasses.replace(entry.tree_spec, leaves=tuple(leaves))
    start_key = entry.start if relative_indices else SEEDED_START
    return entry._replace(
        tree_spec=tree_spec,
        start=start_key,
        shrinks=(),
        payload=EMPTY_RESIDUAL,
        relative=tuple(relative_indices),
    )


def _search_coarsest_residual(
    state: StoreState, source: Source, max_error: float, advance_progress: Callable[[int], None]
) -> Record | None:
    """Searches for the coarsest residual whose error is at most `max_error`.

    Returns:
      The record with that residual, or None if no trial meets `max_error`.
    """
    entry, matched_start = source.entry, source.matched_start
    starts = (
        reading.compute_scaled_starts(state, entry)
        if matched_start is None
        else reading.select_lossy_starts(entry.tree_spec, matched_start)
    )
    if state.bases:
        differences = list(map(np.subtract, source.arrays, starts, strict=True))
        entry = entry._replace(basis=basis_selection.select_basis_key(state, entry, differences))
    masks_and_bases = entry.tree_spec.nonzero_masks, reading.decode_bases(state, entry)
    encoders = [
        residuals.Encoder(array - start, moments, *mask_and_basis)
        if moments
        else residuals.ZeroEncoder(array.shape)
        for array, start, moments, *mask_and_basis in zip(
            source.arrays, starts, source.moments, *masks_and_bases, strict=True
        )
    ]
    relative_error = max_error if entry.measure in ("weights", "outputs", "each output") else 0.05
    weight_count = sum(array.size for array in source.arrays)
    # Most of a large model's differences are dropped, and add less error than rounding would.
    noise = relative_error * math.sqrt(12 / min(weight_count, _MAX_CODED_WEIGHT_COUNT))
    best_entry = None
    passing_noise = 0.0
    failing_noise = math.inf
    remaining_progress = _PROGRESS_PER_NETWORK
    for _ in range(_MAX_TRIAL_COUNT):
        advance_progress(increment := remaining_progress // 4)
        remaining_progress -= increment
        residual = residuals.encode(encoders, noise)
        decoded_differences = residuals.decode(residual, entry.tree_spec.shapes, *masks_and_bases)
        error = source.error_fn(reading.add_differences(entry, starts, decoded_differences))
        if error <= max_error:
            best_entry, passing_noise = entry._replace(payload=residual, error=error), noise
        else:
            failing_noise = noise
        if (
            _TARGET_ERROR_FRACTION * max_error <= error <= max_error
            or passing_noise >= _TARGET_ERROR_FRACTION**2 * failing_noise
        ):
            break
        noise = _propose_noise(noise, error / max_error, passing_noise, failing_noise)
    advance_progress(remaining_progress)
    return best_entry


def _propose_noise(
    noise: float, error_ratio: float, passing_noise: float, failing_noise: float
) -> float:
    """Returns the next noise level to try, assuming that the error is proportional to the noise.

    Args:
      noise: the level of the last trial.
      error_ratio: the error of that trial divided by its limit.
      passing_noise: the last level that met the limit, or 0.
      failing_noise: the last level that exceeded it, or infinity.
    """
    estimate = (
        noise
        * (1 + _TARGET_ERROR_FRACTION)
        / 2
        / (max(error_ratio, 1e-9) if error_ratio < math.inf else _MAX_NOISE_FACTOR)
    )
    if passing_noise and failing_noise < math.inf:
        margin = (failing_noise / passing_noise) ** 0.25
        return min(max(estimate, passing_noise * margin), failing_noise / margin)
    # The error plateaus once every value rounds to zero, so each change has a minimum factor.
    min_change, max_change = (
        (1.1, _MAX_NOISE_FACTOR) if passing_noise else (1 / 1.1, _MAX_NOISE_FACTOR**-2)
    )
    return sorted([noise * min_change, estimate, noise * max_change])[1]
