"""The accelerator's schedule, run on a CPU: its batches, programs, memory and results."""

import collections
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.data.split import Split
from continual_jax.kernels.target import trace_for
from continual_jax.runs.devices import create_mesh
from continual_jax.stream import pool
from htcl_jax import Sweep, choose_orders, parse_method
from htcl_jax.sweeping.levels import group_by_level, make_schedule
from htcl_jax.sweeping.mesh_runner import MeshRunner
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.programs import compute_checksum
from htcl_jax.sweeping.stacks import StackPrograms
from htcl_jax.sweeping.supervised import SupervisedWorkload, select_tasks
from htcl_jax.sweeping.widths import choose_widths, split_level
from tests.toys import FLAGS, assert_trees_close, make_toy_network, make_toy_stream

STREAM = make_toy_stream(5)
WRAPPERS = ("ser+htcl:probes=1,catch_up=1", "ser+htcl-mem:memory=exemplars,steps=2")


def parse_methods(stream, *texts):
    return [parse_method(text, make_toy_network(stream), FLAGS) for text in texts]


def schedule_sweep(text, orders, stream=STREAM, memory_bytes=80 << 30):
    plan = make_plan(parse_methods(stream, text), orders, [0])
    mesh = create_mesh(jax.devices()[:1])
    runner = MeshRunner(SupervisedWorkload(stream), mesh, None, memory_bytes)
    with trace_for("gpu"):
        return runner, runner.schedule_nodes(plan.nodes, plan.nodes)


def list_trainings(schedule):
    return [batch for batch in schedule.batches if batch.nodes[0].is_training]


@pytest.fixture
def dispatches(monkeypatch):
    """The executables that get called, in turn."""
    calls, original_call = [], jax.stages.Compiled.__call__
    monkeypatch.setattr(
        jax.stages.Compiled, "__call__", lambda c, *a: calls.append(c) or original_call(c, *a)
    )
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(("texts", "max_programs"), [(("er",), 6), (WRAPPERS, 16)])
def test_120_orders_take_few_programs_and_give_the_cpu_schedules_results(
    texts, max_programs, dispatches, float64, monkeypatch
):
    methods, orders = parse_methods(STREAM, *texts), choose_orders(5, "all")
    uploads, device_put = [], jax.device_put
    with trace_for("gpu"), monkeypatch.context() as patch:
        patch.setattr(jax, "device_put", lambda a, to: uploads.append(a) or device_put(a, to))
        actual = Sweep(STREAM, methods, orders).run()
    assert len(set(dispatches)) <= max_programs
    assert len(dispatches) <= 60
    # Each split's inputs are transferred once.
    splits = (STREAM.train, STREAM.evaluation, STREAM.validation)[: 1 + len(texts)]
    sizes = [sum(len(split.y) for split in part) for part in splits]
    assert sorted(len(array) for array in uploads if array.ndim > 1) == sorted(sizes)
    expected = Sweep(STREAM, methods, orders).run()
    for name in ("runs", "accuracy", "groups", "merges", "confusion"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), rtol=1e-9)
    for text, order in itertools.product(texts, orders):
        assert_trees_close(*(r.final_state(text, 0, order) for r in (actual, expected)))


@pytest.mark.parametrize("overhead_lanes", [1, 4, 12, 32])
def test_325_trainings_take_at_most_400_lanes(overhead_lanes):
    sizes = [5, 20, 60, 120, 120]
    widths = choose_widths(sizes, 1000, overhead_lanes, max_count=2)
    batches = [pair for size in sizes for pair in split_level(size, widths, overhead_lanes)]
    assert 325 <= sum(width * count for width, count in batches) <= 400


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=6), st.integers(1, 200), st.integers(1, 32)
)
def test_widths_fit_in_memory_and_cover_every_level(sizes, max_width, overhead_lanes):
    widths = choose_widths(sizes, max_width, overhead_lanes, max_count=2)
    assert max(widths) <= min(max_width, max(sizes))
    for size in sizes:
        lane_count = sum(width * n for width, n in split_level(size, widths, overhead_lanes))
        assert size <= lane_count < size + max(widths)


