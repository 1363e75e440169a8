"""Compares embedding and reranking through the whole stack with sentence-transformers, ONNX Runtime and llama.cpp.

It starts its own `headrace serve`, and needs redis-server on PATH. The two libraries run in this process, with no
server or queue, on texts sorted by length, and at several batch sizes.
"""

import argparse
import base64
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from driver import open_url
from huggingface_hub import hf_hub_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from workloads import read_lines

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from headrace_worker.engine.loading.host import usable_cores
from rig.retrieval import EMBEDDER, RERANKER, write_bert_gguf
from rig.stack import Gateway, Stack, flags, free_port

ONNX = "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES = (4, 8, 32)
Contenders = dict[str, Callable[[], Any]]


def embed_over_http(url: str, texts: list[str]) -> np.ndarray:
    with open_url(f"{url}/v1/embeddings", {"input": texts, "encoding_format": "base64"}) as reply:
        return np.stack([np.frombuffer(base64.b64decode(it["embedding"]), "<f4") for it in json.load(reply)["data"]])


def rerank_over_http(url: str, searches: list[tuple[str, list[str]]]) -> np.ndarray:
    logits = []
    for query, documents in searches:
        with open_url(f"{url}/v1/rerank", {"query": query, "documents": documents}) as reply:
            results = sorted(json.load(reply)["results"], key=lambda it: it["index"])
        logits.append([np.log(it["relevance_score"] / (1 - it["relevance_score"])) for it in results])
    return np.array(logits)


def embed_with_onnx(session: Any, tokenizer: Any, texts: list[str], batch_size: int) -> np.ndarray:
    encoded = tokenizer(texts)["input_ids"]
    order, vectors = np.argsort([len(it) for it in encoded]), []
    for start in range(0, len(texts), batch_size):
        batch = tokenizer.pad(
            {"input_ids": [encoded[at] for at in order[start : start + batch_size]]}, return_tensors="np"
        )
        states = session.run(None, {**batch, "token_type_ids": np.zeros_like(batch["input_ids"])})[0]
        vectors.append(np.einsum("btd,bt->bd", states, batch["attention_mask"].astype(np.float32)))
    sums = np.concatenate(vectors)[np.argsort(order)]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def llama_cpp(stack: Stack, programs: Path) -> str:
    whole, path = stack.directory / "F32.gguf", stack.directory / "F16.gguf"
    write_bert_gguf(EMBEDDER, whole)
    subprocess.run([programs / "llama-quantize", whole, path, "F16"], check=True, capture_output=True)
    program = str(programs / "llama-server")
    settings = {"model": path, "host": "127.0.0.1", "port": (port := free_port()), "embeddings": True}
    settings |= {"threads": usable_cores(), "parallel": 4, "ctx_size": 2048, "batch_size": 512, "ubatch_size": 512}
    return stack.run("llama", [program, *flags(settings)], f"http://127.0.0.1:{port}", Gateway).ready().url


def compare(work: str, count: int, contenders: Contenders, rounds: int) -> None:
    """Time each in turn. The first is Headrace, and the others' results are compared with its own."""
    results, seconds = {}, {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(contenders) if number % 2 else contenders:
            time.sleep(0.5)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            results[name] = contenders[name]()
            seconds[name].append(time.perf_counter() - start)
    for name, each in seconds.items():
        speed, speeds = count / statistics.median(each), " ".join(f"{count / it:.0f}" for it in each)
        ratio = statistics.median(theirs / ours for theirs, ours in zip(each, seconds["Headrace"], strict=True))
        difference = np.abs(results[name] - results["Headrace"]).max()
        print(f"| {work} | {name} | {speed:.0f} | {speeds} | {ratio:.2f} | {difference:.1e} |", flush=True)


def embedders(stack: Stack, url: str, texts: list[str], llama_programs: Path | None) -> Contenders:
    library, options = SentenceTransformer(EMBEDDER, device="cpu"), onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, "onnx/model.onnx"), options)
    # Cut once for all, since llama.cpp cannot cut, and has a limit of its own.
    cut = library.tokenizer(texts, truncation=True, max_length=library.max_seq_length - 8, return_offsets_mapping=True)
    texts = [text[: offsets[-2][1]] for text, offsets in zip(texts, cut["offset_mapping"], strict=True)]
    contenders: Contenders = {"Headrace": partial(embed_over_http, url, texts)}
    for size in BATCH_SIZES:
        contenders[f"sentence-transformers, {size}"] = partial(library.encode, texts, batch_size=size)
        contenders[f"ONNX Runtime, {size}"] = partial(embed_with_onnx, session, library.tokenizer, texts, size)
    if llama_programs:
        contenders["llama.cpp"] = partial(embed_over_http, llama_cpp(stack, llama_programs), texts)
    return contenders


def rerankers(url: str, searches: list[tuple[str, list[str]]]) -> Contenders:
    library = CrossEncoder(RERANKER, device="cpu")

    def rerank(size: int) -> np.ndarray:
        return np.array([library.predict([(query, it) for it in texts], batch_size=size) for query, texts in searches])

    contenders: Contenders = {"Headrace": partial(rerank_over_http, url, searches)}
    return contenders | {f"sentence-transformers, {size}": partial(rerank, size) for size in BATCH_SIZES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="mmlu.jsonl")
    parser.add_argument(
        "--llama-cpp", type=Path, help="the folder of llama.cpp's programs, compiled for this processor"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    texts = [row["question"] for row in read_lines(options.questions)]
    short = [text for text in texts if len(text) < 1000]
    searches = [(short[at][:100], short[at::8][:50]) for at in range(8)]
    print("| work | server, batch size | texts/s | rounds | ratio | largest difference |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        models = {"tasks": "embedding,rerank", "embedding_model": EMBEDDER, "rerank_model": RERANKER}
        url = stack.serve(**models).ready().url
        compare("embed", len(texts), embedders(stack, url, texts, options.llama_cpp), options.rounds)
        compare("rerank", sum(len(it) for _, it in searches), rerankers(url, searches), options.rounds)


if __name__ == "__main__":
    main()
