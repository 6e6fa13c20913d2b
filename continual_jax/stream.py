"""Splits a labelled dataset into tasks for domain-, class- or task-incremental learning."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, get_args

import numpy as np

from continual_jax.data.copies import find_copies
from continual_jax.data.labels import Label, sort_labels
from continual_jax.data.split import Split, make_validation_masks
from continual_jax.errors import require, require_at_least, require_between, require_known
from continual_jax.examples import Examples, Task

Scenario = Literal["domain", "class", "task", "regression"]

_ICARL_SEED = 1993


@dataclasses.dataclass(frozen=True)
class Head:
    """The mapping from a dataset's classes to a model's outputs.

    `domain` has one head shared by all tasks, with labels renumbered within each task. `class` has
    one output per class. `task` has one head per task, selected by the task id. If tasks share
    labels, as sites or years do, `domain` also has one output per label. `regression` has one
    shared output and float targets, and each task counts as one class.

    Attributes:
      scenario: "domain", "class", "task" or "regression".
      classes: the dataset's class ids in each task.
      names: the label of each class id. Defaults to the id itself.
      task_names: the name of each task, or empty if tasks are unnamed.
      target: for regression, the mean and standard deviation used to standardise the targets.
      fixed_first: whether task 0 is first in every order, and forms a group by itself.
    """

    scenario: Scenario
    classes: tuple[tuple[int, ...], ...]
    names: tuple[Label, ...] = ()
    task_names: tuple[Label, ...] = ()
    target: tuple[float, float] = (0.0, 1.0)
    fixed_first: bool = False

    def __post_init__(self) -> None:
        require_known("scenario", self.scenario, get_args(Scenario))
        require(
            len(self.classes) >= 2, "a stream needs at least two tasks, and these classes make one"
        )
        class_ids = [c for task in self.classes for c in task]
        require(len(set(class_ids)) == len(class_ids), "a class is in more than one task")
        min_class_count = 1 if self.one_label_set or self.regression else 2
        for task, classes in zip(self.task_names or itertools.count(), self.classes, strict=False):
            require(
                len(classes) >= min_class_count,
                f"the {self.scenario} scenario needs at least 2 classes in each task, "
                f"and task {task!r} has {len(classes)}: try the class scenario",
            )

    def name(self, class_id: int) -> Label:
        """Returns the dataset's label for `class_id`."""
        return self.names[class_id] if self.names else class_id

    @property
    def regression(self) -> bool:
        """Whether the targets are continuous."""
        return self.scenario == "regression"

    @property
    def label_set(self) -> list[Label]:
        """The dataset's distinct labels, in natural sort order."""
        return sort_labels(self.name(c) for task in self.classes for c in task)

    @functools.cached_property
    def one_label_set(self) -> bool:
        """Whether each logit corresponds to the same label in every task."""
        has_shared_labels = len(self.label_set) < sum(map(len, self.classes))
        return self.scenario == "class" or (self.scenario == "domain" and has_shared_labels)

    @property
    def labels(self) -> tuple[tuple[int, ...], ...]:
        """The logit index of each class in `classes`, nested in the same way."""
        if not self.one_label_set:
            return tuple(tuple(range(len(task))) for task in self.classes)
        index_by_label = {name: index for index, name in enumerate(self.label_set)}
        return tuple(tuple(index_by_label[self.name(c)] for c in task) for task in self.classes)

    def label_index(self, task: np.ndarray, output: np.ndarray) -> np.ndarray:
        """Returns the indices `[N]` into `label_set` of logit indices `output` of tasks `task`.

        Both arguments are `[N]`. A logit index beyond its task's class count maps to the label that
        it has in the largest task.
        """
        if self.one_label_set:
            return output
        class_counts, label_indices = self._label_index_table
        task = np.where(output < class_counts[task], task, class_counts.argmax())
        return label_indices[(class_counts.cumsum() - class_counts)[task] + output]

    @functools.cached_property
    def _label_index_table(self) -> tuple[np.ndarray, np.ndarray]:
        """The class count of each task, and each class's index in `label_set`, in task order."""
        index_by_label = {name: index for index, name in enumerate(self.label_set)}
        label_indices = [index_by_label[self.name(c)] for task in self.classes for c in task]
        return np.array(list(map(len, self.classes))), np.array(label_indices)

    @property
    def logits(self) -> int:
        """The number of logits for one example."""
        return 1 + max(map(max, self.labels))

    @property
    def outputs(self) -> int:
        """The required output width of the model's last layer."""
        return self.logits * (len(self.classes) if self.scenario == "task" else 1)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A dataset split into tasks. Each tuple of splits is indexed by task id.

    Attributes:
      head: the tasks and the scenario, which determine the splits' labels.
      train: each task's training examples.
      validation: each task's validation examples.
      evaluation: each task's examples for reporting accuracy.
      raw: if the inputs are a backbone's features, returns the stream of the backbone's inputs.
      evaluation_groups: a group id for each evaluation example, `[N]`, in task order. Examples
        that are not independent, such as one patient's, have the same id.
    """

    head: Head
    train: tuple[Split, ...]
    validation: tuple[Split, ...]
    evaluation: tuple[Split, ...]
    raw: Callable[[], Stream] | None = None
    evaluation_groups: np.ndarray | None = None

    @property
    def tasks(self) -> int:
        """The number of tasks."""
        return len(self.head.classes)

    def task(self, task: int) -> Task:
        """Returns the training and validation examples of `task`, padded to the largest task's."""
        return Task(pool(self.train, [task]), pool(self.validation, [task]))

    def map(self, change: Callable[[np.ndarray, np.ndarray], Split]) -> Stream:
        """Returns a stream in which each split `(x, y)` is replaced by `change(x, y)`."""
        parts = (self.train, self.validation, self.evaluation)
        train, validation, evaluation = (tuple(itertools.starmap(change, part)) for part in parts)
        return Stream(self.head, train, validation, evaluation, None, self.evaluation_groups)


