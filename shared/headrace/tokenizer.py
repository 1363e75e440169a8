"""Renders and tokenizes prompts without torch, so that the gateway and the worker agree to the token."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import tokenizers

from headrace.messages import Vocabulary, encode

# The tags that a model writes around its reasoning, and around each tool call.
THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"


class TemplateError(ValueError):
    """The model's chat template is missing, or refuses these messages."""


def digest(vocabulary: Vocabulary) -> str:
    return hashlib.sha256(encode(vocabulary)).hexdigest()[:16]


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.digest = digest(vocabulary)
        self.backend = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
        self.backend.no_truncation()
        self.backend.no_padding()

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        # The batch form lets go of the GIL, so a long prompt can be tokenized on a thread.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids)

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=not keep_special))

    def render(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        """The chat template's text for `messages`, ending where the assistant's reply begins."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self.vocabulary.special_tokens}
        try:
            return self._template.render({**defaults, **variables, "messages": messages})
        except (jinja2.TemplateError, TypeError) as error:
            raise TemplateError(f"the model's chat template refused the messages: {error}") from error

    def encode_instruction(self, text: str, now: datetime | None = None) -> list[int]:
        """A task's prompt: one user turn with thinking off, or the bare text for a model with no template."""
        if self.vocabulary.chat_template is None:
            return self.encode(text)
        clock = now or datetime.now()  # some templates print the date
        prompt = self.render([{"role": "user", "content": text}], enable_thinking=False, strftime_now=clock.strftime)
        if prompt.rstrip().endswith(THINK):  # the template has no switch, so the thought is left empty
            prompt = f"{prompt.rstrip()}\n\n{THINK_END}\n\n"
        return self.encode(prompt, add_special=False)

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
