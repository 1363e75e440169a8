"""Supplies the embeddings of prompts' media: from a cache, or from an encoder that works in slices between steps.

Encoding shares the engine's thread, since a second pool of threads would fight the forward pass for the same cores.
Only decoding files happens on another.
"""

import hashlib
import json
import time
from collections import OrderedDict
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol

import numpy as np

from headrace.media import BadMedia
from headrace.messages import MediaKind, VisionConfig
from headrace_worker.engine.interface import Attachment, EngineError, Generation
from headrace_worker.engine.models.config import VisionShape
from headrace_worker.engine.sampling.draw import Floats
from headrace_worker.engine.sequence import SequenceGroup

_SLICE, _SHORT_SLICE = 0.05, 0.005  # seconds between steps; the latter while a higher priority is running
_CACHED_BYTES = 128 << 20
_AHEAD = 2  # files that are decoded before their turn
_TURNS = 16  # of so many parts, one is the oldest group's whatever its priority

Encoding = Generator[None, None, Floats]
Embeddings = dict[int, Floats]  # by the tokens of `tokens_of`


class Encoder(Protocol):
    def parts(self, attachment: Attachment) -> list[Any]:
        """Decode a file into parts that are encoded apart. Called on another thread."""

    def encode(self, part: Any) -> Encoding:
        """Yields every few milliseconds, and returns one row for each token. Only the latest call may go on."""


class VisionEncoder:
    """Encodes a picture tile by tile, through a model's vision tower."""

    def __init__(self, vision: VisionConfig, shape: VisionShape, tower: Callable[[Floats], Encoding]) -> None:
        """`tower` takes one tile's pixels, by channel, row and column."""
        self._vision = vision
        self._tower = tower
        self._mean, self._spread = (np.array(it, np.float32)[:, None, None] for it in (shape.mean, shape.spread))

    def parts(self, attachment: Attachment) -> list[Any]:
        return tiles_of(self._vision, attachment)

    def encode(self, part: Any) -> Encoding:
        return self._tower((np.asarray(part).transpose(2, 0, 1) - self._mean) / self._spread)


def tiles_of(vision: VisionConfig, attachment: Attachment) -> list[Any]:
    from headrace.media.pictures import cut, decode_picture  # it needs the media extra

    rows, columns = attachment.media.options["grid"]
    return cut(vision, decode_picture(attachment.data), (rows, columns))


@dataclass(eq=False)
class _File:
    name: bytes
    attachment: Attachment | None  # until it is encoded
    parts: Future[list[Any]] | None = None
    done: list[Floats] = field(default_factory=list)


