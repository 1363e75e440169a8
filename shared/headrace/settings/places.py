"""Checks of the settings that name a host or a folder."""

import os
from pathlib import Path

from headrace.hosts import check_host
from headrace.settings.common import listed


def host_name(value: str) -> str:
    try:
        value.encode("idna")
    except UnicodeError:
        raise ValueError("it must be a host name or an address, such as 127.0.0.1") from None
    return value


def host_list(value: str) -> str:
    for entry in listed(value):
        check_host(entry)
    return value


def folder_path(value: Path | None) -> Path | None:
    if value and os.path.expanduser(value).startswith("~") and not str(value).startswith("~/"):
        raise ValueError(f"there is no home folder {value.parts[0]}")
    return value
