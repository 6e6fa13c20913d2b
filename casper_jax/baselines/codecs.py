"""Baselines that store each network in a safetensors file, uncompressed or compressed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from casper_jax.store.sources import TaskNetwork
from continual_jax.compression import quantise, truncated_svd
from continual_jax.runs import array_files, checkpoints
from continual_jax.type_aliases import Params

EncodedArrays = dict[str, np.ndarray]


class Codec(NamedTuple):
    """Encodes one parameter array. `initial_array` is that array's value before training.

    Attributes:
      encode: `(array, initial_array) -> parts`, a dict of named arrays.
      decode: `(parts, initial_array) -> array`.
    """

    encode: Callable[[np.ndarray, np.ndarray], EncodedArrays]
    decode: Callable[[EncodedArrays, np.ndarray], np.ndarray]


FLOAT32 = Codec(lambda array, _: {"whole": array}, lambda parts, _: parts["whole"])


def _to_int8(array: np.ndarray, _: np.ndarray) -> EncodedArrays:
    codes, scale = quantise(array.T)  # A kernel has a scale for each of its outputs.
    return {"multiples": codes.T, "scale": scale.T}


INT8 = Codec(_to_int8, lambda parts, _: parts["multiples"] * parts["scale"])
# For policies: vectors stay float32, since one int8 scale is too coarse for a normaliser.
INT8_KERNELS = Codec(
    lambda array, initial: (INT8 if array.ndim > 1 else FLOAT32).encode(array, initial),
    lambda parts, initial: (INT8 if initial.ndim > 1 else FLOAT32).decode(parts, initial),
)


def make_low_rank_codec(rank: int) -> Codec:
    """Returns a float16 codec that stores a kernel as a scaled initial array plus a truncated SVD.

    A vector, or a kernel with no more entries than its factors of `rank`, is stored in full.
    """

    def encode(array: np.ndarray, initial_array: np.ndarray) -> EncodedArrays:
        if array.ndim < 2 or rank * sum(array.shape) >= array.size:
            return {"whole": array.astype(np.float16)}
        initial_scale = np.array(
            [np.vdot(array, initial_array) / (np.vdot(initial_array, initial_array) or 1)],
            np.float16,
        )
        difference = array - initial_scale * initial_array
        left_factor = truncated_svd(difference.T, rank)
        right_factor = np.linalg.pinv(left_factor) @ difference
        parts = {"shrink": initial_scale, "left": left_factor, "right": right_factor}
        return {name: part.astype(np.float16) for name, part in parts.items()}

    def decode(parts: EncodedArrays, initial_array: np.ndarray) -> np.ndarray:
        parts = {name: part.astype(np.float32) for name, part in parts.items()}
        if "whole" in parts:
            return parts["whole"]
        return parts["shrink"] * initial_array + parts["left"] @ parts["right"]

    return Codec(encode, decode)


class CodecStore:
    """A store of encoded networks, named "0", "1" and so on.

    Networks of equal shapes are stacked, which keeps the file's header small.
    """

    def __init__(
        self, codec: Codec, initial_params: Sequence[Params], path: Path | None = None
    ) -> None:
        """Loads the store at `path`, or creates an empty one. `initial_params` is per task."""
        self._codec, self._initial_params = codec, initial_params
        self._stacks = {} if path is None else array_files.read_arrays(path)
        # Each network's row index in its stacks, and the prefix of those stacks' keys.
        self._locations: list[tuple[int, str]] = []
        tasks_by_shape: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for task, params in enumerate(initial_params):
            same_shape_tasks = tasks_by_shape.setdefault(
                tuple(map(np.shape, jax.tree.leaves(params))), []
            )
            same_shape_tasks.append(task)
            self._locations.append(
                (
                    len(same_shape_tasks) - 1,
                    f"{same_shape_tasks[0]}|" if same_shape_tasks[0] else "",
                )
            )

    def add_many(self, networks: Mapping[str, TaskNetwork]) -> None:
        """Encodes and appends `networks`, in iteration order."""
        rows: dict[str, list[np.ndarray]] = {key: [stack] for key, stack in self._stacks.items()}
        for task, network in enumerate(networks.values(), len(self)):
            initial_arrays = checkpoints.flatten_tree(self._initial_params[task])
            (_, prefix) = self._locations[task]
            for path, array in checkpoints.flatten_tree(network.params).items():
                for name, part in self._codec.encode(array, initial_arrays[path]).items():
                    rows.setdefault(f"{prefix}{path}:{name}", []).append(part[None])
        self._stacks = {key: np.concatenate(parts) for key, parts in rows.items()}

    def get(self, name: str) -> Params:
        """Returns the decoded parameters of the network `name`."""
        initial_params, (row, prefix) = self._initial_params[int(name)], self._locations[int(name)]
        arrays = {}
        for path, array in checkpoints.flatten_tree(initial_params).items():
            key_prefix = f"{prefix}{path}:"
            part_keys = (key for key in self._stacks if key.startswith(key_prefix))
            parts = {key.removeprefix(key_prefix): self._stacks[key][row] for key in part_keys}
            arrays[path] = self._codec.decode(parts, array)
        return checkpoints.unflatten_tree(initial_params, arrays)

    def save(self, path: Path) -> None:
        """Writes the store to `path`, replacing any existing file."""
        array_files.write_arrays(path, self._stacks)

    @property
    def stored_bytes(self) -> int:
        """The size of the file that `save` writes."""
        return len(array_files.serialize_arrays(self._stacks))

    def __len__(self) -> int:
        return sum(
            {key.rpartition("|")[0]: len(rows) for key, rows in self._stacks.items()}.values()
        )


def find_max_rank(budget: int, initial_params: Sequence[Params]) -> int:
    """Returns the highest rank, at least 1, at which `initial_params` fit in `budget` bytes."""
    networks = {str(task): TaskNetwork(params) for task, params in enumerate(initial_params)}

    @functools.cache
    def count_stored_bytes(rank: int) -> int:
        store = CodecStore(make_low_rank_codec(rank), initial_params)
        store.add_many(networks)
        return store.stored_bytes

    rank = 1
    while count_stored_bytes(rank) < count_stored_bytes(rank + 1) <= budget:
        rank += 1
    return rank
