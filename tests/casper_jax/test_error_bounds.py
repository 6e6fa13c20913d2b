"""Bounds on the store's error under its defaults, measured on held-out inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neural_network import MLPClassifier

from casper_jax import Cascade, TaskNetwork
from casper_jax.codes import residuals, sensitivity

X, X_UNSEEN = np.random.default_rng(0).normal(size=(2, 3000, 32)).astype("f4")


def sample_normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


def apply_linear(params, x):
    return x @ params["w"]


def round_trip(params, **options):
    cascade = Cascade()
    cascade.add("network", params, **options)
    return cascade.get("network"), cascade.describe()[0]


@given(st.integers(0, 99), st.sampled_from(["float32", "float64", "bfloat16"]), st.booleans())
def test_a_network_without_inputs_is_stored_exactly_in_about_its_raw_bytes(seed, dtype, start):
    tree = {
        "kernel": sample_normal(seed, 40, 50),
        "std": np.exp(8 * sample_normal(seed, 40).astype(float)),
    }
    tree, cascade = jax.tree.map(lambda x: x.astype(dtype), tree), Cascade()
    cascade.add("network", tree, start=tree if start else None)
    assert all(cascade.get("network")[key].tobytes() == tree[key].tobytes() for key in tree)
    assert cascade.stored_bytes <= sum(leaf.nbytes for leaf in tree.values()) + 500


def test_too_few_inputs_give_exact_storage_and_an_unused_leaf_is_exact():
    params = {"w": sample_normal(0, 32, 3), "other head": sample_normal(1, 32, 3)}
    assert round_trip(params, apply=apply_linear, inputs=X[:20])[1].code == "exact"
    actual, stored = round_trip(params, apply=apply_linear, inputs=X[:200])
    assert stored.code != "exact"
    np.testing.assert_array_equal(actual["other head"], params["other head"])


def test_each_regression_output_retains_its_error_at_any_scale():
    units = np.array([1e-3, 1, 1e3], "f4")
    params = {"w": sample_normal(0, 32, 3) * units}
    y = apply_linear(params, X_UNSEEN) + 0.01 * 32**0.5 * units * sample_normal(
        1, 3000, 3
    )  # R² is 0.9999.
    actual, stored = round_trip(params, apply=apply_linear, inputs=X[:200])
    before, after = (
        np.square(apply_linear(p, X_UNSEEN) - y).mean(axis=0) for p in (params, actual)
    )
    assert (after < 1.02 * before).all()
    assert stored.bytes < params["w"].nbytes


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_overfitted_fine_tunes_retain_their_held_out_accuracy(classifier):
    def apply(params, x):
        return jax.nn.relu(x @ params[0] + params[2]) @ params[1] + params[3]

    y, centres = np.arange(3000) % 10, 0.55 * sample_normal(0, 10, 32)
    model = MLPClassifier(64, learning_rate_init=0.01, max_iter=40, warm_start=True, random_state=0)
    cascade, base, drops = Cascade(), None, []
    for task in range(5):
        x, x_unseen = (
            z + (centres + 0.2 * sample_normal(task + 1, 10, 32))[y] for z in (X, X_UNSEEN)
        )
        model.fit(x[:400], y[:400])
        params = [array.copy() for array in (*model.coefs_, *model.intercepts_)]
        base = base or params
        cascade.add(
            str(task), params, apply=apply, inputs=x[:400], start=base, classifier=classifier
        )
        is_correct = [
            apply(p, x_unseen).argmax(axis=1) == y for p in (params, cascade.get(str(task)))
        ]
        drops.append(100 * (is_correct[0].mean() - is_correct[1].mean()))
    assert np.mean(drops) <= 0.2 and max(drops) <= 0.6
    assert cascade.describe()[-1].bytes < (1 if classifier else 2) * cascade.describe()[-1].weights


@pytest.mark.parametrize(
    "options", [{"tolerance": 0.5}, {"apply": apply_linear, "inputs": X[:200]}]
)
def test_zeros_stay_zero_and_variances_positive(options):
    start = {"w": sample_normal(0, 32, 3), "variance": np.exp(5 * sample_normal(1, 32))}
    params = start | {"w": np.where(sample_normal(2, 32, 3) > 0, 1.1 * start["w"], 0)}
    actual, stored = round_trip(params, start=start, **options)
    assert stored.code == "rounded"
    assert not actual["w"][params["w"] == 0].any()
    assert (actual["variance"] > 0).all()


def test_replace_preserves_the_tolerance_exact_patterns_and_metadata():
    params, cascade = {"w": sample_normal(0, 32, 3), "b": sample_normal(1, 3)}, Cascade()
    check_options = {"apply": apply_linear, "inputs": X[:200]}
    cascade.add("weights", params, tolerance=0.001, exact=["b"], metadata={"epoch": 3})
    cascade.add("outputs", params, tolerance=0.3, **check_options)
    cascade.add("decisions", params, classifier=True, **check_options)
    before = cascade.describe()
    for name in cascade:
        cascade.replace(name, params, **(check_options if name == "decisions" else {}))
    after = cascade.describe()
    assert [(n.measure, n.tolerance) for n in after] == [(n.measure, n.tolerance) for n in before]
    assert after[0].metadata == {"epoch": 3}
    np.testing.assert_array_equal(cascade.get("weights")["b"], params["b"])
    assert after[1].code == "exact"  # An output tolerance does not bound weight error.


def test_a_user_metric_increases_by_at_most_its_tolerance():
    params = {"w": sample_normal(0, 32, 30)}
    y = apply_linear(params, X) + sample_normal(1, 3000, 30)

    def loss_fn(params):
        return np.square(apply_linear(params, X) - y).mean()

    actual, stored = round_trip(params, metric=loss_fn, tolerance=0.1)
    assert (
        0.05 < loss_fn(actual) - loss_fn(params) == pytest.approx(stored.error, rel=0.01)
        and stored.error <= 0.1
    )


def test_get_many_stacks_networks_for_vmap_and_a_frozen_leaf_is_stored_once():
    cascade, frozen = Cascade(), sample_normal(9, 5000)
    cascade.add_many(
        {str(n): TaskNetwork({"w": sample_normal(n, 32, 3), "f": frozen}) for n in range(3)}
    )
    assert cascade.stored_bytes < 1.1 * frozen.nbytes
    actual = jax.vmap(apply_linear)(cascade.get_many("202"), jnp.asarray(X[:3]))
    expected = [X[row] @ sample_normal(n, 32, 3) for row, n in enumerate((2, 0, 2))]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1100, 6), (6, 150), (3, 3, 8, 6)])
def test_residual_error_is_concentrated_in_low_sensitivity_directions(shape):
    row_count, column_count = int(np.prod(shape[:-1])), shape[-1]
    difference = sample_normal(0, row_count, 2) @ sample_normal(1, 2, column_count)
    input_directions = [sample_normal(2, 4, row_count), sample_normal(3, 4, column_count)]
    moments = [
        sensitivity.SecondMoment(side, np.full(side.shape[1], 1e-3)) for side in input_directions
    ]
    encoded = residuals.encode([residuals.Encoder(difference.reshape(shape), moments, None)], 0.01)
    (actual,) = residuals.decode(encoded, [shape], [None], [None])
    error = actual.reshape(row_count, column_count) - difference
    assert [shape[0] for shape in encoded.shapes] == [2, 2, 2]
    # Errors that were independent would show in the seen directions with four times their norm.
    assert (
        0
        < np.linalg.norm(input_directions[0] @ error @ input_directions[1].T)
        < 2 * np.linalg.norm(error)
    )
