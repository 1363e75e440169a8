"""Vectors and scores against sentence-transformers', for real models and for tiny ones of every family."""

import json
import random
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize

from headrace_worker.engine.interface import EngineConfig, LoadError
from headrace_worker.engine.pooling.plan import pooling_kind
from rig.encoders import cosines, passages_of, tiny_embedder, tiny_encoder, vectors_of
from rig.gpu import DEVICE
from rig.tiny import tiny_model

SCRIPTS = [
    "The mill race carries water from the weir to the wheel.",
    "Über den Wolken muß die Freiheit wohl größer sein; ça va très bien.",
    "Вода вращает колесо старой мельницы.",
    "水車は川の流れで回ります。水车靠河水转动。",
    "يدور دولاب الطاحونة بالماء",
    "पानी से चक्की चलती है",
    "물레방아가 돈다 🌊⚙️",
    "  def f(x):\n\treturn x ** 2  # [SEP] [PAD] \x00",
    "",
]
WORDS = " ".join(SCRIPTS[:1] * 3).replace(".", "").split()
# A tiny model's tokens are bytes, so these end on both sides of a page, a tile, a step and the limit.
BYTES = [
    *("".join(random.Random(n).choices("abc déf", k=n)) for n in (0, 1, 13, 15, 52, 115, 230, 400)),
    "a<|endoftext|>b",
]
STATES, POOLED = ({"method": "forward", "method_output_name": it} for it in ("last_hidden_state", "pooler_output"))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
async def test_a_real_model_gives_the_same_vectors_at_any_length_and_in_any_company(pooler, model):
    engine, reference = pooler(model, threads=2), SentenceTransformer(model, device="cpu")
    limit = reference.max_seq_length
    lengths = [*range(1, 20), *range(20, limit, 91), limit - 3, limit - 2, limit + 9]
    texts = SCRIPTS + [" ".join(random.Random(n).choices(WORDS, k=n)) for n in lengths]
    assert (engine.card.context, engine.card.pooling.dimensions, engine.card.pooling.normalized) == (limit, 384, True)
    assert engine.figures()["path"].startswith("CPU kernels") and engine.card.fingerprint
    together = await vectors_of(engine, texts)
    assert cosines(together, reference.encode(texts, batch_size=4)).min() >= 0.99999
    other = pooler(model, threads=1)
    assert np.array_equal(np.concatenate([await vectors_of(other, [text]) for text in texts]), together)


async def test_a_real_reranker_gives_the_same_order(pooler):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    documents = SCRIPTS + [" ".join(random.Random(n).choices(WORDS, k=n)) for n in (3, 30, 250, 600)]
    pairs = [("What turns a mill's wheel?", document) for document in documents]
    engine, expected = pooler(model), CrossEncoder(model, device="cpu").predict(pairs, batch_size=2)
    scores = (await vectors_of(engine, pairs))[:, 0]
    assert list(scores.argsort()) == list(expected.argsort()) and np.allclose(scores, expected, atol=0.005)
    assert [(await vectors_of(engine, [pair]))[0, 0] for pair in pairs] == list(scores)


@pytest.mark.parametrize(
    ("architecture", "pooling", "path", "config"),
    [
        ("bert", "cls", "CPU kernels", {}),
        ("bert", ("max", "cls", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"), "CPU kernels", {}),
        ("xlm-roberta", "mean", "CPU kernels", {"type_vocab_size": 1}),
        ("roberta", "cls", "CPU kernels", {"pad_token_id": 1}),
        ("qwen3", "lasttoken", "CPU kernels", {"head_dim": 16}),
        ("llama", "weightedmean", "CPU kernels", {}),
        ("llama", "mean", "transformers", {"is_causal": False}),
        ("bert", "mean", "transformers", {"hidden_act": "relu"}),
        ("mpnet", "mean", "transformers", {}),
        ("distilbert", "cls", "transformers", {}),
        ("t5", "mean", "transformers", {"d_ff": 64, "d_kv": 16}),
    ],
)
async def test_each_family_and_pooling(pooler, tmp_path, architecture, pooling, path, config):
    folder = tiny_embedder(tmp_path, architecture, pooling, **config)
    engine, expected = pooler(folder), SentenceTransformer(str(folder), device="cpu").encode(BYTES, batch_size=1)
    vectors = await vectors_of(engine, BYTES)
    assert engine.figures()["path"].startswith(path)
    assert np.abs(vectors - expected).max() < 0.003 * np.abs(expected).max()
    assert np.array_equal(await vectors_of(engine, BYTES[::-2]), vectors[::-2])


@pytest.mark.parametrize(
    ("architecture", "path"),
    [("bert", "CPU kernels"), ("xlm-roberta", "CPU kernels"), ("qwen2", "CPU kernels"), ("electra", "transformers")],
)
async def test_each_family_of_reranker(pooler, tmp_path, architecture, path):
    folder, pairs = tiny_encoder(tmp_path, architecture, scores=True), [("why", text) for text in BYTES[1:]]
    reference = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), device="cpu")
    engine = pooler(folder)
    assert engine.capabilities == ("score",) and engine.figures()["path"].startswith(path)
    assert np.allclose((await vectors_of(engine, pairs))[:, 0], reference.predict(pairs, batch_size=1), atol=0.01)


