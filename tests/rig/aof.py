"""Reads what happened from Redis's append-only file, which no service can misreport."""

import re
from collections import Counter
from pathlib import Path

from rig.stack import RedisServer

_ACCEPTED = re.compile(rb":name:[^:\r]+:([^\r]+)\r\n\$\d+\r\n(\w+)\r\n")
_ANSWERED = re.compile(rb"HSET\r\n\$\d+\r\n[^\r]+:request:(\w+)\r\n\$6\r\nanswer\r\n")


def times_answered(server: RedisServer) -> Counter[str]:
    """How often an answer was stored under each request id. It needs a file that has not been rewritten."""
    with server.client() as client:
        folder = Path(client.config_get("dir")["dir"])
    log = b"".join(path.read_bytes() for path in folder.glob("appendonlydir/*.incr.aof"))
    names = {uid: name.decode() for name, uid in _ACCEPTED.findall(log)}
    return Counter(names[uid] for uid in _ANSWERED.findall(log))
