"""Find what a prompt declares about its graph, such as "5 nodes, numbered from 0", and hold the edges to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from headrace.routing.graphs.problem import MAX_EDGES, Node, NotUnderstood
from headrace.routing.graphs.sentences import Sentence, node, nodes_in


@dataclass(slots=True)
class Declared:
    """What a prompt declares about its nodes. The edges and the question must agree with it."""

    names: Sequence[Node] | None = None
    nodes: int | None = None
    edges: int | None = None
    base: int | None = None  # the first node's number

    def read(self, sentence: Sentence) -> None:
        """Take a list or a range of nodes, and counts of nodes and edges, out of the sentence."""
        # A list that follows a node's name is of its neighbours.
        if not sentence.find(r"^NODE (is|has) (?!\d)") and (found := sentence.find("RANGE|ROSTER")):
            names = nodes_in(found["names"]) if found["names"] else _range(node(found["first"]), node(found["last"]))
            if self.names is None or list(self.names[:MAX_EDGES]) == list(names[:MAX_EDGES]):
                self.names, sentence.rest = names, sentence.rest.replace(found[0], "nodes ", 1)
        is_condition = sentence.find(r"(PATH|[¶†]|use|take) ((?!GRAPH) WORD){0,6} \d+ WORD")  # "a path with 3 edges"
        for found in () if is_condition else sentence.take("SIZE", "graph "):
            what, size = "nodes" if found["nodes"] or found["label"] else "edges", int(found["size"] or found["late"])
            if getattr(self, what) not in (None, size):
                raise sentence.not_understood(found[0])
            setattr(self, what, size)
        for found in sentence.take("BASE"):
            self.base = int(found["base"] or found["start"])

    def check(self, nodes: set[Node], ends: set[Node]) -> None:
        """Refuse nodes that were not declared, and names that look like stray words."""
        if self.names is not None and (strangers := [it for it in nodes if not self._has(it)]):
            raise NotUnderstood(f"an edge names {min(map(repr, strangers))}, which is not among the nodes declared")
        if self.nodes is not None and len(nodes) > self.nodes:
            raise NotUnderstood(f"the graph is said to have {self.nodes} nodes, but its edges name {len(nodes)}")
        names = sorted(name for name in nodes if isinstance(name, str))
        spellings = {name.lower(): name for name in names}
        long = [name for name in names if len(name) > 2 and not re.search(r"\d", name)]
        for name in names if self.names is None else ():
            has_a_name = " " in name and not nodes.isdisjoint(name.split(" ", 1))
            stands_out = has_a_name or (long == [name] and len(name) > 3)
            if spellings[name.lower()] != name or (stands_out and name not in ends):
                raise NotUnderstood(f"cannot tell whether {name!r} is a node of its own")

    def _has(self, name: Node) -> bool:
        # A range would be searched item by item for anything but an int.
        return (isinstance(name, int) or not isinstance(self.names, range)) and name in (self.names or ())

    def resolve(self, name: Node, nodes: set[Node]) -> Node:
        """Find the node that the question means. One with no edges must have been declared."""
        counted = self.names is None and isinstance(name, int) and len(nodes) < (self.nodes or 0) >= name + (0 in nodes)
        if name in nodes or self._has(name) or counted:
            return name
        for other in nodes:
            if str(other).lower() == str(name).lower():
                return other
        raise NotUnderstood(f"the question names {name!r}, which is not a node of the graph")


def _range(first: Node, last: Node) -> Sequence[Node]:
    if isinstance(first, int) and isinstance(last, int):
        return range(first, last + 1)
    if len(f"{first}{last}") == 2:
        return [chr(code) for code in range(ord(str(first)), ord(str(last)) + 1)[:26]]
    if found := re.fullmatch(r"(\D++)(\d{1,3}) \1(\d{1,3})", f"{first} {last}"):
        return [f"{found[1]}{number}" for number in range(int(found[2]), int(found[3]) + 1)]
    raise NotUnderstood(f"cannot tell which nodes lie between {first!r} and {last!r}")
