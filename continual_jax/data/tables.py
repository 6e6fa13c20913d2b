"""Loads a user's table, from a file or a DataFrame, with labels or targets and optional tasks."""

import logging
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.data import columns as encoding
from continual_jax.data import delimited
from continual_jax.data.choice import DataChoice
from continual_jax.data.columns import Column, Kind
from continual_jax.data.delimited import normalise_name
from continual_jax.data.labelled import Rows, split_rows, to_storage_dtype
from continual_jax.data.record_numbers import find_record_number_columns, find_repeated_ids
from continual_jax.data.split import Dataset, Split, make_validation_masks
from continual_jax.errors import UserError, require, require_known


class _ColumnRoles(NamedTuple):
    """The header index of the column or columns in each role.

    `forced_inputs` has the columns named by `--keep`. `kinds` has the kinds set by `--text` and
    `--categorical`.
    """

    label: int | None
    target: int | None
    task: int | None
    group: int | None
    inputs: list[int]
    forced_inputs: set[int]
    kinds: dict[int, Kind]

    @property
    def name_columns(self) -> list[int]:
        """The indices of the label and task columns, where present."""
        return [i for i in (self.label, self.task) if i is not None]

    @property
    def numeric_columns(self) -> list[int]:
        """The indices of the input and target columns that may be numeric: those not in `kinds`."""
        return [i for i in (*self.inputs, self.target) if i is not None and i not in self.kinds]


class Table(NamedTuple):
    """A parsed table: `cells` by row number and header index, and the roles of its `columns`."""

    path: Path | str
    cells: pd.DataFrame
    header: Sequence[str]
    columns: _ColumnRoles
    decimal: str

    def describe_row(self, row: Any) -> str:
        """Returns the path and the row number `row`, for error messages."""
        return f"{self.path}, row {row}"


def read_csv(path: Path, choice: DataChoice) -> Table:
    """Reads the CSV file at `path`. Row numbers match those that a spreadsheet displays."""
    sheet = delimited.open_sheet(path, choice.target or choice.label or "label", choice.encoding)
    columns = _assign_column_roles(sheet.header, choice)
    decimal = choice.decimal or delimited.detect_sheet_decimal_mark(sheet, columns.numeric_columns)
    text_columns = [*columns.name_columns, *columns.kinds, *{columns.group} - {None}]
    cells = delimited.read_cells(sheet, text_columns, decimal)  # type: ignore[arg-type]
    return _require_column_names(Table(path, cells, [*sheet.header, ""], columns, decimal))


def read_excel(path: Path, choice: DataChoice) -> Table:
    """Reads the first sheet that has the label or target column, skipping any title rows."""
    try:
        sheets = pd.read_excel(
            path,
            None,
            header=None,
            dtype=object,
            engine="openpyxl",
            keep_default_na=False,
            na_values=[""],
        )
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is not an Excel workbook, or is damaged") from error
    label, candidates = choice.target or choice.label or "label", []
    for name, sheet in sheets.items():
        first_rows = sheet.head(delimited.MAX_TITLE_ROWS).fillna("").astype(str).to_numpy().tolist()
        scored_rows = list(
            zip(delimited.score_header_rows(first_rows, label), first_rows, strict=True)
        )
        candidates += [(*max(scored_rows), name)] if scored_rows else []
    require(candidates, f"{path} is empty")
    (_, _, negated_header_row), header, name = max(candidates, key=lambda sheet: sheet[0][0])
    if sum(score[0] for score, *_ in candidates) > 1:
        logging.getLogger(__name__).warning("note: only the sheet %r of %s is read", name, path)
    cells = (
        sheets[name].iloc[-negated_header_row:].rename(index=lambda row: row + 1).dropna(how="all")
    )
    return _require_column_names(_make_typed_table(path, cells.infer_objects(), header, choice))


