"""The chores of files and batches, by the names under which the scripts queue them."""

from functools import partial

from headrace.batches import content_of
from headrace.broker import Broker
from headrace.files import FileStore
from headrace.settings.background import AggregatorSettings
from headrace.settings.common import listed
from headrace_aggregator.background import Again, BackgroundJob
from headrace_aggregator.batches.driver import Driver
from headrace_aggregator.batches.webhook import send_webhook


def batch_jobs(settings: AggregatorSettings, broker: Broker) -> dict[str, BackgroundJob]:
    store = FileStore(settings)
    driver = Driver(broker, store, settings.feed_jobs)

    async def discard_file(id: str) -> Again | None:
        if not await broker.batch_store.discard_file(id):
            return Again()
        await store.remove(content_of(id))
        return None

    async def discard_media(name: str) -> Again | None:
        if not await broker.batch_store.discard_media(name):
            return Again()
        await store.remove(name)
        return None

    return {
        "advance_batch": driver.advance,
        "forget_batch": driver.forget,
        "discard_file": discard_file,
        "discard_media": discard_media,
        "send_webhook": partial(send_webhook, broker.batch_store, listed(settings.webhook_hosts)),
    }
