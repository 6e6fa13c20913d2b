"""The state of an order-free deployment, whose scaling and vocabulary grow with its tasks.

Each task is summarised in the scaling, categories and words of its own rows, so nothing depends on
the tasks before it. Summaries are then converted to the scaling and vocabulary of all rows so far,
and joined. No row is kept.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from continual_jax.data.columns import Column
from continual_jax.data.inputs import Inputs
from continual_jax.data.split import Split
from continual_jax.examples import task_key
from continual_jax.learners.base import Learner, State
from continual_jax.learners.order_free import ColumnMap
from continual_jax.models.trained import Model, to_tuples
from continual_jax.network import Network
from continual_jax.runs import checkpoints
from continual_jax.stream import pool
from htcl_jax.deployments.trainer import DeploymentConfig, Rows, Snapshot


class Statistics(NamedTuple):
    """A number of rows, and each raw input's mean, variance and number of non-zeros, each `[D]`."""

    row_count: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    nonzero_count: np.ndarray


class Summary(NamedTuple):
    """A learner's `state` for some tasks, with the `inputs` that it is expressed in."""

    inputs: Inputs
    statistics: Statistics
    state: State


class SummaryTrainer:
    """A `Trainer` for an order-free learner that has `convert`.

    Args:
      config: the deployment's settings.
      inputs: the first task's inputs. Only their shape and their columns' kinds are used.
    """

    def __init__(self, config: DeploymentConfig, inputs: Inputs) -> None:
        self._config = config
        self.network, self.method = config.build_method(inputs)
        self._summaries: list[Summary] = []
        self._learners: dict[Hashable, tuple[Network, Learner]] = {}

    def learn(self, task: int, rows: Rows, validation: Rows | None) -> Split:
        inputs = self.network.inputs.refit_encoding(rows.features)
        encoded = self._config.encode_rows(inputs, rows, task)
        new = self._summarise_task(inputs, encoded, task)
        # Summaries with equal vocabularies are joined at once, so numeric inputs keep just one.
        vocabulary = _get_vocabulary(new.inputs)
        summaries = {_get_vocabulary(summary.inputs): summary for summary in self._summaries}
        if vocabulary in summaries:
            new = self._join_summaries([summaries[vocabulary], new], drops_rare_values=False)
        summaries[vocabulary] = new
        self._summaries = [summaries[key] for key in sorted(summaries)]
        return encoded

    def make_model(self) -> Model:
        inputs, _, state = self._join_summaries(self._summaries, drops_rare_values=True)
        network, learner = self._get_learner(inputs)
        return Model(dataclasses.replace(network, inputs=inputs), state, learner.predict)

    def make_snapshot(self) -> Snapshot:
        arrays = {
            f"summary{i}": checkpoints.flatten_tree(s[1:]) for i, s in enumerate(self._summaries)
        }
        return Snapshot({"summaries": [s.inputs._asdict() for s in self._summaries]}, arrays)

    def restore(self, snapshot: Snapshot) -> None:
        for index, fields in enumerate(snapshot.metadata["summaries"]):
            inputs = Inputs(**to_tuples(fields))
            shapes = jax.eval_shape(self._get_learner(inputs)[1].init, jax.random.key(0))
            template = Statistics(*np.zeros(4)), shapes
            parts = checkpoints.unflatten_tree(template, snapshot.arrays[f"summary{index}"])
            self._summaries.append(Summary(inputs, *parts))

    def _summarise_task(self, inputs: Inputs, rows: Split, task: int) -> Summary:
        """Returns the summary of the unscaled `rows`, which `inputs` has encoded."""
        # As in a sweep, bytes with no axis of channels are scaled as one input.
        is_one_input = rows.x.dtype == np.uint8 and len(inputs.shape) < 3
        values = rows.x.reshape(-1, 1 if is_one_input else inputs.shape[-1])
        deviations = values - values[0].astype(
            float
        )  # A constant input then has exactly no variance.
        moments = values[0] + deviations.mean(axis=0), deviations.var(axis=0)
        statistics = Statistics(np.array(len(values)), *moments, np.count_nonzero(values, axis=0))
        inputs = self._fit_scaling(inputs._replace(dtype="float32"), statistics)
        learner, key = self._get_learner(inputs)[1], jax.random.key(self._config.seed)
        examples = pool({task: inputs.store(*rows)}, [task], True)
        state = learner.init(task_key(key, "init"))
        state, _ = jax.jit(learner.learn)(state, examples, task_key(key, "train", [task]))
        return Summary(inputs, statistics, state)

    def _get_learner(self, inputs: Inputs) -> tuple[Network, Learner]:
        """Returns the network and learner that inputs of one layout share, with their programs."""
        layout = inputs.shape, np.asarray(inputs.measured).tobytes()
        if layout not in self._learners:
            network, method = self._config.build_method(inputs)
            self._learners[layout] = network, method.learner
        return self._learners[layout]

    def _fit_scaling(self, inputs: Inputs, statistics: Statistics) -> Inputs:
        """Returns `inputs` standardised on the host, so that a new scaling needs no new program."""
        deviation = np.sqrt(statistics.variance)
        varies = np.logical_and(inputs.measured, deviation > 1e-12 * np.abs(statistics.mean))
        is_centred = self.method.settings.get("power", 1) == 1  # A power needs the true zero.
        origin = statistics.mean * inputs.measured * is_centred
        unit = np.where(varies, deviation, 1.0)
        return inputs._replace(origin=tuple(origin.tolist()), unit=tuple(unit.tolist()))

    def _join_summaries(self, summaries: Sequence[Summary], drops_rare_values: bool) -> Summary:
        inputs = _pool_encodings(summaries, drops_rare_values)
        indices, gains = zip(*(_match_inputs(s.inputs, inputs) for s in summaries), strict=True)
        statistics = _pool_statistics([s.statistics for s in summaries], indices, gains)
        inputs = self._fit_scaling(inputs, statistics)
        learner, joined = self._get_learner(inputs)[1], None
        assert learner.convert and learner.join
        for summary, index, gain in zip(summaries, indices, gains, strict=True):
            source = self._get_learner(summary.inputs)[0]
            columns = _map_columns(summary.inputs, inputs, index, gain)
            state = jax.jit(learner.convert, static_argnums=1)(summary.state, source, columns)
            joined = state if joined is None else jax.jit(learner.join)(joined, state)
        assert joined is not None
        return Summary(inputs, statistics, joined)


