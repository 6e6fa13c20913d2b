"""Encodes a table's columns of numbers, categories and text, as fitted on training rows."""

import functools
import logging
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from continual_jax.data.delimited import normalise_name, to_numbers
from continual_jax.data.labels import AMBIGUOUS_MISSING_MARKERS, MISSING_MARKERS, format_cell
from continual_jax.errors import UserError, require

Kind = Literal["number", "category", "text"]
RowFormatter = Callable[[Any], str]  # Points the user to the row with this index.

_MAX_VALUE_COUNT, _MIN_VALUE_LIMIT, _MAX_CELL_COUNT = 2000, 300, 2**25
_TEXT_LENGTH = 4.0  # Typical of a text's vector, which then weighs as 16 standardised numbers.
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"  # These scripts put no spaces between words.
# Nor do Thai, Lao, Burmese and Khmer, whose letters say too little alone, and so count in pairs.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD_WITHOUT_MARKS = rf"[{_IDEOGRAPHS}]|[^\W{_IDEOGRAPHS}]+"
_INTEGER = re.compile(r"^0*(\d+?)(\.0*)?$", re.ASCII)  # 007 and 7.0 are the category 7.
_OTHER_WIDTH = re.compile("[\uff01-\uffee]+")  # Full-width Latin, and half-width kana.
_QUANTITY = r"\W{0,3}\d[\d.,:/ T+-]*\S{0,5}"  # Such as $12, 3.5 kg or 2024-01-31.


