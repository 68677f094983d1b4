"""Checks /metrics against known traffic and promtool: metrics.py BINARY [--otlp].

With --otlp, checks the spans of a binary that was built with `--features otlp` instead.
"""

import contextlib
import http.server
import json
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from email.message import Message
from pathlib import Path

from harness import PATIENCE_SECONDS, Router, SimEngine, Verdict, fetch
from traffic import MODEL, chat

CHATS = 6
TRACE, CLIENT_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
MANUAL = Path(__file__).parents[2] / "docs" / "observability.md"


class Peer(http.server.ThreadingHTTPServer):
    """A collector or a worker on loopback, which keeps each POST and answers it with `status`."""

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


def scrape(router: Router) -> tuple[str, dict[str, float]]:
    text = fetch(router.url("admin") + "/metrics").decode()
    series = re.findall(r"^warmlane_(.+) (\S+)$", text, re.MULTILINE)
    return text, {name: float(value) for name, value in series}


def expect_values(verdict: Verdict, router: Router, ended: int, wanted: dict[str, float]) -> None:
    def has_settled() -> bool:
        values = scrape(router)[1].items()
        return sum(value for name, value in values if name.startswith("requests_total")) >= ended

    router.wait_until("every request had ended", has_settled)
    text, values = scrape(router)
    for name, value in wanted.items():
        verdict.expect(values.get(name) == value, f"{name} is {values.get(name)}, for {value}")

    promtool = shutil.which("promtool") or sys.exit("CANNOT RUN: promtool is not on PATH")
    check = subprocess.run([promtool, "check", "metrics"], input=text.encode(), check=False)
    verdict.expect(check.returncode == 0, "promtool accepts /metrics")
    manual = MANUAL.read_text()
    missing = [name for name in re.findall(r"# TYPE (\S+)", text) if f"`{name}`" not in manual]
    verdict.expect(not missing, f"the manual names every metric {missing or ''}")


def check_counts(verdict: Verdict, binary: str) -> None:
    engine = SimEngine(binary, "--max-model-len", "4096")
    with engine, Router(binary, [f"{engine.url},name=a"]) as router:
        router.wait_ready()
        text = "A prompt of several blocks. " * 50
        replies = [chat(router.url(), text)]
        router.wait_until("events came", lambda: router.workers()[0]["indexed_blocks"])
        replies += [chat(router.url(), text) for _ in range(CHATS - 1)]
        verdict.expect(chat(router.url(), text, model="other").status == 404, "an unknown model")
        verdict.expect(chat(router.url(), text * 20).status == 400, "too long a prompt")

        prompt = sum(reply.usage["prompt_tokens"] for reply in replies)
        cached = sum(reply.usage["prompt_tokens_details"]["cached_tokens"] for reply in replies)
        verdict.expect(cached > prompt / 2, "the engine reused the prompt")
        wanted = {
            'requests_total{outcome="completed"}': CHATS,
            'requests_total{outcome="invalid"}': 1,
            'requests_total{outcome="failed"}': 0,
            'rejections_total{reason="model_not_found"}': 1,
            "retries_total": 0,
            "time_to_first_token_seconds_count": CHATS,
            "request_duration_seconds_count": CHATS,
            "queue_seconds_count": CHATS + 1,
            "routing_seconds_count": CHATS + 1,
            "prompt_tokens_total": prompt,
            "reported_prompt_tokens_total": prompt,
            'cached_tokens_total{stage="available"}': cached,
            'cached_tokens_total{stage="chosen"}': cached,
            'cached_tokens_total{stage="delivered"}': cached,
            'worker_healthy{worker="a"}': 1,
            'worker_active_requests{worker="a"}': 0,
            "body_bytes": 0,
        }
        expect_values(verdict, router, CHATS + 1, wanted)
        values = scrape(router)[1]
        # Events that arrive together count as one.
        most_gaps = sum(reply.usage["completion_tokens"] - 1 for reply in replies)
        verdict.expect(0 < values["inter_token_seconds_count"] <= most_gaps, "gaps are counted")
        stored = values['kv_event_blocks_total{worker="a",kind="stored"}']
        verdict.expect(stored >= cached / (CHATS - 1) / 16, "the prompt's blocks were stored")


