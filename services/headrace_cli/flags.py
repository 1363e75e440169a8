"""Makes a flag of each setting. A flag sets its variable, so both read alike and child processes inherit them."""

import argparse
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsError

from headrace_cli.arguments import OneModel, flag, refuse_misspelt, variable, variables
from headrace_cli.failure import Exit, Failure

Settings = TypeVar("Settings", bound=BaseSettings)

_FORMS = {"device": "auto, cpu, mps, cuda or cuda:N", "namespace": "up to 64 letters, digits and _.-"}
_PLACEHOLDERS: dict[object, str] = {int: "N", float: "NUMBER", Path: "PATH"}


def export_flags(
    parser: argparse.ArgumentParser, arguments: Sequence[str], *kinds: type[BaseSettings], without: Collection[str] = ()
) -> None:
    """Parse a flag for each setting and set its variable. A setting in `without` has no flag, and is unset."""
    parser.usage = "%(prog)s [flags]"
    parser.epilog = "Each flag is also a variable: --redis-url is HEADRACE_REDIS_URL. The flag wins."
    seen = set(without)
    for kind in kinds:
        group = parser.add_argument_group(kind.__name__.removesuffix("Settings").lower() + " settings")
        for name, field in kind.model_fields.items():
            if name in seen:
                continue
            seen.add(name)
            if field.annotation is bool:
                group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=_help(field))
            else:
                action: Any = OneModel if name == "model" else "store"
                group.add_argument(flag(name), action=action, metavar=_placeholder(field), help=_help(field))
    given = vars(parser.parse_args(arguments))
    refuse_misspelt(given.keys())
    os.environ.update(variables(given))
    for name in without:
        os.environ.pop(variable(name), None)


@contextmanager
def exported(settings: Mapping[str, str]) -> Iterator[None]:
    """Set these settings' variables for a while, so that `load` reads what a child that is given them will."""
    before = dict(os.environ)
    os.environ.update(variables(settings))
    try:
        yield
    finally:
        for name in map(variable, settings):
            os.environ.pop(name, None)
        os.environ.update(before)


def load(kind: type[Settings]) -> Settings:
    """Read settings from the environment. An error names the flag and the variable."""
    try:
        return kind()
    except ValidationError as error:
        raise Failure("; ".join(_explain(kind, each) for each in error.errors()), Exit.BAD_SETTING) from error
    except SettingsError as error:
        raise Failure(str(error), Exit.BAD_SETTING) from error


def _help(field: FieldInfo) -> str:
    default = {True: "on", False: "off"}[field.default] if field.annotation is bool else field.default
    shown = isinstance(default, str | int | float) and default != ""
    return f"{field.description} {f'Default: {default}.' if shown else ''}".replace("%", "%%")


def _placeholder(field: FieldInfo) -> str:
    choices = get_args(field.annotation)
    if get_origin(field.annotation) is Literal:
        return "|".join(choices)
    return _PLACEHOLDERS.get(choices[0] if choices else field.annotation, "TEXT")


def _explain(kind: type[BaseSettings], error: ErrorDetails) -> str:
    reason = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return reason
    name = str(error["loc"][0]).removeprefix("headrace_")  # a setting with several variables goes by its first
    value = repr(error["input"]) if kind.model_fields[name].repr else "not valid"  # a secret is never echoed
    if name in _FORMS:  # pydantic would quote the regular expression
        reason = f"it must be {_FORMS[name]}"
    return f"{flag(name)} ({variable(name)}) is {value}: {reason[0].lower()}{reason[1:]}"
