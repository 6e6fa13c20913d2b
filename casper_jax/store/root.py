"""Refits the root hypernetwork to new and replayed networks, and checks the error of each."""

import functools
import itertools
import math
from collections.abc import Mapping

import jax
import numpy as np

from casper_jax import algorithm, seeded
from casper_jax.codes import coding, sensitivity, sketches
from casper_jax.codes.sensitivity import KroneckerFactor, Sensitivity, compute_rms_gain
from casper_jax.hypernetworks import end_to_end, network, rearrange
from casper_jax.hypernetworks.network import Root, Weights
from casper_jax.store import reading
from casper_jax.store.reading import Arrays, Reader
from casper_jax.store.records import ERROR_SAFETY_FACTORS, Record, RootPayload, StoreState
from casper_jax.store.sources import Source, compute_rms

# The fraction of its tolerance above which a network is evicted. Its residual can use the rest.
_ROOT_TOLERANCE_FRACTION = 0.65
_REFERENCE_TOLERANCE = 0.2
_TARGET_RMS = 0.12  # The output RMS at which a hypernetwork converges fastest.


def add_to_root(
    state: StoreState, new_sources: Mapping[str, Source]
) -> tuple[StoreState, dict[str, Source]]:
    """Refits the root to `new_sources` and to the networks that it already generates.

    The refit is discarded if it diverges or, with residuals enabled, if it adds no network or
    evicts too many.

    Returns:
      The new state, and the sources that the root does not generate accurately enough, which
      need a residual.
    """
    existing_payloads = {
        name: payload for name, payload in state.root_payloads.items() if name not in new_sources
    }
    used_slots = {payload.slot for payload in existing_payloads.values()}
    free_slots = (slot for slot in itertools.count() if slot not in used_slots)
    sources = {
        name: _assign_slot(state, source, next(free_slots)) for name, source in new_sources.items()
    }
    old_reader = Reader(state if existing_payloads else state._replace(root=None))
    sources |= {
        name: _make_replay_source(state.entries[name], old_reader.decode_arrays(name))
        for name in existing_payloads
    }
    entries = state.entries | {name: source.entry for name, source in sources.items()}
    refitted_state = _refit_root(
        old_reader.root, state._replace(entries=entries), sources, list(existing_payloads)
    )
    if refitted_state is None:
        return state, dict(new_sources)
    new_reader = Reader(refitted_state)
    for name in sources:
        error = estimate_error_from_sketch(
            refitted_state, entries[name], arrays := new_reader.decode_arrays(name)
        )
        if name in new_sources:
            error = np.maximum(
                error,
                ERROR_SAFETY_FACTORS[entries[name].measure] * new_sources[name].error_fn(arrays),
            )
        entries[name] = entries[name]._replace(
            error=coding.round_to_three_digits(np.nan_to_num(error, nan=1e30))
        )
    failed_names = [
        n for n in sources if entries[n].error > _ROOT_TOLERANCE_FRACTION * entries[n].tolerance
    ]
    added_count = len(new_sources.keys() - failed_names)
    evicted_count = len(existing_payloads.keys() & failed_names)
    # A new level adds capacity, so it may evict more networks.
    eviction_allowance = len(existing_payloads) // 4 if refitted_state.levels > state.levels else 0
    if not state.settings.residuals:
        return refitted_state._replace(entries=entries), {}
    if added_count and evicted_count < added_count + eviction_allowance:
        return refitted_state._replace(entries=entries), {
            name: sources[name] for name in failed_names
        }
    return state, dict(new_sources)


def estimate_error_from_sketch(state: StoreState, entry: Record, arrays: Arrays) -> float:
    """Returns a conservative estimate of the error of `arrays`, from the sketch in `entry`."""
    assert isinstance(entry.payload, RootPayload)
    sensitivities = sketches.decode_sensitivities(entry.payload.sensitivities)
    sketch = sketches.compute_sketch(arrays, sensitivities, state.settings.seed)
    distance = np.linalg.norm(sketch - coding.decode(entry.payload.sketch)[0])
    return ERROR_SAFETY_FACTORS[entry.measure] * float(distance)


def _assign_slot(state: StoreState, source: Source, slot: int) -> Source:
    """Returns `source` with a `RootPayload` for `slot`, and its sensitivities as quantised."""
    settings, entry, arrays = state.settings, source.entry, source.arrays
    coded_sensitivities = sketches.encode_sensitivities(source.sensitivities or ())
    sensitivities = sketches.decode_sensitivities(coded_sensitivities)
    orders = [
        rearrange.compute_node_order(
            arrays[layer.incoming], settings.arrangement, slot, settings.fan_out
        )
        for layer in (
            reading.get_hidden_layers(entry.tree_spec) if settings.arrangement != "none" else ()
        )
    ]
    differences = [
        a - b for a, b in zip(arrays, reading.compute_scaled_starts(state, entry), strict=True)
    ]
    sketch = sketches.compute_sketch(arrays, sensitivities, settings.seed)
    step = coding.round_to_three_digits(entry.tolerance / ERROR_SAFETY_FACTORS[entry.measure] / 100)
    coded_fields = (
        coding.pack(orders, [1] * len(orders)),
        coded_sensitivities,
        coding.encode([sketch], [step]),
    )
    payload = RootPayload(slot, _compute_scales(differences, sensitivities), *coded_fields)
    return source._replace(entry=entry._replace(payload=payload), sensitivities=sensitivities)


