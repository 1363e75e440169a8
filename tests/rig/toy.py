"""A model that costs nothing, and whose text a test can work out for itself."""

import os
import random
import re
import signal
import string

from msgspec.structs import replace

from headrace_worker.engine.interface import EngineConfig, Generation
from rig.scripted import TOKENIZER, ScriptedEngine

BRIEF = "brief"  # a prompt whose answer ends by itself
MODEL = "scripted"
TOY = {"model": MODEL, "task": "completion", "max_tokens": 40}
POISON = "poison"  # a prompt that kills its worker
SAY = "say: "  # what follows it in a prompt is the whole answer
PROMPT = "once upon a time"
FORECAST = "Will it rain?"  # a prompt that has this gets some words and a tool call
CALLING = (
    'Let me look that up.\n<tool_call>\n{"name": "weather", "arguments": {"city": "San Pedro Sula"}}\n</tool_call>'
)


def toy_text(prompt: str, tokens: int = 40) -> str:
    return "".join(random.Random(prompt).choices(string.ascii_lowercase, k=tokens))


TEXT = toy_text(PROMPT)


def load_toy(config: EngineConfig) -> ScriptedEngine:
    engine = ScriptedEngine(_script, revision=config.revision or "first")
    engine.card = replace(engine.card, fingerprint=os.environ.get("FINGERPRINT", ""))
    return engine


def _script(generation: Generation, choice: int) -> str:
    prompt = TOKENIZER.decode(generation.prompt)
    if prompt == BRIEF:
        return toy_text(prompt, 4)
    if prompt == POISON:
        os.kill(os.getpid(), signal.SIGKILL)
    if SAY in prompt:
        return prompt.partition(SAY)[2].removesuffix("[assistant]")
    if labels := re.search(r"formatted: /(\w+)\|", generation.sampling.grammar or ""):
        return labels[1]
    return CALLING if FORECAST in prompt else toy_text(prompt, generation.sampling.max_tokens)
