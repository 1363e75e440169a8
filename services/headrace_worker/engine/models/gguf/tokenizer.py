"""Rebuilds the tokenizer in a GGUF file's metadata, with its chat template, end tokens and sampling defaults."""

from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from headrace_worker.engine.interface import LoadError


class _Splitting(NamedTuple):
    """How a byte-level vocabulary cuts a text into words. A file gives only the name of this."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is not built from merges
    add_bos: bool = False  # unless the file says otherwise
    composed: bool = False  # the text is put in Unicode's NFC first


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS.replace("DIGITS", r"\p{N}{1,3}")
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3": _Splitting((_LLAMA3,), whole_words=True, add_bos=True),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_WORDS.replace("DIGITS", r"\p{N}"),), composed=True),
        "tekken": _Splitting((_TEKKEN,), whole_words=True, add_bos=True),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 olmo": _Splitting((_GPT2,)),
        "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+", r"\p{N}")),
    }.items()
    for name in names.split()
}
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has room for few end tokens, so llama.cpp knows the rest by their text, as we do.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_SPACE = "▁"


class GgufTokenizer:
    def __init__(self, metadata: dict[str, Any]) -> None:
        self._metadata = metadata
        self._tokens: list[str] = list(self._stated("tokens"))
        self._types: list[int] = self._stated("token_type", [TokenType.NORMAL] * len(self._tokens))
        while self._types[len(self._tokens) - 1] == TokenType.UNUSED:  # these only pad it to the embedding's size
            self._tokens.pop()
        self._ids = {text: token for token, text in enumerate(self._tokens)}

    def backend(self) -> Tokenizer:
        """Build what tokenizer.json holds."""
        if (kind := self._stated("model")) not in ("gpt2", "llama"):
            raise LoadError(f"its tokenizer is of the kind {kind}; only gpt2 (BPE) and llama (SentencePiece) are read")
        backend, add_bos = self._byte_level() if kind == "gpt2" else (self._sentencepiece(), True)
        controls = (TokenType.CONTROL, TokenType.UNKNOWN)
        backend.add_tokens(
            [
                AddedToken(text, special=kind in controls, normalized=False)
                for text, kind in zip(self._tokens, self._types, strict=False)
                if kind in (*controls, TokenType.USER_DEFINED)
            ]
        )
        added = [it for it in ("bos", "eos") if self._stated(f"add_{it}_token", add_bos and it == "bos")]
        marks = {it: token for it in added if (token := self._token(it)) is not None}
        if marks:
            backend.post_processor = processors.TemplateProcessing(
                single=[it for it in ("bos", "$A", "eos") if it in (*marks, "$A")],
                special_tokens=[{"id": it, "ids": [at], "tokens": [self._tokens[at]]} for it, at in marks.items()],
            )
        return backend

    def config(self) -> dict[str, Any]:
        """Make tokenizer_config.json. Its class is the one that takes tokenizer.json as it is."""
        roles = {name: self._tokens[token] for name, it in _ROLES.items() if (token := self._token(it)) is not None}
        template = self._metadata.get("tokenizer.chat_template")
        return {"tokenizer_class": "TokenizersBackend", "chat_template": template, **roles}

    def token_ids(self) -> dict[str, int | None]:
        """Return what config.json says of tokens, where transformers would otherwise put its defaults."""
        return {"bos_token_id": self._token("bos"), "eos_token_id": self._token("eos")}

    def generation_config(self) -> dict[str, Any]:
        named = [self._ids[it] for it in _ENDS if it in self._ids and self._types[self._ids[it]] != TokenType.NORMAL]
        ends = [token for token in (*map(self._token, ("eos", "eot", "eom")), *named) if token is not None]
        stated = {name: self._metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
        sampling = {name: round(value, 6) for name, value in stated.items() if value is not None}  # from float32
        return {"eos_token_id": list(dict.fromkeys(ends)), **sampling, **({"do_sample": True} if sampling else {})}

    def _byte_level(self) -> tuple[Tokenizer, bool]:
        if (name := self._stated("pre")) not in _SPLITTINGS:
            raise LoadError(f"its pre-tokenizer {name} is not known; use its safetensors checkpoint")
        splitting, merges = _SPLITTINGS[name], [tuple(it.split(" ", 1)) for it in self._stated("merges")]
        backend = Tokenizer(models.BPE(self._ids, merges, ignore_merges=splitting.whole_words))
        if splitting.composed:
            backend.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
        return backend, splitting.add_bos

    def _sentencepiece(self) -> Tokenizer:
        """SentencePiece joins the two neighbours that make the best-scored token, which a list of merges can say."""
        ids, scores = self._ids, self._stated("scores")
        merges = [
            (text[:cut], text[cut:])
            for text in sorted(ids, key=lambda text: -scores[ids[text]])
            if self._types[ids[text]] == TokenType.NORMAL
            for cut in range(1, len(text))
            if text[:cut] in ids and text[cut:] in ids
        ]
        unknown = next((text for text in ids if self._types[ids[text]] == TokenType.UNKNOWN), None)
        backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        into: list[Any] = [normalizers.Replace(" ", _SPACE)]
        back: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._stated("add_space_prefix", True):
            into, back = [normalizers.Prepend(_SPACE), *into], [*back, decoders.Strip(" ", left=1)]
        backend.normalizer, backend.decoder = normalizers.Sequence(into), decoders.Sequence(back)
        return backend

    def _token(self, role: str) -> int | None:
        usual = {"unknown": 0, "bos": 1, "eos": 2} if self._stated("model") == "llama" else {}
        token = self._stated(f"{role}_token_id", usual.get(role, -1))
        return int(token) if 0 <= token < len(self._tokens) else None

    def _stated(self, key: str, default: Any = None) -> Any:
        if (value := self._metadata.get(f"tokenizer.ggml.{key}", default)) is None:
            raise LoadError(f"it does not state tokenizer.ggml.{key}; use a file from a newer converter")
        return value
