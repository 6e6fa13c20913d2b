"""The cellular automaton's SDR (Appendix A.6), for tasks known only by a sequence of observations.

The paper specifies no update rule, so this module uses a ring of cells. At each step, a cell copies
its left neighbour's excitation and adds one entry of the observation, times a per-cell weight. At
the end, the most excited cell in each block is active. Similar sequences then share most bits.
"""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from casper_jax import seeded
from continual_jax.errors import require
from continual_jax.runs import array_files

CELL_COUNT, BLOCK_SIZE = 2048, 8
_MAX_RATE_CODE = 255


def temporal_sdr(sequences: Any) -> Any:
    """Encodes sequences of observations as sparse distributed representations (SDRs).

    Args:
      sequences: a NumPy or JAX array `[N, T, O]` of `T` observations with `O` features each.

    Returns:
      Booleans `[N, CELL_COUNT]`, with one active bit in each block of `BLOCK_SIZE`.

    >>> temporal_sdr(np.ones((1, 16, 3))).sum().item()
    256
    """
    xp = sequences.__array_namespace__()
    feature_indices = seeded.permutation(CELL_COUNT, "automaton wiring") % sequences.shape[2]
    weights = seeded.uniform((CELL_COUNT,), "automaton weights")
    excitation = np.zeros((len(sequences), CELL_COUNT), np.float32)
    for observation in sequences.swapaxes(0, 1):
        excitation = xp.roll(excitation, 1, axis=1) + weights * observation[:, feature_indices]
    active_indices = excitation.reshape(len(sequences), -1, BLOCK_SIZE).argmax(axis=2)
    return (active_indices[..., None] == np.arange(BLOCK_SIZE)).reshape(len(sequences), CELL_COUNT)


class Recogniser:
    """Identifies the task that a sequence of observations comes from.

    For each task it stores each cell's activation rate in one byte. It stores no observations.

    >>> recogniser = Recogniser()
    >>> recogniser.add("up", np.ones((5, 16, 3)))
    >>> recogniser.add("down", -np.ones((5, 16, 3)))
    >>> recogniser.identify(np.full((1, 16, 3), 0.9))
    ['up']
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        """Loads the recogniser saved at `path`, or creates an empty one if `path` is None."""
        self._rates = {} if path is None else array_files.read_arrays(Path(path))

    def add(self, name: str, sequences: ArrayLike) -> None:
        """Learns the task `name` from `sequences` `[N, T, O]`.

        `identify` compares only tasks that have the same `T` and `O`.
        """
        shape_key, sdrs = _encode_sequences(sequences)
        task_names = (key.partition(":")[2] for key in self._rates)
        require(name not in task_names, f"there is already a task {name!r}")
        self._rates[f"{shape_key}:{name}"] = np.rint(_MAX_RATE_CODE * sdrs.mean(axis=0)).astype(
            np.uint8
        )

    def identify(self, sequences: ArrayLike) -> list[str]:
        """Returns the name of the most likely task for each of `sequences` `[N, T, O]`."""
        shape_key, sdrs = _encode_sequences(sequences)
        keys = sorted(key for key in self._rates if key.startswith(f"{shape_key}:"))
        require(keys, f"no task has sequences of {shape_key} (steps by entries)")
        rates = np.stack([self._rates[key] for key in keys]) / _MAX_RATE_CODE
        task_indices = (sdrs @ np.log(rates + 0.01).T).argmax(axis=1)
        return [keys[index].partition(":")[2] for index in task_indices]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the activation rates to `path`, replacing any existing file."""
        array_files.write_arrays(Path(path), self._rates)


def _encode_sequences(sequences: ArrayLike) -> tuple[str, np.ndarray]:
    """Validates `sequences` `[N, T, O]`, and returns the key `"TxO"` and their SDRs."""
    array = np.asarray(sequences, np.float32)
    require(array.ndim == 3 and array.size, f"expected sequences [N, T, O], not {array.shape}")
    require(np.isfinite(array).all(), "an observation in sequences is NaN or infinite")
    return "{}x{}".format(*array.shape[1:]), temporal_sdr(array)
