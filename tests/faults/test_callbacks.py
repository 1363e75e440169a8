"""A callback that is owed survives the death of the aggregator and of Redis."""

from rig.batching import graph_row
from rig.deployment import SHORT_LEASE
from rig.receiver import Receiver
from rig.stack import wait_for


def test_a_callback_comes_again_with_its_id_after_both_die_between_settling_and_delivery(deploy, stack):
    with Receiver() as receiver:
        receiver.answering.clear()
        deployment = deploy(aggregators=0, webhook_hosts=receiver.host)
        aggregator = stack.aggregator(webhook_hosts=receiver.host, lease_seconds=SHORT_LEASE)
        stack.worker(tasks="graph")
        client, prompt = deployment.client, graph_row(0)["body"]["prompt"]
        id = client.submit(prompt, request_id="order:7", metadata={"order": 7}, **receiver.hook)
        assert deployment.wait(id).metadata == {"order": 7}
        wait_for(lambda: receiver.received, "the first attempt")
        assert client.ask(prompt).status == "completed"  # answers do not wait for the receiver

        aggregator.kill()
        deployment.redis.restart().ready()
        assert client.delete(id)
        before = len(receiver.received)
        receiver.answering.set()
        aggregator.start()
        wait_for(lambda: not deployment.keys("webhook*"), "the delivery")

    first, *again = receiver.events()
    assert again == [first] * before
    assert first["data"] == {"id": "order:7", "status": "completed", "metadata": {"order": 7}}
