"""The router in front of two real llama.cpp servers, which publish no cache events.

Usage: live_llamacpp.py BINARY LLAMA_CPP_DIR
"""

import sys
from pathlib import Path

import to_gguf
from chats import Chat, Turn, converse, follow_ups, hit_rate, returned, summary
from harness import SMOLLM2, Engine, Router, Verdict, doctor, download

CHATS = 6


def llama_server(folder: Path, model: Path) -> Engine:
    # A slot for every chat, so that either policy could keep them all on one server.
    flags = ["-c", str(1024 * CHATS), "-np", str(CHATS), "-t", "1", "--host", "127.0.0.1"]
    command = [f"{folder}/bin/llama-server", "-m", str(model), "--alias", SMOLLM2, *flags]
    return Engine(lambda port: [*command, "--port", port], {"OMP_NUM_THREADS": "1"})


def run(binary: str, folder: Path, model: Path, verdict: Verdict, *flags: str) -> list[Turn]:
    with (
        llama_server(folder, model) as one,
        llama_server(folder, model) as two,
        Router(binary, [one.url, two.url], *flags) as router,
    ):
        one.wait_ready()
        two.wait_ready()
        router.wait_ready()
        chats = [Chat(SMOLLM2, notes=120, question=50, reply=8) for _ in range(CHATS)]
        turns = converse(router, chats, 4)
        if not flags:
            engines = {(worker["engine"], worker["index"]) for worker in router.workers()}
            verdict.expect(engines == {("llamacpp", "approximate")}, f"discovery finds {engines}")
            problems = router.problems()
            verdict.expect(not problems, f"no worker has a problem {problems or ''}")
            verdict.expect(doctor(binary, [one.url, two.url])[0] == 0, "doctor passes")
        return turns


def main(binary: str, folder: Path) -> None:
    verdict = Verdict()
    weights, model = download(SMOLLM2, "model.safetensors"), folder / "smollm2.gguf"
    if not model.exists():
        to_gguf.convert(weights, model.with_suffix(".partial"))
        model.with_suffix(".partial").rename(model)

    routed = run(binary, folder, model, verdict)
    baseline = run(binary, folder, model, verdict, "--policy", "round-robin")
    print(summary("default", routed), summary("round-robin", baseline), sep="\n")
    later = follow_ups(routed)
    verdict.expect(len({turn.worker for turn in routed}) == 2, "both workers are used")
    verdict.expect(returned(routed) == len(later), "every follow-up returns")
    verdict.expect(
        all(turn.cached_tokens >= turn.prompt_tokens / 2 for turn in later),
        "every follow-up finds at least half of its prompt cached",
    )
    verdict.expect(hit_rate(routed) > hit_rate(baseline), "the hit rate beats round-robin's")
    counted = sum(turn.router_prompt_tokens == turn.prompt_tokens for turn in routed)
    verdict.expect(counted == len(routed), f"{counted} of {len(routed)} prompts' lengths are exact")
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
