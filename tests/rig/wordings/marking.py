"""Marks the graph task's answer to a prompt: leniently in form, and strictly in value.

A row has a "prompt", and its right answer in these fields, which may also stand under "gold":

    weight          of the shortest path, or null if there is no path
    weights         of each path that is asked for, in order; [] if there is no path
    paths           [{"path": [...], "weight": ...}] for each path that may be given; alone, all must be given
    reachable       true or false
    negative_cycle  true
    trap            true if a refusal is as right as the answer

A row with no answer is a trap that must be refused.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from headrace.routing.graphs import NotUnderstood, read_graph
from headrace.routing.router import route
from headrace_worker.tasks.graph import answer
from headrace_worker.tasks.paths import TooMuchWork

Row = dict[str, Any]

_ANSWERS = {"weight", "weights", "paths", "reachable", "negative_cycle"}
_CALL = re.compile(r"submit_paths\(paths=(.*), weights=(.*)\)")
_SENTENCE = re.compile(r"^(?:\d+\. |.*?(?: is|:) )?(.+?),? with an? (?:total )?\w+ of (-?\d+(?:\.\d+)?)", re.MULTILINE)
_NO = re.compile(r'^No\b|\bno path\b|\bnot reachable\b|": false', re.IGNORECASE)
_YES = re.compile(r'^Yes\b|": true', re.IGNORECASE)
_NEGATIVE_CYCLE = re.compile(r"(?<!no )negative[- _](?:weight )?cycle", re.IGNORECASE)


def _leaves(value: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield the paths and the weights within a JSON value."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, name)
    elif isinstance(value, list):
        if value and re.search("path|route|nodes", key, re.IGNORECASE) and not isinstance(value[0], list | dict):
            yield "path", tuple(map(str, value))
        else:
            for item in value:
                yield from _leaves(item, key)
    elif isinstance(value, int | Decimal) and not isinstance(value, bool):
        yield "weight", Decimal(value)


def _stated(text: str) -> tuple[list[object], list[object]]:
    """The paths and the weights that an answer states."""
    if call := _CALL.search(text):
        text = f'{{"paths": {call[1]}, "weights": {call[2]}}}'
    try:
        leaves = list(_leaves(json.loads(text, parse_float=Decimal)))
    except ValueError:
        found = _SENTENCE.findall(text)
        return [tuple(path.split(" -> ")) for path, _ in found], [Decimal(weight) for _, weight in found]
    return [value for kind, value in leaves if kind == "path"], [value for kind, value in leaves if kind == "weight"]


def is_right(text: str, gold: Row) -> bool:
    """Whether `text` gives the answer in `gold`."""
    if not _ANSWERS & gold.keys():
        return False
    if _NEGATIVE_CYCLE.search(text) or gold.get("negative_cycle"):
        return bool(_NEGATIVE_CYCLE.search(text) and gold.get("negative_cycle"))
    paths, weights = _stated(text)
    yes, no = bool(weights or _YES.search(text)), bool(_NO.search(text))
    if "reachable" in gold:
        return yes != no and yes == gold["reachable"]
    allowed = {tuple(map(str, one["path"])): Decimal(str(one["weight"])) for one in gold.get("paths", ())}
    expected = [gold["weight"]] if "weight" in gold else gold.get("weights", list(allowed.values()))
    if expected in ([], [None]):
        return no and not yes
    if weights != [Decimal(str(weight)) for weight in expected]:
        return False
    return not allowed or (len(set(paths)) == len(paths) and list(map(allowed.get, paths)) == weights)


def is_trap(row: Row) -> bool:
    return bool(row.get("trap")) or not _ANSWERS & _gold(row).keys()


def _gold(row: Row) -> Row:
    return row["gold"] if isinstance(row.get("gold"), dict) else row


def mark(row: Row) -> tuple[str, str]:
    """Route and answer a row's prompt. Return "solved", "refused" or "wrong", with the answer or the reason."""
    routed = route(row["prompt"])
    try:
        text = answer(read_graph(routed.prompt)).text
    except (NotUnderstood, TooMuchWork) as error:
        return "refused", f"to {routed.task}: {error}"
    return "solved" if is_right(text, _gold(row)) else "wrong", text
