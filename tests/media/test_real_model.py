"""SmolVLM through the whole stack."""

import csv
import io
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from headrace import Client, image, user
from rig.batching import Api
from rig.deployment import ENDLESS_LEASE, Deployment
from rig.pictures import SEEING_MODEL, plain
from rig.stack import HEADRACE, Stack, clean_environment

QUESTION = "What color is this image? Answer in one word."
RED, BLUE = plain("red"), plain("blue")


@pytest.fixture(scope="module")
def services(needs_redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    with Stack(folder, data_dir=folder, lease_seconds=ENDLESS_LEASE) as stack:
        redis = stack.redis()
        stack.aggregator()
        gateway = stack.gateway(model=SEEING_MODEL)
        with Client(gateway.url) as client:
            deployment = Deployment(stack, gateway, client, redis)
            worker = deployment.worker(model=SEEING_MODEL, kv_cache_mb=64).ready()
            gateway.ready()
            yield deployment, worker


@torch.inference_mode()
def by_transformers(chats):
    processor = AutoProcessor.from_pretrained(SEEING_MODEL, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(SEEING_MODEL, dtype=torch.float32)
    for chat in chats:
        turn = user(*({"type": "image"} if isinstance(it, bytes) else it for it in chat))
        pictures = [Image.open(io.BytesIO(it)) for it in chat if isinstance(it, bytes)]
        text = processor.apply_chat_template([turn], add_generation_prompt=True)
        inputs = processor(text=text, images=pictures or None, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, length:]
        yield length, processor.decode(tokens, skip_special_tokens=True).strip()


def test_red_and_then_blue_each_get_the_answer_of_transformers_alone_and_in_a_mixed_batch(services):
    deployment, worker = services

    def ask(chat):
        messages = [user(*(image(it, detail="low") if isinstance(it, bytes) else it for it in chat))]
        reply = api.chat.completions.create(model=SEEING_MODEL, messages=messages, temperature=0, max_tokens=6)
        return reply.usage.prompt_tokens, reply.choices[0].message.content.strip()

    alone, mixed = [(RED, QUESTION), (BLUE, QUESTION)], [("Describe this: ", RED), ("What is a river?",)]
    with Api(deployment.gateway.url) as api, ThreadPoolExecutor(4) as pool:
        found = [*map(ask, alone), *pool.map(ask, mixed + alone)]
    expected = list(by_transformers(alone + mixed))
    assert found == expected + expected[:2]
    assert "red" in found[0][1].lower() and "blue" in found[1][1].lower()
    if (maps := Path(f"/proc/{worker.pid}/maps")).exists():
        assert "libtorch" not in maps.read_text()


def test_an_answer_about_a_picture_is_the_same_through_a_crash(services):
    deployment, worker = services
    messages = [user(image(plain("green"), detail="low"), "Describe this picture.")]
    client, options = deployment.client, {"max_tokens": 30, "seed": 1, "extra": {"ignore_eos": True}}
    worker.gate.hold(10)
    id = client.submit(messages, **options)
    deployment.await_journal(id, 10)
    worker.kill()
    deployment.end_leases()
    before = len(worker.gate.passed())
    worker.gate.open()
    worker.restart().ready()
    resumed = client.wait(id).text
    assert worker.gate.positions()[before:] == list(range(10, 30))
    assert resumed == client.ask(messages, **options).text


def test_run_answers_a_column_of_paths(services, tmp_path):
    (tmp_path / "photos").mkdir()
    for name, data in (("a.png", RED), ("b.png", BLUE), ("c.png", RED[:60])):
        (tmp_path / "photos" / name).write_bytes(data)
    (tmp_path / "in.csv").write_text("id,Photo\n1,photos/a.png\n2,photos\\b.png\n3,photos/c.png\n4,photos/d.png\n5,\n")
    url = services[0].gateway.url
    command = [*HEADRACE, "run", tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--url", url]
    command += ["--image", "photo", "--detail", "low", "--template", QUESTION, "--max-tokens", "4"]
    ran = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert "3 of 5 rows failed" in ran.stderr
    rows = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    for row, words in zip(rows, ("red", "blue", "damaged", "no file photos/d.png", "names no file"), strict=True):
        assert words in (row["error"] or row["answer"]).lower()
