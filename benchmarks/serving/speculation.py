"""`python -m benchmarks.serving.speculation`: the first table of docs/serving-speed.md.

The servers take turns on each fresh request, in a rotating order. A round in which a reply loops is
left out, since drafts would make that look fast.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median, quantiles
from typing import Any

import httpx

from benchmarks.peer import peer_tool
from benchmarks.serving import servers
from benchmarks.serving.__main__ import artifact
from benchmarks.serving.tasks import TASKS, Request
from modelkiln.source.replies import loops
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.spec import ModelSpec

# The model's size, its quant, the clients, and the tasks.
ROWS = [
    ("360M", "Q4_K_M", 1, ["edit", "json", "quote", "chat"]),
    ("135M", "Q4_0", 16, ["story"]),
    ("1.7B", "Q4_K_M", 1, ["edit", "json", "quote", "chat"]),
]
PEERS = {
    "llama-server": "",
    "with n-grams": "--spec-type ngram-simple",
}


def speed(http: httpx.Client, port: int, requests: list[Request]) -> float | None:
    """Tokens a second, prefill and HTTP included. None if a quarter of the replies loop."""

    def ask(request: Request) -> Any:
        body = {"model": "bench", "temperature": 0} | request
        response = http.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body)
        return response.raise_for_status().json()

    with ThreadPoolExecutor(len(requests)) as pool:
        started = time.perf_counter()
        replies = list(pool.map(ask, requests))
        seconds = time.perf_counter() - started
    looping = sum(loops(reply["choices"][0]["message"]["content"]) for reply in replies)
    tokens: int = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return None if 4 * looping >= len(replies) else tokens / seconds


def race(ports: dict[str, int], task: str, clients: int, rounds: int, seed: str) -> str:
    source, names, seen = random.Random(seed + task), list(ports), []
    kept: list[dict[str, Any]] = []
    with httpx.Client(timeout=600, trust_env=False) as http:
        for number in range(rounds + 1):
            while (requests := [TASKS[task](source) for _ in range(clients)]) in seen:
                pass
            seen.append(requests)
            speeds = {name: speed(http, ports[name], requests) for name in names}
            names.append(names.pop(0))
            # The first round warms up.
            kept += [speeds] if number and all(speeds.values()) else []
    if len(kept) < 2:
        return f"| {task} | the replies loop |"
    cells = [task, str(len(kept)), f"{median(one['ours'] for one in kept):.0f}"]
    for name in list(ports)[1:]:
        low, middle, high = quantiles((one["ours"] / one[name] for one in kept), method="inclusive")
        cells.append(f"**{middle:.2f}** ({low:.2f} to {high:.2f})")
    return f"| {' | '.join(cells)} |"


def start(stack: ExitStack, spec: ModelSpec, peers: dict[str, str]) -> dict[str, int]:
    peer = partial(servers.llama_server, str(peer_tool("llama-server")), spec)
    contenders = {"ours": servers.modelkiln(spec), "off": servers.modelkiln(spec, "speculate=off")}
    contenders |= {name: peer(*flags.split()) for name, flags in peers.items()}
    return {name: stack.enter_context(server).port for name, server in contenders.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", action="append", choices=[size for size, *_ in ROWS])
    parser.add_argument("--task", action="append", choices=list(TASKS))
    parser.add_argument("--peer", action="append", help="other flags of llama-server to race")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seed", default="")
    arguments = parser.parse_args()
    peers = {flags: flags for flags in arguments.peer} if arguments.peer else PEERS
    for size, quant, clients, tasks in ROWS:
        if arguments.size and size not in arguments.size:
            continue
        sizes = ServeOptions(context=2048, parallel=max(4, clients))
        spec = artifact(f"HuggingFaceTB/SmolLM2-{size}-Instruct", quant, sizes)
        with ExitStack() as stack:
            ports = start(stack, spec, peers)
            print(f"\n{size} {quant}, {clients} at once\n")
            print("| Work | Rounds | tok/s |", " | ".join(list(ports)[1:]), "|")
            for task in arguments.task or tasks:
                print(race(ports, task, clients, arguments.rounds, arguments.seed), flush=True)


if __name__ == "__main__":
    main()
