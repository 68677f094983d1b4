"""Stored responses through two routers that share nothing, with the stock OpenAI client."""

import time
import uuid
from typing import Any
from urllib.parse import urlsplit

import openai
from openai.types.responses import Response

from agents import REPLY_TOKENS, decision_of, is_idle, read_response
from chats import words
from harness import Router, Verdict, until

RUNNING = ("queued", "in_progress")


def check_stored(first: Router, second: Router, model: str, block: int, verdict: Verdict) -> None:
    """Begins on each worker through `first`. No later request names a worker."""
    for worker in first.workers():
        check_follow_ups(first, second, model, worker, block, verdict)
        check_background(first, second, model, worker["name"], verdict)
    try:
        status = second.client().responses.retrieve("resp_0000").status
    except openai.NotFoundError:
        status = None
    verdict.expect(status is None, "an unknown response is a 404")


def create(
    router: Router, model: str, pin: str | None = None, **fields: Any
) -> tuple[Response, Any]:
    """A response, and the router's decision for it."""
    request_id = uuid.uuid4().hex
    headers = {"x-request-id": request_id} | ({"x-warmlane-worker": pin} if pin else {})
    request: dict[str, Any] = {
        "input": words(70),
        "max_output_tokens": REPLY_TOKENS,
        "temperature": 0,
    }
    request |= fields
    reply = router.client().responses.create(model=model, extra_headers=headers, **request)
    if fields.get("stream"):
        *_, last = reply
        reply = last.response
    return reply, decision_of(router, request_id)


def check_follow_ups(
    first: Router, second: Router, model: str, worker: dict[str, Any], block: int, verdict: Verdict
) -> None:
    name, address = worker["name"], urlsplit(worker["url"])
    opening, _ = create(first, model, name, stream=True)
    shows_address = address.netloc in opening.id or str(address.hostname) in opening.id
    verdict.expect(not shows_address, f"{name}: the id {opening.id} shows no address")

    previous = opening
    for router, which in ((first, "the same"), (second, "another")):
        response, decision = create(
            router, model, previous_response_id=previous.id, input=words(10)
        )
        before, now = read_response(previous), read_response(response)
        verdict.expect(
            decision["winner"]["worker"] == name
            and now.cached_tokens >= before.prompt_tokens - block,
            f"{name}: a follow-up through {which} router returns, and reuses {now.cached_tokens} "
            f"of {now.prompt_tokens} tokens",
        )
        # The router learns the history's length from the engine, and only estimates what is new.
        booked = decision["prompt_tokens"]
        verdict.expect(
            before.prompt_tokens < booked < 2 * now.prompt_tokens,
            f"{name}: it is booked as {booked} tokens, after a history of {before.prompt_tokens}",
        )
        retrieved = router.client().responses.retrieve(opening.id)
        verdict.expect(
            (retrieved.id, retrieved.output_text) == (opening.id, opening.output_text),
            f"{name}: the first response is retrieved through {which} router",
        )
        previous = response


def check_background(first: Router, second: Router, model: str, pin: str, verdict: Verdict) -> None:
    responses = second.client().responses
    queued, _ = create(first, model, pin, background=True)

    def has_ended() -> bool:
        time.sleep(0.2)
        return responses.retrieve(queued.id).status not in RUNNING

    until("the background response ended", has_ended)
    ended = responses.retrieve(queued.id)
    verdict.expect(
        queued.status in RUNNING and ended.status in ("completed", "incomplete"),
        f"{pin}: a background response is {queued.status}, and later {ended.status}",
    )

    long: dict[str, Any] = {"max_output_tokens": 1500, "extra_body": {"ignore_eos": True}}
    endless, _ = create(first, model, pin, background=True, **long)
    statuses = [responses.cancel(endless.id).status, responses.retrieve(endless.id).status]
    verdict.expect(statuses == ["cancelled"] * 2, f"{pin}: another is cancelled: {statuses}")
    first.wait_until("the fleet was idle", is_idle(first))
