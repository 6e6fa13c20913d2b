import gc
import weakref

import jax
import numpy as np
import pytest

from casper_jax import Cascade, LossWarning, TaskNetwork
from casper_jax.hypernetworks import end_to_end, network, targets
from casper_jax.store.footprint import compute_footprint
from continual_jax.errors import UserError

pytestmark = pytest.mark.slow


def list_root_networks(cascade):
    return [network.name for network in cascade.describe() if network.in_root]


@pytest.fixture(scope="module")
def saved_store(family, tmp_path_factory):
    """Five networks added one by one, and the levels after each."""
    cascade, levels = family.make_cascade(steps=240), []
    for index in range(5):
        cascade.add(str(index), family.make_fine_tuned(index))
        levels.append(cascade.levels)
        for name in cascade:
            assert (
                family.compute_weight_error(cascade.get(name), family.make_fine_tuned(int(name)))
                <= 0.05
            )
    path = tmp_path_factory.mktemp("store") / "five.casper"
    cascade.save(path)
    return path, levels, cascade


@pytest.mark.slow
def test_the_cascade_adds_a_level_when_it_is_full(saved_store):
    path, levels, _ = saved_store
    assert levels == [1, 1, 2, 2, 3]
    assert list_root_networks(Cascade.load(path)) == list("01234")


@pytest.mark.slow
def test_adding_needs_neither_earlier_data_nor_original_weights(family, tmp_path):
    x = np.random.default_rng(0).normal(size=(64, 32)).astype("f4")
    first_params = family.make_fine_tuned(0)
    inputs = x.copy()
    in_memory = family.make_cascade(tolerance=0.4)
    in_memory.add("first", first_params, apply=family.apply, inputs=inputs)
    in_memory.save(tmp_path / "one")
    originals = [weakref.ref(array) for array in jax.tree.leaves([first_params, inputs])]
    del first_params, inputs
    gc.collect()
    assert all(original() is None for original in originals)

    # The file is too small to contain the inputs, and the next addition gives identical bytes.
    reloaded = Cascade.load(tmp_path / "one")
    assert reloaded.stored_bytes - len(reloaded.state.root.data) < x.nbytes / 4
    for name, cascade in (("live", in_memory), ("reloaded", reloaded)):
        cascade.add("second", family.make_fine_tuned(1), apply=family.apply, inputs=x)
        cascade.save(tmp_path / name)
    assert (tmp_path / "live").read_bytes() == (tmp_path / "reloaded").read_bytes()
    assert list_root_networks(reloaded) == ["first", "second"]


@pytest.mark.slow
def test_independent_networks_stay_within_tolerance_as_the_store_grows(family):
    cascade, sizes = family.make_cascade(fan_out=8), []
    for index in range(0, 8, 2):
        cascade.add_many({str(i): family.make_independent(i) for i in (index, index + 1)})
        sizes.append(cascade.stored_bytes)
        for name in cascade:
            assert (
                family.compute_weight_error(cascade.get(name), family.make_independent(int(name)))
                <= 0.05
            )
    assert 0 < len(list_root_networks(cascade)) < 8
    assert sizes[-1] > sizes[-2]


@pytest.mark.parametrize("steps", [0, 120])
def test_with_inputs_the_tolerance_holds_for_outputs_on_unseen_inputs(family, steps):
    x, x_unseen = (
        np.random.default_rng(0).normal(size=(2, 600, 32)).astype("f4") * 0.8 ** np.r_[:32]
    )
    originals = {
        "a": family.make_fine_tuned(0),
        "b": family.make_independent(1),
        "c": family.make_independent(2),
    }
    cascade = family.make_cascade(steps=steps, tolerance=0.1)
    for name, params in originals.items():
        cascade.add(name, params, apply=family.apply, inputs=x.astype("f4"))
    for name, params in originals.items():
        before, after = (family.apply(p, x_unseen) for p in (params, cascade.get(name)))
        assert 0 < np.square(after - before).mean(0).sum() <= 0.1**2 * before.var(0).sum()


def test_a_network_leaves_the_root_before_its_output_error_is_near_the_tolerance(
    family, monkeypatch
):
    x = np.random.default_rng(0).normal(size=(600, 32)).astype("f4")
    # Reuse one root: a 10-step fit amplifies the rounding differences between tolerances.
    roots, fit = [], end_to_end.fit
    monkeypatch.setattr(end_to_end, "fit", lambda *a, **k: roots.append(fit(*a, **k)) or roots[0])

    def get_root_error(tolerance):
        cascade = family.make_cascade(steps=10, tolerance=tolerance)
        cascade.add("a", family.make_fine_tuned(0), apply=family.apply, inputs=x)
        return cascade.state.entries["a"].error if list_root_networks(cascade) else None

    error = get_root_error(1.0)
    assert get_root_error(1.7 * error) is not None
    assert get_root_error(1.35 * error) is None


