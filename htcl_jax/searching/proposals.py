"""Proposes the orders to run in each round of a search, and selects the final extremes."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from htcl_jax.orders import Order
from htcl_jax.searching.surrogate import Surrogate, Trajectories

type Trial = tuple[int, Order]  # A seed and an order.

_CHAIN_COUNT, _MOVE_COUNT = 6, 48
_TAIL_GROUP_COUNT, _TAIL_CANDIDATE_COUNT, _FAMILY_SIZE = 3, 48, 4
_MODELS_PER_ROUND, _MODELS_PER_SELECTION = 3, 6


class Proposer:
    """Proposes orders of `steps[-1]` tasks, in groups that end at `steps`.

    Args:
      steps: the number of tasks that have been trained at the end of each group.
      fixed_count: the number of leading tasks that keep their position.
      rng: the only source of randomness, so that a resumed search repeats its proposals.
    """

    def __init__(self, steps: Sequence[int], fixed_count: int, rng: np.random.RandomState) -> None:
        self._task_count, self._fixed_count, self._rng = steps[-1], fixed_count, rng
        self._tail_start = max((0, *steps)[max(len(steps) - _TAIL_GROUP_COUNT, 0)], fixed_count)

    def draw_orders(self, count: int) -> np.ndarray:
        """Returns uniformly random orders `[count, T]`."""
        return self._shuffle_suffixes(
            np.tile(np.arange(self._task_count), (count, 1)), self._fixed_count
        )

    def propose_families(self, runs: Trajectories | None) -> Callable[[], list[Order]]:
        """Returns a function that proposes a family: a few orders with a common prefix and seed.

        If `runs` is None the orders are random. Otherwise calls alternate between the best and the
        worst orders predicted by randomly weighted fits to `runs`, as in Thompson sampling.
        """
        if runs is None:
            return lambda: self._make_family(self.draw_orders(1)[0], None)
        models = [Surrogate(runs, self._rng) for _ in range(_MODELS_PER_ROUND)]
        objectives = [_make_objective([m], sign) for m in models for sign in (1, -1)]
        optima = [(objective, self._maximise_objective(objective)) for objective in objectives]
        proposals = itertools.cycle(
            [(o, orders[chain]) for chain in range(_CHAIN_COUNT) for o, orders in optima]
        )

        def propose_family() -> list[Order]:
            objective, order = next(proposals)
            return self._make_family(order, objective)

        return propose_family

    def select_extremes(self, runs: Trajectories) -> tuple[Order, Order]:
        """Returns the orders with the highest and the lowest mean prediction of several fits."""
        models = [Surrogate(runs, self._rng) for _ in range(_MODELS_PER_SELECTION)]
        highest, lowest = (
            self._maximise_objective(_make_objective(models, sign))[0] for sign in (1, -1)
        )
        return tuple(highest.tolist()), tuple(lowest.tolist())

    def _shuffle_suffixes(self, orders: np.ndarray, start: int) -> np.ndarray:
        """Returns `orders` `[N, T]` with each row shuffled from the index `start` on."""
        tail_permutations = self._rng.random_sample(orders[:, start:].shape).argsort(axis=1)
        return np.hstack(
            [orders[:, :start], np.take_along_axis(orders[:, start:], tail_permutations, 1)]
        )

    def _make_family(
        self, order: np.ndarray, objective: Callable[..., np.ndarray] | None
    ) -> list[Order]:
        """Returns `order` and variants with a different suffix, which need few extra trainings."""
        candidates = self._shuffle_suffixes(
            np.tile(order, (_TAIL_CANDIDATE_COUNT, 1)), self._tail_start
        )
        candidates = (
            candidates
            if objective is None
            else candidates[np.argsort(-objective(candidates), kind="stable")]
        )
        return list(dict.fromkeys(map(tuple, [order.tolist(), *candidates.tolist()])))[
            :_FAMILY_SIZE
        ]

    def _maximise_objective(self, objective: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns local maxima `[_CHAIN_COUNT, T]` of `objective` by hill climbing, best first."""
        orders = self.draw_orders(_CHAIN_COUNT)
        values, chain_indices = objective(orders), np.arange(_CHAIN_COUNT)
        for _ in range(2 * self._task_count):
            candidates = self._move_tasks(orders.repeat(_MOVE_COUNT, axis=0))
            candidate_values = objective(candidates).reshape(_CHAIN_COUNT, _MOVE_COUNT)
            best_indices = chain_indices * _MOVE_COUNT + candidate_values.argmax(axis=1)
            is_better = candidate_values.max(axis=1) > values
            orders[is_better] = candidates[best_indices[is_better]]
            values = np.maximum(values, candidate_values.max(axis=1))
        return orders[np.argsort(-values, kind="stable")]

    def _move_tasks(self, orders: np.ndarray) -> np.ndarray:
        """Returns each order with two tasks swapped, or with a block of tasks moved or reversed."""
        shape, index = (len(orders), 1), np.arange(self._task_count)
        first_index, last_index = np.sort(
            self._rng.randint(self._fixed_count, self._task_count, (2, *shape)), axis=0
        )
        shift = np.where(
            self._rng.rand(*shape) < 0.6,
            self._rng.choice([-1, 1], shape),
            self._rng.randint(self._task_count, size=shape),
        )
        rotation = first_index + (index - first_index + shift) % (last_index - first_index + 1)
        transposition = np.where(
            (index == first_index) | (index == last_index), first_index + last_index - index, index
        )
        move_kind = self._rng.randint(4, size=shape)
        permutation = np.select(
            [move_kind == 0, move_kind == 1],
            [transposition, first_index + last_index - index],
            rotation,
        )
        return np.take_along_axis(
            orders, np.where((first_index <= index) & (index <= last_index), permutation, index), 1
        )


def _make_objective(models: Sequence[Surrogate], sign: int) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from orders to `sign` times the mean prediction of `models`."""
    return lambda orders: sign * np.mean([model.predict(orders) for model in models], axis=0)
