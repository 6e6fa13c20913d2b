import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from continual_jax.errors import UserError
from htcl_jax import choose_orders, parse_method
from htcl_jax.orders import compute_group_sizes
from htcl_jax.sweeping.plan import make_plan
from htcl_jax.sweeping.schedule import ReadyQueue, estimate_live_bytes
from tests.toys import make_toy_network, make_toy_stream


def make_toy_plan(texts, task_count=5, orders="all"):
    network = make_toy_network(make_toy_stream(task_count))
    return make_plan(
        [parse_method(t, network) for t in texts], choose_orders(task_count, orders), [0]
    )


@pytest.mark.parametrize(
    ("methods", "training_count"),
    [
        (["er"], 5 + 20 + 60 + 120 + 120),
        (["er+htcl"], 25 + 10 * 9 + 30),
        (["er+htcl", "er+htcl:levels=3", "er+htcl:levels=5"], 145),
        (["er", "er+htcl"], 325 + 145 - 25),
        (["er", "er:lr=0.01"], 325),
        (["er", "er:lr=0.02"], 650),
        (["joint"], 1),
    ],
)
def test_equal_histories_are_trained_once(methods, training_count):
    assert (
        sum(node.operation.kind == "train" for node in make_toy_plan(methods).nodes)
        == training_count
    )


@pytest.mark.parametrize("method", ["er", "er+htcl:levels=3", "er+htcl:group_size=3"])
def test_a_sweep_of_720_orders_has_few_live_states(method):
    nodes = make_toy_plan([method], task_count=6).nodes
    queue, finished = ReadyQueue(nodes), set()
    while node := queue.pop():
        assert finished.issuperset(node.parents)
        queue.mark_finished(node)
        finished.add(node)
    assert finished == set(nodes)
    state_bytes = nodes[0].operation.nbytes
    assert 5 <= estimate_live_bytes(nodes, worker_count=0) // state_bytes <= 30


@given(st.integers(2, 12), st.integers(1, 40))
def test_sampled_orders_are_distinct_permutations_and_extend_smaller_samples(
    task_count, order_count
):
    order_count = min(order_count, math.factorial(task_count))
    orders = choose_orders(task_count, order_count)
    assert len(set(orders)) == order_count
    assert all(sorted(order) == list(range(task_count)) for order in orders)
    assert set(choose_orders(task_count, max(order_count // 2, 1))) <= set(orders)


def test_groups_are_consecutive_and_the_last_may_be_shorter():
    assert compute_group_sizes((2,), 5) == (2, 2, 1)
    assert compute_group_sizes((3, 3, 4), 10) == (3, 3, 4)


def test_all_orders_of_twenty_tasks_are_rejected():
    with pytest.raises(UserError, match="all orders of 20 tasks"):
        choose_orders(20, "all")
