"""Prompt lookup: text that has occurred before is likely to go on as it did then."""

LONGEST = 12  # matches beyond this length are not told apart
_KEYS = (4, 2)  # lengths of the endings that are looked up, best first


class AcceptanceRates:
    """How often a match of each length was followed by the same token. It learns from every token, proposed or not."""

    def __init__(self) -> None:
        self.by_length = [length / (length + 3) for length in range(LONGEST + 1)]

    def observe(self, length: int, right: bool) -> None:
        self.by_length[length] += (right - self.by_length[length]) / 64


class Lookup:
    """Follows one sequence's tokens as they grow."""

    def __init__(self, tokens: list[int], rates: AcceptanceRates) -> None:
        self._tokens = tokens
        self._rates = rates
        self._after: dict[tuple[int, ...], int] = {}  # an ending, and the position that last followed it
        self._indexed = 0
        self._seen = len(tokens)
        self._source = 0  # where the match goes on
        self._length = 0

    def propose(self, end: int, least: float, most: int) -> tuple[list[int], float]:
        """Propose tokens to follow the first `end`, while their chance is at least `least`.

        Also returns how many of them are expected to be right.
        """
        self._catch_up(end)
        tokens, chance, expected = self._tokens, 1.0, 0.0
        proposed: list[int] = []
        while self._length and len(proposed) < most:
            chance *= self._rates.by_length[min(self._length + len(proposed), LONGEST)]
            if chance < least:
                break
            at = self._source + len(proposed)
            if at < end and tokens[at] < 0:
                break  # it stands for media, and no model draws it
            proposed.append(tokens[at] if at < end else proposed[at - end])
            expected += chance
        return proposed, expected

    def _catch_up(self, end: int) -> None:
        tokens = self._tokens
        for token in tokens[self._seen : end]:
            if self._length:
                right = token == tokens[self._source]
                self._rates.observe(self._length, right)
                self._source, self._length = self._source + 1, min(self._length + 1, LONGEST) if right else 0
        self._seen = end
        if self._length >= _KEYS[0]:
            return
        for size in _KEYS:
            for position in range(max(self._indexed, size), end):
                self._after[tuple(tokens[position - size : position])] = position
        self._indexed = end
        for size in _KEYS:
            if source := self._after.get(tuple(tokens[max(end - size, 0) : end])):
                while size < min(source, LONGEST) and tokens[source - size - 1] == tokens[end - size - 1]:
                    size += 1
                if size > self._length:
                    self._source, self._length = source, size
                return
