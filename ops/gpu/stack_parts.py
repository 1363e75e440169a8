"""The parts of gpu_check.py that run the whole stack."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from device_parts import OUTPUT, PROMPT, USERS, table
from subject import ON_GPU

from rig.stack import redis_program, wait_for

_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
KINDS = {
    "plain": {},
    "top-k, top-p and min-p": {"top_k": 20, "top_p": 0.95, "min_p": 0.01},
    "top-p alone": {"top_p": 0.9},
    "penalties and a bias": {"frequency_penalty": 0.2, "repetition_penalty": 1.1, "logit_bias": {"5": -3}},
    "logprobs": {"logprobs": 5},
    "a JSON schema": {"guided_json": _SCHEMA, "ignore_eos": False},
}


class Deployment:
    def __init__(self, stack, name):
        if not redis_program():
            print("There is no redis-server on PATH, and fakeredis makes the stack much slower.")
        self._name, self._redis = name, stack.redis() if redis_program() else stack.fake_redis()
        stack.common["lease_seconds"] = 4
        stack.aggregator()
        self._gateway = stack.gateway(model=name, no_worker_seconds=300)
        launcher = [sys.executable, str(Path(__file__).with_name("subject.py")), name]
        self._worker = stack.worker(launcher=launcher, model=name, tasks="completion", batch_max_size=max(USERS))
        self._gateway.ready()
        self._worker.ready()

    def rates(self, engine_alone):
        def rate(users, kind):
            prompts = [random.choices(range(1, 300), k=PROMPT) for _ in range(2 * users)]
            start = time.perf_counter()
            with ThreadPoolExecutor(users) as clients:
                replies = list(clients.map(lambda prompt: self._ask(prompt, OUTPUT, **kind), prompts))
            seconds = time.perf_counter() - start
            return sum(json.loads(reply)["usage"]["completion_tokens"] for reply in replies) / seconds

        for kind in KINDS.values():  # each compiles its kernels once
            self._ask([1], 2, **kind)
        rows = {name: [rate(users, kind) for users in USERS] for name, kind in KINDS.items()}
        rows = ({"the engine alone": engine_alone} if engine_alone else {}) | rows
        print(f"Output tokens a second for so many users, {PROMPT} in and {OUTPUT} out, and the share of plain.\n")
        cells = {
            name: [f"{it:,.0f} ({it / plain:.0%})" for it, plain in zip(row, rows["plain"], strict=True)]
            for name, row in rows.items()
        }
        table(list(map(str, USERS)), cells)

    def same_bytes(self):
        """Each kind of request is answered alone, and then again beside the others, while its worker is killed."""
        kinds, length = (list(KINDS.values()), 256) if ON_GPU else ([{}, KINDS["a JSON schema"]], 24)

        def answer(seed):
            prompt = random.Random(seed).choices(range(1, 300), k=PROMPT + 7 * seed)
            return json.loads(self._ask(prompt, length, seed=seed, **{"logprobs": 1} | kinds[seed]))["choices"]

        alone = list(map(answer, range(len(kinds))))
        with ThreadPoolExecutor(len(kinds)) as clients, self._redis.client() as redis:
            again = clients.map(answer, range(len(kinds)))
            wait_for(lambda: len(redis.keys("*:journal:*")) == len(kinds), "every answer to begin", every=0.01)
            self._worker.restart().ready()
            equal = sum(first == second for first, second in zip(alone, again, strict=True))
        continued = self._worker.output.count("continuing job")
        print(f"{equal} of {len(kinds)} answers have the same text and logprobs; {continued} went on from a journal.")
        assert equal == len(kinds) and continued, "they should all be the same, and some should have been cut short"

    def _ask(self, prompt, tokens, **fields):
        body = {"model": self._name, "prompt": prompt, "max_tokens": tokens, "temperature": 0.7, "ignore_eos": True}
        request = Request(f"{self._gateway.url}/v1/completions", json.dumps(body | fields).encode())
        request.add_header("Content-Type", "application/json")
        try:
            with _OPENER.open(request, timeout=300) as reply:
                return reply.read()
        except HTTPError as error:
            raise RuntimeError(f"the gateway answered {error.code}: {error.read().decode()}") from None


_OPENER = build_opener(ProxyHandler({}))
