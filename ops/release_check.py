"""Installs the last commit in new environments outside the checkout, and uses each as a newcomer would.

    .venv/bin/python ops/release_check.py [--python python3.13]

It needs git, redis-server, the package index, and room for one install of torch at a time.
"""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from rig.archive import archive  # noqa: E402
from rig.receiver import Receiver  # noqa: E402
from rig.stack import MODEL, Gateway, Served, Stack, clean_environment, flags, free_port, http_status, wait_for  # noqa: E402

_LIST = ("list", "--format=json", "--disable-pip-version-check")
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
GRAPH = "Edges: A -> B: 1, B -> C: 2, A -> C: 9. What is the shortest path from A to C?"
TASK = """
import headrace

@headrace.task("route")
async def route(question: str, context: headrace.Context) -> str:
    return (await context.ask(question)).text
"""
PROGRAM = f"""
import sys
from headrace import Client

with Client(sys.argv[1]) as client:
    text: str = client.ask({GRAPH!r}).text
    print(text)
"""


def run(*command: Any, status: int = 0, **env: str) -> str:
    words = [*map(str, command)]
    ran = subprocess.run(
        words, env=clean_environment(**env), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    expect(ran.returncode == status, f"`{' '.join(words)}` to exit with {status}", ran.stdout)
    return ran.stdout


def expect(condition: object, what: str, found: object = "") -> None:
    if not condition:
        sys.exit(f"Expected {what}.\n{found}")


@contextmanager
def environment(python: str, title: str, requirement: str, source: Path) -> Iterator[tuple[Path, Stack]]:
    """The environment's programs, and a stack in a working directory of its own."""
    began, folder = time.monotonic(), Path(tempfile.mkdtemp(dir=source.parent))
    run(python, "-m", "venv", folder / "venv")
    install(programs := folder / "venv" / "bin", requirement, source)
    with chdir(folder), Stack(folder) as stack:
        yield programs, stack
    shutil.rmtree(folder)
    print(f"ok  {title} ({time.monotonic() - began:.0f} s)", flush=True)


def install(programs: Path, requirement: str, source: Path) -> None:
    run(programs / "pip", "install", "--constraint", source / "ops" / "constraints.txt", requirement)


def packages(programs: Path) -> set[str]:
    return {it["name"].lower() for it in json.loads(run(programs / "pip", *_LIST))}


def start(stack: Stack, programs: Path, command: str, kind: type, env: dict[str, str], **settings: Any) -> Any:
    settings |= {"port": (port := free_port())}
    words = [str(programs / "headrace"), command, *flags(settings)]
    return stack.run(command, words, f"http://127.0.0.1:{port}", kind, env).ready()


def main_job(programs: Path, stack: Stack, source: Path, **env: str) -> None:
    headrace, examples = programs / "headrace", source / "examples"
    env["HEADRACE_CACHE_DIR"] = str(stack.directory / "cache")  # so that this install inspects and compiles
    serve = start(stack, programs, "serve", Served, env, model=MODEL, data_dir="data")
    run(headrace, "run", examples / "mixed.jsonl", "-o", "answers.jsonl", "--url", serve.url)
    rows = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    expect({row["task"] for row in rows} == {"graph", "mmlu", "infobench"}, "each task to answer", rows)
    expect(all(row["answer"] for row in rows) and "7.5" in rows[0]["answer"], "an answer in each row", rows)
    with httpx.Client(base_url=serve.url, timeout=120, trust_env=False) as http:
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
        reply = http.post("/v1/chat/completions", json=body | {"max_tokens": 20}).text
        expect("Paris" in reply, "the chat to name Paris", reply)
        pages(http, source)
    run(headrace, "status", "--url", serve.url)
    expect(serve.terminate() == 0, "`headrace serve` to stop cleanly", serve.output)

    labelling = ["--template", "Review: {text}\n\nPositive or negative?", "--choices", "positive,negative"]
    run(headrace, "run", examples / "reviews.csv", "-o", "labelled.csv", "--model", MODEL, *labelling, **env)
    labels = {row["answer"] for row in csv.DictReader(Path("labelled.csv").read_text().splitlines(keepends=True))}
    expect(labels and labels <= {"positive", "negative"}, "a run on its own stack to label each row", labels)


def other_jobs(programs: Path, stack: Stack, source: Path) -> None:
    """The other protocols, retrieval, confidence, and a package of custom tasks that is called back."""
    install(programs, str(shutil.copytree(source / "examples" / "summarise", stack.directory / "package")), source)
    models = {"model": MODEL, "embedding_model": EMBEDDER, "rerank_model": RERANKER, "data_dir": "more"}
    with archive() as (url, keys), Receiver() as receiver:
        env = {"ARCHIVE_URL": url, "HEADRACE_CACHE_DIR": str(stack.directory / "cache")}
        serve = start(stack, programs, "serve", Served, env, webhook_hosts=receiver.host, **models)
        with httpx.Client(base_url=serve.url, timeout=120, trust_env=False) as http:

            def check(path: str, wanted: str, **body: Any) -> None:
                reply = http.post(path, json=body).text
                expect(re.search(wanted, reply), f"{path} to answer with {wanted}", reply)

            question = "What is the capital of France?"
            chat = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 20}
            check("/v1/responses", "Paris", input=question, temperature=0, max_output_tokens=20)
            check("/v1/messages", "Paris", model=MODEL, **chat)
            check("/v1/chat/completions", '"confidence":', guided_choice=["Paris", "Rome"], confidence=True, **chat)
            check("/v1/embeddings", r'"embedding":\[-?0\.', input=question)
            check("/v1/rerank", r'"results":\[\{"index":1', query=question, documents=["Mills grind.", "It is Paris."])
            check("/v1/completions", '"draft":', prompt=question, max_tokens=8, stream=True, stream_draft=True)
            edges = {"edges": [["A", "B", 1], ["B", "C", 2]], "source": "A", "target": "C"}
            check("/v1/completions", r"\[3\]", task="graph", input=edges)
            check(
                "/v1/requests", "queued", task="summarise", input={"text": question}, request_id="a:1", **receiver.hook
            )
            [event] = wait_for(receiver.events, f"the callback; see {serve.log}")
            output = http.get("/v1/requests/a:1").json()["result"]["choices"][0].get("output")
            expect(event["type"] == "request.completed" and output and len(keys) == 1, "a summary", (event, output))
    expect(serve.terminate() == 0, "`headrace serve` to stop cleanly", serve.output)


