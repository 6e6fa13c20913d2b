"""Distinguishes a table's record-number columns from its measurements.

Records are often numbered class by class, so their numbers leak the label.
"""

import logging
import re
from typing import Any

import numpy as np
import pandas as pd

from continual_jax.errors import require

_ID_NAME = re.compile(r"(.* )?(row|record|user|sample|patient)?(id|uuid|guid)|id .*")
_ROW_NUMBER_NAME = re.compile(
    r"(row )?(index|idx|key|serial|record|row)|level 0|(.* )?(no|nr|num|number|#)"
)
_SUBJECT_NAME = re.compile(
    r"(patient|subject|participant|person|user|customer|client|speaker|student|animal)"
    r"( ?(id|no|nr|num|number|#|code|name))?"
)
_TIME_NAME = re.compile(
    r"\b(\w*(time|stamp)|date|t|ts|at|epoch|unix|(year|month|week|day|hour|minute|second)s?)\b"
)
_MIN_EXPECTED_TIES = 15  # A measurement then has so few ties with probability below 0.001.


def find_record_number_columns(table: pd.DataFrame, labels: Any, remedy: str) -> list[Any]:
    """Returns the names of the columns of `table` that number its records, and logs each.

    Args:
      table: the candidate input columns, with `N` rows.
      labels: the class of each row, `[N]`.
      remedy: the instruction for keeping a column as an input, for messages.

    Raises:
      UserError: if a column could be either a record number or a measurement, and leaks `labels`.

    >>> table = pd.DataFrame({"n": [4, 3, 2, 1], "mass": [0.1, 0.5, 0.7, 2.0]})
    >>> find_record_number_columns(table, ["a", "a", "b", "b"], "rename it")
    ['n']
    """
    is_first_occurrence = ~table.duplicated().to_numpy()  # Duplicate rows repeat a number.
    classes, record_columns = pd.factorize(np.asarray(labels))[0][is_first_occurrence], []
    for name, column in table.items():
        cells, words = column[is_first_occurrence], _normalise_words(str(name))
        codes, uniques = pd.factorize(cells, use_na_sentinel=False)
        unique_cells = pd.Series(uniques)  # Parse each distinct value once.
        values = pd.to_numeric(unique_cells, errors="coerce").to_numpy(float, na_value=np.nan)[
            codes
        ]
        all_integers = (np.abs(values) < 2.0**64).all() and (values % 1 == 0).all()
        # Past 2⁵³, distinct numbers may have been rounded to the same float.
        unique_count = (
            len(cells) if all_integers and np.abs(values).min() > 2**53 else unique_cells.count()
        )
        if unique_count < min(max(len(cells), 3), 12):  # Low cardinality: categorical.
            continue
        is_unique = unique_count >= 0.9 * len(cells)
        has_row_number_name = (
            is_unique
            and _ROW_NUMBER_NAME.fullmatch(words)
            and (all_integers or np.isnan(values).all())
        )
        if has_row_number_name or (unique_count >= len(cells) / 10 and _ID_NAME.fullmatch(words)):
            record_columns.append(name)
            continue
        if not all_integers or np.ptp(values) == 0:
            continue
        is_counter = _is_counter(values)
        if _TIME_NAME.search(words):
            is_ambiguous = (
                is_counter and values.min() in (0, 1) and np.ptp(values) == len(values) - 1
            )
        elif is_counter and not _could_be_unix_times(values):
            record_columns.append(name)
            continue
        else:
            is_ambiguous = is_counter or (is_unique and _correlates_with_row_order(values, classes))
        require(
            not (is_ambiguous and _leaks_labels(values, classes)),
            f"the column {name!r} follows the order of the rows, and so gives the label away. "
            f"If it numbers the records, leave it out; if it is a measurement, {remedy}",
        )
    for name in record_columns:
        logging.getLogger(__name__).warning(
            "note: %r only numbers the records, so it is left out; to learn from it, %s",
            name,
            remedy,
        )
    return record_columns


def find_repeated_ids(table: pd.DataFrame) -> list[Any]:
    """Returns the columns of `table` with id-like names whose values recur in distinct rows.

    >>> find_repeated_ids(pd.DataFrame({"patient": [1, 1, 2], "id": [1, 2, 3]}))
    ['patient']
    """
    names = [
        n
        for n in table
        if _ID_NAME.fullmatch(w := _normalise_words(str(n))) or _SUBJECT_NAME.fullmatch(w)
    ]
    rows = table.drop_duplicates() if names else table
    return [name for name in names if 1 < rows[name].nunique() < rows[name].count()]


def _normalise_words(name: str) -> str:
    """Returns the words of `name`, in any case style, as lower case separated by spaces."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _is_counter(values: np.ndarray) -> bool:
    """Returns whether the integer `values` look like a row counter, in any order and with any gaps.

    Measurements of the same density would often tie. A counter that restarts, as in concatenated
    files, also has ties, but changes by one from row to row.
    """
    gaps = np.diff(np.unique(values))
    tie_count = len(values) - 1 - len(gaps)
    step = np.gcd.reduce(np.minimum(gaps, 2**62).astype(int))
    if not tie_count and (gaps == 1).all():
        return True
    expected_ties = len(values) * float(step) / (2 * np.median(gaps))
    has_consecutive_runs = len(gaps) > 31 and (np.abs(np.diff(values)) == 1).mean() > 0.9
    return bool(has_consecutive_runs or expected_ties >= max(_MIN_EXPECTED_TIES, 10 * tie_count))


def _could_be_unix_times(values: np.ndarray) -> bool:
    """Returns whether `values` are Unix times from 2008 to 2039, in s, ms, µs or ns."""
    return any(
        1.2e9 < values.min() / 1000.0**k <= values.max() / 1000.0**k < 2.2e9 for k in range(4)
    )


def _correlates_with_row_order(values: np.ndarray, classes: np.ndarray) -> bool:
    """Returns whether `values` have a high rank correlation with row order within `classes`."""
    table = pd.DataFrame({"value": values, "row": np.arange(len(values))})
    ranks = table.groupby(classes).rank()
    value_ranks, row_ranks = (ranks - ranks.groupby(classes).transform("mean")).to_numpy().T
    min_correlation = min(0.5 + 3 / np.sqrt(len(values)), 0.99)
    return bool(abs(value_ranks @ row_ranks) > min_correlation * (row_ranks @ row_ranks))


def _leaks_labels(values: np.ndarray, classes: np.ndarray) -> bool:
    """Returns whether rows adjacent in `values` order match in class 3σ more than by chance."""
    is_same_class = np.diff(classes[np.argsort(values, kind="stable")]) == 0
    chance_rate = np.square(np.bincount(classes) / len(classes)).sum()
    return bool(
        is_same_class.mean()
        > chance_rate + 3 * np.sqrt(chance_rate * (1 - chance_rate) / len(is_same_class))
    )
