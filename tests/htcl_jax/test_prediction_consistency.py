"""The sweep, a restored model and a deployment give the same predictions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.naive_bayes import MultinomialNB

import continual_jax as cj
from continual_jax.learners.order_free import to_feature_vectors
from continual_jax.learners.table import LEARNERS
from htcl_jax import Deployment, Experiment, RunFolder, restore, run
from tests.toys import make_blobs

pytestmark = pytest.mark.slow
ORDER = (1, 0)
(X, Y), (X_TEST, Y_TEST) = make_blobs([20] * 5, seed=1), make_blobs([20] * 5, seed=2)
DATA = {"x": X, "y": Y, "x_test": X_TEST, "y_test": Y_TEST}
TASKS = (Y_TEST > 1).astype(int)  # Of two classes and of three.


def make_nearest_mean_learner(network, *, sign=1.0):
    """Returns a learner with no gradient and no network."""

    def learn(state, task, key):
        members = jax.nn.one_hot(task.y, network.head.logits) * task.real[:, None]
        sums = members.T @ jnp.c_[task.x, jnp.ones(len(task.y))]
        return state._replace(memory=state.memory + sums), 0.0

    def predict(state, x, task):
        means = state.memory[:, :-1] / jnp.maximum(state.memory[:, -1:], 1)
        return -sign * jnp.square(x[:, None] - means).sum(-1)

    empty_state = cj.State(cj.Weights({}, {}), memory=np.zeros((network.head.logits, 5), "f"))
    loss, refresh = lambda state, rows: jnp.zeros(len(rows.y)), lambda state, *_: state
    return cj.Learner(lambda key: empty_state, learn, loss, refresh, predict)


def compute_task_accuracies(model):
    is_correct = model.predict(X_TEST, TASKS) == Y_TEST
    return [100 * is_correct[task == TASKS].mean() for task in (0, 1)]


@pytest.mark.parametrize(
    ("method", "scenario", "optimizer"),
    [
        (name + ":width=30" * (name == "ranpac"), "class", optax.adamw)
        for name in (*LEARNERS, "mine")
        if name != "bayes"  # It needs sparse inputs, and has a separate test.
    ]
    + [("er+htcl:probes=1,group_size=1", "domain", "sgd"), ("icarl+search", "task", "adam")],
)
def test_every_learner_predicts_the_same_in_a_sweep_a_restore_and_a_deployment(
    method, scenario, optimizer, tmp_path
):
    settings = {"hidden": (5,), "epochs": 1, "batch_size": 8, "lr": 0.05, "optimizer": optimizer}
    settings |= {"scenario": scenario, "learners": {"mine": make_nearest_mean_learner}}
    results, _ = run(
        Experiment(DATA, methods=(method,), order=ORDER, out=tmp_path / "run", **settings), False
    )
    restored = restore(tmp_path / "run", method, 0, ORDER, learners=settings["learners"])
    assert compute_task_accuracies(restored) == pytest.approx(
        results.accuracy["accuracy"][-2:].tolist()
    )

    stream = RunFolder(tmp_path / "run", data=DATA).stream
    deployment = Deployment(method, stream.head.classes, inputs=restored.network.inputs, **settings)
    for task in ORDER:
        labels = dict(zip(stream.head.labels[task], stream.head.classes[task], strict=True))
        train, held_out = (
            (x, [labels[i] for i in y]) for x, y in (stream.train[task], stream.validation[task])
        )
        deployment.learn(*train, task, held_out)
    deployment.save(tmp_path / "live")
    loaded = Deployment.load(tmp_path / "live", learners=settings["learners"], optimizer=optimizer)
    expected = restored.logits(X_TEST, TASKS)
    np.testing.assert_allclose(loaded.model.logits(X_TEST, TASKS), expected, rtol=1e-3, atol=1e-3)


def test_restoring_a_user_learner_requires_the_same_predict_function(tmp_path):
    learners = {"mine": lambda network: make_nearest_mean_learner(network)}
    run(Experiment(DATA, methods=("mine",), learners=learners, order=ORDER, out=tmp_path), False)
    with pytest.raises(cj.UserError, match="pass learners="):
        restore(tmp_path, "mine", 0, ORDER)
    edited_learners = {"mine": lambda network: make_nearest_mean_learner(network, sign=-1)}
    with pytest.raises(cj.UserError, match="now predicts something else"):
        restore(tmp_path, "mine", 0, ORDER, learners=edited_learners)


def test_a_deployment_learns_from_backbone_features_and_saves_its_settings(backbones, tmp_path):
    x, x_test = (
        np.tile(128 + 20 * a[:, None, None, :3], (1, 8, 8, 1)).astype("u1") for a in (X, X_TEST)
    )
    backbone = cj.load_backbone(backbones / "vit", 40)
    image_deployment = Deployment("ncm", [[0, 1], [2, 3, 4]], backbone=backbone.name, pixels=40)
    feature_deployment = Deployment("ncm", [[0, 1], [2, 3, 4]])
    image_deployment.learn(x[Y < 2], Y[Y < 2])
    feature_deployment.learn(backbone(x[Y < 2]), Y[Y < 2])
    image_deployment.save(tmp_path / "live")
    actual = Deployment.load(tmp_path / "live").model.logits(x_test)
    np.testing.assert_allclose(actual, feature_deployment.model.logits(backbone(x_test)), atol=1e-4)
    with pytest.raises(cj.UserError, match="saved with buffer = 50"):
        Deployment.load(tmp_path / "live", buffer=200)


def test_bayes_matches_scikit_learn_in_a_sweep_a_restore_and_a_deployment(data_dir, tmp_path):
    experiment = Experiment(
        "cora", data_dir("cora"), scenario="class", methods=("bayes",), orders=1
    )
    results, directory = run(dataclasses.replace(experiment, out=tmp_path), False)
    run_directory = RunFolder(directory)
    model, stream = run_directory.model("bayes", 0, results.runs["order"][0]), run_directory.stream
    (x, y), (x_test, _) = (
        map(np.concatenate, zip(*part, strict=True)) for part in (stream.train, stream.evaluation)
    )
    reference_model = MultinomialNB(alpha=0.1, fit_prior=False).fit(
        to_feature_vectors(model.network, x), y
    )
    expected = reference_model.predict_log_proba(to_feature_vectors(model.network, x_test))
    np.testing.assert_allclose(jax.nn.log_softmax(model.logits(x_test)), expected, atol=0.02)
    scores = [100 * np.mean(model.logits(s.x).argmax(1) == s.y) for s in stream.evaluation]
    assert np.mean(scores) == pytest.approx(results.summary["accuracy"][0])

    deployment = Deployment("bayes", stream.head.classes, inputs=model.network.inputs)
    for split in stream.train:
        deployment.learn(*split)
    np.testing.assert_allclose(deployment.model.logits(x_test), model.logits(x_test), atol=2e-3)
