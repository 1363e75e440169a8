"""How a task fails. Built-in and custom tasks share these."""


class TaskError(Exception):
    """The job cannot be answered. The message is for the client."""


class CallFailed(TaskError):
    """A model call was refused or failed, or a step failed on its last try. A replay raises it at the same place."""


def printable(text: str) -> str:
    """Make an error's text fit to store: an exception can quote megabytes, or half of a surrogate pair."""
    return text[:2000].encode(errors="replace").decode()


def replay_mismatch(task: str, place: object, made: str, held: str) -> TaskError:
    """The error for a replay that `made` another call than the one that the journal `held`."""
    held = "one with other arguments" if held == made else held
    return TaskError(
        f"the {task} task cannot be replayed: its call {place} is now {made}, but the journal holds {held}. Keep "
        "clocks, randomness and I/O inside steps, and raise the task's version when you change its calls"
    )
