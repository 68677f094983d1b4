"""A server on loopback that stands in for a worker, or for where a collector sends its spans."""

import contextlib
import gzip
import http.server
import json
import threading
from collections.abc import Iterator
from email.message import Message

from traffic import MODEL


class Peer(http.server.ThreadingHTTPServer):
    """Keeps each POST, and answers it with `status`."""

    def __init__(self, status: int) -> None:
        super().__init__(("127.0.0.1", 0), PeerHandler)
        self.status = status
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts: list[tuple[str, Message, bytes]] = []


class PeerHandler(http.server.BaseHTTPRequestHandler):
    server: Peer

    def do_GET(self) -> None:
        self.answer(200, json.dumps({"data": [{"id": MODEL}]}).encode())

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.headers["content-encoding"] == "gzip":
            body = gzip.decompress(body)
        if "x-warmlane-probe" not in self.headers:
            self.server.posts.append((self.path, self.headers, body))
        self.answer(self.server.status, b"" if self.path == "/v1/traces" else b"{}")

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def peer(status: int = 200) -> Iterator[Peer]:
    with Peer(status) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
