"""20 Newsgroups, Cora, the sine waves, permuted and rotated images, and TensorFlow Datasets."""

import functools
import hashlib
import http.server
import io
import shutil
import tarfile
import threading

import numpy as np
import pytest
from PIL import Image

from continual_jax.data import cora, newsgroups, transformed
from continual_jax.data.choice import DataChoice
from continual_jax.data.loading import load_dataset
from continual_jax.data.split import Dataset, Split
from continual_jax.errors import UserError
from htcl_jax import Experiment
from htcl_jax.study.setup import prepare_experiment

WORDS = ["apple", "banana", "cherry", "damson", "elder", "fig", "grape", "hazel"]


def load_stream(data, data_dir=None, **settings):
    return prepare_experiment(
        Experiment(data=data, data_dir=data_dir, methods=(), **settings)
    ).stream


def write_posts(directory):
    for part, extra in (("train", "common"), ("test", "unseen")):
        for index, word in enumerate(WORDS):
            group = directory / f"20news-bydate-{part}" / f"group.{index}"
            group.mkdir(parents=True)
            for post_index in range(3):
                post = f"Newsgroups: secret{index}\nFrom: é\n\n{word} {extra}\n"
                (group / str(post_index)).write_bytes(post.encode("latin-1"))


def write_graph(directory):
    directory.mkdir(parents=True)
    rows = [f"{90 - n}\t{n % 2}\t1\t{n % 3 % 2}\tclass{n % 4}\n" for n in range(20)]
    (directory / "cora.content").write_text("".join(rows))
    (directory / "cora.cites").write_text("".join(f"{90 - n}\t{86 - n}\n" for n in range(16)))


def make_archive(directory, path):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz") as tar_file:
        tar_file.add(directory, directory.name)
    return path


