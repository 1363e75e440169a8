"""How a run says that it cannot use what it was given."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.extras import install
from headrace_cli.failure import Exit, Failure


class Refusal(Failure):
    def __init__(self, message: str) -> None:
        super().__init__(message, Exit.BAD_SETTING)


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Wraps the imports of what a plain install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Failure(f"{purpose} needs {error.name}; {install(extra)}", Exit.MISSING_EXTRA) from error
