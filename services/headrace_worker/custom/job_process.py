"""A job's own process: runs the task's function, and has the worker answer and store its calls."""

import asyncio
import faulthandler
import os
import signal
import socket
import sys
import traceback
from contextlib import suppress

import psutil

from headrace.call_record import CallRecord
from headrace.tasks.errors import TaskError, printable
from headrace.tasks.execution import Output, execute
from headrace_worker.custom.link import Alive, Ask, Done, Failed, Link, Start, Store, Stored
from headrace_worker.custom.modules import Tasks

SHOW_STACK = signal.SIGUSR1  # makes the process print where it is, however it is stuck


def run_job(connection: socket.socket, tasks: Tasks) -> None:
    faulthandler.enable()
    faulthandler.register(SHOW_STACK)
    try:
        asyncio.run(_serve(connection, tasks))
        sys.stdout.flush()
    finally:
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)  # raises if there is no child, which saves a search of all processes
            kill_descendants(psutil.Process())


def kill_descendants(process: psutil.Process) -> None:
    """End the programs that a job's steps started. Once its process has gone, nothing would know of them."""
    for each in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            each.kill()


async def _serve(connection: socket.socket, tasks: Tasks) -> None:
    link = await Link.over(connection)
    if not isinstance(start := await link.receive(), Start):
        return
    link.send(Alive(os.getpid()))
    backend = _Backend(link)
    running = asyncio.create_task(execute(tasks[start.task], start.input, start.job, start.records, backend))
    listening = asyncio.create_task(backend.listen())
    while not any(it.done() for it in (running, listening)):
        await asyncio.wait([running, listening], timeout=start.beat_seconds, return_when=asyncio.FIRST_COMPLETED)
        link.send(Alive(os.getpid()))
    if running.done():  # or else the job was aborted or taken away, and returning cancels its steps
        sys.stdout.flush()
        link.send(_ending(start.task, running))
        await link.flush()


def _ending(task: str, running: asyncio.Task[Output]) -> Done | Failed:
    try:
        return Done(running.result().json)
    except TaskError as error:
        return Failed(printable(str(error)))
    except BaseException as error:
        message = f"the {task} task failed with {type(error).__name__}: {error}"
        return Failed(printable(message), "".join(traceback.format_tb(error.__traceback__)))


class _Backend:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._replies: dict[str, asyncio.Future[CallRecord]] = {}  # by path

    async def ask(self, call: CallRecord, body: str, stream: bool) -> CallRecord:
        return await self._exchange(Ask(call, body, stream))

    async def store(self, call: CallRecord) -> None:
        await self._exchange(Store(call))

    async def listen(self) -> None:
        while isinstance(message := await self._link.receive(), Stored):
            if not (reply := self._replies.pop(message.call.path)).cancelled():
                reply.set_result(message.call)

    async def _exchange(self, message: Ask | Store) -> CallRecord:
        reply = self._replies[message.call.path] = asyncio.Future[CallRecord]()
        self._link.send(message)
        return await reply
