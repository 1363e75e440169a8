"""A small chat template and a reply for each family of models, and an engine that speaks through their tokenizers."""

from typing import NamedTuple

import llguidance
import tokenizers
from msgspec.structs import replace
from tokenizers import decoders, models, pre_tokenizers

from headrace.messages import Chunk, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace_worker.engine.detokenizer import Detokenizer, Stops
from rig.scripted import ScriptedEngine

END = 256
NOTE = 'a "b"\n<c> é\\'
ARGUMENTS = {"city": "123", "days": 2, "metric": True, "note": NOTE, "tags": ["x", "y"]}
_JSON = '{"city": "123", "days": 2, "metric": true, "note": "a \\"b\\"\\n<c> é\\\\", "tags": ["x", "y"]}'


class Family(NamedTuple):
    call: str  # Jinja for a turn's call `c`, with the function `f`
    markers: str
    calls: str  # a reply that calls `weather` with ARGUMENTS, and then `now` if the family can
    thought: str = ""  # what a reply begins with, to think "Hm."
    header: str = ""  # before text
    earlier_thought: str = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    tools: str = "{{ tools | tojson }}"
    parallel: bool = True

    @property
    def template(self):
        return (
            self.tools + "{% for m in messages %}({{ m.role }})" + (self.earlier_thought if self.thought else "")
            + "{{ m.content if m.content is string }}{{ m.tool_call_id }}"
            + "{% for c in m.tool_calls %}{% set f = c.function %}" + self.call + "{% endfor %}{% endfor %}(assistant)"
        )  # fmt: skip


def _deepseek(text):
    return text.replace("<:", "<\uff5ctool▁").replace(":>", "\uff5c>")


_THINK, _THINK_TAGS = "<think>\nHm.\n</think>\n\n", "<think> </think> "
_NINE = "{{ raise_exception('bad id') if c.id | length != 9 }}"
_DEEPSEEK = _THINK_TAGS + _deepseek("<:calls▁begin:> <:calls▁end:> <:call▁begin:> <:call▁end:> <:sep:>")
_XML = {"city": "123", "days": "2", "metric": "True", "note": NOTE, "tags": '["x", "y"]'}

FAMILIES = {
    "qwen": Family(
        "<tool_call>\n{{ f | tojson }}\n</tool_call>",
        _THINK_TAGS + "<tool_call> </tool_call>",
        f'<tool_call>\n{{"name": "weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
        _THINK,
    ),
    "qwen-xml": Family(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
        "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        _THINK_TAGS + "<tool_call> </tool_call>",
        "<tool_call>\n<function=weather>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _XML.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        _THINK,
    ),
    "llama": Family(
        "{{ raise_exception('one call') if not loop.first }}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        "<|python_tag|>",
        f'{{"name": "weather", "parameters": {_JSON}}}',
        parallel=False,
    ),
    "mistral-array": Family(
        _NINE + "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}",
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "weather", "arguments": {_JSON}, "id": "abcDEF123"}}, '
        '{"name": "now", "arguments": {}}]',
    ),
    "mistral": Family(
        _NINE + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{{}}",
        "[THINK]Hm.[/THINK]",
        earlier_thought="{% for p in m.content if p.thinking %}[THINK]{{ p.thinking }}[/THINK]{% endfor %}",
    ),
    "gemma": Family(
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for k, v in f.arguments | items %}{{ k }}:{{ v }}"
        "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|>',
        f'<|tool_call>call:weather{{city:<|"|>123<|"|>,days:2,metric:true,note:<|"|>{NOTE}<|"|>,'
        'tags:[<|"|>x<|"|>,<|"|>y<|"|>]}<tool_call|><|tool_call>call:now{}<tool_call|>',
        "<|channel>thought\nHm.\n<channel|>",
        earlier_thought="{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}<channel|>{% endif %}",
    ),
    "deepseek-v3": Family(
        _deepseek(
            "{% if m.content is none %}{{ '<:calls▁begin:>' if loop.first }}<:call▁begin:>function<:sep:>"
            "{{ f.name + '\n```json\n' + f.arguments }}\n```<:call▁end:>{% endif %}"
        ),
        _DEEPSEEK,
        _deepseek(
            f"<:calls▁begin:><:call▁begin:>function<:sep:>weather\n```json\n{_JSON}\n```<:call▁end:>\n"
            "<:call▁begin:>function<:sep:>now\n```json\n{}\n```<:call▁end:><:calls▁end:>"
        ),
        _THINK,
        tools="",
    ),
    "deepseek-v3.1": Family(
        _deepseek(
            "{{ '<:calls▁begin:>' if loop.first }}<:call▁begin:>{{ f.name + '<:sep:>' + f.arguments }}<:call▁end:>"
        ),
        _DEEPSEEK,
        _deepseek(
            f"<:calls▁begin:><:call▁begin:>weather<:sep:>{_JSON}<:call▁end:>"
            "<:call▁begin:>now<:sep:>{}<:call▁end:><:calls▁end:>"
        ),
        _THINK,
        tools="",
    ),
    "gpt-oss": Family(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}"
        "{% endif %}",
        "<|channel|> <|message|> <|end|> <|start|> <|constrain|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}",
        "{{ reasoning_effort }}{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}",
        parallel=False,
    ),
}


def tokenizer_of(family, markers="special", template=None):
    """Its tokens are bytes, and the family's markers if those are "special" or "added", and not "text"."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|eos|>", "<|stray|>"])
    if markers != "text":
        (backend.add_special_tokens if markers == "special" else backend.add_tokens)(family.markers.split())
    return Tokenizer(Vocabulary(tokenizer_json=backend.to_str(), chat_template=template or family.template))


def matcher_of(tokenizer, grammar):
    index = llguidance.LLTokenizer(tokenizer.vocabulary.tokenizer_json, eos_token=END, slices=[])
    return llguidance.LLMatcher(index, grammar, log_level=0)


def allows(tokenizer, grammar, text):
    matcher, tokens = matcher_of(tokenizer, grammar), tokenizer.encode(text)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class SpeakingEngine(ScriptedEngine):
    """Says `reply` a token at a time, through the real detokenizer."""

    def __init__(self, tokenizer):
        super().__init__()
        self.tokenizer, self.reply = tokenizer, ""
        size = tokenizer.backend.get_vocab_size()
        self.card = replace(self.card, tokenizer=tokenizer.digest, vocab_size=size, eos_tokens=(END,))

    def _advance(self, run, choice):
        generation, tokens, position = run.generation, self.tokenizer.encode(self.reply), run.positions[choice]
        if position == len(tokens):
            del run.positions[choice]
            return Chunk(tokens=[END], texts=[""], finish="stop")
        run.positions[choice] += 1
        detokenizer = Detokenizer(self.tokenizer, generation.prompt, Stops(()), generation.sampling.keep_special)
        return Chunk(tokens=[tokens[position]], texts=detokenizer.add(tokens[: position + 1])[-1:])
