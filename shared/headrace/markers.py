"""Keeps a client's text from being read as a model's markers, the tokens that begin turns, thoughts, calls and media.

The text is escaped before the chat template sees it: a break goes behind each character that could begin a marker. So
all the markers in the rendered prompt are the template's own, however it cuts and joins the text. The breaks are
removed again as the prompt is tokenized.
"""

import os
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import tokenizers

# Noncharacters, which Unicode reserves for a program's own use. Jobs store escaped text, so these cannot change.
_ESCAPE = "\ufdd0"
BREAK, _ESCAPED_ESCAPE = _ESCAPE + "\ufdd1", _ESCAPE + "\ufdd2"
_SPELLED_BREAK = ascii(BREAK)[1:-1]  # as a template writes it in ASCII JSON, or in a dict's repr

_TAG = re.compile(r"\s*[<\[].+[>\]]\s*")
# Gemma has added tokens for these, and reads them as ordinary text.
_HTML = re.compile(
    r"</?(h\d|t[rhd]|table|caption|thead|tbody|tfoot|blockquote|strong|em|[abisu]|su[bp]|code|html|body|img|span|ul|li"
    r"|div|iframe|footer)>"
)
_BLOCK = 1 << 16  # characters that are searched at once, since a search holds the GIL


class Encoder(NamedTuple):
    """A text, the tokenizer to give it to, and the model's ids for those of that tokenizer that differ."""

    text: str
    backend: tokenizers.Tokenizer
    renumbered: Mapping[int, list[int]] = {}

    def model_ids(self, ids: list[int]) -> list[int]:
        return [it for id in ids for it in self.renumbered.get(id, (id,))] if self.renumbered else ids


class Markers:
    """A tokenizer's special tokens, and its other added tokens that look like tags, such as Qwen's `<tool_call>`."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str) -> None:
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self._ids = {it.content: id for id, it in self._added.items() if _is_marker(it, template)}
        self._starts = _starts(self._ids)
        self._longest = max(map(len, self._ids), default=0) + len(BREAK)
        self._normalizes = backend.normalizer and any(self._added[id].normalized for id in self._ids.values())
        self._secret = secrets.token_hex(8)

    def escape(self, value: Any, also: Collection[str] = ()) -> Any:
        """Escape each string in a JSON value, keys included. `also` names other strings that must not appear."""
        starts = self._starts | _starts(also) if also else self._starts

        def escaped(it: Any) -> Any:
            if isinstance(it, str):
                it = it.replace(_ESCAPE, _ESCAPED_ESCAPE)
                for start in starts:
                    if start in it:
                        it = it.replace(start, start[0] + BREAK + start[1:])
                return it
            if isinstance(it, dict):
                return {escaped(key): escaped(each) for key, each in it.items()}
            return [*map(escaped, it)] if isinstance(it, list) else it

        return escaped(value)

    def respell_breaks(self, rendered: str) -> str:
        """Restore the breaks that a template wrote as backslash escapes."""
        for start in self._starts if _SPELLED_BREAK in rendered else ():
            rendered = rendered.replace(start[0] + _SPELLED_BREAK, start[0] + BREAK)
        return rendered

    def agree(self, unescaped: str, escaped: str) -> bool:
        """Whether a prompt that was rendered without escaping has only the markers that it has with it."""
        return _ESCAPE not in unescaped and self._found(unescaped) == self._found(escaped)

    def encoder(self, rendered: str) -> Encoder:
        """Choose how to tokenize a rendered prompt: the ordinary way, unless its escaped text spells a marker."""
        plain = unescape(rendered)
        if plain is rendered and not self._normalizes:
            return Encoder(plain, self._backend)
        seen = len(self._found(plain))
        if self._normalizes:  # which can make a marker of look-alike characters
            blocks = (plain[at : at + _BLOCK] for at in range(0, len(plain), _BLOCK))
            seen = max(seen, len(self._found("".join(map(self._backend.normalizer.normalize_str, blocks)))))
        if seen <= len(self._found(rendered)):
            return Encoder(plain, self._backend)
        pieces: list[str] = []
        end = 0
        for match in self._matches(rendered):
            pieces += (unescape(rendered[end : match.start()]), self._aliases[match[0]])
            end = match.end()
        return Encoder("".join([*pieces, unescape(rendered[end:])]), *self._aliased)

    def _found(self, text: str) -> list[int]:
        return [self._ids[match[0]] for match in self._matches(text)]

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        start = 0
        while self._ids and start < len(text):
            end = resume = start + _BLOCK
            for match in self._pattern.finditer(text, start, end + self._longest):
                if match.start() < end:
                    resume = max(end, match.end())
                    yield match
            start = resume

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        single = [f"{re.escape(it)}(?!{BREAK})" for it in self._ids if len(it) == 1]  # its break can only follow it
        longer = sorted(it for it in self._ids if len(it) > 1)
        return re.compile("|".join([_trie(longer), *single] if longer else single))

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return {marker: f"{self._secret}{id}." for marker, id in self._ids.items()}

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
        """A tokenizer that knows the markers only by secret names, and so reads their usual ones as text.

        Tokenizing the stretches between markers one by one would not do: a marker can swallow the spaces beside it,
        and some tokenizers put a space before the first stretch alone.
        """
        model = self._backend.model
        backend = tokenizers.Tokenizer(model)  # which shares the vocabulary's memory
        backend.normalizer, backend.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        # New ids begin at the vocabulary's size, which is an id in use if it has gaps.
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        backend.add_tokens([f"{self._secret}-{it}" for it in range(len(vocabulary), max(vocabulary.values()) + 1)])
        added = {
            id: tokenizers.AddedToken(alias, lstrip=it.lstrip, rstrip=it.rstrip, normalized=False)
            if (alias := self._aliases.get(it.content))
            else it
            for id, it in self._added.items()
        }
        backend.add_tokens(list(added.values()))
        # A Unigram model has its markers among its pieces, and finds them in any text. They are spelled out instead.
        spelled = {
            id: [token.id for character in marker for token in model.tokenize(character)]
            for marker, id in self._ids.items()
            if marker in vocabulary and "unk" not in marker.lower()
        }
        own = {it.content: id for id, it in backend.get_added_tokens_decoder().items()}
        return backend, spelled | {own[it.content]: [id] for id, it in added.items()}


def _is_marker(token: tokenizers.AddedToken, template: str) -> bool:
    text = token.content
    if token.special:
        return bool(text.strip())
    return bool(_TAG.fullmatch(text)) and (text in template or not _HTML.fullmatch(text))


def _starts(markers: Iterable[str]) -> set[str]:
    """What escaping looks for: a marker's first character, or all of it if that is a letter or a digit."""
    return {it if it[0].isalnum() else it[0] for it in filter(None, map(str.strip, markers))}


def unescape(text: str) -> str:
    return text.replace(BREAK, "").replace(_ESCAPED_ESCAPE, _ESCAPE) if _ESCAPE in text else text


def _trie(words: list[str]) -> str:
    """A pattern for the longest of these sorted words. A plain alternation would try thousands at each `<`."""
    shared = os.path.commonprefix(words)  # noqa: RUF071
    rests = [word[len(shared) :] for word in words if word != shared]
    branches = "|".join(_trie(list(group)) for _, group in groupby(rests, lambda rest: rest[0]))
    return re.escape(shared) + (f"(?:{branches}){'?' * (len(rests) < len(words))}" if rests else "")
