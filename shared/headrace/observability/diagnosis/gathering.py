"""Reads a deployment's state from Redis, and runs the checks on it. It writes nothing."""

import shlex
import time
from contextlib import suppress

from redis.exceptions import RedisError

from headrace.broker import Broker, Refused, Unavailable
from headrace.broker.durability import inspect
from headrace.observability.diagnosis.findings import Finding, some
from headrace.observability.diagnosis.redis import check_redis
from headrace.observability.diagnosis.services import check_dead_letters, check_lanes, check_services
from headrace.observability.diagnosis.workers import check_workers
from headrace.settings.common import CommonSettings


async def diagnose(broker: Broker, settings: CommonSettings, default_model: str | None = None) -> list[Finding]:
    """Run every check on a deployment. If Redis fails on the way, the findings so far are kept."""
    flags = _flags_to_join(settings)
    findings: list[Finding] = []
    try:
        findings += check_redis(await inspect(broker.client))
        members, cards = await broker.readings.live_members(), await broker.cards()
        if not members and not cards:
            findings += await _wrong_namespace(broker, settings.namespace)
        findings += check_services(members, flags)
        survey = await broker.survey()
        if members or cards or survey.queues:
            findings += check_lanes(members, cards.values(), survey, flags, default_model)
        findings += check_workers(members, cards)
        findings += check_dead_letters(survey, time.time())
    except Refused as error:
        findings.append(Finding("problem", "redis", str(error), "correct the user and password in --redis-url"))
    except (Unavailable, RedisError) as error:
        if not any(it.level == "problem" and it.topic in ("redis", "persistence") for it in findings):
            findings.append(Finding("problem", "redis", str(error), "start Redis, or correct --redis-url"))
    return findings


def _flags_to_join(settings: CommonSettings) -> str:
    """Return the flags that a suggested command needs in order to join this deployment, without any password."""
    values = {name: getattr(settings, name) for name in ("redis_url", "namespace", "redis_replicas", "lease_seconds")}
    own = {name: value for name, value in values.items() if value != CommonSettings.model_fields[name].default}
    secret = not {"@", "?"}.isdisjoint(settings.redis_url) and own.pop("redis_url")
    flags = "".join(f" --{name.replace('_', '-')} {shlex.quote(str(value))}" for name, value in own.items())
    return flags + "  # with the deployment's HEADRACE_REDIS_URL" * bool(secret)


async def _wrong_namespace(broker: Broker, namespace: str) -> list[Finding]:
    with suppress(Refused):  # a Redis user may be held to its own keys
        if others := await broker.readings.namespaces() - {namespace}:
            text = f"the namespace {namespace} is empty, while this Redis has services in {some(others)}"
            return [Finding("warning", "services", text, "check --namespace")]
    return []
