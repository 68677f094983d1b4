"""Sends the spans of a binary built with `--features otlp` to a real collector: otlp.py BINARY ROTEL.

The collector passes them on to a server of this check, which reads what has come through.
"""

import contextlib
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import PATIENCE_SECONDS, Changes, Process, Router, SimEngine, Verdict, free_port, until
from peer import Peer, peer
from traffic import MODEL, chat

TRACE, CLIENT_SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SETTINGS = 'known-model = ["absent"]\n[[tenant]]\nname = "red"\nkeys = ["red-key"]\n'
KEY = {"authorization": "Bearer red-key"}
STATUS_ERROR = b"\x02"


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


def attributes(pairs: list[bytes]) -> dict[str, object]:
    """OTLP's key-value pairs. Of an integer, only the lowest seven bits are read."""
    read: dict[str, object] = {}
    for pair in pairs:
        values: list[object] = [text.decode() for text in fields(pair, 2, 1)]
        values += [integer[0] & 0x7F for integer in fields(pair, 2, 3)]
        values += [struct.unpack("<d", number)[0] for number in fields(pair, 2, 4)]
        read[fields(pair, 1)[0].decode()] = values[0]
    return read


class Span:
    def __init__(self, message: bytes) -> None:
        ids = (b"".join(fields(message, number)).hex() for number in (1, 2, 4))
        self.trace, self.id, self.parent = ids
        start, end = (int.from_bytes(fields(message, number)[0], "little") for number in (7, 8))
        self.milliseconds = (end - start) / 1e6
        self.attributes = attributes(fields(message, 9))
        self.events = [name.decode() for name in fields(message, 11, 2)]
        self.is_error = fields(message, 15, 3) == [STATUS_ERROR]


def spans_at(sink: Peer) -> dict[object, Span]:
    """The spans that have come, by request id."""
    spans = [Span(span) for _, _, body in sink.posts for span in fields(body, 1, 2, 2)]
    return {span.attributes.get("request_id"): span for span in spans}


class Collector(Process):
    def __init__(self, rotel: str, sink: Peer) -> None:
        http, grpc = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
        self.url, self.grpc_url = f"http://{http}", f"http://{grpc}"
        flags = [f"--otlp-http-endpoint={http}", f"--otlp-grpc-endpoint={grpc}"]
        flags += ["--exporter=otlp", f"--otlp-exporter-endpoint={sink.url}"]
        flags += ["--otlp-exporter-protocol=http"]
        super().__init__([rotel, "start", *flags], {"RUST_LOG": "info"})


class StoppableRouter(Router):
    def stop(self) -> int:
        self.terminate()
        return self._child.wait(PATIENCE_SECONDS)


@contextlib.contextmanager
def exporting(binary: str, workers: list[str], url: str, env: Changes) -> Iterator[StoppableRouter]:
    with tempfile.TemporaryDirectory(prefix="warmlane-e2e-") as folder:
        settings = Path(folder, "settings.toml")
        settings.write_text(SETTINGS)
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50", **env}
        with StoppableRouter(binary, workers, "--config", settings, env=env) as router:
            router.wait_ready()
            if "--features otlp" in router.log():
                sys.exit("CANNOT RUN: the binary was built without --features otlp")
            yield router


