"""Find the edges by their form, whatever the words in it, and decide whether they are directed."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Literal, NamedTuple

from headrace.routing.graphs.grammar import form
from headrace.routing.graphs.problem import Edge, Node, NotUnderstood
from headrace.routing.graphs.sentences import Sentence, node, weight

#: What a notation says of direction. "ordered" and "pair" say nothing for certain; "hyphen" leans to two-way.
Sense = Literal["oneway", "twoway", "hyphen", "ordered", "pair"]


class Template(NamedTuple):
    """One way of writing an edge."""

    style: str
    sense: Sense
    weighted: bool


Groups = dict[Template, list[Edge]]  # a prompt's edges, by how they are written

# The grammar's rules for one edge, in the order in which they are tried, and the style of each.
_FORMS = dict.fromkeys(("LABELLED_ARROW", "BRACKETED_ARROW", "BARE_ARROW"), "arrow")
_FORMS |= {"TRIPLE": "tuple", "PAIR": "tuple", "ROW": "row", "BARE_ROW": "row"}
_FORMS |= dict.fromkeys(("WEIGHT_FIRST", "WEIGHT_LAST", "RELATION", "WEIGHT_BETWEEN"), "prose")
_ARROWS: dict[str, Sense] = {"->": "oneway", "<-": "oneway", "<->": "twoway", "--": "twoway", "-": "hyphen"}


def _sense(style: str, lead: str, link: str) -> Sense:
    if link in _ARROWS:
        return _ARROWS[link]
    if lead == "from" or style == "list":
        return "ordered"
    if link in ("and", "with", "from"):
        return "twoway"
    return "pair" if style != "prose" or lead or form("MUTUAL").search(f"{link} ") else "ordered"


class _EdgeFinder:
    """Takes the edges out of sentences. If `lists`, the 2 of "0 -> 1, 2" is a neighbour, and otherwise a weight."""

    def __init__(self, skeletons: dict[Sentence, str], lists: bool) -> None:
        self._lists = lists
        self.doubtful = False  # `lists` made a difference
        self.found: list[tuple[Sentence, Template, Edge]] = []
        for sentence, skeleton in skeletons.items():
            self._sentence, self._text, rest, done, at = sentence, skeleton, [], 0, 0
            while start := form(r"NODE | AMOUNT | [(\[{<,] | between | from | JOINS").search(self._text, at):
                at = start.start()
                if end := self._edge(at) or self._neighbours(at):
                    # The words inside an edge stay, to be judged with the rest of the sentence.
                    rest += [self._text[done:at], "_ ", *form("WORD").findall(self._text, at, end)]
                    done = end
                at = end or at + 1
            sentence.rest = "".join([*rest, self._text[done:]])

    def _match(self, at: int, *patterns: str) -> re.Match[str] | None:
        return next(filter(None, (form(pattern).match(self._text, at) for pattern in patterns)), None)

    def _add(self, tail: str, found: re.Match[str], style: str, sense: Sense, backwards: bool) -> int:
        """Record the edge from `tail` to the matched head. Return where its text ends."""
        parts = found.groupdict()
        amount, end = parts.get("weight") or parts.get("inner"), found.end()
        loose = parts.get("loose") is not None and ("," in parts["loose"]) == (style == "arrow") and style != "prose"
        if loose and sense in ("oneway", "ordered") and form(r"\d+ \d+").fullmatch(f"{found['head']}{amount}"):
            self.doubtful = True
            amount, end = (None, found.end("head")) if self._lists else (amount, end)
        first, second = (node(tail), node(found["head"]))[:: -1 if backwards else 1]
        edge = first, second, weight(amount or "1")
        self.found.append((self._sentence, Template(style, sense, bool(amount)), edge))
        return end

    def _edge(self, at: int) -> int | None:
        """Read an edge or a chain of edges that begins here. Return where it ends, or None if there is none."""
        for pattern, style in _FORMS.items():
            if found := self._match(at, pattern):
                lead, link = (found.groupdict().get(name, "").strip() for name in ("lead", "link"))
                end = self._add(found["tail"], found, style, sense := _sense(style, lead, link), link == "<-")
                # In a chain, each edge's head is the next one's tail.
                while style == "arrow" and end == found.end("head") and self._match(end, "ARROW NODE"):
                    if self._match(found.start(), r"\d+ - \d+ - \d+"):
                        raise NotUnderstood("cannot tell whether the numbers between hyphens are nodes or weights")
                    found = self._match(found.start("head"), "LABELLED_ARROW", "BARE_ARROW") or found
                    link = found["link"].strip()
                    end = self._add(found["tail"], found, style, sense := _ARROWS[link], link == "<-")
                return self._more(found["tail"], end, style, sense) if link == "->" or link.endswith("to") else end
        return None

    def _more(self, tail: str, end: int, style: str, sense: Sense, backwards: bool = False) -> int:
        """Read the rest of a list of neighbours."""
        forms = ("NEIGHBOUR_TUPLE", "NEIGHBOUR")[style != "list" :]
        while (gap := self._match(end, ",? (and|or)? (to)?")) and (found := self._match(gap.end(), *forms)):
            end = self._add(tail, found, style, sense, backwards)
        return end

    def _neighbours(self, at: int) -> int | None:
        """Read a node and its neighbours: "A: B (3), C (4)", {"A": {"B": 3}}, or "A is friends with B and C"."""
        owner = self._match(at, "OWNER")
        first = owner and self._match(owner.end(), "NEIGHBOUR_TUPLE", "NEIGHBOUR", "HEAD (?!ARROW | : | to NODE)")
        # In "Caves: (0, 1) (1, 2)", the first word is a heading.
        if not owner or not first or (first["head"][0].isdigit() and re.fullmatch(r"@\D{4,}", owner["tail"])):
            return None
        link = owner["link"].rstrip(": ") or ":"
        style = "prose" if link[0].isalpha() else "list"
        sense = _sense(style, "", link)
        how = style, sense, sense == "ordered" and link.endswith((" from", " by"))
        return self._more(owner["tail"], self._add(owner["tail"], first, *how), *how)


def find_edges(sentences: list[Sentence], ends: Collection[Node]) -> tuple[Groups, set[Node]]:
    """Take the edges out of the sentences. Return them, and the nodes that are said to have none."""
    mentions = Counter(token for sentence in sentences for token in sentence.rest.split())
    # "Mill:" has an empty list of neighbours only if Mill is named elsewhere. Otherwise it is a heading.
    listing = [it for it in sentences if not it.find(r"^@\D{4,} : $") or mentions[it.rest.split()[0]] > 1]
    lone = {node(found["tail"] or found["empty"]) for it in listing for found in it.take("NO_NEIGHBOURS")}
    before = {sentence: sentence.rest for sentence in sentences}
    finder = _EdgeFinder(before, lists=False)
    if finder.doubtful and (len({it[1] for it in finder.found}) > 1 or any(it.find(r"\d+") for it in sentences)):
        finder = _EdgeFinder(before, lists=True)
    elif finder.doubtful and not any(re.search("(?i)weigh|cost|length|dist|time", it.text) for it in sentences):
        raise NotUnderstood("cannot tell whether the last number of each edge is a weight or a neighbour")
    # "Welcome to Zorbia" has the form of an edge, but no other sentence has its wording or an edge at its names.
    homes = Counter(end for end, _ in {(end, it) for it, _, edge in finder.found for end in edge[:2]})
    wordings = Counter(sentence.rest for sentence in sentences)
    real = {it for it, template, _ in finder.found if template.weighted or template.style not in ("prose", "row")}
    real |= {it for it, _, edge in finder.found for end in edge[:2] if homes[end] > 1 or end in ends}
    real |= {it for it, _, edge in finder.found if wordings[it.rest] > 1 or int in map(type, edge[:2])}
    groups: Groups = {}
    for sentence, template, edge in finder.found:
        if edge[0] in lone:
            raise NotUnderstood(f"{edge[0]!r} is said to have no edges, but has one")
        if sentence in real:
            groups.setdefault(template, []).append(edge)
        else:
            sentence.rest = before[sentence]
    return groups, lone


def check_wording(sentences: list[Sentence], groups: Groups) -> bool:
    """Refuse what stands out among the edges, since it may be a remark on some. Return whether their wording varies.

    Unknown words that every edge repeats, such as "are colleagues", are this prompt's way of writing an edge.
    """
    places = [at for at, sentence in enumerate(sentences) if "_" in sentence.rest.split()]
    among = sentences[places[0] : places[-1] + 1] if places else []
    weighted = any(template.weighted for template in groups)
    # Without weights, only its words show that a sentence gives an edge, so fewer of them pass as known.
    unknown = form(f"(?!{'FAMILIAR' if weighted else 'LINKING'})(WORD|NAME|STRAY_SIGN)")
    counts = Counter(word.lower().strip("@s ") for it in among for word in unknown.findall(it.rest))
    edges = sum(it.rest.split().count("_") for it in among)
    # A story may word each edge in its own way, but one that differs from all the rest stands out.
    wordings = sorted(Counter(frozenset(unknown.findall(it.rest)) for it in among).values())
    stands_out = len(wordings) == 2 and wordings[0] == 1 < wordings[1]
    is_story = weighted and not stands_out and all(template.style == "prose" for template in groups)
    varies, usual = len(groups) > 1, set(form("WORD").findall(among[0].rest if among else ""))
    for sentence in among:
        has_heading = sentence is among[0] and not sentence.find("^STRAY_SIGN+ _")
        heading, _, body = sentence.rest.partition("_ ") if has_heading else ("", "", sentence.rest)
        # An edge on the far side of the question is a condition.
        splits = re.search("[†¤]" if sentence is not among[-1] else "^[^†¤]*+[†¤].*_ ", body)
        if splits or ("†" in heading and ":" not in heading and len(among) > 1):
            raise among[-1].not_understood(among[-1].text)
        odd = [word for word in unknown.findall(re.split("[¶†]", body)[0]) if counts[word.lower().strip("@s ")] < edges]
        if sentence.find("STRAY_NAME") or (odd and (not is_story or not sentence.find("_") or sentence.find("ASIDE"))):
            raise sentence.not_understood(odd[0] if odd else sentence.text)
        varies |= bool(odd or set(form("WORD").findall(body)) - usual)
    modes = {word.strip("s ") for it in among for word in form("(?!edge)EDGE").findall(it.rest)}
    if len(modes) > 1 and any(it.find("† | ^[^_]*+$") and it.find(r"by EDGE | (driv|fly|walk)\w*") for it in sentences):
        raise NotUnderstood(f"cannot tell which of {' and '.join(sorted(modes))} the question allows")
    return varies


def check_groups(groups: Groups, varies: bool) -> None:
    """Where the wording varies, refuse an edge that lacks its weight, and one that may be a correction of another."""
    usual = max(groups, key=lambda template: (template.weighted, len(groups[template])), default=None)
    seen: dict[tuple[Node, Node], object] = {}
    for template, edges in groups.items() if usual and varies else ():
        which = f"the edge from {edges[0][0]!r} to {edges[0][1]!r}"
        if usual and not template.weighted and (usual.weighted or template.style != usual.style):
            raise NotUnderstood(f"found no weight for {which}" if usual.weighted else f"{which} is unlike the others")
        for tail, head, amount in edges:
            for pair in [(tail, head), (head, tail)][: 1 if template.sense in ("oneway", "ordered") else 2]:
                if seen.setdefault(pair, amount) != amount:
                    raise NotUnderstood(f"cannot tell whether the edge from {tail!r} to {head!r} is given anew")


def direction_of(groups: Groups, stated: bool | None, ordered: bool) -> tuple[bool, bool]:
    """Return whether the graph is directed, and whether that is only assumed from its notation."""
    senses = {template.sense for template in groups}
    if "oneway" in senses and stated is False and len(senses) > 1:
        raise NotUnderstood("the graph is called undirected, but some edges have arrows; write them all as A -- B")
    if "oneway" in senses and stated is None and senses & {"hyphen", "pair"}:
        raise NotUnderstood("some edges have arrows and others no direction; write two-way edges as A <-> B")
    if stated and senses == {"twoway"}:
        raise NotUnderstood("the graph is called directed, but all its edges are two-way; write them as A -> B")
    if stated is not None:
        return stated, False
    if "oneway" in senses or senses <= {"twoway", "hyphen"}:
        return "oneway" in senses, False
    return senses == {"ordered"} or (ordered and senses == {"pair"}), True