def test_one_orders_six_orderings_train_in_one_batch():
    _, schedule = schedule_sweep("er+search:group_size=3", [(0, 1, 2)], make_toy_stream(3))
    assert [len(batch.nodes) for batch in list_trainings(schedule)] == [3, 6, 6]


def test_orders_are_scheduled_in_blocks_if_a_level_exceeds_memory():
    _, unblocked = schedule_sweep("er", choose_orders(5, "all"))
    state_bytes = unblocked.batches[0].nodes[0].operation.nbytes
    assert 120 * state_bytes <= unblocked.device_bytes <= 140 * state_bytes
    assert sum(batch.width for batch in list_trainings(unblocked)) <= 400
    _, blocked = schedule_sweep("er", choose_orders(5, "all"), memory_bytes=150 * state_bytes)
    assert blocked.device_bytes <= 30 * state_bytes
    assert sum(len(batch.nodes) for batch in list_trainings(blocked)) == 325


PLAN = make_plan(
    parse_methods(STREAM, "er", "er+htcl:levels=3", "ncm"), choose_orders(5, 20), [0, 1]
)
WORKLOAD = SupervisedWorkload(STREAM)


@given(st.integers(1, 4), st.integers(1, 40), st.integers(1, 2000), st.integers(0, 500))
def test_every_nodes_parents_are_in_their_slots_when_it_runs(
    device_count, width, block_size, done_count
):
    pending, contents = PLAN.nodes[done_count:], {}
    levels = group_by_level(PLAN.nodes, block_size, WORKLOAD.get_signature)
    schedule = make_schedule(levels, dict.fromkeys(pending, width), device_count)

    def list_cells(node):
        return [(node.operation.layouts[part], slot) for part, slot in schedule.slots[node].items()]

    def write_slots(nodes):
        cells = [(cell, node) for node in nodes for cell in list_cells(node)]
        assert len(dict(cells)) == len(cells)
        assert all(slot.row < schedule.capacities[layout] for (layout, slot), _ in cells)
        contents.update(cells)

    for nodes, _, uploads in schedule.batches:
        assert len(nodes) <= width * device_count
        assert len(set(map(WORKLOAD.get_signature, nodes))) == 1
        assert set(uploads).isdisjoint(pending)
        write_slots(uploads)
        for parent in (parent for node in nodes for parent in node.parents):
            assert all(contents[cell] is parent for cell in list_cells(parent))
        write_slots(nodes)
    scheduled = [node for batch in schedule.batches for node in batch.nodes]
    assert collections.Counter(scheduled) == collections.Counter(pending)


