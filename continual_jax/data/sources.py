"""The registry of named datasets."""

import functools
import hashlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from continual_jax.data import (
    cifar100,
    cora,
    digits,
    mnist,
    newsgroups,
    sine,
    tiny_imagenet,
    transformed,
)
from continual_jax.data.split import Dataset, Request


def _load_image_dataset(
    reader: ModuleType, white_level: int, request: Request, *reader_args: Any
) -> Dataset:
    """Loads each part separately with `reader.load`, so that tuning never opens the test set."""
    train = reader.load("train", request.data_dir, *reader_args)
    test = reader.load("test", request.data_dir, *reader_args) if request.with_test else None
    return Dataset(train, test, tuple(range(int(train.y.max()) + 1)), {}, white_level)


def _load_tiny_imagenet(request: Request) -> Dataset:
    """Loads Tiny ImageNet, identified by its files' hash since JPEG decoders differ in rounding."""
    files_hash = hashlib.sha256()
    dataset = _load_image_dataset(tiny_imagenet, 255, request, files_hash.update)
    return dataset._replace(source=(files_hash.hexdigest(),))


def _load_transformed_mnist(transform: transformed.Transform, request: Request) -> Dataset:
    """Loads MNIST with one copy per task, each with that task's `transform` applied."""
    return transformed.repeat_per_task(SOURCES["mnist"](request), transform, request.tasks)


SOURCES: dict[str, Callable[[Request], Dataset]] = {
    "digits": functools.partial(_load_image_dataset, digits, 16),
    "mnist": functools.partial(_load_image_dataset, mnist, 255),
    "permuted-mnist": functools.partial(_load_transformed_mnist, transformed.permute),
    "rotated-mnist": functools.partial(_load_transformed_mnist, transformed.rotate),
    "cifar100": functools.partial(_load_image_dataset, cifar100, 255),
    "tiny-imagenet": _load_tiny_imagenet,
    "20newsgroups": newsgroups.load,
    "cora": cora.load,
    "sine": sine.load,
}