def consecutive_classes(classes: int, per_task: int) -> tuple[tuple[int, ...], ...]:
    """Groups consecutive class ids into tasks: `((0, 1), (2, 3), ...)` for `per_task=2`.

    Args:
      classes: the number of classes.
      per_task: the number of classes per task. The last task may have fewer, but a single
        remaining class is added to the preceding task.

    Returns:
      The class ids of each task.
    """
    require_at_least(1, classes_per_task=per_task)
    starts = range(0, max(classes - (per_task > 1), 1), per_task)
    return tuple(tuple(range(*bounds)) for bounds in itertools.pairwise([*starts, classes]))


def group_ordered_classes(
    order: Sequence[int], classes_per_task: int, first_task_size: int | None = None
) -> tuple[tuple[int, ...], ...]:
    """Groups the class ids in `order` into tasks, and returns the class ids of each.

    If `first_task_size` is set, that many classes form the first task. The remaining classes are
    grouped as by `consecutive_classes`.

    >>> group_ordered_classes([5, 4, 3, 2, 1, 0, 6], 2, 3)
    ((5, 4, 3), (2, 1), (0, 6))
    """
    require_between(1, len(order) - 1, first_task=first_task_size)
    first_task = (tuple(order[:first_task_size]),) if first_task_size else ()
    remaining_ids = order[first_task_size:]
    return *first_task, *(
        tuple(remaining_ids[i] for i in t)
        for t in consecutive_classes(len(remaining_ids), classes_per_task)
    )


def parse_class_order(arguments: Sequence[Label], names: Sequence[Label]) -> list[int]:
    """Returns the class ids in the order specified by `--class-order`.

    Args:
      arguments: the flag's values: `icarl`, a seed, every label once, or none for the default.
      names: the label of each class id.

    >>> parse_class_order(["icarl"], range(100))[:5], parse_class_order(["b", "a"], ["a", "b"])
    ([68, 56, 78, 8, 23], [1, 0])
    """
    texts = list(map(str, arguments))
    id_by_name = {str(name): index for index, name in enumerate(names)}
    if len(texts) == 1:
        seed = str(_ICARL_SEED) if texts[0] == "icarl" else texts[0]
        require(
            seed.isdecimal() and int(seed) < 2**32,
            f"--class-order takes icarl, a seed, or every label, not {texts[0]!r}",
        )
        return np.random.RandomState(int(seed)).permutation(len(names)).tolist()
    for text in texts:
        require_known("class", text, id_by_name)
    require(
        not texts or sorted(texts) == sorted(id_by_name),
        f"--class-order must name each of the {len(id_by_name)} classes once",
    )
    return [id_by_name[text] for text in texts or id_by_name]


def make_stream(
    train: Split,
    test: Split | None,
    head: Head,
    validation: float = 0.1,
    groups: np.ndarray | Literal["copies"] | None = "copies",
    test_groups: np.ndarray | None = None,
) -> Stream:
    """Splits a dataset into tasks.

    Args:
      train: training data, from which the fraction `validation` of each class is held out.
      test: the data to report accuracy on. If None, the validation data is used instead, and the
        same fraction of the remainder is held out for validation, so that the data that selects
        a task order never evaluates it.
      head: the tasks and the scenario.
      validation: the fraction to hold out. The same examples are held out for every seed.
      groups: group ids `[N]`, as in `Dataset.groups`. Training examples with the same id are never
        separated by a split. "copies" groups duplicate inputs, and None disables grouping.
      test_groups: group ids for `test`, which widen the confidence intervals of its metrics.

    Returns:
      The stream, with labels renumbered according to `head`.

    Raises:
      UserError: if `validation` is out of range, or a task has no training or evaluation examples,
        or has a non-finite input.
    """
    require(0 <= validation < 1, f"validation must be at least 0 and below 1, not {validation}")
    require(test is not None or validation > 0, "evaluating on validation needs validation above 0")
    if isinstance(groups, str):
        groups = find_copies(train.x, len(head.label_set))
    is_validation, is_evaluation = make_validation_masks(
        train.y, validation, groups, test is not None
    )
    masks = (
        ~is_validation & ~is_evaluation,
        is_validation,
        is_evaluation if test is None else np.ones(len(test.y), bool),
    )
    test, test_groups = (train, groups) if test is None else (test, test_groups)
    parts = [
        _split_by_task(s, head, mask) for s, mask in zip((train, train, test), masks, strict=True)
    ]
    for name, part in (("training", parts[0]), ("evaluation", parts[2])):
        for task, split in enumerate(part):
            task_name = head.task_names[task] if head.task_names else task
            require(len(split.y), f"task {task_name!r} has no {name} examples")
            require(np.isfinite(split.x).all(), f"task {task} has a non-finite {name} input")
    if test_groups is not None:
        groups_by_task = _split_by_task(Split(test_groups, test.y), head, masks[2])
        test_groups = np.concatenate([split.x for split in groups_by_task])
    return Stream(head, parts[0], parts[1], parts[2], None, test_groups)


