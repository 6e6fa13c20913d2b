"""Converts `Dataset.items`, raw texts or images, to inputs: backbone features, tokens or TF-IDF."""

import dataclasses
import functools

import numpy as np
import pandas as pd

from continual_jax.backbones.backbone import Backbone, replace_backbone_fields
from continual_jax.data.columns import Column
from continual_jax.data.split import Dataset, Split, make_validation_masks
from continual_jax.errors import require
from continual_jax.stream import Stream


def prepare_for_backbone(dataset: Dataset, backbone: Backbone) -> Dataset:
    """Returns `dataset` with its images or texts in `items`, and metadata for their features.

    Raises:
      UserError: if `backbone` does not accept this kind of input.
    """
    if not dataset.items:
        x, original_identity = dataset.train.x, dataset.identity
        require(
            not backbone.reads_text,
            f"the backbone {backbone.title} reads texts: give 20newsgroups, a directory of texts, "
            "or a table with --text COLUMN",
        )
        require(
            x.ndim == 4
            and x.shape[-1] in (1, 3)
            and not dataset.origin
            and 0 <= x.min() <= x.max() <= dataset.brightest,
            "the backbone needs images [height, width, 1 or 3 channels], as bytes or from 0 to 1",
        )
        test, item_indices = dataset.test, np.arange(len(x))[:, None]
        dataset = dataset._replace(
            train=Split(item_indices, dataset.train.y),
            test=test and Split(len(x) + np.arange(len(test.y))[:, None], test.y),
            items=[*x, *(test.x if test else ())],
            source=original_identity,
        )
    require(
        isinstance(dataset.items[0], str) == backbone.reads_text,
        f"the backbone {backbone.title} reads images, and these are texts",
    )
    origin, unit = (v[:1] * backbone.width + v[1:] for v in (dataset.origin, dataset.unit))
    source = (*dataset.identity, backbone.content, backbone.size)
    if dataset.texts:
        feature_names = replace_backbone_fields(backbone, columns=dataset.texts).feature_names
        feature_columns = (
            [Column(name, "number", weights=(0.0,)) for name in feature_names]
            if dataset.encoding
            else []
        )
        dataset = dataset._replace(
            columns=(*feature_names, *dataset.columns),
            encoding=(*feature_columns, *dataset.encoding),
        )
    return dataset._replace(origin=origin, unit=unit, channels_first=False, source=source)


def extract_split_features(dataset: Dataset, backbone: Backbone, *splits: Split) -> list[Split]:
    """Returns `splits` with the item index in column 0 replaced by that item's features."""
    item_indices = np.concatenate([split.x[:, 0] for split in splits]).astype(int)
    all_features = backbone([dataset.items[index] for index in item_indices], cache=True)
    features_by_split = np.split(
        all_features, np.cumsum([len(split.y) for split in splits[:-1]], dtype=int)
    )
    return [
        Split(np.hstack([split_features, split.x[:, 1:]], dtype=np.float32), split.y)
        for split_features, split in zip(features_by_split, splits, strict=True)
    ]


def extract_stream_features(dataset: Dataset, backbone: Backbone, stream: Stream) -> Stream:
    """Applies `extract_split_features` to `stream`. Items that are in no task are never read."""

    def make_raw_split(x: np.ndarray, y: np.ndarray) -> Split:
        return Split(backbone.stored([dataset.items[int(index)] for index in x[:, 0]]), y)

    feature_splits = iter(
        extract_split_features(
            dataset, backbone, *stream.train, *stream.validation, *stream.evaluation
        )
    )
    get_raw_stream = functools.cache(lambda: stream.map(make_raw_split))
    return dataclasses.replace(stream.map(lambda *_: next(feature_splits)), raw=get_raw_stream)


def encode_as_tfidf(
    dataset: Dataset, validation: float, with_test: bool, is_legacy: bool
) -> Dataset:
    """Encodes the texts in `dataset.items` as TF-IDF, in the same way as a table's text column.

    The vocabulary is fitted on the training texts, excluding those that `make_stream` holds out for
    this `validation` and `with_test`. `is_legacy` is as for `load_dataset`.
    """
    is_held_out = np.logical_or(
        *make_validation_masks(dataset.train.y, validation, dataset.groups, with_test)
    )

    def get_texts(split: Split) -> pd.Series:
        return pd.Series([dataset.items[index] for index in split.x[:, 0]])

    column = Column("text", "text").fit(
        get_texts(dataset.train.take(~is_held_out)), is_legacy=is_legacy
    )
    train, test = (s and Split(column.encode(get_texts(s)).astype("f"), s.y) for s in dataset[:2])
    return dataset._replace(
        train=train,  # type: ignore[arg-type]
        test=test,
        items=(),
        brightest=1,
        columns=(column.name,),
        encoding=(column,),
    )
