"""Serves fakeredis, for machines with no Redis: `python -m headrace_cli.serve.fake_redis SOCKET_PATH|PORT`.

fakeredis's own server polls for published messages every 10 ms, leaves Nagle's algorithm on, and drops a connection
whose reply outgrows the socket's buffer. This one blocks instead, with a thread for each direction.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from queue import Queue
from threading import Thread
from typing import Any

from fakeredis import FakeRedisConnection, FakeServer
from redis.exceptions import NoScriptError

_HUNG_UP = object()


def serve(address: str) -> None:
    if address.isdigit():
        listener = socket.create_server(("127.0.0.1", int(address)))
    else:
        Path(address).unlink(missing_ok=True)
        os.umask(0o077)  # so that only this user can open the socket
        listener = socket.create_server(address, family=socket.AF_UNIX)
    server = FakeServer()
    while True:
        client, _ = listener.accept()
        if client.family == socket.AF_INET:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        Thread(target=_receive, args=(client, server), daemon=True).start()


def _receive(client: socket.socket, server: FakeServer) -> None:
    connection: Any = FakeRedisConnection(server=server)
    fake = connection.get_socket()
    Thread(target=_reply, args=(client, fake.responses), daemon=True).start()
    try:
        with suppress(OSError):
            while data := client.recv(1 << 16):
                fake.sendall(data)
    finally:
        fake.responses.put(_HUNG_UP)
        connection.disconnect()


def _reply(client: socket.socket, replies: Queue[Any]) -> None:
    with client, suppress(OSError):
        while (reply := replies.get()) is not _HUNG_UP:
            client.sendall(_encode(reply))


def _encode(value: Any) -> bytes:
    match value:
        case None:
            return b"$-1\r\n"
        case int():
            return b":%d\r\n" % value
        case bytes():
            return b"$%d\r\n%s\r\n" % (len(value), value)
        case list() | tuple():
            return b"*%d\r\n" % len(value) + b"".join(map(_encode, value))
        case Exception():
            code = "NOSCRIPT" if isinstance(value, NoScriptError) else "ERR"
            return f"-{code} {' '.join(str(value).split())}\r\n".encode()
    return _encode(str(value).encode())


if __name__ == "__main__":
    serve(sys.argv[1])
