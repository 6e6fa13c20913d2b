"""Hyperparameter grids for tuning: parsing a user's grid, and building a learner's default one."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from continual_jax.errors import require
from continual_jax.learners.table import LearnerEntry
from continual_jax.runs.options import add_default_options, get_keyword_options, split_options
from htcl_jax.methods.method import Method
from htcl_jax.methods.parsing import split_method
from htcl_jax.methods.wrappers import WRAPPERS

Grid = dict[str, list[str]]

_NON_OPTION_KEYS = {"learner", "code", "program"}
# Multipliers of the current values. A grid over one option or over two has twelve points.
_SINGLE_OPTION_FACTORS = [10 ** (power / 4) for power in range(-5, 7)]
_LR_FACTORS, _WEIGHT_FACTORS, _STRENGTH_FACTORS = (0.3, 1, 3, 10), (0.3, 1, 3), (0.1, 1, 10)


def parse_grid(grid: Mapping[str, Sequence[Any]] | Sequence[str]) -> Grid:
    """Returns each option's values as strings, from a mapping or arguments like `lr=0.01,0.1`."""
    pairs: list[tuple[str, Any]] = list(grid.items()) if isinstance(grid, Mapping) else []
    for argument in () if pairs else grid:
        option, _, value_text = argument.partition("=")
        pairs.append((option, value_text.split(",")))
    parsed_grid: Grid = {}
    for option, values in pairs:
        name, texts = option.strip().replace("-", "_"), [str(value).strip() for value in values]
        require(name and texts and all(texts), f"--grid takes OPTION=VALUE,VALUE, not {option!r}")
        require(name not in parsed_grid, f"--grid gives {name} twice")
        require(len(set(texts)) == len(texts), f"--grid gives a value of {name} twice: {texts}")
        parsed_grid[name] = texts
    return parsed_grid


def get_tunable_options(method: Method) -> dict[str, int]:
    """Returns the options that `method.name` does not set, each with the index of its part.

    Index 0 is the learner, and index 1 the wrapper.
    """
    learner, *wrappers = map(split_options, split_method(method.name))
    part_indices = {name: 1 for wrapper, _ in wrappers for name in WRAPPERS[wrapper].options}
    part_indices |= dict.fromkeys(method.settings.keys() - _NON_OPTION_KEYS, 0)
    if method.settings.get("optimizer") != "sgd":
        part_indices.pop("momentum", None)
    explicit_options = [options for _, options in (learner, *wrappers)]
    return {
        name: part_index
        for name, part_index in part_indices.items()
        if name not in explicit_options[part_index]
    }


def make_default_grid(method: Method, entry: LearnerEntry, fixed_options: Sequence[str]) -> Grid:
    """Returns a grid around the current `lr` and the learner's first real-valued option.

    Args:
      method: the method, whose settings are the reference values.
      entry: its learner's table entry.
      fixed_options: options to exclude. Options set in the method's name or equal to zero are also
        excluded, and the next real-valued option is used instead.
    """
    settings = method.settings
    tunable_options = get_tunable_options(method).keys() - set(fixed_options)
    float_options = [
        name
        for name in ("lr", *get_keyword_options(entry.factory))
        if name in tunable_options and isinstance(settings[name], float) and settings[name]
    ][:2]
    if len(float_options) < 2:
        factors: list[Sequence[float]] = [_SINGLE_OPTION_FACTORS] * len(float_options)
    else:  # A penalty's strength has no natural scale, so it is searched over decades.
        factors = [
            _LR_FACTORS,
            _STRENGTH_FACTORS if float_options[1] == "strength" else _WEIGHT_FACTORS,
        ]
    return {
        name: [_format_scaled_value(settings[name], factor) for factor in option_factors]
        for name, option_factors in zip(float_options, factors, strict=True)
    }


def expand_grid(method: Method, grid: Grid) -> dict[str, dict[str, str]]:
    """Returns the options of each point of `grid`, keyed by the method name that includes them.

    Points are sorted by their distance from the centre of the grid.
    """

    def compute_centre_distance(point: tuple[str, ...]) -> float:
        """Returns the L1 distance of `point` from the centre of the grid, in grid steps."""
        pairs = zip(grid.values(), point, strict=True)
        return sum(abs(values.index(value) - (len(values) - 1) / 2) for values, value in pairs)

    part_indices, options_by_name = get_tunable_options(method), {}
    for point in sorted(itertools.product(*grid.values()), key=compute_centre_distance):
        options = dict(zip(grid, point, strict=True))
        parts = [
            add_default_options(
                part, {k: v for k, v in options.items() if part_indices[k] == part_index}
            )
            for part_index, part in enumerate(split_method(method.name))
        ]
        options_by_name["+".join(parts)] = options
    return options_by_name


def describe_boundary_values(
    options: Mapping[str, str], grid_points: Sequence[Mapping[str, str]]
) -> list[str]:
    """Returns a phrase for each numeric option whose value is the minimum or maximum of the grid.

    A minimum of zero is not reported, since the grid cannot extend below it.
    """
    descriptions = []
    for name, value in options.items():
        try:
            values = sorted({float(point[name]) for point in grid_points})
        except ValueError:
            continue
        if len(values) > 1 and float(value) in (values[0] or math.nan, values[-1]):
            descriptions.append(
                f"{name}={value} is the {'highest' if float(value) > values[0] else 'lowest'}"
            )
    return descriptions


def _format_scaled_value(value: float, factor: float) -> str:
    """Formats `value * factor` with two significant digits, or `value` itself if `factor` is 1."""
    return f"{value if factor == 1 else float(f'{value * factor:.2g}'):g}"
