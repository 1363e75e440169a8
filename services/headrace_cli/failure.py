"""The command's exit statuses, and the error that ends it with one."""

from enum import IntEnum


class Exit(IntEnum):
    FAILED = 1
    BAD_SETTING = 2  # argparse's code for a bad command line
    MISSING_EXTRA = 3
    CANNOT_START = 4
    INTERRUPTED = 130


# A supervisor does not restart a child that exits with one of these, since it would fail again.
PERMANENT = frozenset({Exit.BAD_SETTING, Exit.MISSING_EXTRA, Exit.CANNOT_START})

# This variable names the pipe on which a supervised child reports why it failed, for the supervisor to print.
ERROR_FD = "_HEADRACE_ERROR_FD"


class Failure(Exception):
    """Ends the command with this message as one line, and no traceback."""

    def __init__(self, message: str, code: Exit = Exit.FAILED) -> None:
        super().__init__(message)
        self.code = code
