"""Chooses the `vmap` widths of a program from the numbers of nodes that are ready together."""

import collections
import itertools
from collections.abc import Sequence

# A batch's kernel launches take as long as additional lanes with this total memory size would.
_BATCH_OVERHEAD_BYTES = 100 << 20
_MAX_OVERHEAD_LANES = 32
_MAX_CANDIDATE_SIZES = 16


def estimate_overhead_lanes(lane_bytes: int) -> float:
    """Returns the fixed cost of a batch, in units of one lane that needs `lane_bytes`."""
    return min(max(_BATCH_OVERHEAD_BYTES / max(lane_bytes, 1), 1), _MAX_OVERHEAD_LANES)


def choose_widths(
    level_sizes: Sequence[int], max_width: int, overhead_lanes: float, max_count: int
) -> tuple[int, ...]:
    """Returns the widths that minimise the lanes computed, including padding and overhead.

    Args:
      level_sizes: for each level, the number of nodes that one device computes.
      max_width: the maximum number of lanes that fit on a device.
      overhead_lanes: the cost, in lanes, of dispatching a batch and of compiling one more width.
      max_count: the maximum number of distinct widths.

    Examples:
      >>> choose_widths([5, 20, 60, 120, 120], 1000, overhead_lanes=10, max_count=2)
      (10, 60)
    """
    size_counts = collections.Counter(level_sizes)
    sizes_by_node_count = sorted(size_counts, key=lambda size: -size * size_counts[size])
    dominant_sizes = sizes_by_node_count[:_MAX_CANDIDATE_SIZES]
    candidates = {
        _ceil_divide(size, _ceil_divide(size, max_width) + extra_batch_count)
        for size in (*dominant_sizes, min(size_counts))
        for extra_batch_count in range(3)
    }

    def compute_cost(widths: tuple[int, ...]) -> float:
        return overhead_lanes * len(widths) + sum(
            level_count * batch_count * (width + overhead_lanes)
            for size, level_count in size_counts.items()
            for width, batch_count in split_level(size, widths, overhead_lanes)
        )

    combinations = (itertools.combinations(sorted(candidates), n) for n in range(1, max_count + 1))
    return min(itertools.chain(*combinations), key=compute_cost)


def split_level(size: int, widths: Sequence[int], overhead_lanes: float) -> list[tuple[int, int]]:
    """Returns (width, batch count) pairs that cover `size` nodes, with the widest batches first.

    >>> split_level(130, (20, 60), overhead_lanes=10)
    [(60, 2), (20, 1)]
    """
    full_batch_count, remainder = divmod(size, max(widths))
    width = min(widths, key=lambda width: _ceil_divide(remainder, width) * (width + overhead_lanes))
    return [(max(widths), full_batch_count), (width, _ceil_divide(remainder, width))]


def _ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
