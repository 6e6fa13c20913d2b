"""Parses a command line into a dataclass of flags. Invalid input raises a one-line `UserError`."""

import argparse
import dataclasses
import sys
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import tyro

from continual_jax.errors import UserError, require_known
from continual_jax.runs.options import convert_value, get_union_members


class _Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that raises `UserError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def parse_command(program: str, commands: Mapping[str, type], args: Sequence[str] | None) -> Any:
    """Returns an instance of the dataclass that `args[0]` selects, or None after printing help.

    The arguments are those of `parse_flags`.
    """
    result = parse_flags(program, commands, args)
    return result and result[0](**result[1])


def parse_flags(
    program: str, commands: Mapping[str, type], args: Sequence[str] | None
) -> tuple[type, dict[str, Any]] | None:
    """Parses `args` as a command name followed by that command's flags.

    Args:
      program: the executable's name, for the help text.
      commands: maps each command name to the dataclass of its flags.
      args: the command line without the executable. None means `sys.argv[1:]`.

    Returns:
      The command's dataclass, and the converted values of only those flags that are in `args`.
      None if the list of commands was printed instead.

    Raises:
      UserError: if a command or flag is unknown, or a value is invalid.
    """
    args = sys.argv[1:] if args is None else args
    if not args or args[0] in ("-h", "--help"):
        for name, flags_class in commands.items():
            print(f"{program} {name:8}{(flags_class.__doc__ or '').splitlines()[0]}")
        print(f"Add --help to a command for its options, as in `{program} run --help`.")
        return None
    require_known("command", args[0], commands)
    flags_class = commands[args[0]]
    if {"-h", "--help"} & set(args):
        config = [tyro.conf.DisallowNone]
        tyro.cli(flags_class, prog=f"{program} {args[0]}", args=["--help"], config=config)

    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    field_types = typing.get_type_hints(flags_class)
    annotated_types = typing.get_type_hints(flags_class, include_extras=True)
    labels: dict[str, str] = {}
    for field in dataclasses.fields(flags_class):
        name = field.name
        markers = getattr(annotated_types[name], "__metadata__", ())
        flag = "--" + name.replace("_", "-")
        is_tuple = typing.get_origin(get_union_members(field_types[name])[0]) is tuple
        options: dict[str, Any] = {"nargs": "*"} if is_tuple else {}
        if field.metadata.get("repeats"):
            options["action"] = "extend"
        if field_types[name] is bool:
            options = {"action": argparse.BooleanOptionalAction}
        if tyro.conf.Positional in markers:
            parser.add_argument(labels.setdefault(name, name), **options)
        elif tyro.conf.Suppress not in markers:
            parser.add_argument(*{labels.setdefault(name, flag), f"--{name}"}, dest=name, **options)
    namespace, unknown_args = parser.parse_known_args(args[1:])
    for argument in unknown_args:
        require_known("flag", argument.partition("=")[0], labels.values())
        raise UserError(f"unexpected argument {argument!r}")
    return flags_class, {
        name: convert_value(labels[name], text, field_types[name])
        for name, text in vars(namespace).items()
    }