def _make_replay_source(entry: Record, arrays: Arrays) -> Source:
    """Returns a `Source` for a stored network, whose regenerated `arrays` replace the original."""
    assert isinstance(entry.payload, RootPayload)
    sensitivities = sketches.decode_sensitivities(entry.payload.sensitivities)
    safety_factor = ERROR_SAFETY_FACTORS[entry.measure]
    moments = list(map(sensitivity.to_moments, entry.tree_spec.shapes, sensitivities, strict=True))
    return Source(
        entry,
        arrays,
        lambda a: safety_factor * sketches.compute_error(arrays, a, sensitivities),
        sensitivities,
        moments,
    )


def _compute_scales(differences: Arrays, sensitivities: list[Sensitivity]) -> tuple[float, ...]:
    """Returns a scale for each array, normalised so that the scaled arrays have `_TARGET_RMS`.

    It is proportional to the geometric mean of the array's RMS and its inverse sensitivity.
    """
    pairs = list(zip(differences, sensitivities, strict=True))
    inverse_gains = [
        1 / compute_rms_gain(difference.shape, sensitivity) for difference, sensitivity in pairs
    ]
    # The lower bound prevents a scale of zero for an array that equals its start.
    rms_values = [
        max(compute_rms(d), 1e-6 * inverse_gain)
        for d, inverse_gain in zip(differences, inverse_gains, strict=True)
    ]
    scales = np.sqrt(np.multiply(rms_values, inverse_gains))
    weight_counts = [difference.size for difference in differences]
    overall_rms = math.sqrt(
        np.dot(weight_counts, np.square(rms_values / scales)) / max(sum(weight_counts), 1)
    )
    return tuple(
        coding.round_to_three_digits(scale * overall_rms / _TARGET_RMS) for scale in scales
    )


def _refit_root(
    old_root: Root, state: StoreState, sources: Mapping[str, Source], existing_names: list[str]
) -> StoreState | None:
    """Returns `state` with a root fitted to new and replayed networks, or None on divergence."""
    settings, payloads = state.settings, state.root_payloads
    order = seeded.permutation(len(existing_names), "replay", settings.seed, len(state.entries))
    replayed_names = [
        existing_names[index] for index in order[: round(settings.replay * len(existing_names))]
    ]
    targets = {
        name: _make_target(state, payloads[name], source) for name, source in sources.items()
    }
    end_to_end_fit = functools.partial(end_to_end.fit, subtrees=settings.subtrees)
    root = algorithm.learn(
        old_root,
        arriving={
            payloads[name].slot: targets[name][0] for name in sources.keys() - existing_names
        },
        earlier={
            payloads[name].slot: sources[name].entry.tree_spec.shapes for name in replayed_names
        },
        sensitivities={payloads[name].slot: targets[name][1] for name in sources},
        steps=settings.steps,
        lr=settings.lr,
        fit=end_to_end_fit if settings.fit == "through" else algorithm.fit_levelwise,
    )
    differences = jax.tree.map(np.subtract, root.weights, network.get_initial_weights(root.net))
    if not all(np.isfinite(difference).all() for difference in differences):
        return None
    max_magnitudes = [max(float(np.abs(difference).max()), 1e-12) for difference in differences]
    steps = [
        coding.round_to_three_digits(value / 2 ** (settings.bits - 1)) for value in max_magnitudes
    ]
    return state._replace(levels=root.net.level, root=coding.encode(differences, steps))


def _make_target(
    state: StoreState, payload: RootPayload, source: Source
) -> tuple[Weights, list[Sensitivity]]:
    """Returns the arrays that the root should generate for `source`, and their sensitivities.

    Each array has its start subtracted, and is then rescaled and permuted.
    """
    entry = source.entry
    # Errors are weighted by the fraction of the tolerance that they use.
    loss_weight = _REFERENCE_TOLERANCE / entry.tolerance * ERROR_SAFETY_FACTORS[entry.measure]
    arrays, sensitivities = [], []
    parts = (
        source.arrays,
        reading.compute_scaled_starts(state, entry),
        payload.scales,
        source.sensitivities or (),
    )
    array_orders = reading.decode_orders(entry.tree_spec, payload)
    for array, scaled_start, scale, (gain, *factors), orders in zip(
        *parts, array_orders, strict=True
    ):
        arrays.append(rearrange.permute_array((array - scaled_start) / scale, *orders))
        factors = [
            _permute_factor(factor, order) for factor, order in zip(factors, orders, strict=True)
        ]
        sensitivities.append(Sensitivity(np.float32(gain * scale * loss_weight), *factors))
    return arrays, sensitivities


def _permute_factor(
    factor: KroneckerFactor | None, order: np.ndarray | None
) -> KroneckerFactor | None:
    """Returns `factor` with its axis permuted by `order`. None is the identity for either."""
    if factor is None or order is None:
        return factor
    return KroneckerFactor(factor.scales[order], factor.directions[order], factor.boosts)
