"""Validates a caller's network, and computes the data that coding and later checks need."""

import dataclasses
import fnmatch
import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from casper_jax import seeded
from casper_jax.codes import coding, residuals, sensitivity, sketches
from casper_jax.codes.sensitivity import SecondMoment, Sensitivity
from casper_jax.store import measures, reading, references
from casper_jax.store.check_inputs import select_distinct_inputs
from casper_jax.store.reading import Arrays
from casper_jax.store.records import ERROR_SAFETY_FACTORS, SEEDED_START, Measure, Record, StoreState
from casper_jax.store.settings import require_tolerance
from casper_jax.store.tree_spec import (
    TreeSpec,
    combine_tree,
    make_leaves_exact,
    match_leaves,
    partition_tree,
)
from continual_jax.errors import UserError, require, require_positive
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import AnyArray, Params, PyTree

MIN_INPUT_COUNT = 32
_PRETRAINED_TOLERANCES: dict[Measure, float] = measures.DEFAULT_TOLERANCES | {"outputs": 0.05}
_MIN_SPARSITY, _EMBEDDING_TOLERANCE_FRACTION = 0.01, 0.6
_MAX_ROOT_WEIGHT_COUNT = 5_000_000
EMPTY_RESIDUAL = coding.pack([], [])


@dataclasses.dataclass(frozen=True)
class TaskNetwork:
    """A network to store. With only `params`, it is stored losslessly.

    Attributes:
      params: any pytree of arrays and numbers. Only float arrays are coded lossily.
      apply: `apply(params, inputs)` returns float outputs, with a row for each input.
      inputs: a batch of typical inputs. A third of the distinct ones is held out for the check.
      start: the weights that it was trained from, if other networks share them. They are stored
        once, and later networks of these shapes use them automatically. For a path or a name on
        Hugging Face, the store has only the name and a hash, and reads the weights at each `get`.
      tolerance: the maximum relative error, of the outputs if they are available and otherwise of
        the weights. It overrides the store's tolerance.
      classifier: whether the outputs are logits of which only the argmax matters. Without a
        tolerance, the store then preserves the decisions, in far fewer bytes than the outputs.
      metric: `metric(params)` returns a number to minimise, such as a validation loss. It replaces
        the store's error measure, and may increase by `tolerance`.
      exact: patterns such as `*/batch_stats/*`, of the paths of leaves to store losslessly.
      metadata: any JSON-serialisable value.
      files: the bytes of associated files, such as a model card, by relative path.
      outputs: the check of a supported architecture, set by `load_pretrained` instead of `apply`.

    >>> from casper_jax import Cascade
    >>> store = Cascade()
    >>> store.add_many({"ramp": TaskNetwork(np.linspace(-1, 1, 500), tolerance=0.1)})
    >>> store.describe()[0].code
    'rounded'
    """

    params: Params
    apply: measures.ApplyFn | None = None
    inputs: PyTree = None
    start: Params | str | Path = None
    tolerance: float | None = None
    classifier: bool = False
    metric: Callable[[Params], float] | None = None
    exact: Sequence[str] = ()
    metadata: Any = None
    files: Mapping[str, bytes] | None = None
    outputs: measures.OutputCheck | None = None


class Source(NamedTuple):
    """The most accurate available version of a network, with the data needed to code it.

    Attributes:
      entry: its record, whose `payload` is not yet final.
      arrays: its lossy leaves.
      error_fn: maps other lossy leaves to their error, in the entry's measure.
      sensitivities: one for each array, or None if the network is not eligible for the root.
      moments: the Kronecker factors of each array. An array with an empty list is coded as its
        start. If `moments` itself is empty, the error cannot be checked.
      original_leaves: the lossy leaves in their original dtypes by index, if they are available.
      matched_start: the start's arrays by leaf index, if it is stored by reference.
    """

    entry: Record
    arrays: Arrays
    error_fn: Callable[[Arrays], float]
    sensitivities: list[Sensitivity] | None
    moments: list[list[SecondMoment]]
    original_leaves: Mapping[int, AnyArray] | None = None
    matched_start: Mapping[int, np.ndarray] | None = None


