"""`headrace status --watch` on a real terminal and in a pipe, and the frames that it lays out."""

import fcntl
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import termios
from collections.abc import Callable, Iterator

import pytest
from rich.cells import cell_len as width

from headrace import Client
from headrace_cli.failure import Exit
from headrace_cli.operate.report import Snapshot, fetch
from headrace_cli.operate.watch import History, frame
from rig.stack import HEADRACE, Process, Stack, clean_environment, wait_for

GRAPH = "Edges: A -> B: 1. What is the shortest path from A to B?"
NAME, SPELLED = "水\x1b[2J\n\u202eend", r"水\x1b[2J\n\u202eend"
RESTORED = b"\x1b[?25h\x1b[?1049l"  # the cursor is shown, and the alternate screen left
WATCH = [*HEADRACE, "status", "--watch", "0.1"]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Process]:
    with Stack(tmp_path_factory.mktemp("watch"), lease_seconds=3600) as stack:
        stack.fake_redis()
        stack.aggregator()
        worker, gateway = stack.worker(tasks="graph", name=NAME), stack.gateway()
        worker.ready()
        yield gateway.ready()


@pytest.fixture(scope="module")
def snapshot(gateway: Process) -> Snapshot:
    with Client(gateway.url) as client:
        return fetch(client)


class Tty:
    def __init__(self) -> None:
        self.ours, self.theirs = pty.openpty()
        self.output = b""

    def resize(self, columns: int, lines: int) -> None:
        fcntl.ioctl(self.ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def read(self) -> bytes:
        while select.select([self.ours], [], [], 0)[0]:
            self.output += os.read(self.ours, 1 << 16)
        return self.output

    def screen(self) -> str:
        """The latest whole frame, without its styles."""
        frames = self.read().decode(errors="ignore").split("\x1b[H")[1:-1]
        return re.sub(r"\x1b\[[0-9;]*m|\r| +(?=\r|$)", "", frames[-1]) if frames else ""

    def shows(self, pattern: str) -> None:
        wait_for(lambda: re.search(pattern, self.screen()), f"{pattern} on the screen")


def test_a_terminal_is_redrawn_in_place_through_a_restart_and_left_as_it_was(gateway: Process) -> None:
    tty = Tty()
    tty.resize(100, 30)
    env = clean_environment(HEADRACE_URL=gateway.url, TERM="xterm", COLUMNS="", LINES="", PYTHONUTF8="1")
    # It has to be the controlling terminal, for Ctrl-C to be a signal.
    leader = "import os, sys, signal; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL)"
    leader += "; os.execv(sys.argv[1], sys.argv[1:])"
    process = subprocess.Popen([HEADRACE[0], "-c", leader, *WATCH], stdin=tty.theirs, env=env)
    try:
        tty.shows(r"Throughput +0 tokens/s.*▁")
        assert SPELLED in tty.screen()
        with Client(gateway.url) as client:
            client.ask(GRAPH)
        tty.shows(r"Queue wait +p50 \d")

        gateway.kill()
        tty.shows("no news for .*cannot reach")
        assert SPELLED in tty.screen()
        gateway.start()
        wait_for(lambda: "no news" not in tty.screen(), "the gateway to be seen again")

        tty.resize(40, 8)
        wait_for(lambda: len(tty.screen().split("\n")) <= 8, "a smaller frame")
        assert max(map(width, tty.screen().split("\n"))) < 40
        os.write(tty.ours, b"\x03")
        wait_for(lambda: tty.read().endswith(RESTORED), "the terminal to be restored")
        assert process.wait() == 0
        assert b"\x1b[2J" not in tty.output
    finally:
        process.kill()
        process.wait()
        os.close(tty.ours)
        os.close(tty.theirs)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT])
def test_the_terminal_is_restored_while_suspended_and_after_a_signal(gateway: Process, number: signal.Signals) -> None:
    tty = Tty()
    tty.resize(100, 30)
    process = subprocess.Popen(WATCH, stdout=tty.theirs, env=clean_environment(HEADRACE_URL=gateway.url, TERM="xterm"))
    try:
        tty.shows("Workers")
        process.send_signal(signal.SIGTSTP)
        wait_for(lambda: tty.read().endswith(RESTORED), "the terminal to be restored")
        os.waitpid(process.pid, os.WUNTRACED)
        tty.output = b""
        process.send_signal(signal.SIGCONT)
        tty.shows("Workers")
        assert tty.output.startswith(b"\x1b[?1049h")
        process.send_signal(number)
        wait_for(lambda: tty.read().endswith(RESTORED), "the terminal to be restored")
        assert process.wait() == 0
    finally:
        process.kill()
        process.wait()
        os.close(tty.ours)
        os.close(tty.theirs)