def assert_streams_equal(actual, expected):
    for a, b in zip(
        actual.train + actual.evaluation, expected.train + expected.evaluation, strict=True
    ):
        np.testing.assert_array_equal(a.x, b.x)
        np.testing.assert_array_equal(a.y, b.y)


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """The URL of a local server for the directory `tmp_path / "served"`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    monkeypatch.setenv("CONTINUAL_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def compute_checksum(path):
    return f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"


def test_headers_and_test_posts_add_nothing_to_the_vocabulary(tmp_path):
    write_posts(tmp_path)
    stream = load_stream("20newsgroups", tmp_path)
    assert (stream.train[0].x[..., 1] != 0).sum(axis=1).tolist() == [2] * 8
    assert (stream.evaluation[1].x[..., 1] != 0).sum(axis=1).tolist() == [1] * 12
    assert max(split.x[..., 0].max() for split in stream.train) == len(WORDS)
    shutil.rmtree(tmp_path / "20news-bydate-test")
    assert load_stream("20newsgroups", tmp_path, evaluate="validation").tasks == 2
    with pytest.raises(UserError, match="has no test posts"):
        load_stream("20newsgroups", tmp_path)


def test_the_newsgroups_download_is_verified_and_equals_the_local_files(
    tmp_path, server_url, monkeypatch
):
    write_posts(tmp_path / "posts")
    archive_path = make_archive(tmp_path / "posts", tmp_path / "served" / "1234")
    monkeypatch.setattr(newsgroups, "URL", f"{server_url}/1234")
    with pytest.raises(UserError, match=r"checksum is wrong\): put 20news-bydate.tar.gz in"):
        load_stream("20newsgroups")
    monkeypatch.setattr(newsgroups, "CHECKSUM", compute_checksum(archive_path))
    assert_streams_equal(
        load_stream("20newsgroups"), load_stream("20newsgroups", tmp_path / "posts")
    )


def test_cora_is_the_same_from_a_download_a_directory_or_an_archive(
    tmp_path, server_url, monkeypatch
):
    monkeypatch.setattr(cora, "URL", server_url)
    with pytest.raises(UserError, match=r"put cora\.content, cora\.cites in a directory"):
        load_stream("cora")
    write_graph(tmp_path / "served")
    for path in (tmp_path / "served").iterdir():
        monkeypatch.setitem(cora.CHECKSUMS, path.name, compute_checksum(path))
    archive_path = make_archive(tmp_path / "served", tmp_path / "packed" / "cora.tgz")
    assert_streams_equal(load_stream("cora"), load_stream("cora", tmp_path / "served"))
    assert_streams_equal(load_stream("cora"), load_stream("cora", archive_path.parent))


@pytest.mark.parametrize(
    ("name", "length"), [("content", 0), ("content", 60), ("content", 68), ("cites", 9)]
)
def test_a_truncated_cora_file_is_reported(tmp_path, name, length):
    write_graph(tmp_path / "cora")
    path = tmp_path / "cora" / f"cora.{name}"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match=rf"cora\.{name}.*truncated"):
        load_stream("cora", tmp_path)


def test_real_cora_has_the_papers_three_tasks(data_dir):
    stream = load_stream("cora", data_dir("cora"))
    assert list(map(len, stream.head.classes)) == [2, 2, 3]
    parts = zip(stream.train, stream.validation, stream.evaluation, strict=True)
    # The published sizes of the classes, in alphabetical order.
    assert [sum(len(s.y) for s in task) for task in parts] == [
        298 + 418,
        818 + 426,
        217 + 180 + 351,
    ]


@pytest.mark.slow
def test_real_newsgroups_has_its_published_sizes(data_dir):
    stream = load_stream("20newsgroups", data_dir("20newsgroups"))
    assert sum(len(split.y) for split in stream.train + stream.validation) == 11_314
    assert sum(len(split.y) for split in stream.evaluation) == 7_532
    assert max(split.x[..., 0].max() for split in stream.train) == 19_999


def test_sine_targets_are_waves_with_a_variance_of_one():
    stream = load_stream("sine", tasks=6)
    x, y = (np.concatenate(column) for column in zip(*stream.train, strict=True))
    np.testing.assert_allclose(y, x[:, 1] * np.sin(x[:, 0] + x[:, 2]), atol=1e-6)
    assert (stream.tasks, y.var()) == (6, pytest.approx(1, abs=0.05))
    assert not set(x[:, 0]) & set(stream.evaluation[0].x[:, 0])


IMAGES = np.random.default_rng(0).integers(256, size=(4, 6, 6, 1), dtype=np.uint8)


def test_the_middle_task_of_a_rotated_stream_is_a_quarter_turn():
    split = Split(IMAGES, np.array([0, 1, 0, 1]))
    dataset = transformed.repeat_per_task(
        Dataset(split, split, (0, 1), {}, 255), transformed.rotate, 2
    )
    np.testing.assert_array_equal(dataset.test.x, np.r_[IMAGES, np.rot90(IMAGES, axes=(1, 2))])
    assert [dataset.names[c] for c in dataset.test.y] == [0, 1] * 4
    assert dataset.tasks == {0: (0, 1), 1: (2, 3)}


def test_a_permuted_task_applies_one_permutation_to_every_image():
    columns = [transformed.permute(IMAGES, task, 3).reshape(4, -1).T.tolist() for task in (0, 1)]
    assert columns[0] != columns[1]
    assert sorted(columns[0]) == sorted(columns[1]) == sorted(IMAGES.reshape(4, -1).T.tolist())


def test_vocabulary_ties_are_broken_alphabetically(tmp_path, monkeypatch):
    write_posts(tmp_path)
    monkeypatch.setattr(newsgroups, "VOCABULARY", 4)
    term_counts = [
        (task.x[..., 1] > 0).sum(axis=1) for task in load_stream("20newsgroups", tmp_path).train
    ]
    # All posts have "common". Each group has a unique word; three fit in the vocabulary.
    assert np.concatenate(term_counts).tolist() == [2] * 6 + [1] * 10


def test_generated_data_is_identified_by_its_parameters_and_not_its_values():
    images = Dataset(Split(IMAGES, np.arange(4)), None, (0, 1, 2, 3), {}, 255)
    datasets = [
        *(load_dataset(DataChoice("sine"), True, tasks=tasks) for tasks in (2, 3)),
        *(transformed.repeat_per_task(images, transformed.rotate, tasks) for tasks in (2, 3)),
        transformed.repeat_per_task(images, transformed.permute, 3),
    ]
    assert len({repr(dataset.identity) for dataset in datasets}) == len(datasets)
    for dataset in datasets:
        perturbed = dataset._replace(train=Split(dataset.train.x + 1, dataset.train.y))
        assert repr(perturbed.identity) == repr(dataset.identity)


@pytest.fixture(scope="module")
def tfds_directory(tmp_path_factory):
    """A directory in which TensorFlow Datasets has prepared the bundled digits."""
    pytest.importorskip("array_record", reason="TFDS installs it on Linux alone")
    import tensorflow_datasets as tfds

    from continual_jax.data import digits

    class BundledDigits(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "picture": tfds.features.Image(shape=(8, 8, 1)),
                "digit": tfds.features.ClassLabel(num_classes=10),
            }
            return self.dataset_info_from_configs(
                features=tfds.features.FeaturesDict(features), supervised_keys=tuple(features)
            )

        def _split_generators(self, manager):
            return {part: self._generate_examples(part) for part in ("train", "test")}

        def _generate_examples(self, part):
            for index, (x, y) in enumerate(zip(*digits.load(part), strict=True)):
                # Encoding an array is the one step that would need TensorFlow.
                Image.fromarray(x[..., 0]).save(png := io.BytesIO(), "png")
                yield index, {"picture": png.getvalue(), "digit": y}

    directory = tmp_path_factory.mktemp("tfds")
    offline_config = tfds.download.DownloadConfig(try_download_gcs=False)
    BundledDigits(data_dir=directory, file_format="array_record").download_and_prepare(
        download_config=offline_config
    )
    return directory


def test_a_prepared_tfds_dataset_loads_without_modifying_its_directory(tfds_directory):
    before = {path: path.stat().st_mtime_ns for path in tfds_directory.rglob("*")}
    actual = load_dataset(DataChoice("tfds:bundled_digits", tfds_directory), with_test=True)
    expected = load_dataset(DataChoice("digits"), with_test=True)
    for actual_split, expected_split in zip(actual[:2], expected[:2], strict=True):
        rows = [
            sorted(zip(map(bytes, s.x), s.y.tolist(), strict=True))
            for s in (actual_split, expected_split)
        ]
        assert rows[0] == rows[1]
    assert load_stream("tfds:bundled_digits", tfds_directory, pixels=4).train[0].x.shape[1:] == (
        4,
        4,
        1,
    )
    assert {path: path.stat().st_mtime_ns for path in tfds_directory.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mnist", "not prepared in"),
        ("no_such_set", "has no dataset 'no_such_set'"),
        ("", "has no dataset ''"),
        ("imdb_reviews", "not an image-classification set"),
    ],
)
def test_an_unusable_tfds_dataset_is_rejected_with_the_cause(tfds_directory, name, message):
    with pytest.raises(UserError, match=message):
        load_dataset(DataChoice(f"tfds:{name}", tfds_directory), with_test=True)
