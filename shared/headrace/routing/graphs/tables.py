"""Rewrite tables and JSON records, whose columns come in any order, as one plain edge a line."""

import re
from collections.abc import Sequence

from headrace.routing.graphs.problem import NotUnderstood, excerpt

_COLUMNS = {
    name: role
    for role, names in {
        "tail": "from source src start origin tail fromnode sourcenode startnode fromcity",
        "head": "to target dst dest destination end head tonode targetnode endnode tocity destinationnode",
        "end": "u v a b node node1 node2 nodea nodeb city1 city2 citya cityb vertex1 vertex2",
        "weight": "weight w cost distance dist length time minutes km miles latency price duration traveltime fare",
    }.items()
    for name in names.split()
}
_LAYOUTS = (["head", "tail"], ["head", "tail", "weight"], ["end", "end"], ["end", "end", "weight"])
_DECORATION = re.compile(r"\([^()]{0,12}\)|[ _\"']")
_RULE = re.compile(r"[-=|+: \t]++")
_RECORD = re.compile(r"\{([^{}\[\]]{5,300}+)\}")
_NAME = re.compile(r"\w[\w .'-]{0,39}")
_WEIGHT = re.compile(r"-?[\d.]++(?: ?[a-z]++)?")


def _roles(names: Sequence[str]) -> list[str] | None:
    roles = [_COLUMNS.get(_DECORATION.sub("", name.lower()), "") for name in names]
    return roles if sorted(roles) in _LAYOUTS else None


def _edge(roles: list[str], cells: Sequence[str]) -> str | None:
    if len(cells) != len(roles):
        return None
    values = [cell.strip().strip("\"'") for cell in cells]
    weight = values[roles.index("weight")] if "weight" in roles else None
    ordered = "tail" in roles
    if ordered:
        ends = [values[roles.index("tail")], values[roles.index("head")]]
    else:
        ends = [value for role, value in zip(roles, values, strict=True) if role == "end"]
    if not all(map(_NAME.fullmatch, ends)) or (weight is not None and not _WEIGHT.fullmatch(weight)):
        return None
    suffix = "" if weight is None else f", weight {weight}"
    return f'edge from "{ends[0]}" to "{ends[1]}"{suffix};' if ordered else f'("{ends[0]}", "{ends[1]}"{suffix});'


def _record(found: re.Match[str]) -> str:
    fields = [field.partition(":") for field in found[1].split(",")]
    roles = _roles([key.strip() for key, _, _ in fields])
    # {"a": 1, "b": 2} is a node's neighbours, not a record.
    if roles is None or any(key.strip().strip("\"'").lower() in ("a", "b") for key, _, _ in fields):
        return found[0]
    if "end" in roles and found.string[max(0, found.start() - 3) : found.start()].rstrip().endswith(":"):
        return found[0]
    return _edge(roles, [value for _, _, value in fields]) or found[0]


def _cells(line: str, separator: str | None) -> list[str]:
    return line.strip().strip("|").split(separator)


def _header(line: str) -> tuple[list[str], str | None] | None:
    if len(line) > 120:
        return None
    separator = next((mark for mark in "|\t,;" if mark in line), None)
    cells = _cells(line, separator)
    roles = _roles(cells) if 2 <= len(cells) <= 3 else None
    # "A B" and "u,v" are as likely to be edges as headings.
    if roles is None or (len(cells) == 2 and all(len(cell.strip()) == 1 for cell in cells)):
        return None
    return roles, separator


def flatten(text: str) -> str:
    lines = []
    table = None
    for line in _RECORD.sub(_record, text).split("\n"):
        if _RULE.fullmatch(line):
            continue
        if table is not None:
            if edge := _edge(table[0], _cells(line, table[1])):
                lines.append(edge)
                continue
            if table[1] == "|" and "|" in line:
                raise NotUnderstood(f"did not understand the table row {excerpt(line)}")
        table = _header(line)
        if table is None:
            lines.append(line)
    return "\n".join(lines)
