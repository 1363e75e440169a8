"""Take out what is layout: markup, labels, tables and records. What is left is sentences."""

import re
from collections.abc import Sequence

from headrace.routing.graphs.problem import NotUnderstood, excerpt

_ASCII = {"–−‑": "-", "‘’": "'", "“”«»": '"', "\xa0§": " ", "—": "--", "…": "...", "∞": "inf"}
_ASCII |= {"→⟶⇒➔➜": "->", "↔⟷⇔⇄": "<->", "←": "<-"}
_CHARACTERS = {ord(character): spelling for characters, spelling in _ASCII.items() for character in characters}
_FIELD = r" ?[:=] ?([\w ]{1,40}?)[,\s]++"
_BULLET = r"(?:[-*•+]|\d{1,5}[.)]|#++(?!.{1,60}(?:[-,>].{0,30}|\d )\d++\)?$)) ++"  # a # may comment out an edge
_REWRITES = [
    (r"```[a-z]*+|\*\*|[`\r\0]|\(s\)|\\[()]|^ *+" + _BULLET + r"|^[-=|+: \t]{3,}+\n", ""),
    (r"\\(?:to|rightarrow)\b", "->"),
    (r"(?<=\w)(?:\$\$|~++|::|<>)(?=\w{1,40}+[:,\])])", " - "),  # any sign may join an edge's ends
    (r"(?:^|(?<=; ))(\d++): (?=\1 ?->)", ""),  # a heading over one node's arrows
    (r" (?:via|by|with) the (?:relation(?:ship)?|predicate) \S++$", "."),  # an edge's label
    (r"\(format: \w+?[A1] ?(?:--?|<?->) ?\w+?[B2] ?[(:] ?[a-z]++\)?\)", ""),
    (r"<(\d++|[A-Z]{1,3})>", r"«\1»"),
    (r"\$(\d++)\$|\$(?!\d)([^$\n]{1,200}+)\$|\{\"id\": ([^{},]{1,99}+)\}", r"\1\2\3"),
    (r"\\(?=[{}])|\bi\.e\.|(?i:bellman-ford|floyd-warshall|(?:depth|breadth)[- ]first)", ""),
    (r"\be\.g\.", "example"),
    (r"(?i)'(?<=[eutyi]')(?:re|ve|d|ll|m)\b", " be"),
    (r"(?i)\b(there|that|what|it|here)(?:'|(?<=at))s\b", r"\1 is"),
    (rf"(?i)\b(?:from|source){_FIELD}(?:to|target){_FIELD}(?=(?:weight|cost|distance) ?[:=])", r"from \1 to \2, "),
    (r",(?<=[ :(]\d,)(?=\d{3} ?(?:km|mi|kilo|met|dollar|euro))|,(?<=\$\d,)(?=\d{3}\b)", ""),  # thousands
    (r"--([>-]) ?\|(\d[\d.]{0,20}+)\|", r"-\2-\1"),  # Mermaid's labels
    (r"^(?:graph|flowchart) (?:LR|RL|TD|TB|BT)\b", "graph:"),
    (r"^([A-Z][A-Za-z]++) ++([A-Z][A-Za-z]++) ++(?=[\d.]++$)", r"\1, \2, "),  # a row, and not a name of two words
    (r"(?:^|(?<=[.?] ))Q\d?:(?= ?[A-Z][a-z]|\n| [A-Z] [a-z])", "Question:"),
    (r"A:(?<=[.?\s]..)(?=\s*+(?:Let\b.{0,200}+\s*+)?\Z)", "Answer:"),
    # Line breaks within a bracketed structure, or within a sentence.
    (r"\n(?<=[\[{(]\n)\s*+|\n[ \t]*+(?=[\]})])|\n(?<=,\n)(?=[ \t]*+[\[{(\"']|  ++[\d.-]++,?\n)", " "),
    (r"\n(?:(?<=\bpath\n)(?=from |between )|(?:(?<= and\n| the\n)|(?<= from\n)|(?<= to\n| of\n))(?=\w))", " "),
]
_PATTERNS = [(re.compile(pattern, re.MULTILINE), replacement) for pattern, replacement in _REWRITES]
_COMPOUND = r"(?<![\w\"'«-])(?:[A-Z][a-z]++-[A-Z][a-z]++|(?!top)[a-z]{2,}+-\d++|%s)(?![\w\"'»]|-[\w(\[])"
_AT_AN_ARROW = re.compile(r"\b[a-z]{2,}+-[a-z\d-]{2,40}+(?= <?--?>? [a-z])|(?<=[a-z\d] -> )[a-z]{2,}+-[a-z\d-]{2,40}+")
_NODE_LIST = re.compile(r"(?im)^(?:nodes|vertices|entities|cities|stations|people|places)\b[\w ]{0,40}: (.{3,9999})$")

