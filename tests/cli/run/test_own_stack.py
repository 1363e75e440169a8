"""Without --url, the command runs a stack that nothing else shares and that never outlives it."""

import json
import signal
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import psutil

from headrace.tables.state import folder_for
from headrace_cli.failure import Exit
from rig.stack import HEADRACE, Stack, wait_for

ROWS = 300


def is_gone(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_it_leaves_no_process_when_killed_and_no_data_when_done(
    needs_redis: None, stack: Stack, tmp_path: Path
) -> None:
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text(
        "".join(f"Edges: A -> B: {n + 1}. Shortest path from A to B? Answer in JSON.\n" for n in range(ROWS))
    )
    folder = folder_for(output)
    # Meant for some deployment. The run would fail if it went by them.
    env = {"HEADRACE_REDIS_URL": f"unix://{tmp_path}/absent.sock", "HEADRACE_FILES_URL": str(source)}
    run = stack.run("run", [*HEADRACE, "run", str(source), "-o", str(output), "--task", "graph"], env=env)
    seen: set[psutil.Process] = set()

    def has_a_batch() -> bool:
        seen.update(psutil.Process(run.pid).children(recursive=True))
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(folder / "state.sqlite")) as database:
            return bool(database.execute("SELECT batch FROM parts UNION SELECT row FROM outcomes").fetchone())
        return False

    wait_for(lambda: has_a_batch() or not run.alive, "the batch to begin")
    run.send(signal.SIGKILL)
    assert len(seen) >= 5, run.output
    wait_for(lambda: all(map(is_gone, seen)), "the stack to end")

    assert run.restart().wait() == 0
    answers = [json.loads(json.loads(line)["answer"]) for line in output.read_text().splitlines()]
    assert [answer["weights"] for answer in answers] == [[n + 1] for n in range(ROWS)]
    assert [path.name for path in folder.iterdir()] == ["state.sqlite"]


def test_a_stack_that_cannot_start_says_why(stack: Stack, tmp_path: Path) -> None:
    (tmp_path / "in.txt").write_text("Hello\n")
    command = [*HEADRACE, "run", str(tmp_path / "in.txt"), "-o", str(tmp_path / "out.csv")]
    bad_flag = stack.run("flag", [*command, "--threads", "none"])
    assert bad_flag.wait() == Exit.BAD_SETTING
    assert "--threads" in bad_flag.output

    no_model = stack.run("model", [*command, "--model", str(tmp_path / "absent"), "--tasks", "chat"])
    assert no_model.wait() == Exit.CANNOT_START
    assert "absent" in no_model.output.splitlines()[-1]
