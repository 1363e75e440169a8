"""The lists of hosts that the operator lets webhooks and media fetches reach."""

import re
from collections.abc import Iterable

# Narrower than a URL can be, so that no client's parser could find another host in it.
_HOST = r"(?P<host>[a-z0-9][a-z0-9._-]*|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_URL = re.compile(rf"(?P<scheme>https?)://{_HOST}(?:[/?][!-~]*)?", re.IGNORECASE | re.ASCII)


def check_host(entry: str) -> None:
    match = re.fullmatch(_HOST, entry, re.IGNORECASE | re.ASCII)
    if not match or int(match["port"] or 0) > 65535:
        raise ValueError(f"{entry!r} must be HOST or HOST:PORT, with no scheme, path or wildcard")


def refusal_reason(url: str, hosts: Iterable[str], flag: str = "--webhook-hosts") -> str | None:
    """Say why nothing may be sent to this URL, or return None. An entry with no port allows only the default one."""
    match = _URL.fullmatch(url)
    if match is None:
        return "it must be an http or https URL in ASCII, with no user name or password"
    host, usual = match["host"].lower(), 443 if match["scheme"].lower() == "https" else 80
    port = int(match["port"] or usual)
    names = [f"{host}:{port}", *([host] if port == usual else [])]
    if {entry.lower() for entry in hosts}.isdisjoint(names):
        return f"the operator has not allowed {names[-1]} ({flag})"
    return None
