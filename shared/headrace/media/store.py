"""Keeps media in the file store, by tenant and hash, for as long as a request claims them."""

from contextlib import suppress

from msgspec.structs import replace

from headrace.broker.batch_store import BatchStore
from headrace.files import FileStore, Missing
from headrace.messages import Media
from headrace.service import new_id


class MediaStore:
    def __init__(self, batch_store: BatchStore, files: FileStore) -> None:
        self._batch_store = batch_store
        self._files = files

    async def keep(self, media: Media, data: bytes, tenant: str, uid: str) -> Media:
        """Store the bytes, and return `media` with its `file`. Call it just before the request `uid` is submitted."""
        contents = f"media/tenant={tenant}/{media.digest}"
        if known := await self._batch_store.claim_media(uid, contents):
            with suppress(Missing):  # a store that lost the file gets it again
                await self._files.read(known, len(data) - 1, len(data))
                return replace(media, file=known)
        # A fresh name, so that nobody writes a file that another reads or is about to remove.
        name = f"{contents}.{new_id()}"
        await self._batch_store.claim_media(uid, contents, name)
        async with self._files.writing(name) as file:
            await file.write(data)
        await self._batch_store.share_media(contents, name)
        return replace(media, file=name)
