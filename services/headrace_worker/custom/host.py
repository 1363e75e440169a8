"""The process that imports users' modules, and forks a process for each job. A fork costs milliseconds.

Its arguments are a socket's descriptor and the modules. On the socket it reports what it loaded, and is then sent the
descriptor of each job's own socket.
"""

import gc
import os
import signal
import socket
import sys
import traceback

from headrace.tasks.errors import printable
from headrace_worker.custom.job_process import run_job
from headrace_worker.custom.link import Failed, Loaded, line_of
from headrace_worker.custom.modules import CannotLoad, Tasks, card_of, load_tasks


def main(control: socket.socket, modules: list[str]) -> None:
    control.set_inheritable(False)
    sys.path.append(os.getcwd())  # last, so that a stray file there cannot replace a library
    try:
        tasks = load_tasks(modules)
        control.sendall(line_of(Loaded([card_of(task) for task in tasks.values()])))
    except CannotLoad as error:
        where = "".join(traceback.format_tb(error.__cause__.__traceback__)) if error.__cause__ else ""
        return control.sendall(line_of(Failed(printable(str(error)), where)))
    gc.freeze()  # a collection would copy every page that the jobs' processes share
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps them
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=descriptors[0]) as connection:
                _fork(control, connection, tasks)
    finally:
        os.killpg(0, signal.SIGKILL)  # the worker has gone, so no step may go on


def _fork(control: socket.socket, connection: socket.socket, tasks: Tasks) -> None:
    sys.stdout.flush()
    try:
        if os.fork():
            return
    except OSError as error:  # the job sees its socket close, as if its process had died
        return print(f"cannot start a task's process: {error}", file=sys.stderr)
    try:
        control.close()
        connection.set_inheritable(False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        run_job(connection, tasks)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
