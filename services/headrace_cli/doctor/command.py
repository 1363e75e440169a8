"""Decides what to check, and prints the findings."""

import json
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from headrace.observability.diagnosis.findings import Finding, counted
from headrace.terminal import columns, literal, show
from headrace_cli.arguments import OneModel, flag, variables
from headrace_cli.failure import Exit

# Each flag sets its variable, as with `headrace serve`. They are listed here because the plain install lacks pydantic.
_REDIS_FLAGS = {
    "redis_url": ("URL", "Ask Redis itself. Default: HEADRACE_REDIS_URL, if no gateway is named."),
    "namespace": ("NAME", "The deployment's, in that Redis."),
    "redis_replicas": ("N", "As the gateways have it."),
}
_SERVE_FLAGS = {
    "model": ("NAME", "Check this machine, and how it would run this model. No weights are downloaded."),
    "config": ("FILE", "Check this machine, and how it would run the models of this file."),
    "embedding_model": ("NAME", "Check this machine, and how it would run this embedding model."),
    "rerank_model": ("NAME", "Check this machine, and how it would run this reranker."),
    "revision": ("NAME", None),
    "served_model_name": ("NAME", None),
    "chat_template": ("FILE", None),
    "draft_model": ("NAME", None),
    "weights": ("auto|16bit|8bit|4bit", None),
    "engine": ("auto|paged|windowed", None),
    "device": ("DEVICE", None),
    "max_model_len": ("N", None),
    "kv_cache_mb": ("N", None),
    "memory_share": ("NUMBER", None),
    "threads": ("N", None),
    "workers": ("N", None),
    "data_dir": ("PATH", None),
    "disk_reserve_mb": ("N", None),
    "cache_dir": ("PATH", None),
    "port": ("N", None),
}
_COLOURS = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(parser: ArgumentParser, arguments: Sequence[str]) -> None:
    options = _parse(parser, arguments)
    subjects, findings = _diagnose(options)
    if options.json:
        print(json.dumps({"checked": subjects, "findings": [asdict(finding) for finding in findings]}))
    else:
        _print_report(subjects, findings)
    if any(finding.level == "problem" for finding in findings):
        sys.stdout.flush()
        sys.exit(Exit.FAILED)


def _parse(parser: ArgumentParser, arguments: Sequence[str]) -> Namespace:
    parser.usage = "%(prog)s [flags]"
    parser.epilog = (
        "With no flags it checks the `headrace serve` that is running here or, if there is none, this machine. "
        "It exits with 1 if it finds a problem, and otherwise with 0."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    running = parser.add_argument_group("a running deployment")
    running.add_argument("--url", help="Its gateway. Default: HEADRACE_URL, or else --port on this machine.")
    running.add_argument("--api-key", metavar="KEY", help="An operator's. Default: HEADRACE_API_KEY.")
    machine = parser.add_argument_group("this machine, with the flags and variables of `headrace serve`")
    machine.add_argument("--machine", action="store_true", help="Check it, whatever is running.")
    for group, flags in ((running, _REDIS_FLAGS), (machine, _SERVE_FLAGS)):
        for name, (metavar, text) in flags.items():
            group.add_argument(flag(name), metavar=metavar, help=text, action=OneModel if name == "model" else "store")
    machine.add_argument("--trust-remote-code", action=BooleanOptionalAction)
    options = parser.parse_args(arguments)
    if options.url and options.redis_url:
        parser.error("--url and --redis-url are two ways to one deployment; give one")
    names = (*_REDIS_FLAGS, *_SERVE_FLAGS, "trust_remote_code")
    os.environ.update(variables({name: getattr(options, name) for name in names}))
    return options


def _diagnose(options: Namespace) -> tuple[list[str], list[Finding]]:
    """Choose what to check from the flags and variables. Return what was checked, and the findings."""
    from headrace_cli.doctor import deployment, machine

    tables = []
    if os.environ.get("HEADRACE_CONFIG"):
        from headrace_cli.serve.config import apply_config

        tables = apply_config()
    here = options.machine or options.model or options.config or options.embedding_model or options.rerank_model
    url = options.url or (not here and not options.redis_url and os.environ.get("HEADRACE_URL"))
    found: deployment.Found | None
    if url:
        found = deployment.through_gateway(url, options.api_key)
    elif options.redis_url or (not here and os.environ.get("HEADRACE_REDIS_URL")):
        found = deployment.through_redis()
    else:
        found = None if here else deployment.local(options.api_key)
    if found and not here:
        return [found.subject], found.findings
    own = machine.diagnose(tables, alone=not found)
    if found:
        return [found.subject, "this machine"], found.findings + own
    return ["this machine" if here else "this machine, since no `headrace serve` was found running"], own


def _print_report(subjects: Sequence[str], findings: Sequence[Finding]) -> None:
    rows: list[tuple[object, str, str]] = []
    for it in findings:
        rows.append((literal(it.level.ljust(len("warning")), _COLOURS.get(it.level, "")), it.topic, it.text))
        if it.remedy:
            rows.append(("", "", f"-> {it.remedy}"))
    levels = Counter(finding.level for finding in findings)
    total = ", ".join(counted(levels[level], level) for level in ("problem", "warning") if levels[level])
    show(f"Checked {' and '.join(subjects)}.", "", *columns(rows), "", f"{total or 'All is well'}.")
