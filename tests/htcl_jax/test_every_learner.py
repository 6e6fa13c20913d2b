"""Tests each kind of learner, some with wrappers, for exact resumption and test-label leaks."""

import dataclasses

import numpy as np
import pytest

from continual_jax.data.split import Split
from htcl_jax import Sweep, parse_method
from htcl_jax.sweeping.core_runner import CoreRunner
from htcl_jax.sweeping.journal import Journal
from htcl_jax.sweeping.supervised import SupervisedWorkload
from tests.toys import FLAGS, assert_trees_close, make_toy_network, make_toy_stream

pytestmark = pytest.mark.slow
# One of each kind of state: none, a buffer with logits, a memory, and class means.
WRAPPED_LEARNERS = ("finetune", "ser", "si", "icarl")
WRAPPERS = ("", "+htcl:probes=1,catch_up=0", "+htcl-mem:memory=exemplars,steps=2")
ORDERS = [(0, 1, 2, 3), (3, 1, 0, 2)]


@pytest.mark.parametrize("name", [*WRAPPED_LEARNERS, "gem", "joint", "mixture"])
def test_interruption_and_test_labels_do_not_affect_weights(name, tmp_path, monkeypatch):
    stream = make_toy_stream(4)
    texts = [name + wrapper for wrapper in WRAPPERS] if name in WRAPPED_LEARNERS else [name]
    methods = [
        parse_method(text, make_toy_network(stream), FLAGS | {"buffer": 8}) for text in texts
    ]
    sweep = Sweep(stream, methods, ORDERS, devices=1)
    expected = sweep.run()
    assert expected.failures.empty
    assert (expected.accuracy.groupby("method")["accuracy"].max() > 75).all()
    states = {(t, order): expected.final_state(t, 0, order) for t in texts for order in ORDERS}

    # The same programs are used again, since most of a sweep this small is compilation.
    executor, remaining_calls = sweep.executor, iter(range(len(sweep.plan.nodes) // 2))
    flipped_splits = tuple(Split(x, 1 - y) for x, y in stream.evaluation)
    workload = SupervisedWorkload(dataclasses.replace(stream, evaluation=flipped_splits))
    executor.workload = executor.core_runner.cache.workload = workload
    original_compute = CoreRunner.compute

    def compute_until_killed(*arguments):
        if next(remaining_calls, None) is None:
            raise KeyboardInterrupt
        return original_compute(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CoreRunner, "compute", compute_until_killed)
        sweep.run(Journal(tmp_path))
    assert 0 < len(Journal(tmp_path).records) < len(sweep.plan.nodes)
    resumed = sweep.run(Journal(tmp_path))
    np.testing.assert_allclose(resumed.accuracy["accuracy"], 100 - expected.accuracy["accuracy"])
    for (text, order), state in states.items():
        assert_trees_close(resumed.final_state(text, 0, order), state, tolerance=0)
