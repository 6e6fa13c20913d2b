"""Accuracy, forgetting, order sensitivity (Eqs. 11 to 13 of the HTCL paper), and transfer.

Each function is written for one run, and supports `jax.jit` and `jax.vmap` over any argument. If
no argument is a JAX array, it computes with NumPy in float64. Results have the unit of the input.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

Scalar = jax.Array | np.floating
Integers = Sequence[int] | np.ndarray | jax.Array
_NAN = np.float64("nan")


def mean_accuracy(accuracy: ArrayLike) -> Scalar:
    """Computes the final accuracy, averaged over tasks: (1/T) Σⱼ A[last, j] (Eq. 11).

    Args:
      accuracy: A, `[evaluations, tasks]`, with one row per evaluation of the model.

    Returns:
      The mean of the last row, a scalar.

    >>> print(mean_accuracy([[90, 50], [70, 96]]))
    83.0
    """
    return _get_array_namespace(accuracy).asarray(accuracy)[-1].mean()


def forgetting(accuracy: ArrayLike, order: Integers, steps: Integers) -> Scalar:
    """Computes the mean drop from each earlier task's peak accuracy to its final one (Eq. 12).

    Args:
      accuracy: A, `[evaluations, tasks]`, with columns indexed by task id.
      order: `[tasks]`, the task ids in training order.
      steps: `[evaluations]`, the number of tasks trained before each evaluation.

    Returns:
      The mean of max_{l < last} A[l, j] − A[last, j] over the tasks j trained before the
      second-to-last evaluation. It can be negative, and is NaN if there is only one evaluation.

    >>> print(forgetting([[90, 50], [70, 96]], order=[0, 1], steps=[1, 2]))
    20.0
    """
    xp = _get_array_namespace(accuracy, order, steps)
    if len(steps) < 2:
        return _NAN
    ordered_accuracy = xp.asarray(accuracy, float)[:, xp.asarray(order)]
    return (ordered_accuracy[:-1].max(axis=0) - ordered_accuracy[-1]).mean(
        where=xp.arange(len(order)) < steps[-2]
    )


def learning_accuracy(accuracy: ArrayLike, order: Integers, steps: Integers) -> Scalar:
    """Computes the mean accuracy on each task just after it was learned (Riemer et al., 2019).

    It measures plasticity: unlike the final accuracy, it does not depend on forgetting.

    Args:
      accuracy: A, `[evaluations, tasks]`, with columns indexed by task id.
      order: `[tasks]`, the task ids in training order.
      steps: `[evaluations]`, the number of tasks trained before each evaluation.

    Returns:
      The mean of A[l(j), j], where l(j) is the first evaluation after training on task j.

    >>> print(learning_accuracy([[90, 50], [70, 96]], order=[0, 1], steps=[1, 2]))
    93.0
    """
    xp = _get_array_namespace(accuracy, order, steps)
    first_evaluation = _find_first_evaluations(order, steps)
    return xp.asarray(accuracy, float)[first_evaluation, xp.asarray(order)].mean()


def order_std(final_accuracies: ArrayLike) -> Scalar:
    """Computes the standard deviation of accuracy over task orders (Eq. 13).

    Args:
      final_accuracies: ACC, `[orders]`: the `mean_accuracy` of one run on each order.

    Returns:
      The population standard deviation, √((1/P) Σₚ (ACCₚ − mean)²).

    >>> print(order_std([80, 84]))
    2.0
    """
    return _get_array_namespace(final_accuracies).asarray(final_accuracies).std()


def transfer(
    accuracy: ArrayLike, untrained: ArrayLike, order: Integers, steps: Integers
) -> tuple[Scalar, Scalar]:
    """Computes backward and forward transfer (Lopez-Paz and Ranzato, 2017).

    With l(j) the first evaluation after training on task j, backward transfer is the mean of
    A[last, j] − A[l(j), j], and forward transfer is the mean of A[l(j) − 1, j] − b[j]. Backward
    transfer excludes the tasks whose l(j) is the last evaluation, and forward transfer those whose
    l(j) is the first.

    Args:
      accuracy: A, `[evaluations, tasks]`, with columns indexed by task id.
      untrained: b, `[tasks]`, the accuracy before any training.
      order: `[tasks]`, the task ids in training order.
      steps: `[evaluations]`, the number of tasks trained before each evaluation.

    Returns:
      `(backward, forward)`. Both are NaN if there is only one evaluation.

    >>> print(*transfer([[90, 55], [70, 96]], untrained=[50, 50], order=[0, 1], steps=[1, 2]))
    -20.0 5.0
    """
    xp = _get_array_namespace(accuracy, untrained, order, steps)
    if len(steps) < 2:
        return _NAN, _NAN
    accuracy_matrix = xp.asarray(accuracy, float)
    task_ids = xp.asarray(order)
    position = xp.arange(len(order))
    first_evaluation = _find_first_evaluations(order, steps)
    backward = accuracy_matrix[-1, task_ids] - accuracy_matrix[first_evaluation, task_ids]
    forward = accuracy_matrix[first_evaluation - 1, task_ids] - xp.asarray(untrained)[task_ids]
    has_forward_transfer = (steps[0] <= position) & (position < steps[-1])
    if xp is np and not has_forward_transfer.any():  # No task follows the first evaluation.
        return backward.mean(where=position < steps[-2]), _NAN
    return backward.mean(where=position < steps[-2]), forward.mean(where=has_forward_transfer)


def _find_first_evaluations(order: Integers, steps: Integers) -> Any:
    """Returns the index of the first evaluation after each position of `order`, `[tasks]`."""
    xp = _get_array_namespace(order, steps)
    return (xp.asarray(steps)[:-1, None] <= xp.arange(len(order))).sum(axis=0)


def _get_array_namespace(*arguments: object) -> Any:
    """Returns `jax.numpy` if any leaf of `arguments` is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments)) else np
