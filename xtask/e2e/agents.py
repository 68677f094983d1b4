"""Conversations shaped like a coding agent's, with the official clients of both agent APIs.

A small model calls no tools, so each turn adds a scripted call and its result to what it said.
"""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from anthropic.types import Message, MessageParam, TextBlockParam, ToolParam, ToolUseBlockParam
from openai.types.responses import FunctionToolParam, Response, ResponseInputParam

from chats import Turn, follow_ups, hit_rate, returned, words
from harness import Router, Verdict

AGENTS = 6
REPLY_TOKENS = 4
SYSTEM = "You are a careful coding agent. Read a file before you change it."
SCHEMA: dict[str, object] = {"type": "object", "properties": {"path": {"type": "string"}}}
# The official clients have no parameter of their own for all that engines take.
GREEDY = {"temperature": 0}

Headers = Mapping[str, str]


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int
    cached_tokens: int


def billing_line() -> str:
    """Claude Code opens its system prompt with such a line, and changes it on every request."""
    return f"x-anthropic-billing-header: cc_version=2.1.37; cch={uuid.uuid4().hex[:5]};"


class Agent(ABC):
    """One conversation. All agents share their tools and system prompt, and nothing after."""

    api: str

    def __init__(self, router: Router, model: str) -> None:
        self._router, self._model = router, model
        self._worker: str | None = None
        self._turns = 0

    @abstractmethod
    def _whole(self, headers: Headers) -> Reply: ...

    @abstractmethod
    def _streamed(self, headers: Headers) -> Reply: ...

    @abstractmethod
    def _add_step(self, said: str, call_id: str, path: str, result: str) -> None: ...

    def take_turn(self, place: int = 0, headers: Headers | None = None) -> Turn:
        """Streamed and whole turns alternate, and `place` decides which comes first."""
        request_id = uuid.uuid4().hex
        send = self._streamed if (place + self._turns) % 2 == 0 else self._whole
        reply = send({"x-request-id": request_id, **(headers or {})})
        self._turns += 1
        self._add_step(reply.text or "Next.", f"call_{self._turns}", words(1), words(30))

        decision = decision_of(self._router, request_id)
        previous, self._worker = self._worker, decision["winner"]["worker"]
        return Turn(
            worker=decision["winner"]["worker"],
            previous_worker=previous,
            prompt_tokens=reply.prompt_tokens,
            cached_tokens=reply.cached_tokens,
            router_prompt_tokens=decision["prompt_tokens"],
            predicted_tokens=decision["chosen_tokens"],
            first_token_seconds=None,
        )


class MessagesAgent(Agent):
    api = "messages"

    def __init__(self, router: Router, model: str) -> None:
        super().__init__(router, model)
        self._client = router.anthropic_client()
        self._messages: list[MessageParam] = [{"role": "user", "content": f"Mend: {words(60)}"}]

    def _prompt(self) -> dict[str, Any]:
        tool: ToolParam = {"name": "read", "description": "Read a file", "input_schema": SCHEMA}
        system: list[TextBlockParam] = [
            {"type": "text", "text": billing_line()},
            {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}},
        ]
        return {"model": self._model, "system": system, "tools": [tool], "messages": self._messages}

    def count_tokens(self) -> int:
        return self._client.messages.count_tokens(**self._prompt()).input_tokens

    def _whole(self, headers: Headers) -> Reply:
        message = self._client.messages.create(
            **self._prompt(), max_tokens=REPLY_TOKENS, extra_headers=headers, extra_body=GREEDY
        )
        return self._read(message)

    def _streamed(self, headers: Headers) -> Reply:
        with self._client.messages.stream(
            **self._prompt(), max_tokens=REPLY_TOKENS, extra_headers=headers, extra_body=GREEDY
        ) as stream:
            return self._read(stream.get_final_message())

    @staticmethod
    def _read(message: Message) -> Reply:
        usage = message.usage
        cached = usage.cache_read_input_tokens or 0
        prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        return Reply(text_of(message), prompt, cached)

    def _add_step(self, said: str, call_id: str, path: str, result: str) -> None:
        call: ToolUseBlockParam = {
            "type": "tool_use",
            "id": call_id,
            "name": "read",
            "input": {"path": path},
        }
        self._messages += [
            {"role": "assistant", "content": [{"type": "text", "text": said}, call]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}],
            },
        ]


