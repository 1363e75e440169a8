"""How one priority's part of a step, and its pages, are shared among tenants and among their requests."""

from collections import Counter
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from headrace_worker.engine.paged.state import S

K = TypeVar("K")

_cost = attrgetter("cost")


class Demand(NamedTuple, Generic[S]):
    """The sequences of one tenant that could run in this step."""

    streams: list[S]  # those that decode, in the order in which they get their turns
    prompts: list[S]  # all others, the oldest first

    @property
    def prompt_tokens(self) -> int:
        return sum([len(it.tokens) - it.computed for it in self.prompts])

    @property
    def tokens(self) -> int:
        return sum(map(_cost, self.streams)) + self.prompt_tokens


def demand_of(sequences: Iterable[S], request_budget: int) -> Demand[S]:
    """Sort sequences into the streams and the prompts that could run in this step.

    Requests take turns, and each decodes at most `request_budget` tokens. A request's other choices wait for these
    to end, and a choice that costs more than that waits until it has paid the rest.
    """
    streams, prompts = list[S](), list[S]()
    for it in sequences:
        (streams if it.pages and it.computed + 1 == len(it.tokens) else prompts).append(it)
    if sum(map(_cost, streams)) <= request_budget:
        return Demand(streams, prompts)
    used, turns = Counter[int](), dict[S, int]()
    for it in streams:
        if used[it.request] < request_budget and it.cost <= request_budget:
            turns[it] = used[it.request] = used[it.request] + it.cost
    return Demand(sorted(turns, key=turns.__getitem__), prompts)


def max_min_shares(demands: Mapping[K, int], total: int) -> dict[K, int]:
    """Share out `total` equally, except that nobody gets more than they ask for."""
    shares = {}
    for served, key in enumerate(sorted(demands, key=demands.__getitem__)):
        shares[key] = min(demands[key], -(-total // (len(demands) - served)))
        total -= shares[key]
    return shares


def pages_by_tenant(sequences: Iterable[S], priority: int) -> Counter[str]:
    """Count each tenant's pages at one priority. A page that several sequences share counts for each."""
    pages = Counter[str]()
    for it in sequences:
        if it.pages and it.priority == priority:
            pages[it.salt] += len(it.pages)
    return pages
