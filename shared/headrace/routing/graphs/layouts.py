"""Take out what is layout: markup, labels, tables, records and matrices. What is left is sentences."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from headrace.routing.graphs.edges import Groups, Template
from headrace.routing.graphs.problem import Node, NotUnderstood, excerpt
from headrace.routing.graphs.question import Declared
from headrace.routing.graphs.sentences import node, weight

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


_CELL = re.compile(r"(?i)-?[0-9]{1,12}(?:\.[0-9]{0,6})?|inf(?:inity)?|none|null|[-x.]")
_ARRAY = re.compile(r"\[ *+((?:\[[^\[\]]++\][, \n]*+){2,}+)\]")
_FIRST = r"\w[\w .'-]{0,39}(?=\|)|«[^»]{1,99}+»|[\w.-]{1,20}+"  # a row's label, or its first cell
_LINES = re.compile(rf"(?im)(?:^[|\[ ]*+(?:{_FIRST})(?:[ \t|,:\[]++(?:{_CELL.pattern[4:]}))++[ \t|,\]]*+$\n?){{2,}}+")
_WORD = re.compile(r"(?<=«)[^»]++|(?<=\| )\w[\w .'-]{0,39}?(?= *+\|)|[^\s|,:\[\]«»]++")


class Matrix(NamedTuple):
    rows: list[list[str]]
    labels: list[str]
    is_array: bool

    def read(self, declared: Declared, ends: Collection[Node], absent: str | None) -> tuple[set[Node], Groups]:
        """Return the nodes, and the edges from row to column. `absent` is the number that is said to mean no edge."""
        size = len(self.rows)
        base = 1 if size in ends else 0 if 0 in ends or self.is_array else None
        base = base if declared.base is None else declared.base
        names = list(map(node, self.labels)) or declared.names or (() if base is None else range(base, base + size))
        if len(names) != size:
            raise NotUnderstood(f"cannot tell which nodes the {size} rows of the matrix stand for; list them")
        cells = [(names[i], names[j], it) for i, row in enumerate(self.rows) for j, it in enumerate(row) if i != j]
        numbers = [(tail, head, weight(cell)) for tail, head, cell in cells if cell.strip("-.")[:1].isdigit()]
        weights = {amount for _, _, amount in numbers}
        is_unclear = 0 in weights and absent != "0" and bool(absent or len(numbers) < len(cells))
        # With weights all down its diagonal, it may as well be a grid of cells.
        is_unclear |= all(re.fullmatch(r"[1-9]\d*", row[at]) for at, row in enumerate(self.rows)) and not absent
        if is_unclear or (absent is None and (min(weights, default=0) == -1 or weights & {999, 9999, 99999})):
            raise NotUnderstood("cannot tell which number in the matrix means that there is no edge")
        edges = [edge for edge in numbers if edge[2] != weight(absent or "0")]
        symmetric = set(edges) == {(head, tail, amount) for tail, head, amount in edges}
        template = Template("matrix", "pair" if symmetric else "ordered", any(edge[2] != 1 for edge in edges))
        return set(names), {template: edges}


def _square(rows: list[list[str]], is_array: bool) -> Matrix | None:
    """Read rows as a matrix, with or without a row of headings and a column of labels."""
    for header, body in (([], rows), (rows[0], rows[1:])):
        size, labels = len(body), [row[0] for row in body if len(row) == len(body) + 1]
        cells, names = [row[bool(labels) :] for row in body], labels or header
        is_square = size > 1 and all(len(row) == size and all(map(_CELL.fullmatch, row)) for row in cells)
        if is_square and len(set(names)) == len(names) in (0, size) and header[-size:] in ([], names):
            return Matrix(cells, names, is_array)
    return None


def take_matrix(text: str) -> tuple[str, Matrix | None]:
    """Return the text with § in the place of its last matrix, and that matrix. Any other is an example's."""
    is_named = "matrix" in text.lower()
    blocks = [(found[0], found[1].split("]"), True) for found in _ARRAY.finditer(text)]
    for found in _LINES.finditer(text) if is_named else ():
        above = text[text.rfind("\n", 0, max(0, found.start() - 1)) + 1 : found.start()]
        blocks += [(block, block.split("\n"), False) for block in (above + found[0], found[0])]
    for block, lines, is_array in sorted(blocks, key=lambda it: -text.rfind(it[0]) - len(it[0])):
        rows = [_WORD.findall(line) for line in lines if re.search(r"\w", line)]
        if rows and (matrix := _square(rows, is_array)):
            if is_named or (len(rows) > 3 and not matrix.labels):
                return "\n§\n".join(text.rsplit(block, 1)), matrix
            if all(row[at] == "0" for at, row in enumerate(matrix.rows)):
                raise NotUnderstood("cannot tell whether the rows are edges or an adjacency matrix")
    return text, None
