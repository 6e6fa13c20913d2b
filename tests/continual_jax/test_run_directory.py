import json
import shutil

import numpy as np
import pandas as pd
import pytest

from continual_jax.errors import UserError
from continual_jax.runs import checkpoints
from continual_jax.runs.run_directory import (
    compute_digest,
    open_run,
    read_manifest,
    write_atomically,
)
from continual_jax.runs.tables import read_table, write_tables


def open_and_close_run(directory, settings=None, methods=None):
    with open_run(directory, "htcl", settings or {"hidden": (4, 4)}, methods or {}):
        pass


def test_methods_accumulate_and_a_conflicting_setting_is_rejected(tmp_path):
    open_and_close_run(tmp_path, methods={"a": {"x": 1}})
    open_and_close_run(tmp_path, methods={"b": {"x": 2}})
    with pytest.raises(UserError, match=r"hidden = \[4, 4\], not \[8\]"):
        open_and_close_run(tmp_path, {"hidden": (8,)}, {"c": {}})
    assert list(read_manifest(tmp_path, "htcl")["methods"]) == ["a", "b"]


def test_a_directory_of_unrelated_files_is_not_modified(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(UserError, match="not a run directory"):
        open_and_close_run(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["summary.csv"]


def test_a_concurrent_writer_is_rejected(tmp_path):
    with open_run(tmp_path, "htcl", {}, {}), pytest.raises(UserError, match="another process"):
        open_and_close_run(tmp_path)


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"kind": "htcl", "format": 99}))
    with pytest.raises(UserError, match="format 99"):
        open_and_close_run(tmp_path)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), write_atomically(path) as partial:
        partial.write_text("ne")
        raise OSError("disk full")
    assert path.read_text() == "old"


def test_a_truncated_checkpoint_is_reported(tmp_path):
    checkpoints.save_checkpoint(tmp_path / "c", {"a": np.random.default_rng(0).normal(size=10_000)})
    largest_file = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size)
    largest_file.write_bytes(largest_file.read_bytes()[:1000])
    with pytest.raises(UserError, match="missing or damaged"):
        checkpoints.load_checkpoint(tmp_path / "c")


def test_a_checkpoint_larger_than_the_disk_is_rejected_before_writing(tmp_path):
    oversized_array = np.broadcast_to(np.uint8(0), shutil.disk_usage(tmp_path).total)
    with pytest.raises(OSError, match=r"No space left.*checkpoint"):
        checkpoints.save_checkpoint(tmp_path / "checkpoint", {"array": oversized_array})
    assert not list(tmp_path.iterdir())


def test_a_changed_method_archives_its_earlier_version_and_tables(tmp_path, caplog):
    original_methods = {"a": {"code": "1"}, "b": {"code": "1"}}
    changed_methods = {"a": {"code": "2"}}
    open_and_close_run(tmp_path, methods=original_methods)
    (tmp_path / "summary.csv").write_text("first")
    open_and_close_run(tmp_path, methods=changed_methods)
    archived_name = f"a@{compute_digest(original_methods['a'])[:8]}"
    assert read_manifest(tmp_path, "htcl")["methods"] == original_methods | changed_methods | {
        archived_name: original_methods["a"]
    }
    assert (tmp_path / "earlier/1/summary.csv").read_text() == "first"
    (line,) = caplog.messages
    assert "computing a again, since this has changed: code." in line and archived_name in line

    open_and_close_run(tmp_path, methods=original_methods)  # The original code reuses its results.
    assert len(caplog.messages) == 1
    assert read_manifest(tmp_path, "htcl")["methods"]["a"] == original_methods["a"]


def test_a_long_order_is_written_once_and_round_trips(tmp_path):
    orders = ["-".join(map(str, tasks)) for tasks in (range(300), range(300)[::-1])]
    table = pd.DataFrame({"order": pd.Series(orders * 1000, dtype=object), "accuracy": 1.5})
    write_tables(tmp_path, {"accuracy": table})
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 10 * len(table)
    pd.testing.assert_frame_equal(read_table(tmp_path, "accuracy"), table)
