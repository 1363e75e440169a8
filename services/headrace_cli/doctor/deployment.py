"""Reaches a running deployment: through a gateway, which needs only the client, or straight through Redis."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

import httpx

from headrace import ApiError, Client, HeadraceError, Unreachable
from headrace.client.calls import Call
from headrace.observability.diagnosis.findings import Finding
from headrace.observability.diagnosis.machine import check_disks
from headrace_cli.failure import Exit, Failure

_TIMEOUT = httpx.Timeout(30, connect=3)  # a gateway waits several seconds for a Redis that does not answer
_KEY_CODES = ("invalid_api_key", "operator_key_needed")


class Found(NamedTuple):
    subject: str
    findings: list[Finding]


class _Doctor(Client):
    def findings(self) -> list[Finding]:
        reply = self._send(Call("GET", "/v1/doctor"))
        try:
            return [Finding(it["level"], it["topic"], it["text"], it["remedy"]) for it in reply["findings"]]
        except (LookupError, TypeError) as error:
            raise ApiError("it does not answer as a Headrace gateway does") from error


def through_gateway(url: str, api_key: str | None) -> Found:
    try:
        return _ask(url, api_key)
    except Unreachable as error:
        problem = str(error), "start it, or correct --url; --redis-url checks the rest without a gateway"
    except HeadraceError as error:
        problem = f"it gives no diagnosis: {error}", "check --url, or give --redis-url instead"
    return Found(_subject(url), [Finding("problem", "gateway", *problem)])


def through_redis(url: str | None = None) -> Found:
    from headrace.observability.diagnosis.gathering import diagnose
    from headrace_cli.redis_url import open_broker

    with open_broker(url) as (broker, settings, runner):
        findings = runner.run(diagnose(broker, settings))
    return Found(f"the namespace {settings.namespace} at {_redacted(settings.redis_url)}", findings)


def local(api_key: str | None) -> Found | None:
    """Diagnose this machine's `headrace serve`, found by its port or else by its private Redis."""
    with suppress(HeadraceError):
        return _ask(_local_url(), api_key)
    with suppress(ModuleNotFoundError, OSError), socket.socket(socket.AF_UNIX) as probe:
        from headrace.settings.common import StoreSettings
        from headrace_cli.flags import load
        from headrace_cli.serve.private_redis import SOCKET

        settings = load(StoreSettings)
        data_dir = settings.data_dir.expanduser().absolute()
        probe.settimeout(1)
        probe.connect(path := str(data_dir / SOCKET))
        subject, findings = through_redis(f"unix://{quote(path)}")
        return Found(subject, check_disks([data_dir], settings.disk_reserve_mb) + findings)
    return None


def has_gateway() -> bool:
    """Whether a gateway answers at this machine's --port, if only to ask for a key."""
    with suppress(HeadraceError):
        return bool(_ask(_local_url(), None))
    return False


def _local_url() -> str:
    host, port = os.environ.get("HEADRACE_HOST") or "127.0.0.1", os.environ.get("HEADRACE_PORT") or "8000"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise Failure(f"--port (HEADRACE_PORT) is {port!r}: it must be from 1 to 65535", Exit.BAD_SETTING)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _ask(url: str, api_key: str | None) -> Found:
    try:
        with httpx.Client(timeout=_TIMEOUT) as http:
            findings = _Doctor(url, api_key=api_key, retry_seconds=0, http=http).findings()
    except ValueError as error:
        raise Failure(str(error).replace(repr(url), repr(_redacted(url))), Exit.BAD_SETTING) from error
    except ApiError as error:
        if error.code not in _KEY_CODES:
            raise
        text = "the gateway takes no such key" if error.status == 401 else "that key is not an operator's"
        text = text if api_key or os.environ.get("HEADRACE_API_KEY") else "the gateway needs a key"
        findings = [Finding("problem", "gateway", text, "put one of its --operator-keys in HEADRACE_API_KEY")]
    return Found(_subject(url), findings)


def _subject(urls: str) -> str:
    return f"the deployment at {', '.join(_redacted(url.strip()) for url in urls.split(','))}"


def _redacted(url: str) -> str:
    """Remove a URL's login and query, either of which may hold a password."""
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    return scheme + mark + rest.partition("?")[0].rpartition("@")[2]
