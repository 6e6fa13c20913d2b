"""GDumb (Prabhu, Torr and Dokania, 2020): a class-balanced buffer, and retraining on it alone."""

import jax
import jax.numpy as jnp
from jax import Array

from continual_jax.errors import require_between
from continual_jax.examples import Examples, concatenate_examples, shuffle_indices
from continual_jax.learners import buffer as buffers
from continual_jax.learners.base import Learner, State
from continual_jax.learners.finetune import finetune
from continual_jax.learners.settings import MAX_EPOCHS, Training
from continual_jax.network import Network
from continual_jax.type_aliases import PRNGKey


def gdumb(
    network: Network, *, buffer: int = 50, passes: int = 128, lr: float = 0.05, batch_size: int = 16
) -> Learner:
    """Returns a GDumb learner, which trains only on a class-balanced buffer.

    After each task, reinitialised weights are trained on the buffer by SGD with momentum and a
    cosine schedule.

    Args:
      network: the network to train.
      buffer: the buffer capacity, in examples.
      passes: the number of epochs over the buffer.
      lr: the initial learning rate.
      batch_size: the number of examples in each step.

    >>> import continual_jax as cj
      >>> (stream, network), key = cj.toy_problem(), jax.random.key(0)
      >>> learner = cj.gdumb(network, buffer=6, passes=1)
      >>> state, _ = jax.jit(learner.learn)(learner.init(key), stream.task(0).train, key)
      >>> sorted(state.buffer.y.tolist())
      [0, 0, 0, 1, 1, 1]
    """
    require_between(1, MAX_EPOCHS, passes=passes)
    training = Training(passes, batch_size, lr=lr, weight_decay=1e-6, schedule="cosine")
    base_learner = finetune(network, training)

    def init(key: PRNGKey) -> State:
        return State(network.init(key), buffers.empty(network, buffer))

    def learn(state: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        assert state.buffer is not None
        choice_key, init_key, train_key = jax.random.split(key, 3)
        stored_examples = state.buffer.examples
        candidates = concatenate_examples(
            stored_examples, task.take(shuffle_indices(task.real, choice_key))
        )
        retained_examples = candidates.take(_interleave_classes(network, candidates)[:buffer])
        trained_state, loss = base_learner.learn(
            base_learner.init(init_key), retained_examples, train_key
        )
        new_buffer = buffers.Buffer(
            retained_examples.x,
            retained_examples.y,
            retained_examples.task,
            None,
            state.buffer.seen + task.size,
        )
        return State(trained_state.weights, new_buffer), loss

    return Learner(init, learn, base_learner.loss, base_learner.refresh, base_learner.predict)


def _interleave_classes(network: Network, examples: Examples) -> Array:
    """Returns the indices of `examples` in round-robin order over classes, with padding last."""
    head, index = network.head, jnp.arange(len(examples.y))
    classes = examples.y + (0 if head.one_label_set else examples.task * head.logits)
    classes = jnp.where(examples.real, classes, -1)
    class_order = jnp.argsort(classes, stable=True)
    rank_in_class = index - jnp.searchsorted(classes[class_order], classes[class_order])
    return class_order[
        jnp.argsort(jnp.where(classes[class_order] < 0, len(index), rank_in_class), stable=True)
    ]
