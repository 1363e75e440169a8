"""A request that passes through several lanes is one request, with one outcome."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from headrace import recording, user
from headrace.messages import FORMAT, Choice, Entry, Job, Media, Outline, Result, Sampling
from headrace.tasks.errors import TaskError
from headrace_aggregator.main import unfinished
from headrace_worker.jobs import _with_transcripts
from rig.scripted import TOKENIZER
from rig.stack import PATIENCE, wait_for

SPOKEN = {"temperature": 0, "max_tokens": 4, "modalities": ["text", "audio"]}


@contextmanager
def frozen(process):
    process.freeze()
    try:
        yield
    finally:
        process.thaw()


def await_queue(studio, task: str, jobs: int) -> None:
    def queued() -> int:
        return sum(it["waiting"] + it["running"] for it in studio.client.status()["queues"] if it["task"] == task)

    wait_for(lambda: queued() == jobs, f"{jobs} jobs of {task}", every=0.05)


def test_an_answer_waits_to_be_spoken_and_keeps_its_text_if_aborted(studio) -> None:
    client = studio.client
    with frozen(studio.piper):
        kept, aborted = (client.submit([user("Hi")], **SPOKEN) for _ in range(2))
        await_queue(studio, "speech", 2)
        assert client.abort(aborted) == "aborted"
        await_queue(studio, "speech", 1)
        studio.piper.restart()
    kept, aborted = client.wait(kept, PATIENCE), client.wait(aborted, PATIENCE)
    assert (kept.status, aborted.status) == ("completed", "aborted")
    assert kept.text == aborted.text != ""
    assert kept.sound and aborted.sound is None
    assert client.status()["load"] == {}


def test_a_recording_is_aborted_before_it_is_heard(studio) -> None:
    question = [user(recording(studio.client.speak("Hello.")))]
    with frozen(studio.whisper):
        id = studio.client.submit(question, **SPOKEN)
        await_queue(studio, "transcription", 1)
        assert studio.client.abort(id) == "aborted"
        (choice,) = studio.client.wait(id, PATIENCE).choices
    assert (choice.task, choice.text, choice.finish_reason) == ("chat", "", "abort")
    assert studio.client.status()["load"] == {}


def test_a_later_stage_that_fails_is_an_error_though_the_text_is_whole() -> None:
    journal = [Entry(format=FORMAT, tokens=[1], texts=["Hi"], finish="stop", visible=True)]
    (choice,) = unfinished(Outline("chat", 0, 1, 5), journal, "no voice").choices
    assert (choice.text, choice.finish, choice.error) == ("Hi", "error", "no voice")


def test_a_transcript_moves_the_pictures_behind_it_and_takes_room_from_the_answer() -> None:
    def job(transcript: str) -> Job:
        return Job(
            first_choice=0,
            text="a GAP ##",
            tokens=TOKENIZER.encode("a  ##", add_special=False),
            media=[Media(kind="image", digest="", spans=[(3, 2)])],
            sampling=Sampling(max_tokens=15),
            options={"gaps": ["GAP"], "longest": 99},
            given=Result([Choice(index=0, task="transcription", text=transcript, finish="stop")]),
        )

    engine = SimpleNamespace(tokenizer=TOKENIZER, card=SimpleNamespace(context=20, count=len))
    filled = _with_transcripts(job("hello"), engine)
    assert TOKENIZER.decode(filled.tokens) == "a hello ##"
    assert (filled.media[0].spans, filled.sampling.max_tokens) == ([(8, 2)], 10)
    with pytest.raises(TaskError, match="maximum context length"):
        _with_transcripts(job("hello" * 4), engine)
