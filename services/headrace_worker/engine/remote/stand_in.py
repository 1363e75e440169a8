"""The vocabulary of a model whose tokenizer is not at hand.

Its tokens are bytes, and its chat template writes the messages as a line of JSON. So the gateway and the tasks make
prompts as they do for any model, and the engine reads back the text or the messages for the server to tokenize.
"""

from typing import Any

import msgspec
import tokenizers
from msgspec import Struct

from headrace.messages import Vocabulary

_MARK = "\uffff"  # a noncharacter, which no text begins with
# The comment tells the gateway that a reply may think.
_TEMPLATE = (
    "{# </think> #}"
    + _MARK
    + '{{ {"messages": messages, "thinking": enable_thinking | default(true)} | tojson }}{{ "\\n" }}'
)


class Turn(Struct, omit_defaults=True):
    role: str
    content: str
    name: str | None = None
    reasoning_content: str | None = None


class Conversation(Struct):
    messages: list[Turn]
    thinking: bool


def vocabulary() -> Vocabulary:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Vocabulary(tokenizer_json=backend.to_str(), chat_template=_TEMPLATE)


def read(prompt: str) -> tuple[dict[str, Any] | None, str]:
    """Decode a prompt into a chat request's fields and how its reply begins, or None and the text to complete."""
    if prompt.startswith(_MARK):
        line, _, begun = prompt.removeprefix(_MARK).partition("\n")
        try:
            chat = msgspec.json.decode(line, type=Conversation)
            switch = {} if chat.thinking else {"chat_template_kwargs": {"enable_thinking": False}}
            return {"messages": msgspec.to_builtins(chat.messages), **switch}, begun
        except (msgspec.DecodeError, RecursionError):
            pass
    return None, prompt
