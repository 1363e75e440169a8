"""The context and its replay, through `try_task`, as a user would test a task."""

import asyncio
import random
import threading
from itertools import count

import pytest
from pydantic import BaseModel

import headrace
from headrace import CallFailed, TaskError, try_task
from headrace.tasks import replay


class Verdict(BaseModel):
    good: bool


def upper(body):
    return (body.get("prompt") or body["messages"][-1]["content"]).upper()


def tried(function, input="x", **options):
    return try_task(headrace.task("tried")(function), input, **{"reply": upper} | options)


@pytest.mark.parametrize("crashes", [False, True])
def test_every_kind_of_call(crashes):
    keys = []

    def save(key, text) -> Verdict:
        keys.append(key)
        return {"good": text == "B"}

    async def everything(words: list[str], context) -> dict:
        async def branch(word):
            return await context.complete(await context.chat(word, max_tokens=5) + "c")

        await context.progress("begun")
        async with asyncio.TaskGroup() as group:
            branches = [group.create_task(branch(word)) for word in words]
        await context.send("So: ")
        return {
            "branches": [it.result() for it in branches],
            "streamed": await context.chat([{"role": "user", "content": "d"}], stream=True),
            "verdict": (await context.chat("?", schema=Verdict)).good,
            "json": await context.chat("?", schema={"type": "object"}),
            "label": await context.chat("yes", choices=["YES", "NO"]),
            "vectors": await context.embed(words),
            "best": [it.index for it in await context.rerank("q", ["a", "ccc", "bb"], top_n=2)],
            "saved": (await context.step(save, "B")).good,
        }

    trial = tried(
        everything,
        ["a", "bb"],
        reply=lambda body: Verdict(good=True) if "guided_json" in body else upper(body),
        embed=lambda text: [len(text), 0.5],
        rerank=lambda query, document: len(document),
        crashes=crashes,
    )
    assert trial.output == {
        **{"branches": ["AC", "BBC"], "streamed": "D", "verdict": True, "json": {"good": True}, "label": "YES"},
        **{"vectors": [[1, 0.5], [2, 0.5]], "best": [1, 2], "saved": True},
    }
    assert (trial.text, trial.progress) == ("So: D", ["begun"])
    assert trial.requests[0] == {"max_tokens": 5, "messages": [{"role": "user", "content": "a"}]}
    assert (trial.crashes, len(keys), len(set(keys))) == ((13, 2, 1) if crashes else (0, 1, 1))


async def test_it_works_inside_a_running_event_loop():
    async def shout(text, context):
        return await context.chat(text)

    assert tried(shout, crashes=True).output == "X"


def test_a_replay_that_makes_another_call_fails_and_cannot_be_caught():
    async def lucky(_, context):
        await context.chat("first")
        try:
            await context.chat(f"number {random.random()}")
        except BaseException:
            return "caught"

    with pytest.raises(TaskError, match=r"call 1 is now context\.chat, but the journal holds one with other arguments"):
        tried(lucky, crashes=True)


def test_a_mismatch_names_both_calls():
    lives = count()

    def fetch(key):
        return 1

    async def changing(_, context):
        await (context.step(fetch) if next(lives) < 2 else context.embed(["a"]))
        await context.chat("last")

    with pytest.raises(TaskError, match=r"call 0 is now context\.embed, but the journal holds the step fetch"):
        tried(changing, crashes=True)


@pytest.mark.parametrize("goes_on", [False, True])
def test_crashes_find_a_task_that_depends_on_which_call_ends_first(goes_on):
    async def racing(_, context):
        order = []

        async def branch(word):
            order.append(await context.chat(word))

        await asyncio.gather(*map(branch, "abc"))
        return await context.chat("".join(order)) if goes_on else order

    with pytest.raises(TaskError, match="cannot be replayed" if goes_on else "but its replay gave"):
        tried(racing, crashes=True)


def test_what_a_step_starts_does_not_renumber_later_calls():
    async def busy(key):
        await asyncio.gather(asyncio.sleep(0), asyncio.sleep(0))

    async def after(_, context):
        await context.step(busy)
        return await asyncio.gather(context.chat("a"), context.chat("b"))

    assert tried(after, crashes=True).output == ["A", "B"]


