"""Renders and tokenizes prompts without torch, so that the gateway and the worker agree to the token."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from headrace.families import CALLS, DEFAULT_THOUGHT, THOUGHTS, ThoughtForm, markers_of, thought_in
from headrace.markers import Encoder, Markers
from headrace.messages import Vocabulary, encode

# The tags that most models write around their reasoning.
THINK, THINK_END = THOUGHTS[DEFAULT_THOUGHT].start, THOUGHTS[DEFAULT_THOUGHT].end
# Many templates have a variable of their own called `thinking`, so that one counts only where it may be undefined.
_SWITCH = re.compile(r"enable_thinking|reasoning_effort|(?<![\w.])thinking(?= is (?:not )?defined)")

WINDOW = 1 << 17  # characters that are tokenized at once in a longer text; each takes 130 bytes meanwhile, or more
_MARGIN = 1 << 12  # at a window's edges, whose tokens could differ from those of the whole text


class TemplateError(ValueError):
    """The model's chat template is missing, or refuses these messages."""


def digest(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(encode(vocabulary)).hexdigest()[:16]


class Tokenizer:
    """A model's tokenizer and chat template, built from the Vocabulary that its worker published."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.digest = digest(vocabulary)
        self.backend = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
        self.backend.no_truncation()
        self.backend.no_padding()

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """Tokenize a raw prompt, in which a marker's text is that marker."""
        return _whole(Encoder(text, self.backend), add_special)

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """Tokenize raw texts in one call, and add no special tokens."""
        return [it.ids for it in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_chat(self, rendered: str) -> list[int]:
        """Tokenize a prompt in which the client's text is escaped."""
        return _whole(self.markers.encoder(rendered))

    def encode_windows(self, text: str, *, chat: bool, add_special: bool = False) -> Iterator[list[int]]:
        """Tokenize a text of any length in bounded memory, a stretch at a time."""
        before, after = self.specials_around if add_special else ([], [])
        yield before
        yield from _windows(self.markers.encoder(text) if chat else Encoder(text, self.backend))
        yield after

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        if len(tokens) > _MARGIN:  # the batch form lets go of the GIL
            return str(self.backend.decode_batch([tokens], skip_special_tokens=not keep_special)[0])
        return str(self.backend.decode(tokens, skip_special_tokens=not keep_special))

    def decode_reply(self, tokens: Sequence[int]) -> str:
        """Decode a reply, with those special tokens that may mark its reasoning and its tool calls."""
        return self.decode([it for it in tokens if it not in self._unmarking], keep_special=True)

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The chat template's text for `messages`, ending where the assistant's reply begins. It escapes nothing."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self.vocabulary.special_tokens}
        given = {**defaults, **variables, "messages": messages}
        try:
            with suppress(TypeError):
                return self._template.render(given)
            # Most templates test whether these two are None, but one that is only meant for them just loops over them.
            return self._template.render(given | {name: given[name] or [] for name in ("tools", "documents")})
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the model's chat template refused the messages: {error}") from error

    def render_as_text(self, render: Callable[[Any], str], given: Any, escaped: Any) -> str:
        """Render a prompt for `encode_chat`, in which all that a client has `given` stays text.

        A template may search or measure the text, so it sees the `escaped` form only if the markers depend on that.
        """
        safe = render(escaped)
        if escaped == given:
            return safe
        with suppress(TemplateError):
            if self.markers.agree(plain := render(given), safe):
                return plain
        return self.markers.respell_breaks(safe)

    def encode_instruction(self, text: str, now: datetime | None = None) -> list[int]:
        """A task's prompt: one user turn with thinking off, or the bare text for a model with no template."""
        if self.vocabulary.chat_template is None:
            before, after = self.specials_around
            return before + self.encode_chat(self.markers.escape(text)) + after
        clock = now or datetime.now()  # some templates print the date
        variables = self.thinking_variables("none") if self.thought else {"enable_thinking": False}

        def render(it: str) -> str:
            return self.render([{"role": "user", "content": it}], strftime_now=clock.strftime, **variables)

        return self.encode_chat(self.without_thinking(self.render_as_text(render, text, self.markers.escape(text))))

    def thinking_variables(self, effort: str) -> dict[str, Any]:
        """The template variables that ask for this much reasoning."""
        thinks, lowest = effort != "none", self.thought.no_effort if self.thought else effort
        own = dict.fromkeys(self.thinking_switches, thinks)
        return own | {"enable_thinking": thinks, "reasoning_effort": effort if thinks else lowest}

    def without_thinking(self, prompt: str, only_text: bool = True) -> str:
        """Leave the thought empty where the template could not switch it off. With `only_text`, begin the answer."""
        thought = self.thought or THOUGHTS[DEFAULT_THOUGHT]
        if prompt.rstrip().endswith(thought.start):
            return f"{prompt.rstrip()}\n\n{thought.end}\n\n"
        if self.thinking_switches and thought.no_effort == "none":
            return prompt
        return prompt + thought.empty + (thought.headers[0] if thought.headers and only_text else "")

    @cached_property
    def thought(self) -> ThoughtForm | None:
        """How the model writes its reasoning, if it has any."""
        return THOUGHTS.get(thought_in(self.vocabulary.chat_template or "") or "")

    @cached_property
    def has_special_thought(self) -> bool:
        """Whether only special tokens tell its reasoning from its answer, so that plain decoding joins the two."""
        return self.thought is not None and self.thought.sign in self.reply_markers

    @cached_property
    def thinking_switches(self) -> frozenset[str]:
        """The template's variables that decide whether the model reasons, or how much."""
        return frozenset(_SWITCH.findall(self.vocabulary.chat_template or ""))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        return {it.content: id for id, it in self.backend.get_added_tokens_decoder().items()}

    @cached_property
    def reply_markers(self) -> tuple[str, ...]:
        """The special tokens that `decode_reply` keeps."""
        known = markers_of(*THOUGHTS.values(), *CALLS.values())
        added = self.backend.get_added_tokens_decoder().values()
        return tuple(sorted(it.content for it in added if it.special and it.content in known))

    @cached_property
    def _unmarking(self) -> frozenset[int]:
        added = self.backend.get_added_tokens_decoder().items()
        return frozenset(id for id, it in added if it.special and it.content not in self.reply_markers)

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.backend, self.vocabulary.chat_template or "")

    @cached_property
    def specials_around(self) -> tuple[list[int], list[int]]:
        """The tokens, such as a BOS, that `add_special` puts before and after a text."""
        sample = self.backend.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])

    @cached_property
    def specials_around_pair(self) -> tuple[list[int], list[int], list[int], int | None]:
        """The tokens before, between and after two texts, and how many of them have the token type 1.

        That count is None if the second text does not have that type either.
        """
        first, sample = self.backend.encode("a", add_special_tokens=False), self.backend.encode("a", "a")
        own = [at for at, is_special in enumerate(sample.special_tokens_mask) if not is_special]
        between = sample.ids[own[len(first) - 1] + 1 : own[len(first)]]
        typed = sample.type_ids.count(1) - len(first) if sample.type_ids[own[-1]] == 1 else None
        return sample.ids[: own[0]], between, sample.ids[own[-1] + 1 :], typed

    @cached_property
    def is_byte_level(self) -> bool:
        """Whether a text is nothing but its tokens' bytes, end to end."""
        return isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.vocabulary.chat_template is None:
            raise TemplateError("the model has no chat template; use /v1/completions")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return environment.from_string(self.vocabulary.chat_template)


