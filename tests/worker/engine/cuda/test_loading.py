"""What a worker on CUDA loads, what it proves, and what it says when it cannot."""

import asyncio
import random
import sys
import threading

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.messages import Member, Sampling
from headrace.observability.diagnosis.workers import check_workers
from headrace_worker.engine.backends.cuda import check, llama
from headrace_worker.engine.backends.cuda.memory import Download
from headrace_worker.engine.interface import EngineConfig, Generation, Hung, LoadError
from headrace_worker.engine.loading import sizing
from headrace_worker.engine.paged.speculation import StepCost
from rig.gpu import skip_checks
from rig.tiny import SMALLEST, tiny_model
from rig.tokens import Tokens

PROMPT = [*range(40, 50)] * 2
SAMPLING = Sampling(max_tokens=8, seed=3, n=2, temperature=0.3, top_p=0.9, logprobs=2, ignore_eos=True)
ON_CUDA = {"device": "cuda", "step_tokens": 24}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen3", head_dim=16, **SMALLEST)


@pytest.fixture
def unchecked(monkeypatch):
    skip_checks(monkeypatch)


async def answer(engine, prompt=PROMPT, sampling=SAMPLING, **settings):
    running = Tokens(engine, Generation(prompt, sampling, **settings))
    return sorted([(it.choice, it.token, it.logprob) async for it in running], key=lambda it: it[0])


def warnings_of(engine):
    """What `headrace doctor` would say of a worker with this engine, by topic."""
    figures = msgspec.json.decode(msgspec.json.encode(engine.figures()))
    worker = Member(id="1", service="worker", name="w", model="m", figures=figures)
    return {it.topic: it.text for it in check_workers([worker], {}) if it.level != "ok"}


async def test_the_llama_family_proves_itself_and_keeps_its_bits(loaded, folder):
    with loaded(folder, **ON_CUDA) as engine:
        assert engine.figures()["path"] == "native Triton with CUDA graphs"
        assert engine.card.fingerprint and warnings_of(engine) == {} and engine.batch_size == 256
        alone = await answer(engine, salt="alone")
        others = [random.Random(length).choices(range(250), k=length) for length in (1, 7, 30)]
        *_, in_company = await asyncio.gather(*(answer(engine, it) for it in others), answer(engine))
        assert in_company == alone
        resumed = await answer(engine, so_far={1: [token for _, token, _ in alone[8:13]]}, salt="resumed")
        assert resumed == alone[13:]
        with loaded(folder) as on_cpu:
            assert on_cpu.card.fingerprint not in ("", engine.card.fingerprint) and on_cpu.batch_size == 32


@pytest.mark.usefixtures("unchecked")
async def test_speculation_changes_no_bit(loaded, folder, monkeypatch):
    costs = iter([StepCost(1.0, 1e-4), StepCost(1e-3, 1e-6)])  # the draft is nearly free
    monkeypatch.setattr(StepCost, "measure", lambda runner: next(costs))
    monkeypatch.setattr(StepCost, "observe", lambda *_: None)
    with loaded(folder, draft_model=str(folder), **ON_CUDA) as engine:
        assert await answer(engine, speculate=True) == await answer(engine, salt="plain")
        assert engine.figures()["speculation"]["draft"]["accepted"]


async def test_bits_that_follow_the_batch_cost_the_fingerprint_and_the_doctor_says_so(loaded, folder, monkeypatch):
    def by_rows(inputs, linear, method, outputs=None, multiply=llama.multiply):
        return multiply(inputs, linear, method, outputs).mul_(1 + 1e-6 * (len(inputs) == 16))

    monkeypatch.setattr(llama, "multiply", by_rows)
    monkeypatch.setattr(check, "check_attention", lambda attention: None)
    with loaded(folder, **ON_CUDA) as engine:
        assert not engine.card.fingerprint and len(await answer(engine)) == 16
        assert "logits change" in warnings_of(engine)["same bytes"]


