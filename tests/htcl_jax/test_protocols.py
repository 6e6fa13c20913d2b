import dataclasses

import jax
import numpy as np
import optax
import pytest

import continual_jax as cj
from continual_jax.errors import UserError
from continual_jax.learners.loop import mask_epoch_prefix
from htcl_jax import Experiment, Sweep, parse_method
from htcl_jax.study.setup import prepare_experiment
from tests.toys import assert_trees_close, make_linear_network, make_toy_stream

LARGE_FIRST_TASK = Experiment(
    scenario="class", methods=("finetune+search",), first_task=4, hidden=(2,)
)


def test_a_large_first_task_is_first_in_every_order_and_every_search():
    prepared = prepare_experiment(dataclasses.replace(LARGE_FIRST_TASK, class_order=("icarl",)))
    order = np.random.RandomState(1993).permutation(10).tolist()
    assert list(map(list, prepared.stream.head.classes)) == [
        order[:4],
        order[4:6],
        order[6:8],
        order[8:],
    ]
    assert set(prepared.stream.train[0].y) == set(order[:4])
    assert len(set(prepared.orders)) == 6
    plan = Sweep(prepared.stream, prepared.methods, prepared.orders).plan
    starts = [n for n in plan.nodes if n.tasks and n.parents[0].operation.kind == "init"]
    assert [node.tasks for node in starts] == [(0,)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"order": (1, 0, 2, 3)}, "must start with task 0"),
        ({"methods": ("finetune+search:group_size=2/2",)}, "must start with 1"),
        ({"first_task": 10}, "first_task must be at most 9"),
        ({"class_order": (3, 1, 2)}, "each of the 10 classes once"),
        ({"class_order": ("icral",)}, "takes icarl, a seed"),
        ({"data": "sine", "scenario": "domain"}, "names its tasks"),
    ],
)
def test_an_invalid_protocol_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        prepared = prepare_experiment(dataclasses.replace(LARGE_FIRST_TASK, **overrides))
        Sweep(prepared.stream, prepared.methods, prepared.orders)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", optax.cosine_decay_schedule(0.1, 8)),
        ("step", optax.piecewise_constant_schedule(0.1, {4: 0.1, 6: 0.1})),
    ],
)
def test_a_schedule_spans_a_tasks_steps_excluding_padding(schedule, rates):
    stream, key = make_toy_stream(), jax.random.key(0)
    task = stream.task(0).train
    assert 16 < task.size <= 32 < len(task.y)
    named_learner, explicit_learner = (
        cj.finetune(make_linear_network(stream), cj.Training(4, 16, **options))
        for options in ({"lr": 0.1, "schedule": schedule}, {"lr": rates})
    )
    states = [
        jax.jit(learner.learn)(learner.init(key), task, key)[0]
        for learner in (named_learner, explicit_learner)
    ]
    assert_trees_close(*states, tolerance=1e-5)


def test_blurry_tasks_contain_each_example_once_and_the_set_fraction_of_other_classes():
    disjoint, blurry = (
        prepare_experiment(Experiment(scenario="class", methods=("ncm",), blurry=fraction)).stream
        for fraction in (None, 0.3)
    )
    for task, split in enumerate(blurry.train):
        assert np.mean(split.y // 2 != task) == pytest.approx(0.3, abs=0.02)
        assert set(split.y) == set(range(10))
    rows = [sorted(x.tobytes() for split in s.train for x in split.x) for s in (disjoint, blurry)]
    assert rows[0] == rows[1]
    for method in ("mixture", "er+htcl-mem"):
        with pytest.raises(UserError, match="does not suit --blurry"):
            prepare_experiment(Experiment(scenario="class", methods=(method,), blurry=0.3))


def test_anytime_evaluations_match_intermediate_states_of_the_single_pass():
    stream, key = make_toy_stream(scenario="class"), jax.random.key(0)
    size = len(stream.train[1].y)
    flags = {"epochs": 1, "batch_size": -(-size // 2), "lr": 0.02}
    method = parse_method("finetune", make_linear_network(stream), flags)
    results = Sweep(stream, [method], [(1, 0, 2)], anytime=2).run()
    assert results.anytime["step"].tolist() == [0.5, 1, 1.5, 2, 2.5, 3]
    assert results.anytime["accuracy"][1::2].tolist() == pytest.approx(results.steps["accuracy"])

    learner, task, train_key = method.learner, stream.task(1).train, cj.task_key(key, "train", [1])
    tracked_weights = []
    rule = cj.Rule(
        track=lambda state, _: jax.debug.callback(tracked_weights.append, state.weights) or state
    )
    tracked_learner = cj.gradient_learner(make_linear_network(stream), rule, cj.Training(**flags))
    jax.block_until_ready(
        tracked_learner.learn(learner.init(cj.task_key(key, "init")), task, train_key)
    )
    halfway = learner.learn(
        learner.init(cj.task_key(key, "init")), mask_epoch_prefix(task, train_key, 0.5), train_key
    )[0]
    assert_trees_close(halfway.weights, tracked_weights[0], 1e-6)
    assert results.anytime["accuracy"][0] == pytest.approx(cj.evaluate(learner, halfway, stream)[1])
    with pytest.raises(UserError, match="give --epochs 1"):
        Sweep(
            stream, [parse_method("finetune", make_linear_network(stream))], [(0, 1, 2)], anytime=2
        )
