"""Cut a prompt into sentences, and reduce each to a skeleton in which names and weights are marked."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal

from headrace.routing.graphs.grammar import WORDS, form, is_a
from headrace.routing.graphs.problem import MAX_DIGITS, STAND_IN, Node, NotUnderstood, Weight, check_limit, excerpt

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: str(n) for n, word in enumerate(f"{_SMALL} seventeen eighteen nineteen twenty".split())}
_SPELLINGS = """km kilometers kilometres kilometer kilometre, miles mi mile, metres meters m, minutes minute mins min,
    hours hour hr hrs h, ms milliseconds, seconds sec s, days day, units unit, dollars dollar usd $, euros euro eur €"""
_UNITS = {spelling: unit.split()[0] for unit in f"{_SPELLINGS}, pounds £".split(",") for spelling in unit.split()}
_END = re.compile(r"\n|;|(?<=[.?!])(?<!\b[SFM]t\.)(?<!\.\.)(?: +|(?<=[a-z]{3}.)(?=[A-Z][a-z]))")
_CAPITAL = r"(?!(?:To|From|And|Is|The|In|Between)\b)(?:[SFM]t\. |[OD]')?[A-ZÀ-Þ][^\W\d_]++(?:'s)?(?!\w)"
_TOKEN = re.compile(
    r"""«[^«»]{1,99}»|"\w[\w .'-]{0,39}"|(?<!\w)'\w[\w .-]{0,39}'|\.{2,}|[-=]{1,4}>|<[-=]{1,4}>?"""
    r"|(?:(?<![^ (\[:=,])-(?![\d.]++-))?(?:[0-9]++(?:\.[0-9]++)?|(?<!\w)\.[0-9]++)"
    rf"(?:(?!\w)|(?=(?:{'|'.join(filter(str.isalpha, _UNITS))})\b))"
    rf"|{_CAPITAL}(?: (?:(?:of|de|del|da|la|van|von|upon) )?{_CAPITAL}){{0,3}}(?: [A-Z]\b(?!'))?"
    r"|\w{1,99}+(?:'[a-z]{1,2}\b)?|-{1,4}|[^\s\"'.!*]"
)
_ENDS = re.compile(r"\b(?:from|between) (?:the )?(?:(\w++) \w++ (?:to|and) (?:the )?\1 \w|(\w++) (?:to|and) (\w++))")
_MARKS = {"|": ",", "&": "and", "@": "at", "_": "~", "¶": "~", "†": "~", "¤": "~"}
_TIDY = {"NOISE": "", "ARTICLE": "", "WEIGHT_SIGN": "weight ", "BEFORE_AN_AMOUNT": "$"}
_TIDY |= {"GRAPH_NAME": "graph ", "EDGE_LABEL": "edges : "}


@dataclass(eq=False, slots=True)
class Sentence:
    text: str
    rest: str  # the skeleton, less whatever has been understood so far
    units: set[str]

    def find(self, pattern: str) -> re.Match[str] | None:
        return form(pattern).search(self.rest)

    def take(self, pattern: str, mark: str = "") -> list[re.Match[str]]:
        """Return the pattern's matches, and put `mark` in the place of each."""
        if found := list(form(pattern).finditer(self.rest)):
            self.rest = form(pattern).sub(lambda it: (it.groupdict().get("kept") or "") + mark, self.rest)
        return found

    def not_understood(self, part: str) -> NotUnderstood:
        shown = excerpt(re.sub("[@$_¶†¤]", "", part).replace("\0", " "))
        return NotUnderstood(f"did not understand {shown!r} in {excerpt(self.text)!r}")


def node(token: str) -> Node:
    """The node that a token names. A leading zero makes a number a name, so that it keeps its spelling."""
    name = token.strip().removeprefix("@").replace("\0", " ")
    return int(name) if name.isdecimal() and len(name) <= MAX_DIGITS and (name[0] != "0" or name == "0") else name


def nodes_in(skeleton: str) -> list[Node]:
    return list(map(node, form("NODE").findall(skeleton)))


def weight(token: str) -> Weight:
    return Decimal(token.lstrip("$")) if "." in token else int(token.lstrip("$"))


def _listed(word: str) -> bool:
    return is_a("FAMILIAR|CHANGE|CAVEAT", word.lower()) or word.lower() in _NUMBER_WORDS or word.lower() in WORDS


