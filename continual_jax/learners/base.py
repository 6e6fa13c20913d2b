"""The learner interface: pure functions over one state pytree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax import Array

from continual_jax.examples import Examples
from continual_jax.learners import buffer as buffers
from continual_jax.network import Network, Weights
from continual_jax.type_aliases import Params, PRNGKey, PyTree


class Progress(NamedTuple):
    """Training state that exists only between a task's `begin` and `end`.

    Attributes:
      start: the `State` at the start of the task.
      optimizer: the optimiser's state.
      steps: the number of steps taken.
      trained: for each parameter array, whether it has had a non-zero gradient.
      planned: the total number of steps in the task's epochs, which is the schedule's length.
    """

    start: PyTree
    optimizer: optax.OptState
    steps: Array
    trained: PyTree
    planned: Array


class State(NamedTuple):
    """The state that a learner carries from one task to the next. Its shapes are constant.

    Attributes:
      weights: the model's parameters and statistics.
      buffer: the replay buffer, or None for a learner without one.
      memory: a learner-specific pytree, such as EWC's Fisher diagonal.
      progress: the current task's training state, or None between tasks.
    """

    weights: Weights
    buffer: buffers.Buffer | None = None
    memory: PyTree = None
    progress: Progress | None = None

    def with_params(self, params: Params) -> State:
        """Returns this state with `weights.params` replaced by `params`."""
        return self._replace(weights=self.weights._replace(params=params))


class Learner(NamedTuple):
    """A continual learner. Each function is pure, and works under `jit` and `vmap`.

    A learner that takes no gradient steps has no `begin`, `step` or `end`.

    Attributes:
      init: `key -> state`.
      learn: `(state, task, key) -> (state, mean training loss)`, which trains on one task.
      loss: `(state, examples) -> [N]`, the per-example loss without replay or penalty terms.
      refresh: `(state, examples, key) -> state`, which recomputes batch statistics after an
        external change to the weights.
      predict: `(state, x, task ids) -> [N, C]` scores, whose argmax is the prediction.
      begin: `(state, task) -> (state, examples)`, which starts a task in a custom training loop.
      step: `(state, batch, key) -> (state, loss)`, one update on a batch of those examples.
      end: `(state, task, key) -> state`, which updates the buffer and the memory.
      join: `(state, state) -> state`, only for a learner whose state does not depend on the task
        order. It merges two states that have the same initial state and different tasks.
      convert: `(state, source network, ColumnMap) -> state`, for a learner with `join`. It maps a
        state learned with the source network's input scaling and columns to this learner's.

    >>> import jax, optax, continual_jax as cj
      >>> stream, network = cj.toy_problem()
      >>> learner, key = cj.er(network, optax.adam(0.1)), jax.random.key(0)
      >>> task = stream.task(0).train
      >>> state, examples = learner.begin(learner.init(key), task)
      >>> state, before = jax.jit(learner.step)(state, examples, key)
      >>> state, after = jax.jit(learner.step)(state, examples, key)
      >>> bool(after < before), int(learner.end(state, task, key).buffer.seen)
      (True, 36)
    """

    init: Callable[[PRNGKey], State]
    learn: Callable[[State, Examples, PRNGKey], tuple[State, Array]]
    loss: Callable[[State, Examples], Array]
    refresh: Callable[[State, Examples, PRNGKey], State]
    predict: Callable[[State, Array, Array], Array]
    begin: Callable[[State, Examples], tuple[State, Examples]] | None = None
    step: Callable[[State, Examples, PRNGKey], tuple[State, Array]] | None = None
    end: Callable[[State, Examples, PRNGKey], State] | None = None
    join: Callable[[State, State], State] | None = None
    convert: Callable[[State, Network, Any], State] | None = None


def with_buffer(learner: Learner, network: Network, slots: int) -> Learner:
    """Wraps a learner so that it fills a replay buffer, without training on it.

    Args:
      learner: a learner that has no buffer.
      network: determines the shape and dtype of the stored inputs.
      slots: the buffer's capacity, in examples.

    Returns:
      A learner whose `learn` also offers each task to `state.buffer`. It has no `begin`, `step`,
      `end`, `join` or `convert`.
    """

    def init(key: PRNGKey) -> State:
        return learner.init(key)._replace(buffer=buffers.empty(network, slots))

    def learn(state: State, task: Examples, key: PRNGKey) -> tuple[State, Array]:
        assert state.buffer is not None
        buffer = buffers.offer(state.buffer, task, jax.random.fold_in(key, 1 << 30))
        state, loss = learner.learn(state._replace(buffer=None), task, key)
        return state._replace(buffer=buffer), loss

    return Learner(init, learn, learner.loss, learner.refresh, learner.predict)
