"""The official Anthropic client, and OpenAI's on /v1/responses, against simulated engines.

Usage: agent_clients.py BINARY
"""

import sys
from collections.abc import Callable

import anthropic
import openai

from agents import check_conversations, is_idle
from harness import Router, SimEngine, Verdict
from openai_client import CLIENT_KEY, ENDLESS, MODEL
from stored_responses import check_stored

BLOCK_TOKENS = 16
# The simulator's steps are this much slower, so that the first turns of all agents overlap.
SLOW = ("--speedup", "0.1")


def message(client: anthropic.Anthropic, model: str = MODEL, text: str = "Hello") -> None:
    with client.messages.stream(
        model=model, messages=[{"role": "user", "content": text}], max_tokens=4
    ) as stream:
        stream.until_done()


def response(client: openai.OpenAI, model: str = MODEL, text: str = "Hello") -> None:
    *_, last = client.responses.create(model=model, input=text, max_output_tokens=4, stream=True)
    if last.type == "response.failed":
        raise StreamFailed(last.response.error)


class StreamFailed(Exception):
    """OpenAI's client raises nothing when a stream ends with `response.failed`."""


def raised(call: Callable[[], object]) -> Exception | None:
    try:
        call()
    except (anthropic.APIError, openai.APIError, StreamFailed) as error:
        return error
    return None


def anthropic_type(error: Exception | None) -> object:
    """The type of an error whose body has Anthropic's shape."""
    match getattr(error, "body", None):
        case {"type": "error", "error": {"type": str(kind), "message": str()}}:
            return kind
        case _:
            return None


def conversations(binary: str, engine: str, verdict: Verdict) -> None:
    with (
        SimEngine(binary, "--engine", engine, *SLOW) as one,
        SimEngine(binary, "--engine", engine, *SLOW) as two,
        Router(binary, [one.url, two.url]) as router,
        Router(binary, [two.url, one.url]) as second,
    ):
        router.wait_ready()
        second.wait_ready()
        check_conversations(router, MODEL, BLOCK_TOKENS, verdict)
        check_stored(router, second, MODEL, BLOCK_TOKENS, verdict)
        verdict.expect(not router.problems(), f"no worker has a problem {router.problems() or ''}")


def too_long(binary: str, engine: str, verdict: Verdict) -> None:
    """SGLang reports this mistake inside a 200 stream, which must not count against a worker."""
    flags = ("--engine", engine, "--max-model-len", "256")
    with (
        SimEngine(binary, *flags) as one,
        SimEngine(binary, *flags) as two,
        Router(binary, [one.url, two.url]) as router,
    ):
        router.wait_ready()
        messages, responses, text = router.anthropic_client(), router.client(), "word " * 400
        errors = [raised(lambda: message(messages, text=text)) for _ in range(6)]
        verdict.expect(
            all(anthropic_type(error) == "invalid_request_error" for error in errors),
            f"a message that is too long: {errors[-1]!r}",
        )
        errors = [raised(lambda: response(responses, text=text)) for _ in range(6)]
        verdict.expect(
            all("maximum context length" in str(error) for error in errors),
            f"a response that is too long: {errors[-1]!r}",
        )
        states = [worker["state"] for worker in router.workers()]
        verdict.expect(states == ["healthy"] * 2, f"the workers stay {states}")


def refusals(binary: str, verdict: Verdict) -> None:
    """The router's own errors have the shape of the API that was called."""

    def expect(
        status: int, kind: str, what: str, key: str = CLIENT_KEY, model: str = MODEL
    ) -> None:
        error = raised(lambda: message(router.anthropic_client(key), model))
        has_status = isinstance(error, anthropic.APIStatusError) and error.status_code == status
        verdict.expect(has_status and anthropic_type(error) == kind, f"{what}: {error!r}")
        error = raised(lambda: response(router.client(key), model))
        verdict.expect(
            isinstance(error, openai.APIStatusError)
            and error.status_code == status
            and error.type is not None,
            f"{what}: {error!r}",
        )

    one_at_a_time = ("--max-concurrency", "1", "--queue-wait", "100ms")
    with (
        SimEngine(binary) as engine,
        Router(binary, [engine.url], "--api-key", CLIENT_KEY, *one_at_a_time) as router,
    ):
        router.wait_ready()
        expect(401, "authentication_error", "a wrong key", key="wrong")
        expect(404, "not_found_error", "an unknown model", model="nope")
        client = router.anthropic_client(CLIENT_KEY)
        with client.messages.stream(
            model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=ENDLESS
        ):
            expect(429, "rate_limit_error", "a full worker")
        router.wait_until("the stream was released", is_idle(router))
        verdict.expect(raised(lambda: message(client)) is None, "it serves again after that")


def killed_worker(binary: str, verdict: Verdict) -> None:
    """A stream whose worker dies must not look like one that has ended."""
    with SimEngine(binary) as engine, Router(binary, [engine.url]) as router:
        router.wait_ready()

        def read_message() -> None:
            with router.anthropic_client().messages.stream(
                model=MODEL, messages=[{"role": "user", "content": "Hello"}], max_tokens=ENDLESS
            ) as stream:
                for _ in stream.text_stream:
                    engine.kill()

        error = raised(read_message)
        verdict.expect(anthropic_type(error) is not None, f"a message's worker dies: {error!r}")

    with SimEngine(binary) as engine, Router(binary, [engine.url]) as router:
        router.wait_ready()

        def read_response_stream() -> None:
            for event in router.client().responses.create(
                model=MODEL, input="Hello", max_output_tokens=ENDLESS, stream=True
            ):
                if event.type == "response.output_text.delta":
                    engine.kill()
                elif event.type in ("response.failed", "error"):
                    raise StreamFailed(event)

        error = raised(read_response_stream)
        # Not the subclass for a broken connection: the router itself must say what happened.
        is_told = type(error) in (StreamFailed, openai.APIError)
        verdict.expect(is_told, f"a response's worker dies: {error!r}")


def main(binary: str) -> None:
    verdict = Verdict()
    for engine in ("vllm", "sglang"):
        print(f"--- engines that speak as {engine} does")
        conversations(binary, engine, verdict)
        too_long(binary, engine, verdict)
    print("--- the router's own errors")
    refusals(binary, verdict)
    killed_worker(binary, verdict)
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
