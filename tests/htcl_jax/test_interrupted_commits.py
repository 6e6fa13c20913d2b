"""A process that dies between any two writes of a commit leaves a directory that resumes."""

import shutil

import pytest

from continual_jax.runs import checkpoints
from htcl_jax import Sweep, parse_method
from htcl_jax.sweeping import journal, recorder
from tests.toys import FLAGS, assert_trees_close, make_toy_network, make_toy_stream

ORDER = (1, 0, 2)


@pytest.mark.slow
def test_a_sweep_resumes_from_each_step_of_each_commit(tmp_path, monkeypatch):
    stream, run_directory, crash_directories = make_toy_stream(), tmp_path / "run", []
    method = parse_method("er+fedavg", make_toy_network(stream), FLAGS)
    sweep = Sweep(stream, [method], [ORDER], devices=1)

    def copy_directory_after(write):
        def write_and_copy(*args):
            write(*args)
            crash_directories.append(tmp_path / f"{len(crash_directories)}-{args[0].parent.name}")
            shutil.copytree(run_directory, crash_directories[-1])

        return write_and_copy

    run_directory.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "SECONDS_BETWEEN_COMMITS", 0)
        patch.setattr(
            checkpoints, "save_checkpoint", copy_directory_after(checkpoints.save_checkpoint)
        )
        patch.setattr(journal, "write_json", copy_directory_after(journal.write_json))
        expected = sweep.run(journal.Journal(run_directory))
    steps = {directory.name.partition("-")[2] for directory in crash_directories}
    assert steps == {"checkpoints", "frontier", "results"}

    expected_state = expected.final_state(method.name, 0, ORDER)
    for directory in crash_directories:
        saved_records = journal.Journal(directory).records
        actual = sweep.run(journal.Journal(directory))
        records = journal.Journal(directory).records
        assert {key: records[key] for key in saved_records} == saved_records
        assert actual.accuracy.equals(expected.accuracy)
        assert_trees_close(actual.final_state(method.name, 0, ORDER), expected_state, 0)
