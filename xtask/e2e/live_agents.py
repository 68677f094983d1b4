"""Coding agents' conversations, through the router, on two real vLLM or SGLang servers.

Usage: live_agents.py BINARY ENGINES_DIR vllm | sglang
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from agents import KINDS, check_conversations, check_predictions
from chats import Chat, converse, follow_ups, returned
from harness import SMOLLM2, Engine, Router, Verdict, download
from stored_responses import check_stored

HERE = Path(__file__).parent
# The engines and the router take the same flag.
TEMPLATE = ("--chat-template", HERE / "tools.jinja")
WRONG_MODEL = "openai-community/gpt2"
ADAPTER = "adapter"
ADAPTER_RANK = 8


def vllm(folder: Path, adapter: Path) -> Engine:
    flags = (
        *TEMPLATE,
        *("--kv-cache-memory-bytes", "600000000"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--enable-lora", "--max-lora-rank", str(ADAPTER_RANK), "--lora-dtype", "bfloat16"),
        *("--lora-modules", f"{ADAPTER}={adapter}"),
    )
    return Engine(
        lambda port: [HERE / "vllm-cpu", "serve", folder, port, *flags],
        {"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    )


def sglang(folder: Path) -> Engine:
    flags = (*TEMPLATE, "--max-total-tokens", "12288", "--enable-response-store")
    return Engine(lambda port: [HERE / "sglang-cpu", "serve", folder, port, *flags])


def write_adapter(model: Path, folder: Path) -> None:
    """A LoRA adapter of small random `q_proj` matrices."""
    config = json.loads((model / "config.json").read_bytes())
    width, random = config["hidden_size"], np.random.default_rng(1)
    tensors = {}
    for layer in range(config["num_hidden_layers"]):
        for name, shape in (("A", (ADAPTER_RANK, width)), ("B", (width, ADAPTER_RANK))):
            key = f"base_model.model.model.layers.{layer}.self_attn.q_proj.lora_{name}.weight"
            tensors[key] = random.normal(0, 0.01, shape).astype(np.float32)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {
        "peft_type": "LORA",
        "r": ADAPTER_RANK,
        "lora_alpha": ADAPTER_RANK,
        "target_modules": ["q_proj"],
    }
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def check_agents(binary: str, urls: Sequence[str], block: int, verdict: Verdict) -> None:
    with Router(binary, urls, *TEMPLATE) as router:
        router.wait_ready()
        check_conversations(router, SMOLLM2, block, verdict)
        with Router(binary, urls[::-1], *TEMPLATE) as second:
            second.wait_ready()
            check_stored(router, second, SMOLLM2, block, verdict)
        verdict.expect(not router.problems(), f"no worker has a problem {router.problems() or ''}")


def check_wrong_tokenizer(binary: str, urls: Sequence[str], wrong: Path, verdict: Verdict) -> None:
    with Router(binary, urls, *TEMPLATE, "--tokenizer", wrong) as router:

        def all_are_named() -> bool:
            codes = [[each["code"] for each in worker["problems"]] for worker in router.workers()]
            return all("tokenizer_mismatch" in of_worker for of_worker in codes)

        router.wait_ready()
        router.wait_until("it named the wrong tokenizer", all_are_named)
        chats = [Chat(SMOLLM2, notes=70, question=30, reply=2) for _ in range(2)]
        by_api = {"chat": converse(router, chats, 3)}
        for kind in KINDS:
            agents = [kind(router, SMOLLM2) for _ in range(2)]
            by_api[kind.api] = [agent.take_turn() for agent in agents * 3]
        for api, turns in by_api.items():
            name = f"{api} with a wrong tokenizer"
            check_predictions(name, turns, 0, verdict)
            verdict.expect(returned(turns) == len(follow_ups(turns)), f"{name}: follow-ups return")
        verdict.expect(all_are_named(), "both workers still have tokenizer_mismatch")


def check_adapter(binary: str, urls: Sequence[str], verdict: Verdict) -> None:
    with Router(binary, urls, *TEMPLATE) as router, router.client() as client:
        router.wait_ready()
        chats = [Chat(ADAPTER, notes=70, question=30, reply=2) for _ in range(4)]
        turns = converse(router, chats, 3)
        later = follow_ups(turns)
        verdict.expect(
            returned(later) == len(later) and all(turn.cached_tokens > 0 for turn in later),
            f"LoRA: {returned(later)} of {len(later)} follow-ups return, and find their blocks",
        )
        base = Chat(SMOLLM2, notes=0, question=1, reply=2)
        base.messages = chats[0].messages[:3]
        turns.append(base.take_turn(router, client, streamed=False))
        verdict.expect(turns[-1].cached_tokens == 0, "LoRA: the base model shares none of them")
        check_predictions("LoRA", turns, 0, verdict)


def ready_urls(*engines: Engine) -> list[str]:
    for engine in engines:
        engine.wait_ready()
    return [engine.url for engine in engines]


def on_vllm(binary: str, folder: Path, verdict: Verdict) -> None:
    model, wrong = download(SMOLLM2, "model.safetensors"), download(WRONG_MODEL)
    with tempfile.TemporaryDirectory() as adapter:
        write_adapter(model, Path(adapter))
        with vllm(folder, Path(adapter)) as one, vllm(folder, Path(adapter)) as two:
            urls = ready_urls(one, two)
            check_agents(binary, urls, 32, verdict)
            check_adapter(binary, urls, verdict)
            check_wrong_tokenizer(binary, urls, wrong, verdict)


def on_sglang(binary: str, folder: Path, verdict: Verdict) -> None:
    download(SMOLLM2, "model.safetensors")
    with sglang(folder) as one, sglang(folder) as two:
        check_agents(binary, ready_urls(one, two), 16, verdict)


def main() -> None:
    verdict = Verdict()
    match sys.argv[1:]:
        case [binary, folder, "vllm"]:
            on_vllm(binary, Path(folder), verdict)
        case [binary, folder, "sglang"]:
            on_sglang(binary, Path(folder), verdict)
        case _:
            sys.exit(__doc__)
    verdict.exit()


if __name__ == "__main__":
    main()
