"""The public core, under a user-defined loop, `jit` and `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import continual_jax as cj
from continual_jax.kernels.target import trace_for
from tests.toys import assert_trees_close, make_linear_network, make_toy_stream

pytestmark = pytest.mark.usefixtures("float64")
KEY, STREAM = jax.random.key(0), make_toy_stream(2)
NETWORK = make_linear_network(STREAM)
FULL_BATCH = cj.Training(epochs=2, batch_size=64, lr=0.1)


def train_both_tasks(learner):
    state, learn = learner.init(KEY), jax.jit(learner.learn)
    for task in (0, 1):
        state, _ = learn(state, STREAM.task(task).train, KEY)
    return state


@pytest.mark.parametrize("make_learner", [cj.si, cj.lwf, cj.icarl])
def test_begin_step_and_end_compose_to_learn(make_learner):
    learner = make_learner(NETWORK, FULL_BATCH)
    state, step, end = learner.init(KEY), jax.jit(learner.step), jax.jit(learner.end)
    for task in (STREAM.task(0).train, STREAM.task(1).train):
        state, examples = jax.jit(learner.begin)(state, task)
        for _ in range(2):
            state, _ = step(state, examples, KEY)
        state = end(state, task, KEY)
    assert_trees_close(state, train_both_tasks(learner))


def test_combined_rules_have_separate_memories_and_all_apply():
    def train_with_rules(*rules):
        return train_both_tasks(cj.gradient_learner(NETWORK, cj.combine(*rules), FULL_BATCH, 6))

    single_rule_state = train_both_tasks(
        cj.gradient_learner(NETWORK, cj.si_penalty(3.0), FULL_BATCH)
    )
    combined_state = train_with_rules(
        cj.Rule(), cj.si_penalty(1.0), cj.spectral_penalty(0.0), cj.si_penalty(2.0)
    )
    assert_trees_close(
        (combined_state.weights, combined_state.memory[1]),
        (single_rule_state.weights, single_rule_state.memory),
    )
    with pytest.raises(cj.UserError, match="only the first"):
        cj.combine(cj.si_penalty(1.0), cj.der_loss(0.2))


def test_options_can_be_mapped_over():
    def train_with_options(lr, momentum, alpha, strength):
        rule = cj.combine(cj.derpp_loss(alpha, 1.0), cj.ewc_penalty(NETWORK, strength, 8))
        training = cj.Training(epochs=2, lr=lr, momentum=momentum)
        return train_both_tasks(cj.gradient_learner(NETWORK, rule, training, 6)).weights

    values = np.array([[0.1, 0.9, 0.2, 1.0], [0.02, 0.0, 0.7, 30.0]])
    mapped = jax.jit(jax.vmap(train_with_options))(*values.T)
    assert_trees_close(
        jax.tree.map(lambda a: a[1], mapped), train_with_options(*values[1].tolist())
    )


@pytest.mark.parametrize(
    "optimizer", [optax.adam(optax.warmup_cosine_decay_schedule(0, 0.3, 2, 10)), optax.polyak_sgd()]
)
def test_any_optimiser_lowers_the_loss(optimizer):
    learner, task = cj.finetune(NETWORK, optimizer), STREAM.task(1).train
    start = learner.init(KEY)
    end, _ = jax.jit(learner.learn)(start, task, KEY)
    assert learner.loss(end, task).mean() < 0.7 * learner.loss(start, task).mean()


def test_an_accelerators_loop_has_static_bounds_and_no_branch_and_gives_the_same_state():
    training = cj.Training(epochs=2, batch_size=4)
    expected = train_both_tasks(cj.der(NETWORK, training, 6))
    with trace_for("gpu"):
        learner = cj.der(NETWORK, training, 6)
        assert_trees_close(train_both_tasks(learner), expected)
        program = jax.make_jaxpr(learner.learn)(expected, STREAM.task(0).train, KEY)
    assert "while" not in str(program)
    assert "cond[" not in str(program)


def test_der_stores_logits_at_every_step_by_default():
    row_count = len(STREAM.train[0].y) + len(STREAM.train[1].y)
    assert train_both_tasks(cj.der(NETWORK, FULL_BATCH, cj.Replay(6))).buffer.seen == 2 * row_count


def test_the_evaluation_and_model_selection_splits_are_disjoint():
    x, y = jnp.arange(400.0)[:, None], np.arange(400) % 4
    stream = cj.make_stream(cj.Split(np.array(x), y), None, cj.Head("class", ((0, 1), (2, 3))))
    parts = [
        {*np.ravel([s.x for s in p])} for p in (stream.train, stream.validation, stream.evaluation)
    ]
    assert [len(part) for part in parts] == [324, 36, 40]
    assert len(set.union(*parts)) == 400
