"""Host-side containers for labelled data, and deterministic stratified hold-out splits."""

import collections
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from continual_jax.data.labels import Label

Part = Literal["train", "test"]


class Split(NamedTuple):
    """Inputs `x` in their storage dtype, `[N, H, W, C]` or `[N, D]`, and 0-based class ids `y`."""

    x: np.ndarray
    y: np.ndarray

    def take(self, rows: np.ndarray) -> Split:
        """Returns the examples selected by `rows`, an array of indices or a boolean mask."""
        return Split(self.x[rows], self.y[rows])


class Dataset(NamedTuple):
    """A dataset from any source.

    Attributes:
      train: the training data, including the validation data.
      test: the test data, or None if it was not requested.
      names: the label of each class id. A label has a separate id in each task that has it.
      tasks: the class ids of each task, by task name; empty if the data does not define tasks.
      brightest: the stored value of a white pixel.
      columns: the input column names, for a table.
      sparse: the dense shape of one input, if inputs are stored in sparse form.
      finalise_stream: `Stream -> Stream`, for examples that depend on the split, such as a node's
        neighbourhood. `train` and `test` then hold only this function's inputs.
      regression: whether `finalise_stream` replaces class ids with continuous targets.
      groups: group ids `[N]`, equal for duplicate training examples. None for a benchmark, whose
        published split is preserved.
      origin: the offset subtracted from each column, so that float32 resolves its differences.
      unit: the divisor then applied to each column. Both are empty if float32 is sufficient.
      channels_first: whether the images were transposed from `[N, C, H, W]`.
      source: the values that the inputs were computed from. They replace the inputs in `identity`,
        if rounding may differ between machines.
      encoding: the `Column` encoders of a table, or empty if all its columns are plain numbers.
      target: for regression, the mean and standard deviation used to standardise the targets.
      items: texts, images or image paths. If non-empty, input column 0 is an index into these.
      texts: the table columns that `items` came from. They are not in `columns`.
      test_groups: group ids for a test set that was split from the training data.
    """

    train: Split
    test: Split | None
    names: tuple[Label, ...]
    tasks: dict[Label, tuple[int, ...]]
    brightest: float
    columns: tuple[str, ...] = ()
    sparse: tuple[int, ...] = ()
    finalise_stream: Callable[[Any], Any] | None = None
    regression: bool = False
    groups: np.ndarray | None = None
    origin: tuple[float, ...] = ()
    unit: tuple[float, ...] = ()
    channels_first: bool = False
    source: tuple[Any, ...] = ()
    encoding: tuple[Any, ...] = ()
    target: tuple[float, float] = (0.0, 1.0)
    items: Sequence[Any] = ()
    texts: tuple[str, ...] = ()
    test_groups: np.ndarray | None = None

    @property
    def identity(self) -> tuple[Any, ...]:
        """Arrays and JSON values that identify this data, and are equal on every machine."""
        splits = [split for split in (self.train, self.test) if split]
        inputs = self.source or [*(split.x for split in splits), *self.items]
        groups = () if self.groups is None else (self.groups.astype(np.int64),)
        names = (self.names, list(self.tasks.items()), self.columns, self.origin, self.unit)
        encoding = (column[:6] for column in self.encoding)  # The inputs reflect later fields.
        return (*inputs, *(split.y for split in splits), *groups, *names, *encoding)

    @property
    def interpretation(self) -> tuple[Any, ...]:
        """The settings beyond `identity` that determine how a model interprets raw values."""
        target = self.target if self.target != (0.0, 1.0) else ()
        return (*target, *self.texts, *["channels first"] * self.channels_first)


class Request(NamedTuple):
    """The options for loading a named dataset.

    Attributes:
      data_dir: a directory with the dataset's official files, or None to download them.
      with_test: whether to load the test set.
      tasks: the number of tasks, for the sources that can generate any number.
      raw: whether a text source returns unencoded texts in `Dataset.items`.
    """

    data_dir: Path | None = None
    with_test: bool = True
    tasks: int | None = None
    raw: bool = False


