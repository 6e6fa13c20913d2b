"""Locates a pretrained model's files: on Hugging Face, in a directory, or one weights file."""

import contextlib
import functools
import hashlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from continual_jax.errors import UserError, require
from continual_jax.runs.run_directory import read_json

RESNET18 = "timm/resnet18.a1_in1k"
SMALL_RESNET18 = (RESNET18, 64)  # The default for CIFAR-100 and Tiny ImageNet, and its pixels.
# The commits that the documented figures were measured at.
REVISIONS = {
    RESNET18: "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}
WEIGHTS_FILE = "model.safetensors"
_SHARD_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"


class ModelFiles:
    """Finds a model's files by `name`: a path, or `OWNER/NAME[@REVISION]` on Hugging Face.

    Attributes:
      pinned_name: a name that always resolves to these files: an absolute path, or a repository
        with a commit hash.
      is_legacy: whether to ignore the settings that release 0.3 ignored, to restore its models.
    """

    def __init__(self, name: str, is_legacy: bool = False) -> None:
        self.name, self.is_legacy, self._opened_paths = name, is_legacy, set[Path]()
        self._downloads: dict[str, Path | None] = {}
        self._settings: list[str] = []
        self._hub_error = ""  # Why the hub is unreachable; empty until a request fails.
        self._local_path = Path(name).absolute() if Path(name).exists() else None
        if self._local_path:
            self.pinned_name = str(self._local_path)
            return
        require(
            name.count("/") <= 1 and not name.startswith((".", "/")) and ".safetensors" not in name,
            f"the backbone {name} does not exist",
        )
        self._repository, _, revision = name.partition("@")
        self._revision = revision or REVISIONS.get(self._repository, "main")
        # The cache's snapshot directory is named by the commit hash.
        self._revision = self.get_path("config.json").parent.name
        self.pinned_name = f"{self._repository}@{self._revision}"

    def find_path(self, file: str) -> Path | None:
        """Returns the local path of `file`, downloading it if necessary, or None if absent."""
        if self._local_path is None:
            path = self._downloads[file] if file in self._downloads else self._download_file(file)
            self._downloads[file] = path
        elif self._local_path.is_dir():
            path = self._local_path / file if (self._local_path / file).is_file() else None
        else:
            path = self._local_path if file == WEIGHTS_FILE else None
        self._opened_paths |= {path} if path else set()
        return path

    def get_path(self, file: str) -> Path:
        """Returns the local path of `file`, or raises `UserError` if it is unavailable."""
        path = self.find_path(file)
        require(
            path or not self._hub_error,
            f"could not download the backbone {self.name} ({self._hub_error}), and {file} is not "
            "in the cache: check its name and the network, or give a directory with its files",
        )
        require(path, f"the backbone {self.name} has no {file}")
        return Path(str(path))

    def read_json(self, file: str, default: Any = None) -> Any:
        """Returns the parsed JSON `file`. If absent, returns `default` unless that is None."""
        return (
            read_json(self.get_path(file)) if default is None or self.find_path(file) else default
        )

    def read_settings(self, file: str) -> Any:
        """Returns the parsed JSON `file`, or `{}`, without adding it to the content hashes.

        Call `record_settings` with any of its values that affect the features.
        """
        opened_paths, settings = set(self._opened_paths), self.read_json(file, {})
        self._opened_paths = opened_paths
        return settings

    def record_settings(self, settings: Any) -> None:
        """Adds `repr(settings)` to the content hashes, for preprocessing they do not determine."""
        self._settings.append(repr(settings))

    def list_weight_files(self) -> list[Path]:
        """Returns the path of the weights file, or the paths of its shards."""
        if self.find_path(WEIGHTS_FILE) or not self.find_path(_SHARD_INDEX_FILE):
            return [self.get_path(WEIGHTS_FILE)]
        return list(
            map(
                self.get_path, sorted(set(self.read_json(_SHARD_INDEX_FILE)["weight_map"].values()))
            )
        )

    def read_tensors(self) -> dict[str, np.ndarray]:
        """Returns the weights by checkpoint name, as float32."""
        from continual_jax.runs import array_files  # It loads JAX, and `--help` must not.

        shards = map(array_files.read_arrays, self.list_weight_files())
        return {k: v.astype(np.float32, copy=False) for shard in shards for k, v in shard.items()}

    def compute_content_hashes(self) -> list[str]:
        """Returns the sorted hashes of the files opened so far, then any recorded settings."""
        return (
            sorted(_hash_file(p, p.stat().st_mtime_ns) for p in self._opened_paths) + self._settings
        )

    def _download_file(self, file: str) -> Path | None:
        """Returns the path of `file` in the hub's cache, downloading it if necessary and possible.

        Returns None if the repository lacks it, or if the hub is unreachable and it is not cached.
        """
        import huggingface_hub as hub
        import huggingface_hub.errors

        request: Any = {"repo_id": self._repository, "filename": file, "revision": self._revision}
        cached_path = None
        try:
            cached_path = hub.try_to_load_from_cache(**request)
            # A commit's files are immutable, so a cache hit for a commit hash needs no request.
            if not self._hub_error and (cached_path is None or len(self._revision) != 40):
                # Fail fast: `hf_hub_download` would retry for 30 s, and log each attempt.
                hub.get_hf_file_metadata(hub.hf_hub_url(**request))
                return Path(hub.hf_hub_download(**request))
        except hub.errors.RemoteEntryNotFoundError:
            with contextlib.suppress(hub.errors.RemoteEntryNotFoundError):
                hub.hf_hub_download(**request)  # This records its absence in the cache.
            return None
        except hub.errors.GatedRepoError as error:
            require(
                isinstance(cached_path, str) or self._opened_paths,
                f"the backbone {self.name} is gated: accept its terms on Hugging Face, and log in "
                "with `hf auth login`",
            )
            self._hub_error = f"{type(error).__name__}: log in with `hf auth login`"
        except (
            hub.errors.RepositoryNotFoundError,
            hub.errors.RevisionNotFoundError,
            hub.errors.HFValidationError,
        ) as error:
            raise UserError(
                f"the backbone {self.name} is not a directory, and Hugging Face has no open model "
                f"of that name ({type(error).__name__})"
            ) from error
        # The other errors descend from OSError, ValueError and those of the HTTP client.
        except Exception as error:
            if getattr(getattr(error, "response", None), "status_code", None) == 404:
                return None  # A mirror may return 404 without the hub's error code.
            self._hub_error = type(error).__name__
        if cached_path is None and self._opened_paths:
            message = "note: the hub cannot be reached, so %s is taken to have no %s"
            logging.getLogger(__name__).warning(message, self.name, file)
        return Path(cached_path) if isinstance(cached_path, str) else None


@functools.cache
def _hash_file(path: Path, mtime_ns: int) -> str:
    """Returns the SHA-256 of the file at `path`. `mtime_ns` is only part of the cache key."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
