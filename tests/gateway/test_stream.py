"""Streams as a pure function of what Redis says: they add up to the whole answer, and resume from any event."""

import json
from collections import defaultdict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.broker.records import Settled, State, Wrote
from headrace.messages import FORMAT, Choice, Entry, Logprob, Outline, Request, Result
from headrace.protocols.openai.reply import CompletionReply
from headrace.requests.events import ChoiceReader, End, Reasoning, Text, ToolCall
from headrace.requests.request import Echo, Shape
from headrace_gateway.answer.position import Position
from headrace_gateway.answer.stream import Gap, Stream


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


TRICKY = r'{"a": "}\\", "b": {"c": "\"</tool_call>{"}}'
TEXTS = [
    "",
    'plain "*" é\u2028 text\n',
    "<thin <tool_ <",
    "<think>\nhm\n\nso\n</think>\n\nYes.",
    f"<think>a</think>Looking.\n{call('f', TRICKY)}\n{call('g', '{}')}",
    call("f", TRICKY)[:45],
]
SHAPES = [
    Shape(chat=False, model="m"),
    Shape(chat=False, model="m", tokenizer="t", echoes=[Echo("ab", 97), Echo("cd", 99)]),
    Shape(chat=True, model="m"),
    Shape(chat=True, model="m", thinking="possible", calls="anywhere"),
    Shape(chat=True, model="m", thinking="begun", calls="instead", tokenizer="t"),
]


def spell(token):
    return chr(token), chr(token).encode()


def added(total, piece):
    """Joins deltas as OpenAI's clients do."""
    for key, value in piece.items():
        if key == "tool_calls":
            for part in value:
                calls = total.setdefault(key, [])
                calls += [{}] * (part["index"] == len(calls))
                added(calls[part["index"]], {name: it for name, it in part.items() if name != "index"})
        elif isinstance(value, dict):
            total[key] = added(total.get(key) or {}, value)
        elif key in ("index", "task") or total.get(key) is None:
            total[key] = value
        elif value is not None:
            total[key] = total[key] + value
    return total


def joined(events):
    choices, usages = defaultdict(dict), 0
    for event in events:
        if event != b"data: [DONE]\n\n":
            data = json.loads(event.partition(b"\ndata: ")[2])
            usages += "usage" in data
            for choice in data["choices"]:
                assert not choices[choice["index"]].get("finish_reason")
                added(choices[choice["index"]], choice)
    assert usages == 1
    return [choices[index] for index in sorted(choices)]


