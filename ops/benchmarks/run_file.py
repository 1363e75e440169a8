"""Measures `headrace run`.

labelling ROWS [FLAGS]   rows an hour on the run's own stack; the flags go to the command
memory ROWS [FORMATS]    the command's peak memory and time, against a stand-in server that answers at once
"""

import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import chain
from pathlib import Path

import openpyxl
import pyarrow.csv
import pyarrow.parquet

TEMPLATE = "Review: {text}\n\nIs this review positive or negative? Answer in one word."
LABELLING = ["--template", TEMPLATE, "--choices", "positive,negative"]
HEADER = ["id", "product", "text"]
# A process's peak counts from the size of the one that forked it, so a small one has to stand in between.
MEASURED = (
    "import os, subprocess, sys; child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL); "
    "_, status, used = os.wait4(child.pid, 0); assert not status; "
    "print(f'{used.ru_maxrss / 1024:.0f} MB, {used.ru_utime + used.ru_stime:.0f} s of CPU')"
)


def reviews(count: int) -> Iterator[list[str]]:
    """No two begin alike, so the prefix cache holds only what comes before the review."""
    with (Path(__file__).parents[2] / "examples" / "reviews.csv").open(encoding="utf-8") as file:
        examples = list(csv.DictReader(file))
    draw = random.Random(0)
    for number in range(count):
        first, second = draw.sample(examples, 2)
        yield [f"{number:07}", first["product"], f"{draw.randrange(10**6)}: {first['text']} {second['text']}"]


def save(path: Path, count: int) -> None:
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in chain([HEADER], reviews(count)):
            sheet.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        save(plain := path.with_suffix(".csv"), count)
        quoted = pyarrow.csv.ParseOptions(newlines_in_values=True)
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(plain, parse_options=quoted), path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            objects = (dict(zip(HEADER, row, strict=True)) for row in reviews(count))
            if path.suffix == ".csv":
                csv.writer(file).writerows(chain([HEADER], reviews(count)))
            elif path.suffix == ".json":
                json.dump(list(objects), file)
            else:
                file.writelines(json.dumps(each) + "\n" for each in objects)


class StandIn(BaseHTTPRequestHandler):
    """A file's id is its first and last row, and so are the ids of its batch and its output."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        rows = [*map(int, re.findall(rb'"custom_id": "(\d+)"', body))]
        self.reply(f"{min(rows)}-{max(rows)}" if rows else json.loads(body)["input_file_id"])

    def do_GET(self) -> None:
        id = self.path.split("/")[3]
        if not self.path.endswith("/content"):
            return self.reply(id)
        first, last = map(int, id.split("-"))
        response = {"body": {"choices": [{"text": "positive", "task": "chat", "finish_reason": "stop"}]}}
        self.send(*(json.dumps({"custom_id": str(row), "response": response}) for row in range(first, last + 1)))

    do_DELETE = do_GET

    def reply(self, id: str) -> None:
        self.send(json.dumps({"id": id, "status": "completed", "output_file_id": id}))

    def send(self, *lines: str) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write("\n".join(lines).encode())


def command(folder: str, suffix: str, count: int) -> list[str]:
    save(source := Path(folder, f"in.{suffix}"), count)
    return [sys.executable, "-m", "headrace_cli", "run", str(source), "-o", f"{folder}/out.{suffix}", *LABELLING]


def main(mode: str, count: str, *rest: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if mode == "labelling":
            subprocess.run([*command(folder, "csv", int(count)), *rest], check=True)
            return
        with HTTPServer(("127.0.0.1", 0), StandIn) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            for suffix in rest or ("csv", "jsonl", "json", "parquet", "xlsx"):
                run = [*command(folder, suffix, int(count)), "--url", f"http://127.0.0.1:{server.server_port}"]
                measured = subprocess.run([sys.executable, "-c", MEASURED, *run], capture_output=True, text=True)
                print(f"{suffix}, {count} rows: {measured.stdout.strip() or measured.stderr}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("labelling", "memory"):
        sys.exit(__doc__)
    main(*sys.argv[1:])
