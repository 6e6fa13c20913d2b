"""The sweep's fast path for learners whose state is a sum or a union over tasks."""

import collections
import dataclasses
import itertools
import types

import numpy as np
import pytest

import continual_jax as cj
from htcl_jax import Experiment, RunFolder, Sweep, parse_method
from htcl_jax.cli import main
from htcl_jax.methods.wrappers import WRAPPERS
from htcl_jax.study.setup import build_method, prepare_experiment
from htcl_jax.sweeping.plan import make_plan
from tests.toys import assert_trees_close, make_toy_network, make_toy_stream

ORDERS = list(itertools.permutations(range(4)))


def test_a_state_is_keyed_by_its_set_of_tasks():
    method = parse_method("slda", make_toy_network(make_toy_stream(4)))
    plan = make_plan([method], ORDERS, [0])
    kinds = collections.Counter(node.operation.kind for node in plan.nodes)
    assert kinds == {"init": 1, "train": 4, "join": 2**4 - 5, "evaluate": 2**4}
    (single_run,) = make_plan([method], ORDERS[-1:], [0]).runs
    assert {run.group_nodes[-1].deployed.key for run in plan.runs} == {
        single_run.group_nodes[-1].deployed.key
    }


@pytest.mark.slow
@pytest.mark.parametrize("text", ["ranpac:width=30", "mixture"])
def test_orders_run_separately_give_the_same_tables_and_zero_spread(text):
    stream = make_toy_stream(4, "class")
    method = parse_method(text, make_toy_network(stream))
    method_without_join = dataclasses.replace(
        method,
        name="apart",
        build=lambda settings: method.build(settings)._replace(join=None),
    )
    joined_results, separate_results = (
        Sweep(stream, [m], ORDERS, devices=1).run() for m in (method, method_without_join)
    )
    assert [r.summary["trainings"].item() for r in (joined_results, separate_results)] == [4, 64]
    np.testing.assert_array_equal(
        joined_results.accuracy["accuracy"], separate_results.accuracy["accuracy"]
    )
    assert separate_results.runs["accuracy"].nunique() == 1
    for order in ORDERS[::5]:
        expected = separate_results.final_state("apart", 0, order)
        assert_trees_close(joined_results.final_state(text, 0, order), expected, tolerance=0)


@pytest.mark.slow
def test_all_orders_of_ten_tasks_take_ten_summaries(tmp_path, capsys, caplog):
    flags = "--methods ncm --epochs 3 --orders all --scenario class --classes-per-task 1"
    assert main(["run", *flags.split(), "--out", str(tmp_path)]) == 0
    assert "zero by construction, for ncm" in capsys.readouterr().out
    assert "none of these methods uses --epochs" in caplog.text
    run_directory = RunFolder(tmp_path)
    row = run_directory.summary[["orders", "distinct_runs", "trainings", "order_std"]].iloc[0]
    assert row.tolist() == [3_628_800, 1, 10, 0]
    means = np.array([x.mean(axis=0).ravel() for x, _ in run_directory.stream.train])
    is_correct = [
        np.square(x.reshape(len(x), 1, -1) - means).sum(axis=2).argmin(axis=1) == y
        for x, y in run_directory.stream.evaluation
    ]
    assert run_directory.summary["accuracy"].item() == pytest.approx(
        100 * np.mean(list(map(np.mean, is_correct)))
    )


@pytest.mark.parametrize("data", ["digits", "sine"])
def test_the_default_methods_end_with_an_order_free_method_for_the_data(data):
    assert [m.is_order_free for m in prepare_experiment(Experiment(data)).methods] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("settings", "rectified", "option", "value"),
    [
        ({"data": "cifar100"}, True, "power", 0.5),
        ({"data": "cifar100"}, False, "power", 1),
        ({"data": "permuted-mnist"}, False, "side", 28),
    ],
)
def test_a_mixtures_defaults_follow_the_data(settings, rectified, option, value):
    backbone = types.SimpleNamespace(rectified=rectified)
    network = dataclasses.replace(make_toy_network(make_toy_stream()), backbone=backbone)
    method = build_method(Experiment(**settings), "mixture", network, None)
    assert method.settings[option] == value


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "htcl-mem:budget=9000"])
def test_every_wrapper_rejects_an_order_free_learner(wrapper):
    with pytest.raises(cj.UserError, match=r"ncm (has no|takes no|learns)"):
        parse_method(f"ncm+{wrapper}", make_toy_network(make_toy_stream()))
