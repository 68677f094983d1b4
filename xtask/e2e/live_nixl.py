"""Requests through a real vLLM prefill worker and a decode worker, which move KV over NIXL.

Usage: live_nixl.py BINARY VLLM_DIR
"""

import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from agents import GREEDY, text_of
from chats import words
from harness import (
    SMOLLM2,
    Engine,
    Router,
    Verdict,
    anthropic_client,
    download,
    fetch,
    openai_client,
)

REPLY_TOKENS = 12
BLOCK_TOKENS = 32

# Asks the server at a URL a question, with more fields in the body, and gives the answer.
Ask = Callable[[str, str, dict[str, object]], str]


def worker(folder: Path, role: str) -> Engine:
    script = Path(__file__).with_name("vllm-nixl")
    return Engine(lambda port: [script, "serve", folder, port, role])


def chat(url: str, question: str, fields: dict[str, object]) -> str:
    reply = openai_client(url).chat.completions.create(
        model=SMOLLM2,
        messages=[{"role": "user", "content": question}],
        max_tokens=REPLY_TOKENS,
        extra_body=fields,
    )
    return reply.choices[0].message.content or ""


def message(url: str, question: str, fields: dict[str, object]) -> str:
    with anthropic_client(url).messages.stream(
        model=SMOLLM2,
        messages=[{"role": "user", "content": question}],
        max_tokens=REPLY_TOKENS,
        extra_body=fields,
    ) as stream:
        return text_of(stream.get_final_message())


def response(url: str, question: str, fields: dict[str, object]) -> str:
    reply = openai_client(url).responses.create(
        model=SMOLLM2, input=question, max_output_tokens=REPLY_TOKENS, extra_body=fields
    )
    return reply.output_text


def prompt_tokens(engine: Engine, source: str) -> int:
    """The prompt tokens whose KV the engine has had from `source` so far."""
    lines = fetch(f"{engine.url}/metrics").decode().splitlines()
    name = "vllm:prompt_tokens_by_source_total"
    (line,) = (line for line in lines if line.startswith(name) and f'source="{source}"' in line)
    return int(float(line.split()[-1]))


def check(ask: Ask, router: Router, prefill: Engine, decode: Engine, verdict: Verdict) -> None:
    def counts() -> list[int]:
        return [
            prompt_tokens(prefill, "local_compute"),
            prompt_tokens(decode, "external_kv_transfer"),
            prompt_tokens(decode, "local_compute"),
        ]

    length = 100
    question = f"Some words: {words(length)}. Write a sentence about the first of them."
    before = counts()
    routed = ask(router.url(), question, {**GREEDY})
    computed, moved, recomputed = (now - then for now, then in zip(counts(), before, strict=True))
    verdict.expect(
        computed >= length and moved >= length and recomputed < BLOCK_TOKENS,
        f"{ask.__name__}: the prefill worker computes {computed} tokens; the decode worker is sent "
        f"{moved}, and computes {recomputed}",
    )
    # With a new salt, this engine reuses nothing that the routed request left in its cache.
    alone = ask(decode.url, question, {**GREEDY, "cache_salt": uuid.uuid4().hex})
    verdict.expect(
        routed == alone != "", f"{ask.__name__}: the pair says {routed!r}, and one engine {alone!r}"
    )


def main(binary: str, folder: Path) -> None:
    verdict = Verdict()
    download(SMOLLM2, "model.safetensors")
    with worker(folder, "kv_producer") as prefill, worker(folder, "kv_consumer") as decode:
        prefill.wait_ready()
        decode.wait_ready()
        with Router(binary, [f"{prefill.url},role=prefill", f"{decode.url},role=decode"]) as router:
            router.wait_ready()
            for ask in (chat, message, response):
                check(ask, router, prefill, decode, verdict)
            problems = router.problems()
    verdict.expect(not problems, f"no worker has a problem {problems or ''}")
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
