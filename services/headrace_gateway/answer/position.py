"""How much of a request's output a client has, which is what an event's id says.

    ID       = LONG | TRAIL "-" LENGTH
    LONG     = FINISHED *("_" CHOICE ["." CHARACTERS "." LOGPROBS]) ["_end"]
    FINISHED = COUNT ["." BITS]

The first COUNT choices have had their last event, as have those after them whose bit is set in the hexadecimal BITS.
Each step that follows moves a choice on or, with no numbers, finishes it. `end` comes with the usage.

With many choices running, that is too long to send with every token. The position is then written once, as a trail, to
which each event adds its step. The trail is stored with the request, and an id only says how much of it the client has.
"""

import re
import secrets

from headrace.requests.errors import invalid, shown

_LONG = re.compile(r"(\d{1,9})(?:\.([0-9a-f]+))?((?:_\d{1,9}(?:\.\d{1,9}\.\d{1,9})?)*+)(_end)?", re.ASCII)
SHORT = re.compile(r"(t[0-9a-f]{12})-(\d{1,9})", re.ASCII)

_LONGEST_ID = 96  # bytes
_TRAIL_STEPS = 8192  # bytes; a trail is stored again with each write, so it is begun anew once it has so many


class Position:
    def __init__(self) -> None:
        self.ended = False
        self.trail_name, self.trail = b"", bytearray()
        self._trail_start = 0  # the length of the position that the trail begins with
        self._count = self._bits = 0
        self._finished = b"0"
        self._begun: dict[int, bytes] = {}  # each running choice's latest step

    @classmethod
    def read(cls, id: str, choices: int) -> "Position":
        """Parse a long event id, which spells out the whole position."""
        position, match = cls(), _LONG.fullmatch(id)
        steps = [(int(it.partition(".")[0]), it) for it in match[3].split("_")[1:]] if match else []
        if match:
            position._set_finished(int(match[1]), int(match[2] or "0", 16))
        last = max([position._count + position._bits.bit_length() - 1, *(choice for choice, _ in steps)])
        if not match or last >= choices:
            raise invalid("Last-Event-ID", f"Last-Event-ID is {shown(id)}, which is no id from this request's stream")
        for choice, step in steps:
            if "." in step:
                position._begun[choice] = b"_" + step.encode()
            elif not position.has_finished(choice):
                position._mark_finished(choice)
        position.ended = bool(match[4])
        return position

    def has_finished(self, choice: int) -> bool:
        return choice < self._count or bool(self._bits >> (choice - self._count) & 1)

    def of(self, choice: int) -> tuple[int, int] | None:
        """A choice's characters and logprobs, or None if it has had no event."""
        if choice not in self._begun:
            return None
        _, characters, logprobs = self._begun[choice].split(b".")
        return int(characters), int(logprobs)

    def advance(self, choice: int, characters: int, logprobs: int) -> bytes:
        """Move a choice on. This and the next two return the id of the event that does so."""
        step = self._begun[choice] = b"_%d.%d.%d" % (choice, characters, logprobs)
        return self._id(step)

    def finish(self, choice: int) -> bytes:
        self._mark_finished(choice)
        return self._id(b"_%d" % choice)

    def end(self) -> bytes:
        self.ended = True
        return self._finished + b"_end"

    def trail_is_stored(self) -> None:
        if len(self.trail) - self._trail_start > max(_TRAIL_STEPS, self._trail_start):
            self.trail = bytearray()

    def spell_out(self, events: bytes) -> bytes:
        """Give these events long ids, since their trail could not be stored."""
        trail, self.trail = self.trail, bytearray()
        return re.sub(rb"(?m)^id: %b-(\d+)" % self.trail_name, lambda it: b"id: " + trail[: int(it[1])], events)

    def _id(self, step: bytes) -> bytes:
        if self.trail:
            self.trail += step
        else:
            id = self._finished + b"".join(self._begun.values())
            if len(id) <= _LONGEST_ID:
                return id
            self.trail_name, self.trail, self._trail_start = (
                b"t" + secrets.token_hex(6).encode(),
                bytearray(id),
                len(id),
            )
        return b"%b-%d" % (self.trail_name, len(self.trail))

    def _mark_finished(self, choice: int) -> None:
        self._begun.pop(choice, None)
        self._set_finished(self._count, self._bits | 1 << (choice - self._count))

    def _set_finished(self, count: int, bits: int) -> None:
        run = (~bits & (bits + 1)).bit_length() - 1
        self._count, self._bits = count + run, bits >> run
        self._finished = b"%d.%x" % (self._count, self._bits) if self._bits else b"%d" % self._count
