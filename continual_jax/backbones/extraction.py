"""Extracts backbone features on all devices, in bounded memory and with an on-disk cache."""

import collections
import contextlib
import queue
import time
import uuid
import zipfile
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from continual_jax.data import files
from continual_jax.runs import locks, terminal
from continual_jax.runs.devices import choose_devices
from continual_jax.runs.run_directory import compute_digest, write_atomically
from continual_jax.type_aliases import Params

_SAVE_INTERVAL_SECONDS = 20
_BATCHES_PER_CALL = 8
_PREPARE_CHUNK_SIZE = 256


class Encoder:
    """A backbone's jitted forward pass, with inputs padded to a fixed batch size per shape.

    Args:
      prepare: `items -> arrays`; runs on the host.
      embed: `(params, batch of arrays) -> features`.
      params: the model's parameters.
      width: the number of features.
      get_batch_size: `shape -> batch size` on a CPU, for arrays of that shape.
      is_single_batch: whether a call computes one batch. Otherwise it loops over several, since on
        a CPU allocating memory for each would take a fifth of the time.
    """

    def __init__(
        self,
        prepare: Callable[[Sequence[Any]], list[np.ndarray]],
        embed: Callable[[Params, Array], Array],
        params: Params,
        width: int,
        get_batch_size: Callable[[tuple[int, ...]], int],
        is_single_batch: bool,
    ) -> None:
        self.prepare = prepare
        self.width = width
        self._get_batch_size = get_batch_size
        self._params = params
        self._batches_per_call = 1 if is_single_batch else _BATCHES_PER_CALL
        self._params_by_device = dict[Any, Any]()

        def embed_batches(params: Params, x: Array, row_count: Array) -> Array:
            if is_single_batch or jax.default_backend() != "cpu":
                return embed(params, x)
            batches = x.reshape(self._batches_per_call, -1, *x.shape[1:])
            features = jax.numpy.zeros((*batches.shape[:2], width), "float32")
            batch_count = -(-row_count // batches.shape[1])
            features = jax.lax.fori_loop(
                0,
                batch_count,
                lambda i, features: features.at[i].set(embed(params, batches[i])),
                features,
            )
            return features.reshape(len(x), width)

        self._program = jax.jit(embed_batches)

    def get_capacity(self, shape: tuple[int, ...]) -> int:
        """Returns the maximum number of arrays of `shape` per call."""
        return self._batches_per_call * self._get_batch_size(shape)

    def __call__(self, arrays: list[np.ndarray], device: Any) -> np.ndarray:
        """Computes on `device` the features of at most `get_capacity` `arrays` of one shape."""
        if device not in self._params_by_device:
            self._params_by_device[device] = jax.device_put(self._params, device)
        x = np.stack(arrays + arrays[:1] * (self.get_capacity(arrays[0].shape) - len(arrays)))
        with jax.enable_x64(False):
            features = self._program(self._params_by_device[device], x, np.int32(len(arrays)))
        return np.asarray(features)[: len(arrays)]


def extract_features(encoder: Encoder, items: Sequence[Any], cache_key: str | None) -> np.ndarray:
    """Returns the features `[N, width]` of `items`.

    If `cache_key` is set, features are cached under that key and each item's content hash, so only
    new items are computed. An interruption then loses at most about `_SAVE_INTERVAL_SECONDS`.
    """
    features = np.empty((len(items), encoder.width), np.float32)
    if cache_key is None:
        for rows, new_features in _iterate_features(encoder, items, range(len(items))):
            features[rows] = new_features
        return features
    cache_directory = files.get_cache_directory() / "features" / cache_key
    cache_directory.mkdir(parents=True, exist_ok=True)
    keys, pending_rows = list(map(_hash_item, items)), collections.defaultdict(list)
    for row, key in enumerate(keys):
        pending_rows[key].append(row)
    message = (
        f"another process is still extracting features into {cache_directory}: run again later"
    )
    with locks.hold_lock(cache_directory / ".lock", locks.CACHE_TIMEOUT, message):
        for path in sorted(cache_directory.glob("*.npz")):
            for key, new_features in _read_shard(path, pending_rows):
                features[pending_rows.pop(key, [])] = new_features
        unsaved_rows, last_save_time = list[int](), time.monotonic()
        try:
            with terminal.show_progress("extracting features (once)", len(pending_rows)) as advance:
                for rows, new_features in _iterate_features(
                    encoder, items, [rows[0] for rows in pending_rows.values()]
                ):
                    for row, row_features in zip(rows, new_features, strict=True):
                        features[pending_rows[keys[row]]] = row_features
                    unsaved_rows += rows
                    advance(len(rows))
                    if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                        _write_shard(
                            cache_directory,
                            [keys[row] for row in unsaved_rows],
                            features[unsaved_rows],
                        )
                        unsaved_rows, last_save_time = [], time.monotonic()
        finally:
            _write_shard(
                cache_directory, [keys[row] for row in unsaved_rows], features[unsaved_rows]
            )
    return features


def _iterate_features(
    encoder: Encoder, items: Sequence[Any], row_indices: Sequence[int]
) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yields (rows, features) for batches of the `items` at `row_indices`, using all devices."""
    devices, idle_devices = choose_devices(), queue.SimpleQueue[Any]()
    for device in devices:
        idle_devices.put(device)

    def encode_batch(rows: list[int], arrays: list[np.ndarray]) -> tuple[list[int], np.ndarray]:
        device = idle_devices.get()
        try:
            return rows, encoder(arrays, device)
        finally:
            idle_devices.put(device)

    with futures.ThreadPoolExecutor(len(devices)) as executor:
        pending_futures = collections.deque[futures.Future[Any]]()
        for batch in _iterate_batches(encoder, items, row_indices, executor):
            pending_futures.append(executor.submit(encode_batch, *batch))
            if len(pending_futures) > len(devices):
                yield pending_futures.popleft().result()
        yield from (future.result() for future in pending_futures)


def _iterate_batches(
    encoder: Encoder, items: Sequence[Any], row_indices: Sequence[int], executor: futures.Executor
) -> Iterator[tuple[list[int], list[np.ndarray]]]:
    """Yields (rows, prepared arrays) for the `items` at `row_indices`, batched by shape."""
    partial_batches: dict[tuple[int, ...], tuple[list[int], list[np.ndarray]]] = {}
    for start in range(0, len(row_indices), _PREPARE_CHUNK_SIZE):
        rows = row_indices[start : start + _PREPARE_CHUNK_SIZE]
        chunk = [items[row] for row in rows]
        if isinstance(chunk[0], Path):  # Decoding is slow, and releases the GIL.
            arrays = list(executor.map(lambda item: encoder.prepare([item])[0], chunk))
        else:
            arrays = encoder.prepare(chunk)
        for row, array in zip(rows, arrays, strict=True):
            batch = partial_batches.setdefault(array.shape, ([], []))
            batch[0].append(row)
            batch[1].append(array)
            if len(batch[0]) == encoder.get_capacity(array.shape):
                yield partial_batches.pop(array.shape)
    yield from partial_batches.values()


def _hash_item(item: Any) -> str:
    """Returns the hash of `item`, or of the file's content if it is a path."""
    if isinstance(item, Path):
        return compute_digest(np.frombuffer(item.read_bytes(), np.uint8))
    return compute_digest(item)


def _read_shard(path: Path, pending_keys: Container[str]) -> list[tuple[str, np.ndarray]]:
    """Returns the (key, features) pairs in the cache shard at `path`.

    The result is empty if the shard is corrupt or has none of `pending_keys`.
    """
    with (
        contextlib.suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile),
        path.open("rb") as stream,
    ):
        archive = np.load(stream)
        keys = archive["keys"].astype(str).tolist()
        if any(key in pending_keys for key in keys):
            return list(zip(keys, archive["features"], strict=True))
    return []


def _write_shard(directory: Path, keys: list[str], features: np.ndarray) -> None:
    """Atomically writes `keys` and `features` as a new shard in `directory`, unless empty."""
    if keys:
        name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.npz"
        with (
            write_atomically(directory / name) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, keys=np.array(keys, bytes), features=features)
