"""Time the prompt parsers on ordinary and hostile inputs at two sizes (linear growth is about 4), and at 1 MB."""

import contextlib
import time
from collections.abc import Callable

from headrace.routing.graphs import NotUnderstood, read_graph
from headrace.routing.questions import Question, read_question

# The first two are within the limit on free-form text; the last shows what a refusal by size costs.
SIZES = (24_000, 96_000, 960_000)
ENDING = "\nFind the shortest path from 0 to 1."
UNITS = (
    "0 -> 1, weight: 7\n",
    "There is an edge between node 0 and node 1 with weight 7.\n",
    "0: 1 (2), 3 (4)\n",
    "Plain words about nothing much. ",
    "A. one B. two ",
    "nodes 1, ",
    "shortest path ",
    "from 0 to ",
    "directed 0-1 ",
    '{"path": ',
    "0 -> ",
    "json ",
    "Aa ",
    "Mia and Noor are friends. ",
    "Aa and Bb are friends, ",
    "Avoid 1. ",
    "via 1, ",
    "[0, 1], ",
    "matrix 0 1\n",
    "Q: Shortest path from 0 to 1?\nA: 1\n",
    "if there is no ",
    "(u, v) means ",
    "a b ",
    "a-b, ",
    "1, 20, ",
    "a edge linked given ",
    "A. ",
    *' \n-([{1a"',
)
PARSERS: dict[str, Callable[[str], object]] = {
    "read_graph": read_graph,
    "read_question": read_question,
    "named_in": Question(("A", "B"), ("one", "two")).named_in,
}


def seconds(parser: Callable[[str], object], text: str) -> float:
    start = time.process_time()
    with contextlib.suppress(NotUnderstood):
        parser(text)
    return time.process_time() - start


def main() -> None:
    print(f"{'repeated unit':24}" + "".join(f"{name + ' ms':>18} growth  at 1 MB" for name in PARSERS))
    for unit in UNITS:
        texts = ["\n" + unit * (size // len(unit)) + ENDING for size in SIZES]
        timings = [[seconds(parser, text) for text in texts] for parser in PARSERS.values()]
        cells = (
            f"{large * 1000:18.1f} {large / max(small, 1e-6):6.1f} {huge * 1000:8.1f}" for small, large, huge in timings
        )
        print(f"{unit[:20]!r:24}" + "".join(cells), flush=True)


if __name__ == "__main__":
    main()
