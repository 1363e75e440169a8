"""The accuracy of each multiple-choice method, and perplexity, on a running stack.

Each line of QUESTIONS has "question", "choices" and the "answer" as a letter. Perplexity is over the questions' text.
"""

import argparse
import json
import math
import statistics
import subprocess
from pathlib import Path

from driver import complete, open_url
from workloads import as_question, read_lines

METHODS = {"one sample": {"samples": 1}, "vote": {}, "score": {"method": "score"}}
_CHARACTERS = 2000  # of a passage
_CHUNK = 512  # tokens of a passage, beside llama.cpp


def accuracy(url: str, rows: list[dict]) -> None:
    print(f"chance: {statistics.mean(1 / len(row['choices']) for row in rows):.1%}")
    for name, settings in METHODS.items():
        # A seed for each slice, since the prompts of one request share their noise.
        choices = [
            choice
            for at in range(0, len(rows), 32)
            for choice in complete(
                url, prompt=[as_question(row) for row in rows[at : at + 32]], task="mmlu", seed=at, **settings
            )["choices"]
        ]
        right = sum(f"({row['answer']})" in choice["text"] for row, choice in zip(rows, choices, strict=True))
        print(f"{name}: {right} of {len(rows)}, {right / len(rows):.1%}", flush=True)


def perplexity(url: str, rows: list[dict], passages: int) -> None:
    text = "\n".join(row["question"] for row in rows)
    prompts = [text[at : at + _CHARACTERS] for at in range(0, len(text), max(_CHARACTERS, len(text) // passages))]
    reply = complete(url, prompt=prompts[:passages], task="completion", echo=True, logprobs=0, max_tokens=0)
    scores = [score for choice in reply["choices"] for score in choice["logprobs"]["token_logprobs"][1:]]
    print(f"perplexity: {math.exp(-statistics.fmean(scores)):.4f} over {len(scores)} tokens")


def perplexity_beside_llama_cpp(url: str, rows: list[dict], passages: int, gguf: Path) -> None:
    """Score as `llama-perplexity` does: the second half of each run of tokens. The stack must serve the same file."""
    text = "\n".join(row["question"] for row in rows)[: 2 * _CHARACTERS * passages]
    with open_url(f"{url}/tokenize", {"prompt": text}) as reply:
        tokens = json.load(reply)["tokens"]
    prompts = [tokens[at * _CHUNK : (at + 1) * _CHUNK] for at in range(passages)]
    reply = complete(url, prompt=prompts, task="completion", echo=True, logprobs=0, max_tokens=0)
    scores = [score for it in reply["choices"] for score in it["logprobs"]["token_logprobs"][_CHUNK // 2 + 1 :]]
    command = ["llama-perplexity", "-m", gguf, "-c", str(_CHUNK), "--chunks", str(passages), "--no-escape", "-f"]
    printed = subprocess.check_output([*command, "/dev/stdin"], input=text, stderr=subprocess.STDOUT, text=True)
    ours, theirs = math.exp(-statistics.fmean(scores)), float(printed.rpartition("PPL = ")[2].split()[0])
    print(f"perplexity over {len(scores)} tokens: {ours:.4f}, llama.cpp {theirs:.4f}, ratio {ours / theirs:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("accuracy", "perplexity"))
    parser.add_argument("questions", type=Path)
    parser.add_argument("url")
    parser.add_argument("--passages", type=int, default=40)
    parser.add_argument("--gguf", type=Path, help="compare with llama-perplexity, which must be on PATH, on this file")
    options = parser.parse_args()
    if options.what == "accuracy":
        accuracy(options.url, read_lines(options.questions))
    elif options.gguf:
        perplexity_beside_llama_cpp(options.url, read_lines(options.questions), options.passages, options.gguf)
    else:
        perplexity(options.url, read_lines(options.questions), options.passages)


if __name__ == "__main__":
    main()
