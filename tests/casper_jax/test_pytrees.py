import collections
from typing import Any, NamedTuple

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.core import FrozenDict
from hypothesis import given
from hypothesis import strategies as st

from casper_jax import Cascade
from continual_jax.errors import UserError


class Pair(NamedTuple):
    left: Any
    right: Any


@flax.struct.dataclass
class Policy:
    weights: Any
    activation: Any = flax.struct.field(pytree_node=False)


@st.composite
def draw_array(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    dtype = draw(st.sampled_from(["float32", "float64", "float16", "bfloat16", "int8", "bool"]))
    scale = draw(st.sampled_from([0, 1e-3, 1, 20]))
    values = np.random.default_rng(draw(st.integers(0, 99))).normal(size=shape) * scale
    array = np.asarray(values).astype(jnp.dtype(dtype))
    return jax.device_put(array) if draw(st.booleans()) else array


def make_containers(children):
    by_text = st.dictionaries(st.text(max_size=3), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3),
        st.tuples(children, st.none()),
        st.builds(Pair, children, children),
        st.dictionaries(st.integers(0, 20), children, max_size=3),
        by_text,
        by_text.map(FrozenDict),
        by_text.map(collections.OrderedDict),
    )


SCALARS = st.sampled_from([3, 0.1, True, np.float32(2.5), np.array([1 + 2j]), np.array([1e300])])
TREES = st.recursive(draw_array() | SCALARS, make_containers, max_leaves=6).filter(jax.tree.leaves)


def assert_trees_match(actual, original, tolerance=0.05):
    assert jax.tree.structure(actual) == jax.tree.structure(original)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(original), strict=True):
        assert type(a) is type(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert not a[b == 0].any()
        if not np.array_equal(a, b):
            assert jnp.issubdtype(b.dtype, jnp.floating)
            a, b = a.astype(float), b.astype(float)
            assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)


@given(TREES, st.sampled_from([None, 1e-4, 0.05, 1.0]))
def test_any_pytree_round_trips_with_its_structure_shapes_and_types(
    tmp_path_factory, tree, tolerance
):
    cascade, path = Cascade(), tmp_path_factory.mktemp("store") / "tree"
    cascade.add("tree", tree, tolerance=tolerance)
    cascade.save(path)
    assert_trees_match(cascade.get("tree"), tree, tolerance or 0)
    assert_trees_match(Cascade.load(path).get("tree"), tree, tolerance or 0)


@pytest.mark.slow
def test_the_root_generates_a_pytree_of_mixed_ranks_and_types(family, tmp_path):
    normal = np.random.default_rng(0).normal
    tree = {
        "conv": Pair(jnp.asarray(normal(size=(3, 3, 2, 4)), jnp.bfloat16), normal(size=4)),
        "rest": [np.array(0.5, "f2"), np.zeros((0, 3)), jnp.arange(5), None, 7],
    }
    cascade = family.make_cascade()
    cascade.add("tree", tree)
    cascade.save(tmp_path / "store")
    assert cascade.describe()[0].in_root
    assert_trees_match(Cascade.load(tmp_path / "store").get("tree"), tree)


@pytest.mark.slow
def test_a_convnet_with_batch_statistics_is_measured_by_its_outputs():
    model = nn.Sequential(
        [nn.Conv(4, (3, 3)), nn.BatchNorm(use_running_average=True), nn.relu, nn.Dense(2)]
    )
    x, x_unseen = np.random.default_rng(0).normal(size=(2, 50, 5, 5, 1)).astype("f4")
    variables, cascade = model.init(jax.random.key(0), x), Cascade()
    cascade.add("net", variables, apply=model.apply, inputs=x, tolerance=0.1)
    before, after = (model.apply(v, x_unseen) for v in (variables, cascade.get("net")))
    assert 0 < np.square(after - before).mean(0).sum() <= 0.1**2 * before.var(0).sum()


def test_a_prng_key_is_stored_exactly(tmp_path):
    cascade = Cascade()
    cascade.add("state", {"key": jax.random.key(5)})
    cascade.save(tmp_path / "store")
    assert Cascade.load(tmp_path / "store").get("state")["key"] == jax.random.key(5)


def test_a_custom_container_needs_like_only_after_loading(tmp_path):
    policy, cascade = Policy(np.linspace(1, 2, 9), jnp.tanh), Cascade()
    cascade.add("policy", policy)
    assert_trees_match(cascade.get("policy"), policy)
    cascade.save(tmp_path / "store")
    loaded = Cascade.load(tmp_path / "store")
    with pytest.raises(UserError, match=r"Policy, which a file cannot rebuild.*like="):
        loaded.get("policy")
    assert_trees_match(loaded.get("policy", like=Policy(np.zeros(9), jnp.tanh)), policy)
