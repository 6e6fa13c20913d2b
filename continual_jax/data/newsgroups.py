"""20 Newsgroups (Lang, 1995; Rennie's split by date), as sparse TF-IDF features."""

import hashlib
from pathlib import Path, PurePosixPath

import numpy as np
from scipy.sparse import csr_array

from continual_jax import sparse
from continual_jax.data import files
from continual_jax.data.split import Dataset, Part, Request, Split
from continual_jax.errors import require
from continual_jax.stream import Stream

URL = "https://ndownloader.figshare.com/files/5975967"
CHECKSUM = "sha256:8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610"
VOCABULARY = 20_000
MAX_TERM_COUNT = 128  # Per post; the terms with the highest TF-IDF weights are stored.
_ARCHIVE = "20news-bydate.tar.gz"


def load(request: Request) -> Dataset:
    """Loads the dataset with post indices as inputs.

    `Dataset.finalise_stream` replaces them with TF-IDF features fitted on the training posts. With
    `request.raw`, the texts are returned in `Dataset.items` instead.
    """
    if request.data_dir is None:
        path = files.download_file(URL, CHECKSUM, "20newsgroups", _ARCHIVE)
    else:
        names = ("20news-bydate-train", _ARCHIVE)
        path = files.find_file(request.data_dir, names, ("20news-bydate", "20newsgroups"))
    train, test = _read_posts(path, "train"), _read_posts(path, "test") if request.with_test else []
    groups = sorted({group for group, _ in train})
    test_only_groups = {group for group, _ in test} - set(groups)
    require(not test_only_groups, f"{path} has no training posts of {sorted(test_only_groups)}")
    texts = np.array([text for _, text in train + test], object)
    labels = np.array([groups.index(group) for group, _ in train + test], np.int32)
    posts = Split(np.arange(len(texts))[:, None], labels)

    def vectorise_stream(stream: Stream) -> Stream:
        from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer

        counts = csr_array(CountVectorizer(stop_words="english").fit_transform(texts))
        train_indices = np.concatenate([split.x[:, 0] for split in stream.train])
        term_totals = counts[train_indices].sum(axis=0)
        # Break ties alphabetically. With scikit-learn's `max_features` they depend on the CPU.
        top_terms = np.argsort(-term_totals, kind="stable")[
            : min(VOCABULARY, (term_totals > 0).sum())
        ]
        counts = counts[:, np.sort(top_terms)]
        tfidf = TfidfTransformer(sublinear_tf=True).fit(counts[train_indices])
        features = sparse.pack(tfidf.transform(counts), MAX_TERM_COUNT)
        return stream.map(lambda post_indices, y: Split(features[post_indices[:, 0]], y))

    train_split = posts.take(posts.x[:, 0] < len(train))
    test_split = posts.take(posts.x[:, 0] >= len(train))
    source = (hashlib.sha256("\0".join(texts).encode()).hexdigest(), VOCABULARY, MAX_TERM_COUNT)
    if request.raw:
        return Dataset(
            train_split, test_split, tuple(groups), {}, 1, source=source[:1], items=texts.tolist()
        )
    return Dataset(
        train_split,
        test_split,
        tuple(groups),
        {},
        1,
        sparse=(VOCABULARY,),
        finalise_stream=vectorise_stream,
        source=source,
    )


def _read_posts(path: Path, part: Part) -> list[tuple[str, str]]:
    """Returns the (newsgroup, body) of each post in `part`, without headers, which leak labels."""
    directory_name = f"20news-bydate-{part}"
    if path.is_dir():
        post_paths = path.with_name(directory_name).glob("*/[0-9]*")
        contents_by_path = {
            f"{directory_name}/{file.parent.name}/{file.name}": file.read_bytes()
            for file in post_paths
        }
    else:
        contents_by_path = files.read_archive(path, f"{directory_name}/*/[0-9]*")
    require(
        contents_by_path,
        f"{path.with_name(directory_name) if path.is_dir() else path} has no {part} posts",
    )
    posts = {
        PurePosixPath(name).parts[-2:]: content.decode("latin-1")
        for name, content in contents_by_path.items()
    }
    return [
        (group, post.replace("\r\n", "\n").partition("\n\n")[2])
        for (group, _), post in sorted(posts.items())
    ]
