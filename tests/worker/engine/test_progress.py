"""A lease lasts while `progress` moves, so it has to stand still when the engine does."""

import threading

from headrace.media import BadMedia
from headrace.messages import Media, Sampling
from headrace_worker.engine.interface import Attachment, Generation
from rig.stack import until
from rig.tiny import tiny_model


async def test_waiting_for_a_file_that_never_decodes_is_no_progress(loaded, tmp_path):
    stuck, over = threading.Event(), threading.Event()

    class Stuck:
        def parts(self, attachment):
            stuck.set()
            over.wait()
            raise BadMedia("it is too late")

    picture = Attachment(Media(kind="image", digest="0", spans=[(1, 2)]), b"")
    with loaded(tiny_model(tmp_path)) as engine:
        engine.core._embedder._encoders = {"image": Stuck()}
        engine.generate(Generation([5, 6, 7, 8], Sampling(max_tokens=1), attachments=[picture]))
        seen = []
        try:
            await until(stuck.is_set, "the decoder")
            for count in (1, 2):
                engine.connector.send(lambda: seen.append(engine.progress()))
                await until(lambda count=count: len(seen) == count, "the engine's next turn")
        finally:
            over.set()
    assert seen[0] == seen[1] is not None
