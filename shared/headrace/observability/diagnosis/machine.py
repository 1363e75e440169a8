"""Judges whether a machine is ready for `headrace serve`. The plain install runs this, so it needs no library."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.observability.diagnosis.findings import Finding, Level, size, some

_NO_ROOM, _LITTLE_ROOM = 64 << 20, 2 << 30
_INSTALL_REDIS = "install redis-server or valkey-server, 7.0 or later, or give --redis-url"


@dataclass(frozen=True)
class Program:
    """A Redis or Valkey on PATH."""

    path: str
    version: str  # empty if it does not say

    @property
    def serves(self) -> bool:
        return int(self.version.partition(".")[0] or 0) >= 7


@dataclass(frozen=True)
class Folder:
    path: Path
    refusal: str  # why it cannot be written, if it cannot
    free: int = 0  # bytes
    locked: bool = False  # by a `headrace serve`


def check_extras(lacking: Mapping[str, Sequence[str]]) -> Finding:
    """Judge the install. `lacking` maps each extra to those of its packages that are not installed."""
    installed = ", ".join(extra for extra, packages in lacking.items() if not packages) or "none"
    if not lacking["serve"]:
        absent = ", ".join(extra for extra, packages in lacking.items() if packages)
        return Finding("ok", "install", f"extras: {installed}" + f"; not {absent}" * bool(absent))
    text = f"extras: {installed}; `headrace serve` lacks {some(lacking['serve'])}"
    if lacking["service"]:
        return Finding("problem", "install", text, "pip install 'headrace[serve]', or give --url to check a gateway")
    remedy = "pip install 'headrace[serve]', unless this machine runs single services"
    return Finding("warning", "install", text, remedy)


def check_programs(programs: Sequence[Program], has_fake: bool) -> Finding:
    for program in programs:
        if program.serves:
            return Finding("ok", "redis", f"{program.path} is version {program.version}")
    found = " and ".join(f"{it.path} is version {it.version or 'unknown'}" for it in programs)
    text = found or "no redis-server or valkey-server is on PATH"
    if has_fake:
        text += ", so fakeredis would hold the queue, which would not survive a restart"
        return Finding("warning", "redis", text, _INSTALL_REDIS)
    return Finding("problem", "redis", f"{text}, and fakeredis is not installed", _INSTALL_REDIS)


def check_data(folder: Folder) -> Finding:
    if folder.refusal:
        return Finding("problem", "data", f"cannot write to {folder.path}: {folder.refusal}", "give another --data-dir")
    if folder.locked:
        remedy = "give its --url to check it; a second one needs another --data-dir"
        return Finding("warning", "data", f"a `headrace serve` is using {folder.path}", remedy)
    text = f"{folder.path} can be written, and its disk has {size(folder.free)} free"
    if folder.free < _LITTLE_ROOM:
        level: Level = "problem" if folder.free < _NO_ROOM else "warning"
        remedy = "free some space or give another --data-dir, since Redis refuses writes on a full disk"
        return Finding(level, "data", text, remedy)
    return Finding("ok", "data", text)


def check_port(host: str, port: int, refusal: str) -> Finding:
    if refusal:
        return Finding("problem", "port", f"cannot listen on {host} port {port}: {refusal}", "give another --port")
    return Finding("ok", "port", f"{host} port {port} is free")


def serving(host: str, port: int) -> Finding:
    return Finding("ok", "port", f"`headrace serve` is running at {host} port {port}")


def check_download(model: str, needed: int, cache: Folder) -> Finding:
    """Judge whether the cache has room for the `needed` bytes of weights that have yet to be downloaded."""
    text = f"{model} needs a download of {size(needed)}"
    if cache.refusal or cache.free < needed:
        lack = f"cannot be written: {cache.refusal}" if cache.refusal else f"has only {size(cache.free)} free"
        return Finding("problem", "model", f"{text}, and {cache.path} {lack}", "make room, or set HF_HOME elsewhere")
    return Finding("ok", "model", f"{text}, and {cache.path} has {size(cache.free)} free")


def check_variables(strays: Mapping[str, str | None]) -> Iterator[Finding]:
    """Warn of variables that name no setting. `strays` maps each to the nearest real name, if any is near."""
    for name, near in strays.items():
        if near:
            yield Finding("warning", "settings", f"{name} is no setting", f"did you mean {near}?")
    if others := [name for name, near in strays.items() if not near]:
        remedy = "`headrace serve --help` lists the settings"
        yield Finding("warning", "settings", f"no setting is named {some(others)}", remedy)
