"""Converts labelled rows from any file format to class ids and a deterministic test split."""

import logging
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from continual_jax.data.copies import find_copies
from continual_jax.data.inputs import Inputs, choose_origin_and_unit
from continual_jax.data.labels import (
    AMBIGUOUS_MISSING_MARKERS,
    MISSING_MARKERS,
    Label,
    format_cell,
    sort_labels,
)
from continual_jax.data.split import Dataset, Split, make_held_out_mask
from continual_jax.errors import UserError, require

TEST_FRACTION = 0.2


class Rows(NamedTuple):
    """Labelled rows as read from a file, before classes are numbered.

    Attributes:
      x: inputs, `[N, ...]`.
      y: raw labels, `[N]`.
      task: raw task names `[N]`, or None.
      describe_row: maps a row index to the row's location, for error messages.
      group: optional group ids `[N]`, such as patients. No split separates a group's rows.
      content: the values `[N, ...]` compared to find duplicates, if `x` holds only item indices.
    """

    x: np.ndarray
    y: Any
    task: Any
    describe_row: Callable[[int], str]
    group: Any = None
    content: Any = None


def to_dataset(
    train: Rows, test: Rows | None, split_test: bool, benchmark: bool = False
) -> Dataset:
    """Returns a dataset with numbered classes, and inputs in their storage dtype.

    If the rows have tasks, each (task, label) pair gets a distinct class id.

    Args:
      train: the training rows.
      test: the test rows, if they are separate.
      split_test: whether to hold out `TEST_FRACTION` of each class as the test set.
      benchmark: whether to skip duplicate detection, to preserve a published split. Otherwise no
        split separates duplicates, and training rows that duplicate test rows are dropped.
    """
    return to_storage_dtype(split_rows(train, test, split_test, benchmark)[0])


def split_rows(
    train: Rows, test: Rows | None, split_test: bool, benchmark: bool = False
) -> tuple[Dataset, np.ndarray]:
    """Returns `to_dataset`'s result without the dtype conversion, and the test mask `[N]`.

    The mask marks the training rows that `split_test` moved to the test set.
    """
    tasks, labels = _parse_tasks_and_labels(train)
    task_names, label_names = sort_labels(tasks), sort_labels(labels)
    if train.task is not None:
        _require_min_count(train, tasks, "task", 2 + split_test)
    _require_min_count(train, labels, "class", 2 + split_test)
    sort_indices = [
        {name: i for i, name in enumerate(names)} for names in (task_names, label_names)
    ]
    task_label_pairs = sorted(
        set(zip(tasks, labels, strict=True)),
        key=lambda c: (sort_indices[0][c[0]], sort_indices[1][c[1]]),
    )
    # Keyed by strings, since a test set with only the numeric labels would parse them as ints.
    class_ids = {
        (str(task), str(label)): index for index, (task, label) in enumerate(task_label_pairs)
    }

    def make_split(rows: Rows, tasks: list[Label], labels: list[Label]) -> Split:
        text_pairs = zip(map(str, tasks), map(str, labels), strict=True)
        y = np.array([class_ids.get(pair, -1) for pair in text_pairs], np.int32)
        if y.min() < 0:
            row = int(y.argmin())
            task_suffix = "" if rows.task is None else f" in task {tasks[row]!r}"
            raise UserError(
                f"{rows.describe_row(row)}: {labels[row]!r} has no training examples{task_suffix}"
            )
        return Split(_validate_inputs(rows), y)

    train_split = make_split(train, tasks, labels)
    test_split = test and make_split(test, *_parse_tasks_and_labels(test))
    if test_split:
        input_types = {
            (split.x.shape[1:], split.x.dtype == np.uint8) for split in (train_split, test_split)
        }
        require(len(input_types) == 1, "the training and test inputs differ in their shape or type")
    classes_by_task: dict[Label, tuple[int, ...]] = {}
    if train.task is not None:
        for index, (task, _) in enumerate(task_label_pairs):
            classes_by_task[task] = (*classes_by_task.get(task, ()), index)
    groups = None
    if not benchmark:
        sources = ((train, train_split), *([(test, test_split)] if test and test_split else []))
        contents = [
            x for rows, s in sources for x in (s.x if rows.content is None else rows.content)
        ]
        train_split, groups = _drop_test_duplicates(contents, train_split, len(label_names))
    if train.group is not None:
        groups = _merge_groups(
            groups,
            pd.factorize(np.array(_parse_names(train.group, "group", train.describe_row), object))[
                0
            ],
        )
    is_test, test_groups = np.zeros(len(train_split.y), bool), None
    if split_test:
        is_test = make_held_out_mask(train_split.y, TEST_FRACTION, groups)
        train_split, test_split = train_split.take(~is_test), train_split.take(is_test)
        groups, test_groups = (
            (None, None) if groups is None else (groups[~is_test], groups[is_test])
        )
    dataset = Dataset(
        train_split,
        test_split,
        tuple(label for _, label in task_label_pairs),
        classes_by_task,
        255,
        groups=groups,
    )
    return dataset._replace(test_groups=test_groups), is_test