class ResponsesAgent(Agent):
    """Sends its whole history on every turn and stores nothing, as Codex does."""

    api = "responses"

    def __init__(self, router: Router, model: str) -> None:
        super().__init__(router, model)
        self._client = router.client()
        self._items: ResponseInputParam = [{"role": "user", "content": f"Mend: {words(60)}"}]

    def _request(self, headers: Headers) -> dict[str, Any]:
        tool: FunctionToolParam = {
            "type": "function",
            "name": "read",
            "description": "Read a file",
            "parameters": SCHEMA,
            "strict": False,
        }
        return {
            "model": self._model,
            "instructions": f"{billing_line()}\n{SYSTEM}",
            "tools": [tool],
            "input": self._items,
            "max_output_tokens": REPLY_TOKENS,
            "temperature": 0,
            "store": False,
            "extra_headers": headers,
        }

    def _whole(self, headers: Headers) -> Reply:
        return read_response(self._client.responses.create(**self._request(headers)))

    def _streamed(self, headers: Headers) -> Reply:
        *_, last = self._client.responses.create(**self._request(headers), stream=True)
        return read_response(last.response)

    def _add_step(self, said: str, call_id: str, path: str, result: str) -> None:
        arguments = f'{{"path": "{path}"}}'
        self._items += [
            {"role": "assistant", "content": said},
            {"type": "function_call", "call_id": call_id, "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


KINDS: Sequence[type[Agent]] = (MessagesAgent, ResponsesAgent)


def text_of(message: Message) -> str:
    return "".join(block.text for block in message.content if block.type == "text")


def read_response(response: Response) -> Reply:
    if not response.usage:
        raise RuntimeError(f"a response that is {response.status} has no usage: {response.error}")
    usage = response.usage
    return Reply(response.output_text, usage.input_tokens, usage.input_tokens_details.cached_tokens)


def decision_of(router: Router, request_id: str) -> Any:
    return router.admin(f"/admin/decisions/{request_id}")["decisions"][-1]


def check_conversations(router: Router, model: str, block: int, verdict: Verdict) -> None:
    """Six agents take three turns all at once, and then two more one at a time, on each API."""
    for kind in KINDS:
        # Whether requests that arrive together share a prefix that neither worker has yet depends
        # on how the engine batches them, which no router can know. So each worker sees it first.
        turns = [
            kind(router, model).take_turn(headers={"x-warmlane-worker": worker["name"]})
            for worker in router.workers()
        ]
        agents = [kind(router, model) for _ in range(AGENTS)]
        with ThreadPoolExecutor(AGENTS) as pool:
            for taken in pool.map(three_turns, range(AGENTS), agents):
                turns += taken
        used = {turn.worker for turn in turns[-3 * AGENTS :]}
        verdict.expect(len(used) == 2, f"{kind.api}: the agents use both workers")

        # A policy may rightly move an agent away from a busy worker, but not from an idle one.
        alone = []
        for place, agent in 2 * list(enumerate(agents)):
            router.wait_until("the fleet was idle", is_idle(router))
            alone.append(agent.take_turn(place))
        verdict.expect(
            returned(alone) == len(alone),
            f"{kind.api}: {returned(alone)} of {len(alone)} follow-ups return on an idle fleet",
        )
        turns += alone
        # Predicting no hit is easy, and that is all there is if the billing line ends reuse.
        rate = hit_rate(follow_ups(turns))
        verdict.expect(rate > 0.5, f"{kind.api}: follow-ups find {rate:.1%} of their prompt cached")
        check_predictions(kind.api, turns, block, verdict)

    agent = MessagesAgent(router, model)
    counted, served = agent.count_tokens(), agent.take_turn().prompt_tokens
    verdict.expect(counted == served, f"count_tokens gives {counted} for a prompt of {served}")


def three_turns(place: int, agent: Agent) -> list[Turn]:
    return [agent.take_turn(place) for _ in range(3)]


def is_idle(router: Router) -> Callable[[], bool]:
    return lambda: all(worker["active_requests"] == 0 for worker in router.workers())


def check_predictions(name: str, turns: Sequence[Turn], slack: int, verdict: Verdict) -> None:
    """Expects that 98% of the counts of prompt and cached tokens are off by `slack` at most."""
    errors = [max(t.error, abs(t.router_prompt_tokens - t.prompt_tokens)) for t in turns]
    for turn, error in zip(turns, errors, strict=True):
        if error > 0:
            print(f"      {turn}")
    close = sum(error <= slack for error in errors)
    verdict.expect(
        close >= 0.98 * len(turns),
        f"{name}: {close} of {len(turns)} predictions are within {slack} tokens, "
        f"and {errors.count(0)} exact",
    )
