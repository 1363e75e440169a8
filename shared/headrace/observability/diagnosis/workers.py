"""Judges how workers run their models: the path, the memory, and whether they give the same bytes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

import msgspec
from msgspec import Struct, field

from headrace.messages import Card, Member
from headrace.observability.diagnosis.findings import Finding, counted, size, some

_FASTER = {
    "cpu": "the CPU kernels need --engine auto, a Llama, Mistral, Qwen2 or Qwen3 model, and AVX2 or 64-bit Arm",
    "cuda": "the native pass needs --engine auto, a Llama, Mistral, Qwen2 or Qwen3 model, Triton and a C compiler",
}
_PAGED = "use --engine auto, and a model that the paged engine runs"


class Setup(Struct, frozen=True, kw_only=True):
    """How a worker runs its model, or would. Its heartbeat reports this as the figure `setup`. Sizes are in bytes."""

    path: str  # the forward pass, as logs name it
    fallback_reason: str = field(default="", name="detour")  # why it is not the device's fastest
    device: str
    fingerprint: str = ""
    no_fingerprint_reason: str = ""  # given on CUDA, where a worker has to earn one
    weights: int  # as they are held, a draft model's included
    kv_bytes: int  # the cache when it is full
    kv_tokens: int
    context: int  # the model's own, which the cache may cut short
    host: str
    memory: int  # the host's, or its control group's limit; 0 where the model is on another device


def check_workers(members: Collection[Member], cards: Mapping[str, Card]) -> Iterator[Finding]:
    """Check each model worker's path, memory and fingerprint. Workers with the same finding share a line."""
    workers = [it for it in members if it.service == "worker" and it.model and it.ready]
    setups = [(it, setup) for it in workers if (setup := _setup_of(it))]
    setup_by_id = {it.id: setup for it, setup in setups}
    alike: dict[tuple[str, Finding], list[str]] = {}
    for worker in sorted(workers, key=lambda it: (it.model, it.name)):
        setup = setup_by_id.get(worker.id)
        for finding in _with_setup(setup) if setup else _without_setup(worker, cards.get(worker.model)):
            alike.setdefault((worker.model, finding), []).append(worker.name)
    for (model, it), names in alike.items():
        yield Finding(it.level, it.topic, f"{model} on {some(names)}: {it.text}", it.remedy)
    for host, memory in sorted({(setup.host, setup.memory) for _, setup in setups if setup.memory}):
        yield check_host([setup for _, setup in setups if (setup.host, setup.memory) == (host, memory)])
    for model, revision in sorted({(it.model, it.revision) for it, _ in setups}):
        yield from _same_bytes([pair for pair in setups if (pair[0].model, pair[0].revision) == (model, revision)])


def check_path(setup: Setup) -> Finding:
    text = setup.path if setup.device == "cpu" else f"{setup.path} on {setup.device}"
    if not setup.fallback_reason:
        return Finding("ok", "path", text)
    remedy = f"accept that; or {_FASTER.get(setup.device.partition(':')[0], _PAGED)}"
    return Finding("warning", "path", f"{text}, which is slower, since {setup.fallback_reason}", remedy)


def check_cache(setup: Setup) -> Finding:
    text = f"weights of {size(setup.weights)}, and a KV cache of up to {size(setup.kv_bytes)}"
    if not setup.kv_tokens:  # a forecast cannot tell for every architecture
        return Finding("ok", "memory", text)
    if setup.kv_tokens < setup.context:
        whole = -(-setup.context * setup.kv_bytes // setup.kv_tokens >> 20)
        text += f", which cuts the context from {setup.context:,} tokens to {setup.kv_tokens:,}"
        return Finding("warning", "memory", text, f"for all of it, make room for --kv-cache-mb {whole}")
    contexts = counted(setup.kv_tokens // setup.context, "full context")
    return Finding("ok", "memory", f"{text}, which holds {contexts} of {setup.context:,} tokens")


def check_host(setups: Collection[Setup], free: int | None = None) -> Finding:
    """Check that one host's memory holds all its workers. `free` is given for workers that have yet to start."""
    first, weights = next(iter(setups)), sum(it.weights for it in setups)
    most, room = weights + sum(it.kv_bytes for it in setups), first.memory if free is None else free
    has = f"{first.host} has {size(first.memory)}" + ("" if free is None else f", with {size(free)} free")
    workers = counted(len(setups), "worker")
    if weights >= room:
        remedies = ["a smaller model", *["--weights 8bit"] * ("16-bit" in first.path)]
        remedies += ["--weights 4bit"] * ("8-bit" in first.path)
        remedies += ["fewer workers"] * (len(setups) > 1) + ["free some memory"] * (weights < first.memory)
        text = f"{has}, and the weights of {workers} alone take {size(weights)}"
        return Finding("problem", "memory", text, f"use {', or '.join(remedies)}")
    text = f"{has}, and {workers} can take {size(most)}"
    if most > room:
        remedy = f"give each a --kv-cache-mb well under {(room - weights) // len(setups) >> 20}"
        return Finding("warning", "memory", f"{text}, so it would run out as the caches fill", remedy)
    return Finding("ok", "memory", text)


def _setup_of(worker: Member) -> Setup | None:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(worker.figures.get("setup"), Setup)
    return None


def _with_setup(setup: Setup) -> Iterator[Finding]:
    yield check_path(setup)
    yield check_cache(setup)
    if reason := setup.no_fingerprint_reason:
        text = f"no fingerprint, so an answer may change with its batch or after a crash, since {reason}"
        remedy = "accept that; or get it onto the native pass, and run ops/gpu_check.py if that has none either"
        yield Finding("warning", "same bytes", text, remedy)


def _without_setup(worker: Member, card: Card | None) -> Iterator[Finding]:
    """Judge a worker that reports no setup, as those with a remote, audio or pooling engine do."""
    match worker.figures.get("upstream"):
        case None:
            path = worker.figures.get("path") or (card.engine if card else "an unknown engine")
            yield Finding("ok", "path", f"{path}; it does not report its memory")
        case "up" | "busy" as state:
            yield Finding("ok", "path", f"remote, and its server is {state}")
        case outage:
            remedy = "start the server at its --upstream-url, or correct --upstream-key"
            yield Finding("problem", "path", f"remote, and its server does not serve: {outage}", remedy)


def _same_bytes(workers: list[tuple[Member, Setup]]) -> Iterator[Finding]:
    """Check that one model's workers share a fingerprint. If none has any, their paths' findings say enough."""
    kinds: dict[tuple[str, str], list[str]] = {}
    for worker, setup in workers:
        kinds.setdefault((setup.fingerprint or "none", setup.path), []).append(worker.name)
    model = workers[0][0].model
    if len(workers) < 2 or not any(setup.fingerprint for _, setup in workers):
        return
    if len(kinds) == 1:
        yield Finding("ok", "same bytes", f"the {len(workers)} workers of {model} have one fingerprint")
        return
    each = "; ".join(f"{some(names)}: {mark} ({path})" for (mark, path), names in sorted(kinds.items()))
    text = f"workers of {model} differ in fingerprint, so an answer that another takes over may change ({each})"
    yield Finding(
        "warning", "same bytes", text, "give them one release, one --weights and one kind of processor or GPU"
    )
