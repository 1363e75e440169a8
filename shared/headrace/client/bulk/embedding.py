"""Turns the rows of an --embed run into requests of many rows each, and reads their vectors back."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from headrace.client.batching import Json
from headrace.client.bulk.question import Question
from headrace.client.bulk.template import Column, RowError, Template, find_column, listing
from headrace.tables.cells import as_text, is_blank
from headrace.tables.table import Outcome, Row, Table

EMBEDDINGS = "/v1/embeddings"

_GROUP_ROWS, _GROUP_CHARACTERS = 128, 1 << 16

Line = tuple[range, str, Json]  # some rows, and the endpoint and the body of the request that answers them


class EmbeddingBuilder:
    """Builds each row's request. Creating it raises InputError if --embed names no column."""

    def __init__(self, table: Table, question: Question) -> None:
        assert question.embed
        self._question = question
        self._text: Callable[[Row], str]
        if column := find_column(question.embed, table):
            self._text = partial(_cell, column)
        elif "{" in question.embed:
            self._text = Template(question.embed).bind(table)
        else:
            raise table.source.error(f"--embed names {question.embed!r}, which is no column; it has {listing(table)}")

    def build(self, row: Row) -> tuple[str, Json]:
        """Return the request for a row, or raise RowError."""
        if row.problem:
            raise RowError(row.problem)
        question = self._question
        body: Json = {"input": [self._text(row)], "encoding_format": "base64", "model": question.model}
        body |= {"dimensions": question.dimensions, "prompt_name": question.prompt_name, "truncate": question.truncate}
        return EMBEDDINGS, body


def _cell(column: Column, row: Row) -> str:
    if is_blank(value := column.of(row)):
        raise RowError(f"it has nothing in {column.spellings[0]}")
    return as_text(value)


def grouped(lines: Iterable[Line], is_apart: Callable[[int], bool]) -> Iterator[Line]:
    """Join the requests of consecutive rows, so that the queue's cost for each row is small."""
    held: Line | None = None
    size = 0
    for rows, endpoint, body in lines:
        size += (length := len(body["input"][0]))
        if held:
            group, _, joined = held
            has_room = len(group) < _GROUP_ROWS and size <= _GROUP_CHARACTERS
            if has_room and group.stop == rows.start and not (is_apart(group.start) or is_apart(rows.start)):
                joined["input"] += body["input"]
                held = range(group.start, rows.stop), endpoint, joined
                continue
            yield held
        held, size = (rows, endpoint, body), length
    if held:
        yield held


def vectors_in(reply: Json) -> list[Outcome]:
    return [Outcome(b64decode(it["embedding"]), "embedding", "stop") for it in reply["data"]]
