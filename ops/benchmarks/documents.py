"""Times `headrace run` on a shuffled file of questions about long documents, against another checkout's.

The documents together are several times the KV cache. Each command starts its own stack, and the whole command is
timed, after one of a single row has filled the caches on disk. It exits 1 unless the answers are the same.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TEMPLATE = "{document}\n\nWhere does {name} live? Answer with the town."
NAMES = ("Anna", "Boris", "Clara", "David", "Elena", "Frank", "Grace", "Henry", "Irene", "Jack", "Karen", "Leo")
TOWNS = ("Paris", "Rome", "Oslo", "Lisbon", "Vienna", "Dublin", "Madrid", "Prague")
GOODS = ("flour", "barley", "timber", "wool", "salt", "iron", "paper", "oats")


def document(number: int, sentences: int) -> str:
    draw = random.Random(number)
    lines = [f"{name} lives in {draw.choice(TOWNS)}." for name in NAMES]
    while len(lines) < sentences:
        lines.append(f"{draw.choice(NAMES)} sold {draw.randrange(2, 99)} sacks of {draw.choice(GOODS)} at the mill.")
    draw.shuffle(lines)
    return f"Ledger {number}. {' '.join(lines)}"


def timed(checkout: Path, source: Path, output: Path, flags: list[str]) -> tuple[float, list[str]]:
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(checkout.resolve() / it) for it in ("shared", "services"))}
    env.pop("HEADRACE_URL", None)
    command = [sys.executable, "-m", "headrace_cli", "run", str(source), "--template", TEMPLATE, *flags, "-o"]
    subprocess.run([*command, output.with_suffix(".json"), "--limit", "1"], env=env, check=True, stdout=sys.stderr)
    began = time.monotonic()
    subprocess.run([*command, output], env=env, check=True, stdout=sys.stderr)
    seconds = time.monotonic() - began
    with output.open(newline="") as file:
        return seconds, [row["answer"] for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--documents", type=int, default=50)
    parser.add_argument("--sentences", type=int, default=50, help="in a document, at about 12 tokens each")
    parser.add_argument("--questions", type=int, default=10, choices=range(1, len(NAMES) + 1), help="for a document")
    parser.add_argument("--kv-cache-mb", default="128")
    options = parser.parse_args()
    documents = [document(number, options.sentences) for number in range(options.documents)]
    rows = [(text, name) for text in documents for name in NAMES[: options.questions]]
    random.Random(0).shuffle(rows)
    flags = ["--model", options.model, "--kv-cache-mb", options.kv_cache_mb, "--max-tokens", "6"]
    with tempfile.TemporaryDirectory() as folder:
        with (source := Path(folder, "questions.csv")).open("w", newline="") as file:
            csv.writer(file).writerows([("document", "name"), *rows])
        seconds, answers = timed(Path(__file__).parents[2], source, Path(folder, "ours.csv"), flags)
        before, expected = timed(options.baseline, source, Path(folder, "baseline.csv"), flags)
    same = sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
    times = {"seconds": round(seconds, 1), "baseline_seconds": round(before, 1), "speedup": round(before / seconds, 2)}
    print(json.dumps({"rows": len(rows), "same_answers": same, "distinct_answers": len(set(answers))} | times))
    raise SystemExit(same != len(rows))


if __name__ == "__main__":
    main()
