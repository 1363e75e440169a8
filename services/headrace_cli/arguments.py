"""Parses flags and HEADRACE_* variables, and suggests the name that was meant when one is misspelt."""

import codecs
import math
import os
import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import SequenceMatcher, get_close_matches
from pkgutil import resolve_name
from typing import Any, NoReturn

from headrace_cli.failure import Exit, Failure

_CLIENT_SETTINGS = ("url", "api_key")
_PREFIX = "HEADRACE_"
_LINK = re.compile(rf"{_PREFIX}(\w+_)?PORT=(tcp|udp|sctp)://\S+:\d+")
_SETTINGS = ("common:Serve", "gateway:Gateway", "worker:Worker", "common:Aggregator", "common:Controller")


class Parser(ArgumentParser):
    """Raises a one-line Failure for a mistake, where argparse would print the usage."""

    _unknown: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, self._unknown = super().parse_known_args(args, namespace)
        if "--url" in self._option_string_actions:
            refuse_misspelt(_CLIENT_SETTINGS)
        return known, self._unknown

    def error(self, message: str) -> NoReturn:
        # Name only the flag, since the value after it may be a secret.
        given = next((word.partition("=")[0] for word in self._unknown if word.startswith("-")), None)
        if given and message.startswith(listing := f"unrecognized arguments: {' '.join(self._unknown)}"):
            near = nearest(given.lstrip("-"), (name[2:] for name in self._option_string_actions if name[1] == "-"))
            hint = f"; did you mean --{near}?" if near else ""
            message = f"there is no flag {given}{message.removeprefix(listing)}{hint}"
        raise Failure(f"{message}{' See' if message.endswith('?') else '; see'} `{self.prog} --help`", Exit.BAD_SETTING)


class OneModel(Action):
    """Refuses a second --model. Other flags let the last one win, but whoever names two models expects both."""

    def __call__(self, parser: ArgumentParser, given: Namespace, model: Any, *_: Any) -> None:
        if given.model not in (None, model):
            remedy = "list several models in the file of `headrace serve --config FILE`, or start a worker for each"
            raise Failure(f"--model is given as both {given.model} and {model}; {remedy}", Exit.BAD_SETTING)
        given.model = model


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def number(expected: str, accepts: Callable[[float], bool] = math.isfinite) -> Callable[[str], float]:
    """Make an argparse type for the numbers that pass a test. `expected` describes them in the error."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            if accepts(value := float(text)):
                return value
        raise ArgumentTypeError(f"{text!r} is not a number {expected}")

    return parse


def encoding(name: str) -> str:
    try:
        "".encode(name)  # unlike a lookup, this refuses codecs such as "hex" that do not give text
    except LookupError as error:
        raise ArgumentTypeError(f"there is no encoding {name!r}") from error
    return codecs.lookup(name).name


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return _PREFIX + name.upper()


def variables(settings: Mapping[str, object]) -> dict[str, str]:
    """Spell settings as environment variables, leaving out those that are None."""
    return {variable(name): str(value) for name, value in settings.items() if value is not None}


def nearest(word: str, names: Iterable[str]) -> str | None:
    names = list(names)
    longer = sorted((name for name in names if len(word) > 2 and name.startswith(word)), key=len)
    typos = [name for name in names if _is_typo(word, name)]
    return next(iter([*get_close_matches(word, names, 1, 0.7), *typos, *longer]), None)


def drop_service_links() -> None:
    """Unset what Kubernetes sets for each Service: one named "headrace" gives HEADRACE_PORT=tcp://10.0.0.1:80."""
    links = [name for name, value in os.environ.items() if _LINK.fullmatch(f"{name}={value}")]
    for link in links:
        service = link.removesuffix("_PORT")
        for name in list(os.environ):
            if re.fullmatch(rf"{service}_(PORT(_\d+_\w+)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)", name):
                del os.environ[name]


def refuse_misspelt(settings: Collection[str]) -> None:
    """Fail on a variable that looks like a typo of a setting. Other unknown ones may belong to other programs."""
    typos = {name: meant for name in _given() - set(settings) for meant in settings if _is_typo(name, meant)}
    for name in sorted(typos.keys() - _known()) if typos else ():
        raise Failure(f"{variable(name)} is no setting; did you mean {variable(typos[name])}?", Exit.BAD_SETTING)


def unknown_variables() -> dict[str, str | None]:
    """Map each HEADRACE_* variable that is no setting to the nearest one that is."""
    known = _known()
    near = {name: nearest(name, known) for name in sorted(_given() - known)}
    return {variable(name): meant and variable(meant) for name, meant in near.items()}


def _given() -> set[str]:
    """Name the settings that the environment gives. An empty variable counts as unset."""
    names = (name.upper() for name, value in os.environ.items() if value)
    return {name.removeprefix(_PREFIX).lower() for name in names if name.startswith(_PREFIX)}


def _known() -> set[str]:
    names = {*_CLIENT_SETTINGS, "api_keys"}  # the plain install cannot list the rest; this one looks like api_key
    with suppress(ModuleNotFoundError):
        for kind in _SETTINGS:
            names.update(resolve_name(f"headrace.settings.{kind}Settings").model_fields)
    return names


def _is_typo(name: str, meant: str) -> bool:
    """Whether the names differ only by swapped letters, one wrong letter, or a few added or left out."""
    if len(name) == len(meant) and (sorted(name) == sorted(meant) or sum(map(str.__ne__, name, meant)) == 1):
        return True
    return abs(len(name) - len(meant)) <= 2 and SequenceMatcher(None, name, meant).ratio() >= 0.85
