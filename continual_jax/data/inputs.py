"""The shape, type and scaling of a dataset's inputs."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.data.choice import DataChoice
from continual_jax.data.columns import Column, encode_columns, infer_kind, select_encoded_columns
from continual_jax.data.delimited import normalise_name
from continual_jax.data.record_numbers import find_record_number_columns
from continual_jax.data.split import Dataset, Split
from continual_jax.errors import UserError, require, require_known

Vector = tuple[float, ...]

_MAX_OFFSET = 2**13  # A column this many ranges from zero has a thousand float32 steps left.
_MAX_EXPONENT = 60  # Past this power of two, squares leave float32's range.
_OUTLIER_DISTANCE = 4  # Standard deviations.


class Inputs(NamedTuple):
    """How raw inputs are stored, and how the model sees them. Vectors run along the last axis.

    Raw inputs are stored as `(x - origin) / unit`, after any `bends`, and the model sees
    `(stored - shift) / scale`.

    Attributes:
      shape: of one stored input.
      dtype: of a stored input.
      shift: the stored inputs' mean.
      scale: their standard deviation.
      columns: their names, for a table.
      sparse: the shape that the model sees, if inputs are stored as in `continual_jax.sparse`.
      origin: empty unless float32 cannot hold some column, such as one of Unix times.
      unit: likewise.
      channels_first: whether raw images are `[C, H, W]`. They are stored as `[H, W, C]`.
      seen: the lowest and highest stored values so far, where tasks arrive one at a time.
      bends: each is `(low, high, slope)`. Values between `low` and `high` stay as they are, and
        the distance of any other from there is multiplied by `slope`.
      encoding: the fields of a `Column` for each of `columns`, unless all are plain numbers.
    """

    shape: tuple[int, ...]
    dtype: str
    shift: Vector = (0.0,)
    scale: Vector = (1.0,)
    columns: tuple[str, ...] = ()
    sparse: tuple[int, ...] = ()
    origin: Vector = ()
    unit: Vector = ()
    channels_first: bool = False
    seen: tuple[Vector, ...] = ()
    bends: tuple[tuple[Vector, Vector, Vector], ...] = ()
    encoding: tuple[tuple[Any, ...], ...] = ()

    @property
    def measured(self) -> list[bool] | bool:
        """Whether each input has a unit. Categories and words have none, and are not scaled."""
        return [unit for column in self.encoding for unit in Column(*column).measured] or True

    def conform(self, x: Any) -> np.ndarray:
        """Returns a caller's raw inputs in stored units, `[N, *shape]`."""
        return self._to_stored_units(self.rows(x))

    def rows(self, x: Any) -> np.ndarray:
        """Returns raw inputs as `[N, *shape]`. A DataFrame's columns are selected by name."""
        x = self._to_table(x)
        if isinstance(x, pd.DataFrame):
            x = self._encode_table(x) if self.encoding else _to_float_array(x)
        x, shape = np.asarray(x), self.shape
        if self.sparse and x.ndim == 3:
            shape = (x.shape[1], 2)  # Any number of entries will do.
        allowed = [shape, shape[:-1] if shape[-1] == 1 else shape]
        if not self.channels_first:  # A flat row would not show which way it was flattened.
            allowed.append((int(np.prod(shape)),))
        if len(shape) == 3 and x.shape[1:] == (shape[2], *shape[:2]) != shape:
            x = np.moveaxis(x, 1, -1)
        require(
            x.ndim and x.shape[1:] in allowed and len(x),
            f"expected inputs [N, {shape}], not {x.shape}",
        )
        require(x.dtype.kind in "biuf", f"inputs must be numbers, not {x.dtype}")
        finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
        require(finite.all(), f"input {finite.argmin()} has a missing or infinite value")
        return x.reshape(-1, *shape)

    def scaled_as(self, found: Inputs) -> Inputs:
        """Returns these inputs with the scaling of `found`. Categories and words stay unscaled."""
        measured = self.measured
        shift, scale = np.where(measured, found.shift, 0.0), np.where(measured, found.scale, 1.0)
        return self._replace(shift=tuple(shift.tolist()), scale=tuple(scale.tolist()))

    def with_encoding(self, columns: Sequence[Column]) -> Inputs:
        """Returns these inputs with the encoded `columns` and their width, if there are any."""
        width = sum(len(column.measured) for column in columns)
        return self._replace(shape=(width,), encoding=tuple(columns)) if columns else self

    def refit_encoding(self, x: Any) -> Inputs:
        """Returns these inputs with every category and word of the raw rows `x`, unweighted."""
        table, columns = self._to_table(x), []
        if self.encoding:
            require(isinstance(table, pd.DataFrame), f"expected a DataFrame with {self.columns}")
        for index, fields in enumerate(self.encoding):
            column = Column(*fields)
            column.check_cells(table.iloc[:, index], "row {}".format)
            column = column.fit(table.iloc[:, index], min_count=1)
            weights = (1.0,) * len(column.values) if column.kind == "text" else column.weights
            columns.append(column._replace(weights=weights))
        return self.with_encoding(columns)

    def warn_of_unknown_values(self, x: Any) -> None:
        """Names each column in which over a tenth of the raw rows `x` have no known value."""
        table = self._to_table(x)
        for index, fields in enumerate(self.encoding if isinstance(table, pd.DataFrame) else ()):
            column = Column(*fields)
            if column.kind != "number":
                unknown_fraction = 1 - column.encode(table.iloc[:, index]).any(axis=1).mean()
                if unknown_fraction > 0.1:
                    message = "note: %.0f%% of these rows have no known value of %r: pass inputs="
                    logging.getLogger(__name__).warning(
                        message, 100 * unknown_fraction, column.name
                    )

    def store(self, x: np.ndarray, y: np.ndarray) -> Split:
        """Returns raw inputs `x` in the stored units and dtype, with their labels `y`."""
        stored = self._to_stored_units(x).astype(self.dtype, copy=False)
        require(
            stored.dtype != np.uint8 or (stored == x).all(),
            "inputs must be bytes, as the first task's were",
        )
        return Split(stored, y)

    def raw(self, x: np.ndarray, y: np.ndarray) -> Split:
        """Inverts `store` for a dataset's examples, as in `stream.map(inputs.raw)`."""
        return Split(x * np.array(self.unit) + self.origin if self.origin else x, y)

    def fitted(self, x: np.ndarray) -> Inputs:
        """Returns these inputs standardised by a first task's raw rows `x`, for `extended`."""
        origin, unit = choose_origin_and_unit(x)
        inputs = self._replace(origin=origin, unit=unit)
        standardised = describe_inputs([inputs.store(x, np.empty(0))])
        inputs = inputs.scaled_as(standardised)
        if self.dtype == "uint8":
            return inputs
        # A column that is all but constant has too small a deviation to scale its exceptions by.
        inputs, values = inputs._extend_range(x), x.reshape(-1, self.shape[-1])
        is_nearly_constant = (values != np.median(values, axis=0)).mean(
            axis=0
        ) < 1 / _OUTLIER_DISTANCE**2
        max_deviation = np.abs(np.subtract(inputs.seen, standardised.shift)).max(axis=0)
        scale = np.maximum(
            standardised.scale, is_nearly_constant * max_deviation / _OUTLIER_DISTANCE
        )
        return inputs.scaled_as(standardised._replace(scale=tuple(scale.tolist())))

    def extended(self, x: np.ndarray) -> Inputs:
        """Returns these inputs adapted to a later task's raw rows `x`.

        Values within the earlier range are stored as before. A column that was constant so far, or
        that now lies far outside its range, is bent at the ends of that range, so that the values
        outside it span about one standard deviation.
        """
        if not self.seen:
            return self
        (low, high) = np.array(self.seen)
        values = self._to_stored_units(x).reshape(-1, self.shape[-1])
        distances = np.abs(values - np.clip(values, low, high))
        max_distance = np.maximum(distances.max(axis=0), np.finfo(float).tiny)
        spread = (
            max_distance * np.sqrt(np.square(distances / max_distance).mean(axis=0)) / self.scale
        )
        needs_bend = np.where(
            low == high,
            max_distance > 2**-50 * np.abs(low) + 1e-300,
            spread > 2 * _OUTLIER_DISTANCE,
        )
        bend = (self.seen[0], self.seen[1], tuple((1 / np.where(needs_bend, spread, 1)).tolist()))
        return self._replace(bends=(*self.bends, *[bend] * bool(needs_bend.any())))._extend_range(x)

    def _to_table(self, x: Any) -> Any:
        """Returns the `columns` of a DataFrame or a list of texts, and anything else as it is."""
        if len(self.encoding) == 1 and np.ndim(x) == 1 and isinstance(next(iter(x), None), str):
            x = pd.DataFrame({self.columns[0]: list(x)})
        return (
            select_columns(x, self.columns) if self.columns and isinstance(x, pd.DataFrame) else x
        )

    def _encode_table(self, table: pd.DataFrame) -> np.ndarray:
        columns = [Column(*c) for c in self.encoding]
        cells = [column_cells for _, column_cells in table.items()]
        for column, column_cells in zip(columns, cells, strict=True):
            column.check_cells(column_cells, "row {}".format)
        return encode_columns(columns, cells)

    def _extend_range(self, x: np.ndarray) -> Inputs:
        """Returns these inputs with `seen` widened to cover the raw rows `x`."""
        values = self._to_stored_units(x).reshape(-1, self.shape[-1])
        values = np.vstack([values.min(axis=0), values.max(axis=0), *self.seen]).astype(float)
        ends = (values.min(axis=0), values.max(axis=0))
        return self._replace(seen=tuple(tuple(end.tolist()) for end in ends))

    def _to_stored_units(self, x: np.ndarray) -> np.ndarray:
        if self.origin:
            x = (x - np.array(self.origin)) / self.unit
        for low, high, slope in self.bends:
            inside = np.clip(x, low, high)
            x = inside + (x - inside) * slope
        return x