def prepare_source(state: StoreState, name: str, network: TaskNetwork) -> tuple[StoreState, Source]:
    """Validates `network`, and computes its sensitivities and its start.

    Returns:
      `state` with the network's start added if it is new, and the network as a `Source`.
    """
    label, params, metric = f"network {name!r}", network.params, network.metric
    require(
        (network.apply is None) == (network.inputs is None),
        f"give both apply and inputs for {label}",
    )
    require(
        network.apply or not network.classifier,
        f"a classifier needs apply and inputs, and {label} has neither",
    )
    inputs = np.asarray(network.inputs) if isinstance(network.inputs, list) else network.inputs
    inputs = None if inputs is None else select_distinct_inputs(inputs, label)
    input_count = 0 if inputs is None else len(jax.tree.leaves(inputs)[0])
    old_entry = state.entries.get(name)
    measure, tolerance, is_checkable = _resolve_tolerance(network, state, old_entry, input_count)
    if pretrained_check := network.outputs:
        tolerance = network.tolerance or _PRETRAINED_TOLERANCES[pretrained_check.measure]
        measure, is_checkable = pretrained_check.measure, True
    is_reference = isinstance(network.start, str | Path)
    patterns = (network.exact,) if isinstance(network.exact, str) else tuple(network.exact)
    patterns = patterns or (old_entry.exact if old_entry else ())
    # A pretrained model's few zeros are chance or padding, and would rule out a low rank.
    tree_spec, arrays = partition_tree(
        params, label, patterns, _MIN_SPARSITY * bool(pretrained_check)
    )
    paths = [leaf.path for leaf in tree_spec.leaves]
    for pattern in patterns:
        require(fnmatch.filter(paths, pattern), f"no leaf of {label} matches {pattern!r}")

    samples, apply_check, original_leaves = None, None, jax.tree.leaves(params)
    matched_start = None
    if is_reference:
        reference, weights = references.read_start(network.start)
        matched_start = references.match_start(tree_spec.leaves, weights)
        require(matched_start, f"{network.start} has no array with a path and shape of {label}")
        reference_key = references.digest_start(matched_start)
        state = state._replace(starts=state.starts | {reference_key: reference})
    if network.apply is not None:
        shrunk_arrays = [
            x * np.abs(seeded.uniform(x.shape, "shrink", i)) for i, x in enumerate(arrays)
        ]
        shrunk_params = combine_tree(tree_spec, shrunk_arrays)
        apply_check = measures.ApplyOutputCheck(
            network.apply, inputs, params, measure, label, shrunk_params
        )
    if apply_check and arrays and is_checkable:
        leaves = dict(zip(tree_spec.lossy_leaves, arrays, strict=True))
        samples_by_index = dict(zip(leaves, apply_check.sample_gradients(leaves), strict=True))
        # An array with zero gradient cannot be checked but may matter, so it is stored losslessly.
        unused_indices = [i for i, (left, _) in samples_by_index.items() if not left.any()]
        tree_spec = make_leaves_exact(tree_spec, {i: original_leaves[i] for i in unused_indices})
        arrays = [leaves[index] for index in tree_spec.lossy_leaves]
        samples = [samples_by_index[index] for index in tree_spec.lossy_leaves]
    if network.start is not None and is_checkable and not is_reference:
        state = _embed_start(state, tree_spec, network.start, f"the start of {label}")

    weight_sensitivities, moments = list[Sensitivity](), list[list[SecondMoment]]()
    if pretrained_check:
        tree_spec, arrays, moments = _compute_pretrained_moments(
            pretrained_check, tolerance, tree_spec, arrays, original_leaves, matched_start or {}
        )
    elif is_checkable:
        weight_sensitivities = [sketches.make_weight_sensitivity(array) for array in arrays]
        moments = list(
            map(sensitivity.to_moments, tree_spec.shapes, weight_sensitivities, strict=True)
        )
    if samples:
        moments = [sensitivity.estimate_moments(*pair) for pair in samples]
    root_sensitivities, weight_count = None, sum(array.size for array in arrays)
    if (
        state.settings.steps
        and weight_sensitivities
        and not is_reference
        and 0 < weight_count <= _MAX_ROOT_WEIGHT_COUNT
        and measure in ERROR_SAFETY_FACTORS
    ):
        root_sensitivities = (
            [sensitivity.estimate_sensitivity(*pair) for pair in samples]
            if samples
            else weight_sensitivities
        )
    initial_metric = float(metric(params)) if metric else 0.0
    require(math.isfinite(initial_metric), f"the metric of {label} is not finite")

    def compute_error(other_arrays: Arrays) -> float:
        if metric:
            return float(metric(combine_tree(tree_spec, other_arrays))) - initial_metric
        if output_check := pretrained_check or apply_check:
            return output_check.estimate_error(combine_tree(tree_spec, other_arrays))
        return sketches.compute_error(arrays, other_arrays, weight_sensitivities)

    start_key = reference_key if is_reference else SEEDED_START
    start_scales = (1.0,) * len(arrays)
    if is_checkable and not is_reference:
        start_key, start_scales = _select_start(state, tree_spec, arrays)
    metadata = (
        old_entry.metadata
        if old_entry and network.metadata is None
        else _serialise_metadata(network.metadata, label)
    )
    entry = Record(tree_spec, start_key, start_scales, measure, tolerance, 0.0, EMPTY_RESIDUAL)
    files = (
        old_entry.files
        if old_entry and network.files is None
        else _compress_files(network.files or {})
    )
    entry = entry._replace(exact=patterns, metadata=metadata, files=files)
    lossy_originals = {index: original_leaves[index] for index in tree_spec.lossy_leaves}
    return state, Source(
        entry, arrays, compute_error, root_sensitivities, moments, lossy_originals, matched_start
    )