def _induce_names(rows: list[list[str]], text: str) -> set[str]:
    """Find the names that look like ordinary words, such as `Start` or `alice`, by the places where they stand."""
    names = {end for _, *ends in _ENDS.findall(text) if not any(map(_listed, ends)) for end in ends if len(end) > 1}
    names |= {key for key in ("start", "end", "source", "target") if len(re.findall(f"[\"']{key}[\"']", text)) > 1}
    places: defaultdict[object, list[object]] = defaultdict(list)
    for padded in (["", "", *row, "", ""] for row in rows):
        for far, before, word, after, beyond in zip(*(padded[at:] for at in range(5)), strict=False):
            if not word[0].isalpha() or len(word) < 2 or is_a("FUNCTION", word.lower()):
                continue
            partner = beyond if after[:1] in ("-", "<") else far if before[-1:] in ("-", ">") else "the"
            linked = not _listed(partner) and (">" in before[1:] + after[1:] or (word[0] + partner[:1]).isupper())
            in_list = before in (",", "(") and not is_a("FAMILIAR", word.lower())
            if linked or (word[0].isupper() and (in_list or before.lower() in ("from", "to", "between", "and"))):
                names.add(word)
            elif word.islower() and not _listed(word) and word not in _UNITS:
                place = tuple(it if not it.isalnum() or _listed(it) else it.isdigit() for it in (before, after))
                places[word].append(place)
                places[place].append(word)
    # A word that stands where a name stands elsewhere is a name too. One that occurs only once starts no such search.
    counts = Counter(word for row in rows for word in row)
    names = {name for name in names if not name.islower() or counts[name] != 1 or name not in places}
    reached: list[object] = [name for name in names if name.islower()]
    for item in reached:
        reached += places.pop(item, ())
    return names | {item for item in reached if isinstance(item, str)}


def _split_run(token: str, names: set[str]) -> list[str]:
    """Part a name from the ordinary words that are capitalised before it, as in `Avoid New York`."""
    first, _, rest = token.partition(" ")
    certain = len(rest) == 1 or is_a("node|vertex|edges?|road|avoid|given", first.lower())
    parts = rest and _listed(first) and (certain or token not in names)
    return [first, *_split_run(rest, names)] if parts else [token]


def _token(before: str, word: str, after: str, names: set[str]) -> str:
    if word[0] in "«\"'":
        word = word[1:-1]
        if len(word) > 1 and _listed(word) and word not in names and (word.islower() or after == ":"):
            return word.lower()
        return word if isinstance(node(word), int) else f"@{word}"
    if re.fullmatch(r"-?[0-9]*\.?[0-9]+", number := word if word in names else _NUMBER_WORDS.get(word.lower(), word)):
        check_limit("digits in one number", len(number.strip("-").replace(".", "")), MAX_DIGITS)
        if before in ("$", "€", "£") or not number.isdigit():
            return f"${number}"
        return number if isinstance(node(number), int) else f"@{number}"
    if len(word) > 1 and word[0] in "-=<":
        return "--" if word[-1] == "-" == word[0] else "<" * (word[0] == "<") + "-" + ">" * (word[-1] == ">")
    if word in ("a", "A", "I", "i"):
        certain = before not in ("", ":") if word == "A" else word == "I" and before in ("from", "to", "node")
        is_name = certain or not after or is_a("AFTER_A_NAME", after)
    else:
        ordinary = (len(word) > 1 and word.islower() and word.replace("'", "").isalpha()) or _listed(word)
        is_name = word in names or (word[0].isalnum() and not ordinary)
    return f"@{word}" if is_name else _MARKS.get(word, word.lower())


def split_sentences(text: str) -> list[Sentence]:
    sentences = [Sentence(part.strip(), "", set()) for part in _END.split(text) if part.strip()]
    rows = [_TOKEN.findall(sentence.text) for sentence in sentences]
    names = _induce_names(rows, text)
    # In "from planet 1 to planet 2", the repeated word is this prompt's word for a node.
    titles = {title for title, _, _ in _ENDS.findall(text) if title.islower() or re.search(rf"{title} \d", text[-300:])}
    titles = {title.lower() for title in titles if title}
    titled, is_shortened = dict[str, str](), STAND_IN in text
    for sentence, runs in zip(sentences, rows, strict=True):
        row = [word for run in runs for word in (_split_run(run, names) if run[0].isupper() else [run])]
        tokens = [""]
        for before, word, after in zip(["", *row], row, [*row[1:], ""], strict=False):
            follows_number = tokens[-1].lstrip("$-.")[:1].isdigit() and after[-1:] not in ("-", ">")
            if word in _UNITS and (follows_number or not word.isalpha()):
                sentence.units.add(_UNITS[word])
                tokens[-1] = f"${tokens[-1].lstrip('$')}" if word.isalpha() else tokens[-1]
            elif word != "-" or len(after) < 2 or after not in _UNITS:
                token = word.lower() if word.lower() in titles else _token(before, word, after, names)
                if (token[0] == "@" or token.isdigit()) and (tokens[-1] in titles or is_a("VERTEX", tokens[-1])):
                    title, token = tokens.pop(), f"@{token.lstrip('@')}"
                    key = "any" if is_shortened else token  # a stand-in may hide any node
                    if title not in ("node", "vertex") and titled.setdefault(key, title) != title:
                        raise NotUnderstood(f"cannot tell whether {title} {word} and {titled[key]} {word} are one")
                tokens.append(token.replace(" ", "\0"))
        sentence.rest = " ".join([*tokens[1:], ""])
        for pattern, mark in _TIDY.items():
            sentence.take(pattern, mark)
    return sentences
