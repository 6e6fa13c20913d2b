"""Datasets in which each task is a full copy of the images, with pixels permuted or rotated."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage, sparse

from continual_jax.data.split import Dataset, Split
from continual_jax.errors import require

DEFAULT_TASK_COUNT, MAX_TASK_COUNT = 10, 100

# Maps (greyscale images `[N, H, W, 1]`, task id, task count) to that task's images.
# The function's `__name__` is part of the dataset's hash.
Transform = Callable[[np.ndarray, int, int], np.ndarray]


def permute(images: np.ndarray, task: int, task_count: int) -> np.ndarray:
    """Permutes the pixels of `images`, with `task` as the seed (Goodfellow et al., 2013)."""
    flat_images = images.reshape(len(images), -1)
    order = np.random.RandomState(task).permutation(flat_images.shape[1])
    return flat_images.take(order, axis=1).reshape(images.shape)


def rotate(images: np.ndarray, task: int, task_count: int) -> np.ndarray:
    """Rotates `images` anticlockwise by 180° · `task` / `task_count`, with bilinear interpolation.

    See Lopez-Paz and Ranzato (2017).
    """
    # Rotation is linear, so rotating the one-hot images gives one matrix for all the images.
    basis_images = np.eye(images[0].size, dtype=np.float32).reshape(-1, *images.shape[1:3])
    rotated_basis = ndimage.rotate(
        basis_images, 180 * task / task_count, (1, 2), False, order=1, mode="grid-constant"
    )
    matrix = sparse.csr_array(rotated_basis.reshape(len(basis_images), -1))
    blocks = np.array_split(images.reshape(len(images), -1), 1 + len(images) // 256)
    rotated_blocks = [np.rint(block @ matrix).astype(images.dtype) for block in blocks]
    return np.concatenate(rotated_blocks).reshape(images.shape)


def repeat_per_task(
    dataset: Dataset, transform: Transform, requested_task_count: int | None
) -> Dataset:
    """Returns `dataset` repeated once per task under `transform`. All tasks share its labels.

    If `requested_task_count` is None, there are `DEFAULT_TASK_COUNT` tasks.
    """
    task_count, class_count = requested_task_count or DEFAULT_TASK_COUNT, len(dataset.names)
    require(
        task_count <= MAX_TASK_COUNT,
        f"tasks can be at most {MAX_TASK_COUNT} here, not {task_count}",
    )

    def repeat_split(split: Split) -> Split:
        x = np.concatenate([transform(split.x, task, task_count) for task in range(task_count)])
        return Split(
            x, np.concatenate([split.y + task * class_count for task in range(task_count)])
        )

    return dataset._replace(
        train=repeat_split(dataset.train),
        test=dataset.test and repeat_split(dataset.test),
        names=dataset.names * task_count,
        tasks={
            task: tuple(range(task * class_count, (task + 1) * class_count))
            for task in range(task_count)
        },
        source=(*dataset.identity, transform.__name__),
    )
