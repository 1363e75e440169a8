"""Read a whole prompt: find the question and the edges, judge what is left, and check that the parts agree."""

import re
from contextlib import suppress
from functools import lru_cache

from headrace.routing.graphs import problem as limits
from headrace.routing.graphs.declared import Declared
from headrace.routing.graphs.edges import Groups, check_groups, check_wording, direction_of, find_edges
from headrace.routing.graphs.framing import Framing, drop_examples, judge, stated_direction
from headrace.routing.graphs.layouts import flatten_tables, plain
from headrace.routing.graphs.matrix import take_matrix
from headrace.routing.graphs.problem import AnswerForm, Edge, GraphProblem, Node, NotUnderstood, check_limit, excerpt
from headrace.routing.graphs.question import Question, take_template
from headrace.routing.graphs.repeats import find_repeats
from headrace.routing.graphs.sentences import split_sentences
from headrace.routing.graphs.structured import read_structured

# Most prompts are not about paths, and this turns them away without reading them.
_MAY_ASK = re.compile(
    r" (?:(?:shor?t|cheap|fast|quick|light|few)est|how (?:far|short|quickly|fast|cheaply|many (?:hops|edges|steps))"
    r"|(?:min|least|lowest|smallest|optimal|best|most eff)\S{0,9}+(?: \S++){0,3}? (?:path|route|way [tf]|cost|dist|time"
    r"|weigh|number|hops|laten|length|price|fare|expens)|the distance|as (?:\w+ly|fast|few \w++) as possible|reachable"
    r"|(?:there|does|whether|if|of)(?: is| exists?)? (?:a|any|some) (?:\w++ )?(?:path|route|way)"
    r"|dijkstra from|connected(?:\?| by| in)"
    r"|(?:can|possible)(?: \S++){1,4}? (?:reach|(?:get|go|travel|drive|fly|walk) (?:from|to)))"
)
_SPACES = str.maketrans(dict.fromkeys('\n\t*-"(:_', " "))


def read_graph(prompt: str) -> GraphProblem:
    """The problem that `prompt` sets. Raises NotUnderstood, naming the part, rather than guess."""
    check_limit("characters", len(prompt), limits.MAX_CHARACTERS)
    if not (prompt.lstrip().startswith("{") and prompt.rstrip().endswith("}")):
        return _read_prose(prompt)
    try:
        return read_structured(prompt)
    except NotUnderstood:
        with suppress(NotUnderstood):  # an object may also hold a graph and a question in prose
            return _read_prose(prompt)
        raise


def _read_prose(prompt: str) -> GraphProblem:
    if "shortest" not in prompt and not _MAY_ASK.search(f" {prompt.lower()}".translate(_SPACES)):
        raise NotUnderstood("the prompt does not ask for a shortest path")
    reading = groups = None
    if repeats := find_repeats(prompt):
        with suppress(NotUnderstood):
            reading = (_remembered if len(repeats.text) <= 2_000 else _Reading)(repeats.text)
            groups = repeats.restore(reading.groups)
    return reading.problem(groups) if reading and groups else (whole := _Reading(prompt)).problem(whole.groups)


