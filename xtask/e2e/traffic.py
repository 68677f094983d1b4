"""Streamed chats for the checks of the page and the metrics, with no client library between."""

import json
import urllib.error
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness import LOOPBACK, PATIENCE_SECONDS

MODEL = "warmlane/builtin"


@dataclass
class Reply:
    status: int
    events: list[dict[str, Any]]

    @property
    def usage(self) -> dict[str, Any]:
        return dict(self.events[-1]["usage"])


def chat(url: str, text: str, headers: Mapping[str, str] | None = None, **fields: object) -> Reply:
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 8,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body | fields).encode(),
        {"content-type": "application/json", **(headers or {})},
    )
    try:
        with LOOPBACK.open(request, timeout=PATIENCE_SECONDS) as reply:
            events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
            return Reply(reply.status, events)
    except urllib.error.HTTPError as refusal:
        return Reply(refusal.code, [])
