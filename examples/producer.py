"""Sends a file of prompts to a running Headrace, and prints the answers in the file's order.

    python examples/producer.py examples/mixed.jsonl [--url URL]

Each line is a JSON object: "prompt", and any other request fields. A request is named after the file's content and its
line, so after an interruption the same command collects the answers and computes none of them again. A line with
"webhook_url" and "webhook_secret" is also reported there when it ends, with its "metadata".
"""

import argparse
import hashlib
import json
import textwrap
from pathlib import Path

from headrace import Client, HeadraceError


def answer_file(client: Client, path: Path) -> bool:
    """True if every prompt was answered."""
    content = path.read_bytes()
    batch = hashlib.sha256(content).hexdigest()[:16]
    rows = [json.loads(line) for line in content.splitlines() if line.strip()]
    # Submit them all before waiting for any, so that workers can batch them.
    requests = [client.submit(**{"request_id": f"{batch}-{number}", **row}) for number, row in enumerate(rows)]

    answered = True
    for row, request in zip(rows, requests, strict=True):
        print(textwrap.indent(str(row["prompt"]), "> "), flush=True)
        answer = client.wait(request)
        for choice in answer.choices:
            print(f"[{choice.task}] {choice.error or choice.text}\n", flush=True)
        answered &= answer.status == "completed"
    return answered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--url", help="Default: HEADRACE_URL, or http://127.0.0.1:8000.")
    arguments = parser.parse_args()
    try:
        with Client(arguments.url) as client:
            raise SystemExit(not answer_file(client, arguments.file))
    except (HeadraceError, OSError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
