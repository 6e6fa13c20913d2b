import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from continual_jax.errors import UserError
from continual_jax.learners.loop import Rule, gradient_learner
from continual_jax.learners.losses import cross_entropy
from continual_jax.models.trained import describe_network, rebuild_network
from continual_jax.stream import pool
from htcl_jax import Experiment, RunFolder, parse_method, run
from tests.toys import (
    FLAGS,
    BatchNormMLP,
    assert_trees_close,
    make_blobs,
    make_toy_network,
    make_toy_stream,
)

STREAM = make_toy_stream()
NETWORK = make_toy_network(STREAM)


def make_counting_learner(weight):
    """Returns a factory of learners that count their tasks. `weight` simulates a code edit."""

    def make_learner(network, training, *, pull=0.0):
        rule = Rule(
            lambda _, current: weight * cross_entropy(current),
            penalty=lambda _, params: pull * optax.tree.norm(params, squared=True) / 2,
            empty_memory=lambda _: 0.0,
            remember=lambda state, *_: state.memory + 1,
        )
        return gradient_learner(network, rule, training)

    return make_learner


@pytest.mark.slow
def test_a_user_learner_and_optimiser_match_the_built_in_equivalent():
    def train_method(text, **flags):
        learner = parse_method(
            text, NETWORK, FLAGS | flags, {"mine": make_counting_learner(1)}
        ).learner
        key = jax.random.key(0)
        return jax.jit(lambda: learner.learn(learner.init(key), pool(STREAM.train, [0]), key)[0])()

    state = train_method("mine:pull=0.3", optimizer=optax.sgd, weight_decay=0)
    assert state.memory == 1
    assert_trees_close(
        state.weights, train_method("finetune:momentum=0,weight_decay=0.3").weights, 1e-6
    )


def test_user_code_is_identified_by_its_traced_program():
    def get_program_hash(weight=1, optimizer="sgd"):
        flags = FLAGS | {"optimizer": optimizer}
        return parse_method(
            "mine", NETWORK, flags, {"mine": make_counting_learner(weight)}
        ).settings["program"]

    assert get_program_hash() == get_program_hash() != get_program_hash(weight=2)
    assert get_program_hash(optimizer=optax.adam(0.1)) != get_program_hash(
        optimizer=optax.adam(0.1, b1=0.5)
    )


def test_an_exception_in_user_code_is_reported_with_its_line():
    def make_broken_learner(network, training):
        return gradient_learner(network, Rule(lambda _, current: current.logit), training)

    with pytest.raises(UserError, match=r"test_user_code.py, line \d+: AttributeError.*logit"):
        parse_method("mine+htcl", NETWORK, FLAGS, {"mine": make_broken_learner})


class DropoutModel(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x, deterministic=True):
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=deterministic)(self.activation(x)))


def test_a_model_that_was_edited_after_training_is_not_restored():
    description = describe_network(
        make_toy_network(STREAM, DropoutModel(nn.relu)), DropoutModel(nn.relu), None
    )
    assert rebuild_network(description, DropoutModel(nn.relu)).head == STREAM.head
    with pytest.raises(UserError, match="computes something else"):
        rebuild_network(description, DropoutModel(nn.gelu))
    with pytest.raises(UserError, match="pass model="):
        rebuild_network(description)


def test_a_module_that_takes_deterministic_drops_out_in_training():
    network = make_toy_network(STREAM, DropoutModel(nn.tanh))
    batch = pool(STREAM.train, [0])
    key = jax.random.key(0)
    weights = jax.jit(network.init)(key)
    training = jax.jit(network.train_logits)(weights, batch, key)[0]
    assert not np.allclose(training, jax.jit(network.logits)(weights, batch.x, batch.task))


@pytest.mark.slow
def test_user_data_model_and_learner_run_under_htcl_and_restore_with_their_labels(tmp_path):
    x, y = make_blobs([30] * 5, seed=0)
    names = np.array(["<b>", "=1+1", "a_b%", "x10", "x9"])
    method = "mine+htcl:group_size=1,curvature=none,catch_up=0"
    learners = {"mine": make_counting_learner(1)}
    data = {"x": x, "y": names[y], "x_test": x[::2], "y_test": names[y[::2]]}
    experiment = Experiment(
        data,
        scenario="class",
        model=BatchNormMLP,
        methods=(method,),
        learners=learners,
        order=(1, 0),
        lr=0.1,
        out=tmp_path,
    )
    results, _ = run(experiment, progress=False)
    run_directory = RunFolder(tmp_path)
    assert run_directory.tasks["label"].tolist() == ["<b>", "=1+1", "a_b%", "x9", "x10"]
    assert run_directory.state(method, 0, (1, 0))["memory"] == 2
    is_correct = run_directory.model(method, 0, (1, 0)).predict(x[::2]) == names[y[::2]]
    by_task = [100 * is_correct[:30].mean(), 100 * is_correct[30:].mean()]
    assert results.accuracy["accuracy"][-2:].tolist() == pytest.approx(by_task)
    with pytest.raises(UserError, match="pass data="):
        _ = run_directory.stream