_COLUMNS = {
    "tail": "(from|source|src|start|origin|tail)(node|city|vertex|station)?",
    "head": "(to|target|dst|dest|destination|end|head)(node|city|vertex|station)?",
    "end": "[uvab]|(node|city|vertex|town|station|endpoint)[ab]?|[a-z]{4,}[12]",
    "weight": "w|(edge|travel)?(weight|cost|dist|distance|length|time|minutes|km|miles|latency|price|duration|fare)",
}
_LAYOUTS = (["head", "tail"], ["head", "tail", "weight"], ["end", "end"], ["end", "end", "weight"])
_RECORD = re.compile(r"\{([^{}\[\]]{5,300}+)\}")
_ROW = re.compile(r"\w[\w .'-]{0,39}\n\w[\w .'-]{0,39}(?:\n-?\$?[\d.]++(?: ?[a-z]++)?)?")


def plain(text: str) -> str:
    """Remove markup, join the lines of a bracketed structure, and quote the listed names that have unusual forms."""
    text = text if text.isascii() else text.translate(_CHARACTERS)
    for pattern, replacement in _PATTERNS:
        text = pattern.sub(replacement, text)
    if "Question:" in text and not re.search(r"(?m)(?:^|[.;] )[B-PR-Z]:", text):
        text = re.sub(r"(?<=[.?\s])A:", "Answer:", text)
    if not re.search(r"(?<![\w'])['*]\w", text):  # with no quotation open, a mark belongs to its name, as in A'
        text = re.sub(r"(?<![\w\"«])[A-Z]\d?['\u2032*]++(?!\w)", r"«\g<0>»", text)
    listed = {name for names in _NODE_LIST.findall(text) for name in names.rstrip(". ").split(", ")}
    if len(listed) <= 200 and all(re.fullmatch(r"(?!and )\w[^:\[{]{0,98}", name) for name in listed):
        unusual = [name for name in listed if re.search(r"[^\W\d][ .'-]", name) and ". " not in name[4:]]
        if unusual and len(listed) > 2 and all(text.count(name) > 1 for name in unusual):
            names = "|".join(map(re.escape, sorted(unusual, key=len, reverse=True)))
            text = re.sub(rf"(?<![\w\"'])(?:{names})(?!\w)", r"«\g<0>»", text)
    # A hyphen joins a name's parts, as in Winston-Salem or web-2, if no such part ever stands alone.
    compound = re.compile(_COMPOUND % "|".join(sorted(set(_AT_AN_ARROW.findall(text)))[:200] or ["(?!)"]))
    parts = {part for name in compound.findall(text) for part in name.split("-") if part.isalpha()}
    if parts and parts.isdisjoint(re.findall(r"(?<![\w-])\w++(?!-\w)", text)):
        text = compound.sub(r"«\g<0>»", text)
    return text


def _roles(headings: Sequence[str]) -> list[str] | None:
    names = [re.sub(r"\([^()]{0,12}\)|[ _\"']", "", heading.lower()) for heading in headings[:4]]
    roles = [next((role for role, known in _COLUMNS.items() if re.fullmatch(known, name)), "") for name in names]
    # "A B" and {"a": 1, "b": 2} are as likely to be edges as headings.
    is_plain = max(map(len, names)) + len(names) > 3 or names == ["u", "v"]
    return roles if sorted(roles) in _LAYOUTS and is_plain else None


def _edge(roles: list[str], cells: Sequence[str]) -> str | None:
    if len(cells) != len(roles):
        return None
    order = sorted(range(len(roles)), key=lambda at: list(_COLUMNS).index(roles[at]))
    tail, head, *amount = (cells[at].strip().strip("\"'«»") for at in order)
    if not _ROW.fullmatch("\n".join((tail, head, *amount))):
        return None
    suffix = f", weight {amount[0]}" if amount else ""
    return f"edge from «{tail}» to «{head}»{suffix}," if "tail" in roles else f"(«{tail}», «{head}»{suffix}),"


def _record(found: re.Match[str]) -> str:
    keys, _, values = zip(*(field.partition(":") for field in found[1].split(",")), strict=True)
    roles = _roles(keys)
    is_neighbours = "end" in (roles or ()) and ":" in found.string[max(0, found.start() - 2) : found.start()]
    return (roles and not is_neighbours and _edge(roles, values)) or found[0]


def flatten_tables(text: str) -> str:
    """Rewrite tables and JSON records, whose columns come in any order, as plain edges."""
    lines: list[str] = []
    roles, separator = None, None
    for line in _RECORD.sub(_record, text).split("\n"):
        if roles and (edge := _edge(roles, line.strip().strip("|").split(separator))):
            lines.append(edge)
            continue
        if roles and separator == "|" and "|" in line:
            raise NotUnderstood(f"did not understand the table row {excerpt(line)!r}")
        separator = next((mark for mark in "|\t,;" if mark in line), None)
        cells = line.strip().strip("|").split(separator)
        if not (roles := _roles(cells) if 2 <= len(cells) <= 3 and len(line) < 120 else None):
            lines.append(line)
    return "\n".join(lines)
