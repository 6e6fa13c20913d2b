import pytest

from continual_jax.errors import UserError
from continual_jax.models.mlp import MLP
from htcl_jax import parse_method
from htcl_jax.sweeping.plan import make_plan
from tests.toys import FLAGS, make_toy_network, make_toy_stream

STREAM = make_toy_stream(task_count=5)


def make_method(text, module=None):
    return parse_method(text, make_toy_network(STREAM, module), FLAGS)


@pytest.mark.parametrize("learner", ["er", "ser"])
def test_same_bytes_gets_the_smallest_buffer_that_carries_as_much(learner):
    control, target = make_method(f"{learner}+same-bytes"), make_method(f"{learner}+htcl-mem")
    smaller = make_method(f"{learner}:buffer={control.settings['buffer'] - 1}")
    assert smaller.carried_bytes() < target.carried_bytes() <= control.carried_bytes()


@pytest.mark.parametrize("size", [2, 3])
def test_same_compute_trains_at_least_the_epochs_of_a_search(size):
    def count_epochs(wrapper):
        wrapped = make_method(f"er+{wrapper}:group_size={size}")
        nodes = make_plan([wrapped], [(0, 1, 2, 3, 4)], [0]).nodes
        return wrapped.settings["epochs"] * sum(node.operation.kind == "train" for node in nodes)

    assert count_epochs("search") <= count_epochs("same-compute") < 2 * count_epochs("search")


def test_the_control_wrappers_have_the_expected_search_and_merge_settings():
    names = ("er+search", "er+htcl:search=false", "er+fedavg", "er+fedprox:mu=0.5")
    actual = [
        (m.search, len(m.stages), m.groups, m.settings["proximal"]) for m in map(make_method, names)
    ]
    pairs, singles = (2, 2, 1), (1,) * 5
    assert actual == [
        (True, 0, pairs, 0),
        (False, 1, pairs, 0),
        (False, 1, singles, 0),
        (False, 1, singles, 0.5),
    ]


def test_exact_curvature_is_rejected_for_a_large_model():
    with pytest.raises(UserError, match="at most 5,000 weights, and this one has 7,002"):
        make_method("er+htcl:curvature=exact", MLP((1000,), 2))
