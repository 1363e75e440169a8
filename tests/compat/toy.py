"""`python -m compat.toy GATE COMMAND FLAGS`: the real command, with the models that the stored jobs were made for.

Their text is a hash of the job, so a field that is lost on the way from the store changes the answer.
The stored answers depend on this file: change how it fits the engine interface, but not what it says.
"""

import hashlib
import json
import os
import signal
import socket
import string
import sys
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from headrace.media import SPEAKING_RATE
from headrace.messages import PoolingConfig, VisionConfig, Vocabulary
from headrace.tokenizer import Tokenizer
from headrace.vectors import as_bytes
from headrace_cli.main import main as headrace
from headrace_worker.engine.interface import Generation, Passage
from rig.gate import Gate, GatedEngine
from rig.scripted import ScriptedEngine

MODEL, VOICE, EMBEDDER, POISON = "toy", "toy-voice", "toy-embedder", "poison"
CENTURY = 100 * 365 * 86_400
_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}{% endfor %}[reply]"
)
_CHARACTERS = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
_VISION = VisionConfig(placeholder="<image>", whole="###", token=ord("#"), tokens=3, side=0)


def _script(generation: Generation, choice: int) -> str:
    if "".join(map(chr, generation.prompt)) == POISON:
        os.kill(os.getpid(), signal.SIGKILL)
    it = generation.sampling
    sampling = (it.seed, it.temperature, it.top_p, it.top_k, it.repetition_penalty, it.logit_bias, it.stop)
    media = [(each.media.spans, each.media.options, each.data.hex()) for each in generation.attachments]
    said = json.dumps([list(generation.prompt), generation.salt, generation.call, choice, sampling, media])
    return "".join(string.ascii_lowercase[byte % 26] for byte in hashlib.shake_128(said.encode()).digest(it.max_tokens))


class Toy(ScriptedEngine):
    capabilities = (*ScriptedEngine.capabilities, "embed")

    def __init__(self, **card: object) -> None:
        super().__init__(_script)
        definition = json.dumps({"model": _CHARACTERS, "decoder": {"type": "Fuse"}})
        self.tokenizer = Tokenizer(Vocabulary(tokenizer_json=definition, chat_template=_TEMPLATE))
        self.card = replace(self.card, revision="first", tokenizer=self.tokenizer.digest, **card)

    async def speak(self, text: str, voice: str) -> tuple[bytes, int]:
        return hashlib.shake_128(f"{voice} {text}".encode()).digest(48), SPEAKING_RATE

    async def pool(self, passages: list[Passage], priority: int = 0) -> bytes:
        return as_bytes([byte for it in passages for byte in hashlib.shake_128(bytes(it.tokens)).digest(4)])


def main() -> None:
    gate, *arguments = sys.argv[1:]
    socket.gethostname = lambda: "host"  # services store their names
    if arguments[0] == "worker":
        from headrace_worker import main as worker

        worker.run = partial(worker.run, load=lambda _: GatedEngine(Toy(model=MODEL, vision=_VISION), Gate(Path(gate))))
        worker.load_audio = lambda *_: Toy(model=VOICE, kind="speech", voices=("low", "high"))
        worker.load_pooling = lambda *_: Toy(model=EMBEDDER, kind="embedding", pooling=PoolingConfig(dimensions=4))
    elif arguments[0] == "gateway":
        from headrace_gateway.routes import batches

        batches._seconds = lambda window: CENTURY  # beyond the limit, so that a stored batch stays open
    elif arguments[0] == "aggregator":
        from headrace_aggregator.batches import input

        input.SLICE_ROWS = 4  # so that a few rows make several parts
    headrace(arguments)


if __name__ == "__main__":
    main()
