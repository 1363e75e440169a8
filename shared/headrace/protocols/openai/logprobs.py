"""Log-probabilities in OpenAI's two formats."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from headrace.messages import Logprob
from headrace.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {0x100 + number: byte for number, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Spelling:
    """Gives each token's own bytes, which decoding loses where they are part of a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._added = tokenizer.backend.get_added_tokens_decoder()
        decoder = tokenizer.backend.decoder
        self._byte_level = decoder is not None and b'"ByteLevel"' in decoder.__getstate__()
        self._known: dict[int, tuple[str, bytes]] = {}

    def __call__(self, token: int) -> tuple[str, bytes]:
        if token not in self._known:
            raw = self._bytes(token)
            try:
                self._known[token] = raw.decode(), raw
            except UnicodeDecodeError:
                self._known[token] = "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw
        return self._known[token]

    def _bytes(self, token: int) -> bytes:
        piece: str = self._backend.id_to_token(token) or ""  # a model's last rows may be padding
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return piece.translate(_BYTES).encode("latin-1", "replace")
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


spelling_of = lru_cache(maxsize=16)(Spelling)


def for_chat(logprobs: Sequence[Logprob], spell: Spelling) -> dict[str, Any]:
    def one(token: int, logprob: float) -> dict[str, Any]:
        text, raw = spell(token)
        return {"token": text, "logprob": logprob, "bytes": list(raw)}

    content = [one(it.token, it.logprob) | {"top_logprobs": [one(*top) for top in it.top]} for it in logprobs]
    return {"content": content, "refusal": None}


def for_completion(
    logprobs: Sequence[Logprob], spell: Spelling, offset: int, first_token: int | None = None
) -> tuple[dict[str, Any], int]:
    """Write logprobs in a completion's format, and return them with the text offset that follows them.

    `first_token` opens an echoed prompt, and has no probability.
    """
    opening = [] if first_token is None else [first_token]
    spelled = [spell(token) for token in (*opening, *(it.token for it in logprobs))]
    offsets = []
    for _, raw in spelled:
        offsets.append(max(offset, 0))
        offset += characters_in(raw)
    nothing = [None] * len(opening)
    return {
        "tokens": [text for text, _ in spelled],
        "token_logprobs": [*nothing, *(it.logprob for it in logprobs)],
        "top_logprobs": [*nothing, *(_alternatives(it, spell) for it in logprobs)],
        "text_offset": offsets,
    }, offset


def characters_in(raw: bytes) -> int:
    """Count the characters that begin in these bytes of UTF-8."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _alternatives(logprob: Logprob, spell: Spelling) -> dict[str, float]:
    """Map the top tokens, and the chosen one, to their logprobs. Of two that are spelled alike, the likelier stays."""
    found: dict[str, float] = {}
    for token, value in (*logprob.top, (logprob.token, logprob.logprob)):
        found.setdefault(spell(token)[0], value)
    return found
