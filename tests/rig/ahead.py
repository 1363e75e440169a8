"""Makes any runner behave as a device does: it only queues what it is asked, and runs that as late as it can."""

import threading
from collections import deque

from msgspec.structs import replace

_POISON = 10**9  # in the place of a placeholder that no draw has filled


class RunningAhead:
    overlaps = True

    def __init__(self, runner):
        self.overlapped = 0  # steps that were launched with a placeholder
        self._runner = runner
        self._queue = deque()
        self._lock = threading.RLock()
        self._latest = {}  # token, by row

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def launch(self, spans):
        spans = [replace(span, tokens=list(span.tokens), pages=list(span.pages)) for span in spans]
        self.overlapped += any(span.pending for span in spans)
        step = _Step(self)

        def forward():
            for span in spans:
                if span.pending:
                    span.tokens[-1], span.pending = self._latest.get(span.row, _POISON), False
            step.inner = self._runner.launch(spans)

        self.later(forward)
        return step

    def copy_page(self, source, target):
        self.later(lambda: self._runner.copy_page(source, target))

    def export_pages(self, pages, layers):
        self.run_until(lambda: False)
        return self._runner.export_pages(pages, layers)

    def import_pages(self, pages, layers, data):
        self.run_until(lambda: False)
        self._runner.import_pages(pages, layers, data)

    def free_caches(self):
        self._queue.clear()
        self._latest.clear()
        self._runner.free_caches()

    def later(self, work):
        self._queue.append(work)

    def run_until(self, done):
        with self._lock:
            while self._queue and not done():
                self._queue.popleft()()


class _Step:
    def __init__(self, runner):
        self.inner = self._sampled = None
        self._runner = runner

    def sample(self, requests):
        rows = [row for *_, row in requests if row is not None]
        assert len(rows) == len(set(rows)), "on a device, two draws for one row would race"

        def draw():
            self.inner.sample(requests)
            self._sampled = self.inner.collect()
            self._runner._latest |= {row: token for (*_, row), (token, _) in zip(requests, self._sampled, strict=True)}

        self._sampled, requests = None, list(requests)
        self._runner.later(draw)

    def collect(self):
        self._runner.run_until(lambda: self._sampled is not None)
        return self._sampled

    def logits(self, output):
        self._runner.run_until(lambda: self.inner)
        return self.inner.logits(output)
