"""Task orders: sampling, parsing, formatting and splitting into groups."""

import functools
import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from continual_jax.errors import require, require_distinct

Order = tuple[int, ...]

MAX_ORDER_COUNT = 10_000


def choose_orders(
    tasks: int, count: int | Literal["all"], fixed_first: bool = False
) -> list[Order]:
    """Returns distinct task orders, in lexicographic order.

    Args:
      tasks: the number of tasks.
      count: "all", or the number of orders to sample. Sampling uses a fixed seed, and a larger
        sample is a superset of a smaller one.
      fixed_first: whether every order starts with task 0.

    Raises:
      UserError: if `count` is below 1, or above 10,000 or the number of possible orders.
    """
    if fixed_first:
        return [(0, *(task + 1 for task in suffix)) for suffix in choose_orders(tasks - 1, count)]
    total_order_count = math.factorial(tasks)
    requested_count = total_order_count if count == "all" else count
    require(requested_count >= 1, f"orders must be `all` or at least 1, not {count}")
    require(
        requested_count <= MAX_ORDER_COUNT,
        f"{count} orders of {tasks} tasks is more than the limit of {MAX_ORDER_COUNT:,}: "
        "sample some, as with --orders 100",
    )
    require(
        requested_count <= total_order_count,
        f"{tasks} tasks have only {total_order_count} orders, not {count}",
    )
    if requested_count == total_order_count:
        return list(itertools.permutations(range(tasks)))
    rng, orders = np.random.RandomState(0), set[Order]()
    while len(orders) < requested_count:
        orders.add(tuple(rng.permutation(tasks).tolist()))
    return sorted(orders)


def parse_order_flag(
    arguments: Sequence[Any], task_count: int, fixed_first: bool = False
) -> list[Order]:
    """Returns the orders in `--order`'s `arguments`: task ids, formatted orders or directions.

    >>> parse_order_flag([2, 0, 1], 3), parse_order_flag(["1-0-2", "reverse"], 3)
    ([(2, 0, 1)], [(1, 0, 2), (2, 1, 0)])
    """
    directions: dict[str, Sequence[int]] = {
        "forward": range(task_count),
        "reverse": [0] * fixed_first + [*range(fixed_first, task_count)][::-1],
    }
    task_ids: list[int] = []
    orders: list[Order] = []
    for argument in arguments:
        text = format_order(argument) if np.ndim(argument) else str(argument)
        text = format_order(directions[text]) if text in directions else text
        require(
            re.fullmatch(r"[0-9]+(-[0-9]+)*", text),
            f"--order takes task ids, names such as 2-0-1, forward or reverse, not {text!r}",
        )
        if "-" in text:
            orders.append(tuple(map(int, text.split("-"))))
        else:
            task_ids.append(int(text))
    chunks = list(itertools.batched(task_ids, task_count, strict=False))
    are_permutations = all(sorted(chunk) == list(range(task_count)) for chunk in chunks)
    return orders + (chunks if are_permutations else [tuple(task_ids)])


def require_orders(orders: Sequence[Order], task_count: int) -> None:
    """Checks that `orders` are distinct and non-empty, with task ids below `task_count`."""
    require_distinct("order", orders)
    for order in orders:
        require(
            len(order) and all(0 <= task < task_count for task in order),
            f"the order {format_order(order)} must name tasks from 0 to {task_count - 1}",
        )


@functools.lru_cache(maxsize=MAX_ORDER_COUNT)
def parse_order(name: str) -> Order:
    """Returns the order that `format_order` formatted as `name`."""
    return tuple(map(int, name.split("-")))


def drop_repeats(order: Order, steps: Sequence[int]) -> tuple[Order, list[int]]:
    """Returns `order` without repeated tasks, and the distinct task count after each of `steps`.

    >>> drop_repeats((2, 0, 2, 1), [1, 2, 3, 4])
    ((2, 0, 1), [1, 2, 2, 3])
    """
    distinct_tasks = tuple(dict.fromkeys(order))
    if len(distinct_tasks) == len(order):
        return order, list(steps)
    return distinct_tasks, [len(set(order[:step])) for step in steps]


def format_order(order: Sequence[int]) -> str:
    """Returns `order` as it is written in tables, such as `0-1-2-3-4`."""
    return "-".join(map(str, order))


def compute_group_sizes(
    group_size: Sequence[int], task_count: int, fixed_first: bool = False
) -> tuple[int, ...]:
    """Returns the size of each group of `task_count` tasks.

    `group_size` lists every size, or one size that repeats, in which case the last group may be
    shorter. With `fixed_first`, the first task forms a separate group.
    """
    size_text = "/".join(map(str, group_size))
    require(min(group_size) >= 1, f"group_size must be at least 1, not {size_text}")
    if len(group_size) > 1:
        require(
            sum(group_size) == task_count,
            f"group_size={size_text} does not add up to {task_count} tasks",
        )
        require(
            not fixed_first or group_size[0] == 1,
            f"a --first-task is a group of its own, so group_size={size_text} must start with 1",
        )
        return tuple(group_size)
    if fixed_first:
        return 1, *compute_group_sizes(group_size, task_count - 1)
    return tuple(
        min(group_size[0], task_count - start) for start in range(0, task_count, group_size[0])
    )


def split_order(order: Order, sizes: Sequence[int]) -> list[Order]:
    """Splits `order` into consecutive groups of `sizes` tasks."""
    ends = itertools.accumulate(sizes)
    return [order[end - size : end] for size, end in zip(sizes, ends, strict=True)]
