"""Rows for batches, and a deployment's Batch API as the openai package sees it."""

import json
from collections.abc import Iterable
from typing import Any

import httpx
import openai
from openai.types import Batch

from rig.stack import PATIENCE, wait_for
from rig.toy import TOY

Json = dict[str, Any]

ENDINGS = ("completed", "failed", "expired", "cancelled")


def row(custom_id: Any, url: str = "/v1/completions", **body: Any) -> Json:
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def graph_row(number: int) -> Json:
    prompt = f"Edges: A -> B: {number + 1}, B -> C: 1, A -> C: {number + 9}. What is the shortest path from A to C?"
    return row(f"graph-{number}", prompt=prompt)


def solves(line: Json) -> bool:
    """Whether the line has the answer to its own graph row."""
    return f"total weight of {int(line['custom_id'].removeprefix('graph-')) + 2}." in text_of(line)


def toy_row(number: int, **body: Any) -> Json:
    return row(f"toy-{number}", prompt=f"toy-{number}", **TOY | body)


def text_of(line: Json) -> str:
    return line["response"]["body"]["choices"][0]["text"]


def ids_of(lines: Iterable[Json]) -> list[Any]:
    return [line["custom_id"] for line in lines]


def jsonl(rows: Iterable[Json | bytes]) -> bytes:
    return b"".join((it if isinstance(it, bytes) else json.dumps(it).encode()) + b"\n" for it in rows)


class Api(openai.OpenAI):
    def __init__(self, url: str, key: str = "none", retries: int = 0) -> None:
        http = openai.DefaultHttpxClient(verify=False, trust_env=False)
        super().__init__(base_url=f"{url}/v1", api_key=key, max_retries=retries, timeout=PATIENCE, http_client=http)
        self.url = url

    def upload(self, content: Iterable[Json | bytes] | bytes, **options: Any) -> str:
        data = content if isinstance(content, bytes) else jsonl(content)
        return self.files.create(file=("rows.jsonl", data), **{"purpose": "batch"} | options).id

    def start(self, content: Iterable[Json | bytes] | bytes | str, **options: Any) -> str:
        """Takes a file's id, or what to upload."""
        file = content if isinstance(content, str) else self.upload(content)
        options = {"endpoint": "/v1/completions", "completion_window": "24h"} | options
        return self.batches.create(input_file_id=file, **options).id

    def when(self, id: str, condition: Any, what: str, seconds: float = PATIENCE) -> Batch:
        """The batch, once the condition holds. It waits through outages."""

        def look() -> Batch | None:
            try:
                batch = self.batches.retrieve(id)
            except (openai.APIConnectionError, openai.InternalServerError, httpx.TransportError):
                return None
            return batch if condition(batch) else None

        return wait_for(look, what, seconds, every=0.05)

    def completed(self, id: str, rows: int) -> Batch:
        return self.when(id, lambda batch: batch.request_counts.completed >= rows, f"{rows} rows to complete")

    def ended(self, id: str) -> Batch:
        return self.when(id, lambda batch: batch.status in ENDINGS, "the batch to end")

    def results(self, id: str) -> tuple[list[Json], list[Json]]:
        """The lines of the output file and of the error file."""
        batch = self.ended(id)
        output, errors = (
            [json.loads(line) for line in self.files.content(file).content.splitlines()] if file else []
            for file in (batch.output_file_id, batch.error_file_id)
        )
        counts = batch.request_counts
        assert (counts.completed, counts.failed, counts.total) == (len(output), len(errors), len(output + errors))
        return output, errors
