"""`casper add`, `get`, `list` and `remove`. Each loads JAX only once its flags have been read."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

import casper_jax
from continual_jax.errors import UserError, require

if TYPE_CHECKING:
    from continual_jax.type_aliases import AnyArray, Params


@dataclasses.dataclass(frozen=True)
class ListFlags:
    """List a store's networks, with the code, size and error of each."""

    store: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="STORE")]
    """The store's file."""

    def execute(self) -> int:
        from casper_jax.store.listing import print_store

        print_store(self.store)
        return 0


@dataclasses.dataclass(frozen=True)
class RemoveFlags(ListFlags):
    """Remove a network from a store."""

    name: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME")]
    """The network's name."""

    def execute(self) -> int:
        store = casper_jax.Cascade.load(self.store)
        store.remove(self.name)
        store.save(self.store)
        return 0


@dataclasses.dataclass(frozen=True)
class GetFlags(RemoveFlags):
    """Write a stored network as safetensors, an Orbax checkpoint or a model directory."""

    path: tyro.conf.Positional[Path]
    """A new .safetensors file or directory. A model added as a directory is written as one."""
    start: str | None = None
    """Another path or hub name for the start that the network was stored against."""

    def execute(self) -> int:
        from casper_jax.store import weight_files

        weight_files.export_network(
            casper_jax.Cascade.load(self.store, self.start), self.name, self.path
        )
        return 0


@dataclasses.dataclass(frozen=True)
class AddFlags(RemoveFlags):
    """Add a network to a store, exactly unless it can be checked or has a tolerance."""

    path: tyro.conf.Positional[str]
    """A safetensors file, an Orbax checkpoint, or a transformers model or PEFT adapter, as a
    directory or by its name on Hugging Face."""
    apply: str | None = None
    """The import path of a function (params, inputs) -> outputs, such as study.logits."""
    inputs: Path | None = None
    """Typical inputs: with --apply a .npy file, and for a known architecture a file with a text on
    each line or a directory of images."""
    classifier: bool = False
    """The outputs are logits, of which only the argmax matters."""
    tolerance: float | None = None
    """The relative error allowed, of the outputs if they are known and else of the weights."""
    start: str | None = None
    """The weights that it was trained from, as a path or hub name. They are not stored."""
    embed_start: bool = False
    """Keep a quantised copy of --start in the store, which then needs no other file."""
    exact: tuple[str, ...] = ()
    """Patterns of the names of arrays to keep exactly."""
    replace: bool = False
    """Replace the existing network of this name."""

    def execute(self) -> int:
        from casper_jax.store.listing import print_networks
        from continual_jax.runs.compilation import keep_compilations

        keep_compilations()
        store = casper_jax.Cascade.load(self.store) if self.store.exists() else casper_jax.Cascade()
        require(
            self.replace or self.name not in store,
            f"there is already a network {self.name!r}: use --replace",
        )
        is_pretrained = not self.apply and self.inputs and self.inputs.suffix != ".npy"
        network = casper_jax.load_pretrained(
            self.path, self.start, self.inputs if is_pretrained else None, self.tolerance
        )
        overrides: dict[str, Any] = {"exact": self.exact}
        if not is_pretrained:
            overrides |= self._load_apply_and_inputs() | {
                "classifier": self.classifier,
                "start": self.start,
            }
        if self.embed_start:
            require(self.start, "--embed-start needs --start")
            overrides["start"] = _read_embedded_start(self.start or "", network.params)
        network = dataclasses.replace(network, **overrides)
        if self.replace:
            store.replace(self.name, **vars(network))
        else:
            store.add_many({self.name: network}, progress=bool(is_pretrained))
        store.save(self.store)
        print_networks([network for network in store.describe() if network.name == self.name])
        return 0

    def _load_apply_and_inputs(self) -> dict[str, Any]:
        """Returns the `apply` and `inputs` fields of a `TaskNetwork`, from --apply and --inputs."""
        import numpy as np

        from continual_jax.runs import user_code

        try:
            inputs = self.inputs and np.load(self.inputs)
        except (ValueError, EOFError) as error:
            raise UserError(f"{self.inputs} is not a .npy file of numbers") from error
        require(isinstance(inputs, np.ndarray | None), f"{self.inputs} is not a .npy file")
        return {"apply": user_code.resolve_object("function", self.apply), "inputs": inputs}


def _read_embedded_start(source: str, params: Params) -> Params:
    """Returns the weights at `source` in the structure of `params`, with zeros for any it lacks."""
    import jax
    import numpy as np

    from casper_jax.store import references

    weights = references.read_start(source)[1]

    def get_start(key_path: jax.tree_util.KeyPath, leaf: AnyArray) -> AnyArray:
        path = references.normalise_path(jax.tree_util.keystr(key_path, simple=True, separator="/"))
        return (
            weights[path] if path in weights and weights[path].shape == np.shape(leaf) else 0 * leaf
        )

    return jax.tree.map_with_path(get_start, params)
