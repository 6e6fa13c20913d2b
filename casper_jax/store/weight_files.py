"""Imports and exports networks as safetensors files, Orbax checkpoints and PEFT adapters."""

import collections
import json
import logging
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from casper_jax.store.cascade import Cascade
from casper_jax.store.tree_spec import LeafSpec, TreeSpec
from continual_jax.backbones.files import WEIGHTS_FILE, ModelFiles
from continual_jax.errors import UserError, require
from continual_jax.runs import array_files, checkpoints
from continual_jax.runs.run_directory import write_atomically
from continual_jax.type_aliases import PyTree

ADAPTER_CONFIG, MODEL_CONFIG = "adapter_config.json", "config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_IGNORED_DIRECTORIES = {".git", ".cache"}  # Left by the download, and not part of a model.
# A model's directory may hold its weights in several formats, and the state of its training.
_WEIGHT_FILE_PATTERN = re.compile(
    r".*\.(safetensors(\.index\.json)?|bin|h5|msgpack|onnx|ot|pt|pth)|checkpoint-\d+/.*"
)
# A hub repository cannot be listed from the cache, so these files are requested by name.
_HUB_FILES = (
    *(MODEL_CONFIG, ADAPTER_CONFIG, "preprocessor_config.json", "tokenizer.json", "vocab.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "modules.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"),
)


def is_model_directory(path: Path) -> bool:
    """Returns whether `path` is a directory that `transformers` saved."""
    return (path / MODEL_CONFIG).exists() and any(path.glob("model*.safetensors"))


def read_weights(source: str | Path) -> tuple[PyTree, dict[str, Any], dict[str, bytes]]:
    """Returns the pytree at `source`, and the metadata and other files that an export restores.

    `source` is a path, or the name `OWNER/NAME[@REVISION]` of a model on Hugging Face.
    """
    path = Path(source)
    require(
        path.exists() or re.fullmatch(r"\w[\w.-]*/[\w.@-]+", str(source)), f"{path} does not exist"
    )
    if not path.exists():
        require(not path.parent.exists(), f"{path} does not exist")
        hub_files = ModelFiles(str(source))
        files = {
            name: file.read_bytes() for name in _HUB_FILES if (file := hub_files.find_path(name))
        }
        return _read_model(hub_files, files)
    if (is_adapter := (path / ADAPTER_CONFIG).exists()) or is_model_directory(path):
        names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        files = {
            name: (path / name).read_bytes() for name in names if _is_attached(name, is_adapter)
        }
        return _read_model(ModelFiles(str(path)), files)
    if path.is_dir():
        return _read_checkpoint(path), {}, {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return array_files.read_arrays(path), {"safetensors": file.metadata()}, {}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is not a safetensors file, or is damaged: {error}") from error


def _is_attached(name: str, is_adapter: bool) -> bool:
    """Returns whether the file at the relative path `name` is stored beside the weights."""
    if name.partition("/")[0] in _IGNORED_DIRECTORIES:
        return False
    if is_adapter:
        return name != _ADAPTER_WEIGHTS
    # A numbered directory is a module of sentence-transformers, whose weights are kept as a file.
    return bool(re.match(r"\d_", name) or not _WEIGHT_FILE_PATTERN.fullmatch(name))


def _read_model(
    model: ModelFiles, files: dict[str, bytes]
) -> tuple[PyTree, dict[str, Any], dict[str, bytes]]:
    """Returns the result of `read_weights` for a PEFT adapter or a `transformers` model."""
    if ADAPTER_CONFIG in files:
        params, metadata, _ = read_weights(model.get_path(_ADAPTER_WEIGHTS))
        return params, metadata | {ADAPTER_CONFIG: model.read_json(ADAPTER_CONFIG)}, files
    shards = list(map(read_weights, model.list_weight_files()))
    return {k: v for shard in shards for k, v in shard[0].items()}, shards[0][1], files


def _read_checkpoint(path: Path) -> PyTree:
    """Reads a pytree's directory, a step or v1 checkpoint, or a `CheckpointManager`'s last step.

    A checkpoint with several pytrees gives a dict of them by item name.
    """
    if (path / "_METADATA").exists():
        return _restore_pytree(path)
    path_by_step = {
        int(match[1]): file.parent
        for file in path.glob("*/_CHECKPOINT_METADATA")
        if (match := re.fullmatch(r"(?:(?:step|checkpoint|ckpt)_)?(\d+)", file.parent.name))
    }
    if path_by_step:
        logging.getLogger(__name__).warning(
            "note: reading the last step, %s", path_by_step[max(path_by_step)]
        )
        return _read_checkpoint(path_by_step[max(path_by_step)])
    item_paths = [file.parent for file in sorted(path.glob("*/_METADATA"))]
    message = f"{path} is not an Orbax checkpoint or a PEFT adapter"
    require(item_paths, message)
    require((path / "_CHECKPOINT_METADATA").exists(), f"{message}: try {item_paths[0]}")
    trees = {item.name: _restore_pytree(item) for item in item_paths}
    return trees if len(trees) > 1 else trees[item_paths[0].name]


def _restore_pytree(path: Path) -> PyTree:
    """Restores arrays as NumPy arrays, whichever devices they were saved from."""
    import orbax.checkpoint as ocp

    def get_restore_args(metadata: Any) -> Any:
        # Only a JAX array can be restored as a random key, whose data is uint32.
        if metadata.dtype == np.uint32 and metadata.sharding is not None:
            return ocp.ArrayRestoreArgs(sharding=jax.sharding.SingleDeviceSharding(device))
        is_scalar = isinstance(metadata, ocp.metadata.ScalarMetadata)
        return ocp.RestoreArgs(restore_type=None if is_scalar else np.ndarray)

    device = jax.local_devices()[0]
    try:
        with ocp.PyTreeCheckpointer() as reader:
            tree = reader.metadata(path.absolute()).item_metadata.tree
            return reader.restore(
                path.absolute(), restore_args=jax.tree.map(get_restore_args, tree)
            )
    # Orbax and TensorStore report damage with many types, plain Exception among them.
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the Orbax checkpoint {path} cannot be read: {cause}") from error


def export_network(store: Cascade, name: str, path: Path) -> None:
    """Writes the network `name` to a new `path`, which appears only once it is complete.

    The result is a safetensors file if `path` has that suffix, a PEFT or `transformers` directory
    if the network came from one, and otherwise an Orbax checkpoint.

    Raises:
      UserError: if that format cannot hold a leaf's path or type.
    """
    require(not path.exists(), f"{path} exists: choose another name")
    metadata = store.metadata(name)
    metadata = metadata if isinstance(metadata, dict) else {}
    tree_spec, files = store.state.entries[name].tree_spec, store.get_files(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if (
        path.suffix != ".safetensors"
        and ADAPTER_CONFIG not in metadata
        and MODEL_CONFIG not in files
    ):
        _require_distinct_paths([leaf.path.replace("/", ".") for leaf in tree_spec.leaves], name)
        for leaf in tree_spec.leaves:
            message = f"Orbax cannot hold {leaf.path!r} of {name!r}, which is empty or has no name"
            require(leaf.path and 0 not in leaf.shape, f"{message}: write a .safetensors file")
        has_classes = '["class",' in tree_spec.nodes
        checkpoints.save_checkpoint(
            path, store.get(name, _make_nested_dict(tree_spec) if has_classes else None)
        )
        return
    _require_distinct_paths([leaf.path for leaf in tree_spec.leaves], name)
    arrays = store.get(name, {leaf.path: _to_shape_struct(leaf) for leaf in tree_spec.leaves})
    for leaf in tree_spec.leaves:
        message = f"safetensors cannot hold the random key {leaf.path!r} of {name!r}"
        require(not leaf.kind.startswith("key:"), f"{message}: write an Orbax checkpoint")
    try:
        data = array_files.serialize_arrays(arrays, metadata.get("safetensors"))
    except safetensors.SafetensorError as error:
        raise UserError(f"safetensors cannot hold {name!r}: {error}") from error
    if path.suffix == ".safetensors":
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    elif ADAPTER_CONFIG in metadata:
        config = json.dumps(metadata[ADAPTER_CONFIG], indent=2).encode()
        _write_directory(path, {ADAPTER_CONFIG: config} | files | {_ADAPTER_WEIGHTS: data})
    else:
        _write_directory(path, files | {WEIGHTS_FILE: data})


def _require_distinct_paths(paths: list[str], name: str) -> None:
    path, duplicate_count = collections.Counter(paths).most_common(1)[0]
    require(
        duplicate_count == 1,
        f"{duplicate_count} arrays of {name!r} would be written under the one name {path!r}",
    )


def _to_shape_struct(leaf: LeafSpec) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.value_shape, jnp.float32)


def _make_nested_dict(tree_spec: TreeSpec) -> dict[str, Any]:
    """Returns nested dicts of the shapes in `tree_spec`, as Orbax stores a custom container."""
    shapes = {leaf.path: _to_shape_struct(leaf) for leaf in tree_spec.leaves}
    return traverse_util.unflatten_dict(shapes, sep="/")


def _write_directory(path: Path, files: dict[str, bytes]) -> None:
    """Writes `files`, by relative path, to the new directory `path` atomically."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial") as temporary_directory:
        directory = Path(temporary_directory, path.name).resolve()
        for name, data in files.items():
            file = (directory / name).resolve()
            require(file.is_relative_to(directory), f"the file {name!r} would lie outside {path}")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        directory.rename(path)
