"""How much of a request's output a client has, which is what an event's id says.

    ID      = FINISHED *("_" CHOICE "." CHARACTERS "." LOGPROBS) ["_end"]
    FINISHED = COUNT ["." BITS]

The first COUNT choices have had their last chunk, as have those after them whose bit is set in the hexadecimal BITS.
The choices that follow have begun, and `end` comes with the usage. So an id grows with the choices that run at one
time, not with all of a request's.
"""

import re

from headrace.requests.errors import invalid, shown

_ID = re.compile(r"(\d{1,9})(?:\.([0-9a-f]+))?((?:_\d{1,9}\.\d{1,9}\.\d{1,9})*)(_end)?", re.ASCII)


class Position:
    def __init__(self) -> None:
        self.ended = False
        self._count = 0
        self._bits = 0
        self._finished = b"0"
        self._begun: dict[int, bytes] = {}

    @classmethod
    def read(cls, id: str, choices: int) -> "Position":
        position, match = cls(), _ID.fullmatch(id)
        if match:
            position._set_finished(int(match[1]), int(match[2] or "0", 16))
            position._begun = {int(part.partition(".")[0]): b"_" + part.encode() for part in match[3].split("_")[1:]}
            position.ended = bool(match[4])
        last = max([position._count + position._bits.bit_length() - 1, *position._begun])
        if not match or last >= choices:
            raise invalid("Last-Event-ID", f"Last-Event-ID is {shown(id)}, which is no id from this request's stream")
        return position

    def id(self) -> bytes:
        return self._finished + b"".join(self._begun.values()) + b"_end" * self.ended

    def has_finished(self, choice: int) -> bool:
        return choice < self._count or bool(self._bits >> (choice - self._count) & 1)

    def of(self, choice: int) -> tuple[int, int] | None:
        """Characters and logprobs, or None for a choice that has had no chunk."""
        if choice not in self._begun:
            return None
        _, characters, logprobs = self._begun[choice].split(b".")
        return int(characters), int(logprobs)

    def advance(self, choice: int, characters: int, logprobs: int) -> None:
        self._begun[choice] = b"_%d.%d.%d" % (choice, characters, logprobs)

    def finish(self, choice: int) -> None:
        self._begun.pop(choice, None)
        self._set_finished(self._count, self._bits | 1 << (choice - self._count))

    def _set_finished(self, count: int, bits: int) -> None:
        run = (~bits & (bits + 1)).bit_length() - 1
        self._count, self._bits = count + run, bits >> run
        self._finished = b"%d.%x" % (self._count, self._bits) if self._bits else b"%d" % self._count