def hold_out(
    split: Split, fraction: float, groups: np.ndarray | None = None
) -> tuple[Split, Split]:
    """Holds out `fraction` of every class, identically on every machine.

    Args:
      split: the examples to divide.
      fraction: the fraction to hold out. If positive, at least one example of each class is held
        out, provided that at least one remains.
      groups: optional group ids `[N]`. A group is never divided, even if a class then has no
        held-out examples.

    Returns:
      `(remaining, held_out)`.

    >>> remaining, held_out = hold_out(Split(np.arange(10), np.arange(10) % 2), 0.2)
    >>> len(remaining.y), sorted(held_out.y.tolist())
    (8, [0, 1])
    """
    is_held_out = make_held_out_mask(split.y, fraction, groups)
    return split.take(~is_held_out), split.take(is_held_out)


def make_held_out_mask(
    y: np.ndarray, fraction: float, groups: np.ndarray | None = None
) -> np.ndarray:
    """Returns the boolean mask `[N]` of the examples that `hold_out` selects, for labels `y`."""
    is_held_out = np.zeros(len(y), bool)
    if fraction <= 0:
        return is_held_out
    _, y, class_sizes = np.unique(y, return_inverse=True, return_counts=True)
    target_counts = np.minimum(
        np.maximum(np.rint(fraction * class_sizes), 1), class_sizes - 1
    ).astype(int)
    if groups is not None and len(np.unique(groups)) < len(y):
        return np.isin(
            groups, _select_held_out_groups(y, groups, class_sizes.tolist(), target_counts.tolist())
        )
    permutation = _shuffle_deterministically(np.arange(len(y)))
    indices_by_class = permutation[np.argsort(y[permutation], kind="stable")]
    rank_in_class = np.arange(len(y)) - np.repeat(class_sizes.cumsum() - class_sizes, class_sizes)
    is_held_out[indices_by_class] = rank_in_class < np.repeat(target_counts, class_sizes)
    return is_held_out


def make_validation_masks(
    y: np.ndarray, fraction: float, groups: np.ndarray | None, with_test: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the masks `[N]` of the validation examples and of the substitute test examples.

    With `with_test`, the second mask is all False. Otherwise it marks the usual validation
    examples, and `fraction` of the remaining examples are used for validation.
    """
    is_held_out = make_held_out_mask(y, fraction, groups)
    if with_test:
        return is_held_out, np.zeros(len(y), bool)
    is_validation = np.zeros(len(y), bool)
    is_validation[~is_held_out] = make_held_out_mask(
        y[~is_held_out], fraction, None if groups is None else groups[~is_held_out]
    )
    return is_validation, is_held_out


def _select_held_out_groups(
    y: np.ndarray, groups: np.ndarray, class_sizes: list[int], target_counts: list[int]
) -> list[int]:
    """Returns the ids of the groups to hold out, selected greedily in a fixed random order.

    A group is selected if it brings the per-class counts closer to `target_counts`, and leaves
    every class at least one training example.
    """
    labels_by_group = collections.defaultdict(list)
    for group, label in zip(groups.tolist(), y.tolist(), strict=True):
        labels_by_group[group].append(label)
    order = _shuffle_deterministically(np.array(list(labels_by_group))).tolist()
    held_out_counts, selected_groups = [0] * len(class_sizes), []

    def select_groups(candidates: list[int], gain_fn: Callable[[int, int], int]) -> None:
        for group in candidates:
            counts = collections.Counter(labels_by_group[group]).items()
            leaves_training_examples = all(
                held_out_counts[c] + n < class_sizes[c] for c, n in counts
            )
            if leaves_training_examples and sum(gain_fn(c, n) for c, n in counts) > 0:
                for label in labels_by_group.pop(group):
                    held_out_counts[label] += 1
                selected_groups.append(group)

    select_groups(
        order,
        lambda c, n: (
            abs(target_counts[c] - held_out_counts[c])
            - abs(target_counts[c] - held_out_counts[c] - n)
        ),
    )
    if not all(held_out_counts):  # If all of a class's groups are too large, hold out its smallest.
        select_groups(
            sorted(labels_by_group, key=lambda group: len(labels_by_group[group])),
            lambda c, _: not held_out_counts[c],
        )
    return selected_groups


def _shuffle_deterministically(values: np.ndarray) -> np.ndarray:
    # NumPy freezes RandomState's stream; it makes no such promise for Generator.
    return np.random.RandomState(0).permutation(values)