def _whole(encoder: Encoder, add_special: bool = False) -> list[int]:
    # The batch form lets go of the GIL, so a long prompt can be tokenized on a thread.
    return encoder.model_ids(encoder.backend.encode_batch_fast([encoder.text], add_special_tokens=add_special)[0].ids)


def _windows(encoder: Encoder) -> Iterator[list[int]]:
    """Tokenize overlapping windows, each from a token's start in the one before, and keep the middle of each.

    The tokens are those of the whole text, unless it has thousands of characters with no word's end among them.
    """
    if len(encoder.text) <= WINDOW:
        yield _whole(encoder)
        return
    start = done = 0  # in characters: where the window begins, and how much of it has been given out
    while True:
        [window] = encoder.backend.encode_batch([encoder.text[start : start + WINDOW]], add_special_tokens=False)
        first, offset = _token_from(window, done)
        if offset != done and done:  # the windows disagree, so this one begins where the last one stopped
            start, done = start + done, 0
            continue
        if start + WINDOW >= len(encoder.text):
            yield encoder.model_ids(window.ids[first:])
            return
        last, stop = _token_from(window, WINDOW - _MARGIN)
        yield encoder.model_ids(window.ids[first:last])
        _, restart = _token_from(window, stop - _MARGIN)
        start, done = start + restart, stop - restart


def _token_from(window: tokenizers.Encoding, offset: int) -> tuple[int, int]:
    """The index and the offset of the first token that begins at `offset` or later."""

    def start_of(index: int) -> int:
        return span[0] if (span := window.token_to_chars(index)) else WINDOW

    index = bisect_left(range(len(window)), offset, key=start_of)
    return index, start_of(index)


class _GenerationTag(jinja2.ext.Extension):
    """Templates mark the assistant's text with {% generation %} for training; here it is just text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which models were not trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