def _merge_groups(duplicate_ids: Any, groups: np.ndarray) -> np.ndarray:
    """Returns the connected component `[N]` of each row, linked by `duplicate_ids` or `groups`."""
    from scipy.sparse import coo_array, csgraph

    row_count = len(groups)
    edges = coo_array(
        (np.ones(row_count), (duplicate_ids, row_count + groups)),
        shape=(2 * row_count, 2 * row_count),
    )
    return pd.factorize(csgraph.connected_components(edges, directed=False)[1][duplicate_ids])[0]


def _drop_test_duplicates(
    contents: list[Any], train: Split, class_count: int
) -> tuple[Split, np.ndarray]:
    """Returns `train` without duplicates of test examples, and its duplicate group ids.

    `contents` has the values to compare for the training examples, followed by any test examples'.
    """
    groups = find_copies(contents, class_count)
    groups, test_groups = np.split(groups, [len(train.y)])
    is_in_test = np.isin(groups, test_groups)
    if not is_in_test.any():
        return train, groups
    require(
        set(train.y[~is_in_test]) == set(train.y),
        "the test set holds a copy of every training example of a class: give a disjoint test set",
    )
    logging.getLogger(__name__).warning(
        "note: %d training examples are in the test set too, so they are left out", is_in_test.sum()
    )
    return train.take(~is_in_test), groups[~is_in_test]


def to_storage_dtype(dataset: Dataset) -> Dataset:
    """Returns `dataset` with float32 inputs, or unchanged if they are uint8."""
    if dataset.train.x.dtype == np.uint8:
        return dataset
    origin, unit = choose_origin_and_unit(dataset.train.x)
    store = Inputs((), "float32", origin=origin, unit=unit).store
    train, test = store(*dataset.train), dataset.test and store(*dataset.test)
    return dataset._replace(train=train, test=test, brightest=1, origin=origin, unit=unit)


def _parse_tasks_and_labels(rows: Rows) -> tuple[list[Label], list[Label]]:
    """Returns the task and the label of each row. The task is 0 if `rows` has no tasks."""
    labels = _parse_names(rows.y, "label", rows.describe_row)
    return [0] * len(labels) if rows.task is None else _parse_names(
        rows.task, "task", rows.describe_row
    ), labels


def _parse_names(values: Any, kind: str, describe_row: Callable[[int], str]) -> list[Label]:
    """Returns `values` as ints if all are written as canonical integers, and otherwise as strings.

    Raises:
      UserError: if a value is missing. The message names it by `kind` and `describe_row`.
    """
    codes, unique_values = pd.factorize(pd.Series(values))
    texts = pd.Series([*map(format_cell, unique_values), ""])  # The last is for nulls (code −1).
    texts = texts.str.normalize("NFC")  # macOS writes file names in decomposed form.
    is_possibly_missing = texts.str.casefold().isin(AMBIGUOUS_MISSING_MARKERS)
    is_missing = texts.str.casefold().isin(MISSING_MARKERS)
    is_number = texts.str.fullmatch(r"[-+]?[0-9]+([.,][0-9]+)?")
    if is_number.any() and (is_number | is_possibly_missing | is_missing).all():
        is_missing |= is_possibly_missing
    if (is_row_missing := is_missing.to_numpy()[codes]).any():
        raise UserError(f"{describe_row(int(is_row_missing.argmax()))}: the {kind} is missing")
    texts, log_warning = texts[:-1], logging.getLogger(__name__).warning
    for text in texts[is_possibly_missing[:-1]]:
        log_warning("note: the %s %r is taken as a name", kind, text)
    numeric_texts = texts[is_number[:-1]].drop_duplicates()
    for _, equal_texts in numeric_texts.groupby(numeric_texts.str.replace(",", ".").map(Decimal)):
        if len(equal_texts) > 1:
            log_warning(
                "note: %s are spelled differently, so each is a %s", " and ".join(equal_texts), kind
            )
    all_integers = texts.str.fullmatch("0|-?[1-9][0-9]{0,17}").all()
    names = [int(text) if all_integers else text for text in texts]
    return [names[code] for code in codes]


def _require_min_count(rows: Rows, names: list[Label], kind: str, min_count: int) -> None:
    """Raises `UserError` unless `names` has two or more values, each at least `min_count` times."""
    counts = pd.Series(names).value_counts(sort=False)
    for name, count in cast(Any, counts[counts < min_count]).items():
        raise UserError(
            f"{rows.describe_row(names.index(name))}: the {kind} {name!r} is too small to split, "
            f"with {count} of the {min_count} examples that it needs"
        )
    require(len(counts) > 1, f"the data needs more than one {kind}, and has only {names[0]!r}")


def _validate_inputs(rows: Rows) -> np.ndarray:
    """Returns `rows.x` after checking that it is finite. uint8 `[N, H, W]` gains a channel axis."""
    if rows.x.dtype == np.uint8:
        return rows.x[..., None] if rows.x.ndim == 3 else rows.x
    is_finite = np.isfinite(rows.x).reshape(len(rows.x), -1).all(axis=1)
    require(
        is_finite.all(),
        f"{rows.describe_row(int(is_finite.argmin()))}: an input is missing or infinite",
    )
    return rows.x
