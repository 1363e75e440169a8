"""Judge what is neither an edge nor the question: set it aside if it only frames the task, and otherwise refuse."""

import re
from functools import partial

from headrace.routing.graphs.grammar import form, search
from headrace.routing.graphs.problem import NotUnderstood
from headrace.routing.graphs.question import asks
from headrace.routing.graphs.sentences import Sentence, node

# The grammar's rules for remarks, and what each comes to.
_REMARKS = {"UNDIRECTED": "undirected ", "DIRECTED": "directed ", "UNWEIGHTED": "unweighted "}
_REMARKS |= {"ALL_TIED": "all shortest paths ", "FALLBACK": "answer "}
_REMARKS |= {"digraph NAME?": "directed graph ", "IDLE": "", "ANY_NODES": "nodes ", "ANY_VALUES": "given "}


def drop_examples(sentences: list[Sentence]) -> tuple[list[Sentence], list[Sentence]]:
    """Split off worked examples. Return the general remarks that come before them, and the problem after them."""
    marks = [at for at, sentence in enumerate(sentences[:-1]) if sentence.find("ANSWERED | ^WORD{0,4} example")]
    questions = [at for at, sentence in enumerate(sentences) if asks(sentence)] if marks else []
    answers = [at for at in marks if questions and questions[0] < at < questions[-1] and sentences[at].find("ANSWERED")]
    if not answers and not (len(questions) > 1 and marks[0] <= questions[0]):
        return [], sentences
    # The last answer ends where a sentence opens as one of the first example's did, or stops speaking of nodes.
    shapes = [form("NODE|AMOUNT").sub("#", sentence.rest)[:16] for sentence in sentences]
    openings = set(shapes[: questions[0] + 1])
    end = (answers[-1] if answers else questions[-2]) + 1
    while shapes[end] not in openings and sentences[end].find("NODE|answer|so|yes|no") and end < questions[-1]:
        if sentences[end].find("NEW_PROBLEM|CHANGE|must|cannot|now"):
            break
        end += 1
    data = [form(r"@[^a-z]\S* | NUMBER" if it.find("LEGEND") else "NAME | NUMBER").findall(it.rest) for it in sentences]
    has_data = [len(found) > 1 or bool(it.find("§ | SIZE")) for found, it in zip(data, sentences, strict=True)]
    has_graph = any(has_data[end : questions[-1]] + has_data[questions[-1] + 1 :])
    if not has_graph and {*questions, *answers}.issuperset(range(questions[0], end)):
        return [], sentences[: questions[0]] + sentences[end:]  # the examples were about the same graph
    if not has_graph or any(it.find("REFERS_BACK") for it in sentences[end : questions[-1]]):
        raise NotUnderstood("cannot tell whether the last question is about the graph of the example")
    return sentences[: min(has_data.index(True), questions[0])], sentences[end:]


class Framing:
    """Reads the remarks, samples and legends among the sentences, and keeps what they say about the graph."""

    def __init__(self, sentences: list[Sentence], has_matrix: bool) -> None:
        self.ordered = False  # a legend says that each tuple leads from its first node to its second
        self.absent: str | None = None  # the number that stands for no edge in the matrix
        replying = False
        for sentence in sentences:
            for found in sentence.take("ABSENT") if has_matrix else ():
                self.absent = found["mark"].strip("$ ") if re.search(r"\d", found["mark"] or "") else self.absent
            for pattern, meaning in _REMARKS.items():
                sentence.take(pattern, meaning)
            if reversal := sentence.find("BACK_TO_FRONT"):
                raise sentence.not_understood(reversal[0].replace(" ,", ","))
            self.ordered |= bool(sentence.find("ORDERED"))
            self._read_sample(sentence, replying)
            self._read_legend(sentence)
            replying = bool(sentence.find("REPLYING")) or (replying and not sentence.find("NODE"))

    def _read_sample(self, sentence: Sentence, replying: bool) -> None:
        """Blank the names and numbers in a sample of the answer, such as "reply like 0 -> 4 -> 2"."""
        if found := sentence.find("SAMPLE"):
            lead, sample = sentence.rest[: found.end()], sentence.rest[found.end() :]
            alone = sentence.find("^(for)? (example|format)") and (replying or sentence.find("if the BEST? PATH is"))
            if (alone or search("REPLYING", lead)) and not search("EDGE|GRAPH|input|using|given", lead[-40:]):
                sentence.rest = f"{lead}{form('IN_A_SAMPLE').sub('', sample)}answer "

    def _read_legend(self, sentence: Sentence) -> None:
        """Blank the variables of a legend, such as "(u, v, c) is an edge from u to v", having checked their order."""
        legend, colon, rest = sentence.rest.partition(": ")
        letters = list(dict.fromkeys(mentions := re.findall(r"@([A-Za-z]) ", legend)))
        is_usual = not {"i", "u", "x"}.isdisjoint(letters[:2]) and search("LEGEND", legend + colon)
        is_explained = len(mentions) > len(letters) and search("MEANS", legend) and not asks(sentence)
        if 2 <= len(letters) <= 4 and (is_usual or is_explained):
            first, second = "ij" if "j" in letters else letters[:2]
            end = f"@[{first}{second}]"
            weighs = rf"(weight|cost|length) (of |is )?{end} (?!->|to)|{end} is the (wei|cost)"
            if re.search(rf"@{second} (\w+ ){{0,3}}to @{first} |{weighs}", legend):
                raise sentence.not_understood(legend)
            self.ordered |= f"from @{first} to @{second} " in legend
            sentence.rest = form("@[A-Za-z] | ARROW | if").sub("", legend) + f"given {colon}{rest}"


