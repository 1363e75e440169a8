"""The real model gives the same bytes through kills as it does undisturbed."""

from typing import Any

import pytest

from headrace import Answer
from rig.deployment import ENDLESS_LEASE, Deployment, Worker, read
from rig.formats import FORMATS
from rig.gate import Token
from rig.stack import MODEL, wait_for

STORY = "Once upon a time, in a village by the sea,"
QUESTION = "Why is the sky blue? Explain first.\nA. Scattering\nB. Reflection\nC. Ozone\nD. Dust\nAnswer:"
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "minLength": 24, "maxLength": 40} for name in ("title", "place", "plot")},
    "required": ["title", "place", "plot"],
    "additionalProperties": False,
}
LONG = {"task": "completion", "max_tokens": 28, "ignore_eos": True}
CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "greedy": (STORY, LONG | {"temperature": 0}),
    "sampled": (STORY, LONG | {"temperature": 1, "top_p": 0.9, "extra": {"logprobs": 2}}),
    "several": (STORY, LONG | {"n": 3}),
    "penalties": ("la la la la", LONG | {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.3}),
    # The first two kills fall inside a stop string, whose start is held back and is in no entry's text.
    "stop": ("a b c d e f g h", LONG | {"temperature": 0, "stop": [" l m n o!", " t u v w x y z"]}),
    "split characters": ("日本の首都は東京です。日本の", LONG | {"temperature": 0}),
    "json": (
        [{"role": "user", "content": "Invent a story, as JSON."}],
        {"max_tokens": 160, "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
    ),
    "vote": (QUESTION, {"task": "mmlu", "max_tokens": 28, "temperature": 1.2, "ignore_eos": True}),
    "refinement": ("Describe a water mill.", {"task": "infobench", "max_tokens": 28, "ignore_eos": True}),
}
# Where each worker is killed: the call, and its tokens so far.
KILLS = [(0, 5), (0, 17), (1, 17)]


def submit_all(deployment: Deployment) -> dict[str, str]:
    return {
        name: deployment.client.submit(prompt, model=MODEL, seed=seed, **options)
        for seed, (name, (prompt, options)) in enumerate(CASES.items())
    }


def tokens_in(journals: dict[str, Any]) -> set[Token]:
    entries = [(seed, entry) for seed, name in enumerate(CASES) for entry in journals.get(name, [])]
    return {
        Token(seed, it.call, it.choice, *place) for seed, it in entries for place in enumerate(it.tokens, it.position)
    }


def substance(answer: Answer) -> Any:
    return answer.status, [choice.raw for choice in answer.choices], answer.usage


def test_three_kills_change_no_byte_and_repeat_no_journalled_token(deployment: Deployment) -> None:
    def start(call: int, position: int) -> Worker:
        worker = deployment.worker(0, model=MODEL, kv_cache_mb=128, lease_seconds=ENDLESS_LEASE)
        worker.gate.hold(position, call)
        return worker.ready()

    def at_rest() -> dict[str, Any] | None:
        """The journals, once every unfinished job stands at the gate and has its tokens stored."""
        member = deployment.member(worker)
        states = {name: deployment.state(request) for name, request in requests.items()}
        unfinished = {name: state.journals.get(0, []) for name, state in states.items() if not state.answer}
        held = member and member.figures.get("held") == len(unfinished)
        # A vote's later calls have the seed 0, as the first case has.
        passed = {it for it in worker.gate.passed() if list(CASES)[it.seed] in unfinished and (it.seed or not it.call)}
        return unfinished if held and passed <= tokens_in(unfinished) else None

    requests: dict[str, str] = {}
    journalled: set[Token] = set()
    made: set[Token] = set()
    caught = []
    for call, position in KILLS:
        worker = start(call, position)
        requests = requests or submit_all(deployment)
        journals = wait_for(at_rest, "every job to reach the gate", seconds=300, every=0.2)
        worker.kill()
        deployment.end_leases()
        assert journalled.isdisjoint(worker.gate.passed())
        made.update(worker.gate.passed())
        caught.append({name: entries[-1] for name, entries in journals.items() if entries})
        journalled |= tokens_in(journals)
        assert journalled & set(worker.gate.passed())

    assert set(caught[1]) == set(CASES)  # each was killed halfway
    assert caught[0]["stop"].texts[-1] == caught[1]["stop"].texts[-1] == ""
    assert caught[2]["refinement"].call == 1

    worker = start(1000, 0)
    disturbed = {name: deployment.client.wait(request, 300) for name, request in requests.items()}
    resumed = worker.gate.passed()
    assert journalled.isdisjoint(resumed)
    calm = {name: deployment.client.wait(request, 300) for name, request in submit_all(deployment).items()}

    # Votes and refinements can hide their tokens from the answer, so those are compared too. A vote that is decided
    # does not read the last token of its other samples.
    differing = made.union(resumed) ^ set(worker.gate.passed()[len(resumed) :])
    assert [token for token in differing if token.position != 27] == []
    for name, answer in calm.items():
        assert answer.status == "completed"
        assert substance(disturbed[name]) == substance(answer), name
    assert calm["stop"].choices[0].finish_reason == calm["json"].choices[0].finish_reason == "stop"
    assert read(deployment.client.stream(requests["stop"])) == calm["stop"].text


@pytest.mark.parametrize("name", ["GGUF Q4_K_M", "FP8 by block", "AWQ", "GPTQ", "LoRA"])
def test_a_kill_changes_no_byte_in_any_format(deployment: Deployment, loaded, cache_dir, tmp_path, name) -> None:
    model = str(FORMATS[name](tmp_path)[0])
    with loaded(model):  # its inspection is now in the cache, so no worker has to import transformers
        pass
    options = LONG | {"model": model, "seed": 1, "temperature": 1, "extra": {"logprobs": 2}}
    settings = {"model": model, "kv_cache_mb": 4, "lease_seconds": ENDLESS_LEASE, "cache_dir": cache_dir}
    worker = deployment.worker(9, **settings).ready()
    request = deployment.client.submit(STORY, **options)
    wait_for(lambda: sum(len(it.tokens) for it in deployment.state(request).journals.get(0, [])) == 9, "nine tokens")
    worker.kill()
    deployment.end_leases()
    worker = deployment.worker(1000, **settings).ready()
    disturbed = deployment.wait(request)
    assert disturbed.status == "completed" and min(it.position for it in worker.gate.passed()) == 9
    assert substance(disturbed) == substance(deployment.wait(deployment.client.submit(STORY, **options)))
