"""A routed open prompt's draft reaches a stream that asks for it: each piece once, and apart from the answer."""

from rig.deployment import Deployment
from rig.toy import toy_text


def test_a_draft_streams_through_a_takeover(deployment: Deployment) -> None:
    first = deployment.worker(hold=9).ready()
    options = {"task": "infobench", "max_tokens": 30, "refine": False}
    plain, request = (deployment.submit("Name a mill.", **options, stream_draft=it) for it in (False, True))
    stream, chunks = deployment.client.stream(request), []
    while len("".join(it.draft for it in chunks)) < 9:
        chunks.append(next(stream))
    assert not any(it.text for it in chunks)
    first.kill()
    deployment.end_leases()
    deployment.worker(hold=20)
    while len("".join(it.draft for it in chunks)) < 20:
        chunks.append(next(stream))
    deployment.stack.processes[-1].gate.open()
    chunks += stream

    text = toy_text("[user]Name a mill.[assistant]", 30)
    assert "".join(it.draft for it in chunks) == "".join(it.text for it in chunks) == text
    assert not any(it.draft for it in deployment.client.stream(plain))
