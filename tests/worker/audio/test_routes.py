"""The audio routes, with real models."""

import base64
import json
import re
import subprocess
from itertools import pairwise

import httpx
import pytest

from headrace import Sound, recording, user
from rig.sounds import VOICE, WHISPER, sound_file, tone, words
from rig.stack import HEADRACE, MODEL, clean_environment, wait_for

SENTENCE = "The weather is very nice this morning."
QUESTION = "What is the capital of France?"
BEEP = base64.b64encode(sound_file(tone(0.2, 8_000), 8_000)).decode()
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


def spoken_question(studio) -> list:
    data = studio.openai.audio.speech.create(model="tts-1", voice="nova", input=QUESTION, response_format="wav").content
    part = {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": "wav"}}
    return [{"role": "user", "content": [part]}]


def test_a_spoken_sentence_is_transcribed_back_to_its_words(studio) -> None:
    speech = studio.openai.audio.speech.create(model="gpt-4o-mini-tts", voice="alloy", input=SENTENCE)
    headers = speech.response.headers
    assert (headers["content-type"], headers["x-sample-rate"], headers["x-channels"]) == ("audio/mpeg", "24000", "1")
    transcript = studio.openai.audio.transcriptions.create(model="whisper-1", file=("said.mp3", speech.content))
    assert words(transcript.text) == words(SENTENCE)


def test_a_spoken_question_gets_a_spoken_answer(studio) -> None:
    settings = {"model": MODEL, "temperature": 0, "max_tokens": 12}
    (choice,) = studio.openai.chat.completions.create(
        messages=spoken_question(studio),
        modalities=["text", "audio"],
        audio={"voice": "alloy", "format": "wav"},
        **settings,
    ).choices
    assert words(choice.transcribed[0]) == words(QUESTION)
    typed = studio.client.ask([{"role": "user", "content": choice.transcribed[0]}], **settings)
    assert choice.message.content == choice.message.audio.transcript == typed.text
    file = ("answer.wav", base64.b64decode(choice.message.audio.data))
    assert "paris" in words(studio.openai.audio.transcriptions.create(model=WHISPER, file=file).text)


def test_a_stream_gives_text_and_then_speech(studio) -> None:
    chunks = studio.openai.chat.completions.create(
        model=MODEL,
        **CHAT,
        max_tokens=4,
        temperature=0,
        stream=True,
        modalities=["text", "audio"],
        audio={"voice": "echo", "format": "pcm16"},
    )
    *texts, last = (chunk.choices[0] for chunk in chunks)
    audio = last.delta.model_dump()["audio"]
    assert "".join(it.delta.content for it in texts) == audio["transcript"] != ""
    assert len(base64.b64decode(audio["data"])) / 2 / 24_000 == pytest.approx(audio["duration"], abs=0.01)


def test_a_long_recording_is_transcribed_whole_in_every_format(studio) -> None:
    """The second sentence lies across the 30th second, and the third behind a long silence."""
    said = {0: SENTENCE, 29: "My brother lives in a small house near the river.", 95: QUESTION}
    samples = bytearray(99 * 48_000)
    for second, sentence in said.items():
        data = studio.client.speak(sentence, response_format="pcm").data
        samples[second * 48_000 : second * 48_000 + len(data)] = data
    file = ("long.wav", Sound(bytes(samples), "pcm", 24_000).as_file())
    create = studio.openai.audio.transcriptions.create
    whole = create(model=WHISPER, file=file, response_format="verbose_json")
    assert words(whole.text) == words(" ".join(said.values()))
    assert (whole.language, whole.duration) == ("english", 99)
    assert all(one.start < one.end <= two.start for one, two in pairwise(whole.segments))
    assert 85 < whole.segments[-1].start < 96 < whole.segments[-1].end <= 99

    file = ("short.wav", studio.client.speak(SENTENCE).data)
    text, srt, vtt = (create(model=WHISPER, file=file, response_format=it) for it in ("text", "srt", "vtt"))
    assert re.fullmatch(rf"1\n00:00:00,\d00 --> 00:00:0\d,\d{{3}}\n{re.escape(text)}\n", srt)
    assert vtt == "WEBVTT\n\n" + re.sub(r"(\d),(\d)", r"\1.\2", srt[2:])


def test_silence_has_no_words(studio) -> None:
    transcript = studio.client.transcribe(Sound.from_samples([0.0] * 8_000, 8_000))
    assert (transcript.text, transcript.segments, transcript.duration) == ("", (), 1)


def test_the_client_takes_and_returns_files_bytes_and_samples(studio, tmp_path) -> None:
    sound = studio.client.speak(SENTENCE, voice=VOICE)
    assert studio.client.speak(SENTENCE) == sound
    sound.save(tmp_path / "said.wav")
    for source in (tmp_path / "said.wav", Sound.from_samples(sound.samples, sound.sample_rate)):
        assert words(studio.client.transcribe(source, language="en-GB", temperature=0).text) == words(SENTENCE)
    answer = studio.client.ask(
        [user(recording(sound.data), "Say hi.")], max_tokens=3, temperature=0, modalities=["text", "audio"]
    )
    assert answer.sound.sample_rate == 24_000 and 0.5 < max(map(abs, answer.sound.samples)) <= 1


def test_a_named_upload_attaches_to_its_request_and_another_file_conflicts(studio) -> None:
    def post(seconds: float) -> httpx.Response:
        files = {"file": sound_file(0 * tone(seconds, 8_000), 8_000)}
        return httpx.post(f"{studio.url}/v1/audio/transcriptions", files=files, headers={"Idempotency-Key": "memo"})

    assert [post(seconds).status_code for seconds in (1, 1, 2)] == [200, 200, 409]


def test_a_batch_takes_both_audio_routes(studio) -> None:
    rows = {
        "/v1/audio/transcriptions": {"file": base64.b64encode(studio.client.speak(SENTENCE).data).decode()},
        "/v1/audio/speech": {"input": SENTENCE, "response_format": "wav"},
    }
    lines = "".join(json.dumps({"custom_id": url, "url": url, "body": body}) + "\n" for url, body in rows.items())
    file = studio.openai.files.create(file=("rows.jsonl", lines.encode()), purpose="batch")
    id = studio.openai.batches.create(input_file_id=file.id, endpoint="/v1/audio/speech", completion_window="24h").id
    output = wait_for(lambda: studio.openai.batches.retrieve(id).output_file_id, "the batch", every=0.1)
    heard, said = (
        json.loads(it)["response"]["body"]["choices"][0] for it in studio.openai.files.content(output).iter_lines()
    )
    assert words(heard["text"]) == words(SENTENCE)
    assert said["audio"]["data"] == rows["/v1/audio/transcriptions"]["file"]


def test_run_transcribes_a_column_of_files(studio, tmp_path) -> None:
    studio.client.speak(SENTENCE, response_format="flac").save(tmp_path / "one.flac")
    (tmp_path / "calls.csv").write_text("id,file\n1,one.flac\n2,gone.wav\n")
    flags = ["-o", "out.jsonl", "--url", studio.url, "--audio", "file", "--task", "transcription"]
    ran = subprocess.run(
        [*HEADRACE, "run", "calls.csv", *flags], cwd=tmp_path, env=clean_environment(), capture_output=True
    )
    assert (tmp_path / "out.jsonl").exists(), ran.stderr
    one, two = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert words(one["answer"]) == words(SENTENCE)
    assert "there is no file gone.wav" in two["error"]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("audio/transcriptions", {"file": "AAAA"}, "file: the file is damaged"),
        ("audio/transcriptions", {"file": "recordings/call.wav"}, "reads no local path"),
        ("audio/transcriptions", {"file": "http://127.0.0.1:{port}/health"}, "--media-hosts"),
        ("audio/transcriptions", {"file": BEEP, "language": "klingon"}, "knows only"),
        ("audio/transcriptions", {"file": BEEP, "model": MODEL}, "is a text model"),
        ("audio/transcriptions", {"file": BEEP, "timestamp_granularities": ["word"]}, "not supported with word"),
        ("audio/speech", {"input": " ... "}, "nothing to say"),
        ("audio/speech", {"input": "Hi", "voice": "bob"}, f"the voices are {VOICE}"),
        ("audio/speech", {"input": "Hi", "speed": 9}, "speed is 9"),
        ("audio/speech", {"input": "Hi", "instructions": "Whisper."}, "instructions is not supported"),
        ("chat/completions", CHAT | {"model": WHISPER}, "answers at /v1/audio/transcriptions"),
        ("chat/completions", CHAT | {"audio": {"voice": "alloy"}}, "needs .*modalities"),
        ("chat/completions", {"messages": [user(recording(b"noise"))]}, r"content\[0\]: the file is damaged"),
    ],
)
def test_a_refusal_names_the_cause(studio, route: str, body: dict, cause: str) -> None:
    content = json.dumps(body).replace("{port}", studio.url.rpartition(":")[2])
    reply = httpx.post(f"{studio.url}/v1/{route}", content=content, verify=False)
    assert reply.status_code == 400
    assert re.search(cause, reply.json()["error"]["message"])