class Embedder:
    def __init__(self, encoders: Mapping[MediaKind, Encoder]) -> None:
        self.encoded = self.reused = 0  # files
        self.advances = 0
        self._encoders = encoders
        self._decoder = ThreadPoolExecutor(1, "media")
        self._waiting: dict[SequenceGroup, list[_File]] = {}
        self._cache: OrderedDict[bytes, _File] = OrderedDict()  # the longest unused first
        self._cached_bytes = 0
        self._current: tuple[_File, Encoding] | None = None
        self._turn = 0

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, group: SequenceGroup) -> None:
        if group in self._waiting:
            return
        files = self._waiting[group] = []
        for attachment in group.generation.attachments:
            media = attachment.media
            if media.kind not in self._encoders:
                group.end(EngineError(f"this worker's model takes no {media.kind}"))
                return
            name = _name_of(attachment, group.generation.salt)
            awaited = (file for others in self._waiting.values() for file in others if file.name == name)
            if name in self._cache:
                self._cache.move_to_end(name)
            known = self._cache.get(name) or next(awaited, None)
            self.reused += known is not None
            files.append(known or _File(name, attachment))

    def forget(self, group: SequenceGroup) -> None:
        for file in self._waiting.pop(group, ()):
            if not any(file in files for files in self._waiting.values()):
                if file.parts:
                    file.parts.cancel()
                if self._current and self._current[0] is file:
                    self._current = None

    def reset(self) -> None:
        for group in list(self._waiting):
            self.forget(group)

    def close(self) -> None:
        self._decoder.shutdown(wait=False, cancel_futures=True)

    def work(self, running: int | None) -> dict[SequenceGroup, Embeddings]:
        """Encode for one slice, and return the groups that are ready. `running` is the batch's highest priority."""
        urgency = min(group.generation.priority for group in self._waiting)
        end = time.monotonic() + (_SHORT_SLICE if running is not None and running < urgency else _SLICE)
        while time.monotonic() < end and (self._current or self._begin(patient=running is None)):
            if self._advance():
                break
        ready = {}
        for group, files in list(self._waiting.items()):
            if not group.error and not any(file.attachment for file in files):
                ready[group] = dict(pair for file in self._waiting.pop(group) for pair in _embeddings(file).items())
        return ready

    def _begin(self, patient: bool) -> bool:
        """Start on the next part, if it is decoded. With nothing else to do, wait a little for that."""
        groups = [group for group in self._waiting if not group.error]
        if self._turn % _TURNS != _TURNS - 1:
            groups.sort(key=lambda group: group.generation.priority)
        queue = ((file, file.attachment) for group in groups for file in self._waiting[group] if file.attachment)
        upcoming = list(islice(queue, 1 + _AHEAD))
        for file, attachment in upcoming:
            file.parts = file.parts or self._decoder.submit(self._encoders[attachment.media.kind].parts, attachment)
        if not upcoming:
            return False
        file, attachment = upcoming[0]
        assert file.parts
        if not wait([file.parts], _SHORT_SLICE if patient else 0).done:
            return False
        try:
            part = file.parts.result()[len(file.done)]
        except BadMedia as error:
            for group in groups:
                if file in self._waiting[group]:
                    group.end(EngineError(f"the prompt's {attachment.media.kind} cannot be used: {error}"))
            return False
        self._turn += 1
        self._current = file, self._encoders[attachment.media.kind].encode(part)
        return True

    def _advance(self) -> bool:
        """Run the current encoding up to its next yield. Returns True if that finished a file."""
        assert self._current
        self.advances += 1
        file, encoding = self._current
        try:
            next(encoding)
            return False
        except StopIteration as end:
            self._current = None
            file.done.append(end.value)
        assert file.parts
        if len(file.done) < len(file.parts.result()):
            return False
        file.attachment = file.parts = None
        self.encoded += 1
        self._cache[file.name] = file
        self._cached_bytes += sum(rows.nbytes for rows in file.done)
        while self._cached_bytes > _CACHED_BYTES:
            self._cached_bytes -= sum(rows.nbytes for rows in self._cache.popitem(last=False)[1].done)
        return True


def tokens_of(generation: Generation) -> list[int]:
    """Return the prompt with a negative token, made from the file's hash, in the place of each embedding.

    So whatever compares or hashes tokens tells one picture from another, and needs no embedding for that.
    """
    tokens = list(generation.prompt)
    for attachment in generation.attachments:
        places = [at for start, length in attachment.media.spans for at in range(start, start + length)]
        for at, token in zip(places, _tokens(_name_of(attachment, generation.salt), len(places)), strict=True):
            tokens[at] = token
    return tokens


def _name_of(attachment: Attachment, salt: str) -> bytes:
    """Make a file's cache key. It has the salt, so that a hit's speed says nothing of another tenant's files."""
    media = attachment.media
    return json.dumps([salt, media.kind, media.digest, media.options], sort_keys=True).encode()


def _tokens(name: bytes, count: int) -> list[int]:
    return [int(it) for it in np.frombuffer(hashlib.shake_128(name).digest(8 * count), "<i8") | np.int64(-(2**63))]


def _embeddings(file: _File) -> Embeddings:
    rows = [row for part in file.done for row in part]
    return dict(zip(_tokens(file.name, len(rows)), rows, strict=True))
