"""What reading, writing or resuming a table can raise. Each message is fit to show to the user as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.observability.diagnosis.findings import install


class InputError(Exception):
    """A file or an option cannot be used as it was given."""


class StateError(Exception):
    """A run's progress cannot be read or stored."""


class MissingExtra(Exception):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, package: str, extra: str) -> None:
        super().__init__(f"{purpose} needs {package}; {install(extra)}")


@contextmanager
def needs_extra(extra: str | None, purpose: str = "this command") -> Iterator[None]:
    """Turn a failed import of a third-party library into advice to install this extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        if extra is None or not error.name or error.name.startswith("headrace"):
            raise
        raise MissingExtra(purpose, error.name, extra) from error
