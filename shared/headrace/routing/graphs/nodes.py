"""What a prompt declares about its nodes, and checks that the edges and the question agree with it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from headrace.routing.graphs.problem import Node, NotUnderstood
from headrace.routing.graphs.tokens import Tokens

_RANGE = re.compile(r"(?:O[h,:(]{0,2}l?|l):?f?(?P<first>[NW])[t\-x](?P<last>[NW])(?![N(:><=\-]|,?[/&]?[NW][t\-]|,?w)")
_LIST = re.compile(r"(?:O[h,]?l?|l):?[(\[]?(?P<names>[NW](?:(?:,&?|&)?[NW](?![><=\-tc:]))++)(?!c)")
_SIZE = re.compile(r"(?<![><=\-tw])N-?[hDU]?(?P<noun>[Oe])(?![fb][NW]|c[NW])|(?<![^/.,])(?P<label>O):N(?=[/.]|,[^NW])")
_IN_QUESTION = re.compile(r"[sp][^G./]*+$")


@dataclass(frozen=True, slots=True)
class Declared:
    names: Collection[Node] | None = None
    nodes: int | None = None
    edges: int | None = None


def _range(tokens: Tokens, found: re.Match[str]) -> Collection[Node] | None:
    if tokens.kinds[found.start("first") + 1] == "x" and tokens.words[found.start("first") + 1] != "through":
        return None
    first, last = tokens.node(found.start("first")), tokens.node(found.start("last"))
    if isinstance(first, int) and isinstance(last, int):
        return range(first, last + 1)
    if isinstance(first, str) and isinstance(last, str) and len(first) == len(last) == 1:
        return frozenset(map(chr, range(ord(first), min(ord(last), ord(first) + 25) + 1)))
    return None


def _of_the_graph(tokens: Tokens, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """Find the matches that describe the graph, leaving out conditions such as "a path with 3 edges"."""
    return [
        found
        for found in pattern.finditer(tokens.shape)
        if not _IN_QUESTION.search(tokens.shape, max(0, found.start() - 20), found.start())
    ]


def declarations(tokens: Tokens) -> Declared:
    names: Collection[Node] | None = None
    sizes: dict[str, int] = {}
    spans = []
    for found in _of_the_graph(tokens, _RANGE)[:1]:
        if (names := _range(tokens, found)) is not None:
            spans.append(found.span())
    for found in _of_the_graph(tokens, _LIST)[:1] if names is None else ():
        names = frozenset(tokens.node(at) for at in range(*found.span("names")) if tokens.kinds[at] in "NW")
        spans.append(found.span())
    for found in _of_the_graph(tokens, _SIZE):
        noun = found["noun"] or "O"
        if noun not in sizes and (noun == "O" or tokens.words[found.end() - 1].endswith("s")):
            sizes[noun] = tokens.whole_number(found.start() + found[0].index("N"))
            spans.append(found.span())
    tokens.take(spans)
    return Declared(names, sizes.get("O"), sizes.get("e"))


def check_declared(declared: Declared, nodes: set[Node], edges: int) -> None:
    if declared.names is not None:
        # A range would be searched item by item for anything but an int.
        numeric = isinstance(declared.names, range)
        strangers = [node for node in nodes if (numeric and isinstance(node, str)) or node not in declared.names]
        if strangers:
            raise NotUnderstood(f"an edge names {min(map(repr, strangers))}, which is not among the nodes declared")
    if declared.nodes is not None and len(nodes) > declared.nodes:
        raise NotUnderstood(f"the graph is said to have {declared.nodes} nodes, but its edges name {len(nodes)}")
    if declared.edges is not None and edges != declared.edges:
        raise NotUnderstood(f"the graph is said to have {declared.edges} edges, but {edges} were found")


def check_names(mentions: Sequence[Node]) -> None:
    """Refuse names that look like stray words which happened to stand where a node could."""
    counts = Counter(mentions)
    spellings: dict[str, str] = {}
    words = [name for name in counts if isinstance(name, str) and len(name) > 3 and name.isalpha()]
    for name, count in counts.items():
        if isinstance(name, int):
            continue
        if spellings.setdefault(name.lower(), name) != name:
            raise NotUnderstood(f"cannot tell whether {name!r} and {spellings[name.lower()]!r} are one node")
        first, _, rest = name.partition(" ")
        extends_another = bool(rest) and (rest in counts or first in counts)
        if count == 1 and (extends_another or (words == [name] and all(len(str(n)) < 4 for n in counts if n != name))):
            raise NotUnderstood(f"cannot tell whether {name!r} is a node")


def resolve(node: Node, nodes: set[Node], declared: Declared) -> Node:
    """Find the node that the question means. One with no edges must have been declared."""
    if node in nodes:
        return node
    if isinstance(node, str):
        for other in nodes:
            if isinstance(other, str) and other.lower() == node.lower():
                return other
    if declared.names is not None:
        if (isinstance(node, int) or not isinstance(declared.names, range)) and node in declared.names:
            return node
    elif isinstance(node, int) and len(nodes) < (declared.nodes or 0) >= node + (0 in nodes):
        return node
    raise NotUnderstood(f"the question names {node!r}, which is not a node of the graph")
