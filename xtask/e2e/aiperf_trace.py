"""aiperf replays the start of a Mooncake trace, at its own pace, through the router.

Usage: aiperf_trace.py BINARY AIPERF TRACE [REQUESTS]
"""

import itertools
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import SMOLLM2, Router, SimEngine, Verdict, download, environment, until

ENGINES = 4


def replay(aiperf: str, url: str, requests: list[str]) -> dict[str, Any]:
    """aiperf's own summary of the run."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        trace.write_text("".join(requests))
        target = ["--url", url, "--model", SMOLLM2, "--endpoint-type", "chat", "--streaming"]
        load = ["--input-file", str(trace), "--custom-dataset-type", "mooncake_trace"]
        quiet = ["--ui-type", "none", "--no-gpu-telemetry", "--no-server-metrics"]
        command = [aiperf, "profile", *target, *load, "--fixed-schedule", *quiet]
        command += ["--tokenizer", SMOLLM2, "--artifact-dir", folder]
        # aiperf fails on a model that is only partly in the hub's cache, so it gets a new cache.
        hub = {"HF_HOME": f"{folder}/hub", "HF_HUB_CACHE": None, "HF_HUB_OFFLINE": None}
        subprocess.run(command, cwd=folder, env=environment(hub), check=True)
        return dict(json.loads(Path(folder, "profile_export_aiperf.json").read_bytes()))


def main(binary: str, aiperf: str, trace: str, count: str = "200") -> None:
    with open(trace) as lines:
        requests = list(itertools.islice(lines, int(count)))
    # aiperf's text comes out a little longer than the trace says.
    model = ["--model", SMOLLM2, "--max-model-len", "262144", "--tokenizer", str(download(SMOLLM2))]
    with ExitStack() as stack:
        engines = [stack.enter_context(SimEngine(binary, *model)) for _ in range(ENGINES)]
        urls = [engine.url for engine in engines]
        router = stack.enter_context(Router(binary, urls, "--stream-usage"))
        router.wait_ready()
        report = replay(aiperf, router.url(), requests)
        until("the router is idle", lambda: not router.metric("warmlane_worker_active_requests"))
        completed = router.metric("warmlane_requests_total", '"completed"')
        prompt_tokens = router.metric("warmlane_prompt_tokens_total")
        available, chosen, delivered = (
            router.metric("warmlane_cached_tokens_total", stage) / prompt_tokens
            for stage in ("available", "chosen", "delivered")
        )
        problems = router.problems()

    verdict, sent = Verdict(), len(requests)
    served, errors = report["request_count"]["avg"], report["error_summary"]
    verdict.expect(
        served == sent and not errors, f"aiperf: {served:.0f} of {sent}; errors {errors}"
    )
    verdict.expect(completed == sent, f"the router completed {completed:.0f}")
    verdict.expect(not problems, f"no worker has a problem {problems or ''}")
    verdict.expect(
        delivered > 0,
        f"of {prompt_tokens:.0f} prompt tokens, {available:.1%} were cached somewhere, "
        f"{chosen:.1%} on the chosen worker, and the engines reused {delivered:.1%}",
    )
    verdict.exit()


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
