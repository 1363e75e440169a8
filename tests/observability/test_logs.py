"""What a service's stderr looks like. Each test has an interpreter of its own, since logging is a process's."""

import json
import os
import pty
import re
import select
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime

import pytest

from rig.stack import PATIENCE, clean_environment

PRELUDE = """
import asyncio, logging, threading, warnings
from headrace.observability.logs import about, configure_logs
from headrace.settings.common import CommonSettings
logging.getLogger("early").addHandler(logging.StreamHandler())
configure_logs("worker", CommonSettings(), "host-12-graph")
log, secret = logging.getLogger("headrace_worker"), "my " + "prompt"
"""
HOSTILE = "a\nforged\r\x1b[2J\x9b\u202e\u2028\ud800 é"
SAY_HOSTILE = f"with about('first', 'u:0'): log.warning('%s', {HOSTILE!a})\nlog.info('plain')"
CRASHES = """
def fail(): raise ValueError(secret)
class Doomed:
    def __del__(self): fail()
async def forgotten(): fail()
async def main(): asyncio.create_task(forgotten()); await asyncio.sleep(0.001)
(thread := threading.Thread(target=fail)).start(); thread.join()
Doomed()
asyncio.run(main())
try: open("/no/such/file")
except OSError: raise ExceptionGroup("several", [KeyError(secret)])
"""


def printed(code: str, terminal: bool = False, **variables: str) -> list[str]:
    command, env = [sys.executable, "-c", PRELUDE + code], clean_environment(TERM="xterm", NO_COLOR="") | variables
    reader, writer = pty.openpty() if terminal else os.pipe()
    with subprocess.Popen(command, stderr=writer, env=env) as child, open(reader, "rb", buffering=0) as source:
        os.close(writer)
        output = b""
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while chunk := source.read(4096):
                output += chunk
        child.wait(PATIENCE)
    return output.decode().splitlines()


def test_away_from_a_terminal_a_line_is_a_json_object_in_utc() -> None:
    began = datetime.now(UTC).replace(microsecond=0)
    lines = printed(SAY_HOSTILE, TZ="XXX-9")
    tagged, plain = map(json.loads, lines)
    assert all(line.isascii() and line.isprintable() for line in lines)
    assert re.fullmatch(r"[\d-]{10}T[\d:]{8}\.\d{3}Z", time := tagged.pop("time"))
    assert began <= datetime.fromisoformat(time) <= datetime.now(UTC)
    common = {"service": "worker", "name": "host-12-graph"}
    assert tagged == {"level": "WARNING", "message": HOSTILE, "request_id": "first", "job": "u:0", **common}
    assert plain.keys() == {"time", "level", "message", *common}


@pytest.mark.parametrize(
    ("terminal", "variables", "coloured"),
    [(True, {}, True), (True, {"NO_COLOR": "1"}, False), (False, {"HEADRACE_LOG_FORMAT": "text"}, False)],
)
def test_text_is_aligned_and_cannot_drive_the_terminal(terminal, variables, coloured) -> None:
    lines = printed(SAY_HOSTILE, terminal, **variables)
    bare = [re.sub(r"\x1b\[[\d;]+m", "", line) for line in lines]
    assert (bare != lines) == coloured
    assert [line[9 if terminal else 20 :] for line in bare] == [
        r"WARNING worker graph a\nforged\r\x1b[2J\x9b\u202e\u2028\ud800 é  [first]",
        "INFO    worker graph plain",
    ]


def test_libraries_go_the_same_way_once_and_draw_no_bars() -> None:
    code = """
import huggingface_hub.utils as hub, tqdm, transformers
for name in ("early", "uvicorn.error", "arq.worker", "huggingface_hub.file_download", "transformers.modeling_utils"):
    logging.getLogger(name).warning("two\\nlines")
    logging.getLogger(name).info("chatter")
warnings.warn("old")
list(hub.tqdm(range(3))), list(tqdm.tqdm(range(3)))
"""
    lines = [json.loads(line) for line in printed(code, terminal=True, HEADRACE_LOG_FORMAT="json", CI="")]
    assert [it["library"] for it in lines] == ["early", "uvicorn", "arq", "huggingface_hub", "transformers", "warnings"]
    assert lines[0]["message"] == "two\nlines" and lines[-1]["message"].startswith("UserWarning: old")


@pytest.mark.parametrize("level", ["info", "debug"])
def test_uncaught_exceptions_are_fields_and_have_their_text_only_at_debug(level: str) -> None:
    lines = [json.loads(line) for line in printed(CRASHES, HEADRACE_LOG_LEVEL=level)]
    assert [line["level"] for line in lines] == ["ERROR", "WARNING", "ERROR", "CRITICAL"]
    assert all("in fail" in line["exception"] and "ValueError" in line["exception"] for line in lines[:3])
    assert "KeyError" in lines[3]["exception"] and "No such file" in lines[3]["exception"]
    assert {"my prompt" in json.dumps(line) for line in lines} == {level == "debug"}


def test_a_log_that_nobody_reads_holds_nothing_up_and_counts_what_it_dropped():
    code = "for n in range(20_000): log.info('line %d', n)\nprint('done', flush=True); input(); log.info('last')"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", PRELUDE + code], env=clean_environment(), **pipes) as service:
        try:
            assert select.select([service.stdout], [], [], PATIENCE)[0]
            kept = os.read(service.stderr.fileno(), 1 << 24).splitlines()
            later = service.communicate(b"\n", PATIENCE)[1].splitlines()
        finally:
            service.kill()
    assert [json.loads(line)["message"] for line in [kept[-1], *later]] == [
        f"line {len(kept) - 1}",
        f"{20_000 - len(kept)} lines were dropped, since nothing was reading the log",
        "last",
    ]
