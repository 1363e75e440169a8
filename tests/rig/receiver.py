"""A server on loopback that takes webhooks."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import openai

from rig.stack import PATIENCE

SECRET = "whsec_" + base64.b64encode(b"twenty-four random bytes").decode()


class Receiver(ThreadingHTTPServer):
    """Answers with each of `statuses` in turn, and then with 204. While `answering` is clear, callers wait."""

    request_queue_size = 512

    def __init__(self, *statuses: int, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.statuses = list(statuses)
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}/hook?job=1"
        self.hook = {"webhook_url": self.url, "webhook_secret": SECRET}
        self.received: list[tuple[str, bytes, dict[str, str]]] = []
        self.answering = threading.Event()
        self.answering.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A caller may be killed while it waits."""

    def events(self) -> list[dict[str, Any]]:
        """All that has come, each with its signature checked by the openai package."""
        with openai.OpenAI(api_key="none", base_url=self.url) as api:
            found = [api.webhooks.unwrap(body, headers, secret=SECRET) for _, body, headers in self.received]
        assert [it.id for it in found] == [headers["webhook-id"] for _, _, headers in self.received[: len(found)]]
        return [it.to_dict(warnings=False) for it in found]


class _Handler(BaseHTTPRequestHandler):
    server: Receiver

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.received.append((self.path, body, dict(self.headers)))
        self.server.answering.wait(PATIENCE)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass
