"""Custom tasks for tests, most of them wrong in some way. An input that is a path names a file that they write to."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from datetime import date, datetime, timedelta
from pathlib import Path

from pydantic import BaseModel, Field, HttpUrl, field_validator

import headrace

VERSION = int(os.environ.get("TASK_VERSION", 1))


class Order(BaseModel):
    code: str
    count: int
    day: date | None = None
    tags: list[str] = []

    @field_validator("code")
    @classmethod
    def known(cls, code):
        if code == "void":
            raise ValueError("that code is void")
        return code


class Receipt(BaseModel):
    total: int
    said: str


class Visit(BaseModel):
    guest: str = Field(pattern=r"(?i)^\w+$")
    start: datetime
    length: timedelta
    link: HttpUrl


def note(key, path, text):
    with open(path, "a") as file:
        print(text, key, file=file)


async def wait_for_file(key, path):
    try:
        note(key, path, f"waiting {os.getpid()}")
        while not os.path.exists(path + ".go"):
            await asyncio.sleep(0.02)
    except asyncio.CancelledError:
        note(key, path, "cancelled")
        raise


def sleep_for_ever(key, path):
    note(key, path, f"waiting {os.getpid()}")
    time.sleep(3600)


def run_a_program(key, path):
    program = subprocess.Popen(["sleep", "3600"])
    note(key, path, f"waiting {program.pid}")
    program.wait()


@headrace.task("visits")
async def visits(visits: list[Visit], context) -> list[Visit]:
    return visits


@headrace.task("order")
async def order(order: Order, context) -> Receipt:
    """Price an order."""
    said = await context.chat(f"say: {order.code} {order.day} {'+'.join(order.tags)}".strip(), max_tokens=99)
    return Receipt(total=2 * order.count, said=said)


@headrace.task("echo")
async def echo(text: str, context):
    return await context.complete(text)


@headrace.task("call")
async def call(options: dict, context):
    """Make the request that the input describes."""
    return [choice.raw for choice in (await context.ask(options.pop("prompt"), **options)).choices]


@headrace.task("narrate")
async def narrate(path: str, context):
    await context.progress({"done": 0})
    await context.send("It says: ")
    await context.progress({"done": 1})
    said = await context.complete("once upon a time", max_tokens=40, stream=True)
    await context.step(wait_for_file, path)
    await context.progress({"done": 2})
    await context.send(".")
    return {"length": len(said)}


@headrace.task("versioned", VERSION)
async def versioned(path: str, context):
    """It changes with the worker's environment, whether or not its version does."""
    word = os.environ.get("WORD", "old")
    said = await context.chat(f"say: {word}")
    await context.step(wait_for_file, path)
    return said


@headrace.task("wait")
async def wait(path: str, context):
    await context.step(note, path, "began")
    step = {"sleep": sleep_for_ever, "program": run_a_program}.get(Path(path).name, wait_for_file)
    await asyncio.gather(context.step(step, path, timeout=3600), context.complete("held", max_tokens=40))


@headrace.task("misbehave")
async def misbehave(how: str, context) -> int:
    match how:
        case "sleep":
            time.sleep(3600)
        case "regex":  # holds the interpreter's lock, so that no other thread runs
            re.match("(a+)+$", "a" * 99 + "b")
        case "raise":
            raise KeyError("lost \ud83d")
        case "fail":
            context.fail("nothing to do")
        case "exit":
            sys.exit(3)
        case "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "cancel":
            raise asyncio.CancelledError
    return how


@headrace.task("die_once")
async def die_once(path: str, context):
    await context.step(note, path, "began")
    if not (mark := Path(path + ".died")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "survived"