def _compute_pretrained_moments(
    output_check: measures.OutputCheck,
    tolerance: float,
    tree_spec: TreeSpec,
    arrays: Arrays,
    original_leaves: Sequence[AnyArray],
    matched_start: Mapping[int, np.ndarray],
) -> tuple[TreeSpec, Arrays, list[list[SecondMoment]]]:
    """Returns the spec, lossy arrays and moments of a model of a supported architecture.

    Arrays that do not affect the outputs become lossless. An array that equals its start gets no
    moments. Neither does a token embedding table, if resetting it to its start uses little of
    `tolerance`, since the inputs reach few of its rows.
    """
    leaves = dict(zip(tree_spec.lossy_leaves, arrays, strict=True))
    lossy_leaves = tree_spec.lossy_leaves
    omitted_indices = {
        i
        for i in lossy_leaves
        if i in matched_start and np.array_equal(leaves[i], matched_start[i])
    }
    if embedding_indices := {
        i
        for i in lossy_leaves.keys() & matched_start.keys() - omitted_indices
        if "word_embeddings" in lossy_leaves[i].path
    }:
        reset_arrays = [
            matched_start[index] if index in embedding_indices else leaves[index]
            for index in lossy_leaves
        ]
        if (
            output_check.estimate_error(combine_tree(tree_spec, reset_arrays))
            < _EMBEDDING_TOLERANCE_FRACTION * tolerance
        ):
            omitted_indices |= embedding_indices
    moments = output_check.compute_moments(
        [lossy_leaves[index].path for index in lossy_leaves if index not in omitted_indices]
    )
    unused_indices = [
        i for i in lossy_leaves if i not in omitted_indices and lossy_leaves[i].path not in moments
    ]
    tree_spec = make_leaves_exact(
        tree_spec, {index: original_leaves[index] for index in unused_indices}
    )
    lossy_leaves = tree_spec.lossy_leaves
    return (
        tree_spec,
        [leaves[i] for i in lossy_leaves],
        [moments.get(leaf.path, []) for leaf in lossy_leaves.values()],
    )


