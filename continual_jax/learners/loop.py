"""The training step and epoch loop of all gradient-based learners."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from continual_jax.errors import is_zero, require
from continual_jax.examples import (
    Examples,
    concatenate_examples,
    replace_padding_rows,
    shuffle_indices,
    slice_batch,
)
from continual_jax.kernels.target import get_kernels
from continual_jax.learners import buffer as buffers
from continual_jax.learners.base import Learner, Progress, State
from continual_jax.learners.losses import Scored, example_losses
from continual_jax.learners.rule import Rule as Rule
from continual_jax.learners.rule import Step
from continual_jax.learners.settings import ReplayLike, TrainingLike, as_replay, as_training
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params, PRNGKey, PyTree, Scalar


def gradient_learner(
    network: Network, rule: Rule, training: TrainingLike, replay: ReplayLike | None = None
) -> Learner:
    """Returns a learner that minimises `rule.objective` on each task by minibatch descent.

    A parameter array whose gradient has always been zero in a task is not updated, even by weight
    decay.

    Args:
      network: the network to train.
      rule: the loss, the gradient transformation and the memory update.
      training: a `Training`, or an Optax optimiser.
      replay: a `Replay`, the buffer capacity, or None for a learner with no buffer.

    Raises:
      UserError: if `rule.draws` is positive and `replay` is None.

    >>> import jax, optax, continual_jax as cj
      >>> stream, network = cj.toy_problem()
      >>> learner = cj.gradient_learner(network, cj.Rule(draws=1), optax.adam(0.1), replay=20)
      >>> key = jax.random.key(0)
      >>> state, loss = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> state.buffer.x.shape
      (20, 4)
    """
    require(replay is not None or not rule.draws, "a rule that draws from a buffer needs `replay`")
    training, replay_settings = as_training(training), None if replay is None else as_replay(replay)
    optimizer, batch_size = training.transformation(), training.batch_size
    # Detecting the arrays whose gradient is always zero costs a pass over every gradient.
    tracks_gradients = network.may_block_gradients or rule.transform is not None

    def init(key: PRNGKey) -> State:
        buffer = (
            buffers.empty(network, replay_settings.buffer, rule.keeps_logits)
            if replay_settings
            else None
        )
        weights = network.init(key)
        return State(weights, buffer, rule.empty_memory(weights) if rule.empty_memory else None)

    def begin(state: State, task: Examples) -> tuple[State, Examples]:
        params = state.weights.params
        has_gradient = jax.tree.map(lambda _: jnp.array(not tracks_gradients), params)
        examples = rule.prepare(state, task) if rule.prepare else task
        total_steps = -(-examples.size // batch_size) * float(training.epochs)
        progress = Progress(
            state, optimizer.init(params), jnp.zeros((), jnp.int32), has_gradient, total_steps
        )
        return state._replace(progress=progress), examples

    def step(state: State, batch: Examples, key: PRNGKey) -> tuple[State, Array]:
        assert state.progress is not None, "`begin` the task first"
        start, optimizer_state, step_count, has_gradient, total_steps = state.progress
        (params, stats), buffer = state.weights, state.buffer
        model_key, offer_key, *draw_keys = jax.random.split(key, 2 + rule.draws)
        batches = [batch]
        if replay_settings and buffer:
            batches += [
                buffers.draw(buffer, replay_settings.replay_batch or batch_size, k)
                for k in draw_keys
            ]

        def compute_objective(params: Params) -> tuple[Array, tuple[Array, PyTree]]:
            scored_batches, new_stats = _score_batches(
                network, Weights(params, stats), batches, model_key
            )
            return rule.objective(start, *scored_batches), (scored_batches[0].logits, new_stats)

        def compute_penalty(params: Params) -> Scalar:
            loss = rule.penalty(start, params) if rule.penalty else 0.0
            if is_zero(training.proximal):
                return loss
            drift = optax.tree.sub(params, start.weights.params)
            return loss + training.proximal / 2 * optax.tree.norm(drift, squared=True)

        (loss, (logits, new_stats)), gradient = jax.value_and_grad(compute_objective, has_aux=True)(
            params
        )
        step_info = Step(start, state, batches, jax.random.fold_in(offer_key, 1), gradient)
        gradient = rule.transform(gradient, step_info) if rule.transform else gradient
        has_gradient = (
            _update_gradient_mask(has_gradient, gradient) if tracks_gradients else has_gradient
        )
        if rule.penalty or not is_zero(training.proximal):
            penalty_loss, penalty_gradient = jax.value_and_grad(compute_penalty)(params)
            loss, gradient = loss + penalty_loss, optax.tree.add(gradient, penalty_gradient)
        # A line search needs these extra arguments. Other optimisers ignore them.
        extra_args = {
            "value": loss,
            "grad": gradient,
            "value_fn": lambda p: compute_objective(p)[0] + compute_penalty(p),
        }
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, params, **extra_args)
        if training.schedule != "constant":
            updates = optax.tree.scale(training.decay(step_count / total_steps), updates)
        if tracks_gradients:
            updates = jax.tree.map(lambda t, u: jnp.where(t, u, 0), has_gradient, updates)
        if replay_settings and buffer and replay_settings.fill == "step":
            buffer = buffers.offer(buffer, batch._replace(logits=logits), offer_key)
        weights = Weights(optax.apply_updates(params, updates), new_stats)
        progress = Progress(start, optimizer_state, step_count + 1, has_gradient, total_steps)
        state = State(weights, buffer, state.memory, progress)
        return rule.track(state, step_info._replace(updates=updates)) if rule.track else state, loss

    def end(state: State, task: Examples, key: PRNGKey) -> State:
        if replay_settings and state.buffer and replay_settings.fill == "task":
            buffer = buffers.offer_task(state.buffer, task, key, network, state.weights)
            state = state._replace(buffer=buffer)
        if rule.remember:
            state = state._replace(memory=rule.remember(state, task, jax.random.fold_in(key, 1)))
        return state._replace(progress=None)

    def learn(start: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        _, end_key = jax.random.split(key)
        state, examples = begin(start, task)
        steps_per_epoch = -(-examples.size // batch_size)
        max_steps_per_epoch = -(-len(examples.y) // batch_size)

        def run_epoch(epoch_index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            shuffle_key, step_key = _make_epoch_keys(key, epoch_index)
            order = shuffle_indices(examples.real, shuffle_key)

            def take_step(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
                batch = slice_batch(examples, order, index * batch_size, batch_size)
                state, loss = step(
                    _set_start_state(start, carry[0]), batch, jax.random.fold_in(step_key, index)
                )
                return _set_start_state(None, state), carry[1] + loss

            return get_kernels().repeat_steps(
                steps_per_epoch, max_steps_per_epoch, take_step, carry
            )

        carry = _set_start_state(None, state), jnp.zeros(())
        state, total_loss = jax.lax.fori_loop(0, training.epochs, run_epoch, carry)
        return end(
            _set_start_state(start, state), examples, end_key
        ), total_loss / steps_per_epoch / training.epochs

    def loss(state: State, examples: Examples) -> Array:
        logits = network.logits(state.weights, examples.x, examples.task)
        return example_losses(Scored(logits, examples))

    def refresh(state: State, examples: Examples, key: PRNGKey) -> State:
        return state._replace(weights=network.refresh(state.weights, examples, key))

    return Learner(init, learn, loss, refresh, network.predict, begin, step, end)


def mask_epoch_prefix(task: Examples, key: PRNGKey, fraction: Array) -> Examples:
    """Returns `task` masked to the first `fraction` of the first epoch of `learn` with `key`."""
    shuffle_key, _ = _make_epoch_keys(key, 0)
    return task._replace(
        real=jnp.argsort(shuffle_indices(task.real, shuffle_key)) < fraction * task.size
    )


def _update_gradient_mask(has_gradient: PyTree, gradient: optax.Updates) -> PyTree:
    """Returns, for each parameter array, whether `gradient` or an earlier one was non-zero."""
    return get_kernels().compute_if(
        ~jnp.array(jax.tree.leaves(has_gradient)).all(),
        lambda: jax.tree.map(
            lambda had_gradient, g: had_gradient | g.any(), has_gradient, gradient
        ),
        has_gradient,
    )


def _make_epoch_keys(key: PRNGKey, epoch_index: Array | int) -> Array:
    """Returns the shuffle key and the step key of epoch `epoch_index`."""
    return jax.random.split(jax.random.fold_in(jax.random.split(key)[0], epoch_index))


def _set_start_state(start: State | None, state: State) -> State:
    """Returns `state` with `progress.start` set to `start`.

    Pass None to exclude this constant from a loop's carry.
    """
    assert state.progress is not None
    return state._replace(progress=state.progress._replace(start=start))


def _score_batches(
    network: Network, weights: Weights, batches: list[Examples], key: PRNGKey
) -> tuple[list[Scored], PyTree]:
    """Returns the scored `batches` and the updated statistics, from a single forward pass.

    One pass over their concatenation is faster than one pass for each.
    """
    joint_batch = concatenate_examples(*batches)
    if weights.stats:
        joint_batch = replace_padding_rows(joint_batch, batches[0])
    logits, stats = network.train_logits(weights, joint_batch, key)
    batch_logits = jnp.split(logits, np.cumsum([len(batch.y) for batch in batches[:-1]], dtype=int))
    return list(map(Scored, batch_logits, batches, strict=True)), stats
