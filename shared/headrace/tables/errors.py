"""What reading, writing or resuming a table can raise. Each message is fit to show to the user as it is."""

from collections.abc import Iterator
from contextlib import contextmanager

from headrace.extras import install


class InputError(Exception):
    """A file or an option cannot be used as it was given."""


class StateError(Exception):
    """A run's progress cannot be read or stored."""


class MissingExtra(Exception):
    """An optional dependency is not installed."""


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into advice on which extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(f"{purpose} needs {error.name}; {install(extra)}") from error
