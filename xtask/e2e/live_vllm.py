"""The router in front of real vLLM servers, which it knows by their URLs alone.

Usage: live_vllm.py BINARY VLLM_DIR chats | recovery | parity PARITY_EXAMPLE
"""

import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from chats import Chat, Turn, converse, follow_ups, hit_rate, returned, summary
from harness import SMOLLM2, Engine, Router, Verdict, doctor, download, fetch

BLOCK_TOKENS = 32
# The least that vLLM accepts for its context, with the one block that it keeps back.
SMALL_CACHE = ("--max-model-len", "1024", "--num-gpu-blocks-override", "33")
TEMPLATES = ("llama3.1_json", "hermes", "mistral")


def vllm(folder: Path, *flags: str) -> Engine:
    script = Path(__file__).with_name("vllm-cpu")
    return Engine(lambda port: [script, "serve", folder, port, *flags])


def chats(binary: str, folder: Path, verdict: Verdict) -> None:
    with vllm(folder) as one, vllm(folder) as two, tempfile.TemporaryDirectory() as empty:
        one.wait_ready()
        two.wait_ready()
        urls = [one.url, two.url]
        check_doctor(binary, urls, verdict)

        # This router has to find the tokenizer on the hub, by the name that the workers give.
        online = {"HF_HOME": empty, "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None}
        with Router(binary, urls, env=online) as router:
            routed = six_chats(router)
            problems = router.problems()
        downloaded = any(Path(empty).rglob("tokenizer.json"))
        with Router(binary, urls, "--policy", "round-robin") as router:
            baseline = six_chats(router)

    print(summary("default", routed), summary("round-robin", baseline), sep="\n")
    verdict.expect(downloaded, "the router downloads the tokenizer into an empty HF_HOME")
    verdict.expect(not problems, f"no worker has a problem {problems or ''}")
    verdict.expect(len({turn.worker for turn in routed}) == 2, "both workers are used")
    verdict.expect(returned(routed) == len(follow_ups(routed)), "every follow-up returns")
    verdict.expect(hit_rate(routed) > hit_rate(baseline), "the hit rate beats round-robin's")
    check_predictions(routed + baseline, 1.0, verdict)


def six_chats(router: Router) -> list[Turn]:
    router.wait_ready()
    return converse(router, [Chat(SMOLLM2, notes=120, question=50, reply=8) for _ in range(6)], 4)


def check_doctor(binary: str, urls: Sequence[str], verdict: Verdict) -> None:
    code, report = doctor(binary, urls)
    verdict.expect(code == 0 and report.count("exact, from events") == 2, "doctor passes")

    # The subtlest wrong tokenizer: every prompt keeps its length, but one common word has a new id.
    right = download(SMOLLM2)
    with tempfile.TemporaryDirectory() as wrong:
        for file in right.glob("*.json"):
            Path(wrong, file.name).write_bytes(file.read_bytes())
        tokenizer = json.loads((right / "tokenizer.json").read_bytes())
        ids = tokenizer["model"]["vocab"]
        ids["Ġthe"], ids["Ġand"] = ids["Ġand"], ids["Ġthe"]
        Path(wrong, "tokenizer.json").write_text(json.dumps(tokenizer))
        code, report = doctor(binary, urls, "--tokenizer", wrong)
    verdict.expect(code != 0 and "tokenizer_mismatch" in report, "doctor names a wrong tokenizer")


def check_predictions(turns: Sequence[Turn], share: float, verdict: Verdict) -> None:
    for place, turn in enumerate(turns):
        if turn.error > BLOCK_TOKENS:
            print(f"      request {place + 1}: {turn}")
    close = sum(turn.error <= BLOCK_TOKENS for turn in turns)
    exact = sum(turn.error == 0 for turn in turns)
    verdict.expect(
        close >= share * len(turns),
        f"{close} of {len(turns)} predictions are within one block, and {exact} exact",
    )
    verdict.expect(
        all(turn.router_prompt_tokens == turn.prompt_tokens for turn in turns),
        "the router counts every prompt's tokens as vLLM does",
    )


def recovery(binary: str, folder: Path, verdict: Verdict) -> None:
    """200 requests, over more chats than the caches hold, with an upset after each 50."""
    with (
        vllm(folder, *SMALL_CACHE) as one,
        vllm(folder, *SMALL_CACHE) as two,
        Router(binary, [one.url, two.url]) as router,
    ):

        def reset_caches() -> None:
            for engine in (one, two):
                fetch(f"{engine.url}/reset_prefix_cache", "POST")

        def restart_engine() -> None:
            one.restart()
            one.wait_ready()

        def start() -> None:
            one.wait_ready()
            two.wait_ready()

        upsets = {
            "the start": start,
            "a reset of both caches": reset_caches,
            "an engine's restart": restart_engine,
            "the router's restart": router.restart,
        }
        crowd, turns = Crowd(), list[Turn]()
        for name, upset in upsets.items():
            upset()
            router.wait_ready()
            phase = crowd.take_turns(router, 50)
            close = sum(turn.error <= BLOCK_TOKENS for turn in phase)
            print(f"      after {name}: {close} of 50 within a block; hits {hit_rate(phase):.1%}")
            # Predicting no hit is easy.
            warm = sum(turn.cached_tokens > BLOCK_TOKENS for turn in phase)
            verdict.expect(warm >= 10, f"{warm} of them hit more than one block")
            turns += phase
            if upset is start:
                removed = router.metric("warmlane_kv_event_blocks_total", 'kind="removed"')
                verdict.expect(removed > 0, f"the engines have evicted {removed:.0f} blocks")
        problems = router.problems()
    verdict.expect(not problems, f"no worker is left with a problem {problems or ''}")
    check_predictions(turns, 0.98, verdict)


class Crowd:
    """Sixteen chats, of which a few are lively. Each is replaced after five turns."""

    def __init__(self) -> None:
        self._random = random.Random(1)
        self._chats = [self._new() for _ in range(16)]

    @staticmethod
    def _new() -> Chat:
        return Chat(SMOLLM2, notes=100, question=12, reply=2)

    def take_turns(self, router: Router, count: int) -> list[Turn]:
        turns = []
        with router.client() as client:
            for number in range(count):
                place = self._random.randrange(self._random.choice([4, len(self._chats)]))
                chat = self._chats[place]
                turns.append(chat.take_turn(router, client, streamed=number % 2 == 0))
                if len(chat.messages) > 10:
                    self._chats[place] = self._new()
        return turns


def parity(example: str, folder: Path, verdict: Verdict) -> None:
    tokenizer = download(SMOLLM2)
    examples = next(folder.glob("vllm-*/examples"))
    templates = [examples / f"tool_chat_template_{name}.jinja" for name in TEMPLATES]
    captured = subprocess.run([example, "captured", tokenizer], check=False)
    verdict.expect(captured.returncode == 0, "the captured prompts match id for id")
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with vllm(folder, "--trust-request-chat-template", "--enable-scale-out", *tools) as engine:
        engine.wait_ready()
        live = subprocess.run([example, "live", tokenizer, engine.url, *templates], check=False)
    verdict.expect(live.returncode == 0, "the running vLLM's prompts match id for id")


def main() -> None:
    verdict = Verdict()
    download(SMOLLM2, "model.safetensors")
    match sys.argv[1:]:
        case [binary, folder, "chats"]:
            chats(binary, Path(folder), verdict)
        case [binary, folder, "recovery"]:
            recovery(binary, Path(folder), verdict)
        case [_, folder, "parity", example]:
            parity(example, Path(folder), verdict)
        case _:
            sys.exit(__doc__)
    verdict.exit()


if __name__ == "__main__":
    main()
