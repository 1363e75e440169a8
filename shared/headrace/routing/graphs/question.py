"""Find what is asked: the goal, the two ends, how many paths, the conditions, and the form of the answer."""

import re

from headrace.routing.graphs.grammar import form
from headrace.routing.graphs.problem import MAX_PATHS, AnswerForm, Goal, Node, NotUnderstood, check_limit
from headrace.routing.graphs.sentences import Sentence, node, nodes_in

_BESIDE_THE_GOAL = [f"(kept: ¶ FILLER) {ends}" for ends in ("FROM_TO", "BETWEEN", "TO_FROM", "SIDE_BY_SIDE")]
_BESIDE_THE_GOAL += [f"{ends} (kept: FILLER ¶ )" for ends in ("FROM_TO", "BETWEEN", "TO_FROM")]
_ELSEWHERE = [r"(kept: WANTS) FROM_TO (?=$ | [?,]\s\D)", "SOURCE_ALONE", "TARGET_ALONE"]
_JSON = re.compile(r"(?i)\bjson\b")
_DESCRIBING = re.compile(r"(?i)\b(?:graph|edges?|network|adjacency|input|data)\b")
_ANSWERING = re.compile(r"(?i)\b(?:answer|return|output|respond|reply|result|response|shortest|cheapest)")
_PATH_KEY, _WEIGHT_KEY = r"(?:shortest_?)?(?:path|route)s?", r"(?:total_?)?(?:weight|cost|distance|length|time)s?"
_TEMPLATE = re.compile(
    rf"(?i)\{{\s*+[\"']?(?:{_PATH_KEY}|{_WEIGHT_KEY}(?=[^{{}}]{{0,40}}path))\b(?:[^{{}}]|\{{[^{{}}]{{0,200}}+\}}){{0,300}}+\}}"
)
_NAMED_KEYS = re.compile(rf"(?:keys|fields):? [\"']?({_PATH_KEY})[\"']?(?:,| and) [\"']?({_WEIGHT_KEY})\b[\"']?")
_LAYOUT = re.compile(rf"(?i)(?:(?:paths|routes) (?=\w+[he] ))?{_PATH_KEY} {_WEIGHT_KEY}")


def asks(sentence: Sentence) -> bool:
    """Whether the sentence asks about a path between two particular nodes."""
    marked = form("SHORTEST|EXISTS").sub("¶ ", sentence.rest)
    return "¶" in marked and any(form(pattern).search(marked) for pattern in _BESIDE_THE_GOAL)


