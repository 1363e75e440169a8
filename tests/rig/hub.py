"""A stand-in for Hugging Face on loopback, for the kinds of repository that the tests cannot download."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
UNSERVED = "dead" * 10


class Hub(ThreadingHTTPServer):
    """Serves each folder `root/maker/name`. `downloads` lists the files that were fetched whole."""

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.downloads, self.url = root, [], f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        api, name, verb, rest = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path)
        ).groups()
        folder = self.server.root / name
        if not folder.is_dir():
            return self.send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if UNSERVED in self.path:
            return self.send(404, b"", {})
        if not api:
            return self.send_file(folder / rest)
        files = {it.relative_to(folder).as_posix(): it for it in folder.rglob("*") if it.is_file()}
        if verb == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            files = {path: it for path, it in files.items() if path in asked}
        listed = [
            {"type": "file", "path": path, "size": it.stat().st_size, "oid": _tag(it)} for path, it in files.items()
        ]
        # As some mirrors do, it names a commit here that is not the one of its files.
        about = {"id": name, "sha": UNSERVED, "siblings": [{"rfilename": path} for path in files]}
        return self.send(200, json.dumps(listed if verb in ("tree", "paths-info") else about).encode(), {})

    do_GET = do_HEAD = do_POST = answer

    def send_file(self, file):
        if not file.is_file():
            return self.send(404, b"", {"X-Error-Code": "EntryNotFound"})
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.send(206, file.read_bytes()[int(part[1]) : int(part[2]) + 1], {})
        self.server.downloads += [file.name] * (self.command == "GET")
        return self.send(200, file.read_bytes(), {"ETag": f'"{_tag(file)}"'})

    def send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def _tag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()
