"""Split an English instruction into sentences, and tell what each asks for from what it forbids or only quotes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_END_CHARACTERS = 3_000  # of a long instruction only the two ends are read, since the middle is its material

BETWEEN = r"(?:,? (?:and/or|and|or|nor) |, ?)"
_QUOTED = re.compile(
    r"```.*?```|\"[^\"]{1,1500}\"|“[^“”]{1,1500}”|(?<!\w)['\u2018][^\n]{1,200}?['\u2019](?!\w)", re.DOTALL
)
BLANK = r'"_*+[.!?]?"'  # a quotation in `Sentence.bare`; it keeps a last mark, which may end the sentence
_SENTENCE = re.compile(r"\S.*?(?:(?<!\b[A-Za-z])[.!?]\"?(?= +[A-Z])|$)", re.MULTILINE)
# In these, words such as "lowercase" and "JSON" are the subject, and say nothing of the reply.
_OFF_TOPIC = (
    r"\b(?:(?:function|program|method|query) (?:that|which|to|in)"
    r"|regex|regular expression|string|variable|password)s?\b"
    r"|^(?:why|is it|when should|how (?:do|can) i|let's)\b"
)

_DENIED_BEFORE = re.compile(
    r"(?:\b(?:no|not|never|without|cannot|avoid\w*|refrain\w*|exclud\w+|omit|zero|none|free of|leave out)|n't)"
    r"(?: (?!(?:and|but|forget|fail|only|just|than|except|after|before)\b)[\w']+){0,9}:? $"
)
_DENIED_AFTER = re.compile(
    r" (?:(?:are|is|should|must|may|can|shall|do)(?: ?not|n't| never)|can't|(?:are|is) (?:forbidden|banned|prohibited)"
    r"|(?:should|must) be avoided)\b"
)


@dataclass(frozen=True)
class Sentence:
    text: str
    bare: str  # as long as `text`, in lower case, and with all that is quoted blanked out

    def find(self, pattern: str) -> Iterator[re.Match[str]]:
        return re.finditer(pattern, self.bare)

    def has(self, pattern: str) -> bool:
        return re.search(pattern, self.bare) is not None

    def denies(self, found: re.Match[str]) -> bool:
        """Whether the thing that was found is forbidden, by the words before it or after it."""
        return bool(_DENIED_BEFORE.search(self.bare, max(found.start() - 90, 0), found.start())) or bool(
            _DENIED_AFTER.match(self.bare, found.end())
        )

    def asks(self, pattern: str) -> bool:
        return any(not self.denies(found) for found in self.find(pattern))

    def forbids(self, pattern: str) -> bool:
        return any(map(self.denies, self.find(pattern)))

    def items(self, start: int, end: int) -> list[str]:
        """The items of a list: those in quotes, or else the words between its commas and conjunctions."""
        if quotes := list(re.compile(BLANK).finditer(self.bare, start, end)):
            return [self.text[it.start() + 1 : it.end() - 1].strip(" ,") for it in quotes]
        return re.split(BETWEEN, self.text[start:end], flags=re.IGNORECASE)


def sentences_of(instruction: str) -> Iterator[Sentence]:
    """The sentences that may say something of the reply."""

    def blank(quote: re.Match[str]) -> str:
        last = quote[0][-2]
        return '"' + "_" * (len(quote[0]) - 3) + (last if last in ".!?" else "_") + '"'

    if len(instruction) > 2 * _END_CHARACTERS:
        instruction = f"{instruction[:_END_CHARACTERS]}\n{instruction[-_END_CHARACTERS:]}"
    text = re.sub(r"[^\S\n]+", " ", instruction)
    bare = _QUOTED.sub(blank, text).replace("\u2019", "'")
    for found in _SENTENCE.finditer(bare):
        lowered = re.sub("[A-Z]+", lambda it: it[0].lower(), found[0])  # str.lower can change a text's length
        sentence = Sentence(text[found.start() : found.end()], lowered)
        if not sentence.has(_OFF_TOPIC):
            yield sentence
