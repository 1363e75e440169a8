"""The records that the controller publishes."""

from msgspec import Struct

from headrace.messages import FORMAT, Role


class Order(Struct, frozen=True, kw_only=True):
    """The controller's instruction to one worker. It stands until the next, or until no controller is left."""

    role: Role
    migration: str = ""  # fresh for each one, so that the worker begins it once
    target: str = ""  # the id of the worker to move jobs to
    jobs: int = 0  # how many to move
    format: int = FORMAT


class Wanted(Struct, frozen=True, kw_only=True):
    """How many workers the load calls for. Whatever starts them applies its own minimum and maximum."""

    model: str
    role: Role
    workers: int
    format: int = FORMAT
