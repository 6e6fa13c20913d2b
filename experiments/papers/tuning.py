"""Coordinate search over grids of hyperparameter values, for several methods at once."""

import math
from collections.abc import Callable, Mapping, Sequence

from continual_jax.runs.options import add_default_options

LEARNING_RATE_GRID = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3)
POWERS_OF_TEN = tuple(10.0**power for power in range(-6, 7))

SearchAxis = tuple[Sequence[float], float]  # An option's grid, and its initial value.


def run_coordinate_search(
    axes_by_method: Mapping[str, Mapping[str, SearchAxis]],
    score_fn: Callable[[Sequence[str]], Mapping[str, float]],
    max_moves: int = 3,
) -> dict[str, str]:
    """Tunes each method's options one at a time, by hill climbing on a grid.

    Each option in turn moves to the best of its current and adjacent grid values, until it stops
    improving or has moved `max_moves` times.

    Args:
      axes_by_method: for each method string, the `SearchAxis` of each option, in tuning order.
      score_fn: maps method strings to their scores. Higher is better, and NaN is the worst. Each
        call has the new candidates of all methods.
      max_moves: the maximum number of grid steps for each option.

    Returns:
      For each method string, that string with the best options added.
    """
    best_options = {
        name: {key: initial for key, (_, initial) in axes.items()}
        for name, axes in axes_by_method.items()
    }
    scores: dict[str, float] = {}
    for axis_index in range(max(map(len, axes_by_method.values()), default=0)):
        for _ in range(max_moves):
            candidates: dict[str, dict[str, dict[str, float]]] = {}
            for name in (name for name in axes_by_method if axis_index < len(axes_by_method[name])):
                key, (values, _) = list(axes_by_method[name].items())[axis_index]
                value_index = values.index(best_options[name][key])
                neighbours = [
                    best_options[name] | {key: value}
                    for value in values[max(value_index - 1, 0) : value_index + 2]
                ]
                candidates[name] = {
                    _format_method(name, options): options
                    for options in (best_options[name], *neighbours)
                }
            if unscored_texts := [
                text for texts in candidates.values() for text in texts if text not in scores
            ]:
                scores |= {
                    text: -math.inf if math.isnan(method_score) else method_score
                    for text, method_score in score_fn(unscored_texts).items()
                }
            best_options |= {
                name: texts[max(texts, key=scores.__getitem__)]
                for name, texts in candidates.items()
            }
    return {name: _format_method(name, options) for name, options in best_options.items()}


def _format_method(name: str, options: Mapping[str, float]) -> str:
    """Returns the method string `name` with `options` added."""
    return add_default_options(name, {key: f"{value:g}" for key, value in options.items()})
