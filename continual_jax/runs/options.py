"""Parses `NAME[:key=value,...]`, the syntax of a method string on the command line."""

import contextlib
import inspect
import typing
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal

from continual_jax.errors import UserError, require, require_known


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """Returns the name and options in `text`: `"der:alpha=1"` gives `("der", {"alpha": "1"})`.

    Hyphens in keys become underscores.

    Raises:
      UserError: if an option is not `key=value`, or a key is repeated.
    """
    name, _, options_text = text.partition(":")
    options: dict[str, str] = {}
    for item in options_text.split(",") if options_text else ():
        key, _, value = (part.strip() for part in item.partition("="))
        key = key.replace("-", "_")
        require(key and value, f"expected key=value in {text!r}, not {item!r}")
        require(key not in options, f"option {key!r} is given twice in {text!r}")
        options[key] = value
    return name.strip(), options


def add_default_options(text: str, defaults: Mapping[str, Any]) -> str:
    """Returns the method string `text` with each of `defaults` that it does not already set."""
    name, options = split_options(text)
    options_text = ",".join(f"{key}={value}" for key, value in {**defaults, **options}.items())
    return f"{name}:{options_text}" if options_text else name


def convert_options(
    owner_name: str, options: Mapping[str, str], option_types: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns `options` with each string converted to its type in `option_types`.

    Raises:
      UserError: if an option is unknown or its value is invalid. The message names `owner_name`.
    """
    for key in options:
        require_known(f"{owner_name} option", key, option_types)
    return {
        key: convert_value(f"{owner_name} option {key}", options[key], option_types[key])
        for key in options
    }


def get_keyword_options(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Returns the keyword-only parameters of `factory`, which a method string can set."""
    parameters = inspect.signature(factory, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}


def get_field_options(*classes: type) -> dict[str, inspect.Parameter]:
    """Returns the fields of the dataclasses `classes` as parameters, by name."""
    return {name: p for cls in classes for name, p in inspect.signature(cls).parameters.items()}


def build_from_options(cls: type, options: Mapping[str, Any]) -> Any:
    """Returns an instance of the dataclass `cls`, with its fields taken from `options`.

    A field that is missing from `options`, or None there, keeps its default.
    """
    return cls(
        **{name: options[name] for name in get_field_options(cls) if options.get(name) is not None}
    )


def resolve_options(
    owner_name: str,
    explicit_options: Mapping[str, str],
    parameters: Mapping[str, inspect.Parameter],
    flags: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns a value for each of `parameters`.

    Args:
      owner_name: the learner or wrapper that has the options, for error messages.
      explicit_options: the unconverted options of the method string. They take precedence.
      parameters: the accepted options, with their types and defaults.
      flags: values that override the parameters' defaults.

    Raises:
      UserError: if an option is unknown or invalid, or a required one has no value.
    """
    option_types = {name: _get_parameter_type(parameter) for name, parameter in parameters.items()}
    defaults = {name: flags.get(name, parameter.default) for name, parameter in parameters.items()}
    options = defaults | convert_options(owner_name, explicit_options, option_types)
    for name, value in options.items():
        require(
            value is not inspect.Parameter.empty,
            f"{owner_name} needs a value for its option {name}",
        )
    return options


def _get_parameter_type(parameter: inspect.Parameter) -> Any:
    """Returns the annotation of `parameter`, else the type of an int or str default, else float."""
    if parameter.annotation is not parameter.empty:
        return parameter.annotation
    return type(parameter.default) if isinstance(parameter.default, int | str) else float


def get_union_members(annotation: Any) -> list[Any]:
    """Returns a union's members other than None, or `[annotation]` if it is not a union."""
    is_union = typing.get_origin(annotation) in (UnionType, typing.Union)
    return (
        [member for member in typing.get_args(annotation) if member is not NoneType]
        if is_union
        else [annotation]
    )


def convert_value(label: str, text: Any, annotation: Any) -> Any:
    """Returns `text` converted to the type `annotation`.

    Args:
      label: the name of the flag or option, for error messages.
      text: the value to convert. For a tuple, a list of strings or one string such as `3/3/4`.
      annotation: the target type. The first member of a union is tried last.

    Raises:
      UserError: if `text` is not a valid value of that type.
    """
    annotation, *other_types = get_union_members(annotation)
    for other_type in other_types:
        with contextlib.suppress(UserError):
            return convert_value(label, text, other_type)
    origin, type_arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        require_known(label, text, type_arguments)
        return text
    if origin is tuple:
        parts = text.split("/") if isinstance(text, str) else text
        return tuple(convert_value(label, part, type_arguments[0]) for part in parts)
    if annotation is bool:
        require_known(label, str(text).lower(), ("true", "false"))
        return str(text).lower() == "true"
    try:
        return text if annotation is Any else annotation(text)
    except ValueError:
        expected = "a whole number" if annotation is int else "a number"
        raise UserError(f"{label} must be {expected}, not {text!r}") from None
