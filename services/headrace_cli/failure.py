"""How the command ends when it cannot do what was asked."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Self

from headrace.extras import install


class Exit(IntEnum):
    FAILED = 1
    BAD_SETTING = 2  # argparse's code for a bad command line
    MISSING_EXTRA = 3
    CANNOT_START = 4
    INTERRUPTED = 130


# Starting a service again does not help after these.
PERMANENT = frozenset({Exit.BAD_SETTING, Exit.MISSING_EXTRA, Exit.CANNOT_START})

# A supervisor names a pipe here, on which its child gives the cause of its failure, for the supervisor to print.
PARTING_FD = "_HEADRACE_PARTING_FD"


class Failure(Exception):
    """Printed as one line, with no traceback."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code

    @classmethod
    def missing(cls, package: str, extra: str) -> Self:
        return cls(f"{package} is not installed; {install(extra)}", Exit.MISSING_EXTRA)


@contextmanager
def needing(extra: str | None) -> Iterator[None]:
    """A library that is missing within this is one of that extra's."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra is None or not error.name or error.name.startswith("headrace"):
            raise
        raise Failure.missing(error.name, extra) from error
