"""Find an adjacency matrix, and read its cells as edges from row to column."""

import re
from collections.abc import Collection
from typing import NamedTuple

from headrace.routing.graphs.declared import Declared
from headrace.routing.graphs.edges import Groups, Template
from headrace.routing.graphs.problem import Node, NotUnderstood
from headrace.routing.graphs.sentences import node, weight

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
