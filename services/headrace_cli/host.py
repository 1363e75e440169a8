"""Tries what a service will need of this machine, and leaves nothing behind."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from headrace.observability.diagnosis.machine import Folder, Program


def redis_programs() -> list[Program]:
    found = filter(None, map(shutil.which, ("redis-server", "valkey-server")))
    return [Program(str(Path(path).absolute()), _version_of(path)) for path in found]


def port_refusal(host: str, port: int) -> str:
    """Why nothing can listen there; empty if something can."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error.strerror)
    except UnicodeError:
        return "that is no host name"
    return ""


def try_folder(path: Path) -> Folder:
    """One that is not there yet is judged by where it would be made."""
    path = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        there = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        with tempfile.TemporaryFile(dir=there):
            return Folder(path, "", shutil.disk_usage(there).free)
    except OSError as error:
        return Folder(path, str(error.strerror))


def _version_of(program: str) -> str:
    try:
        banner = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return version[1] if (version := re.search(r"v=(\d+(\.\d+)+)", banner)) else ""
