"""Hashes of the library's source, by which a run directory detects that its results are stale."""

import ast
import functools
from collections.abc import Sequence
from pathlib import Path

from continual_jax.runs.run_directory import compute_digest

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("continual_jax", "htcl_jax", "casper_jax")
# A file may be edited while an earlier version of it is running, or be loaded again after an edit.
# Such a process then has a distinct hash, made of both versions.
_SOURCE_AT_IMPORT = {
    path: path.read_bytes() for package in _PACKAGES for path in (_ROOT / package).rglob("*.py")
}
# These validate, download, display or store values, and compute none.
_EXCLUDED_MODULES = frozenset(
    {
        "continual_jax.errors",
        "continual_jax.type_aliases",
        "continual_jax.data.files",
        "continual_jax.runs.array_files",
        "continual_jax.runs.checkpoints",
        "continual_jax.runs.identity",
        "continual_jax.runs.locks",
        "continual_jax.runs.run_directory",
        "continual_jax.runs.terminal",
        "htcl_jax.sweeping.journal",
    }
)


def hash_source(*modules: str, without_imports: Sequence[str] = ()) -> str:
    """Returns a hash of the code of `modules`, and of their transitive imports from the library.

    Comments, docstrings, layout, return annotations and the messages of `require` do not count, and
    neither does the version of Python or JAX. A module outside the library is skipped: see
    `user_code.fingerprint_program`.

    Args:
      modules: import paths.
      without_imports: more import paths, whose imports are not followed.
    """
    hashes: dict[str, list[str]] = {}
    pending = [*without_imports, *modules]
    while pending:
        name = pending.pop()
        path = (_ROOT / name.replace(".", "/")).with_suffix(".py")
        if name not in hashes and name not in _EXCLUDED_MODULES and path in _SOURCE_AT_IMPORT:
            versions = dict(map(_hash_module, (_SOURCE_AT_IMPORT[path], path.read_bytes())))
            hashes[name] = list(versions)
            if name not in without_imports:
                pending += [imported for names in versions.values() for imported in names]
    return compute_digest(hashes)


@functools.cache
def _hash_module(source: bytes) -> tuple[str, list[str]]:
    """Returns the hash of a module's syntax tree, and the names that it imports."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom(module, aliases):
                imports += [f"{module}", *(f"{module}.{alias.name}" for alias in aliases)]
            case ast.Import(aliases):
                imports += [alias.name for alias in aliases]
            case ast.FunctionDef():
                node.returns = None  # A parameter's annotation counts: it can parse an option.
            case ast.Call(ast.Name("require"), arguments):
                del arguments[1:]
    return compute_digest(_to_json(tree)), imports


def _to_json(node: object) -> object:
    """Returns a syntax tree as JSON, without docstrings or the empty fields of later Pythons."""
    if isinstance(node, list):
        return [_to_json(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {name: _to_json(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
