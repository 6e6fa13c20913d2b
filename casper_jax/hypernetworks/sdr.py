"""The geometric sparse distributed representation (SDR) of an id (Appendix A.6).

In the paper, a cell's bit index depends on its distance from the matrix's centre and the cosine of
its angle, so cells mirrored about the horizontal axis collide. Here it also depends on the sign of
the vertical coordinate, which separates them.
"""

from typing import Any

import numpy as np

_GRID_SIZE = 4
ID_COUNT = 2 ** (_GRID_SIZE * _GRID_SIZE) - 1
# Odd, so multiplying by it permutes the ids. Neighbouring ids then differ in many bits.
_ID_MULTIPLIER = 40503


def _compute_bit_indices() -> tuple[np.ndarray, int]:
    """Returns the SDR bit index of each cell of the matrix, and the total number of bits."""
    rows, columns = np.divmod(np.arange(_GRID_SIZE * _GRID_SIZE), _GRID_SIZE)
    y, x = (_GRID_SIZE - 1) / 2 - rows, columns - (_GRID_SIZE - 1) / 2
    distance = np.hypot(x, y)
    radii, radius_indices = np.unique(distance.round(6), return_inverse=True)
    cosines, cosine_indices = np.unique((x / distance).round(6), return_inverse=True)
    return (radius_indices * len(cosines) + cosine_indices) * 2 + (y > 0), len(radii) * len(
        cosines
    ) * 2


_BIT_INDICES, BIT_COUNT = _compute_bit_indices()


def geometric_sdr(identifier: Any) -> Any:
    """Encodes an id as a sparse distributed representation.

    Args:
      identifier: an integer in `range(ID_COUNT)`, which may be traced.

    Returns:
      Float32 zeros and ones `[BIT_COUNT]`, never all zero and distinct for each id.

    Raises:
      ValueError: if `identifier` is a Python integer out of range.

    >>> geometric_sdr(0).nonzero()[0].tolist()
    [2, 3, 8, 13, 17, 19, 22, 26, 27, 32]
    """
    if isinstance(identifier, int) and not 0 <= identifier < ID_COUNT:
        raise ValueError(f"an id must be from 0 to {ID_COUNT - 1}, not {identifier}")
    permuted_id = (identifier + 1) * _ID_MULTIPLIER % (ID_COUNT + 1)
    cells = (permuted_id >> np.arange(_GRID_SIZE * _GRID_SIZE)) & 1
    return cells.astype(np.float32) @ np.eye(BIT_COUNT, dtype=np.float32)[_BIT_INDICES]