def blurred(stream: Stream, share: float) -> Stream:
    """Blurs task boundaries by moving a fraction of each task's training examples to the others.

    The examples are distributed evenly, and identically for every order and seed. The validation
    and evaluation splits are unchanged.

    Args:
      stream: a stream whose head has `one_label_set`.
      share: the fraction to move, in [0, 1).

    Returns:
      The stream with new training splits.

    >>> import continual_jax as cj
    >>> np.bincount(blurred(cj.toy_problem("class")[0], 0.5).train[0].y // 2).tolist()
    [18, 9, 9]
    """
    require(0 <= share < 1, f"blurry must be at least 0 and below 1, not {share}")
    require(stream.head.one_label_set, "blurry tasks need the class scenario, or shared labels")
    task_count, destinations_by_task = stream.tasks, []
    for task, split in enumerate(stream.train):
        rank = np.random.RandomState(task).permutation(len(split.y))
        destinations_by_task.append(
            np.where(rank < share * len(rank), task + 1 + rank % (task_count - 1), task)
        )
    all_examples = Split(*map(np.concatenate, zip(*stream.train, strict=True)))
    destinations = np.concatenate(destinations_by_task)
    return dataclasses.replace(
        stream,
        train=tuple(all_examples.take(destinations % task_count == t) for t in range(task_count)),
    )


def pool(
    splits: Sequence[Split] | Mapping[int, Split], tasks: Sequence[int], round_up: bool = False
) -> Examples:
    """Concatenates the examples of `tasks`, padded to a length that depends only on `len(tasks)`.

    A fixed length needs only one compilation, and lets `vmap` batch runs on different tasks.

    Args:
      splits: the examples of every task, indexed by task id.
      tasks: the ids of the tasks to concatenate.
      round_up: whether to round the length up to a power of two, so that later tasks of unknown
        size are likely to have the same length.

    Returns:
      `Examples` of NumPy arrays, with the padding rows last.
    """
    splits, first_split = (
        splits if isinstance(splits, Mapping) else dict(enumerate(splits)),
        splits[tasks[0]],
    )
    row_count = sum(sorted((len(split.y) for split in splits.values()), reverse=True)[: len(tasks)])
    row_count = 1 << (row_count - 1).bit_length() if round_up else row_count
    x = np.zeros((row_count, *first_split.x.shape[1:]), first_split.x.dtype)
    y = np.zeros(row_count, np.float32 if first_split.y.dtype.kind == "f" else np.int32)
    task_ids = np.zeros(row_count, np.int32)
    end = 0
    for task in tasks:
        start, end = end, end + len(splits[task].y)
        x[start:end], y[start:end], task_ids[start:end] = *splits[task], task
    # The arrays stay on the host until they are passed to a jitted function.
    return Examples(x, y, task_ids, np.arange(row_count) < end)  # type: ignore[arg-type]


def _split_by_task(split: Split, head: Head, mask: np.ndarray) -> tuple[Split, ...]:
    """Returns each task's examples where `mask` `[N]` is set, in order, labelled as by `head`."""
    task_and_label_by_class = {
        class_id: (task, label)
        for task, pairs in enumerate(map(zip, head.classes, head.labels, strict=True))
        for class_id, label in pairs
    }
    class_ids, index = np.unique(split.y, return_inverse=True)
    lookup_table = np.array(
        [task_and_label_by_class.get(c, (-1, -1)) for c in class_ids.tolist()], np.int32
    ).reshape(-1, 2)
    task, label = np.where(mask, lookup_table[index].T, -1)
    order = np.argsort(task, kind="stable")
    _, *indices_by_task = np.split(order, np.searchsorted(task[order], range(len(head.classes))))
    return tuple(Split(split.x[indices], label[indices]) for indices in indices_by_task)