@pytest.mark.slow
def test_a_network_that_the_root_forgets_is_stored_as_a_residual(family):
    def add_three_networks(cascade):
        cascade.add_many({"0": family.make_fine_tuned(0)})
        cascade.add_many({"1": family.make_fine_tuned(1), "2": family.make_fine_tuned(2)})
        return family.compute_weight_error(cascade.get("0"), family.make_fine_tuned(0))

    with pytest.warns(LossWarning, match="1 of 3 networks, such as '0'"):
        assert add_three_networks(family.make_cascade(replay=0, residuals=False)) > 0.2
    with_residuals = family.make_cascade(replay=0)
    assert add_three_networks(with_residuals) <= 0.05
    assert list_root_networks(with_residuals) == ["1", "2"]


@pytest.mark.slow
def test_a_root_that_diverges_is_not_used(family, saved_store, monkeypatch):
    cascade = Cascade.load(saved_store[0])
    monkeypatch.setattr(end_to_end, "fit", lambda old, *_, **k: [w * np.nan for w in old.weights])
    cascade.add("new", family.make_fine_tuned(9))
    assert cascade.state.root == saved_store[2].state.root
    assert family.compute_weight_error(cascade.get("new"), family.make_fine_tuned(9)) <= 0.05


@pytest.mark.slow
def test_replace_changes_only_the_named_network(family, saved_store):
    cascade = Cascade.load(saved_store[0])
    cascade.replace("1", family.make_fine_tuned(77))
    assert list(cascade) == list_root_networks(cascade) == list("01234")
    for name, seed in zip(cascade, (0, 77, 2, 3, 4), strict=True):
        assert family.compute_weight_error(cascade.get(name), family.make_fine_tuned(seed)) <= 0.05


@pytest.mark.parametrize("arrangement", ["random", "complementary", "sdr"])
def test_rearranged_networks_are_returned_in_their_original_node_order(family, arrangement):
    cascade = family.make_cascade(arrangement=arrangement)
    cascade.add_many({"0": family.make_fine_tuned(0), "1": family.make_fine_tuned(1)})
    assert list_root_networks(cascade) == ["0", "1"]
    assert cascade.state.root_payloads["0"].orders.shapes == ((6,),)
    assert family.compute_weight_error(cascade.get("1"), family.make_fine_tuned(1)) <= 0.05


@pytest.mark.slow
def test_networks_of_different_shapes_share_a_root(family):
    other = {"w": np.outer(np.linspace(1, 2, 3), np.linspace(-1, 1, 40)).astype("f4")}
    cascade = family.make_cascade()
    cascade.add_many({"mlp": family.make_fine_tuned(0), "other": other})
    assert list_root_networks(cascade) == ["mlp", "other"]
    assert family.compute_weight_error(cascade.get("other"), other) <= 0.05


def test_a_shared_start_is_stored_once_and_makes_networks_smaller():
    rng = np.random.default_rng(0)
    start = rng.normal(size=(64, 64))
    sizes = []
    for start_argument in (None, start):
        cascade = Cascade(tolerance=0.05)
        for index in range(8):
            tuned = start + 0.01 * rng.normal(size=start.shape)
            cascade.add(str(index), tuned, start=start_argument if index < 2 else None)
        assert np.linalg.norm(cascade.get("7") - tuned) <= 0.05 * np.linalg.norm(tuned)
        sizes.append(cascade.stored_bytes)
    assert len(cascade.state.starts) == 1
    assert sizes[1] < 0.6 * sizes[0]


@pytest.mark.slow
def test_levelwise_fitting_meets_the_tolerance_at_one_level_but_not_at_three(family, saved_store):
    cascade = family.make_cascade(fit="levelwise")
    cascade.add_many({"0": family.make_fine_tuned(0), "1": family.make_fine_tuned(1)})
    assert family.compute_weight_error(cascade.get("0"), family.make_fine_tuned(0)) <= 0.05
    with pytest.warns(LossWarning):
        cascade.add_many({name: family.make_fine_tuned(int(name)) for name in "234"})
    assert cascade.levels == 3
    assert family.compute_weight_error(cascade.get("0"), family.make_fine_tuned(0)) > 0.05


def test_a_step_visits_at_most_the_subtree_limit_and_every_subtree_is_visited(family, monkeypatch):
    visits, original_gradient = [], targets.compute_gradient

    def record_gradient(groups, weights):
        visits.extend(group.parent for group in groups)
        return original_gradient(groups, weights)

    monkeypatch.setattr(targets, "compute_gradient", record_gradient)
    family.make_cascade(subtrees=2, steps=4).add_many(
        {str(i): family.make_fine_tuned(i) for i in range(8)}
    )
    assert len(visits) == 2 * 4 * end_to_end._NEW_ROOT_STEP_FACTOR
    assert len(set(visits)) == 4


