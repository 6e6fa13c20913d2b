"""Class and task names, which are integers or strings."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

Label = int | str

MISSING_MARKERS = ("", "nan", "#n/a")
AMBIGUOUS_MISSING_MARKERS = ("na", "n/a", "null", "none", "?", "-")


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Returns the distinct `labels` in natural order: integers, then `site2` before `Site10`."""
    return sorted(set(labels), key=_get_sort_key)


def format_cell(value: object) -> str:
    """Returns the cell `value` as a stripped string. An integral float is formatted as an int."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return (value.decode() if isinstance(value, bytes) else str(value)).strip()


def _get_sort_key(label: Label) -> tuple[Any, ...]:
    """Returns a case-insensitive sort key that compares runs of digits numerically."""
    if isinstance(label, int):
        return (0, label)
    pieces = re.split("([0-9]{1,18})", label.casefold())
    return (1, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], label)
