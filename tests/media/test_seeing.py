"""Engines with pictures, on tiny random models, against plain transformers."""

import asyncio
import io
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3ImageProcessorPil, Qwen2VLImageProcessorPil

from headrace import image, user
from headrace.media.pictures import cut, grid_of
from headrace.messages import Sampling, Tiling, VisionConfig
from headrace.protocols.openai.requests import parse
from headrace.requests.chat_template import render
from headrace.requests.media import Attachments, with_spans
from headrace.settings.gateway import GatewaySettings
from headrace_worker.engine.interface import Attachment, EngineError, Generation, Label
from headrace_worker.engine.loading.inspection import reading
from headrace_worker.engine.media import embedder
from rig.gpu import skip_checks
from rig.pictures import noise, tiny_qwen_vl, tiny_seeing_model
from rig.tokens import Tokens

GREEDY = Sampling(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
WIDE, TALL, OTHER = noise(1, (90, 30)), noise(2, (50, 70)), noise(3, (90, 30))
CHATS = [(WIDE, "What?"), ("Compare ", TALL, " and ", OTHER), ("Only text",), (OTHER, "What?")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: tiny_seeing_model(tmp_path_factory.mktemp(name), name) for name in ("idefics3", "llava")}


@pytest.fixture
def engine(loaded, models):
    with loaded(models["idefics3"]) as engine:
        yield engine


async def asking(engine, *content, detail=None, sampling=GREEDY, **fields):
    """As the gateway would."""
    parts = (image(it, detail=detail) if isinstance(it, bytes) else it for it in content)
    request, received = parse(msgspec.json.encode({"messages": [user(*parts)]})), Attachments(GatewaySettings())
    await received.receive_inserts(request, engine.card)
    tokens = engine.tokenizer.encode_chat(render(engine.tokenizer, request, received).text)
    placed = with_spans(received.all_inserts(), tokens, "messages")
    attachments = [Attachment(media, received.files[media.digest]) for media in placed]
    return Generation(tokens, sampling, attachments=attachments, **fields)


async def answers(engine, *generations):
    running = [Tokens(engine, generation) for generation in generations]
    return [[delta async for delta in deltas] for deltas in running]


def scores(deltas):
    return [(delta.token, delta.logprob.logprob) for delta in deltas]


@torch.inference_mode()
def check_against_transformers(folder, chats, generations, found, tolerance):
    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for chat, generation, deltas in zip(chats, generations, found, strict=True):
        turn = user(*({"type": "image"} if isinstance(it, bytes) else it for it in chat))
        pictures = [Image.open(io.BytesIO(it)) for it in chat if isinstance(it, bytes)]
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt")
        assert inputs.pop("input_ids")[0].tolist() == generation.prompt
        tokens, logprobs = zip(*scores(deltas), strict=True)
        seen = {name: value for name, value in inputs.items() if name.startswith("pixel")}
        logits = model(input_ids=torch.tensor([[*generation.prompt, *tokens[:-1]]]), **seen).logits[0, -len(tokens) :]
        assert np.allclose(logprobs, logits.log_softmax(-1).max(-1).values, atol=tolerance)
        assert np.allclose(logprobs, logits.log_softmax(-1)[range(len(tokens)), tokens], atol=tolerance)


@pytest.mark.parametrize(
    ("architecture", "path", "settings"),
    [
        ("idefics3", "CPU kernels", {}),
        ("idefics3", "native Triton", {"device": "cuda", "step_tokens": 128}),
        ("idefics3", "portable", {"step_tokens": 37}),
        ("idefics3", "windowed", {"engine": "windowed", "batch_allow_vision": True}),
        ("llava", "windowed", {}),
        ("llava", "windowed", {"batch_allow_vision": True}),
    ],
)
async def test_a_mixed_batch_agrees_with_transformers(
    loaded, models, monkeypatch, tmp_path, architecture, path, settings
):
    if "Triton" in path:
        pytest.importorskip("triton")
        skip_checks(monkeypatch)
    if path == "portable":
        monkeypatch.setattr(reading.media, "tower_unsupported_reason", lambda *_: "the test says so")
        monkeypatch.setattr(reading, "unsupported_reasons", lambda *_: {})
        settings = settings | {"cache_dir": tmp_path}
    with loaded(models[architecture], **settings) as engine:
        generations = [await asking(engine, *chat) for chat in CHATS]
        found, figures = await answers(engine, *generations), engine.figures()
    assert figures.get("path", figures["engine"]).startswith(path)
    if path == "windowed":
        assert figures["batches"] == (2 if settings else 4)
    check_against_transformers(models[architecture], CHATS, generations, found, 5e-3 if "CPU" in path else 1e-4)


@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
async def test_qwen_sees_without_torchvision(loaded, tmp_path, architecture):
    with loaded(tiny_qwen_vl(tmp_path, architecture)) as engine:
        generations = [await asking(engine, *chat) for chat in CHATS]
        found, vision = await answers(engine, *generations), engine.card.vision
    images = Qwen2VLImageProcessorPil.from_pretrained(tmp_path)
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    assert scores(found[0]) != scores(found[3])
    for generation, deltas in zip(generations, found, strict=True):
        pictures = [tile for it in generation.attachments for tile in embedder.tiles_of(vision, it)]
        tokens, logprobs = zip(*scores(deltas), strict=True)
        ids = torch.tensor([[*generation.prompt, *tokens[:-1]]])
        marks = (ids == vision.token).long()
        seen = {**images(pictures, return_tensors="pt"), "mm_token_type_ids": marks} if pictures else {}
        logits = model(input_ids=ids, **seen).logits[0, -len(tokens) :].detach()
        assert np.allclose(logprobs, logits.log_softmax(-1).max(-1).values, atol=1e-4)


async def test_the_bytes_do_not_depend_on_the_batch_the_threads_or_resuming(loaded, models, engine):
    generations = [await asking(engine, *chat) for chat in CHATS]
    together = [*map(scores, await answers(engine, *generations))]
    with loaded(models["idefics3"], threads=2, step_tokens=7, draft_model=str(models["idefics3"])) as other:
        for generation, expected in zip(generations, together, strict=True):
            resumed = replace(generation, so_far={0: [token for token, _ in expected[:2]]}, speculate=True)
            assert scores(*await answers(other, resumed)) == expected[2:]


async def test_pages_and_embeddings_are_shared_by_picture_and_tenant(engine):
    async def ask(picture, before="", **fields):
        generation = await asking(engine, before, picture, "What?", detail="low", **fields)
        [deltas] = await answers(engine, generation)
        return scores(deltas), deltas[0].cached_tokens, generation

    first, _, generation = await ask(WIDE)
    [(start, _)] = generation.attachments[0].media.spans
    other, cached, _ = await ask(OTHER)
    assert (cached, other != first) == (start, True)  # not a token of the picture, though its page begins alike
    assert (await ask(WIDE))[:2] == (first, len(generation.prompt) - 1)
    assert engine.figures()["media"] == {"encoded": 2, "reused": 0}  # the pages were enough
    await ask(WIDE, before="Look: ")
    assert engine.figures()["media"] == {"encoded": 2, "reused": 1}
    assert (await ask(WIDE, salt="another"))[:2] == (first, 0)
    assert engine.figures()["media"] == {"encoded": 3, "reused": 1}


async def test_a_job_with_a_picture_moves_and_nothing_is_encoded_or_computed_again(loaded, models, engine):
    generation = await asking(engine, WIDE, "What?", job="job")
    expected = scores(*await answers(engine, replace(generation, salt="another")))
    with loaded(models["idefics3"]) as target:
        departure, arrival = engine.connector.depart("job", after_prompt=True), target.connector.arrive("job")
        departure.stopping = True
        deltas, pages = Tokens(engine, generation), {}
        while not (batch := await departure.batches.get()).final:
            pages |= batch.pages
        pages |= batch.pages
        labels = msgspec.msgpack.decode(msgspec.msgpack.encode([*pages]), type=list[Label])  # as on the wire
        layers = range(target.connector.runner.layers)
        await arrival.reserve(labels, 0)
        arrival.write(labels, layers, bytes(departure.read([*pages.values()], layers)))
        moved = replace(generation, so_far={0: [(await anext(deltas)).token]})
        deltas.close()
        departure.close(resume=False)
        assert scores(*await answers(target, moved)) == expected[1:]
        figures = target.figures()
    assert (figures["media"]["encoded"], figures["computed_tokens"]) == (0, len(expected) - 1)


async def test_choices_that_outgrow_the_pages_still_get_their_answers(loaded, models, engine, monkeypatch):
    monkeypatch.setattr(embedder, "_CACHED_BYTES", 0)
    sampling = Sampling(max_tokens=150, n=3, logprobs=0, ignore_eos=True)
    generations = [await asking(engine, noise(it), "What?", sampling=sampling) for it in range(5)]
    with loaded(models["idefics3"], kv_cache_mb=1) as cramped:
        found = await answers(cramped, *generations)
        assert cramped.figures()["preemptions"]
    for ours, expected in zip(found, await answers(engine, *generations), strict=True):
        assert sorted(scores(ours)) == sorted(scores(expected))


async def test_streams_go_on_while_a_picture_is_encoded_and_an_abort_ends_that(engine, monkeypatch):
    started, dropped, loop = asyncio.Event(), asyncio.Event(), asyncio.get_running_loop()

    def endless(_):
        loop.call_soon_threadsafe(started.set)
        try:
            while True:
                yield
        finally:
            loop.call_soon_threadsafe(dropped.set)

    monkeypatch.setattr(engine.core._embedder._encoders["image"], "encode", endless)
    stuck = Tokens(engine, await asking(engine, WIDE))
    await started.wait()
    assert len(*await answers(engine, await asking(engine, "Only text"))) == GREEDY.max_tokens
    stuck.close()
    await dropped.wait()


async def test_a_file_that_the_worker_cannot_decode_fails_alone(engine):
    bad, good = await asking(engine, WIDE), await asking(engine, TALL)
    failing = Tokens(engine, replace(bad, attachments=[replace(bad.attachments[0], data=WIDE[:99])]))
    assert len(*await answers(engine, good)) == GREEDY.max_tokens
    with pytest.raises(EngineError, match="damaged"):
        await anext(failing)


def test_a_template_that_reads_only_parts_takes_a_tasks_text(engine):
    assert "user\nName a river." in engine.tokenizer.decode(engine.tokenizer.encode_instruction("Name a river."))


@pytest.mark.parametrize(
    "size", [(1, 1), (3000, 2), (2, 900), (640, 480), (481, 640), (400, 100), (200, 101), (77, 77)]
)
@pytest.mark.parametrize("low", [False, True])
def test_tiles_have_the_very_pixels_of_transformers(size, low):
    tiling = Tiling(longest=128, splits=True, resample=1, tile="")
    vision, picture = VisionConfig(placeholder="", whole="", token=0, tokens=1, side=32, tiling=tiling), noise(0, size)
    picture = Image.open(io.BytesIO(picture))
    processor = Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    raw = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
    expected = processor([[picture]], do_image_splitting=not low, return_row_col_info=True, **raw)
    grid = grid_of(vision, size, low)
    assert grid == (expected["rows"][0][0], expected["cols"][0][0])
    assert np.array_equal(np.stack(cut(vision, picture, grid)).transpose(0, 3, 1, 2), expected["pixel_values"][0])
