"""An OpenAI-compatible server on threads, whose model recites a text and whose faults a test dictates."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from headrace.tokenizer import Tokenizer
from headrace_worker.engine.remote import stand_in

MODEL = "mock/model"
TEXT = "one two\u2028three four five."
PROMPT_TOKENS = 7  # what it reports for any prompt but the tokenizer's check

# A real tokenizer as far as the engine can tell, with one token for each character that the model recites.
_backend = Tokenizer(stand_in.vocabulary()).backend
_backend.add_tokens(["\u2028"])
encode, decode = (lambda text: _backend.encode(text).ids), _backend.decode


def write_tokenizer(folder: Path, has_template: bool = True) -> str:
    (folder / "tokenizer.json").write_text(_backend.to_str())
    template = "{% for it in messages %}{{ it.role }}: {{ it.content }};{% endfor %}assistant:"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template} if has_template else {}))
    return str(folder)


@dataclass
class Fault:
    status: int = 200
    body: Any = None  # with 200, an event that comes at the cut
    headers: dict[str, str] = field(default_factory=dict)
    after: int | None = None  # the stream is cut after so many characters
    stall: bool = False  # at the cut it falls silent until the client hangs up
    then_down: int | None = None  # from the cut on, every request gets this status


class Upstream(ThreadingHTTPServer):
    """Continues its text from wherever a prompt ends in it. Trials of one token are not recorded, and meet no fault."""

    request_queue_size = 64

    def __init__(self, kind: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{port}/v1"
        self.kind = kind
        self.text, self.thought = TEXT, ""
        self.special: list[str] = []  # it leaves these out of its text, unless it is asked to keep them
        self.key: str | None = None
        self.miscount = 0
        self.context = 512  # the real one; it always states 512
        self.shows_tools = False
        self.calls: list[tuple[str, str]] = []  # the names and arguments that follow its text, given tools
        self.down: int | None = None
        self.faults: deque[Fault] = deque()
        self.requests: list[dict[str, Any]] = []
        self.times: list[float] = []
        self.turned_away: list[str] = []
        self.hung_up: list[dict[str, Any]] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.socket.close()


class _Handler(BaseHTTPRequestHandler):
    server: Upstream

    def log_message(self, *_: Any) -> None: ...

    def do_GET(self) -> None:
        if self._admitted():
            self._send(200, {"data": [{"id": MODEL, "owned_by": self.server.kind, "max_model_len": 512}]})

    def do_POST(self) -> None:
        body, server, fault = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server, Fault()
        if not self._admitted():
            return
        if body["max_tokens"] != 1 or "seed" in body:
            with suppress(IndexError):
                fault = server.faults.popleft()
            server.times.append(time.monotonic())
            server.requests.append(body)
        if "prompt" in body and server.context < 512 and len(body["prompt"]) + body["max_tokens"] > server.context:
            fault = Fault(400, {"message": f"This model's maximum context length is {server.context} tokens."})
        if fault.status != 200:
            return self._send(fault.status, fault.body, fault.headers)
        self._send(200, None)
        with suppress(OSError):
            for event in self._events(body, fault):
                self.wfile.write(b"data: %b\r\n\r\n" % json.dumps(event, ensure_ascii=False).encode())
            if fault.stall:
                self.rfile.read(1)
        if fault.stall:
            server.hung_up.append(body)

    def _events(self, body: dict[str, Any], fault: Fault) -> Iterator[Any]:
        server, chat = self.server, "messages" in body
        said = body["messages"][-1]["content"] if chat else body["prompt"]
        said = said if isinstance(said, str) else decode(said)
        rest = server.text[max(size for size in range(len(server.text) + 1) if said.endswith(server.text[:size])) :]
        if said.endswith(("The answer is (", "last sentence.")):
            rest = "B)"
        if body.get("skip_special_tokens", True):
            for marker in set(server.special) - set(body.get("preserved_tokens", ())):
                rest = rest.replace(marker, "")
        if chat and server.thought:
            yield {"choices": [{"delta": {"reasoning_content": server.thought}}]}
        made = rest[: body["max_tokens"]]
        for character in made[: fault.after]:
            piece: dict[str, Any] = {"delta": {"content": character}} if chat else {"text": character}
            [token] = encode(character)
            if body.get("return_token_ids"):
                piece["token_ids"] = [token]
            if body.get("return_tokens_as_token_ids"):
                name = f"token_id:{token}"
                top = {name: -2.0, "token_id:0": -1.0}
                piece["logprobs"] = {"tokens": [name], "token_logprobs": [-2.0], "top_logprobs": [top]}
            yield {"choices": [piece]}
        if fault.after is not None:
            server.down = fault.then_down or server.down
            yield from [fault.body] if fault.body else []
            return
        calls = server.calls if "tools" in body and made == rest else []
        for index, (name, arguments) in enumerate(calls):
            for function in ({"name": name}, *({"arguments": it} for it in arguments)):
                yield {"choices": [{"delta": {"tool_calls": [{"index": index, "function": function}]}}]}
        yield {"choices": [{"finish_reason": "tool_calls" if calls else "stop" if made == rest else "length"}]}
        read = PROMPT_TOKENS if "seed" in body else len(encode(said)) + server.miscount
        read += server.shows_tools and "tools" in body
        yield {"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": len(made)}}

    def _admitted(self) -> bool:
        status, given = self.server.down, self.headers.get("Authorization")
        if self.server.key and given != f"Bearer {self.server.key}":
            status = 401
        if status:
            self.server.turned_away.append(self.path)
            self._send(status, {"error": {"message": f"no, with {given}"}})
        return not status

    def _send(self, status: int, body: Any, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        if body is not None:
            self.wfile.write(json.dumps(body).encode())
