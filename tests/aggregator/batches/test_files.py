import asyncio
import os
import random
import stat
from collections import Counter

import fsspec
import httpx
import openai
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from openai.types import FileObject

from headrace.files import CHUNK, FileStore, Missing, NoRoom, StoreError
from headrace.service import CannotStart
from headrace.settings.common import FileSettings
from rig.batching import graph_row, ids_of, toy_row
from rig.disk import MB, SmallDisk, pretend
from rig.stack import wait_for


def test_a_file_comes_back_byte_for_byte_until_it_is_deleted(shared, api):
    content = random.Random(1).randbytes(2 * CHUNK + 17) + b"\r\n--"
    reply = api.files.with_raw_response.create(file=("../données.jsonl", content), purpose="batch")
    file = FileObject.model_validate(reply.http_response.json())
    assert (file.bytes, file.filename, file.expires_at - file.created_at) == (len(content), "../données.jsonl", 2592000)
    assert (api.files.retrieve(file.id), api.files.content(file.id).content) == (file, content)
    path = shared.files / "content" / file.id
    assert (path.exists(), stat.S_IMODE(path.parent.stat().st_mode)) == (True, 0o700)

    assert api.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        api.files.content(file.id)
    wait_for(lambda: not path.exists() and not shared.deployment.keys(f"*{file.id}"), "the file to be removed")


def test_files_can_be_deleted_while_they_are_listed(api):
    ids = [api.upload(b"", purpose="user_data") for _ in range(5)]
    assert [file.id for file in api.files.list(purpose="user_data", limit=2)] == ids[::-1]
    with pytest.raises(openai.BadRequestError, match="purpose is user_data"):
        api.start(ids[0])
    assert [api.files.delete(file.id).id for file in api.files.list(purpose="user_data", order="asc", limit=2)] == ids
    assert not set(ids) & {file.id for file in api.files.list()}


def test_a_batch_outlives_its_input_and_expires_with_its_output(shared, api):
    shared.worker.gate.hold(1)
    rows, soon = [*map(toy_row, range(300)), graph_row(0)], {"anchor": "created_at", "seconds": 1}
    file = api.upload(rows)
    lasting, brief = api.start(file), api.start([graph_row(0)], output_expires_after=soon)
    api.files.delete(file)
    expiring = api.upload(b"x", expires_after=soon)
    wait_for(lambda: not shared.deployment.keys(f"*{brief}*"), "the batch to be forgotten")
    wait_for(lambda: not any(it.filename.startswith(brief) for it in api.files.list()), "its output to expire")
    wait_for(lambda: not (shared.files / "content" / expiring).exists(), "the file to expire")
    assert brief not in [batch.id for batch in api.batches.list()]

    shared.worker.gate.open()
    assert ids_of(api.results(lasting)[0]) == ids_of(rows)
    wait_for(lambda: not (shared.files / "content" / file).exists(), "the input to be removed")


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        ({"json": {}}, 400, "must be multipart/form-data"),
        ({"files": {"file": b"x"}}, 400, "needs the field purpose"),
        ({"files": {"other": b"x"}, "data": {"purpose": "batch"}}, 400, "needs the field file"),
        ({"files": {"file": b"x"}, "data": {"purpose": "fine-tune"}}, 400, "must be batch"),
        ({"files": {"file": b"x"}, "data": {"purpose": "batch", "expires_after[seconds]": "0"}}, 400, "from 1 to"),
        ({"files": [("file", b"x"), ("file", b"y")]}, 400, "more than one file"),
        ({"files": {"file": b"x" * 5_000_001}}, 413, "more than 5000000 bytes"),
        ({"files": {"file": b"x", "other": b"x" * 70_000}}, 413, "beside its file"),
        ({"content": PART + b"cut short", "headers": FORM}, 400, "ends before its last boundary"),
        ({"content": b"--b\r\nno header\r\n", "headers": FORM}, 400, "not a valid multipart form"),
    ],
)
def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(shared, api, sent, status, words):
    def stored() -> set[str]:
        return {path.name for path in shared.files.glob("content/*")}

    before, key = stored(), {"Authorization": f"Bearer {api.api_key}"}
    with httpx.Client(headers=key, verify=False, trust_env=False, timeout=60) as client:
        reply = client.post(f"{api.url}/v1/files", **sent)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True), reply.text
    wait_for(lambda: stored() <= before, "the upload to be removed")


async def test_the_store_works_at_any_fsspec_url():
    store, content = FileStore(FileSettings(files_url="memory://bucket/root")), b"0123456789" * CHUNK
    async with store.writing("parts/a/b") as writer:
        await writer.write(content)
    assert fsspec.filesystem("memory").size("bucket/root/parts/a/b") == len(content)
    assert b"".join([chunk async for chunk in store.chunks("parts/a/b", len(content))]) == content
    with pytest.raises(Missing, match="shorter"):
        await store.read("parts/a/b", len(content) - 1, len(content) + 1)
    for _ in range(2):
        await store.remove("parts/a")
    with pytest.raises(Missing):
        await store.read("parts/a/b")


@pytest.mark.parametrize("kind", ["unnamed files", "named files", "remote"])
async def test_a_write_that_fails_leaves_no_file(tmp_path, monkeypatch, kind):
    if kind == "named files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    store = FileStore(FileSettings(files_url=f"memory://{tmp_path}" if kind == "remote" else str(tmp_path)))
    with pytest.raises(ZeroDivisionError):
        async with store.writing("content/a") as writer:
            await writer.write(bytes(2 * CHUNK))
            raise ZeroDivisionError
    with pytest.raises(Missing):
        await store.read("content/a")
    for content in (b"first", b"again"):
        async with store.writing("content/a") as writer:
            await writer.write(content)
        assert await store.read("content/a") == content


async def test_writers_together_leave_the_reserve(stack, monkeypatch):
    disk = SmallDisk(stack, 32 * MB)
    if not disk.real:
        monkeypatch.setattr(os, "statvfs", os.statvfs)  # so that it is put back
        pretend(str(disk.path), disk.size)
    store = FileStore(FileSettings(data_dir=disk.path, disk_reserve_mb=21))

    async def write(name: int) -> None:
        async with store.writing(f"media/{name}") as writer:
            await writer.write(bytes(3 * MB))

    outcomes = await asyncio.gather(*map(write, range(12)), return_exceptions=True)
    assert Counter(map(type, outcomes)) == {type(None): 3, NoRoom: 9}
    assert len(list(disk.path.glob("files/media/*"))) == 3


def test_a_store_that_fsspec_does_not_know_stops_the_start():
    with pytest.raises(CannotStart, match=r"--files-url.*nowhere"):
        FileStore(FileSettings(files_url="nowhere://bucket"))


async def test_a_mistyped_bucket_is_not_created():
    class Buckets(MemoryFileSystem):
        """As on S3, a path begins with its bucket."""

        protocol, root_marker, store, pseudo_dirs = "buckets", "", {}, ["", "right"]
        _strip_protocol = classmethod(lambda cls, path: path.removeprefix("buckets://"))

    fsspec.register_implementation("buckets", Buckets, clobber=True)
    async with FileStore(FileSettings(files_url="buckets://right/files")).writing("a/b") as writer:
        await writer.write(b"text")
    with pytest.raises(StoreError, match="bucket does not exist"):
        async with FileStore(FileSettings(files_url="buckets://wrnog/files")).writing("a/b"):
            pass
    assert list(Buckets.store) == ["right/files/a/b"] and "wrnog" not in Buckets.pseudo_dirs