def choose_origin_and_unit(x: np.ndarray) -> tuple[Vector, Vector]:
    """Returns what to subtract from each column, and divide it by, so that float32 holds it.

    Both are empty if float32 holds every column as it is.

    >>> choose_origin_and_unit(np.array([[0.5, 1_700_000_000], [2.5, 1_700_000_060]]))
    ((0.0, 1700000000.0), (1.0, 1.0))
    """
    axes = tuple(range(x.ndim - 1))
    low, high = x.min(axes).astype(float), x.max(axes).astype(float)
    half_range = high / 2 - low / 2
    half_range = np.where(
        half_range > 2**-52 * np.abs(low), half_range, 0.5
    )  # Else it is constant, or rounded so.
    origin = np.where(np.abs(low) / (2 * _MAX_OFFSET) > half_range, low, 0)
    exponent = np.frexp(half_range)[1] - 1
    unit = np.ldexp(1.0, np.where(np.abs(exponent) > _MAX_EXPONENT, exponent, 0))
    needs_conversion = origin.any() or (unit != 1).any()
    return (tuple(origin.tolist()), tuple(unit.tolist())) if needs_conversion else ((), ())


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Returns whether one image's `shape` is PyTorch's `[C, H, W]`, and logs a note if so."""
    if len(shape) != 3:
        return False
    first, middle, last = shape
    is_channels_first = (
        first != middle and last not in (1, 3) and (middle == last or first <= 4 < last)
    )
    if is_channels_first:
        logging.getLogger(__name__).warning(
            "note: inputs of shape %s are taken for images with their %d channels first",
            shape,
            first,
        )
    return is_channels_first


def infer_inputs(x: Any, y: Any, choice: DataChoice | None = None) -> Inputs:
    """Returns the shape, dtype and columns of an array or DataFrame `x`, with no scaling.

    A DataFrame's record numbers are detected with the labels `y` and left out, and its columns
    are encoded as `choice` says.
    """
    columns: tuple[str, ...] = ()
    if isinstance(x, pd.DataFrame) and all(isinstance(name, str) for name in x.columns):
        require(np.shape(y) == (len(x),), f"y must have one label for each of {len(x)} inputs")
        choice, remedy = choice or DataChoice(), "pass an array in place of the DataFrame"
        declared_kinds: dict[str, Any] = dict.fromkeys(choice.text, "text")
        declared_kinds |= dict.fromkeys(choice.categorical, "category")
        for name in declared_kinds:
            require_known("column", name, list(x.columns))
        x = x.drop(
            columns=find_record_number_columns(x.drop(columns=list(declared_kinds)), y, remedy)
        )
        columns, impute = tuple(x.columns), choice.missing == "impute"
        kinds = [
            Column(n, declared_kinds.get(n) or infer_kind(n, cells, "."), impute)
            for n, cells in x.items()
        ]
        if fitted := tuple(column.fit(x[column.name]) for column in select_encoded_columns(kinds)):
            return Inputs((), "float32", columns=columns).with_encoding(fitted)
    array = np.asarray(x)
    require(array.ndim >= 2 and array.size, f"expected inputs [N, ...], not {array.shape}")
    shape, dtype = array.shape[1:], "uint8" if array.dtype == np.uint8 else "float32"
    if has_channels_first(shape):
        return Inputs((*shape[1:], shape[0]), dtype, channels_first=True)
    return Inputs(shape, dtype, columns=columns)


def select_columns(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Returns the columns `names`, matched exactly or else regardless of case and spacing."""
    folded = {normalise_name(str(name)): name for name in table.columns}
    matches = [
        name if name in table.columns else folded.get(normalise_name(name)) for name in names
    ]
    missing = [name for name, match in zip(names, matches, strict=True) if match is None]
    require(not missing, f"the inputs lack the columns {missing}")
    return table[matches]