def test_a_pipe_gets_plain_frames_or_json_lines_until_it_is_closed(gateway: Process) -> None:
    def lines(count: int, *flags: str) -> list[bytes]:
        env = clean_environment(HEADRACE_URL=gateway.url, PYTHONIOENCODING="ascii")
        with subprocess.Popen([*WATCH, *flags], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            found = [process.stdout.readline() for _ in range(count)]
            process.stdout.close()
            assert (process.stderr.read(), process.wait()) == (b"", 0)
        return found

    text = b"".join(lines(60))
    assert text.count(b"Headrace at") > 1 and b"\x1b" not in text
    assert [json.loads(line)["workers"][0]["name"] for line in lines(2, "--json")] == [NAME, NAME]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "soon"])
def test_a_bad_interval_is_one_line(headrace: Callable, seconds: str) -> None:
    outcome = headrace("status", f"--watch={seconds}")
    assert outcome.code == Exit.BAD_SETTING and f"'{seconds}' is not a number of seconds" in outcome.err


def crowded(snapshot: Snapshot) -> Snapshot:
    [worker] = snapshot.overview["workers"]
    worker = worker | {"model": "org/" + "m" * 60, "kind": "text", "places": 8}
    worker["figures"] = {"jobs": 2, "pages": 10, "pages_used": 5}
    lane = {"task": "chat", "model": "m", "revision": "", "priority": "low", "tenant": "acme"}
    queue = lane | {"waiting": 3, "running": 0, "oldest_seconds": 1, "workers": 0}
    letter = {"time": 0, "tenant": "acme", "id": "r", "index": 0, "task": "chat", "reason": NAME}
    counts = {"total": 200, "completed": 49, "failed": 1}
    batch = {"id": "batch_1", "tenant": "acme", "status": "in_progress", "created_at": 0, "request_counts": counts}
    batch["pace"] = {"rows_per_second": 5, "seconds_left": 30}
    many = {"workers": [worker] * 30, "queues": [queue], "dead_letters": [letter] * 20, "dead_letter_count": 90}
    return Snapshot(snapshot.overview | many, [batch])


@pytest.mark.parametrize(("columns", "height"), [(200, 100), (79, 24), (50, 15), (10, 3), (1, 1)])
def test_a_frame_fits_and_says_what_it_leaves_out(snapshot: Snapshot, columns: int, height: int) -> None:
    lines = [line.plain for line in frame("Title", "", crowded(snapshot), History(), columns, height)]
    assert len(lines) <= height and max(map(width, lines)) <= columns
    assert all(line.isprintable() for line in lines)
    if height == 24:
        shown = r"no worker takes chat on m.*Workers \(\d of 30\).*2/8.*████░░░░ 50%.*50/200.*25%.*\(\d of 90\)"
        assert re.search(shown, " ".join(lines))
    if height == 100:
        assert re.search(r"batch_1 .* 30s *\n", "\n".join(lines))


def test_a_worker_without_heartbeats_is_silent_and_a_recent_death_is_told(snapshot: Snapshot) -> None:
    [worker], now = snapshot.overview["workers"], snapshot.overview["totals"]["time"]
    workers = [worker | {"name": "hung", "silent": True}, worker | {"name": "well"}]
    deaths = [{"name": "lately", "time": now - 10}]
    changed = Snapshot(snapshot.overview | {"workers": workers, "deaths": deaths}, [])
    shown = "\n".join(line.plain for line in frame("Title", "", changed, History(), 200, 100))
    assert re.search(r"hung .* silent .*\nwell .* ready ", shown)
    assert re.findall(r"(\w+) died or hung.* (\w+) ago", shown) == [("lately", "10s")]


def test_figures_from_before_the_watch_began_are_not_drawn_and_none_is_drawn_twice() -> None:
    history = History()
    for now, measured in [(100, 100), (100.2, 100), (101, 101), (101.2, 101), (102, None), (103, 103)]:
        history.add(Snapshot({"totals": {"time": now}, "recent": measured and {"time": measured}}, []))
    assert [it["time"] for it in history.points] == [101, 103]