def check_requests(verdict: Verdict, binary: str, collector: Collector, sink: Peer) -> None:
    """A quiet log must not empty the spans."""
    env = {"RUST_LOG": "warn,warmlane::serve=info", "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip"}
    with SimEngine(binary) as engine, peer(500) as failing:
        workers = [f"{engine.url},name=sound", f"{failing.url},name=failing,engine=generic"]
        with exporting(binary, workers, collector.url, env) as router:
            requests = {
                "streamed": KEY | {"x-warmlane-worker": "sound"},
                "failed": KEY | {"x-warmlane-worker": "failing"},
                "unserved": KEY,
                "keyless": {},
            }
            for name, headers in requests.items():
                model = "absent" if name == "unserved" else MODEL
                chat(router.url(), "a secret", headers | {"x-request-id": name}, model=model)
            router.wait_until("the spans came", lambda: requests.keys() <= spans_at(sink).keys())
            verdict.expect('"finished"' not in router.log(), "the log keeps to RUST_LOG")

    streamed, failed, unserved, keyless = (spans_at(sink)[name] for name in requests)
    wanted = {"outcome": "completed", "worker": "sound", "model": MODEL, "tenant": "red"}
    for name, value in {**wanted, "output_tokens": 8}.items():
        has = streamed.attributes.get(name)
        verdict.expect(has == value, f"a stream's span has {name} {has}, for {value}")
    duration = streamed.attributes.get("duration_ms")
    lasts = isinstance(duration, float) and streamed.milliseconds >= duration
    verdict.expect(lasts, "it lasts to the stream's end")
    verdict.expect(streamed.events == ["selected"], "the decision is its one event")
    verdict.expect("attempt failed" in failed.events, "a failed attempt is an event")
    refusals = [span.attributes.get("outcome") for span in (unserved, keyless)]
    verdict.expect(refusals == ["rejected"] * 2, "a request that is turned away has an outcome")
    errors = [span.is_error for span in (streamed, failed, unserved, keyless)]
    verdict.expect(errors == [False, True, True, False], "only what the service failed is an error")
    exported = b"".join(body for _, _, body in sink.posts)
    verdict.expect(b"a secret" not in exported and b"red-key" not in exported, "no prompt or key")
    service = attributes(fields(sink.posts[0][2], 1, 1, 1))["service.name"]
    verdict.expect(service == "warmlane", "the service is warmlane")


def check_context(verdict: Verdict, binary: str, collector: Collector, sink: Peer) -> None:
    # So long that only the exit can send the spans.
    env = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    parent = f"00-{TRACE}-{CLIENT_SPAN}-0"
    with (
        peer() as worker,
        exporting(binary, [f"{worker.url},engine=generic"], collector.url, env) as router,
    ):
        for headers in [
            {"traceparent": parent + "1", "tracestate": "a=b", "x-request-id": "traced"},
            {"traceparent": parent + "0", "x-request-id": "unsampled"},
            {"x-request-id": "root"},
        ]:
            chat(router.url(), "Hello", KEY | headers, stream=False, stream_options=None)
        verdict.expect(router.stop() == 0, "the router exits well")
        log = router.log()

    until("the spans of the exit came", lambda: {"traced", "root"} <= spans_at(sink).keys())
    spans = spans_at(sink)
    traced, unsampled, root = (headers["traceparent"].split("-") for _, headers, _ in worker.posts)
    is_named = [traced[2], root[2]] == [spans["traced"].id, spans["root"].id]
    verdict.expect(is_named, "the engine gets each span's own id")
    stays = unsampled[1::2] == [TRACE, "00"] and "unsampled" not in spans
    verdict.expect(stays, "an unsampled trace stays so")
    verdict.expect(worker.posts[0][1]["tracestate"] == "a=b", "tracestate is passed on")
    is_child = (spans["traced"].trace, spans["traced"].parent) == (TRACE, CLIENT_SPAN)
    verdict.expect(is_child, "the span is a child of the client's")
    verdict.expect(not spans["root"].parent, "without traceparent, the span is a root")
    verdict.expect(f'"trace_id":"{root[1]}"' in log, "rows name a trace that the router began")


def check_mishaps(verdict: Verdict, binary: str, collector: Collector) -> None:
    with SimEngine(binary) as engine, peer(401) as guarded:
        for what, url in [("a gRPC port", collector.grpc_url), ("a refusal", guarded.url)]:
            env = {"OTEL_EXPORTER_OTLP_HEADERS": "x-scope=blue"}
            with exporting(binary, [engine.url], url, env) as router:
                status = chat(router.url(), "Hello", KEY).status
                warning = router.line_with("spans cannot be exported")
                verdict.expect(status == 200, f"with {what}, requests are served: {warning}")
        verdict.expect(guarded.posts[0][1]["x-scope"] == "blue", "the collector's headers are sent")


def main(binary: str, rotel: str) -> None:
    verdict = Verdict()
    with peer() as sink, Collector(rotel, sink) as collector:
        collector.line_with("Starting Rotel")
        check_requests(verdict, binary, collector, sink)
        check_context(verdict, binary, collector, sink)
        check_mishaps(verdict, binary, collector)
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
