"""Judges whether a machine is ready for `headrace serve`. The plain install runs this, so it needs no library."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from headrace.disk import Disk
from headrace.observability.diagnosis.findings import Finding, size, some

_NO_ROOM, _LITTLE_ROOM = 1 << 20, 2 << 30
_UNMEASURED = Disk(0, 0)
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
    disk: Disk = _UNMEASURED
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
    finding = check_disk(folder.path, folder.disk)
    if finding.level == "problem":
        return finding
    if folder.locked:
        remedy = "give its --url to check it; a second one needs another --data-dir"
        return Finding("warning", "data", f"a `headrace serve` is using {folder.path}", remedy)
    return replace(finding, text=f"{folder.path} can be written, and its disk has {size(folder.disk.free)} free")


def check_disk(path: Path, disk: Disk) -> Finding:
    """Judge the free space on the disk of a data directory or a file store."""
    text, remedy = f"the disk of {path} has {size(disk.free)} free", "free some space on it"
    reserve = f"the {size(disk.reserve)} that are left to Redis (--disk-reserve-mb)"
    if disk.free < _NO_ROOM:
        text = f"the disk of {path} is full, so no file can be stored, and a Redis on it stops"
        return Finding("problem", "data", text, f"{remedy}; service then returns by itself")
    if disk.room <= 0:
        return Finding("problem", "data", f"{text}, within {reserve}, so uploads are refused and batches wait", remedy)
    if disk.free < _LITTLE_ROOM:
        return Finding("warning", "data", text, f"{remedy}, since files are refused that would take any of {reserve}")
    return Finding("ok", "data", text)


def check_disks(paths: Iterable[Path | None], reserve_mb: int | None) -> list[Finding]:
    """Judge each disk that holds one of these paths, leaving out the paths that do not exist."""
    findings: dict[int, Finding] = {}
    for path in filter(None, paths):
        with suppress(OSError):
            findings.setdefault(path.stat().st_dev, check_disk(path, Disk.of(path, reserve_mb)))
    return list(findings.values())


def check_port(host: str, port: int, refusal: str) -> Finding:
    if refusal:
        return Finding("problem", "port", f"cannot listen on {host} port {port}: {refusal}", "give another --port")
    return Finding("ok", "port", f"{host} port {port} is free")


def serving(host: str, port: int) -> Finding:
    return Finding("ok", "port", f"`headrace serve` is running at {host} port {port}")


def check_download(model: str, needed: int, cache: Folder) -> Finding:
    """Judge whether the cache has room for the `needed` bytes of weights that have yet to be downloaded."""
    text = f"{model} needs a download of {size(needed)}"
    if cache.refusal or cache.disk.free < needed:
        lack = f"cannot be written: {cache.refusal}" if cache.refusal else f"has only {size(cache.disk.free)} free"
        return Finding("problem", "model", f"{text}, and {cache.path} {lack}", "make room, or set HF_HOME elsewhere")
    return Finding("ok", "model", f"{text}, and {cache.path} has {size(cache.disk.free)} free")


def check_variables(strays: Mapping[str, str | None]) -> Iterator[Finding]:
    """Warn of variables that name no setting. `strays` maps each to the nearest real name, if any is near."""
    for name, near in strays.items():
        if near:
            yield Finding("warning", "settings", f"{name} is no setting", f"did you mean {near}?")
    if others := [name for name, near in strays.items() if not near]:
        remedy = "`headrace serve --help` lists the settings"
        yield Finding("warning", "settings", f"no setting is named {some(others)}", remedy)
