"""Who a request comes from, and whether it may come in."""

import hashlib
import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass

from headrace.requests.errors import ApiError, shown
from headrace.settings.common import listed
from headrace.settings.gateway import DEFAULT_TENANT, GatewaySettings, tenants_by_key


@dataclass(frozen=True)
class Caller:
    tenant: str
    operator: bool


class Access:
    """Finds a request's tenant by its API key. Where there are no keys, it checks the Host and the Origin instead."""

    def __init__(self, settings: GatewaySettings) -> None:
        # Looked up by digest, so that the time taken says nothing about a key.
        self._callers = {
            _digest(key): Caller(tenant, operator)
            for entries, operator in ((settings.api_keys, False), (settings.operator_keys, True))
            for key, tenant in tenants_by_key(entries).items()
        }
        self.tenants = sorted({caller.tenant for caller in self._callers.values()} | {DEFAULT_TENANT})
        self._origins = set(listed(settings.cors_origins))
        self._any_host = settings.allow_anonymous

    @property
    def has_keys(self) -> bool:
        return bool(self._callers)

    def caller(self, headers: Mapping[str, str]) -> Caller:
        """Identify the caller by its key. Where there are no keys, every local caller is an operator."""
        if not self._callers:
            self._refuse_web_pages(headers)
            return Caller(DEFAULT_TENANT, operator=True)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        for sent in (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if sent and (caller := self._callers.get(_digest(sent.strip()))):
                return caller
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
        raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def operator(self, headers: Mapping[str, str]) -> Caller:
        caller = self.caller(headers)
        if not caller.operator:
            raise ApiError(403, "this route needs a key from --operator-keys", code="operator_key_needed")
        return caller

    def overseen(self, headers: Mapping[str, str], tenant: str | None) -> list[str]:
        """Return the tenants that a call is about: the caller's own, or for an operator the one named (`*` is all)."""
        caller = self.caller(headers)
        if tenant in (None, caller.tenant):
            return [caller.tenant]
        if not caller.operator:
            message = f"tenant is {shown(tenant)}, which needs a key from --operator-keys; leave it out for your own"
            raise ApiError(403, message, param="tenant", code="operator_key_needed")
        return self.tenants if tenant == "*" else [str(tenant)]

    def _refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        """Refuse other sites' pages. With no keys, any could post here, or point its own domain at loopback."""
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin and origin.partition("://")[2] != host and self._origins.isdisjoint((origin, "*")):
            message = f"pages from {shown(origin)} may not call this gateway; add it to --cors-origins"
            raise ApiError(403, message, code="origin_not_allowed")
        if not self._any_host and _is_public_name(host):
            message = f"the host {shown(host)} is not local; start the gateway with --api-keys or --allow-anonymous"
            raise ApiError(403, message, code="host_not_allowed")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_public_name(host: str) -> bool:
    name = host.partition(":")[0].lower()
    if name.startswith("[") or "." not in name or name.endswith((".localhost", ".internal")):
        return False
    try:
        ipaddress.IPv4Address(name)
    except ValueError:
        return True
    return False
