"""With several workers, each turn of a conversation finds the one before it in a prefix cache."""

import os
import random
import string
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from rig.stack import PATIENCE

CONVERSATIONS, TURNS = 20, 8


@pytest.fixture(scope="module")
def workers(fleet):
    """They have fewer places than there are conversations, so a turn can find its worker full."""
    started = [fleet.worker(name, batch_max_size=4) for name in "abc"]
    fleet.await_ready(*started)
    return started


class Conversation:
    """Counts the prompt tokens that the turn before had too, and how many of those came from a cache."""

    def __init__(self, fleet, seed):
        self.fleet, self.noise = fleet, random.Random(seed)
        self.messages, self.prompt, self.workers = [], [], []
        self.reusable = self.cached = 0

    def turn(self, http):
        self.messages.append({"role": "user", "content": "".join(self.noise.choices(string.ascii_lowercase, k=20))})
        body = {"model": self.fleet.model, "messages": self.messages}
        prompt = http.post("/tokenize", json=body).json()["tokens"]
        reply = http.post("/v1/chat/completions", json=body | {"max_tokens": 24, "ignore_eos": True}).json()
        shared = len(os.path.commonprefix([self.prompt, prompt]))  # noqa: RUF071
        self.reusable += shared
        self.cached += min(shared, reply["usage"]["prompt_tokens_details"]["cached_tokens"])
        self.prompt = prompt
        self.messages.append({"role": "assistant", "content": "Yes."})  # a random model's bytes are no text
        events = http.get(f"/v1/requests/{reply['id']}/timeline").json()["events"]
        self.workers += [it["worker"] for it in events if it["kind"] == "started"]


@pytest.fixture
def http(fleet):
    with httpx.Client(base_url=fleet.gateway.url, timeout=PATIENCE, trust_env=False) as client:
        yield client


def test_nine_tenths_of_the_reusable_tokens_are_cached_and_all_workers_work(fleet, workers, http):
    conversations = [Conversation(fleet, seed) for seed in range(CONVERSATIONS)]
    with ThreadPoolExecutor(CONVERSATIONS) as threads:
        list(threads.map(lambda it: [it.turn(http) for _ in range(TURNS)], conversations))

    share = sum(it.cached for it in conversations) / sum(it.reusable for it in conversations)
    turns = [sum(it.workers.count(worker.name) for it in conversations) for worker in workers]
    print(f"{share:.1%} of the reusable tokens were cached; turns by worker: {turns}")
    assert share >= 0.9
    assert min(turns) > 0


def test_another_worker_answers_while_the_holder_is_frozen(fleet, workers, http):
    """No lease ends here, so only the end of the wait can explain the answer."""
    conversation = Conversation(fleet, "frozen")
    conversation.turn(http)
    [holder] = [worker for worker in workers if worker.name == conversation.workers[0]]
    holder.freeze()
    try:
        conversation.turn(http)
    finally:
        holder.thaw()
    assert conversation.workers[1] != holder.name
