"""The order-free learners, against their formulas in float64 and on degenerate data."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge

import continual_jax as cj
from continual_jax import sparse
from continual_jax.data.split import Split
from continual_jax.learners import moments
from continual_jax.stream import pool
from tests.toys import assert_trees_close

KEY = jax.random.key(0)
LEARNERS = {
    "ncm": cj.ncm,
    "slda": cj.slda,
    "fecam": cj.fecam,
    "ridge": cj.ridge,
    "ranpac": functools.partial(cj.ranpac, width=40),
    "mixture": cj.mixture,
}
# Tasks of two classes, three and two. In the last, two labels come back.
CLASSES, NAMES = ((0, 1), (2, 3, 4), (5, 6)), ("a", "b", "c", "d", "e", "a", "d")
LABELS = np.array([0, 1, 2, 3, 4, 0, 3])


def make_skewed_stream(
    scenario="class", sizes=(300, 7, 40, 25, 2, 60, 30), spread=1.0, names=NAMES
):
    """Returns a stream of imbalanced classes, each with a different covariance."""
    rng = np.random.RandomState(0)
    centres, shapes = 3 * rng.randn(5, 5)[LABELS] + rng.randn(7, 5) / 3, rng.randn(7, 5, 5)

    def sample_split(sizes):
        y = np.repeat(np.arange(7, dtype=np.int32), sizes)
        noise = np.einsum("ni,nij->nj", rng.randn(len(y), 5), shapes[y])
        return Split((centres[y] + spread * noise / 2).astype("f"), y)

    return cj.make_stream(
        sample_split(sizes), sample_split([9] * 7), cj.Head(scenario, CLASSES, names), 0, None
    )


def make_network(stream, divisor=None, **options):
    inputs = cj.describe_inputs(stream.train, divisor, **options)
    return cj.Network(cj.MLP((), stream.head.outputs), stream.head, inputs)


def train_in_order(learner, stream, order=(2, 0, 1)):
    state, learn = learner.init(KEY), jax.jit(learner.learn)
    for task in order:
        state, _ = learn(state, pool(stream.train, [task]), jax.random.key(task))
    return state


def predict_logits(learner, state, stream):
    test = pool(stream.evaluation, range(stream.tasks))
    return np.asarray(jax.jit(learner.predict)(state, test.x, test.task))


def compute_accuracy(learner, stream):
    y = np.concatenate([split.y for split in stream.evaluation])
    return 100 * np.mean(
        predict_logits(learner, train_in_order(learner, stream), stream).argmax(axis=1) == y
    )


def standardise_in_float64(stream):
    """Returns the standardised training inputs, their labels, and the standardised test inputs."""
    x, test = (np.vstack([s.x for s in p]).astype(float) for p in (stream.train, stream.evaluation))
    y = np.concatenate([split.y for split in stream.train])
    return (x - x.mean(0)) / x.std(0), y, (test - x.mean(0)) / x.std(0)


def compute_reference_scores(name, x, y, test, state):
    parts = [x[y == label] for label in range(5)]
    means = np.array([part.mean(axis=0) for part in parts])
    if name == "ncm":
        return -np.square(test[:, None] - means).sum(axis=2) / 2
    if name == "slda":
        precision = np.linalg.inv(0.99 * np.cov((x - means[y]).T, bias=True) + 0.01 * np.eye(5))
        return test @ precision @ means.T - np.diag(means @ precision @ means.T) / 2
    if name == "fecam":
        scores, off_diagonal = [], 1 - np.eye(5)
        for part, mean in zip(parts, means, strict=True):
            sigma = np.cov(part.T)
            sigma = (
                sigma
                + np.diag(sigma).mean() * np.eye(5)
                + sigma[off_diagonal > 0].mean() * off_diagonal
            )
            inverse = np.linalg.inv(sigma / np.sqrt(np.outer(np.diag(sigma), np.diag(sigma))))
            scores.append(-np.einsum("ni,ij,nj->n", test - mean, inverse, test - mean) / 2)
        return np.transpose(scores)
    penalty = float(state.memory.penalty)
    if name == "ranpac":
        matrix = np.asarray(state.memory.projection, float) / 32
        x, test = (np.maximum(a @ matrix[:-1] + matrix[-1], 0) for a in (x, test))
        means = np.array([x[y == label].mean(axis=0) for label in range(5)])
    # A balanced population, in which every class has every example's deviation from its own mean.
    population = np.vstack([mean + x - means[y] for mean in means])
    ridge = Ridge(5 * penalty, fit_intercept=name == "ridge")
    return ridge.fit(population, np.eye(5).repeat(len(x), axis=0)).predict(test)


def assert_same_scores(actual, expected, tolerance):
    expected = expected - expected.max(axis=1, keepdims=True)
    actual = actual - actual.max(axis=1, keepdims=True)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "mixture"])
def test_scores_match_the_float64_formula_on_the_pooled_data(name):
    stream = make_skewed_stream()
    learner = LEARNERS[name](make_network(stream))
    state = train_in_order(learner, stream)
    expected = compute_reference_scores(name, *standardise_in_float64(stream), state)
    assert_same_scores(
        predict_logits(learner, state, stream), expected, 2e-2 if name == "ranpac" else 2e-3
    )


@pytest.mark.slow
def test_a_mixture_of_single_gaussians_follows_bayes_rule():
    stream = make_skewed_stream(sizes=(300, 30, 40, 25, 20, 60, 30))
    learner = cj.mixture(make_network(stream), components=1, shared=0.4, noise=20.0, balance=False)
    state = train_in_order(learner, stream)
    x, y, test = standardise_in_float64(stream)
    task = np.repeat(range(3), [len(split.y) for split in stream.train])
    slots = [(t, label) for t in range(3) for label in stream.head.labels[t]]
    parts = [x[(task == t) & (y == label)] for t, label in slots]
    covariances = np.array([np.cov(part.T, bias=True) for part in parts])
    weights = [len(part) / len(x) for part in parts]
    # The noise is set by standard deviations that are stored to within a tenth.
    stored = np.asarray(state.memory.deviation)
    np.testing.assert_allclose(stored, [part.std(axis=0) for part in parts], rtol=0.1)
    pooled = np.tensordot(weights, covariances, 1)
    noise = 0.2 * (weights @ stored**2) + 1e-3 * (1 - np.diag(pooled))
    expected = np.full((len(test), 5, 3), -np.inf)
    for (t, label), part, sigma in zip(slots, parts, covariances, strict=True):
        normal = multivariate_normal(part.mean(axis=0), 0.6 * sigma + 0.4 * pooled + np.diag(noise))
        expected[:, label, t] = normal.logpdf(test) + np.log(len(part) / (task == t).sum())
    assert_same_scores(predict_logits(learner, state, stream), logsumexp(expected, axis=2), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_every_order_and_any_padding_give_one_state_bit_for_bit(name):
    stream = make_skewed_stream()
    learner = LEARNERS[name](make_network(stream))
    first_state, *other_states = (
        train_in_order(learner, stream, order) for order in itertools.permutations(range(3))
    )
    for state in other_states:
        assert_trees_close(state, first_state, tolerance=0)
    joined_state = jax.jit(learner.join)(
        train_in_order(learner, stream, [1]), train_in_order(learner, stream, [2, 0])
    )
    assert_trees_close(joined_state, first_state, tolerance=0)
    dirty_examples = pool(stream.train, [1])
    dirty_examples.x[~dirty_examples.real] = 1e30
    actual, _ = jax.jit(learner.learn)(learner.init(KEY), dirty_examples, jax.random.key(1))
    assert_trees_close(actual, train_in_order(learner, stream, [1]), tolerance=0)


@pytest.mark.parametrize("scenario", ["domain", "task"])
def test_a_label_scores_as_its_nearest_class_among_those_that_can_occur(scenario):
    stream = make_skewed_stream(scenario, names=())
    learner = cj.ncm(make_network(stream, 1))
    actual = predict_logits(learner, train_in_order(learner, stream, [1, 0]), stream)
    test = pool(stream.evaluation, range(3))
    expected = np.full((len(test.y), 3), -np.inf)
    for task, (x, y) in enumerate(stream.train[:2]):
        rows = (test.task == task) | (scenario == "domain")
        for label in set(y):
            score = -np.square(test.x[rows] - x[y == label].mean(axis=0)).sum(axis=1) / 2
            expected[rows, label] = np.maximum(expected[rows, label], score)
    assert ((actual <= -1e9) == np.isinf(expected)).all()
    has_score = np.isfinite(expected).any(axis=1)
    assert_same_scores(
        np.where(actual <= -1e9, -np.inf, actual)[has_score], expected[has_score], 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_degenerate_columns_and_a_single_example_class_do_not_reduce_accuracy(name):
    def add_degenerate_columns(x, y):
        columns = [
            x * [1e6, 1e-6, 1, 1, 1] + [0, 0, 1000, 0, 0],
            x[:, :1],
            np.full((len(x), 1), 0.1),
        ]
        return Split(np.hstack(columns).astype("f"), y)

    stream = make_skewed_stream(sizes=(300, 7, 40, 25, 1, 60, 30), spread=0.1).map(
        add_degenerate_columns
    )
    learner = LEARNERS[name](make_network(stream))
    assert compute_accuracy(learner, stream) == 100


@pytest.mark.slow
def test_a_mixture_fits_unscaled_non_gaussian_classes():
    rng = np.random.RandomState(0)

    def sample_rings(count):
        y, angle = np.arange(count, dtype=np.int32) % 3, rng.uniform(0, 7, count)
        x = (1 + 2 * y + 0.1 * rng.randn(count)) * [np.cos(angle), np.sin(angle)]
        return Split(np.c_[x.T * [1e5, 1e-3] + [0, 2], np.full(count, 0.3)].astype("f"), y)

    stream = cj.make_stream(
        sample_rings(3000), sample_rings(300), cj.Head("class", ((0,), (1,), (2,))), 0, None
    )
    assert compute_accuracy(cj.mixture(make_network(stream, 1)), stream) >= 99


def test_a_task_learned_in_two_parts_has_the_moments_of_the_full_task():
    stream = make_skewed_stream()
    learner, task = cj.slda(make_network(stream)), pool(stream.train, [0])
    state, learn = learner.init(KEY), jax.jit(learner.learn)
    for part in (0, 1):
        half = task._replace(real=task.real & (np.arange(len(task.y)) % 2 == part))
        state, _ = learn(state, half, KEY)
    assert_trees_close(state.memory[:2], train_in_order(learner, stream, [0]).memory[:2], 1e-4)


def test_a_label_maps_to_its_class_for_any_task_id():
    stream = make_skewed_stream()
    learner, rows = cj.ncm(make_network(stream)), pool(stream.train, range(3))
    state, _ = jax.jit(learner.learn)(learner.init(KEY), rows._replace(task=0 * rows.task), KEY)
    expected = compute_reference_scores("ncm", *standardise_in_float64(stream), state)
    assert_same_scores(predict_logits(learner, state, stream), expected, 2e-3)


def test_ridge_fits_real_targets_and_selects_a_larger_penalty_for_noisy_ones():
    rng, head = np.random.RandomState(0), cj.Head("regression", ((0,), (1,), (2,)))
    x, noise = rng.randn(60, 20).astype("f") + np.arange(60)[:, None] // 20, rng.randn(60)
    learner = cj.ridge(cj.Network(cj.MLP((), 1), head, cj.Inputs((20,), "float32")))
    penalties = []
    for y in (50 + x[:, 0] + 0.01 * noise, 50 + x[:, 0] + 2 * noise):
        tasks = tuple(
            map(Split, np.split(x.astype("f"), 3), np.split(y.astype("f"), 3), strict=True)
        )
        stream = cj.Stream(head, tasks, tasks, tasks)
        state = train_in_order(learner, stream)
        penalties.append(float(state.memory.penalty))
        expected = Ridge(penalties[-1]).fit(x, y).predict(x)
        np.testing.assert_allclose(
            predict_logits(learner, state, stream)[:, 0], expected, atol=2e-3
        )
    assert penalties[1] >= 100 * penalties[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ncm", "ranpac"])
def test_sparse_and_dense_inputs_give_the_same_logits(name):
    dense = make_skewed_stream()
    positions = np.arange(5, dtype="f")[::-1]
    packed = dense.map(lambda x, y: Split(np.stack([positions + 0 * x, x[:, ::-1]], axis=2), y))
    assert (sparse.densify(*sparse.unpack(packed.train[0].x), (5,)) == dense.train[0].x).all()
    logits = []
    for stream, shape in ((dense, ()), (packed, (5,))):
        learner = LEARNERS[name](make_network(stream, 2, sparse=shape))
        logits.append(predict_logits(learner, train_in_order(learner, stream), stream))
    np.testing.assert_allclose(*logits, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("shape", [(40,), (512,), (28, 28, 1), (5, 90, 3), (6000,)])
def test_a_mixture_fills_its_budget_or_reports_the_minimum(shape):
    network = cj.Network(cj.MLP((), 7), cj.Head("class", CLASSES), cj.Inputs(shape, "float32"))

    def count_state_bytes(budget):
        state = jax.eval_shape(cj.mixture(network, budget=budget).init, KEY)
        return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(state))

    with pytest.raises(cj.UserError, match=r"at least \d+ bytes") as error_info:
        count_state_bytes(100)
    min_bytes = int(re.search(r"at least (\d+) bytes", str(error_info.value))[1])
    for budget in (min_bytes, 2 * min_bytes + 1, 4 * min_bytes):
        assert 0.6 * budget < count_state_bytes(budget) <= budget


@pytest.mark.parametrize("name", ["slda", "fecam", "ridge", "mixture"])
def test_a_large_vocabulary_is_rejected_before_allocation(name):
    inputs = cj.Inputs((128, 2), "float32", sparse=(20_000,))
    with pytest.raises(cj.UserError, match=r"try .*(ncm|ranpac)"):
        LEARNERS[name](cj.Network(cj.MLP((), 7), cj.Head("class", CLASSES), inputs))


@pytest.mark.parametrize("size", [1, 2, 5, 6])
def test_a_symmetric_matrix_round_trips_through_half_size_packing(size):
    matrix = np.add.outer(2 ** np.arange(size), 2 ** np.arange(size))
    half = jax.jit(moments.pack_symmetric)(matrix)
    assert half.shape == (size, size // 2 + 1)
    assert (jax.jit(moments.unpack_symmetric)(half) == matrix).all()
