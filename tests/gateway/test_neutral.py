"""What a new protocol or a new task can rely on: the neutral request, and the task registry."""

import base64
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from headrace.messages import Choice, Result, Sampling, Trace
from headrace.observability.tracing import Span
from headrace.registry import TASKS, Options, Task, register, text_tasks
from headrace.requests.errors import ApiError, invalid
from headrace.requests.jobs import prepare
from headrace.requests.models import Models
from headrace.requests.request import (
    ChatRequest,
    CompletionRequest,
    MediaPart,
    Message,
    OutputFormat,
    Speech,
    Tool,
    ToolChoice,
)
from headrace.requests.tasks import add_instruction
from headrace.settings.gateway import GatewaySettings
from rig.scripted import TOKENIZER, ScriptedEngine
from rig.sounds import sound_file, tone

HELLO = [Message("user", ["Hi"])]


async def prepared(request):
    text = replace(ScriptedEngine(context=64).card, unsupported=("top_k",))
    cards = [
        text,
        replace(text, model="ear", kind="transcription"),
        replace(text, model="mouth", kind="speech", voices=("low",)),
    ]

    async def published():
        return {card.model: card for card in cards}

    async def vocabulary(digest):
        return TOKENIZER.vocabulary

    async def keep(media, *_):
        return media

    models = Models(SimpleNamespace(cards=published, vocabulary=vocabulary), None)
    return await prepare(request, "tenant", GatewaySettings(), models, SimpleNamespace(keep=keep))


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("max_tokens", {"max_tokens": 10**6}),
        ("top_k", {"sampling": Sampling(max_tokens=0, top_k=3)}),
        ("logit_bias", {"logit_bias": {"x": 1}}),
        ("reasoning_effort", {"reasoning_effort": "high"}),
        ("template_variables", {"template_variables": {"tools": []}}),
        ("tool_choice", {"tools": [Tool("f")], "tool_choice": ToolChoice(["g"])}),
        ("", {"format": OutputFormat("their.name", regex="(")}),
        ("", {"messages": [Message("user", [MediaPart("image", "data:,", "their.name", "picture")])]}),
    ],
)
async def test_an_error_uses_the_clients_name_for_a_field(field, fields):
    with pytest.raises(ApiError, match=r"^their\.name") as caught:
        await prepared(ChatRequest(**{"messages": HELLO} | fields, params={field: "their.name"}))
    assert caught.value.param == "their.name"


async def test_later_stages_keep_the_id_and_the_trace():
    recording = base64.b64encode(sound_file(tone(1, 16_000), 16_000)).decode()
    messages = [Message("user", [MediaPart("audio", recording, "here", "sound")])]
    with Span(Trace("parent")):
        submission = await prepared(ChatRequest(messages=messages, speech=Speech("wav"), name="spoken"))
    [(lane, job)] = submission.jobs
    assert (lane.task, len(job.then), submission.request.trace) == ("transcription", 2, Trace("parent"))
    for stage in job.then:
        assert (stage.job.request_id, stage.job.trace) == ("spoken", submission.request.trace)


@dataclass
class EchoOptions(Options):
    times: int = 2
    note: str | None = None


def prepare_echo(builder, prompt):
    if prompt.text == "no":
        raise invalid("prompt", "that cannot be echoed")
    add_instruction(builder, prompt, EchoOptions(times=len(prompt.text)), max_tokens=5)


async def run_echo(job, context):
    text = job.text * job.options["times"]
    return Result([Choice(index=job.first_choice, task="echo", text=text, finish="stop")])


@pytest.fixture
def registered():
    before = dict(TASKS)
    yield register
    TASKS.clear()
    TASKS.update(before)


async def test_a_task_that_is_registered_late_is_served_and_listed(deployment, registered):
    registered(Task("echo", run=f"{__name__}:run_echo", prepare=f"{__name__}:prepare_echo", options=EchoOptions))
    engine = ScriptedEngine()
    deployment.aggregator()
    deployment.loading_worker(lambda _: engine, model=engine.card.model, tasks="echo")
    await deployment.worker(engine)
    client = await deployment.gateway()

    assert [it["text"] for it in (await client.ask(task="echo", prompt=["ab", "c"]))["choices"]] == ["abab", "c"]
    assert (await client.ask(expect=400, task="echo", prompt="no"))["error"]["param"] == "prompt"
    schemas = (await client.get("/openapi.json")).json()["components"]["schemas"]
    assert schemas["CompletionBody"]["properties"]["task"]["anyOf"][0] == {"enum": sorted(text_tasks())}
    assert "echo" in text_tasks()


async def test_the_default_prepare_stores_the_default_options(registered):
    registered(Task("echo", version=3, run="unresolved:run", options=EchoOptions))
    request = CompletionRequest(task="echo", prompts=["a"], sampling=Sampling(max_tokens=0, n=2))
    jobs = [(lane.version, job.first_choice, job.options) for lane, job in (await prepared(request)).jobs]
    assert jobs == [(3, 0, {"times": 2}), (3, 1, {"times": 2})]


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="already is a task 'chat'"):
        register(Task("chat", run="elsewhere:run"))