class _Reading:
    """What a prompt says. The checks that depend on every edge wait for `problem`."""

    def __init__(self, prompt: str) -> None:
        check_limit("characters outside a run of like edges", len(prompt), limits.MAX_FREE_FORM_CHARACTERS)
        text, self.json_keys = take_template(plain(prompt))
        text, matrix = take_matrix(text)
        everything = split_sentences(flatten_tables(text))
        preamble, sentences = drop_examples(everything)
        self.framing, self.question, self.declared = Framing(preamble + sentences, bool(matrix)), Question(), Declared()
        for sentence in sentences:
            self.question.read(sentence)
            self.declared.read(sentence)
        self.groups, self.lone = find_edges(sentences, self.question.ends.values())
        self.goal, self.count = self.question.finish(sentences)
        self.form: AnswerForm = "call" if "submit_paths" in text else "json" if self.question.wants_json else "sentence"
        self.varies = check_wording(sentences, self.groups)
        said = " " + "".join(sentence.rest for sentence in sentences)
        if (self.groups or "§" not in said) if matrix else " matrix " in said:
            raise NotUnderstood("the edges of a matrix must be in one square block, with no others beside it")
        if matrix:
            self.lone, self.groups = matrix.read(self.declared, self.question.ends.values(), self.framing.absent)
        if not self.groups and (self.declared.names is None or any(it.find("IMPLIES_EDGES") for it in sentences)):
            raise NotUnderstood("found no edges; write them as, for example, A -> B: 3")
        is_lone = [(it.style, len(edges)) for it, edges in self.groups.items()] == [("prose", 1)]
        if is_lone and not any(it.find("GRAPH|EDGE|VERTICES|JOINS") for it in sentences):
            raise NotUnderstood("found only one edge, and nothing to show that it belongs to a graph")
        named = self.lone.union(self.question.ends.values(), *(e[:2] for it in self.groups.values() for e in it))
        spelt = {str(name).lower() for name in named}
        for sentence in preamble + sentences:
            judge(sentence, spelt)
        self.weighted = any(template.weighted for template in self.groups)
        if (" unweighted " if self.weighted else " weighted ") in said and (self.weighted or not matrix):
            raise NotUnderstood(f"the edges have {'' if self.weighted else 'no '}weights, but are said to be otherwise")
        if len(units := {unit for it in sentences if it.find("[_¶]|REPLY|ASK|MEASURE") for unit in it.units}) > 1:
            raise NotUnderstood(f"the prompt mixes units: {', '.join(sorted(units))}")
        self.stated = stated_direction(sentences if "directed " in said else preamble)
        used = {sentence for sentence in sentences if sentence.find("[_†¤§]")}
        self.set_aside = [excerpt(it.text) for it in everything if it not in used and re.search(r"\w\w", it.text)]

    def problem(self, groups: Groups) -> GraphProblem:
        """Check these edges against the question and the declarations, and put the problem together."""
        question, declared = self.question, self.declared
        edges = [edge for group in groups.values() for edge in group]
        check_limit("edges", written := len(edges), limits.MAX_EDGES)
        check_limit("nodes to pass through", len(question.via), limits.MAX_VIA)
        check_groups(groups, self.varies)
        directed, assumed = direction_of(groups, self.stated, self.framing.ordered)
        pairs = len({frozenset(edge[:2]) for edge in edges}) if declared.edges and not directed else written
        if declared.edges not in (None, written, pairs):  # lists of neighbours give each two-way edge twice
            raise NotUnderstood(f"the graph is said to have {declared.edges} edges, but {written} were found")
        edges += [(b, a, w) for it, group in groups.items() if directed and it.sense == "twoway" for a, b, w in group]
        nodes, ends = self.lone.union(*list(zip(*edges, strict=True))[:2]), set(question.ends.values())
        declared.check(nodes, ends)
        if self.goal == "exists" and declared.names is None and all(isinstance(it, int) for it in nodes | ends):
            nodes |= ends  # a list of edges leaves out the nodes that have none
        if self.weighted and len(question.by_hops) > 1:
            raise NotUnderstood("cannot tell whether the path is measured by its weights or by its number of edges")
        by_hops = True in question.by_hops
        source, target = (declared.resolve(question.ends[role], nodes) for role in ("source", "target"))
        avoid, via = (frozenset(declared.resolve(it, nodes) for it in of) for of in (question.avoid, question.via))
        return GraphProblem(
            tuple((a, b, 1) for a, b, _ in edges) if by_hops else tuple(edges), directed, source, target, self.count,
            self.form, self.weighted and not by_hops, assumed, self.json_keys, self.goal, avoid,
            _avoided_edges(question, edges, directed), via, min(question.hop_limits, default=None),
            tuple(self.set_aside[: limits.MAX_SET_ASIDE]),
        )  # fmt: skip


# Generated prompts repeat their wording around different edges.
_remembered = lru_cache(maxsize=512)(_Reading)


def _avoided_edges(question: Question, edges: list[Edge], directed: bool) -> frozenset[tuple[Node, Node]]:
    arcs = {edge[:2] for edge in edges} if question.avoid_edges else set()
    avoided: set[tuple[Node, Node]] = set()
    for tail, head, link in question.avoid_edges:
        one_way = directed and link in ("to", "->", ",")
        found = arcs & ({(tail, head)} if one_way else {(tail, head), (head, tail)})
        if not found or (directed and len(found) > 1 and link in ("-", "<-")):
            raise NotUnderstood(f"cannot tell which edge between {tail!r} and {head!r} is to be avoided")
        avoided |= found
    return frozenset(avoided)
