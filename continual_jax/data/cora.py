"""The Cora citation graph (McCallum et al., 2000; Sen et al., 2008), in LINQS's text form."""

import functools
import io
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from continual_jax.data import files, graphs
from continual_jax.data.labelled import TEST_FRACTION
from continual_jax.data.split import Dataset, Request, Split, hold_out
from continual_jax.errors import UserError, require

URL = "https://raw.githubusercontent.com/tkipf/pygcn/master/data/cora"
CHECKSUMS = {
    "cora.content": "sha256:b8ebed0fd45e53995abafd1b70cf6a9fcc8f86abc5826d69b97fe6ca46e9c8ee",
    "cora.cites": "sha256:ec1a372391b7f0f60a6aff0084e8abd8f19f0faa7e1f2441a41c492042d5945e",
}


def load(request: Request) -> Dataset:
    """Loads Cora with node indices as inputs, which `graphs.expand_neighbourhoods` later replaces.

    A fifth of each class is the test set, as in the HTCL paper.
    """
    papers, citations = (_read_table(name, request.data_dir) for name in CHECKSUMS)
    words = papers.iloc[:, 1:-1]
    require(
        words.size and words.isin((0, 1)).all(axis=None) and papers[0].is_unique,
        "cora.content is truncated or damaged: a row is an id, flags of 0 or 1, and a class",
    )
    edge_index = [
        pd.Index(papers[0]).get_indexer(pd.Index(citations[column])) for column in citations
    ]
    require(
        len(edge_index) == 2 and np.min(edge_index) >= 0,
        "cora.cites must hold pairs of ids that cora.content lists: is one of them truncated?",
    )
    adjacency = csr_array((np.ones(len(citations)), tuple(edge_index)), shape=(len(papers),) * 2)
    labels, names = pd.factorize(papers.iloc[:, -1], sort=True)
    train, test = hold_out(Split(np.arange(len(papers)), labels.astype(np.int32)), TEST_FRACTION)
    features = csr_array(words.to_numpy(float))
    expand_stream = functools.partial(
        graphs.expand_neighbourhoods, adjacency + adjacency.T, features, request.with_test
    )
    shape = (graphs.NEIGHBOUR_ROW_COUNT, words.shape[1])
    source = (
        words.to_numpy(np.uint8),
        np.array(edge_index, np.int64),
        graphs.NEIGHBOUR_ROW_COUNT,
        graphs.MAX_ENTRY_COUNT,
    )
    return Dataset(
        train, test, tuple(names), {}, 1, sparse=shape, finalise_stream=expand_stream, source=source
    )


def _read_table(name: str, data_dir: Path | None) -> pd.DataFrame:
    """Reads the tab-separated file `name` from `data_dir`, or downloads it if that is None."""
    if data_dir is None:
        path = files.download_file(
            f"{URL}/{name}", CHECKSUMS[name], "cora", required_files=CHECKSUMS
        )
    else:
        path = files.find_file(data_dir, (name, "cora.tgz"), ("cora", "Cora"))
    content = path.read_bytes() if path.name == name else files.read_member(path, name)
    try:
        return pd.read_csv(io.BytesIO(content), sep="\t", header=None)
    except ValueError as error:
        raise UserError(f"{path} is truncated or damaged ({type(error).__name__})") from error