@st.composite
def histories(draw):
    """Two jobs of two choices each: the form, all that is written in order, and the answer."""
    shape = draw(st.sampled_from(SHAPES))
    outlines = [Outline("chat", 0, 2, 2), Outline("chat", 2, 2, 2)]
    request = Request(uid="u", id="i", tenant="t", created=0, outlines=outlines, edge=msgspec.to_builtins(shape))
    runs, choices, interval = {}, [], draw(st.sampled_from([1, 1, 2]))
    for index in range(4):
        text, entries, offset = draw(st.sampled_from(TEXTS)), [], 0
        scored = [Logprob(98 + index, -1.0, [])] if shape.echoes and index % 2 == 0 else []
        while not entries or offset < len(text):
            piece, position = text[offset : offset + draw(st.sampled_from([9, 1, 0, 3, 40]))], len(entries)
            entry = Entry(format=FORMAT, choice=index % 2, position=position, offset=offset, texts=[piece])
            entry.visible, entry.interval = True, interval
            entry.logprobs = [Logprob(65 + position, -0.5, [(66, -0.1)])] if shape.tokenizer else []
            entry.prompt_logprobs = [] if entries else scored
            entries.append(entry)
            offset += len(piece)
        entries[-1].finish = "stop"
        logprobs = [it for entry in entries for it in entry.logprobs]
        runs[index] = entries[:1]
        for entry in entries[1:]:
            runs[index][-1].extend(entry) if draw(st.booleans()) else runs[index].append(entry)
        choices.append(
            Choice(index=index, task="chat", text=text, finish="stop", logprobs=logprobs, prompt_logprobs=scored)
        )
    writes = []
    while runs:
        index = draw(st.sampled_from(sorted(runs)))
        writes.append(Wrote("u", index // 2, runs[index].pop(0)))
        if not runs[index]:
            del runs[index]
            if index ^ 1 not in runs:
                writes.append(Wrote("u", index // 2, Result(choices[index & 2 :][:2])))
    return CompletionReply(request, shape, spell if shape.tokenizer else None), writes, Result(choices)


def state_after(form, writes):
    state = State(form.request, "running", None, None)
    for write in writes:
        if isinstance(write.record, Entry):
            state.journals.setdefault(write.index, []).append(write.record)
        else:
            state.results[write.index] = write.record
            del state.journals[write.index]
    return state


def read(history, last, start, lost):
    """The events for a client that attaches after `start` writes, and whose gateway misses those in `lost`."""
    form, writes, answer = history
    stream = Stream(form, True, last)
    events = list(stream.events(state_after(form, writes[:start])))
    for at in range(max(start - 3, 0), len(writes)):  # notices overlap the state
        try:
            for event in () if at in lost else stream.events(writes[at]):
                events.append(event)
        except Gap:
            events += stream.events(state_after(form, writes[: at + 1]))
    return events + list(stream.events(Settled("u", "completed", answer)))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(histories(), st.data())
def test_any_cut_and_any_loss_adds_up_to_the_whole_answer(history, data):
    form, writes, answer = history
    places = st.integers(0, len(writes))
    events = read(history, None, 0, data.draw(st.sets(places)))
    seen = events[: data.draw(st.integers(1, len(events) - 1))]
    last = seen[-1].partition(b"\n")[0].removeprefix(b"id: ").decode()
    rest = read(history, last, data.draw(places), data.draw(st.sets(places)))

    whole = form.completion(answer)["choices"]
    for choice in whole:
        if message := choice.pop("message", None):
            del message["refusal"]
            choice["delta"] = message | {"content": message["content"] or ""}
    assert joined(events) == joined(seen + rest) == whole


@pytest.mark.parametrize(
    ("thinking", "calls", "text", "expected"),
    [
        ("possible", "never", TEXTS[3], ("hm\n\nso", "Yes.", [], False)),
        ("possible", "never", " a <think>b</think>", ("", " a <think>b</think>", [], False)),
        ("begun", "never", "cut </thi", ("cut </thi", "", [], False)),
        ("never", "never", call("f", "{}"), ("", call("f", "{}"), [], False)),
        ("possible", "anywhere", TEXTS[4], ("a", "Looking.", [("f", TRICKY), ("g", "{}")], True)),
        ("never", "anywhere", TEXTS[5], ("", "", [("f", TRICKY[:6])], False)),
        ("never", "instead", '{"a": "<tool_call>"}', ("", '{"a": "<tool_call>"}', [], False)),
        ("never", "instead", call("f", "{}"), ("", "", [("f", "{}")], True)),
    ],
)
def test_a_reply_is_split_into_its_parts(thinking, calls, text, expected):
    events = ChoiceReader(thinking, calls).read(text, end=End("stop"))
    reasoning, said = ("".join(it.text for it in events if isinstance(it, kind)) for kind in (Reasoning, Text))
    called = [(it.name, it.arguments) for it in events if isinstance(it, ToolCall)]
    assert (reasoning, said, called, events[-1].cause == "tool_calls") == expected


def test_offsets_leave_out_a_bos_that_the_echo_lacks():
    shape = Shape(chat=False, model="m", echoes=[Echo("ab", ord("^"))])
    request = Request(uid="u", id="i", tenant="t", created=0, outlines=[Outline("completion", 0, 1, 3)])
    a, b, c = (Logprob(ord(letter), -1.0, []) for letter in "abc")
    choice = Choice(index=0, task="completion", text="c", finish="length", logprobs=[c], prompt_logprobs=[a, b])
    [written] = CompletionReply(request, shape, spell).completion(Result([choice]))["choices"]
    assert (written["text"], written["logprobs"]["text_offset"]) == ("abc", [0, 0, 1, 2])


def test_an_id_stays_short_in_a_large_request():
    position = Position()
    ids = [position.finish(choice) for choice in range(1, 2000)] + [position.advance(0, 120, 0)]
    assert max(map(len, ids)) <= 96
    spelled = position.spell_out(b"id: " + ids[-1]).removeprefix(b"id: ").decode()
    resumed = Position.read(spelled, 2048)
    assert (resumed.of(0), resumed.has_finished(1999), resumed.has_finished(2000)) == ((120, 0), True, False)
    assert position.finish(0) == b"2000"
