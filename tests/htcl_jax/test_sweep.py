import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from continual_jax.data.split import Split
from continual_jax.examples import task_key
from continual_jax.stream import pool
from htcl_jax import Sweep, choose_orders, parse_method
from htcl_jax.consolidation.base import Group
from htcl_jax.orders import format_order
from tests.toys import FLAGS, BatchNormMLP, assert_trees_close, make_toy_network, make_toy_stream

pytestmark = pytest.mark.usefixtures("float64")
SEED = 3
jit = functools.cache(jax.jit)


def run_sweep(stream, texts, orders, module=None, **options):
    methods = [parse_method(text, make_toy_network(stream, module), FLAGS) for text in texts]
    return methods, Sweep(stream, methods, orders, [SEED], **options).run()


def compute_accuracy(learner, state, x, y, task):
    logits = jit(learner.predict)(state, x, np.broadcast_to(task, len(y)))
    return 100 * np.mean(np.asarray(logits).argmax(axis=1) == np.asarray(y))


def run_reference_loop(stream, method, order):
    """Runs Algorithm 1 on `order` without sharing or vmap. Returns the final state and scores."""
    learner, levels, scores, past_count = method.learner, [], {}, 0
    state = learner.init(task_key(jax.random.key(SEED), "init"))
    for size in method.groups:
        group_order = order[past_count : past_count + size]
        buffer = state.buffer and state.buffer.examples
        tasks, candidates = sorted(group_order), []
        for ordering in itertools.permutations(tasks) if method.search else [group_order]:
            local_state = state
            for task in ordering:
                key = task_key(jax.random.key(SEED), "train", [task])
                local_state, _ = jit(learner.learn)(local_state, pool(stream.train, [task]), key)
            parts = [
                compute_accuracy(learner, local_state, *stream.validation[task], task)
                for task in tasks
            ]
            parts += (
                [compute_accuracy(learner, local_state, *buffer[:3])]
                if past_count and buffer
                else []
            )
            scores[format_order(ordering)] = np.mean(parts)
            candidates.append((round(np.mean(parts), 9), local_state))
        state = lower_level_state = deployed = max(candidates, key=lambda candidate: candidate[0])[
            1
        ]
        group = Group(pool(stream.train, tasks), np.array(tasks), buffer, np.int32(past_count))
        for index, (merge, finish, start, merges_first) in enumerate(method.consolidators):
            levels += [] if past_count else [start(lower_level_state)]
            if past_count or merges_first:
                key = task_key(jax.random.key(SEED), "merge", tasks)
                levels[index], _ = jit(merge)(levels[index], lower_level_state, group, key)
            state, lower_level_state, target = levels[0].state, levels[index].state, deployed
            key = task_key(jax.random.key(SEED), "finish", tasks)
            deployed = (
                jit(finish)(levels[index], target, group, key)[0].state
                if finish
                else lower_level_state
            )
        past_count += size
    return deployed, scores


@pytest.mark.parametrize(
    ("text", "module", "task_count", "lane_count"),
    [
        ("derpp:fill=step", None, 4, 3),
        ("ser+htcl:group_size=2,levels=3,probes=2", None, 4, 4),
        ("er+htcl:group_size=3,curvature=fisher,catch_up=0", BatchNormMLP(2), 5, 3),
    ],
)
def test_the_vmapped_prefix_tree_matches_the_reference_loop(text, module, task_count, lane_count):
    stream = make_toy_stream(task_count)
    orders = choose_orders(task_count, 6 if task_count == 3 else 8)
    (method,), results = run_sweep(stream, [text], orders, module, lanes=lane_count)
    for order in orders:
        expected, scores = run_reference_loop(stream, method, order)
        assert_trees_close(results.final_state(text, SEED, order), expected)
        last = results.accuracy.query(f"order == '{format_order(order)}' and step == {task_count}")
        accuracy = [
            compute_accuracy(method.learner, expected, *stream.evaluation[t], t)
            for t in range(task_count)
        ]
        np.testing.assert_allclose(last["accuracy"], accuracy)
        for row in results.groups.query("history == ''").itertuples():
            if set(row.group.split("-")) == set(map(str, order[: method.groups[0]])):
                assert row.score == pytest.approx(scores[row.ordering])


@pytest.fixture(scope="module")
def four_task_sweep():
    with jax.enable_x64():
        texts = ["er", "er+htcl:probes=2", "er+search:group_size=3", "joint"]
        return make_toy_stream(4), *run_sweep(make_toy_stream(4), texts, choose_orders(4, "all"))