class Column(NamedTuple):
    """How one column becomes inputs, in the types that JSON holds.

    Attributes:
      name: its heading.
      kind: a `number` is one input, a `category` is one-hot, and a `text` is sublinear TF-IDF.
      impute: whether a value may be missing. A missing category is a category of its own.
      decimal: the decimal mark of numbers that come as text.
      values: the categories or words that have an input. Any other gives zeros. For a number,
        one entry if it has a second input, which marks the values that were missing.
      weights: each word's inverse document frequency, or a number's median.
      is_legacy: whether a text is read as run directories of format 2 did, which store no value
        for this field. They cut words at combining marks, and normalise a text's vector after
        applying `weights`. Otherwise it is normalised first, by all of its words, so that a
        deployment can convert a summary of such inputs to other weights and words.

    Examples:
      >>> column = Column("colour", "category").fit(pd.Series(["red", "Red", "blue", "blue"]))
      >>> column.encode(pd.Series(["RED", "green"])).tolist()
      [[0.0, 1.0], [0.0, 0.0]]
    """

    name: str
    kind: Kind
    impute: bool = False
    decimal: str = "."
    values: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    is_legacy: bool = True

    @property
    def measured(self) -> list[bool]:
        """For each of its inputs, whether it has a unit and so must be standardised."""
        return [True] * (self.kind == "number") + [False] * len(self.values)

    def find_missing(self, cells: pd.Series) -> np.ndarray:
        """Returns the mask `[N]` of the cells with no value. An empty text is not missing."""
        if self.kind == "text":
            return np.zeros(len(cells), bool)
        return _find_missing(cells) if self.kind == "number" else _read_categories(cells) == ""

    def check_cells(
        self, cells: pd.Series, format_row: RowFormatter, is_input: bool = True
    ) -> None:
        """Raises a `UserError` that names the first cell that cannot be encoded."""
        is_missing = self.find_missing(cells)
        is_invalid = is_missing & (not self.impute)
        if self.kind == "number":
            is_invalid |= ~is_missing & ~np.isfinite(parse_numbers(cells, self.decimal).to_numpy())
        if is_invalid.any():
            row = int(is_invalid.argmax())
            problem = f"{str(cells.iloc[row])!r} is not a number"
            if pd.isna(cells.iloc[row]) is True or self.kind == "category":
                problem = "the value is missing"
            remedy = ", or give --missing drop" * bool(is_missing[row])
            if is_input:
                remedy = (
                    "--missing impute or drop" if is_missing[row] else "the column to --categorical"
                )
                remedy = f", give {remedy}, or leave the column out with --ignore"
            raise UserError(
                f"{format_row(cells.index[row])}, column {self.name!r}: {problem}. "
                f"Correct it{remedy}"
            )

    def fit(self, cells: pd.Series, min_count: int = 2, is_legacy: bool = False) -> Column:
        """Returns this column with the values and weights of the training `cells`.

        Args:
          cells: the column's training cells.
          min_count: the rows that a value needs. A value of one row can only be memorised.
          is_legacy: whether to merge all cases of a category and read text as the field of this
            name says, as is needed to read the data of a run of format 2 again.
        """
        if self.kind == "number":
            values = parse_numbers(cells, self.decimal).to_numpy()
            values = values[~np.isnan(values)]
            require(len(values), f"the column {self.name!r} has no training values: --ignore it")
            indicator = ("missing",) * (len(values) < len(cells))
            return self._replace(values=indicator, weights=(float(np.median(values)),))
        if self.kind == "category":
            counts = pd.Series(_read_categories(cells), dtype=object).map(
                normalise_name if is_legacy else str
            )
            return self.with_counts(counts.value_counts(), len(cells), min_count)
        counts = _split_words(cells, not is_legacy).drop_duplicates()["word"].value_counts()
        return self._replace(is_legacy=is_legacy).with_counts(counts, len(cells), min_count)

    def with_counts(self, counts: pd.Series, row_count: int, min_count: int) -> Column:
        """Returns this column with the most frequent categories or words in `counts`.

        `counts` has the number of rows, out of `row_count`, that contain each value. Spellings of a
        category that differ only in case stay distinct if each has `min_count` rows.
        """
        if self.kind == "category" and min_count > 1:
            folded = counts.index.map(normalise_name)
            is_distinct = (counts >= min_count).groupby(folded).transform("sum").to_numpy() > 1
            if is_distinct.any():
                message = "note: in the column %r, %s differ only in case, and are kept apart"
                spellings = ", ".join(sorted(counts.index[is_distinct])[:6])
                logging.getLogger(__name__).warning(message, self.name, spellings)
            counts = counts.groupby(counts.index.where(is_distinct, folded)).sum()
        value_limit = int(np.clip(_MAX_CELL_COUNT // row_count, _MIN_VALUE_LIMIT, _MAX_VALUE_COUNT))
        counts = counts[counts >= min_count].sort_index()  # Ties go by the alphabet.
        counts = counts.sort_values(ascending=False, kind="stable").iloc[:value_limit].sort_index()
        require(len(counts), f"nothing occurs twice in the column {self.name!r}: --ignore it")
        inverse_frequency = 1 + np.log((1 + row_count) / (1 + counts.to_numpy()))
        if not self.is_legacy:
            inverse_frequency /= np.sqrt(np.average(np.square(inverse_frequency), weights=counts))
        weights = inverse_frequency.round(4).tolist() if self.kind == "text" else ()
        return self._replace(values=tuple(counts.index), weights=tuple(weights))

    def find_values(self, names: Sequence[str] | np.ndarray) -> np.ndarray:
        """Returns the index in `values` of each category or word, or -1 if it has none.

        A category that is not there as it is spelled takes the one that differs only in case.
        """
        codes, distinct = pd.factorize(np.asarray(names, object))
        # A saved column may have a category in another width, or in both.
        values = (
            list(map(_normalise_category, self.values)) if self.kind == "category" else self.values
        )
        indices = {value: index for index, value in reversed(list(enumerate(values)))}
        folded: dict[str, int] = {}
        for value, index in indices.items() if self.kind == "category" else ():
            folded[normalise_name(value)] = -1 if normalise_name(value) in folded else index
        return np.array([indices.get(n, folded.get(normalise_name(n), -1)) for n in distinct], int)[
            codes
        ]

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Returns the inputs `[N, len(measured)]` of cells that have passed `check_cells`."""
        if self.kind == "number":
            values = parse_numbers(cells, self.decimal).to_numpy()
            parts = np.where(is_missing := np.isnan(values), self.weights[0], values), is_missing
            return np.stack(parts[: len(self.measured)], axis=1)
        x = np.zeros((len(cells), len(self.values)))
        if self.kind == "category":
            indices = self.find_values(_read_categories(cells))
            x[np.flatnonzero(indices >= 0), indices[indices >= 0]] = 1
            return x
        counts = _split_words(cells, not self.is_legacy).value_counts(sort=False).reset_index()
        rows, indices = counts["row"].to_numpy(int), self.find_values(counts["word"].to_numpy())
        frequencies = 1 + np.log(counts["count"].to_numpy())
        x[rows[indices >= 0], indices[indices >= 0]] = frequencies[indices >= 0]
        x *= self.weights
        if self.is_legacy:
            lengths = np.linalg.norm(x, axis=1)
        else:
            lengths = np.sqrt(np.bincount(rows, np.square(frequencies), len(x)))
        x *= _TEXT_LENGTH / np.maximum(lengths, 1)[:, None]
        return x


def infer_kind(name: str, cells: pd.Series, decimal: str) -> Kind:
    """Infers a column's kind: number if most cells are numbers, amounts or dates.

    Otherwise it is text if it has many distinct cells of several words, and else a category.
    """
    if pd.api.types.is_numeric_dtype(cells):
        return "number"
    present = cells[~_find_missing(cells)]
    if not len(present) or parse_numbers(present, decimal).notna().mean() >= 0.5:
        return "number"
    distinct = (
        pd.Series(_read_categories(present)).drop_duplicates().map(normalise_name).drop_duplicates()
    )
    if len(distinct) > 12 and distinct.str.upper().str.fullmatch(_QUANTITY).mean() > 0.5:
        return "number"
    if len(distinct) > 20 and len(_split_words(distinct)) >= 4 * len(distinct):
        logging.getLogger(__name__).warning("note: the column %r is taken as text", name)
        return "text"
    require(
        len(distinct) <= max(len(present) / 2, 2),
        f"the column {name!r} has {len(distinct):,} different values in {len(present):,} rows, and "
        "they are not numbers: give it to --ignore, --text or --categorical",
    )
    return "category"


def encode_columns(columns: Sequence[Column], cells: Sequence[pd.Series]) -> np.ndarray:
    """Returns the inputs `[N, D]` of each column's cells, concatenated."""
    return np.hstack(
        [column.encode(column_cells) for column, column_cells in zip(columns, cells, strict=True)]
    )


def join_texts(texts: pd.DataFrame) -> list[str]:
    """Returns each row's texts as one string, with a line for each column."""
    return ["\n".join(row) for row in texts.astype(str).fillna("").to_numpy().tolist()]


def select_encoded_columns(columns: Sequence[Column]) -> tuple[Column, ...]:
    """Returns `columns`, or none if all are numbers without imputation, which need no encoding."""
    return tuple(columns) * any(c.kind != "number" or c.impute for c in columns)


def parse_numbers(cells: pd.Series, decimal: str) -> pd.Series:
    """Returns the cells as floats, with NaN for any that is not a number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells.astype(float)
    values = to_numbers(cells, decimal)
    if cells.dtype == object:  # A spreadsheet's numbers have no decimal mark to read.
        is_numeric = cells.map(lambda cell: isinstance(cell, int | float)).to_numpy(bool)
        values[is_numeric] = cells[is_numeric].astype(float).to_numpy()
    return values


def _find_missing(cells: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(cells):
        return cells.isna().to_numpy()
    codes, distinct = pd.factorize(cells.astype(str))
    marked = [
        text.strip().casefold() in (*MISSING_MARKERS, *AMBIGUOUS_MISSING_MARKERS)
        for text in distinct
    ]
    return np.array([*marked, True])[codes]  # The last is for the code −1, of a cell that is empty.


def _read_categories(cells: pd.Series) -> np.ndarray:
    """Returns each cell's category, whatever its width, spacing and the type it was read as."""
    codes, distinct = pd.factorize(cells)
    texts = (_normalise_category(format_cell(value)) for value in distinct)
    return np.array(
        [*("" if normalise_name(text) in MISSING_MARKERS else text for text in texts), ""], object
    )[codes]


def _normalise_category(text: str) -> str:
    # NFKC on the whole text would also make x² and x2 one category.
    narrow = _OTHER_WIDTH.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return _INTEGER.sub(r"\1", " ".join(unicodedata.normalize("NFC", narrow).split()))


def _split_words(cells: pd.Series, keeps_marks: bool = True) -> pd.DataFrame:
    """Returns a table with a `row` index and a `word` for each word of each cell."""
    texts = cells.astype(str).fillna("").astype(object).str.normalize("NFKC").str.casefold()
    texts = texts.reset_index(drop=True)
    patterns = [_WORD_WITHOUT_MARKS]
    if keeps_marks and not all(map(str.isascii, texts)):
        patterns = _make_word_patterns()
    words = pd.concat([texts.str.findall(pattern).explode().dropna() for pattern in patterns])
    return pd.DataFrame({"row": words.index, "word": words.to_numpy()})


@functools.cache
def _make_word_patterns() -> list[str]:
    """Returns the patterns of words, and of pairs of unspaced letters. `\\w` matches no mark."""
    marks = "".join(c for c in map(chr, range(0x1F000)) if unicodedata.category(c)[0] == "M")
    # The joiners are part of spelling in Persian and in Indic scripts.
    mark, letter = f"[{marks}\u200c\u200d]", rf"[^\W{_IDEOGRAPHS}{_UNSPACED}]"
    unspaced = rf"(?=\w)[{_UNSPACED}]{mark}*"
    return [f"[{_IDEOGRAPHS}]|{letter}(?:{letter}|{mark})*", f"(?=({unspaced}(?:{unspaced})?))"]
