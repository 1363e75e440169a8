"""The doctor's checks, in states that a test could not easily arrange."""

from typing import Any

import msgspec
import pytest

from headrace.broker.durability import RedisReport
from headrace.broker.records import Queue, Survey
from headrace.lanes import Lane
from headrace.messages import Card, Load, Member
from headrace.observability.diagnosis.redis import check_redis
from headrace.observability.diagnosis.services import check_dead_letters, check_lanes
from headrace.observability.diagnosis.workers import Setup, check_cache, check_host, check_workers

MB, GB = 1 << 20, 1 << 30


def setup(**changes: Any) -> Setup:
    usual = {"path": "CPU kernels, avx2, 16-bit weights", "device": "cpu", "fingerprint": "a", "host": "box"}
    sizes = {"weights": 2 * GB, "kv_bytes": GB, "kv_tokens": 32_768, "context": 8192, "memory": 16 * GB}
    return Setup(**usual | sizes | changes)


def worker(name: str, told: Setup | None = None, **changes: Any) -> Member:
    usual = {"model": "m", "revision": "r", "tasks": {"chat": 1}, "figures": {"setup": msgspec.to_builtins(told)}}
    return Member(id=name, service="worker", name=name, **usual | changes)


def ills(findings: Any) -> list[str]:
    return [f"{it.level} {it.topic}: {it.text} -> {it.remedy}" for it in findings if it.level != "ok"]


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ({"redis_version": "6.2.14"}, "needs 7.0"),
        ({"redis_version": "7.2.4", "cluster_enabled": 1}, "Redis Cluster"),
        ({"redis_version": "7.2.4", "redis_mode": "sentinel"}, "redis+sentinel://"),
    ],
)
def test_a_server_that_cannot_serve_is_the_only_finding(info: dict[str, Any], words: str) -> None:
    [line] = ills(check_redis(RedisReport(info=info)))
    assert line.startswith("problem") and words in line


@pytest.mark.parametrize(
    ("members", "task", "level", "words"),
    [
        ([], "chat", "problem", "start one: headrace worker --model m --tasks chat"),
        ([], "speech", "problem", "headrace worker --voice-model m --tasks speech"),
        ([], "painting", "problem", "newer release"),
        ([worker("w", load=Load(draining=True))], "chat", "problem", "headrace drain --undo w"),
        ([worker("w", ready=False, revision="")], "chat", "warning", "still loading (w)"),
        ([worker("w", revision="newer")], "chat", "warning", "--adopt-seconds"),
        ([worker("w"), worker("x", load=Load(draining=True))], "chat", "ok", "1 worker, with 5 jobs"),
    ],
)
def test_the_jobs_of_all_tenants_are_one_line(members: list[Member], task: str, level: str, words: str) -> None:
    queues = [Queue(Lane(task, 1, "m", "r", "low", "a"), 2, 0, 9), Queue(Lane(task, 1, "m", "r", "high", "b"), 2, 1, 9)]
    [found] = [it for it in check_lanes(members, [], Survey(queues, {}, 0, [])) if "5 jobs" in it.text]
    assert found.level == level and words in f"{found.text} {found.remedy}"


def test_a_model_that_was_replaced_is_no_fault_unless_it_is_wanted() -> None:
    cards = [
        Card(model=name, revision="r", context=64, vocab_size=8, eos_tokens=(), tokenizer="t", engine="paged")
        for name in ("m", "old")
    ]

    def misses_it(members: list[Member], queues: list[Queue], default: str = "m") -> bool:
        return any(" on old" in it for it in ills(check_lanes(members, cards, Survey(queues, {}, 0, []), "", default)))

    assert not misses_it([worker("w")], [])
    assert misses_it([], []) and misses_it([worker("w")], [], default="old")
    assert misses_it([worker("w")], [Queue(Lane("chat", 1, "old", "r", "low", "a"), 2, 0, 9)])


def test_a_fleet_of_like_workers_takes_few_lines() -> None:
    findings = list(check_workers([worker(f"w{n}", setup(memory=200 * GB)) for n in range(50)], {}))
    assert [(it.level, it.topic) for it in findings] == [
        ("ok", it) for it in ("path", "memory", "memory", "same bytes")
    ]
    assert "and 46 more" in findings[0].text


def test_fingerprints_are_compared_within_a_revision() -> None:
    assert ills(check_workers([worker("a", setup()), worker("b", setup(fingerprint="b"), revision="next")], {})) == []
    slow = setup(path="portable", fallback_reason="no AVX2", fingerprint="")
    path, same = ills(check_workers([worker("a", setup()), worker("b", slow)], {}))
    assert path.startswith("warning path: m on b: portable, which is slower, since no AVX2")
    assert same.startswith("warning same bytes") and "b: none (portable)" in same


def test_workers_that_report_no_setup() -> None:
    remote = worker("r", figures={"upstream": "ConnectError"})
    odd = worker("o", figures={"path": "portable", "setup": {"weights": "many"}})
    [line] = ills(check_workers([remote, odd, worker("u", figures={"upstream": "busy"})], {}))
    assert line.startswith("problem path: m on r") and "ConnectError" in line


def test_memory_against_the_model() -> None:
    [cut] = ills([check_cache(setup(kv_bytes=64 * MB, kv_tokens=2048))])
    assert "from 8,192 tokens to 2,048" in cut and cut.endswith("--kv-cache-mb 256")
    [overfull] = ills(check_workers([worker(name, setup(kv_bytes=7 * GB)) for name in "ab"], {}))
    assert overfull.startswith("warning memory") and "18.0 GB" in overfull and overfull.endswith("under 6144")
    assert ills(check_workers([worker(name, setup(kv_bytes=7 * GB, host=name)) for name in "ab"], {})) == []
    assert "free some memory" in check_host([setup()], free=GB).remedy
    too_large = check_host([setup(weights=20 * GB)], free=15 * GB)
    assert (too_large.level, too_large.remedy) == ("problem", "use a smaller model, or --weights 8bit")


def test_dead_letters_are_a_warning_for_a_day() -> None:
    survey = Survey([], {}, 3, [{"time": 1000.0, "id": "poison"}])
    [line] = ills(check_dead_letters(survey, 2000))
    assert "3 prompts" in line and "'poison'" in line
    assert ills(check_dead_letters(survey, 100_000)) == []
