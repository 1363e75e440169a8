"""Compares the jobs of examples/summarise with the same model calls sent as a plain batch.

    python ops/benchmarks/custom.py MT_BENCH_QUESTIONS.jsonl

Each side has a stack of its own, so that neither finds the other's prompts in a cache. The sides take turns.
"""

import argparse
import random
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from workloads import read_lines

from headrace import Client

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from rig.archive import archive  # noqa: E402
from rig.stack import MODEL, Stack  # noqa: E402

PART_CHARACTERS, PARTS = 500, 3
Json = dict[str, Any]


@contextmanager
def served(model: str) -> Iterator[Client]:
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack, archive() as (url, _):
        modules = ROOT / "examples/summarise/summarise.py"
        serve = stack.serve({"ARCHIVE_URL": url}, model=model, task_modules=modules).ready()
        with Client(serve.url) as client:
            client.ask([{"role": "user", "content": "Hello."}], max_tokens=4)
            yield client
        serve.terminate()


def timed(model: str, bodies: list[Json], endpoint: str) -> tuple[float, int, list[Json]]:
    """Run a batch. Returns its output tokens a second, its output tokens, and its choices."""
    with served(model) as client:
        start = time.perf_counter()
        batch = client.create_batch(bodies, endpoint=endpoint)
        while client.get_batch(batch)["status"] in ("validating", "in_progress"):
            time.sleep(0.25)
        seconds = time.perf_counter() - start
        replies = [line["response"]["body"] for line in client.batch_results(batch)]
    tokens = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return tokens / seconds, tokens, [reply["choices"][0] for reply in replies]


def calls_of(document: str, output: Json) -> list[Json]:
    """The requests that the example made for a document."""

    def chat(prompt: str, **fields: Any) -> Json:
        return {"messages": [{"role": "user", "content": prompt}], "temperature": 0, **fields}

    parts = [
        chat(f"Summarise in one sentence:\n{it}", max_tokens=60) for it in textwrap.wrap(document, PART_CHARACTERS)
    ]
    labels = ["positive", "neutral", "negative"]
    return [*parts, chat(f"What is the tone of this?\n{output['points'][0]}", guided_choice=labels)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    turns = [turn for row in read_lines(options.questions) for turn in row["turns"]]
    length = PARTS * PART_CHARACTERS - 100
    documents = [f"{at}. {' '.join(random.Random(at).sample(turns, 20))}"[:length] for at in range(options.jobs)]
    inputs = [{"text": text, "part_characters": PART_CHARACTERS} for text in documents]
    ratios = []
    for _ in range(options.rounds):
        bodies = [{"task": "summarise", "input": it, "temperature": 0} for it in inputs]
        as_tasks, tokens, choices = timed(options.model, bodies, "/v1/completions")
        calls = [call for text, it in zip(documents, choices, strict=True) for call in calls_of(text, it["output"])]
        as_batch, its_tokens, _ = timed(options.model, calls, "/v1/chat/completions")
        if tokens != its_tokens:
            raise SystemExit(f"the tasks made {tokens} tokens and the batch {its_tokens}, so they cannot be compared")
        ratios.append(as_tasks / as_batch)
        print(f"{len(calls)} calls, {tokens} tokens: tasks {as_tasks:.0f}/s, batch {as_batch:.0f}/s", flush=True)
    print(f"tasks keep {statistics.median(ratios):.1%} of the batch's speed")


if __name__ == "__main__":
    main()
