"""Lists that span tenants, for operators. Each is one round trip, however many tenants there are."""

from collections.abc import Iterable
from typing import get_args

from headrace.broker.ledger import Standing, _ours, _standing
from headrace.broker.link import Link
from headrace.broker.records import Listed
from headrace.messages import Status


async def requests_of(
    link: Link, tenants: Iterable[str], status: Status | None, limit: int, after: str
) -> list[tuple[str, Listed]]:
    """Newest first, each with its tenant."""
    lists = (f"list:{tenant}:{each}" for tenant in tenants for each in ([status] if status else get_args(Status)))
    rows = await link.run("newest", "request", after, limit, *lists)
    return [
        (tenant, Listed(place, id, found, int(place.partition(":")[0]) / 1e6, int(prompts)))
        for place, tenant, id, found, prompts in ([field.decode() for field in row] for row in rows)
    ]


async def batches_of(link: Link, tenants: Iterable[str], limit: int, after: str) -> list[Standing]:
    """Newest first."""
    page = await link.run("newest", "batch", after, limit, *(f"batches:{tenant}" for tenant in tenants))
    return [_standing(fields) for fields in _ours(page)]