def check_retries(verdict: Verdict, binary: str) -> None:
    with peer(500) as broken, SimEngine(binary) as engine:
        workers = [engine.url, f'{broken.url},name=a"b\\c,engine=generic']
        with Router(binary, workers, "--policy", "round-robin") as router:
            router.wait_ready()
            statuses = {chat(router.url(), "Hello").status for _ in range(CHATS)}
            verdict.expect(statuses == {200} and bool(broken.posts), "failures were retried")
            wanted: dict[str, float] = {
                "retries_total": len(broken.posts),
                'requests_total{outcome="completed"}': CHATS,
                r'worker_active_requests{worker="a\"b\\c"}': 0,
            }
            expect_values(verdict, router, CHATS, wanted)


def fields(message: bytes, *path: int) -> list[bytes]:
    """The values at a path of field numbers in a protobuf message. A varint is its own bytes."""
    if not path:
        return [message]
    found, at = [], 0

    def varint() -> int:
        nonlocal at
        value = shift = 0
        while True:
            at += 1
            value, shift = value | (message[at - 1] & 0x7F) << shift, shift + 7
            if message[at - 1] < 0x80:
                return value

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        start = at
        length = {1: 8, 5: 4}.get(wire_type) or varint()
        if wire_type != 0:
            start, at = at, at + length
        if number == path[0]:
            found += fields(message[start:at], *path[1:])
    return found


class StoppableRouter(Router):
    def stop(self) -> int:
        self._child.terminate()
        return self._child.wait(PATIENCE_SECONDS)


def check_spans(verdict: Verdict, binary: str, level: str) -> None:
    with peer() as collector, peer() as worker:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=blue",
            # So long that only the exit can send the spans.
            "OTEL_BSP_SCHEDULE_DELAY": "3600000",
            "RUST_LOG": level,
        }
        with StoppableRouter(binary, [f"{worker.url},name=a,engine=generic"], env=env) as router:
            router.wait_ready()
            if "--features otlp" in router.log():
                sys.exit("CANNOT RUN: the binary was built without --features otlp")
            parent = f"00-{TRACE}-{CLIENT_SPAN}-0"
            for headers in [
                {"traceparent": parent + "1", "tracestate": "a=b", "x-request-id": "traced"},
                {"traceparent": parent + "0"},
                {"x-request-id": "root"},
            ]:
                chat(router.url(), "a secret", headers, stream=False, stream_options=None)
            verdict.expect(router.stop() == 0, f"with RUST_LOG={level}, the router exits well")
            log = router.log()

    ((path, sent, body),) = collector.posts
    verdict.expect((path, sent["x-tenant"]) == ("/v1/traces", "blue"), "it exports on its way out")
    spans = {fields(span, 2)[0].hex(): span for span in fields(body, 1, 2, 2)}
    traced, unsampled, root = (headers["traceparent"].split("-") for _, headers, _ in worker.posts)
    verdict.expect(set(spans) == {traced[2], root[2]}, "the engine gets each span's own id")
    verdict.expect(unsampled[1::2] == [TRACE, "00"], "an unsampled trace stays so")
    verdict.expect(worker.posts[0][1]["tracestate"] == "a=b", "tracestate is passed on")
    span = spans[traced[2]]
    ancestry = [fields(span, number)[0].hex() for number in (1, 4)]
    verdict.expect(ancestry == [TRACE, CLIENT_SPAN], "the span is a child of the client's")
    verdict.expect(not fields(spans[root[2]], 4), "without traceparent, the span is a root")
    verdict.expect(b"warmlane" in fields(body, 1, 1, 1, 2, 1), "the service is warmlane")
    verdict.expect(b"traced" in fields(span, 9, 2, 1), "the span names its request")
    verdict.expect(b"a secret" not in body, "no prompt is exported")
    if level == "debug":
        verdict.expect(fields(span, 11, 2) == [b"selected"], "the decision is its one event")
        verdict.expect(b"completed" in fields(span, 9, 2, 1), "the span has the outcome")
        verdict.expect(f'"trace_id":"{root[1]}"' in log, "rows name a trace that the router began")


def main(binary: str, with_spans: bool) -> None:
    verdict = Verdict()
    if with_spans:
        for level in ("debug", "warn,warmlane::serve=info"):
            check_spans(verdict, binary, level)
    else:
        check_counts(verdict, binary)
        check_retries(verdict, binary)
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[2:] not in ([], ["--otlp"]):
        sys.exit(__doc__)
    main(sys.argv[1], with_spans=len(sys.argv) > 2)
