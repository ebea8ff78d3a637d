"""`python -m benchmarks.serving`: what the server itself costs, with speculation off.

Contenders take turns within each round, in a rotating order, on the same fresh prompts. A ratio is
the median of the rounds' own ratios, which cancels most of a noisy machine's drift.
"""

import argparse
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import modelkiln
from benchmarks.peer import peer_tool
from benchmarks.serving import servers
from benchmarks.serving.bare import bare_engine
from benchmarks.serving.load import Chat, Result, fresh_chat, run_clients
from modelkiln.stages.cache import cache_dir
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.settings import Format, ServeOptions
from modelkiln_serve.model.spec import ModelSpec

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
QUANTS: dict[Format, str] = {"gguf": "Q4_K_M", "openvino": "int4"}
# As many cached tokens as modelkiln's default of 4096 for each of 8.
SIZES = ServeOptions(context=2048, parallel=16)
# Like ours, and llama-server's smallest set-up: one KV pool, no prompt cache in RAM.
PEER_FLAGS = ("--kv-unified", "--cache-ram", "0")
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    # llama-server's defaults, sent to both.
    "default": {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
}

Contender = Callable[[list[list[Chat]]], Result]
Results = dict[str, list[Result]]


def artifact(model: str, quant: str, sizes: ServeOptions = SIZES) -> ModelSpec:
    repository = cache_dir() / "benchmarks" / "serving"
    folder = repository / model / quant
    if not folder.is_dir():
        settings = {"gates.skip": ["behaviour", "tasks", "quality"]}
        modelkiln.export(model, quant=quant, effort="fast", out=repository, settings=settings)
    return discover(folder, options=sizes)[0]


def race(contenders: dict[str, Contender], clients: int, rounds: int, seed: str) -> Results:
    source, names = random.Random(f"{seed} {clients}"), list(contenders)
    results: Results = {name: [] for name in names}
    requests = 2 if clients == 1 else 1
    for _ in range(rounds + 1):
        chats = [[fresh_chat(source) for _ in range(requests)] for _ in range(clients)]
        for name in names:
            results[name].append(contenders[name](chats))
        names.append(names.pop(0))
    # The first round warms caches and compiled shapes.
    return {name: measured[1:] for name, measured in results.items()}


def compare(results: Results, other: str, figure: str, scale: float = 1) -> str:
    if other not in results:
        return "- | -"
    ours, theirs = ([getattr(one, figure) for one in results[name]] for name in ("ours", other))
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{median(theirs) * scale:.0f} | **{median(ratios):.2f}** ({spread})"


def row(sampling: str, clients: int, results: Results) -> str:
    ours = results["ours"]
    cells = [
        f"{sampling} | {clients}",
        f"{median(one.tokens_per_second for one in ours):.0f}",
        compare(results, "peer", "tokens_per_second"),
        compare(results, "bare", "tokens_per_second"),
        f"{median(one.first_token_seconds or 0 for one in ours) * 1000:.0f}",
        compare(results, "peer", "first_token_seconds", 1000),
    ]
    return f"| {' | '.join(cells)} |"


def measure(spec: ModelSpec, samplings: list[str], rounds: int, settings: list[str]) -> None:
    print(f"\n### {spec.names[0]}\n")
    print(
        "| Sampling | Clients | tok/s | llama-server | Ratio | Bare engine | Ratio "
        "| First token, ms | llama-server | Ratio |\n" + "|---" * 10 + "|"
    )
    with ExitStack() as stack:
        running = {"ours": stack.enter_context(servers.modelkiln(spec, "speculate=off", *settings))}
        if spec.format == "gguf":
            program = str(peer_tool("llama-server"))
            running["peer"] = stack.enter_context(servers.llama_server(program, spec, *PEER_FLAGS))
        bare = stack.enter_context(bare_engine(spec))
        for name in samplings:
            contenders: dict[str, Contender] = {
                who: partial(run_clients, server.port, sampling=SAMPLINGS[name])
                for who, server in running.items()
            }
            if name == "greedy":
                contenders["bare"] = bare
            for clients in (1, 16):
                print(row(name, clients, race(contenders, clients, rounds, name)), flush=True)
        memory = {who: server.memory_bytes() / 1e6 for who, server in running.items()}
    line = f"\nResident memory: {memory['ours']:.0f} MB"
    if peer := memory.get("peer"):
        line += f", against {peer:.0f} MB for llama-server: **{memory['ours'] / peer:.2f}**"
    print(f"{line}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", action="append", help="a Hub id, or a model's file or folder")
    parser.add_argument("--format", action="append", choices=list(QUANTS))
    parser.add_argument("--sampling", action="append", choices=list(SAMPLINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    specs = []
    for model in arguments.model or MODELS:
        if Path(model).exists():
            specs += discover(Path(model), options=SIZES)
        else:
            specs += [artifact(model, QUANTS[format]) for format in arguments.format or QUANTS]
    print(f"{arguments.rounds} rounds for each row", file=sys.stderr)
    for spec in specs:
        measure(spec, arguments.sampling or list(SAMPLINGS), arguments.rounds, arguments.set)


if __name__ == "__main__":
    main()
