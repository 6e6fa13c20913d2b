"""`UserError`, and argument checks that raise it with a one-line message."""

import difflib
import math
from collections.abc import Collection


class UserError(ValueError):
    """Invalid user input. The commands print the message without a traceback, and exit with 2."""


def require(condition: object, message: str) -> None:
    """Raises `UserError(message)` unless `condition` holds."""
    if not condition:
        raise UserError(message)


def require_between(minimum: float, maximum: float, **values: object) -> None:
    """Raises `UserError` unless each of `values` is finite and in [`minimum`, `maximum`].

    The message names the keyword. Values other than Python ints and floats, such as None, schedules
    and tracers, are skipped.
    """
    for name, value in values.items():
        if isinstance(value, int | float):
            require(minimum <= value < math.inf, f"{name} must be at least {minimum}, not {value}")
            require(value <= maximum, f"{name} must be at most {maximum:,}, not {value}")


def require_at_least(minimum: float, **values: object) -> None:
    """Raises `UserError` unless each number in `values` is finite and at least `minimum`."""
    require_between(minimum, math.inf, **values)


def require_positive(maximum: float = math.inf, **values: object) -> None:
    """Raises `UserError` unless each number in `values` is finite and in (0, `maximum`]."""
    for name, value in values.items():
        if isinstance(value, int | float):
            require(0 < value < math.inf, f"{name} must be a positive number, not {value}")
    require_between(0, maximum, **values)


def is_zero(value: object) -> bool:
    """Returns whether `value` is a static zero, so that terms it multiplies need not be traced."""
    return isinstance(value, int | float) and value == 0


def require_known(kind: str, name: str, valid_names: Collection[str]) -> None:
    """Raises `UserError` unless `name` is in `valid_names`, suggesting the closest match.

    `kind` is the noun that the message uses for `name`, such as "scenario".
    """
    if name in valid_names:
        return
    close_matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0.5)
    hint = f"did you mean {close_matches[0]!r}? " if close_matches else ""
    choices = ", ".join(list(valid_names)[:20]) + (", ..." if len(valid_names) > 20 else "")
    raise UserError(f"unknown {kind} {name!r}: {hint}(known: {choices or 'none'})")


def require_distinct(kind: str, values: Collection[object]) -> None:
    """Raises `UserError` if `values` is empty or has duplicates. `kind` is the noun for a value."""
    require(len(values), f"at least one {kind} is needed")
    require(len(set(values)) == len(values), f"the same {kind} is given twice")


def require_seeds(seeds: Collection[int]) -> None:
    """Raises `UserError` unless `seeds` is non-empty, has no duplicates and is within [0, 2³¹)."""
    require_distinct("seed", seeds)
    for seed in seeds:
        require(0 <= seed < 2**31, f"a seed must be from 0 to {2**31 - 1}, not {seed}")
