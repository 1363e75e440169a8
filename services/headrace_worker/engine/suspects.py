"""Finds the generation that makes steps fail, by trying those of a failed batch one at a time."""

from collections import Counter
from typing import NamedTuple

from headrace_worker.engine.sequence import SequenceGroup

_FAILURES_BEFORE_ALONE = 2
_PROBATION = 16  # tokens; it doubles each time, so that a batch which never fits is seldom tried again


class _Record(NamedTuple):
    failures: int  # of steps with it in the batch, since it last got further than ever before
    furthest: tuple[int, int]  # the tokens that it had generated, and then those that were computed


class Suspects:
    def __init__(self) -> None:
        self._records: dict[SequenceGroup, _Record] = {}
        self._cleared_at: dict[SequenceGroup, int] = {}  # the tokens with which each suspect may have company again
        self._times: Counter[SequenceGroup] = Counter()

    def blame(self, batch: list[SequenceGroup]) -> SequenceGroup | None:
        """Note a failed step. Returns the group that has to fail, which is one that keeps failing by itself."""
        for group in batch:
            failures, furthest = self._records.get(group, (0, (0, 0)))
            reached = group.generated, max((it.computed for it in group.sequences), default=0)
            failures = 1 if reached > furthest else failures + 1
            self._records[group] = _Record(failures, max(reached, furthest))
            if failures >= _FAILURES_BEFORE_ALONE:
                self._cleared_at[group] = group.generated + (_PROBATION << self._times[group])
                self._times[group] += 1
                if len(batch) == 1:
                    return group
        return None

    def next_to_try(self) -> SequenceGroup | None:
        """The only group that may join the batch now, or None if all may."""
        for group, cleared_at in list(self._cleared_at.items()):
            if group.generated < cleared_at:
                return group
            del self._cleared_at[group]
        return None

    def forget(self, group: SequenceGroup) -> None:
        for known in (self._records, self._cleared_at, self._times):
            known.pop(group, None)