@pytest.mark.usefixtures("unchecked")
async def test_a_number_that_a_capture_froze_is_found_and_costs_only_the_graphs(loaded, folder, monkeypatch):
    def stateful(model, inputs, logits, forward=llama.Llama.forward):
        forward(model, inputs, logits)
        logits.mul_(scale[0])

    def capture(runner, capture=check.CudaRunner.capture):
        scale[0] = 2
        capture(runner)
        scale[0] = 1

    scale = [1]
    monkeypatch.setattr(llama.Llama, "forward", stateful)
    monkeypatch.setattr(check.CudaRunner, "capture", capture)
    with loaded(folder, **ON_CUDA) as engine:
        assert engine.figures()["path"] == "native Triton" and engine.card.fingerprint
        assert "a replay's logits differ" in warnings_of(engine)["path"]


@pytest.mark.usefixtures("unchecked")
async def test_another_decoder_gets_our_attention_and_no_fingerprint(loaded, tmp_path):
    model = tiny_model(tmp_path, "granite", **SMALLEST)
    with loaded(model, **ON_CUDA) as engine, loaded(model) as on_cpu:
        assert engine.figures()["path"] == "Triton attention with CUDA graphs" and not engine.card.fingerprint
        assert [it[1] for it in await answer(engine)] == [it[1] for it in await answer(on_cpu)]
        warnings = warnings_of(engine)
        assert "not of the Llama family" in warnings["path"] and "transformers' modules" in warnings["same bytes"]


@pytest.mark.usefixtures("unchecked")
async def test_after_a_fault_on_the_device_the_engine_gives_up_and_fails_no_job(loaded, folder, monkeypatch):
    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    with loaded(folder, **ON_CUDA) as engine:
        monkeypatch.setattr(Download, "wait", fault)
        answering = asyncio.create_task(answer(engine))
        with pytest.raises(Hung):
            while not answering.done():
                engine.progress()
                await asyncio.sleep(0.01)
        assert answering.cancel()


def wrong_product(monkeypatch):
    monkeypatch.setattr(check, "multiply", lambda *arguments, multiply=check.multiply: multiply(*arguments) * 1.1)


def wrong_attention(monkeypatch):
    def one_early(spans, device, reference=check.TorchAttention):
        return reference([msgspec.structs.replace(it, start=max(it.start - 1, 0)) for it in spans], device)

    monkeypatch.setattr(check, "TorchAttention", one_early)


def wrong_noise(monkeypatch):
    monkeypatch.setattr(check, "check_attention", lambda attention: None)
    monkeypatch.setattr("headrace_worker.engine.sampling.draw.MIXERS", (3, 5))


def no_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "headrace_worker.engine.backends.cuda.load", None)


@pytest.mark.parametrize(
    ("fault", "path", "reason"),
    [
        (wrong_product, "Triton attention with CUDA graphs", "matrix kernel differs"),
        (wrong_attention, "portable", "attention kernel differs"),
        (wrong_noise, "portable", "sampling kernels differ"),
        (no_triton, "portable", "ModuleNotFoundError"),
    ],
)
async def test_a_kernel_that_fails_leaves_a_slower_path_that_answers(loaded, folder, monkeypatch, fault, path, reason):
    fault(monkeypatch)
    with loaded(folder, **ON_CUDA) as engine:
        assert engine.figures()["path"] == path and len(await answer(engine)) == 16
        warnings = warnings_of(engine)
        assert reason in warnings["path"] and "no fingerprint" in warnings["same bytes"]


def test_a_checkpoint_that_lacks_a_tensor_is_an_error_and_no_reason_to_fall_back(loaded, tmp_path):
    file = tiny_model(tmp_path, **SMALLEST) / "model.safetensors"
    save_file({name: it.clone() for name, it in load_file(file).items() if "up_proj" not in name}, file)
    with (
        pytest.raises(LoadError, match=r"cannot load .* no tensor .*up_proj"),
        loaded(tmp_path, **ON_CUDA),
    ):
        pass


def test_the_forecast_names_the_native_pass_and_its_pages(folder, cache_dir, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 33, 1 << 34))
    setup = sizing.forecast(EngineConfig(str(folder), device="cuda", kv_cache_mb=1, cache_dir=cache_dir)).setup
    assert (setup.path, setup.fallback_reason, setup.kv_tokens) == ("native Triton", "", (1 << 20) // (2 * 16 * 2))
