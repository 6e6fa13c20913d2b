"""Reads CSV files exported by spreadsheets, detecting the separator, decimal mark and header."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import pandas as pd

from continual_jax.errors import UserError, require

_SEPARATORS = ",;\t|"
MAX_TITLE_ROWS = 50
_SAMPLE_CELL_COUNT = 50_000
_THOUSANDS_SEPARATORS = "[ \u00a0\u2009\u202f'’]"  # Spaces and apostrophes; never decimal marks.
_DIGIT_OR_BOOLEAN = re.compile(r"\d|true|false", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
_OTHER_MARK = {".": ",", ",": "."}


class Sheet(NamedTuple):
    """A CSV file's header cells and separator, and the text of the rows below the header.

    `body` starts with one blank line per preceding row, so that row numbers match the file's.
    """

    path: Path
    header: list[str]
    separator: str
    body: str


def open_sheet(path: Path, label: str, encoding: str | None) -> Sheet:
    """Reads the CSV file at `path`, and detects its separator and header row.

    The header is the row among the first `MAX_TITLE_ROWS` that has a cell equal to `label`, or else
    the one with the largest number of non-empty cells.
    """
    lines = io.StringIO(read_text(path, encoding), newline=None).readlines()
    candidates = []
    for separator in _SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows, line_counts = [], []
        with contextlib.suppress(csv.Error):  # An unclosed quote under this separator.
            for cells in itertools.islice(reader, MAX_TITLE_ROWS):
                rows.append(cells)
                line_counts.append(reader.line_num)
        for index, score in enumerate(score_header_rows(rows, label)):
            candidates.append((score, rows[index], separator, index + 1, line_counts[index]))
    require(candidates, f"{path} has a quotation mark that is never closed")
    _, cells, separator, row, header_end_line = max(candidates, key=lambda candidate: candidate[0])
    return Sheet(path, cells, separator, "\n" * row + "".join(lines[header_end_line:]))


def score_header_rows(rows: Sequence[Sequence[str]], label: str) -> list[tuple[bool, int, int]]:
    """Returns a score for each of the first `rows` of a file; the maximum marks the header.

    A score is (has a cell equal to `label`, non-empty cell count, negated row number). The `label`
    cell is ignored in a data row: one that follows a row with at least as many cells, and that has
    a number or repeats another row's cell in the same column.
    """
    non_empty_cells = [
        {(i, normalise_name(cell)) for i, cell in enumerate(cells) if cell.strip()}
        for cells in rows
    ]
    scores = []
    for index, cells in enumerate(non_empty_cells):
        has_label = len(cells) > 1 and any(text == normalise_name(label) for _, text in cells)
        if has_label and any(
            len(earlier_row) >= len(cells) for earlier_row in non_empty_cells[:index]
        ):
            has_repeated_cell = any(cells & other for other in non_empty_cells if other != cells)
            has_label = not has_repeated_cell and not any(
                _NUMBER_PATTERN.fullmatch(text) for _, text in cells
            )
        scores.append((has_label, len(cells), -index - 1))
    return scores


def read_text(path: Path, encoding: str | None) -> str:
    """Returns the text of the file at `path`, decompressing it if it ends in .gz.

    If `encoding` is None, UTF-8, UTF-16 and UTF-32 are detected.

    Raises:
      UserError: if the file is empty, is not text, or cannot be decoded.
    """
    content, hint = path.read_bytes(), "give its --encoding, such as cp1252, shift_jis or utf-16"
    try:
        content = gzip.decompress(content) if path.suffix.lower() == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a gzip file, or is truncated") from error
    try:
        # Only Unicode encodings can be detected reliably from the bytes.
        text = content.decode(encoding or json.detect_encoding(content)).lstrip("\ufeff")
    except LookupError as error:
        raise UserError(f"unknown --encoding {encoding!r}") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding or 'UTF-8'} text: {hint}") from error
    require(text.strip(), f"{path} is empty")
    # NUL and ESC indicate UTF-16 or ISO-2022 text decoded with the wrong encoding.
    require("\0" not in text and "\x1b" not in text, f"{path} is not plain text: {hint}")
    return text


def normalise_name(name: str) -> str:
    """Returns the column name `name`, case-folded and with its whitespace collapsed."""
    return " ".join(name.split()).casefold()


def read_cells(
    sheet: Sheet, text_columns: Sequence[int], decimal: str, max_row_count: int | None = None
) -> pd.DataFrame:
    """Parses the non-blank rows of `sheet`, indexed by their 1-based row number in the file.

    Args:
      sheet: the file to parse.
      text_columns: the indices of the columns to keep as strings.
      decimal: the decimal mark.
      max_row_count: the maximum number of rows to parse, or None for all.

    Returns:
      A DataFrame with integer column labels, and one extra column for a cell beyond the header's.
    """
    try:
        cells = pd.read_csv(
            io.StringIO(sheet.body),
            sep=sheet.separator,
            names=range(len(sheet.header) + 1),
            dtype=dict.fromkeys(text_columns, str),
            decimal=decimal,
            nrows=max_row_count,
            keep_default_na=False,
            na_values=[""],
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        raise UserError(f"{sheet.path}: {str(error).partition('C error: ')[2].strip()}") from error
    cells.index += 1
    return cells.dropna(how="all")


def detect_sheet_decimal_mark(sheet: Sheet, columns: Sequence[int]) -> str:
    """Returns the decimal mark of `columns` in `sheet`, from its first rows if possible."""
    # In a comma-separated file, a cell that contains a comma is quoted.
    comma_indicator = '"' if sheet.separator == "," else ","
    if "." not in sheet.body and comma_indicator not in sheet.body:
        return "."
    sample_row_count = MAX_TITLE_ROWS + _SAMPLE_CELL_COUNT // len(sheet.header)
    sample = read_cells(sheet, range(len(sheet.header)), ".", sample_row_count)[list(columns)]
    if mark := _find_unambiguous_mark(_stack_cells(sample)):
        return mark
    # With "." replaced by "?", only columns that contain neither mark are parsed as numeric.
    dtypes = read_cells(sheet._replace(body=sheet.body.replace(".", "?")), (), ".").dtypes
    non_numeric_columns = [i for i in columns if not pd.api.types.is_numeric_dtype(dtypes[i])]
    cells = (
        read_cells(sheet, non_numeric_columns, ".")[non_numeric_columns]
        if non_numeric_columns
        else sample[[]]
    )
    return detect_decimal_mark(cells, sheet.header, sheet.path, sheet.separator == ";")


def detect_decimal_mark(
    cells: pd.DataFrame, header: Sequence[str], path: Path | str, is_point_ambiguous: bool = False
) -> str:
    """Returns the decimal mark, "." or ",", of the numbers in the string columns `cells`.

    `1,234` is ambiguous unless another number determines the mark. `1.234` is treated as ambiguous
    only in a column that also has integers such as `987`, or if `is_point_ambiguous` is set.
    Otherwise both interpretations give the same column after standardisation.

    Raises:
      UserError: if the mark is ambiguous. The message locates the cell by `path` and `header`.
    """
    texts = _stack_cells(cells)
    if mark := _find_unambiguous_mark(texts):
        return mark
    integer_columns = texts[texts.str.fullmatch(r"[-+]?[1-9]\d{0,2}")].index.get_level_values(1)
    has_ambiguous_point = is_point_ambiguous | texts.index.get_level_values(1).isin(integer_columns)
    is_ambiguous = texts.str.fullmatch(_make_thousands_pattern(",")) | (
        texts.str.fullmatch(_make_thousands_pattern(".")) & has_ambiguous_point
    )
    for (row, column), value in cast(Any, texts[is_ambiguous]).items():
        raise UserError(
            f"{path}, row {row}, column {header[column]!r}: {value} could have a "
            "decimal mark or a thousands mark: give --decimal . or --decimal ,"
        )
    return "."


def _stack_cells(cells: pd.DataFrame) -> pd.Series[str]:
    """Returns the non-null `cells` as stripped strings, indexed by (row, column)."""
    return cells.stack().dropna().astype(str).str.strip().str.replace("−", "-")


def _find_unambiguous_mark(texts: pd.Series[str]) -> str | None:
    """Returns the decimal mark if a number in `texts` has only one interpretation, or else None."""
    texts = texts.drop_duplicates()
    for mark, thousands_mark in _OTHER_MARK.items():
        thousands_pattern = _make_thousands_pattern(thousands_mark)
        integer_pattern = rf"\d*|{thousands_pattern}|\d{{1,3}}({_THOUSANDS_SEPARATORS}\d{{3}})+"
        number_pattern = rf"[-+]?({integer_pattern})\{mark}\d+([eE][-+]?\d+)?"
        if (
            texts.str.fullmatch(number_pattern)
            & ~texts.str.fullmatch(_make_thousands_pattern(mark))
        ).any():
            return mark
    for mark, thousands_mark in _OTHER_MARK.items():
        if texts.str.fullmatch(
            rf"{_make_thousands_pattern(thousands_mark)}\{thousands_mark}\d{{3}}"
        ).any():
            return mark
    return None


def to_numbers(column: pd.Series[str], decimal: str) -> pd.Series[float]:
    """Parses `column` as floats with the mark `decimal`. Unparsable cells become NaN.

    Thousands separators are accepted, and "true" and "false" are read as 1 and 0.
    """
    thousands_mark = _OTHER_MARK[decimal]
    # Parse each distinct string once.
    codes, unique_texts = pd.factorize(column.astype(str), use_na_sentinel=False)
    if not any(_DIGIT_OR_BOOLEAN.search(str(text)) for text in unique_texts):
        return pd.Series(math.nan, column.index)
    text = pd.Series(unique_texts).str.strip().str.lower().replace({"true": "1", "false": "0"})
    text = text.str.replace("−", "-").str.replace(_THOUSANDS_SEPARATORS, thousands_mark, regex=True)
    has_thousands_marks = text.str.fullmatch(
        rf"{_make_thousands_pattern(thousands_mark)}(\{decimal}\d*)?"
    )
    text = text.where(~has_thousands_marks, text.str.replace(thousands_mark, "")).str.replace(
        thousands_mark, "?"
    )
    text = text.str.replace(decimal, ".")
    unique_values = text.where(text.str.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")).astype(
        float
    )
    return unique_values.take(codes).set_axis(column.index)


def _make_thousands_pattern(mark: str) -> str:
    """Returns a regex for an integer with `mark` as its thousands separator, such as `1,234`."""
    return rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+"
