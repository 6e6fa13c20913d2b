"""Imports, names and fingerprints user-defined models, optimisers and learners."""

import contextlib
import pkgutil
import re
import sys
import sysconfig
import traceback
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import subjaxprs

from continual_jax.errors import UserError, require
from continual_jax.kernels.target import trace_for
from continual_jax.runs.run_directory import compute_digest
from continual_jax.type_aliases import PyTree


def is_user_defined(value: Any) -> bool:
    """Returns whether `value` is an object or its `get_import_path`, not a built-in name."""
    return not isinstance(value, str) or not set(value).isdisjoint(".:<")


def resolve_object(kind: str, value: Any) -> Any:
    """Returns the object at the import path `value`, such as `study.Net`.

    Args:
      kind: what the object is, such as `model`, for error messages.
      value: an import path. Anything other than a string is returned unchanged.

    Raises:
      UserError: if `value` is a file path, or the import fails.
    """
    if not isinstance(value, str):
        return value
    require(
        "/" not in value and ".py:" not in value and not value.endswith(".py"),
        f"name the {kind} as MODULE.NAME, for MODULE.py in this directory or on PYTHONPATH, "
        f"not as {value!r}",
    )
    if "" not in sys.path:
        sys.path.append("")  # The working directory goes last, so that it shadows no package.
    with wrap_user_errors(f"importing the {kind} {value}"):
        return pkgutil.resolve_name(value)


def get_import_path(value: Any) -> str:
    """Returns the import path of `value`, or `<TypeName>` if it has none. A string is unchanged."""
    if isinstance(value, str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return f"<{type(value).__name__}>"


def require_importable(kind: str, name: str) -> None:
    """Raises `UserError` unless `name`, a result of `get_import_path`, is a real import path."""
    require("<" not in name, f"the {kind} {name} cannot be imported: pass {kind}=")


def fingerprint_program(function: Callable[..., Any], *arguments: PyTree) -> str:
    """Returns a hash of `function(*arguments)` as lowered for a CPU, whatever the local backend.

    Unlike a hash of source text, it covers helper functions and captured values, and ignores
    comments. A Python callback cannot be hashed, so a program with one gets a unique random hash.
    """
    with trace_for("cpu"):
        traced = jax.jit(function).trace(*arguments)
    stablehlo_text = traced.lower(lowering_platforms=("cpu",)).as_text()
    has_python_callback = "callback" in stablehlo_text and re.search(
        "(pure|io)_callback", str(traced.jaxpr)
    )
    return compute_digest(
        stablehlo_text,
        *_iterate_constant_bytes(traced.jaxpr),
        uuid.uuid4().hex if has_python_callback else "",
    )


def _iterate_constant_bytes(jaxpr: Any) -> Iterator[np.ndarray]:
    """Yields the bytes of each constant in `jaxpr`, since the lowered text elides large ones."""
    for value in jaxpr.consts:
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        yield np.ravel(np.asarray(jax.random.key_data(value) if is_key else value)).view(np.uint8)
    for subjaxpr in subjaxprs(jaxpr):
        yield from _iterate_constant_bytes(subjaxpr)


@contextlib.contextmanager
def wrap_user_errors(action: str) -> Iterator[None]:
    """Re-raises any exception in the context as a one-line `UserError`.

    The message names `action`, such as `building the model`, and the file and line of the
    innermost traceback frame in the user's code. A `UserError` propagates unchanged.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        library_paths = [Path(__file__).parents[2] / name for name in ("continual_jax", "htcl_jax")]
        excluded_paths = (*library_paths, *map(sysconfig.get_path, ("stdlib", "purelib")))
        excluded_prefixes = ("<", *map(str, excluded_paths))
        user_frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(excluded_prefixes)
        ]
        location = (
            f" at {user_frames[-1].filename}, line {user_frames[-1].lineno}" if user_frames else ""
        )
        cause = str(error).partition("\n")[0]
        raise UserError(f"{action} failed{location}: {type(error).__name__}: {cause}") from error