def test_the_chosen_ordering_scores_at_least_as_well_as_every_other(four_task_sweep):
    groups = four_task_sweep[2].groups.groupby(["method", "history", "group"])
    assert (groups["score"].nunique() > 1).any()
    for _, group in groups:
        (winner,) = group[group["winner"]].itertuples()
        assert winner.score == group["score"].max()
        assert winner.ordering == group.loc[group["score"] == winner.score, "ordering"].min()


def test_orders_that_differ_only_within_groups_give_identical_results(four_task_sweep):
    stream, _, results = four_task_sweep
    text = "er+htcl:probes=2"
    _, single_order_results = run_sweep(stream, [text], [(3, 1, 2, 0)])
    state = single_order_results.final_state(text, SEED, (3, 1, 2, 0))
    assert_trees_close(results.final_state(text, SEED, (1, 3, 0, 2)), state, tolerance=0)
    with pytest.raises(AssertionError):
        assert_trees_close(results.final_state(text, SEED, (0, 2, 1, 3)), state)


def test_permuting_test_labels_changes_no_trained_weight(four_task_sweep):
    stream, methods, results = four_task_sweep
    permute = np.random.default_rng(0).permutation
    permuted_splits = tuple(Split(x, permute(y)) for x, y in stream.evaluation)
    orders = choose_orders(4, "all")
    other = Sweep(
        dataclasses.replace(stream, evaluation=permuted_splits), methods, orders, [SEED]
    ).run()
    assert (other.summary["accuracy"] != results.summary["accuracy"]).all()
    for method, order in itertools.product(methods, orders):
        states = (r.final_state(method.name, SEED, order) for r in (other, results))
        assert_trees_close(*states, tolerance=0)


def test_the_summary_follows_from_the_accuracy_table(four_task_sweep):
    results = four_task_sweep[2]
    summary = results.summary.set_index("method")
    table = results.accuracy.query("method == 'er'").set_index(["order", "step", "task"])
    a = table["accuracy"].to_dict()
    final_accuracies, drops, group_drops = [], [], []
    for order in itertools.permutations(range(4)):
        name = format_order(order)
        final_accuracies.append(np.mean([a[name, 4, t] for t in order]))
        drops += [max(a[name, s, t] for s in (1, 2, 3)) - a[name, 4, t] for t in order[:3]]
        group_drops += [a[name, 2, t] - a[name, 4, t] for t in order[:2]]
    columns = ["accuracy", "order_std", "forgetting", "forgetting_at_groups"]
    expected = [
        np.mean(final_accuracies),
        np.std(final_accuracies),
        np.mean(drops),
        np.mean(group_drops),
    ]
    assert summary.loc["er", columns].tolist() == pytest.approx(expected)
    assert summary["distinct_runs"].tolist() == [24, 6, 4, 1]
    assert summary["trainings"].tolist() == [64, 16 + 6 * 4, 4 + 12 + 24 + 4, 1]
    # Six slots of four float32 inputs, a label and a task id, and the count of examples seen.
    assert summary.loc["er", "carried_bytes"] == 6 * (16 + 4 + 4) + 4
    assert pd.isna(summary.loc["joint", "forgetting"])


def test_a_diverged_run_is_reported_and_other_runs_are_unaffected(four_task_sweep):
    stream, (er, *_), results = four_task_sweep

    def learn(state, task, key):
        # Fails on task 2 when it comes straight after task 0 alone.
        new, loss = er.learner.learn(state, task, key)
        should_fail = (task.task[0] == 2) & (state.buffer.seen == len(stream.train[0].y))
        return new, jnp.where(should_fail, jnp.nan, loss)

    diverging_method = dataclasses.replace(er, build=lambda _: er.learner._replace(learn=learn))
    partial = Sweep(stream, [diverging_method], choose_orders(4, "all"), [SEED], lanes=2).run()
    failed_orders = ["0-2-1-3", "0-2-3-1"]
    assert partial.failures.values.tolist() == [
        ["er", SEED, o, "training on task 2"] for o in failed_orders
    ]
    completed_runs = results.runs[
        (results.runs["method"] == "er") & ~results.runs["order"].isin(failed_orders)
    ]
    assert partial.runs["accuracy"].tolist() == pytest.approx(completed_runs["accuracy"].tolist())
    row = partial.summary.iloc[0]
    assert (row["orders"], row["diverged"]) == (22, 2)
    assert np.isnan(row["accuracy"])  # A mean of the finished runs would be biased.