class Question:
    """Takes the question out of the sentences. That comes before the edges, as "from A to B" could be one of them."""

    def __init__(self) -> None:
        self.ends: dict[str, Node] = {}
        self.goals: set[Goal] = set()
        self.counts: set[int] = set()
        self.by_hops: set[bool] = set()  # for each mention of the goal, whether it counts edges rather than weights
        self.plural = False
        self.avoid: list[Node] = []
        self.avoid_edges: list[tuple[Node, Node, str]] = []  # each with the word or arrow between its ends
        self.via: list[Node] = []
        self.hop_limits: list[int] = []

    def read(self, sentence: Sentence) -> None:
        if sentence.find("NODE"):
            self._read_conditions(sentence)
            self.counts.update(int(n) for found in sentence.take("COUNT") for n in re.findall(r"\d+", found[0]))
        if sentence.take("EVERY"):
            self.goals.add("all_shortest")
        if sentence.take("EXISTS", "¶ "):
            self.goals.add("exists")
        for found in (shortest := sentence.take("SHORTEST", "¶ ")):
            self.goals.add("shortest")
            self.by_hops.add(bool(found["hops"] or found["many"] or found["few"]))
        if "¶" in sentence.rest and any(self._read_ends(sentence, pattern) for pattern in _BESIDE_THE_GOAL):
            self.plural |= any(found[0].endswith(("paths ", "routes ", "ways ")) for found in shortest)
        for pattern in _ELSEWHERE if sentence.find("NODE") else ():
            self._read_ends(sentence, pattern)

    def _read_ends(self, sentence: Sentence, pattern: str) -> bool:
        matches = sentence.take(pattern, "† ")
        for role, name in (item for found in matches for item in found.groupdict().items() if item[0] != "kept"):
            if self.ends.setdefault(role, node(name)) != node(name):
                raise NotUnderstood(f"the prompt names more than one start or end, among them {node(name)!r}")
        return bool(matches)

    def _read_conditions(self, sentence: Sentence) -> None:
        for found in sentence.take("HOP_LIMIT", "¤ "):
            self.hop_limits.append(int(found["most"] or found["late"]) - bool(found["under"]) + bool(found["stops"]))
        for found in [*sentence.take("AVOID", "¤ "), *sentence.take("IS_SHUT", "¤ ")]:
            self.avoid += nodes_in(found["nodes"] or "")
            pairs = form(r"TAIL (link: \S+) HEAD").finditer(found["edges"] or "")
            self.avoid_edges += [(node(pair["tail"]), node(pair["head"]), pair["link"]) for pair in pairs]
        for found in () if sentence.find(r"RANGE | GRAPH includ\w+") else sentence.take("VIA", "¤ "):
            if " or " in found[0]:
                raise sentence.not_understood(found[0])
            self.via += nodes_in(found["nodes"] or found["first"])

    def finish(self, sentences: list[Sentence]) -> tuple[Goal, int]:
        """Once the edges are taken, look for any end that is still missing. Return the goal and the count."""
        for pattern in ("FROM_TO", "BETWEEN", "from SOURCE", "(to|reach) TARGET"):
            for sentence in sentences if len(self.ends) < 2 else ():
                self._read_ends(sentence, pattern)
        if not self.goals or len(self.ends) < 2:
            raise NotUnderstood("the prompt does not ask for a shortest path from one node to another")
        if len({bool(it.find("¤")) for it in sentences if it.find("¶") and it.find("†")}) > 1:
            raise NotUnderstood("the prompt asks for the path both with and without a condition")
        amounts = len(self.counts) + ("all_shortest" in self.goals)
        if amounts > 1 or 0 in self.counts or (self.plural and not amounts):
            raise NotUnderstood("cannot tell how many paths are wanted; ask for, say, the top 3")
        check_limit("paths to find", count := max(self.counts, default=1), MAX_PATHS)
        return min(self.goals, key=("all_shortest", "shortest", "exists").index), count


def _asks_for_json(text: str) -> bool:
    """Whether the answer is wanted in JSON, as opposed to the graph being written in it."""
    for found in _JSON.finditer(text):
        before = re.split(r"[.?!\n]", text[max(0, found.start() - 120) : found.start()])[-1]
        after = re.split(r"[.?!\n:]", text[found.end() : found.end() + 20])[0]
        introduces_data = text[found.end() : found.end() + 12].lstrip(":) \n").startswith(("{", "["))
        if _DESCRIBING.search(after) or (_DESCRIBING.search(before[-30:]) and introduces_data):
            continue
        if _ANSWERING.search(before) or not (_DESCRIBING.search(before) or introduces_data):
            return not re.search(r"(?i)\b(?:no|not|don't|without)(?: \w+)? $", before)
    return False


def answer_form(text: str) -> tuple[AnswerForm, tuple[str, ...], str]:
    """Return the form of the answer, its JSON keys, and the text without the template that gave them."""
    keys: tuple[str, ...] = ("paths", "weights")
    if "submit_paths" in text:
        return "call", keys, re.sub(r"submit_paths\((?:[^()\n]{0,300}+)\)", "submit_paths", text)
    if found := _TEMPLATE.search(text):
        named = tuple(dict.fromkeys(re.findall(r"\b(\w++)[\"']?\s*+:", found[0])))
    elif not _asks_for_json(text):
        return "sentence", keys, text
    elif found := _NAMED_KEYS.search(text):
        named = found.groups()
    else:
        return "json", keys, text
    keys = next((order for order in (named, named[::-1]) if _LAYOUT.fullmatch(" ".join(order))), keys)
    return "json", keys, f"{text[: found.start()]}JSON{text[found.end() :]}"