def stated_direction(sentences: list[Sentence]) -> bool | None:
    """True or False where the prompt calls the whole graph, or each of its edges, directed or undirected."""
    mentions = [(at, found) for at, it in enumerate(sentences) for found in form("(un)?directed").finditer(it.rest)]
    if len(said := {found[0] == "directed " for _, found in mentions}) > 1:
        raise NotUnderstood("the prompt speaks of both one-way and two-way edges; write them as A -> B and A <-> B")
    places = [at for at, sentence in enumerate(sentences) for _ in form("_").findall(sentence.rest)] or [0]
    for at, found in mentions[:2] + mentions[-2:] if len(mentions) < len(places) else ():
        before, after = found.string[: found.start()], found.string[found.start() :]
        among = (at > places[0] or "_ " in before) and (at < places[-1] or "_ " in after)
        if not among and form("OF_ALL_EDGES").search(before.rpartition("_ ")[2] + after.partition("_ ")[0]):
            return said.pop()
    if 0 < len(mentions) < len(places):
        raise NotUnderstood("a direction is given for some edges only; use A -> B and A <-> B")
    return said.pop() if said else None


def judge(sentence: Sentence, names: set[str]) -> None:
    """Refuse a sentence whose remains could change the answer. `names` are the nodes', in lower case."""
    for token in form("MAY_NAME").findall(sentence.rest):
        # A run of capitals may hide a name, as "Sadly Town Hall" does, and "AB" may be an edge.
        words = str(node(token)).lower().removesuffix("'s").split()
        runs = {" ".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
        is_edge = re.fullmatch("@[A-Z]{2} ", token) and names.issuperset(words[0])
        if re.match(r"[$~]|@?\d", token) or is_edge or not names.isdisjoint([str(node(token)).lower(), *runs]):
            raise sentence.not_understood(token)
    rest = re.sub(r"(?<!\S)@(?=\S\S)", "", sentence.rest).replace("\0", " ").lower()
    if found := search("CHANGE|TRAP" if "_ " in rest else "CHANGE|TRAP|OTHER_REQUEST", rest):
        raise sentence.not_understood(found[0])
    # A clause on how to reply may follow the question, and is judged apart from it.
    for clause in form(r"(,|and|\() (?=(REPLYING|report|give|explain|show) )").split(rest):
        if part := _objection(clause):
            raise sentence.not_understood(part)


def _objection(clause: str) -> str | None:
    """The part of a clause that makes it more than framing, if any."""
    has = partial(search, skeleton=clause)
    caveats = form("(?!RELATIONAL)CAVEAT" if has("_") and not has("†") else "CAVEAT").findall(clause)
    if has("[_¤†]"):
        # Whatever qualifies the question or a condition must be known word for word.
        qualifier = "" if has("_") else form("LEAD_UP" if has("¶") else "^.*†").sub("", clause)
        return next(iter(caveats + form("UNKNOWN").findall(form("SETTING").sub("", qualifier))), None)
    if permission := has("PERMISSION"):  # "we can walk on the verge"
        return permission[0]
    if not has("PARTS"):
        is_chat = has("PERSONAL") and not has("must|should|may|cannot|can't|allowed")
        return caveats[0] if caveats and not (is_chat or has("HOW_TO_REPLY")) and len(clause.split()) > 2 else None
    # "Give only the path" is about the reply, but "give only paths that use ferries" is not.
    if caveats and (has("(?!MILD)CAVEAT | PATH_RULE") or not has("HOW_TO_REPLY")):
        return str(caveats[0])
    is_unexplained = has("EDGE | (?!time )MEASURE") and not has("DESCRIBES | ^HOW_TO_REPLY")
    return next(iter(form("UNKNOWN").findall(clause)), None) if is_unexplained else None