def _get_vocabulary(inputs: Inputs) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(Column(*column).values) for column in inputs.encoding)


def _pool_encodings(summaries: Sequence[Summary], drops_rare_values: bool) -> Inputs:
    """Returns inputs with every summary's values. `drops_rare_values` prunes as a sweep does."""
    inputs, columns = summaries[0].inputs, []
    counts = np.array([summary.statistics.row_count for summary in summaries])
    for index in range(len(inputs.encoding)):
        versions = [Column(*summary.inputs.encoding[index]) for summary in summaries]
        if versions[0].kind == "number":
            median = np.average([column.weights[0] for column in versions], weights=counts)
            marks = max(column.values for column in versions)
            columns.append(versions[0]._replace(values=marks, weights=(float(median),)))
        elif drops_rare_values:
            frequencies = [
                pd.Series(s.statistics.nonzero_count[_get_slices(s.inputs)[index]], column.values)
                for s, column in zip(summaries, versions, strict=True)
            ]
            total = pd.concat(frequencies).groupby(level=0).sum()
            columns.append(versions[0].with_counts(total, counts.sum(), min(2, total.max())))
        else:
            columns.append(versions[0])
    return inputs.with_encoding(columns)


def _get_slices(inputs: Inputs) -> list[slice]:
    """Returns the range of inputs that each encoded column has."""
    widths = [len(Column(*column).measured) for column in inputs.encoding]
    return [slice(end - width, end) for width, end in zip(widths, np.cumsum(widths), strict=True)]


def _match_inputs(source: Inputs, target: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Returns each target input's index in `source`, and its factor, which is zero if absent."""
    width = sum(span.stop - span.start for span in _get_slices(target)) or len(source.unit)
    if not source.encoding:
        return np.arange(width), np.ones(width)
    index, gain = np.zeros(width, int), np.zeros(width)
    ranges = zip(_get_slices(source), _get_slices(target), strict=True)
    for (source_span, target_span), old_fields, new_fields in zip(
        ranges, source.encoding, target.encoding, strict=True
    ):
        source_column, target_column = Column(*old_fields), Column(*new_fields)
        target_indices = np.arange(source_span.stop - source_span.start)
        if target_column.kind != "number":
            target_indices = target_column.find_values(source_column.values)
        # Of two spellings that share an input, the one that is spelled as it is comes last.
        rows = np.flatnonzero(target_indices >= 0)
        if target_column.kind == "category":
            rows = rows[
                np.argsort(np.isin(source_column.values, target_column.values)[rows], kind="stable")
            ]
        index[target_span][target_indices[rows]] = source_span.start + rows
        gain[target_span][target_indices[rows]] = 1
        if target_column.kind == "text":
            gain[target_span] *= target_column.weights
    return index, gain


def _pool_statistics(
    parts: Sequence[Statistics], indices: Sequence[np.ndarray], gains: Sequence[np.ndarray]
) -> Statistics:
    counts = np.array([part.row_count for part in parts])
    means, variances, nonzero_counts = np.stack(
        [
            np.array(part[1:])[:, i] * (g > 0)
            for part, i, g in zip(parts, indices, gains, strict=True)
        ],
        axis=1,
    )
    mean = means[0] + np.average(means - means[0], 0, counts)
    variance = np.average(variances + np.square(means - mean), 0, counts)
    return Statistics(np.array(counts.sum()), mean, variance, nonzero_counts.sum(axis=0))


def _map_columns(source: Inputs, target: Inputs, index: np.ndarray, gain: np.ndarray) -> ColumnMap:
    """Returns the map between the flattened stored inputs, from one between the raw last axes."""
    origin, unit = np.array(source.origin)[index], np.array(source.unit)[index]
    offset = (gain * origin - target.origin) / target.unit
    gain, offset = (
        np.broadcast_to(a, target.shape).ravel() for a in (gain * unit / target.unit, offset)
    )
    index = index if source.encoding else np.arange(gain.size)
    return ColumnMap(*map(jax.numpy.asarray, (index, gain, offset)))