def test_a_step_is_retried_with_one_key_and_others_have_their_own():
    keys = []

    def flaky(key):
        keys.append(key)
        if len(keys) < 3:
            raise ConnectionError
        return len(keys)

    async def twice(_, context):
        return [await context.step(flaky, pause=0), await context.step(flaky)]

    assert tried(twice).output == [3, 4]
    assert keys[0] == keys[1] == keys[2] != keys[3]


def raising(key):
    raise OSError("no route")


def refusing(key):
    raise TaskError("no such customer")


def not_a_number(key) -> float:
    return float("nan")


def blocking(key):
    threading.Event().wait(5)


async def endless(key):
    await asyncio.Future()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (raising, "the step raising failed on try 2 of 2: OSError: no route"),
        (refusing, "no such customer"),
        (blocking, "the step blocking failed on try 2 of 2: it took more than 0.01 s"),
        (endless, "the step endless failed on try 2 of 2: it took more than 0.01 s"),
        (lambda key: next(iter([])), "the step <lambda> failed on try 2 of 2: RuntimeError: it raised StopIteration"),
        (not_a_number, "the result of the step not_a_number cannot be stored: at $, Input should be a valid number"),
        (lambda key: object(), "the result of the step <lambda> cannot be stored: Unable to serialize unknown type"),
        (lambda key: "x" * (8 << 20), "the result of the step <lambda> cannot be stored: it has 8,388,610 bytes"),
    ],
)
def test_a_failed_step_is_journalled_and_can_be_caught(step, message):
    async def catching(_, context):
        try:
            await context.step(step, retries=1, timeout=0.01 if step in (blocking, endless) else 60, pause=0)
        except CallFailed as error:
            return await context.chat(str(error))

    assert tried(catching, crashes=True).output.startswith(message.upper())


async def in_a_step(_, context):
    await context.step(lambda key: context.chat("a"), retries=0)


async def with_a_socket(_, context):
    await context.step(raising, threading.Lock())


async def wrong_output(_, context) -> Verdict:
    return {"good": "perhaps"}


async def wrong_input(verdict: Verdict, context):
    pass


async def wrong_reply(_, context):
    await context.chat("{}", schema=Verdict)


async def in_a_group(_, context):
    async with asyncio.TaskGroup() as group:
        group.create_task(context.step(refusing))


async def one_choice(_, context):
    await context.chat("?", choices="yes")


async def sending_a_number(_, context):
    await context.send(5)


async def for_ever(_, context):
    while True:
        await context.progress(None)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (in_a_step, "chat was called inside a step"),
        (with_a_socket, "the arguments of the step raising cannot be stored"),
        (wrong_output, r"the output of the tried task does not fit its type: at \$\.good"),
        (wrong_input, r"the input does not fit the tried task: at \$, Input should be an object"),
        (wrong_reply, r"the reply to context\.chat does not fit its schema: at \$\.good, Field required"),
        (one_choice, "must be a list of strings"),
        (sending_a_number, r"the arguments of context\.send cannot be stored: at \$, Input should be a valid string"),
        (in_a_group, "^no such customer$"),
        (for_ever, "more than the limit of 50 calls"),
    ],
)
def test_mistakes_are_named(function, message, monkeypatch):
    monkeypatch.setattr(replay, "MAX_CALLS", 50)
    with pytest.raises(TaskError, match=message):
        tried(function)


@pytest.mark.parametrize(
    ("name", "version", "function", "message"),
    [
        ("two words", 1, wrong_input, "must be a letter and up to 63"),
        (wrong_input, 1, wrong_input, "must be a letter and up to 63"),
        ("chat", 1, wrong_input, "Headrace's own"),
        ("custom", 1, wrong_input, "Headrace's own"),
        ("fine", "2", wrong_input, "a whole number from 1"),
        ("fine", 1, raising, "must be an `async def` with two parameters"),
        ("fine", 1, endless, "must be an `async def` with two parameters"),
    ],
)
def test_a_bad_definition_is_refused(name, version, function, message):
    with pytest.raises((ValueError, TypeError), match=message):
        headrace.task(name, version)(function)


def test_an_option_that_would_be_ignored_is_refused():
    async def polite(_, context):
        await context.chat("Hi", system="Be brief.")

    with pytest.raises(TypeError, match=r"context\.chat takes no 'system'; its options are schema, "):
        tried(polite)
