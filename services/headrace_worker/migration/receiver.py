"""The receiver's side of a move: reserve pages, fill them, and take the lease."""

import asyncio
import ipaddress
import logging
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from headrace.broker import Unavailable
from headrace.broker.records import LeaseTransfer
from headrace.messages import Endpoint, Move
from headrace.service import CannotStart
from headrace.settings.worker import WorkerSettings
from headrace_worker.engine.interface import MoveError
from headrace_worker.migration.wire import BUFFER_BYTES, FAILURES, Channel, Cut, Offer, Open, Pages, Reply

if TYPE_CHECKING:
    from headrace_worker.engine.paged.connector import Arrival, KVConnector

log = logging.getLogger(__name__)

TakeOver = Callable[[LeaseTransfer, Move], Awaitable[asyncio.Task[None] | None]]  # gives the job's task


class Receiver:
    def __init__(
        self,
        settings: WorkerSettings,
        connector: "KVConnector",
        refusal: Callable[[Open, int], str],
        take_over: TakeOver,
    ) -> None:
        """`refusal` is also told how many other jobs are on their way here."""
        self._settings = settings
        self._connector = connector
        self._refusal = refusal
        self._take_over = take_over
        self._socket = _listen(settings.transfer_host, settings.transfer_port)
        self._channels: set[Channel] = set()
        self._expected: set[Arrival] = set()
        bound, number = self._socket.getsockname()[:2]
        host = settings.transfer_address or (_own_address() if ipaddress.ip_address(bound).is_unspecified else bound)
        self.endpoint = Endpoint(host, number, secrets.token_bytes(32))

    async def run(self) -> None:
        server = await asyncio.start_server(self._answer, sock=self._socket, limit=BUFFER_BYTES)
        try:
            await asyncio.Future()
        finally:
            server.close()
            for channel in self._channels:
                channel.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer, self._settings.transfer_seconds)
        self._channels.add(channel)
        try:
            await channel.accept(self.endpoint.key)
            await self._receive(channel, await channel.expect(Open))
        except (EOFError, ConnectionError):
            pass  # the job has ended, or its sender has thought better of it
        except (*FAILURES, Unavailable) as error:
            log.warning("a move to this worker failed: %s", str(error) or "the sender fell silent")
        finally:
            self._channels.remove(channel)
            channel.close()

    async def _receive(self, channel: Channel, opening: Open) -> None:
        arrival, job = self._connector.arrive(opening.ref), None
        try:
            while not job:
                message, payload = await channel.receive()
                if isinstance(message, Pages):
                    await asyncio.to_thread(arrival.write, message.labels, range(*message.layers), payload)
                elif refusal := self._refusal(opening, len(self._expected - {arrival})):
                    return await channel.send(Reply(refusal))
                elif isinstance(message, Offer):
                    self._expected.add(arrival)
                    if (lacking := await arrival.reserve(message.labels, message.spare)) is None:
                        return await channel.send(Reply("it has no room for the pages"))
                    await channel.send(Reply(lacking=lacking))
                elif isinstance(message, Cut):
                    if not (job := await self._take_over(message.transfer, message.kind)):
                        return await channel.send(Reply("the job has ended or gone on"))
                else:
                    raise MoveError(f"{type(message).__name__} came in the middle of a move")
        finally:
            self._expected.discard(arrival)
            # The engine unpins the pages when the job asks for them. One that never does must not keep them.
            job.add_done_callback(lambda _: arrival.close()) if job else arrival.close()
        await channel.send(Reply())


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise CannotStart(
            f"cannot listen on --transfer-host {host} --transfer-port {port}: {error}; choose another"
        ) from error


def _own_address() -> str:
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError as error:
        raise CannotStart(f"this host's name has no address ({error}); give --transfer-address") from error
