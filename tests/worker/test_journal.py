"""A job that is run again from any part of its journal gives the same result, and repeats no stored token."""

import asyncio
from itertools import count

import pytest

from headrace.broker import Unavailable
from headrace.messages import Chunk, Entry, Result
from headrace_worker.jobs import run_job
from headrace_worker.journal import Journal, JournalWriter
from rig.scripted import ScriptedEngine, answered, babble, job, journal_of, saying

QUESTION = "Which is a fruit?\nA. stone\nB. apple\nC. chair\nD. cloud\nAnswer:"
FIXED = QUESTION.replace("cloud", "cloud, or both A and B")  # its options cannot be turned round
TEN = "Which is largest?\nOptions:\n" + "\n".join(f"{n}. {'x' * n}" for n in range(1, 11)) + "\nAnswer:"
LOOP = "The wheel turns and the water falls. " * 9
VOTES = [
    "B. apple, as it grows on a tree",
    "A.",
    "B. apple, of course",
    "C. chair " * 5,
    "B. apple, which can be eaten",
]
VAGUE = ["That is hard to say, really", "A. stone", "Who could know such a thing", "Hmm", "D. cloud " * 5]

CASES = {
    "completion": ("completion", job(n=3, max_tokens=7, logprobs=1, prompt_logprobs=True), saying(["ab", "", "c" * 9])),
    "no-tokens": ("completion", job(n=2, max_tokens=0, prompt_logprobs=True), babble),
    "vote": ("mmlu", job(FIXED, n=5, max_tokens=50), saying(VOTES)),
    "rotations": ("mmlu", job(QUESTION, n=5, max_tokens=50), saying(["B.", "A. stone"], "Hmm", "A", "C.", "apple")),
    "forced-choice": ("mmlu", job(FIXED, n=5, max_tokens=50), saying(VAGUE, "B", "C", "B")),
    "score": ("mmlu", job(TEN, options={"method": "score"}), saying("10")),
    "confidence": (
        "chat",
        job(options={"labels": ["no", "not yet", "yes"]}, forced=tuple(map(tuple, (b"no", b"not yet", b"yes")))),
        saying("not yet"),
    ),
    "rewrite": ("infobench", job("Use no commas.", max_tokens=30), saying("Old, slow.", "Grey, tall.", "Just old.")),
    "redraw": ("infobench", job(max_tokens=300), saying(LOOP, "A second draft, sound.", "A refined text, better.")),
}


def tokens_in(entries: list[Entry]) -> list[tuple[int, int, int]]:
    return [(it.call, it.choice, it.position + at) for it in entries for at in range(len(it.texts))]


async def check_resumption(case: str, past: list[Entry], calm: Result, shuffle: int | None) -> list[Entry]:
    task, it, script = CASES[case]
    engine = ScriptedEngine(script, shuffle=shuffle)
    write = await answered(it, task, engine, past, stream_interval=2)
    assert write.end == calm
    assert not set(engine.generated) & set(tokens_in(past))
    lengths: dict[tuple[int, int], tuple[int, int]] = {}
    for entry in past + write.entries:
        assert (entry.position, entry.offset) == lengths.get((entry.call, entry.choice), (0, 0))
        lengths[entry.call, entry.choice] = entry.position + len(entry.tokens), entry.offset + len(entry.text)
    return past + write.entries


async def calm_result(case: str) -> Result:
    task, it, script = CASES[case]
    result = (await answered(it, task, ScriptedEngine(script))).end
    assert isinstance(result, Result), result
    return result


@pytest.mark.parametrize("shuffle", [None, 1, 2])
@pytest.mark.parametrize("case", CASES)
async def test_two_crashes_after_any_entries(case, shuffle):
    calm = await calm_result(case)
    whole = await check_resumption(case, [], calm, shuffle)
    assert len(whole) >= 2
    for first in range(len(whole) + 1):
        continued = await check_resumption(case, whole[:first], calm, first)
        for second in range(first + 1, len(continued) + 1):
            await check_resumption(case, continued[:second], calm, second)


@pytest.mark.parametrize("case", CASES)
async def test_a_handback_after_any_step(case):
    calm, (task, it, script) = await calm_result(case), CASES[case]
    for steps in count():
        engine = ScriptedEngine(script, manual=True, shuffle=steps)
        journal = journal_of(it, task, engine, stream_interval=3)
        running = asyncio.create_task(run_job(journal, engine, "off"))
        for _ in range(steps):
            await asyncio.sleep(0)
            engine.step()
        await asyncio.sleep(0)
        if running.done():
            break
        running.cancel()
        journal.seal()
        await check_resumption(case, journal.unwritten().entries, calm, None)
    assert steps > 0


