"""Find what is asked: the goal, the two ends, the conditions, and the answer's form."""

import re

from headrace.routing.graphs.grammar import form
from headrace.routing.graphs.problem import MAX_PATHS, Goal, Node, NotUnderstood, check_limit
from headrace.routing.graphs.sentences import Sentence, node, nodes_in

_BESIDE_THE_GOAL = [f"(kept: ¶ FILLER) {ends}" for ends in ("FROM_TO", "BETWEEN", "TO_FROM", "SIDE_BY_SIDE")]
_BESIDE_THE_GOAL += [f"{ends} (kept: FILLER ¶ )" for ends in ("FROM_TO", "BETWEEN", "TO_FROM")]
_ELSEWHERE = [r"(kept: WANTS) FROM_TO (?=$ | [?,]\s\D)", "SOURCE_ALONE", "TARGET_ALONE"]
_PATH_KEY, _WEIGHT_KEY = r"(?:shortest_?)?(?:path|route)s?", r"(?:total_?)?(?:weight|cost|distance|length|time)s?"
_FIRST_KEY = rf"[\"']?(?:{_PATH_KEY}|{_WEIGHT_KEY}(?=[^{{}}]{{0,40}}path))\b"
_TEMPLATE = re.compile(r"(?i)\{\s*+" + _FIRST_KEY + r"(?:[^{}]|\{[^{}]{0,200}+\}){0,300}+\}")
_NAMED_KEYS = re.compile(rf"(?:keys|fields):? [\"']?({_PATH_KEY})[\"']?(?:,| and) [\"']?({_WEIGHT_KEY})\b[\"']?")
_LAYOUT = re.compile(rf"(?i)(?:(?:paths|routes) (?=\w+[he] ))?{_PATH_KEY} {_WEIGHT_KEY}")


def asks(sentence: Sentence) -> bool:
    """Whether the sentence asks about a path between two particular nodes."""
    marked = form("SHORTEST|EXISTS").sub("¶ ", sentence.rest)
    forms = [*_BESIDE_THE_GOAL, "SOURCE_ALONE FILLER ¶", "¶ from the source"]
    return "¶" in marked and not sentence.find("ANSWERED") and any(form(pattern).search(marked) for pattern in forms)


class Question:
    """Takes the question out of the sentences. That comes before the edges, as "from A to B" could be one of them."""

    def __init__(self) -> None:
        self.ends: dict[str, Node] = {}
        self.goals: set[Goal] = set()
        self.counts: set[int] = set()
        self.by_hops: set[bool] = set()  # for each mention of the goal, whether it counts edges rather than weights
        self.plural = self.wants_json = False
        self.avoid: list[Node] = []
        self.avoid_edges: list[tuple[Node, Node, str]] = []  # each with the word or arrow between its ends
        self.via: list[Node] = []
        self.hop_limits: list[int] = []

    def read(self, sentence: Sentence) -> None:
        self.wants_json |= bool(sentence.find("json") and not sentence.find("JSON_INPUT"))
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
            self.avoid += nodes_in(found["nodes"])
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


def take_template(text: str) -> tuple[str, tuple[str, ...]]:
    """Return the text without any template for a call or for JSON, and the keys that a JSON answer is to have."""
    text = re.sub(r"submit_paths\([^()\n]{0,300}+\)", "submit_paths", text)
    keys: tuple[str, ...] = ()
    if found := _TEMPLATE.search(text) or ("json" in text.lower() and _NAMED_KEYS.search(text)):
        keys = found.groups() or tuple(dict.fromkeys(re.findall(r"\b(\w++)[\"']?\s*+:", found[0])))
        text = text.replace(found[0], "(answer in JSON)")
    return text, next((it for it in (keys, keys[::-1]) if _LAYOUT.fullmatch(" ".join(it))), ("paths", "weights"))
