"""Cut a prompt into sentences, and reduce each to a skeleton in which names and weights are marked."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal

from headrace.routing.graphs.grammar import WORDS, form, is_a, search
from headrace.routing.graphs.problem import MAX_DIGITS, STAND_IN, Node, NotUnderstood, Weight, check_limit, excerpt

_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: str(n) for n, word in enumerate(f"{_SMALL} seventeen eighteen nineteen twenty".split())}
_SPELLINGS = """km kilometers kilometres kilometer kilometre, miles mi mile, metres meters m, minutes minute mins min,
    hours hour hr hrs h, ms milliseconds, seconds sec s, days day, units unit, dollars dollar usd $, euros euro eur €,
    pounds £, cents cent, feet ft, yards, weeks week, months month, years year"""
_UNITS = {spelling: unit.split()[0] for unit in _SPELLINGS.split(",") for spelling in unit.split()}
_END = re.compile(r"\n|;|(?<=[.?!])(?<!\b[SFM]t\.|\b[MD]r\.)(?<!\.\.)(?: +|(?<=[a-z]{3}.)(?=[A-Z][a-z]))")
_CAPITAL = r"(?!(?:To|From|And|Is|The|In|Between)\b)(?:[SFM]t\. |[MD]r\. |[OD]')?[A-ZÀ-Þ][^\W\d_]{1,99}+(?:'s)?(?!'?\w)"
_TOKEN = re.compile(
    r"""«[^«»]{1,99}»|"\w[\w .'-]{0,39}"|(?<!\w)'\w[\w .-]{0,39}'|\.{3,}|[-=]{1,4}>|<[-=]{1,4}>?"""
    r"|(?:(?<![^ (\[:=,])-(?![\d.]++-))?(?:[0-9]{1,99}+(?:\.[0-9]{1,99}+)?|(?<!\w)\.[0-9]{1,99}+)"
    rf"(?:(?!\w)|(?=(?:{'|'.join(filter(str.isalpha, _UNITS))})\b))"
    rf"|{_CAPITAL}(?: (?:(?:of|de|del|da|la|van|von|upon) )?{_CAPITAL}){{0,3}}(?: [A-Z]\b(?!'))?"
    r"|\w{1,99}+(?:'[a-z]{1,2}\b)?|-{1,4}|(?<=\d)\*|!(?=[-=])|[^\s\"'.!*]"
)
# In "from planet 1 to planet 2", the repeated word is this prompt's word for a node.
_TITLE = re.compile(r"\b(?:from|between) (?:the )?([a-z]++|[A-Z][a-z]++(?= \d)) \w++ (?:to|and) (?:the )?\1 \w")
# A word that is quoted, or is one end of a tuple with a weight.
_SET_OFF = re.compile(r"""(?<=[«"'])[a-z]{2,40}+(?=[»"'])|\b[a-z]{2,40}+(?=(?:, ?[\w«»-]++)?, ?-?[\d.]++[)\]])""")
_MARKS = {"|": ",", "&": "and", "@": "at", "_": "~", "¶": "~", "†": "~", "¤": "~"}
_TIDY = {"NOISE": "", "ARTICLE": "", "WEIGHT_SIGN": "weight ", "BEFORE_AN_AMOUNT": "$"}
_TIDY |= {"GRAPH_NAME": "graph ", "EDGE_LABEL": "edges : "}


@dataclass(eq=False, slots=True)
class Sentence:
    text: str
    rest: str  # the skeleton, less whatever has been understood so far
    units: set[str]

    def find(self, pattern: str) -> re.Match[str] | None:
        return search(pattern, self.rest)

    def take(self, pattern: str, mark: str = "") -> list[re.Match[str]]:
        """Return the pattern's matches, and put `mark` in the place of each."""
        if found := list(form(pattern).finditer(self.rest)) if self.find(pattern) else []:
            self.rest = form(pattern).sub(lambda it: (it.groupdict().get("kept") or "") + mark, self.rest)
        return found

    def not_understood(self, part: str) -> NotUnderstood:
        shown = excerpt(re.sub("[@$_¶†¤]", "", part).replace("\0", " "))
        return NotUnderstood(f"did not understand {shown!r} in {excerpt(self.text)!r}")


def node(token: str) -> Node:
    """The node that a token names. A leading zero makes a number a name, so that it keeps its spelling."""
    name = token.strip().removeprefix("@").replace("\0", " ")
    return int(name) if name.isdecimal() and len(name) <= MAX_DIGITS and (name[0] != "0" or name == "0") else name


def nodes_in(skeleton: str | None) -> list[Node]:
    return list(map(node, form("NODE").findall(skeleton or "")))


def weight(token: str) -> Weight:
    return Decimal(token.lstrip("$")) if "." in token else int(token.lstrip("$"))


def _listed(word: str) -> bool:
    return is_a("FAMILIAR|CHANGE|CAVEAT", word.lower()) or word.lower() in _NUMBER_WORDS or word.lower() in WORDS


def _stands_as_a_name(far: str, before: str, word: str, after: str, beyond: str) -> bool:
    """Whether a word's place shows it to be a name, even if it is also a known word, such as `Start` or `Mill`."""
    partner = beyond if after[:1] in ("-", "<", "=") else far if before[-1:] in ("-", ">") else "the"
    linked = ">" in before[1:] + after[1:] or (word[0] + partner[:1]).isupper()
    if linked and not (is_a("FAMILIAR", partner.lower()) and _listed(word.split()[0])):
        return word[0].isupper() or not _listed(partner)
    if word[0].islower() or is_a("from|to|between|and|reach|node", before.lower()):
        return word[0].isupper()
    is_common = is_a("(?!VERTEX)FAMILIAR+", word.lower()) or after[:1].isdigit()
    return not is_common and (before not in ("", ":") or is_a("AFTER_A_TAIL", after))


def _induce_names(rows: list[list[str]], text: str) -> set[str]:
    """Find the names that look like ordinary words, by the places where they stand."""
    names = {key for key in ("start", "end", "source", "target") if len(re.findall(f"[\"']{key}[\"']", text)) > 1}
    names |= {word for word in _SET_OFF.findall(text) if not _listed(word)}
    all_lower = not re.search(r"\b(?:from|between|[Ss]ource:?) (?:[a-z]++ )?(?:[A-Z\d]|(?![iux])[b-z]\b)", text)
    counts = Counter(word for row in rows for word in row)
    places: defaultdict[object, list[object]] = defaultdict(list)
    for padded in (["", "", *row, "", ""] for row in rows):
        is_question = all_lower and any(is_a("BEST|PATH|START|MOVE|far", it.lower()) for it in padded)
        for far, before, word, after, beyond in zip(*(padded[at:] for at in range(5)), strict=False):
            is_title, lead = is_a("VERTEX", word.lower()) and after[:1].isupper(), before.strip(":,")
            if not word[0].isalpha() or len(word) < 2 or is_title or is_a("FUNCTION|node|vertex", word.lower()):
                continue
            if _stands_as_a_name(far, before, word, after, beyond):
                names.add(word)
            elif word.islower() and not _listed(word) and word not in _UNITS:
                place = tuple(it if not it.isalnum() or _listed(it) else it.isdigit() for it in (lead, after))
                places[word].append(place)
                places[place].append(word)
                if before in ("-", "--", ",", "and", "to") and far.islower() and not _listed(far):
                    places[far].append(word)
                    places[word].append(far)
                if is_question and counts[word] > 1 and is_a("BEFORE_AN_END", before):
                    names.add(word)
    # A word that stands where a name stands elsewhere is a name too.
    reached: list[object] = [name for name in names if name.islower()]
    for item in reached:
        reached += places.pop(item, ())
    return names | {item for item in reached if isinstance(item, str)}


def _split_run(token: str, names: set[str] | None) -> list[str]:
    """Part a name from known words before it, as in `Avoid New York`. Without `names`, only where that is certain."""
    first, _, rest = token.partition(" ")
    if not rest or not first[0].isupper() or not _listed(first) or first == "New":
        return [token]
    certain = len(rest) == 1 or is_a("node|vertex|VERTICES|edges?|roads?|avoid|visit|given|suppose", first.lower())
    return [first, *_split_run(rest, names)] if certain or (names is not None and token not in names) else [token]


def _token(before: str, word: str, after: str, names: set[str]) -> str:
    if word[0] in "«\"'":
        may_be_key, word = word[0] != "«" and len(word) > 3, word[1:-1]
        if may_be_key and _listed(word) and word not in names and (word.islower() or after == ":"):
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
        certain = before not in ("", ":", ",") if word == "A" else word == "I" and before in ("from", "to", "node")
        is_name = certain or before == "-" or after in ("", "can" * (word != "I")) or is_a("AFTER_A_NAME", after)
    else:
        ordinary = (len(word) > 1 and word.islower() and word.replace("'", "").isalpha()) or _listed(word)
        is_name = word in names or (word[0].isalnum() and not ordinary)
    return f"@{word}" if is_name else _MARKS.get(word, word.lower())


def split_sentences(text: str) -> list[Sentence]:
    sentences = [Sentence(part.strip(), "", set()) for part in _END.split(text) if part.strip()]
    rows = [[word for run in _TOKEN.findall(it.text) for word in _split_run(run, None)] for it in sentences]
    names = _induce_names(rows, text)
    titles = {title.lower() for title in _TITLE.findall(text)}
    titled, is_shortened = dict[str, str](), STAND_IN in text
    for sentence, runs in zip(sentences, rows, strict=True):
        row = [word for run in runs for word in _split_run(run, names)]
        tokens = [""]
        for before, word, after in zip(["", *row], row, [*row[1:], ""], strict=False):
            follows_number = tokens[-1].lstrip("$-.")[:1].isdigit() and after[-1:] not in ("-", ">")
            sentence.units.update([_UNITS[word]] if before == "in" and word in _UNITS and len(word) > 1 else ())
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