def _resolve_tolerance(
    network: TaskNetwork, state: StoreState, old_entry: Record | None, input_count: int
) -> tuple[Measure, float, bool]:
    """Returns the measure and tolerance of `network`, and whether its error can be checked.

    `old_entry` is the record that it replaces, if any, and supplies defaults.
    """
    network_tolerance, measure = network.tolerance, old_entry.measure if old_entry else None
    if network.metric:
        network_tolerance = (
            old_entry.tolerance
            if network_tolerance is None and old_entry and measure == "metric"
            else network_tolerance
        )
        if network_tolerance is None:
            raise UserError("give a tolerance with a metric: the maximum increase of the metric")
        require_positive(tolerance=network_tolerance)
        return "metric", float(network_tolerance), True
    require_tolerance(network_tolerance)
    if (
        network_tolerance is None
        and old_entry
        and old_entry.tolerance
        and measure in ("outputs", "weights")
    ):
        if measure == "outputs" and not input_count:
            return "outputs", old_entry.tolerance, False
        network_tolerance = old_entry.tolerance
    if tolerance := network_tolerance or state.settings.tolerance:
        return (
            "outputs" if input_count else "weights",
            float(tolerance),
            not 0 < input_count < MIN_INPUT_COUNT,
        )
    if not input_count:
        return "weights", 0.0, False
    measure = "decisions" if network.classifier or measure == "decisions" else "each output"
    return measure, measures.DEFAULT_TOLERANCES[measure], input_count >= MIN_INPUT_COUNT


def _serialise_metadata(metadata: Any, label: str) -> str:
    try:
        return json.dumps(metadata)
    except (TypeError, ValueError) as error:
        raise UserError(f"the metadata of {label} is not JSON: {error}") from error


def _compress_files(files: Mapping[str, bytes]) -> tuple[tuple[str, bytes], ...]:
    return tuple((path, coding.compress_file(data)) for path, data in sorted(files.items()))


def _embed_start(
    state: StoreState, tree_spec: TreeSpec, start_params: Params, label: str
) -> StoreState:
    """Returns `state` with a quantised copy of `start_params`, unless it already has that start."""
    leaves = dict(
        zip(
            match_leaves(tree_spec, start_params, label), jax.tree.leaves(start_params), strict=True
        )
    )
    arrays = [np.asarray(leaves[index], np.float32) for index in tree_spec.lossy_leaves]
    require(all(np.isfinite(a).all() for a in arrays), f"{label} has a NaN or infinite weight")
    if not arrays or (key := compute_digest(*arrays)) in state.starts:
        return state
    # Quantising a start loses nothing: its error becomes part of each network's difference.
    steps = [
        coding.round_to_three_digits(max(float(np.abs(array).max()), 1e-12) / 4096)
        for array in arrays
    ]
    return state._replace(starts=state.starts | {key: coding.encode(arrays, steps)})


def _select_start(
    state: StoreState, tree_spec: TreeSpec, arrays: Arrays
) -> tuple[str, tuple[float, ...]]:
    """Returns the key of the start that minimises the estimated bits, and its scale by array."""
    candidates = []
    compatible_keys = [
        key
        for key, start in state.starts.items()
        if getattr(start, "shapes", None) == tree_spec.shapes
    ]
    for key in (SEEDED_START, *compatible_keys):
        pairs = list(zip(arrays, reading.get_start_arrays(state, tree_spec, key), strict=True))
        start_scales = tuple(residuals.fit_start_scale(*pair) for pair in pairs)
        relative_residuals = [
            compute_rms(a - k * s) / compute_rms(a)
            for (a, s), k in zip(pairs, start_scales, strict=True)
        ]
        bits = np.dot([array.size for array in arrays], np.log2(np.add(relative_residuals, 1e-3)))
        candidates.append((bits, key, start_scales))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def compute_rms(array: np.ndarray) -> float:
    """Returns the root mean square of `array`, computed in float64."""
    return math.sqrt(np.mean(np.square(array, dtype=np.float64)))
