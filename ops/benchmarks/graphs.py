"""Count the graph questions that are solved, refused and answered wrongly, in generated wordings or in JSONL files.

Traps are counted apart, since a refusal is right for them. tests/rig/wordings/marking.py lists a row's fields.
Exits 1 if any answer is wrong.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path

from workloads import read_lines

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from rig.wordings import wording
from rig.wordings.marking import Row, is_trap, mark

OUTCOMES = ("solved", "refused", "wrong")


def read_rows(path: Path) -> list[Row]:
    """Read a JSONL file. Each turn of a conversation, as MT-bench stores them, becomes a row."""
    return [row | {"prompt": prompt} for row in read_lines(path) for prompt in row.get("turns") or [row["prompt"]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="sets to mark in place of generated wordings")
    parser.add_argument("--count", type=int, default=2000, help="wordings to generate")
    parser.add_argument("--seed", type=int, default=0, help="of the first wording")
    parser.add_argument("--by", metavar="FIELD", help="count each value of a field apart: question, notation")
    parser.add_argument("--failures", nargs="?", const="all", choices=("all", "wrong"), help="print them")
    args = parser.parse_args()
    sets = {path.stem: read_rows(path) for path in args.files} or {
        "generated": [wording(seed) for seed in range(args.seed, args.seed + args.count)]
    }
    tallies: dict[str, Counter[str]] = defaultdict(Counter)
    for name, rows in sets.items():
        for number, row in enumerate(rows, 1 if args.files else args.seed):
            outcome, text = mark(row)
            tallies[" ".join([name, *["traps"] * is_trap(row), str(row.get(args.by, ""))]).strip()][outcome] += 1
            missed = outcome == "refused" and not is_trap(row)
            if args.failures and (outcome == "wrong" or (missed and args.failures == "all")):
                rest = {field: value for field, value in row.items() if field != "prompt"}
                print(f"=== {name} {number}\n{row['prompt']}\n--- {outcome}: {text}\n--- {json.dumps(rest)}\n")
    width = max(map(len, tallies), default=0)
    print(f"{'':{width}}" + "".join(f"{heading:>9}" for heading in ("prompts", *OUTCOMES, "% solved")))
    for name, tally in sorted(tallies.items()):
        counts = "".join(f"{count:9}" for count in (tally.total(), *(tally[outcome] for outcome in OUTCOMES)))
        print(f"{name:{width}}{counts}{100 * tally['solved'] / tally.total():9.1f}")
    sys.exit(any(tally["wrong"] for tally in tallies.values()))


if __name__ == "__main__":
    main()
