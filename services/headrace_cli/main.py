"""The `headrace` command. Only the chosen subcommand is imported, so `--help` is quick in any install."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, NoReturn

from headrace.tables.errors import InputError, MissingExtra, StateError
from headrace_cli.failure import PARTING_FD, Exit, Failure, needing
from headrace_cli.spelling import CLIENT_SETTINGS, drop_service_links, nearest, refuse_misspelt

Arguments = Sequence[str]


@dataclass(frozen=True)
class Command:
    target: str  # a function that takes an empty parser and the arguments for it
    summary: str
    extra: str | None = None


COMMANDS = {
    "serve": Command("serve:serve", "Run the whole stack, each service a supervised process.", "serve"),
    "run": Command("run.command:run", "Answer a file of prompts or a spreadsheet, and write a file of answers."),
    "gateway": Command("services:gateway", "Run a gateway, which takes requests over HTTP.", "gateway"),
    "worker": Command("services:worker", "Run a worker, which answers prompts from the queue.", "worker"),
    "aggregator": Command(
        "services:aggregator", "Run an aggregator, which settles requests and runs batches.", "gateway"
    ),
    "controller": Command(
        "services:controller", "Run a controller, which balances workers and says how many are wanted.", "service"
    ),
    "drain": Command("drain:drain", "Move a worker's jobs to others, and give it no more.", "service"),
    "plan": Command("plan.command:plan", "Simulate a trace, and say how many workers meet latency goals.", "plan"),
    "measure": Command("plan.measure:measure", "Time a model's steps here, and print them for `plan`.", "worker"),
    "doctor": Command("doctor.command:doctor", "Check a deployment or this machine, and say what to do.", "service"),
    "status": Command("operate:status", "Show the workers, queues, batches and dead letters, once or live."),
    "requests": Command("operate:requests", "List requests, newest first."),
    "abort": Command("operate:abort", "Abort a request, or cancel a batch."),
}


class _Parser(argparse.ArgumentParser):
    _unknown: Sequence[str] = ()

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, self._unknown = super().parse_known_args(args, namespace)
        if "--url" in self._option_string_actions:
            refuse_misspelt(CLIENT_SETTINGS)
        return known, self._unknown

    def error(self, message: str) -> NoReturn:
        # Only the flag is named, since what follows it may be a secret.
        flag = next((word.partition("=")[0] for word in self._unknown if word.startswith("-")), None)
        if flag and message.startswith(listing := f"unrecognized arguments: {' '.join(self._unknown)}"):
            near = nearest(flag.lstrip("-"), (name[2:] for name in self._option_string_actions if name[1] == "-"))
            message = f"there is no flag {flag}{message.removeprefix(listing)}" + f"; did you mean --{near}?" * bool(
                near
            )
        raise Failure(f"{message}{' See' if message.endswith('?') else '; see'} `{self.prog} --help`", Exit.BAD_SETTING)


def main(arguments: Arguments | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    speaker, parting = "headrace", os.environ.pop(PARTING_FD, None)
    drop_service_links()
    try:
        if name := _choose(arguments[0] if arguments else "--help"):
            speaker = f"headrace {name}"
            _run(COMMANDS[name], speaker, arguments[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # as in `headrace requests | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would complain
    except Failure as failure:
        _say(speaker, " ".join(str(failure).split()), parting)
        sys.exit(failure.code)
    except (InputError, MissingExtra, StateError) as error:
        _say(speaker, " ".join(str(error).split()), parting)
        sys.exit({InputError: Exit.BAD_SETTING, MissingExtra: Exit.MISSING_EXTRA}.get(type(error), Exit.FAILED))
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)


def _choose(word: str) -> str | None:
    """The command of this name. None once a flag such as --version has been answered."""
    parser = _Parser(prog="headrace", description="Serve language models from a durable queue.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    if word in COMMANDS:
        return word
    if not word.startswith("-") or word in ("-", "--"):
        near = nearest(word, [*COMMANDS, "--help", "--version"])
        parser.error(f"there is no command {word!r}" + f"; did you mean {near}?" * bool(near))
    parser.parse_args([word])  # of which only --version comes back
    from importlib.metadata import version

    print(f"headrace {version('headrace')}")
    return None


def _run(command: Command, prog: str, arguments: Arguments) -> None:
    with needing(command.extra):
        run: Callable[[argparse.ArgumentParser, Arguments], None] = resolve_name(f"headrace_cli.{command.target}")
        run(_Parser(prog=prog, description=command.summary, allow_abbrev=False), arguments)


def _say(speaker: str, cause: str, parting: str | None) -> None:
    if parting:
        with suppress(OSError, ValueError):  # the supervisor has stopped listening
            os.write(int(parting), cause.encode(errors="replace")[:4096])
            return
    print(f"{speaker}: {cause}", file=sys.stderr)
