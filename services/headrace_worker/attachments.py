"""Reads the files that a job refers to."""

import asyncio
import hashlib
import logging
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from headrace.messages import Media
from headrace.settings.common import StoreSettings
from headrace.tasks.errors import TaskError
from headrace_worker.engine.interface import Attachment

if TYPE_CHECKING:  # a graph worker is installed without fsspec
    from headrace.files import FileStore

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2
_TRIES_IF_MISSING = 3  # a shared folder may show a new file late


async def attachments_of(media: Sequence[Media], settings: StoreSettings) -> list[Attachment]:
    return [Attachment(each, await _read(each, _store(settings))) for each in media]


async def _read(media: Media, store: "FileStore") -> bytes:
    """Read a job's file. A store that is out of order is waited for, as Redis is, since the job is not at fault."""
    from headrace.files import Missing, StoreError

    misses = 0
    while True:
        try:
            data = await store.read(media.file)
            break
        except Missing:
            if (misses := misses + 1) == _TRIES_IF_MISSING:
                advice = "workers need the same --files-url or --data-dir as gateways"
                raise TaskError(f"the prompt's {media.kind} is missing from the file store; {advice}") from None
        except StoreError as error:
            log.warning("%s; trying again", error)
        await asyncio.sleep(_RETRY_SECONDS)
    if (await asyncio.to_thread(hashlib.sha256, data)).hexdigest() != media.digest:
        raise TaskError(f"the prompt's {media.kind} was damaged in the file store")
    return data


@cache
def _store(settings: StoreSettings) -> "FileStore":
    from headrace.files import FileStore

    return FileStore(settings)