def pages(http: httpx.Client, source: Path) -> None:
    for file in (source / "services" / "headrace_gateway" / "dashboard").iterdir():
        path = "/" if file.name == "index.html" else f"/dashboard/{file.name}"
        expect(http.get(path).content == file.read_bytes(), f"{path} to be the repository's {file.name}")
    metrics = http.get("/metrics").text
    expect(re.search(r'^headrace_jobs_total\{.*task="graph".*\} [1-9]', metrics, re.M), "counted jobs", metrics)


def without_torch(programs: Path, stack: Stack, source: Path, plain: Path) -> None:
    """`programs` has the gateway's and the graph's extras, and `plain` none."""
    expect("torch" not in packages(programs), "no torch beside the gateway")
    settings = {"redis_url": stack.redis().url}
    stored = settings | {"data_dir": "data"}
    gateway = start(stack, programs, "gateway", Gateway, {}, **stored)
    stack.run("aggregator", [str(programs / "headrace"), "aggregator", *flags(stored)])
    Path("mine.py").write_text(TASK)
    tasks = ["--tasks", "graph,custom", "--task-modules", "mine.py"]
    worker = stack.run("worker", [str(programs / "headrace"), "worker", *tasks, *flags(settings)])
    wait_for(lambda: "loaded the custom tasks" in worker.output, f"the custom task; see {worker.log}")
    wait_for(lambda: http_status(f"{gateway.url}/ready") == 200, f"the services; see {stack.directory}")

    Path("program.py").write_text(PROGRAM)
    expect("total weight of 3" in (said := run(plain / "python", "program.py", gateway.url)), "the path", said)
    expect("graph" in (said := run(plain / "headrace", "status", "--url", gateway.url)), "the worker", said)
    Path("graph.txt").write_text(GRAPH)
    run(plain / "headrace", "run", "graph.txt", "-o", "graph.csv", "--url", gateway.url)
    run(plain / "headrace", "run", "graph.txt", "-o", "routed.csv", "--task", "route", "--url", gateway.url)
    expect("total weight of 3" in (said := Path("routed.csv").read_text()), "the custom task's answer", said)
    with httpx.Client(base_url=gateway.url, trust_env=False) as http:
        pages(http, source)

    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", plain / "python", "program.py"]
    run(*mypy, "mine.py")
    Path("program.py").write_text(PROGRAM.replace("text: str", "text: int"))
    expect("[assignment]" in (said := run(*mypy, status=1)), "mypy to know that an answer's text is a str", said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="The interpreter of the new environments.")
    installed = partial(environment, parser.parse_args().python)
    os.environ.pop("PYTHONPATH", None)
    scratch = Path(tempfile.mkdtemp(prefix="headrace-release-"))
    source = scratch / "source"
    run("git", "clone", ROOT, source)
    print(f"Checking {run('git', '-C', source, 'log', '-1', '--oneline').strip()}\nin {scratch}", flush=True)
    with chdir(source):
        run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", scratch)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, *scratch.glob("*.tar.gz"))
    [wheel] = scratch.glob("*.whl")

    with installed("the plain wheel is a typed client, with no torch", str(wheel), source) as (plain, _):
        expect(not {"torch", "redis", "numpy"} & packages(plain), "a light install", packages(plain))
        expect('"serve" extra' in (said := run(plain / "headrace", "serve", status=3)), "the extra's name", said)
        with installed("[gateway,graph] answer without torch", str(wheel), source) as (programs, stack):
            install(programs, "headrace[gateway,graph]", source)  # extras are added to what is installed
            without_torch(programs, stack, source, plain)
    with installed("the wheel with [serve] runs every job", f"{wheel}[serve]", source) as (programs, stack):
        main_job(programs, stack, source)
        other_jobs(programs, stack, source)
    url = f"headrace[serve] @ git+file://localhost{source}"  # older pips refuse it without a host
    with installed("a git URL with [serve] runs it, without redis-server", url, source) as (programs, stack):
        main_job(programs, stack, source, PATH=str(programs))
    shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