def test_regeneration_has_at_most_three_live_networks(family, monkeypatch):
    generated, live_counts = [], []

    def track_child(weights, identity, start, child):
        generated.append(weakref.ref(result := np.zeros(1)))
        live_counts.append(sum(reference() is not None for reference in generated))
        return [result]

    monkeypatch.setattr(network, "generate_child", track_child)
    network.generate_descendant(
        network.Root(network.Hypernetwork(6, 16, 32, 0), 2), (0, 1, 0, 1, 1)
    )
    assert live_counts == [1, 2, 2, 2, 2]  # Excluding the root.


@pytest.mark.slow
def test_memory_follows_eqs_2_and_4_and_the_file(saved_store):
    path, _, cascade = saved_store
    level_2, level_3 = (4 * (69 * 32 + hidden * 33 * 32 + 33 * 32) for hidden in (5, 7))
    sizes = compute_footprint(cascade.state, base_model_bytes=1000)
    assert sizes["replay buffer by Eq. 2"] == (2 + 3) * level_2
    assert sizes["total by Eq. 4, with any backbone"] == level_3 + (2 + 2) * level_2 + 1000
    assert sizes["the file"] == cascade.stored_bytes == path.stat().st_size
    assert sizes["the networks in float32"] == 5 * 4 * (32 * 6 + 6 + 6 * 2)


def test_an_addition_over_max_bytes_is_rejected_and_leaves_the_store_unchanged(family):
    cascade = Cascade(max_bytes=1500)
    cascade.add("fits", family.make_fine_tuned(0))
    with pytest.raises(UserError, match="past max_bytes = 1,500"):
        cascade.add("large", np.random.default_rng(0).normal(size=5000))
    assert list(cascade) == ["fits"]


X = np.linspace(-1, 1, 128, dtype="f4").reshape(4, 32)
INVALID_CALLS = {
    "already a network '0'": lambda c, f: c.add("0", f.make_fine_tuned(0)),
    "unknown network 'O'": lambda c, f: c.get("O"),
    "unknown network 'new'": lambda c, f: c.replace("new", f.make_fine_tuned(0)),
    "a name must be text": lambda c, f: c.add(7, f.make_fine_tuned(0)),
    r"shape \(6, 32\) at 'Dense_0/kernel', not \(32, 6\)": lambda c, f: c.replace(
        "0", jax.tree.map(np.transpose, f.make_fine_tuned(0))
    ),
    "has 2 arrays, but the network has 3": lambda c, f: c.get(
        "0", like={"Dense_0": f.start["Dense_0"]}
    ),
    "the start of network 'new' has": lambda c, f: c.add(
        "new", f.make_fine_tuned(0), start={"w": X}
    ),
    "'bad', at 'w', has a weight that is NaN": lambda c, f: c.add_many(
        {"good": f.make_fine_tuned(0), "bad": {"w": X * np.nan}}
    ),
    "at 'w', holds a str": lambda c, f: c.add("new", {"w": "text"}),
    "has no arrays": lambda c, f: c.add("new", {}),
    "the limit is 500,000,000": lambda c, f: c.add("new", np.broadcast_to(1.0, (10**5, 10**5))),
    "both apply and inputs": lambda c, f: c.add("new", f.make_fine_tuned(0), inputs=X),
    r"apply\(params, inputs\) failed": lambda c, f: c.add_many(
        {"new": TaskNetwork(f.make_fine_tuned(0), f.apply, X[:, :5])}
    ),
    "inputs of network 'new' have a value that is NaN": lambda c, f: c.add(
        "new", f.make_fine_tuned(0), apply=f.apply, inputs=X * np.nan
    ),
    "same outputs for all inputs": lambda c, f: c.add(
        "new", f.make_fine_tuned(0), apply=f.apply, inputs=X * 0
    ),
    "give a tolerance with a metric": lambda c, f: c.add("new", f.make_fine_tuned(0), metric=len),
    "no leaf of network 'new' matches 'bias'": lambda c, f: c.add(
        "new", f.make_fine_tuned(0), exact="bias"
    ),
    "metadata of network 'new' is not JSON": lambda c, f: c.add(
        "new", f.make_fine_tuned(0), metadata=X
    ),
    "already a network '1'": lambda c, f: c.rename("0", "1"),
    "unknown network '7'": lambda c, f: c.remove("7"),
    "tolerance must be from": lambda c, f: c.add("new", f.make_fine_tuned(0), tolerance=0),
    "did you mean 'fan_out'": lambda c, f: Cascade(fanout=3),
    "fan_out must be a whole number from 2": lambda c, f: Cascade(fan_out=1),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_an_invalid_call_raises_and_leaves_the_state_unchanged(family, message):
    cascade = family.make_cascade()
    cascade.add_many({"1": 1})
    cascade.add("0", family.make_fine_tuned(0), exact="*")
    before = cascade.state
    with pytest.raises(UserError, match=message):
        INVALID_CALLS[message](cascade, family)
    assert cascade.state is before
