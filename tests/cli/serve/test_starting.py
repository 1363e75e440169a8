"""What keeps a command from starting is one line, with no traceback and no password."""

import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Thread

import pytest

from headrace_cli.failure import Exit, Failure
from headrace_cli.serve.supervisor import Child, Supervisor
from rig.stack import HEADRACE, Stack, free_port


@pytest.fixture
def web_port() -> Iterator[int]:
    """Taken, by a server that is not Redis."""

    def answer() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as client:
                    client.recv(1024)
                    client.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        Thread(target=answer, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_each_obstacle_is_one_line(needs_redis: None, stack: Stack, web_port: int, tmp_path: Path) -> None:
    redis = stack.redis(requirepass="s3cret").url
    (file := tmp_path / "file").touch()
    cannot, bad = Exit.CANNOT_START, Exit.BAD_SETTING
    cases = {
        f"serve --tasks graph --port {web_port}": (cannot, f"port {web_port}: Address already in use"),
        f"controller --redis-url {redis} --health-port {web_port}": (cannot, "in use; choose another with --health-"),
        f"aggregator --redis-url {redis} --data-dir {file}/x": (cannot, "Not a directory"),
        f"controller --redis-url {redis.replace('s3cret', 's3cret2')}": (cannot, "refused the credentials"),
        f"controller --redis-url redis://:s3cret@127.0.0.1:{web_port}": (cannot, "does not answer as Redis should"),
        f"drain w --redis-url {redis}/99": (cannot, "DB index is out of range"),
        f"doctor --redis-url {redis}?pasword=s3cret": (bad, "there is no option 'pasword'"),
        f"controller --redis-url {redis}?ssl_ca_certs={tmp_path}/absent": (bad, "absent, which cannot be read"),
    }
    env = {"XDG_DATA_HOME": str(tmp_path), "HEADRACE_PORT": str(free_port())}
    processes = [stack.run("case", [*HEADRACE, *case.split()], env=env) for case in cases]
    for process, (case, (status, words)) in zip(processes, cases.items(), strict=True):
        assert process.wait() == status, case
        [line] = process.output.splitlines()
        assert line.startswith(f"headrace {case.split()[0]}: ") and words in line and "s3cret" not in line


async def test_a_supervisor_gives_its_childs_cause_as_its_own(capfd: pytest.CaptureFixture[str]) -> None:
    with Supervisor() as supervisor, pytest.raises(Failure) as caught:
        await supervisor.supervise([Child("it", [*HEADRACE, "sreve"])])
    assert str(caught.value).startswith("it cannot start: there is no command 'sreve'")
    assert (caught.value.code, capfd.readouterr().err) == (Exit.BAD_SETTING, "")


async def test_a_child_that_only_logs_is_quoted(tmp_path: Path) -> None:
    command = [sys.executable, "-c", "print('starting'); print('bad file format'); exit(4)"]
    with Supervisor() as supervisor, pytest.raises(Failure, match=r"it\.log ends: bad file format$"):
        await supervisor.supervise([Child("it", command, log_file=tmp_path / "it.log")])
