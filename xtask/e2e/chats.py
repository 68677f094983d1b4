"""Multi-turn chats through a router with the official OpenAI client, and what the caches gave."""

import random
import statistics
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from openai import OpenAI
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionMessageParam

from harness import Router

# Each is one token.
WORDS = ("river", "stone", "market", "winter", "garden", "letter", "window", "candle", "forest")


@dataclass(frozen=True)
class Turn:
    worker: str
    # Where the chat's previous turn went, if it had one.
    previous_worker: str | None
    prompt_tokens: int
    cached_tokens: int
    router_prompt_tokens: int
    predicted_tokens: int
    # Streamed turns only.
    first_token_seconds: float | None

    @property
    def error(self) -> int:
        return abs(self.predicted_tokens - self.cached_tokens)


class Chat:
    """A conversation that shares no block with any other."""

    def __init__(self, model: str, *, notes: int, question: int, reply: int) -> None:
        """The sizes are the tokens in the system prompt, in each question and in each reply."""
        self._model, self._question, self._reply = model, question, reply
        self._worker: str | None = None
        self.messages: list[ChatCompletionMessageParam] = [
            {"role": "system", "content": f"Notes: {words(notes)}"}
        ]

    def take_turn(self, router: Router, client: OpenAI, *, streamed: bool) -> Turn:
        self.messages.append({"role": "user", "content": f"Go on: {words(self._question)}"})
        request_id = uuid.uuid4().hex
        client = client.with_options(default_headers={"x-request-id": request_id})
        text, usage, first_token = self._stream(client) if streamed else self._complete(client)
        self.messages.append({"role": "assistant", "content": text})
        details = usage and usage.prompt_tokens_details
        if not usage or not details or details.cached_tokens is None:
            raise RuntimeError(f"the reply gives no cached tokens: {usage}")

        decision = router.admin(f"/admin/decisions/{request_id}")["decisions"][-1]
        previous, self._worker = self._worker, decision["winner"]["worker"]
        return Turn(
            worker=decision["winner"]["worker"],
            previous_worker=previous,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=details.cached_tokens,
            router_prompt_tokens=decision["prompt_tokens"],
            predicted_tokens=decision["chosen_tokens"],
            first_token_seconds=first_token,
        )

    def _complete(self, client: OpenAI) -> tuple[str, CompletionUsage | None, float | None]:
        reply = client.chat.completions.create(
            model=self._model, messages=self.messages, max_tokens=self._reply, temperature=0
        )
        return reply.choices[0].message.content or "", reply.usage, None

    def _stream(self, client: OpenAI) -> tuple[str, CompletionUsage | None, float | None]:
        began = time.monotonic()
        text, usage, first_token = "", None, None
        for chunk in client.chat.completions.create(
            model=self._model,
            messages=self.messages,
            max_tokens=self._reply,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        ):
            first_token = first_token or time.monotonic() - began
            text += "".join(choice.delta.content or "" for choice in chunk.choices)
            usage = chunk.usage or usage
        return text, usage, first_token


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def converse(router: Router, chats: Sequence[Chat], turns: int) -> list[Turn]:
    """Takes turns in rounds, in an order that is the same for every policy.

    The chats open all at once, so that load spreads them. Follow-ups go one at a time: a policy
    may rightly move a chat away from a busy worker.
    """
    order = random.Random(1)
    with router.client() as client, ThreadPoolExecutor(len(chats)) as pool:
        taken = list(pool.map(lambda chat: chat.take_turn(router, client, streamed=True), chats))
        for _ in range(turns - 1):
            for place, chat in enumerate(order.sample(chats, len(chats))):
                taken.append(chat.take_turn(router, client, streamed=place % 3 != 0))
    return taken


def follow_ups(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.previous_worker]


def returned(turns: Sequence[Turn]) -> int:
    return sum(turn.worker == turn.previous_worker for turn in turns)


def hit_rate(turns: Sequence[Turn]) -> float:
    return sum(turn.cached_tokens for turn in turns) / sum(turn.prompt_tokens for turn in turns)


def summary(policy: str, turns: Sequence[Turn]) -> str:
    later = follow_ups(turns)
    waits = [turn.first_token_seconds for turn in later if turn.first_token_seconds]
    computed = sum(turn.prompt_tokens - turn.cached_tokens for turn in turns)
    return (
        f"      {policy:<12} {returned(later)} of {len(later)} follow-ups returned; "
        f"hit rate {hit_rate(turns):.1%}; {computed} prompt tokens computed; "
        f"follow-ups' mean TTFT {statistics.mean(waits) * 1000:.0f} ms"
    )
