"""Sine regression: each task is one wave, with a distinct amplitude and phase."""

import numpy as np

from continual_jax.data.split import Dataset, Part, Request, Split
from continual_jax.errors import require
from continual_jax.stream import Stream

DEFAULT_TASK_COUNT = 10
_EXAMPLES_PER_TASK = {"train": 500, "test": 200}


def load(request: Request) -> Dataset:
    """Generates inputs (x, a, φ) with x in [−π, π], whose targets are a·sin(x + φ).

    Because a and φ are inputs, one network can fit every task. The amplitudes are scaled so that
    the targets have unit variance, which makes 1 − MSE the fraction of variance explained.
    """
    require(request.data_dir is None, "the sine waves are generated and use no --data-dir")
    task_count = request.tasks or DEFAULT_TASK_COUNT
    amplitudes, phases = np.random.RandomState(0).uniform((1, 0), (3, np.pi), (task_count, 2)).T
    amplitudes *= np.sqrt(2 / np.square(amplitudes).mean())

    def sample_split(part: Part) -> Split:
        task = np.repeat(np.arange(task_count, dtype=np.int32), _EXAMPLES_PER_TASK[part])
        x = np.random.RandomState(1 + (part == "test")).uniform(-np.pi, np.pi, len(task))
        return Split(np.c_[x, amplitudes[task], phases[task]].astype(np.float32), task)

    test = sample_split("test") if request.with_test else None
    names = tuple(f"wave {task}" for task in range(task_count))
    classes_by_task: dict[str | int, tuple[int, ...]] = {name: (i,) for i, name in enumerate(names)}
    return Dataset(
        sample_split("train"),
        test,
        names,
        classes_by_task,
        1,
        finalise_stream=_compute_targets,
        regression=True,
        source=("sine",),
    )


def _compute_targets(stream: Stream) -> Stream:
    """Returns `stream` with its labels replaced by the regression targets."""
    return stream.map(lambda x, _: Split(x, x[:, 1] * np.sin(x[:, 0] + x[:, 2])))
