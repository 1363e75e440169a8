"""Finds damage in Redis's append-only files, and cuts off a torn tail.

Redis acknowledges a write only once it is synced, so a tail that a crash or a power cut tore holds nothing that a
client has heard of. Damage with whole commands behind it may. Neither `aof-load-truncated` nor `redis-check-aof --fix`
tells the two apart: one wrong digit in a length makes them drop all that follows.
"""

import mmap
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FOLDER = "appendonlydir"

_LISTED = re.compile(r"^file (\S+) seq \d+ type ([bi])\b", re.MULTILINE)  # a base, then increments in their order
_COMMAND = re.compile(rb"\*([1-9]\d{0,9})\r\n(?=\$\d{1,2}\r\n([A-Za-z]+)\r\n)")
_ARGUMENT = re.compile(rb"\$(\d{1,12})\r\n")
_ANNOTATION = re.compile(rb"#[ -~]*\r\n")
_SNAPSHOTS = (b"REDIS", b"VALKEY")


@dataclass(frozen=True)
class Damage:
    file: Path
    sound: int  # the bytes before it, which end with a whole command or transaction
    size: int
    is_last: bool  # no later file has any writes
    is_tail: bool  # nothing was written after it


def ends_cleanly(data_dir: Path) -> bool:
    """Whether each increment ends as a command does. Redis would load a last value whose end has become zeros."""
    for path, is_base in _files(data_dir):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2))
            if not is_base and file.read() != b"\r\n":
                return False
    return True


def find_damage(data_dir: Path) -> Damage | None:
    """Read the files through, and describe the first damage. A base that is a snapshot is left to Redis's checksum."""
    files = _files(data_dir)
    for path, is_base in files:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if is_base and data[:6].startswith(_SNAPSHOTS):
                continue
            sound, stop = _read_commands(data)
            if sound < len(data):
                is_last = path == files[-1][0] and not is_base  # a base is whole before it is listed, so is never torn
                goes_on = any(_end_of(data, command) for command in _COMMAND.finditer(data, stop + 1))
                return Damage(path, sound, len(data), is_last, is_last and not goes_on)
    return None


def cut_tail(damage: Damage, folder: Path, whole: bool) -> Path:
    """Copy the file into `folder`, or only its tail unless `whole`, and then cut the tail off. Returns the copy."""
    folder.mkdir(mode=0o700, exist_ok=True)
    prefix = f"{damage.file.name}.{time.strftime('%Y%m%dT%H%M%S')}."
    descriptor, name = tempfile.mkstemp(".copy" if whole else ".tail", prefix, folder)
    with damage.file.open("r+b") as file:
        try:
            with open(descriptor, "wb") as copy:
                file.seek(0 if whole else damage.sound)
                shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(descriptor)
        except OSError:
            os.unlink(name)
            raise
        file.truncate(damage.sound)
        os.fsync(file.fileno())
    return Path(name)


def remove_failed_rewrites(data_dir: Path) -> None:
    """Remove what a Redis that died in a rewrite left behind, which may be the very thing that fills the disk."""
    for path in data_dir.glob("temp-rewriteaof-*.aof"):
        path.unlink(missing_ok=True)


def _files(data_dir: Path) -> list[tuple[Path, bool]]:
    """List the files that Redis loads and that are not empty, each with whether it is the base."""
    manifest = data_dir / FOLDER / "appendonly.aof.manifest"
    listed = _LISTED.findall(manifest.read_text(errors="replace")) if manifest.is_file() else []
    files = [(manifest.parent / name, kind == "b") for name, kind in listed]
    return [(path, is_base) for path, is_base in files if path.is_file() and path.stat().st_size]


def _read_commands(data: mmap.mmap) -> tuple[int, int]:
    """Return where the last whole command or transaction ends, and where the reading stopped."""
    sound, at, in_transaction = 0, 0, False
    while True:
        if (command := _COMMAND.match(data, at)) and (end := _end_of(data, command)):
            name = command[2].upper()
            if name == b"MULTI" and in_transaction:
                return sound, at
            at, in_transaction = end, name == b"MULTI" or (in_transaction and name != b"EXEC")
        elif annotation := _ANNOTATION.match(data, at):
            at = annotation.end()
        else:
            return sound, at
        if not in_transaction:
            sound = at


def _end_of(data: mmap.mmap, command: re.Match[bytes]) -> int | None:
    """Return where a command ends, or None if it is not whole."""
    at = command.end()
    for _ in range(int(command[1])):
        if not (argument := _ARGUMENT.match(data, at)):
            return None
        at = argument.end() + int(argument[1]) + 2
        if data[at - 2 : at] != b"\r\n":
            return None
    return at
