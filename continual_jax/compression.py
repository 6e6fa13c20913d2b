"""Truncated SVD and 8-bit quantisation, for both JAX and NumPy arrays.

Results are of the same array library as the inputs, which the `Any` annotations stand for.
"""

from typing import Any, NamedTuple

_POWER_ITERATION_COUNT = 3


def truncated_svd(matrix: Any, rank: int, probe: Any = None) -> Any:
    """Returns the `rank` leading right singular vectors of `matrix`, scaled by singular value.

    Args:
      matrix: M, `[N, D]`.
      rank: the number of singular vectors.
      probe: an optional random matrix `[D, width]`, with `width` slightly above `rank`. If set,
        subspace iteration (Halko et al., 2011) approximates the result in O(N · D · width) time.
        Otherwise the result is exact and takes O(N² · D) time.

    Returns:
      F, `[D, rank]`, such that F Fᵀ is the best approximation of MᵀM of that rank.

    >>> import numpy as np
    >>> np.abs(truncated_svd(np.diag([3.0, 5.0, 1.0]), 2)).tolist()
    [[0.0, 3.0], [5.0, 0.0], [0.0, 0.0]]
    """
    xp, factor = matrix.__array_namespace__(), matrix.T
    if probe is not None:
        for _ in range(_POWER_ITERATION_COUNT):
            probe = xp.linalg.qr(matrix.T @ (matrix @ probe))[0]
        # Projecting onto the left subspace keeps the residual MᵀM − F Fᵀ positive semidefinite.
        factor = matrix.T @ xp.linalg.qr(matrix @ probe)[0]
    if not factor.size:
        return factor
    leading_vectors = factor @ xp.linalg.eigh(factor.T @ factor)[1][:, ::-1][:, :rank]
    return xp.pad(leading_vectors, ((0, 0), (0, rank - leading_vectors.shape[1])))


class Quantised(NamedTuple):
    """Quantised vectors: int8 `codes` `[..., D]`, and one `scale` per vector, `[..., 1]`."""

    codes: Any
    scale: Any

    @property
    def values(self) -> Any:
        """The dequantised vectors. Each entry's error is at most max(|vector|) / 254."""
        return self.codes * self.scale


def quantise(vectors: Any) -> Quantised:
    """Quantises `vectors` `[..., D]` to int8, with a symmetric scale per vector.

    >>> import numpy as np
    >>> quantise(np.array([0.5, -1.27])).codes.tolist()
    [50, -127]
    """
    xp = vectors.__array_namespace__()
    scale = xp.abs(vectors).max(axis=-1, keepdims=True) / 127
    return Quantised(xp.round(vectors / xp.where(scale > 0, scale, 1)).astype(xp.int8), scale)
