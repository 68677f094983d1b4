"""What users of the official OpenAI client see when things go wrong, and workers behind HTTPS.

Usage: openai_client.py BINARY
"""

import contextlib
import ssl
import sys
import tempfile
import threading
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import trustme
from openai.types.chat import ChatCompletionChunk

from harness import LOOPBACK, Router, SimEngine, Verdict, until

MODEL = "warmlane/builtin"
# At the simulator's speed, such a reply outlasts any check.
ENDLESS = 100_000
CLIENT_KEY, WORKER_KEY = "client-key", "worker-key"


def ask(client: openai.OpenAI, model: str = MODEL, text: str = "Hello", tokens: int = 4) -> str:
    reply = client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": text}], max_tokens=tokens
    )
    return reply.choices[0].message.content or ""


def stream(client: openai.OpenAI, tokens: int) -> openai.Stream[ChatCompletionChunk]:
    return client.chat.completions.create(
        model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=tokens, stream=True
    )


def raised(call: Callable[[], object]) -> openai.APIError | None:
    try:
        call()
    except openai.APIError as error:
        return error
    return None


def killed_worker(binary: str, verdict: Verdict) -> None:
    with (
        SimEngine(binary) as one,
        SimEngine(binary) as two,
        Router(binary, [f"{one.url},name=one", f"{two.url},name=two"]) as router,
    ):
        router.wait_ready()
        client, pieces = router.client(), list[str]()

        def read_and_kill() -> None:
            chunks = stream(client, ENDLESS)
            worker = {"one": one, "two": two}[chunks.response.headers["x-warmlane-worker"]]
            for chunk in chunks:
                pieces.extend(filter(None, (choice.delta.content for choice in chunk.choices)))
                if len(pieces) == 5:
                    worker.kill()

        error = raised(read_and_kill)
        # Not its subclass for a broken connection: the router itself must say what happened.
        verdict.expect(type(error) is openai.APIError, f"a stream whose worker dies: {error!r}")
        whole = ask(client, tokens=len(pieces))
        verdict.expect(
            len(pieces) >= 5 and "".join(pieces) == whole,
            f"its {len(pieces)} tokens are those that the other worker gives, with none repeated",
        )


def refusals(binary: str, verdict: Verdict) -> None:
    def expect(kind: type[openai.APIError], what: str, call: Callable[[], object]) -> None:
        error = raised(call)
        has_openai_shape = error is not None and error.type is not None
        verdict.expect(type(error) is kind and has_openai_shape, f"{what}: {error!r}")

    one_at_a_time = ("--max-concurrency", "1", "--queue-wait", "100ms")
    with (
        SimEngine(binary) as engine,
        Router(binary, [engine.url], "--api-key", CLIENT_KEY, *one_at_a_time) as router,
    ):
        router.wait_ready()
        client = router.client(CLIENT_KEY)
        verdict.expect([model.id for model in client.models.list()] == [MODEL], "models are listed")
        expect(openai.AuthenticationError, "a wrong key", lambda: ask(router.client("wrong")))
        expect(openai.NotFoundError, "an unknown model", lambda: ask(client, model="nope"))
        expect(
            openai.BadRequestError,
            "a body that the router refuses",
            lambda: client.post("/chat/completions", cast_to=object, body={"model": 1}),
        )
        expect(
            openai.BadRequestError,
            "a prompt that the engine refuses",
            lambda: ask(client, text="word " * 140_000),
        )
        until("the worker is idle", lambda: router.workers()[0]["active_requests"] == 0)
        with stream(client, ENDLESS):
            expect(openai.RateLimitError, "a full worker", lambda: ask(client))
        until("the stream is released", lambda: router.workers()[0]["active_requests"] == 0)
        verdict.expect(bool(ask(client)), "it serves again once that client has hung up")


@contextlib.contextmanager
def behind_tls(engine_url: str, authority: trustme.CA) -> Iterator[str]:
    """The URL of a gateway to the engine that speaks HTTPS and wants WORKER_KEY."""

    class Gateway(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, answer = 401, b"{}"
            if self.headers.get_all("authorization") == [f"Bearer {WORKER_KEY}"]:
                request = urllib.request.Request(engine_url + self.path, body or None)
                request.add_header("content-type", "application/json")
                try:
                    with LOOPBACK.open(request) as reply:
                        status, answer = reply.status, reply.read()
                except urllib.error.HTTPError as error:
                    status, answer = error.code, error.read()
            self.send_response(status)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def https_worker(binary: str, verdict: Verdict) -> None:
    authority, key = trustme.CA(), ("--worker-api-key", WORKER_KEY)
    with (
        tempfile.TemporaryDirectory() as folder,
        SimEngine(binary) as engine,
        behind_tls(engine.url, authority) as url,
    ):
        authority.cert_pem.write_to_path(Path(folder, "ca.pem"))
        trusting = {"SSL_CERT_FILE": f"{folder}/ca.pem", "SSL_CERT_DIR": None}
        with Router(binary, [url], *key, "--api-key", CLIENT_KEY, env=trusting) as router:
            router.wait_ready()
            verdict.expect(bool(ask(router.client(CLIENT_KEY))), "an HTTPS worker serves a chat")
            log = router.log()
            verdict.expect(WORKER_KEY not in log and CLIENT_KEY not in log, "no key is logged")

        def expect_problem(router: Router, cause: str) -> None:
            until("a problem is named", router.problems)
            verdict.expect(cause in router.problems()[0], router.problems()[0])

        with Router(binary, [url], *key) as router:
            expect_problem(router, "certificate")
        with Router(binary, [url], env=trusting) as router:
            expect_problem(router, "--worker-api-key")


def main(binary: str) -> None:
    verdict = Verdict()
    for check in (killed_worker, refusals, https_worker):
        check(binary, verdict)
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
