"""A run's connection to a gateway."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import httpx

from headrace.client.bulk.batches import Batches
from headrace.client.gateways import TIMEOUT, Gateways
from headrace.client.transport import send
from headrace.tables.errors import InputError

_OUTAGE_SECONDS = 600.0  # long, because a run is often unattended


@contextmanager
def connected(url: str, api_key: str | None, check_alive: Callable[[], None] | None = None) -> Iterator[Batches]:
    """Connect to a deployment for a run's batches.

    `check_alive` is for the run's own stack: it is called before each try, and raises to end the retries.
    """
    try:
        gateways = Gateways(url, api_key, _OUTAGE_SECONDS)
    except ValueError as error:
        raise InputError(str(error)) from error
    urls = (httpx.URL(each.strip()).copy_with(username=None, password=None) for each in url.split(","))
    hooks = {"request": [lambda _: check_alive()]} if check_alive else None
    with httpx.Client(timeout=TIMEOUT, trust_env=not check_alive, event_hooks=hooks) as http:
        yield Batches(partial(send, gateways, http), ",".join(map(str, urls)))
