"""Attaches the files that a row's columns name to its prompt."""

from pathlib import Path
from typing import Any

from headrace.client.parts import image, is_url, recording, video
from headrace.tables.cells import as_text, is_blank
from headrace.tables.table import Row, Table
from headrace_cli.run.options import Options
from headrace_cli.run.template import Column, Unanswerable, find_column, listing

Json = dict[str, Any]

_PARTS = {"image": image, "video": video}  # by flag


class MediaColumns:
    def __init__(self, table: Table, options: Options) -> None:
        self._folder, self._detail = options.file.parent, options.detail
        self._columns: list[tuple[str, Column]] = []
        for kind, name in options.media:
            if (column := find_column(name, table)) is None:
                raise table.source.error(f"--{kind} names {name!r}, which is none of its columns: {listing(table)}")
            self._columns.append((kind, column))

    def attached(self, body: Json, row: Row) -> Json:
        """As a chat whose last user message begins with the files. Raises Unanswerable."""
        if not self._columns:
            return body
        parts = self._parts(row)
        body = {"temperature": 0} | body | {"task": "chat"}
        prompt = body.pop("prompt", None)
        messages = body.get("messages") or [{"role": "user", "content": prompt}]
        turns = list(messages) if isinstance(messages, list) else []
        asking = [at for at, turn in enumerate(turns) if isinstance(turn, dict) and turn.get("role") == "user"]
        if not asking or not isinstance(content := turns[asking[-1]].get("content"), str | list):
            raise Unanswerable("it has no user message for its files to go with")
        rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turns[asking[-1]] = turns[asking[-1]] | {"content": parts + rest}
        return body | {"messages": turns}

    def only_recording(self, row: Row) -> str:
        """As a body's `file`. Raises Unanswerable."""
        part, *others = self._parts(row)
        if others:
            raise Unanswerable(f"it names {1 + len(others)} recordings; give each a row of its own")
        return str(part["input_audio"]["data"])

    def _parts(self, row: Row) -> list[Json]:
        parts = [self._part(kind, name) for kind, column in self._columns for name in _names(column.of(row))]
        if not parts:
            raise Unanswerable(f"it names no file in {' or '.join(it.spellings[0] for _, it in self._columns)}")
        return parts

    def _part(self, kind: str, name: str) -> Json:
        try:
            source = name if is_url(name) else self._path(name)
            return recording(source) if kind == "audio" else _PARTS[kind](source, detail=self._detail)
        except (OSError, ValueError) as error:
            raise Unanswerable(f"cannot read {name[:200]}: {getattr(error, 'strerror', None) or error}") from error

    def _path(self, name: str) -> Path:
        """Beside the table, or else in the current folder. The table may come from Windows."""
        paths = [Path(spelling).expanduser() for spelling in (name, name.replace("\\", "/"))]
        places = [folder / path for path in paths for folder in (self._folder, Path())]
        if found := next((place for place in places if place.is_file()), None):
            return found
        raise Unanswerable(f"there is no file {name[:200]}, beside the table or in the current folder")


def _names(cell: object) -> list[str]:
    """Without the quotes that Windows puts around a copied path."""
    return [as_text(it).strip().strip('"') for it in (cell if isinstance(cell, list) else [cell]) if not is_blank(it)]
