"""The `headrace` command. Only the chosen subcommand is imported, so `--help` is quick in any install."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import NamedTuple

from headrace import ApiError, HeadraceError
from headrace.tables.errors import InputError, MissingExtra, StateError, needs_extra
from headrace_cli.arguments import Parser, drop_service_links, nearest
from headrace_cli.failure import ERROR_FD, Exit, Failure


class Command(NamedTuple):
    target: str  # a function that takes an empty parser and the arguments for it
    summary: str
    extra: str | None = None  # the one to suggest if an import fails


COMMANDS = {
    "serve": Command("services:serve", "Run the whole stack, each service a supervised process.", "serve"),
    "run": Command("run.command:run", "Answer a file of prompts or a spreadsheet, and write a file of answers."),
    "gateway": Command("services:gateway", "Run a gateway, which takes requests over HTTP.", "gateway"),
    "worker": Command("services:worker", "Run a worker, which answers prompts from the queue.", "worker"),
    "aggregator": Command(
        "services:aggregator", "Run an aggregator, which settles requests and runs batches.", "gateway"
    ),
    "controller": Command(
        "services:controller", "Run a controller, which balances workers and says how many are wanted.", "service"
    ),
    "drain": Command("operate.command:drain", "Move a worker's jobs to others, and give it no more.", "service"),
    "plan": Command("plan.command:plan", "Simulate a trace, and say how many workers meet latency goals.", "plan"),
    "measure": Command("plan.measure:measure", "Time a model's steps here, and print them for `plan`.", "worker"),
    "doctor": Command("doctor.command:doctor", "Check a deployment or this machine, and say what to do.", "service"),
    "status": Command("operate.command:status", "Show the workers, queues, batches and dead letters, once or live."),
    "requests": Command("operate.command:requests", "List requests, newest first."),
    "abort": Command("operate.command:abort", "Abort a request, or cancel a batch."),
}
_STATUSES: dict[type, Exit] = {InputError: Exit.BAD_SETTING, MissingExtra: Exit.MISSING_EXTRA}


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(50_000)  # imports make many objects and little garbage
    arguments = sys.argv[1:] if arguments is None else arguments
    prog, error_fd = "headrace", os.environ.pop(ERROR_FD, None)
    drop_service_links()
    try:
        if name := _choose(arguments[0] if arguments else "--help"):
            prog, command = f"headrace {name}", COMMANDS[name]
            parser = Parser(prog=prog, description=command.summary, allow_abbrev=False)
            with needs_extra(command.extra):
                resolve_name(f"headrace_cli.{command.target}")(parser, arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `headrace requests | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
    except (Failure, HeadraceError, InputError, MissingExtra, StateError) as error:
        _report(prog, error, error_fd)
        sys.exit(error.code if isinstance(error, Failure) else _STATUSES.get(type(error), Exit.FAILED))
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _choose(word: str) -> str | None:
    """Check the first argument and return it as a command's name, or print the version and return None."""
    parser = Parser(prog="headrace", description="Serve language models from a durable queue.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    if word in COMMANDS:
        return word
    if not word.startswith("-") or word in ("-", "--"):
        near = nearest(word, [*COMMANDS, "--help", "--version"])
        parser.error(f"there is no command {word!r}" + f"; did you mean {near}?" * bool(near))
    parser.parse_args([word])  # exits for --help and raises for an unknown flag, which leaves --version
    from importlib.metadata import version

    print(f"headrace {version('headrace')}")
    return None


def _report(prog: str, error: Exception, error_fd: str | None) -> None:
    """Print the error as one line, or send it to the supervisor if there is one."""
    cause = " ".join(str(error).split())
    if isinstance(error, ApiError) and error.status in (401, 403):
        cause += " (here: --api-key or HEADRACE_API_KEY)"
    if error_fd:
        with suppress(OSError, ValueError):  # the supervisor has stopped listening
            os.write(int(error_fd), cause.encode(errors="replace")[:4096])
            return
    from headrace.terminal import show  # Rich would slow down --help

    show(f"{prog}: {cause}", file=sys.stderr)
