"""Probes this machine for what a service needs: Redis, a port, a folder and packages. It leaves nothing behind."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from headrace.disk import DISK_FULL, Disk
from headrace.observability.diagnosis.machine import Folder, Program

_REQUIREMENT = re.compile(r"""([\w.-]+)(?:\[([^]]*)\])?[^;]*;\s*extra == ['"]([\w-]+)['"]""")


def redis_programs() -> list[Program]:
    found = filter(None, map(shutil.which, ("redis-server", "valkey-server")))
    return [Program(str(Path(path).absolute()), _version_of(path)) for path in found]


def port_error(host: str, port: int) -> str:
    """Say why this port cannot be listened on, or return "" if it can."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)
    except UnicodeError:
        return "that is no host name"
    return ""


def try_folder(path: Path, reserve_mb: int | None = None) -> Folder:
    """Test whether a folder can be written. For one that does not exist yet, test its nearest ancestor."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        there = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        with tempfile.TemporaryFile(dir=there):
            return Folder(path, "", Disk.of(there, reserve_mb))
    except OSError as error:
        # A full disk is no refusal: it passes, and a service that starts meanwhile must not give up.
        return Folder(path, "" if error.errno in DISK_FULL else str(error.strerror))


def _version_of(program: str) -> str:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return version[1] if (version := re.search(r"v=(\d+(\.\d+)+)", banner)) else ""


def missing_packages() -> dict[str, list[str]]:
    """Map each of Headrace's extras to those of its packages that are not installed."""
    needs: dict[str, list[tuple[str, str]]] = {}
    for match in filter(None, map(_REQUIREMENT.fullmatch, metadata.requires("headrace") or ())):
        needs.setdefault(match[3], []).append((match[1], match[2]))

    def packages(extra: str) -> set[str]:
        nested = [each.strip() for name, extras in needs[extra] if name == "headrace" for each in extras.split(",")]
        return {name for name, _ in needs[extra] if name != "headrace"}.union(*map(packages, nested))

    wanted = {extra: packages(extra) for extra in needs if extra != "dev"}
    absent = {name for name in set().union(*wanted.values()) if not _is_installed(name)}
    return {extra: sorted(names & absent) for extra, names in wanted.items()}


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
