"""What each method of `mmlu` and `infobench` gets right, and what it costs in tokens, on a running stack.

For `mmlu`, each line of DATA has "question", "choices" and the "answer" as a letter. For `ifeval` it has IFEval's
"prompt", "instruction_id_list" and "kwargs". The methods were tuned on the even rows, counting from 0.
"""

import argparse
import json
import math
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from driver import complete
from ifeval import passes
from workloads import as_question, read_lines

Json = dict[str, Any]


class Suite(NamedTuple):
    task: str
    methods: dict[str, Json]  # the request's fields for each; the others are compared with the first
    prompt: Callable[[Json], str]
    marks: Callable[[Json, str], list[bool]]  # for each thing that a row asks, whether the reply has it right


SUITES = {
    "mmlu": Suite(
        "mmlu",
        {"one sample": {"samples": 1}, "vote": {}, "score": {"method": "score"}},
        as_question,
        lambda row, reply: [f"({row['answer']})" in reply],
    ),
    "ifeval": Suite("infobench", {"draft": {"refine": False}, "refinement": {}}, lambda row: row["prompt"], passes),
}
HALVES = {"odd": slice(1, None, 2), "even": slice(0, None, 2), "all": slice(None)}


def share_and_error(right: list[int], asked: list[int]) -> tuple[float, float]:
    """The share that is right, and its standard error. Rows are the independent units, and may ask several things."""
    share, rows = sum(right) / sum(asked), len(asked)
    squares = sum((got - share * of) ** 2 for got, of in zip(right, asked, strict=True))
    return share, math.sqrt(squares * rows / (rows - 1)) / sum(asked)


def report(suite: Suite, rows: list[Json], replies: list[Json]) -> None:
    marks = {
        name: [suite.marks(rows[it["row"]], it[name]["choices"][0]["text"]) for it in replies] for name in suite.methods
    }
    first, *_ = marks.values()
    asked = [len(row) for row in first]
    print(f"{len(replies)} prompts, {sum(asked)} marks. Tokens are means for a prompt.\n")
    print("| Method | Right, % | Gain, points | Prompt tokens | Of them cached | Output tokens |\n" + "|---" * 6 + "|")
    for name, own in marks.items():
        share, error = share_and_error([sum(row) for row in own], asked)
        gain, gain_error = share_and_error([sum(row) - sum(base) for row, base in zip(own, first, strict=True)], asked)
        usages = [it[name]["usage"] | it[name]["usage"].get("prompt_tokens_details", {}) for it in replies]
        costs = [
            f"{statistics.fmean(usage.get(kind, 0) for usage in usages):.0f}"
            for kind in ("prompt_tokens", "cached_tokens", "completion_tokens")
        ]
        gained = "" if own is first else f"{100 * gain:+.1f} ± {100 * gain_error:.1f}"
        print(f"| {name} | {100 * share:.1f} ± {100 * error:.1f} | {gained} | {' | '.join(costs)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("data", type=Path)
    parser.add_argument("url")
    parser.add_argument("--rows", choices=HALVES, default="odd")
    parser.add_argument("--max-tokens", type=int, help="of a sample or a pass, in place of the task's default")
    parser.add_argument("--users", type=int, default=32, help="rows that are asked at once")
    parser.add_argument("--replies", type=Path, help="keep the replies in this file, and go on from those that it has")
    options = parser.parse_args()
    suite, rows = SUITES[options.suite], read_lines(options.data)

    def ask(number: int) -> Json:
        # With one seed for a row, the vote begins with the one sample, and the refinement with the draft.
        body = {"prompt": suite.prompt(rows[number]), "task": suite.task, "max_tokens": options.max_tokens}
        replies = {name: complete(options.url, **body, **fields, seed=number) for name, fields in suite.methods.items()}
        return {"row": number} | replies

    kept = read_lines(options.replies) if options.replies and options.replies.exists() else []
    wanted = set(range(len(rows))[HALVES[options.rows]])
    replies = [it for it in kept if it["row"] in wanted]
    left = sorted(wanted - {it["row"] for it in replies})
    random.Random(0).shuffle(left)  # so that a run which is cut off has a fair sample of the subjects
    with ThreadPoolExecutor(options.users) as users:
        for answered in as_completed([users.submit(ask, number) for number in left]):
            replies.append(answered.result())
            if options.replies:
                with options.replies.open("a", encoding="utf-8") as file:
                    print(json.dumps(replies[-1]), file=file)
    report(suite, rows, replies)


if __name__ == "__main__":
    main()
