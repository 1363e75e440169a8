"""All that the scheduler knows of a sequence."""

from typing import TypeVar

from headrace_worker.engine.paged.pool import root_of
from headrace_worker.engine.paged.runner import PAGE


class SequenceState:
    __slots__ = (
        *("priority", "salt", "rank", "tokens", "pending", "scored_from", "computed", "drafted", "reused", "pages"),
        *("hashes", "published", "waited", "moved", "paused", "unembedded", "lacking", "cost", "passed_over"),
    )

    def __init__(self, tokens: list[int], priority: int = 0, salt: str = "") -> None:
        self.priority = priority  # lower goes first
        self.salt = salt  # its tenant
        self.cost = 1  # the tokens of the budget that its next token takes, with the work of its constraint
        self.rank = (priority, 0, 0)  # its place in the batch: then by its group's arrival, and by its own
        self.restart(tokens)

    def restart(self, tokens: list[int]) -> None:
        """Forget all that was computed."""
        self.tokens = tokens
        self.pending = False  # the last token is a placeholder, for one that the step in flight is drawing
        self.scored_from: int | None = None  # logits are wanted from this position on, and not only at the end
        self.computed = 0  # tokens whose keys are in its pages, or will be once the step in flight has run
        self.drafted = 0  # the same for the draft model
        self.reused = 0  # tokens that the prefix cache supplied when it was last admitted
        self.pages: list[int] = []  # none while it waits
        self.hashes = [root_of(self.salt)]  # then one for each full page, as far as they have been worked out
        self.published = 0  # pages that the prefix cache knows of
        self.waited = 0  # steps without pages, as the oldest of a lower priority
        self.passed_over = 0  # steps without pages, as the oldest of a tenant that has none
        self.moved = False  # it was decoding on another worker, so it does not queue behind prompts
        self.paused = False  # it keeps its pages, and computes nothing
        self.unembedded = 0  # up to here it has media with no embeddings, so it starts only if the cache has that much
        self.lacking = False  # the cache did not, and it waits for those embeddings

    @property
    def request(self) -> int:
        """A number that the choices of one generation share."""
        return self.rank[1]

    @property
    def pages_needed(self) -> int:
        return -(-len(self.tokens) // PAGE)


S = TypeVar("S", bound=SequenceState)
