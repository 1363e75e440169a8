"""A multiple-choice question, and which of its options a reply names."""

import re
from dataclasses import dataclass

_REPLY_CHARACTERS = 2_000  # an answer is looked for at the start of a reply

_NAMED = (
    r"(?:\b(?i:option|choice|letter)\s)?[(\[]?(?P<label>[A-Ja-j]|10|[1-9]|[ivx]{2,4}|[vx])"
    r"(?![\w'\u2019]|[.,]\d|-\w)"
)
_VERDICT = re.compile(
    r"\b(?:(?:answer|option|choice)(?: to (?:this|the) question)?(?: is| would be| should be)\s*+:?|answer\s*+[:=]"
    r"|I (?:would )?(?:choose|pick|select))\s*+",
    re.IGNORECASE,
)
_LEADING = re.compile(_NAMED)
_ALTERNATIVE = re.compile(rf"[)\]]?\s*+(?:,|/|or\b|and\b)\s*+(?:or |and )?{_NAMED}(?=[)\].,]|\s*+$| (?:or|and|are)\b)")
_LISTED = re.compile(r"(?<!\S)[(\[]?([A-J]|[a-j](?=\))|10|[1-9])[.)\]:](?!\d)|\b[Oo]ption ([A-J]|10|[1-9])\b")
_WORD_NEXT = re.compile(r" (?!is\b|because\b|since\b)\w")
_DENIAL = re.compile(r"\b(?:not|incorrect|wrong|isn't)\b", re.IGNORECASE)
_WORDS = re.compile(r"-?\d++(?:[.,]\d++)*+|\w++|[+=<>%/^]")


def _words(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text.lower()))} "


@dataclass(frozen=True, slots=True)
class Question:
    labels: tuple[str, ...]
    options: tuple[str, ...]

    def named_in(self, reply: str) -> int | None:
        """The index of the option that `reply` settles on, if it does."""
        reply = reply[:_REPLY_CHARACTERS].replace("*", "").replace("$", "").strip()
        verdicts = [self._opening(reply[found.end() :]) for found in _VERDICT.finditer(reply)]
        if settled := [named for named in verdicts if named]:
            named = set().union(*settled)
            return named.pop() if len(named) == 1 else None
        listed = {index for found in _LISTED.finditer(reply) for index in self._index(found[1] or found[2])}
        if opening := self._opening(reply, by_prefix=False):
            named = opening | listed
        elif _DENIAL.search(reply) and not any(map(_DENIAL.search, self.options)):
            return None
        else:
            named = listed | self._quoted(reply)
        return named.pop() if len(named) == 1 else None

    def _index(self, label: str) -> set[int]:
        return {index for index, own in enumerate(self.labels) if own.lower() == label.lower()}

    def _opening(self, text: str, by_prefix: bool = True) -> set[int]:
        """The options that `text` starts by naming."""
        line = text.partition("\n")[0]
        found = _LEADING.match(line)
        exact = {index for index, option in enumerate(self.options) if _words(option) == _words(line) != "  "}
        if found and (named := self._index(found["label"])):
            bare = found.start("label") == 0
            if bare and exact and found["label"].isdigit():
                return exact
            # "A patient", "I think" and "2 apples" start with no label, unless the option's own text follows.
            wordlike = bare and found["label"] not in "BCDEFGHJ" and _WORD_NEXT.match(line, found.end())
            if not wordlike or _words(line[found.end() :]) == _words(self.options[min(named)]):
                if other := _ALTERNATIVE.match(line, found.end()):
                    return named | self._index(other["label"])
                return set() if _DENIAL.search(line[found.end() : found.end() + 15]) and " is " in line[:14] else named
        if exact or not by_prefix or _DENIAL.match(line):
            return exact
        return self._quoted(line.partition(". ")[0])

    def _quoted(self, text: str) -> set[int]:
        """The options whose text occurs, the longest first so that "I and II" does not also name "I"."""
        said = _words(text)
        options = [_words(option) for option in self.options]
        named = set()
        for index in sorted(range(len(options)), key=lambda index: -len(options[index])):
            if options[index].strip() not in ("", "a", "i") and options[index] in said:
                named.add(index)
                said = said.replace(options[index], " | ")
        # A reply may be cut off in the middle of a long option.
        start = said.rstrip().rpartition(" ")[0]
        return named or {index for index, option in enumerate(options) if len(start) > 30 and option.startswith(start)}