@pytest.mark.parametrize(
    ("architecture", "pooling"), [("bert", "cls"), ("xlm-roberta", "mean"), ("qwen3", "lasttoken")]
)
async def test_the_triton_kernels_give_the_same_vectors(pooler, tmp_path, architecture, pooling):
    folder = tiny_embedder(tmp_path, architecture, pooling, hidden_size=48, head_dim=16, num_hidden_layers=1)
    engine, texts = pooler(folder, device="cuda"), [BYTES[0], BYTES[6], BYTES[3], BYTES[-1]]
    assert engine.figures()["path"] == "native Triton" and engine.card.fingerprint
    vectors, expected = await vectors_of(engine, texts), SentenceTransformer(str(folder), device="cpu").encode(texts)
    assert np.abs(vectors - expected).max() < (0.02 if DEVICE.type == "cuda" else 1e-4)
    assert np.array_equal(await vectors_of(engine, texts[2:3]), vectors[2:3])


async def test_dense_layers_and_prompts_are_read(pooler, tmp_path):
    modules = Dense(72, 40), Dense(40, 24, bias=False, activation_function=None), Normalize()
    folder = tiny_embedder(tmp_path, "bert", "mean", *modules, prompts={"query": "q: ", "document": "d: "})
    engine = pooler(folder)
    assert np.allclose(await vectors_of(engine, BYTES), SentenceTransformer(str(folder)).encode(BYTES), atol=1e-3)
    pooling = engine.card.pooling
    assert (pooling.dimensions, pooling.normalized, pooling.prompts["query"]) == (24, True, "q: ")

    tensors = load_file(folder / "2_Dense/model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, folder / "2_Dense/model.safetensors")
    assert pooler(folder).card.revision != engine.card.revision


async def test_older_files_and_names_are_read(pooler, tmp_path):
    folder = tiny_embedder(tmp_path)
    flags = {"word_embedding_dimension": 72, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    texts = ["Mixed CASE", "cut " * 9]
    expected = SentenceTransformer(str(folder)).encode(texts)
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(old, folder / "model.safetensors")
    engine = pooler(folder)
    assert engine.figures()["path"].startswith("CPU kernels") and len(passages_of(engine, texts)[1].tokens) == 20
    assert np.allclose(await vectors_of(engine, texts), expected, atol=0.01)


async def test_a_model_without_modules_is_pooled_as_sentence_transformers_would(pooler, tmp_path):
    folder = tiny_encoder(tmp_path)
    assert np.allclose(
        await vectors_of(pooler(folder), BYTES), SentenceTransformer(str(folder)).encode(BYTES), atol=0.01
    )
    assert pooler(folder, max_model_len=50).card.context == 50


async def test_an_adapter_has_its_own_modules_or_else_its_bases(pooler, tmp_path):
    base, adapter = tiny_embedder(tmp_path / "base", "bert", "cls"), tmp_path / "adapter"
    model = SentenceTransformer(str(base), device="cpu")
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    plain = model.encode(BYTES)
    model.append(Normalize())
    model.save(str(adapter), create_model_card=False)
    assert np.allclose(await vectors_of(pooler(adapter), BYTES), model.encode(BYTES), atol=0.002)
    (adapter / "modules.json").unlink()
    assert np.allclose(await vectors_of(pooler(adapter), BYTES), plain, atol=0.02)


def test_a_chat_model_is_not_taken_for_an_embedder(tmp_path):
    assert pooling_kind(EngineConfig(str(tiny_model(tmp_path, "gpt2")))) is None


@pytest.mark.parametrize(
    ("file", "changes", "said"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling mode median"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"use_residual": True}, "residual"),
        ("2_Dense/config.json", {"in_features": "many"}, "2_Dense/config.json is damaged"),
        ("2_Dense/config.json", {"out_features": 9}, r"linear\.\w+ has the shape"),
        ("2_Dense/config.json", {"module_output_name": "scores"}, "makes scores"),
        ("sentence_bert_config.json", {"modality_config": {"text": STATES, "message": STATES}}, "chat template"),
        ("sentence_bert_config.json", {"modality_config": {"text": POOLED}}, "reads pooler_output"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("config_sentence_transformers.json", {"default_prompt_name": "gone"}, "default prompt 'gone'"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(pooler, tmp_path, file, changes, said):
    folder = tiny_embedder(tmp_path, "bert", "mean", Dense(72, 8), prompts={"query": "q: "})
    edit(folder / file, **changes)
    with pytest.raises(LoadError, match=said):
        pooler(folder)


def test_a_model_of_the_wrong_kind_or_with_a_part_missing_is_refused(pooler, tmp_path):
    embedder = tiny_embedder(tmp_path / "a", "bert", "mean", LayerNorm(72))
    with pytest.raises(LoadError, match=r"module \S+LayerNorm in 2_LayerNorm"):
        pooler(embedder)
    shutil.rmtree(embedder / "1_Pooling")
    with pytest.raises(LoadError, match="no 1_Pooling/config"):
        pooler(embedder)
    with pytest.raises(LoadError, match="must be a cross-encoder"):
        pooler(embedder, "rerank")
    with pytest.raises(LoadError, match="--rerank-model"):
        pooler(tiny_encoder(tmp_path / "b", scores=True), "embedding")
    with pytest.raises(LoadError, match="3 labels"):
        pooler(tiny_encoder(tmp_path / "c", scores=True, num_labels=3))