@pytest.mark.parametrize("case", ["rotations", "forced-choice", "redraw", "rewrite"])
async def test_all_that_led_to_a_call_is_stored_before_it(case):
    """So an engine that cannot repeat itself never finds a stored call that its own earlier tokens would not make."""
    task, it, script = CASES[case]
    entries = (await answered(it, task, ScriptedEngine(script, shuffle=3))).entries
    later = {entry.call for entry in entries} - {0}
    assert len(later) >= 2
    for call in later:
        engine = ScriptedEngine(script)
        await answered(it, task, engine, entries[: [entry.call for entry in entries].index(call)])
        assert engine.generations[0].call == call


@pytest.mark.parametrize(
    ("task", "more", "sizes"),
    [
        ("completion", {"stream_interval": 8}, [8, 8, 4]),
        ("completion", {"streamed": False, "unread_chunks": 16}, [1, 16, 3]),
        ("infobench", {"stream_interval": 8, "unread_chunks": 16}, [1, 16, 3]),
        ("infobench", {"alone": True}, [1] * 20),
    ],
    ids=["streamed", "unread", "hidden", "suspect"],
)
async def test_tokens_to_an_entry(task, more, sizes):
    write = await answered(job(max_tokens=20, options={"refine": False}), task, ScriptedEngine(), **more)
    assert [len(entry.tokens) for entry in write.entries] == sizes


async def test_a_job_that_nobody_streams_stores_progress_at_once_under_a_new_lease():
    it = job(max_tokens=20)
    past = (await answered(it, "completion", ScriptedEngine())).entries[:3]
    write = await answered(it, "completion", ScriptedEngine(), past, streamed=False, unread_chunks=99)
    assert [len(entry.tokens) for entry in write.entries] == [1, 16]


async def test_chunks_of_any_size_are_stored_in_whole_stream_intervals():
    it = job(max_tokens=50, logprobs=0)
    *entries, last = (await answered(it, "completion", ScriptedEngine(shuffle=1), stream_interval=2)).entries
    assert {(len(it.tokens) % 2, len(it.logprobs) % 2, it.interval) for it in entries} == {(0, 0, 2)}
    assert last.position + len(last.tokens) == 50


async def test_another_revision_never_continues_visible_text():
    begun = (await answered(job(), "completion", ScriptedEngine())).entries[:3]
    engine = ScriptedEngine(revision="r2")
    write = await answered(job(), "completion", engine, begun)
    assert "begun by completion version 1 on revision r1" in write.end
    assert (write.entries, engine.generations) == ([], [])


async def test_another_revision_starts_hidden_work_again_and_can_itself_be_continued():
    it = job(max_tokens=50, options={"refine": False})
    old, new = saying("The first revision's words, all of them."), saying("Other words, from the second revision.")
    journal = (await answered(it, "infobench", ScriptedEngine(old))).entries[:1]
    journal += (await answered(it, "infobench", ScriptedEngine(new, revision="r2"), journal)).entries[:2]
    engine = ScriptedEngine(new, revision="r2")
    write = await answered(it, "infobench", engine, journal)
    assert (write.end.choices[0].text, engine.generated[0]) == ("Other words, from the second revision.", (0, 0, 6))


async def test_the_writer_sends_all_journals_together_and_repeats_what_was_not_confirmed():
    sent, over = [], []

    class Flaky:
        async def write(self, worker, writes):
            sent.append([(write.start, "".join(entry.text for entry in write.entries)) for write in writes])
            if len(sent) == 1:
                raise Unavailable
            return [True, False][: len(writes)]

    writer = JournalWriter(Flaky(), "w", over.append, lambda: None)
    kept, fenced = (Journal(journal_of(job(text), "chat", None).lease, "", 1, writer.due) for text in "ab")
    kept.add(0, Chunk(tokens=[1], texts=["a"]), visible=True)
    fenced.add(0, Chunk(tokens=[1], texts=["x"]), visible=True)
    with pytest.raises(Unavailable):
        await writer.write()
    for text in "bc":
        kept.add(0, Chunk(tokens=[1], texts=[text]), visible=True)
        await writer.write()
    assert sent == [[(0, "a"), (0, "x")], [(0, "ab"), (0, "x")], [(2, "c")]]
    assert over == [fenced.lease]


async def test_a_replay_that_asks_for_something_else_is_not_given_the_stored_tokens():
    begun = (await answered(job("Hello"), "completion", ScriptedEngine())).entries[:3]
    write = await answered(job("Goodbye"), "completion", engine := ScriptedEngine(), begun)
    assert "the completion task cannot be replayed: its call 0 is now a generation" in write.end
    assert (write.entries, engine.generations) == ([], [])
