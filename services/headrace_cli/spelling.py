"""Finds the name that was meant."""

import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import SequenceMatcher, get_close_matches
from pkgutil import resolve_name

from headrace_cli.failure import Exit, Failure

CLIENT_SETTINGS = ("url", "api_key")
_PREFIX = "HEADRACE_"
_LINK = re.compile(rf"{_PREFIX}(\w+_)?PORT=(tcp|udp|sctp)://\S+:\d+")
_SERVICES = ("serve", "gateway", "worker", "aggregator", "controller")


def nearest(word: str, names: Iterable[str]) -> str | None:
    names = list(names)
    longer = sorted((name for name in names if len(word) > 2 and name.startswith(word)), key=len)
    slips = [name for name in names if _is_slip(word, name)]
    return next(iter([*get_close_matches(word, names, 1, 0.7), *slips, *longer]), None)


def drop_service_links() -> None:
    """Kubernetes tells a pod of each Service in variables: one named headrace makes HEADRACE_PORT=tcp://10.0.0.1:80."""
    links = [name for name, value in os.environ.items() if _LINK.fullmatch(f"{name}={value}")]
    for link in links:
        service = link.removesuffix("_PORT")
        for name in list(os.environ):
            if re.fullmatch(rf"{service}_(PORT(_\d+_\w+)?|SERVICE_HOST|SERVICE_PORT(_\w+)?)", name):
                del os.environ[name]


def refuse_misspelt(settings: Collection[str]) -> None:
    """Only a slip of the hand is refused. Other programs may set such variables too, as Kubernetes does."""
    slips = {name: meant for name in _given() - set(settings) for meant in settings if _is_slip(name, meant)}
    for name in sorted(slips.keys() - _known()) if slips else ():
        meant = _PREFIX + slips[name].upper()
        raise Failure(f"{_PREFIX}{name.upper()} is no setting; did you mean {meant}?", Exit.BAD_SETTING)


def strays() -> dict[str, str | None]:
    """Each variable that names no setting, with the nearest that does."""
    known = _known()
    near = {name: nearest(name, known) for name in sorted(_given() - known)}
    return {_PREFIX + name.upper(): meant and _PREFIX + meant.upper() for name, meant in near.items()}


def _given() -> set[str]:
    """An empty variable counts as unset."""
    names = (name.upper() for name, value in os.environ.items() if value)
    return {name.removeprefix(_PREFIX).lower() for name in names if name.startswith(_PREFIX)}


def _known() -> set[str]:
    names = {*CLIENT_SETTINGS, "api_keys"}  # the plain install cannot read the others, and only that one is near
    with suppress(ModuleNotFoundError):
        for service in _SERVICES:
            names.update(resolve_name(f"headrace.settings.{service}:{service.title()}Settings").model_fields)
    return names


def _is_slip(name: str, meant: str) -> bool:
    """Letters swapped, one that is wrong, or few added or left out."""
    if len(name) == len(meant) and (sorted(name) == sorted(meant) or sum(map(str.__ne__, name, meant)) == 1):
        return True
    return abs(len(name) - len(meant)) <= 2 and SequenceMatcher(None, name, meant).ratio() >= 0.85
