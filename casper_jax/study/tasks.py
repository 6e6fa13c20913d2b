"""A dataset as a sequence of small classification tasks."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from casper_jax import seeded
from casper_jax.study.experiment import MAX_TASKS
from continual_jax.backbones.files import SMALL_RESNET18
from continual_jax.data.choice import DataChoice
from continual_jax.data.items import extract_split_features
from continual_jax.data.labels import Label
from continual_jax.data.loading import choose_backbone, configure_backbone, load_dataset
from continual_jax.data.split import Dataset, Split, hold_out
from continual_jax.errors import require
from continual_jax.network import describe_inputs
from continual_jax.runs.run_directory import compute_digest
from continual_jax.stream import consecutive_classes

_VALIDATION_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class Tasks:
    """Standardised inputs `[N, D]`, and the classes of each task. Tasks may share classes."""

    classes: tuple[tuple[int, ...], ...]
    train: Split
    evaluation: Split
    data_hash: str
    names: tuple[Label, ...]

    def get_examples(self, split: Split, task: int) -> Split:
        """Returns the rows of `split` in `task`, labelled by their index in the task's classes."""
        x, y = split.take(np.isin(split.y, self.classes[task]))
        return Split(x, (y[:, None] == self.classes[task]).argmax(axis=1).astype(np.int32))

    def get_padded_examples(self, split: Split, task: int) -> tuple[Split, int]:
        """Returns `get_examples` padded by repetition, and the example count before padding.

        Tasks with the same number of classes get the same length, so they compile once.
        """
        examples = self.get_examples(split, task)
        row_count = np.bincount(split.y).max() * len(self.classes[task])
        return examples.take(np.arange(row_count) % len(examples.y)), len(examples.y)


def choose_classes(
    class_count: int, classes_per_task: int, task_count: int
) -> tuple[tuple[int, ...], ...]:
    """Returns `task_count` distinct sets of `classes_per_task` class ids.

    Sets of consecutive classes come first, followed by those from successive seeded permutations.
    """
    max_task_count = math.comb(class_count, classes_per_task)
    require(
        task_count <= max_task_count,
        f"{class_count} classes make at most {max_task_count} tasks of {classes_per_task} classes, "
        f"not {task_count}",
    )
    class_sets: dict[tuple[int, ...], None] = {}
    for shuffle_index in itertools.count():
        order = (
            seeded.permutation(class_count, "tasks", shuffle_index)
            if shuffle_index
            else np.arange(class_count)
        )
        for task in order[: class_count - class_count % classes_per_task].reshape(
            -1, classes_per_task
        ):
            class_sets[tuple(sorted(task.tolist()))] = None
        if len(class_sets) >= task_count:
            break
    return tuple(class_sets)[:task_count]


def load_tasks(settings: dict[str, Any], choice: DataChoice) -> Tasks:
    """Loads and standardises the data, as frozen backbone features if `settings` has a backbone."""
    backbone = choose_backbone(choice, SMALL_RESNET18 if "backbone" in settings else None)
    dataset = load_dataset(choice, settings["evaluate"] == "test", backbone)
    require(not dataset.regression, "casper run learns classes: give --label, not --target")
    named_tasks = _list_named_tasks(
        dataset, settings
    )  # Validate the tasks before feature extraction.
    classes = tuple(task for _, task in named_tasks)
    train, validation = hold_out(dataset.train, _VALIDATION_FRACTION, dataset.groups)
    evaluation = dataset.test or validation
    for name, split in (("training", train), (settings["evaluate"], evaluation)):
        present_classes = set(np.unique(split.y))
        for task_name, task in named_tasks:
            require(
                present_classes & set(task),
                f"the {name} data has no examples of the task {task_name!r}",
            )
    data_hash = compute_digest(*dataset.identity, classes)
    if backbone:
        train, evaluation = extract_split_features(
            dataset, configure_backbone(backbone, dataset), train, evaluation
        )
    inputs = [s.x.reshape(len(s.x), -1).astype(np.float32, copy=False) for s in (train, evaluation)]
    mean, variance = inputs[0].mean(axis=0), inputs[0].var(axis=0)
    if train.x.dtype == np.uint8 or (backbone and train.x.shape[1] == backbone.width):
        # The variance floor avoids amplifying a nearly constant pixel or feature.
        scale = np.sqrt(variance + 0.1 * variance.mean())
    else:  # Columns of user data have different units, so each is scaled independently.
        input_statistics = describe_inputs([Split(inputs[0], train.y)])
        mean = np.array(input_statistics.shift, np.float32)
        scale = np.array(input_statistics.scale, np.float32)
    train_x, evaluation_x = ((x - mean) / scale for x in inputs)
    splits = Split(train_x, train.y), Split(evaluation_x, evaluation.y)
    return Tasks(classes, *splits, data_hash, tuple(name for name, _ in named_tasks))


def _list_named_tasks(
    dataset: Dataset, settings: dict[str, Any]
) -> list[tuple[Label, tuple[int, ...]]]:
    """Returns each task's name and classes: the dataset's tasks, or else sets of classes."""
    task_count, classes_per_task = settings.get("tasks"), settings["classes_per_task"]
    if dataset.tasks:
        max_task_count = min(len(dataset.tasks), MAX_TASKS)
        require(
            (task_count or len(dataset.tasks)) <= max_task_count,
            f"tasks can be at most {max_task_count:,} here, "
            f"not {task_count or len(dataset.tasks):,}",
        )
        return list(dataset.tasks.items())[:task_count]
    class_count = len(dataset.names)
    class_sets = (
        choose_classes(class_count, classes_per_task, task_count)
        if task_count
        else consecutive_classes(class_count, classes_per_task)
    )
    return [(", ".join(str(dataset.names[c]) for c in task), task) for task in class_sets]