def read_parquet(path: Path, choice: DataChoice) -> Table:
    """Reads the Parquet file at `path`."""
    try:
        table = pd.read_parquet(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is not a Parquet file, or is damaged") from error
    return read_frame(table, choice, path)


def read_frame(table: pd.DataFrame, choice: DataChoice, path: Path | str = "the table") -> Table:
    """Converts the DataFrame `table`, numbering rows from 1. `path` names it in error messages."""
    header = list(map(str, table.columns))
    cells = table.set_axis(range(len(header)), axis=1).set_axis(range(1, len(table) + 1))
    return _make_typed_table(path, cells, header, choice)


def _make_typed_table(
    path: Path | str, cells: pd.DataFrame, header: list[str], choice: DataChoice
) -> Table:
    """Returns a `Table` of already typed `cells`, detecting the decimal mark in string cells."""
    columns = _assign_column_roles(header, choice)
    texts = cells[
        [i for i in columns.numeric_columns if not pd.api.types.is_numeric_dtype(cells[i])]
    ]
    texts = texts.astype(object).where(texts.map(lambda cell: isinstance(cell, str)).astype(bool))
    return Table(
        path,
        cells,
        header,
        columns,
        choice.decimal or delimited.detect_decimal_mark(texts, header, path),
    )


def _require_column_names(table: Table) -> Table:
    """Returns `table`, or raises `UserError` if an unnamed column after the first has values."""
    for index, name in list(enumerate(table.header))[1:]:
        if not name.strip() and table.cells[index].notna().any():
            row = table.cells[index].dropna().index[0]
            raise UserError(
                f"{table.describe_row(row)}: cell {index + 1} has no column name above it"
            )
    return table


def _assign_column_roles(header: Sequence[str], choice: DataChoice) -> _ColumnRoles:
    """Resolves the column names in `choice` to indices in `header`, and checks for conflicts."""
    normalised_names = list(map(normalise_name, header))

    def find_column(flag: str, name: str) -> int:
        if normalise_name(name) not in normalised_names:
            require_known(f"--{flag} column", name, [cell.strip() for cell in header if cell])
        require(
            normalised_names.count(normalise_name(name)) == 1,
            f"more than one column is named {name!r}",
        )
        return normalised_names.index(normalise_name(name))

    require(not (choice.label and choice.target), "give --label or --target, not both")
    require_known("--missing", choice.missing, ("refuse", "impute", "drop"))
    target = find_column("target", choice.target) if choice.target else None
    label = None if choice.target else find_column("label", choice.label or "label")
    group = find_column("group", choice.group) if choice.group else None
    ignored_columns = {find_column("ignore", name) for name in choice.ignore}
    has_default_task = "task" in normalised_names and normalised_names.index("task") not in {
        label,
        target,
        group,
        *ignored_columns,
    }
    task = find_column("task", choice.task or "task") if choice.task or has_default_task else None
    require(
        target is None or task is not None, "--target has no classes to make tasks of: give --task"
    )
    roles = {"label": [label], "target": [target], "task": [task], "group": [group]}
    for flag in ("text", "categorical"):
        roles[flag] = [find_column(flag, name) for name in _to_sequence(getattr(choice, flag))]
    roles["ignore"] = [*ignored_columns - {label, target, task, group}]
    flag_by_index = dict[Any, str]()
    for flag, index in ((f, i) for f, indices in roles.items() for i in indices if i is not None):
        other_flag = flag_by_index.setdefault(index, flag)
        require(other_flag == flag, f"--{flag} and --{other_flag} name the same column")
    kinds: dict[Any, Kind] = dict.fromkeys(roles["text"], "text")
    kinds |= dict.fromkeys(roles["categorical"], "category")
    # pandas and R write row names under an empty heading, which pandas reads as `Unnamed: 0`.
    named_columns = [
        i for i, name in enumerate(normalised_names) if name and not name.startswith("unnamed: ")
    ]
    inputs = [i for i in named_columns if i in kinds or i not in flag_by_index]
    forced_inputs = {find_column("keep", name) for name in choice.keep}
    return _ColumnRoles(label, target, task, group, inputs, forced_inputs, kinds)


def _to_sequence(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def to_dataset(
    table: Table,
    choice: DataChoice,
    with_test: bool,
    validation: float,
    raw: bool = False,
    is_legacy: bool = False,
) -> Dataset:
    """Splits the rows of `table`, and encodes them with encoders fitted on training rows only.

    Args:
      table: the parsed table.
      choice: the reading options.
      with_test: whether to include the test set.
      validation: the fraction that `make_stream` will hold out, which is excluded from fitting.
      raw: whether to return each row's text columns unencoded, joined into one entry of
        `Dataset.items`. Their names are then in `Dataset.texts`.
      is_legacy: as for `load_dataset`.
    """
    path, cells, header, roles, decimal = table
    require(len(cells), f"{path} has no rows below its header")
    for index in roles.name_columns:
        _require_consistent_case(path, cells[index], header[index])
    columns = _select_input_columns(table, choice.missing == "impute")
    if not is_legacy:
        table = table._replace(columns=roles._replace(group=_choose_group_column(table, columns)))
        roles = table.columns
    columns_to_check = dict(columns)
    if roles.target is not None:
        columns_to_check[roles.target] = Column(
            header[roles.target].strip(), "number", False, decimal
        )
    if choice.missing == "drop":
        cells = _drop_incomplete_rows(table, columns_to_check)
    for index, column in columns_to_check.items():
        column.check_cells(cells[index], table.describe_row, index in columns)

    # Per-column integer codes are sufficient to detect duplicate rows.
    codes = np.column_stack([_factorise_column(column, cells[i]) for i, column in columns.items()])
    task, group = (None if i is None else cells[i] for i in (roles.task, roles.group))
    labels = task if roles.label is None else cells[roles.label]
    rows = Rows(codes, labels, task, lambda row: table.describe_row(cells.index[row]), group)
    dataset, is_test = split_rows(rows, None, split_test=True)
    train, test = cells[~is_test], cells[is_test]
    fit_rows = train[
        ~np.logical_or(
            *make_validation_masks(dataset.train.y, validation, dataset.groups, with_test)
        )
    ]
    texts = {i: columns.pop(i).name for i in list(columns) if raw and columns[i].kind == "text"}
    fitted_columns = [column.fit(fit_rows[i], is_legacy=is_legacy) for i, column in columns.items()]

    def encode_split(split: Any, part: pd.DataFrame) -> Split:
        x = (
            encoding.encode_columns(fitted_columns, [part[i] for i in columns])
            if fitted_columns
            else part[[]].to_numpy()
        )
        items = np.arange(len(part)) + len(train) * (part is test)
        return Split(np.c_[items, x] if texts else x, split.y)

    dataset = dataset._replace(
        train=encode_split(dataset.train, train),
        test=encode_split(dataset.test, test) if with_test else None,
        columns=tuple(column.name for column in fitted_columns),
        encoding=encoding.select_encoded_columns(fitted_columns),
    )
    if texts:
        items = encoding.join_texts(pd.concat([train, test[: len(test) * with_test]])[list(texts)])
        dataset = dataset._replace(items=items, texts=tuple(texts.values()))
    if roles.target is None:
        return to_storage_dtype(dataset)
    targets = (
        encoding.parse_numbers(part[roles.target], decimal) for part in (fit_rows, train, test)
    )
    return _append_targets(to_storage_dtype(dataset), *(column.to_numpy() for column in targets))


def _select_input_columns(table: Table, impute: bool) -> dict[int, Column]:
    """Returns an unfitted `Column` for each input by header index, omitting record numbers."""
    path, cells, header, roles, decimal = table
    names = {index: header[index].strip() for index in roles.inputs}
    parsed_columns = {
        i: encoding.parse_numbers(cells[i], decimal)
        for i in names
        if i not in {*roles.forced_inputs, *roles.kinds}
    }
    # A column with non-numeric cells is tested as strings, since an id may be any string.
    values = {
        i: cells[i].astype(str) if parsed.hasnans else parsed
        for i, parsed in parsed_columns.items()
    }
    classes = cells.groupby(roles.name_columns, dropna=False).ngroup()
    candidates = pd.DataFrame(values, cells.index).rename(columns=names)
    record_columns = find_record_number_columns(candidates, classes, "give it to --keep")
    names = {index: name for index, name in names.items() if name not in record_columns}
    require(names, f"{path} has no columns left to learn from")
    return {
        i: Column(
            name,
            roles.kinds.get(i) or encoding.infer_kind(name, cells[i], decimal),
            impute,
            decimal,
        )
        for i, name in names.items()
    }


def _choose_group_column(table: Table, inputs: Collection[int]) -> int | None:
    """Returns the index of the `--group` column, or else of the one repeated id not in `inputs`.

    Rows with the same id are correlated, so splitting them would leak training data into the test.
    Returns None if there is neither.
    """
    roles = table.columns
    index_by_name = {table.header[i].strip(): i for i in roles.inputs}
    cells = table.cells[list(index_by_name.values())].set_axis(list(index_by_name), axis=1)
    id_columns = [
        n
        for n in find_repeated_ids(cells)
        if index_by_name[n] not in {*roles.forced_inputs, *roles.kinds}
    ]
    if roles.group is not None:  # An id within one group, such as a visit's, cannot leak.
        group = table.cells[roles.group]
        id_columns = [
            n
            for n in id_columns
            if index_by_name[n] in inputs or group.groupby(cells[n]).nunique().max() > 1
        ]
    if not id_columns:
        return roles.group
    require(
        len(id_columns) == 1 and roles.group is None and index_by_name[id_columns[0]] not in inputs,
        f"the column {id_columns[0]!r} looks like an id, and its values repeat. "
        "Give it to --group to keep its rows on one side of each split, to --categorical or --keep "
        "to learn from it, or to --ignore",
    )
    message = "note: %r repeats, so its rows stay on one side of each split, as with --group"
    logging.getLogger(__name__).warning(message, id_columns[0])
    return index_by_name[id_columns[0]]


def _drop_incomplete_rows(table: Table, columns: dict[int, Column]) -> pd.DataFrame:
    """Returns the rows of `table` with no value missing in `columns`, label, task or group."""
    cells, roles = table.cells, table.columns
    role_columns = {
        i: Column("", "category") for i in (*roles.name_columns, roles.group) if i is not None
    }
    is_incomplete = np.any(
        [c.find_missing(cells[i]) for i, c in (columns | role_columns).items()], axis=0
    )
    require(
        not is_incomplete.all(), f"every row of {table.path} lacks a value: try --missing impute"
    )
    if is_incomplete.any():
        message = "note: %d of %d rows lack a value, so they are left out"
        logging.getLogger(__name__).warning(message, is_incomplete.sum(), len(is_incomplete))
    return cells[~is_incomplete]


def _factorise_column(column: Column, cells: pd.Series) -> np.ndarray:
    """Returns an integer code `[N]` per cell, equal for equal values; numbers are parsed first."""
    values = encoding.parse_numbers(cells, column.decimal) if column.kind == "number" else cells
    return pd.factorize(values)[0]


def _append_targets(dataset: Dataset, fit_targets: np.ndarray, *targets: np.ndarray) -> Dataset:
    """Appends the train and test `targets`, standardised by `fit_targets`, as a last input column.

    `Dataset.finalise_stream` moves that column to `y` after the rows are split into tasks.
    """
    mean, std = float(fit_targets.mean()), float(fit_targets.std())
    require(np.ptp(fit_targets), "the --target column has the same value in every training row")
    train, test = (
        split and Split(np.c_[split.x, (y - mean) / std].astype(np.float32), split.y)
        for split, y in zip((dataset.train, dataset.test), targets, strict=True)
    )
    return dataset._replace(
        train=train,  # type: ignore[arg-type]
        test=test,
        finalise_stream=lambda stream: stream.map(lambda x, _: Split(x[:, :-1], x[:, -1])),
        regression=True,
        target=(mean, std),
    )


def _require_consistent_case(path: Path | str, column: pd.Series, name: str) -> None:
    """Raises `UserError` if two values of `column` differ only in case, except single letters.

    `Cat` and `cat` are more likely a typo than two classes, whereas `A` and `a` are not.
    """
    first_spellings: dict[str, str] = {}
    for row, text in column.dropna().astype(str).str.strip().drop_duplicates().items():
        first_spelling = first_spellings.setdefault(text.casefold(), text)
        require(
            first_spelling == text or len(text) == 1,
            f"{path}, row {row}, column {name.strip()!r}: {text!r} differs from {first_spelling!r} "
            "only in letter case: use one spelling, or names that differ in more than case",
        )