def test_four_devices_each_hold_a_quarter_of_the_states():
    plan = make_plan(parse_methods(STREAM, "er"), choose_orders(5, "all"), [0])
    levels = group_by_level(plan.nodes, len(plan.nodes), WORKLOAD.get_signature)
    one_device, four_devices = (
        make_schedule(levels, dict.fromkeys(plan.nodes, 120 // n), n) for n in (1, 4)
    )
    assert four_devices.device_bytes == pytest.approx(one_device.device_bytes / 4, rel=0.05)


@pytest.mark.slow
def test_settings_batched_in_one_program_match_their_separate_runs(float64, dispatches):
    stream = make_toy_stream(2)
    texts = [f"der:lr={lr},alpha={alpha}" for lr in (0.1, 0.02) for alpha in (0.1, 1)]
    results = Sweep(stream, parse_methods(stream, *texts), [(0, 1)], lanes=4, devices=1).run()
    assert len(set(dispatches)) == len(["create", "init", "train", "evaluate", "read"])
    (single_method,) = parse_methods(stream, texts[-1])
    expected = (
        Sweep(stream, [single_method], [(0, 1)], lanes=1)
        .run()
        .final_state(single_method.name, 0, (0, 1))
    )
    assert_trees_close(results.final_state(single_method.name, 0, (0, 1)), expected)
    assert results.runs["accuracy"].nunique() > 1


@pytest.mark.slow
def test_an_order_free_method_runs_on_the_host_under_an_accelerator_schedule():
    stream = make_toy_stream(2)
    with trace_for("gpu"):
        sweep = Sweep(stream, parse_methods(stream, "finetune", "ncm"), choose_orders(2, "all"))
        records = sweep.run()._sources[1].records
    for node in sweep.plan.nodes:
        assert (records[node.key]["width"] == 0) == (node.operation.method.name == "ncm")


@pytest.mark.slow
def test_every_program_of_htcl_lowers_for_cuda_and_tpu_in_true_float32_and_in_place(monkeypatch):
    class LowerForAccelerators:
        def __init__(self, *arguments, **options):
            self._function = jit(*arguments, **options)

        def lower(self, *arguments):
            return self._function.trace(*arguments).lower(lowering_platforms=("cuda", "tpu"))

    jit = jax.jit
    runner, schedule = schedule_sweep(WRAPPERS[0], choose_orders(3, "all"), make_toy_stream(3))
    widths = {runner.cache.get_program(batch.nodes[0]): batch.width for batch in schedule.batches}
    # The groups have two tasks and one, and a finish runs the merge's program.
    assert sorted(p.name for p in widths) == [
        "evaluate",
        "init",
        "merge",
        "select",
        "start",
        "train",
    ]
    monkeypatch.setattr(jax, "jit", LowerForAccelerators)
    for program, width in widths.items():
        with trace_for("gpu"):
            text = StackPrograms(runner.mesh, schedule.capacities).lower_batch(program, width)
        assert "tf.aliasing_output" in text.as_text() or "jax.buffer_donor" in text.as_text()
        assert ("HIGHEST" in text.as_text()) == (program.name not in ("init", "start"))


def test_select_tasks_returns_the_requested_tasks_and_zero_padding():
    stream = make_toy_stream(3)
    data, sizes = pool(stream.train, range(3)), [len(split.y) for split in stream.train]
    with select_tasks(data, sizes, np.array([0, -1]), sizes[2]) as examples:
        assert_trees_close(examples, stream.task(0).train, 0)
    with select_tasks(data, sizes, np.array([0, 2]), sizes[1] + sizes[2]) as examples:
        assert_trees_close(examples, pool(stream.train, [0, 2]), 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "kind"), [("ser", "train"), ("er+htcl-mem:memory=exemplars,steps=2", "merge")]
)
def test_lanes_read_one_copy_of_the_data_and_need_no_more_memory_than_estimated(text, kind):
    # Even a batch of 512 rows is a small part of such a task.
    stream = make_toy_stream(3).map(lambda x, y: Split(np.tile(x, (800, 64)), np.tile(y, 800)))
    runner, schedule = schedule_sweep(text, [(0, 1, 2)], stream)
    node = next(b.nodes[0] for b in schedule.batches if b.nodes[0].operation.program_kind == kind)
    program = runner.cache.get_program(node)
    with trace_for("gpu"):
        lowered = StackPrograms(runner.mesh, schedule.capacities).lower_batch(program, 2)
    lane_bytes = lowered.compile().memory_analysis().temp_size_in_bytes / 2
    assert lane_bytes < stream.train[-1].x.nbytes / 2
    assert lane_bytes < 2 * program.lane_bytes  # Lanes are given under half of the memory.


@given(st.sampled_from(["float32", "bfloat16", "int8", "uint32"]), st.integers(0, 191))
def test_the_checksum_changes_with_any_bit_and_with_the_order(dtype, bit):
    data = np.arange(24, dtype=np.uint8)
    flipped = data ^ np.packbits(np.arange(192) == bit)
    variants = [array.view(jax.numpy.dtype(dtype)) for array in (data, flipped)]
    trees = [(array, np.ones(2, bool)) for array in (*variants, variants[0][::-1])]
    checksums = [int(jax.jit(compute_checksum)(tree)) for tree in trees]
    assert len(set(checksums)) == 3
    assert checksums == list(map(compute_checksum, trees))