def _to_float_array(table: pd.DataFrame) -> np.ndarray:
    try:
        return table.astype(float).to_numpy()
    except (TypeError, ValueError) as error:
        other = table.select_dtypes(exclude=["number", "bool"]).columns.tolist()
        raise UserError(f"inputs must be numbers, and the columns {other} are not") from error


def describe_dataset_inputs(
    dataset: Dataset, train: Sequence[Split], standardise: bool = True
) -> Inputs:
    """Returns the inputs of `dataset`, standardised by the `train` splits or left in [0, 1]."""
    inputs = describe_inputs(train, None if standardise else dataset.brightest, dataset.sparse)
    return (
        inputs._replace(encoding=dataset.encoding)
        .scaled_as(inputs)
        ._replace(
            columns=dataset.columns,
            origin=dataset.origin,
            unit=dataset.unit,
            channels_first=dataset.channels_first,
        )
    )


def describe_inputs(
    train: Sequence[Split], divisor: float | None = None, sparse: tuple[int, ...] = ()
) -> Inputs:
    """Standardises by the tasks' training data, or just divides by `divisor`.

    `sparse` inputs are not centred: their entries get a root mean square of one.

    >>> inputs = describe_inputs([Split(np.array([[1.0], [5.0]]), np.array([0, 1]))])
    >>> inputs.shift, inputs.scale
    ((3.0,), (2.0,))
    """
    first = train[0].x
    inputs = Inputs(first.shape[1:], first.dtype.name, sparse=sparse)
    if sparse and divisor is None:
        values = np.concatenate([split.x[..., 1] for split in train])
        divisor = np.sqrt(np.square(values[values != 0], dtype=np.float64).mean())
    if divisor is not None:
        return inputs._replace(scale=(float(divisor),))
    # Pixels with no channels are scaled as one, or a corner that is seldom lit would dominate.
    width = 1 if first.dtype == np.uint8 and first.ndim < 4 else first.shape[-1]
    tasks = [split.x.reshape(-1, width) for split in train]
    row_count = sum(map(len, tasks))
    mean = sum(x.sum(axis=0, dtype=np.float64) for x in tasks) / row_count
    deviation = np.sqrt(sum(np.square(x - mean).sum(axis=0) for x in tasks) / row_count)
    # Bytes that are constant here may take any value later. The floor is float32's own step.
    if_constant, floor = 64.0 if first.dtype == np.uint8 else 1.0, 1e-7 * np.abs(mean)
    scale = np.where(deviation > 1e-5 * floor, np.maximum(deviation, floor), if_constant)
    return inputs._replace(shift=tuple(np.ravel(mean).tolist()), scale=tuple(scale.tolist()))
