"""`python -m benchmarks.serving.agent_turns`: three agents and side requests, on two slots.

The servers take turns on each request, in a rotating order. docs/serving-speed.md has the method.
"""

import argparse
import asyncio
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from statistics import mean

from benchmarks.peer import peer_tool
from benchmarks.serving import servers
from benchmarks.serving.__main__ import SAMPLINGS, artifact
from benchmarks.serving.conversations import requests
from benchmarks.serving.load import Chat, stream, usage
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.spec import ModelSpec

SIZES = ServeOptions(context=4096, parallel=2)
WORKLOADS = {"own-tools": False, "same-tools": True}
_REPLY_TOKENS = {"first turn": 32, "later turn": 32, "side request": 16}
# It fills a step, so that each server has touched its working memory before that is measured.
_WARM_UP = [{"role": "user", "content": "Count. " * 280}]
_MIB = 2**20


@dataclass
class Contender:
    server: servers.Server
    seconds: float = 0
    tokens_read: int = 0
    peak_bytes: int = 0
    waits: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def ask(self, kind: str, chat: Chat) -> int:
        """Times one request, and returns the length of its prompt."""
        # Sampled, since a small model's greedy replies loop, and drafts would make that look fast.
        settings = SAMPLINGS["default"] | {"max_tokens": _REPLY_TOKENS[kind]}
        started = time.perf_counter()
        wait, data = asyncio.run(stream(self.server.port, chat, settings))
        self.seconds += time.perf_counter() - started
        self.waits[kind].append(wait)
        counts = usage(data, _REPLY_TOKENS[kind])
        length: int = counts["prompt_tokens"]
        self.tokens_read += length - counts["prompt_tokens_details"]["cached_tokens"]
        self.peak_bytes = max(self.peak_bytes, self.server.allocated_bytes())
        return length


def start(stack: ExitStack, spec: ModelSpec, others: list[str]) -> dict[str, Contender]:
    """Starts ours, llama-server as it comes, llama-server within our memory, and any others."""

    def warm(server: servers.Server) -> Contender:
        Contender(server).ask("side request", _WARM_UP)
        return Contender(server, peak_bytes=server.allocated_bytes())

    peer = partial(servers.llama_server, str(peer_tool("llama-server")), spec)
    ours = warm(stack.enter_context(servers.modelkiln(spec)))
    plain = warm(stack.enter_context(peer()))
    spare = max(0, ours.peak_bytes - plain.peak_bytes) // _MIB
    flags = {f"equal memory (--cache-ram {spare})": f"--cache-ram {spare}"}
    flags |= {other: other for other in others}
    return {"modelkiln": ours, "llama-server": plain} | {
        f"llama-server, {name}": warm(stack.enter_context(peer(*text.split())))
        for name, text in flags.items()
    }


def race(contenders: dict[str, Contender], work: list[tuple[str, Chat]]) -> list[int]:
    """Sends each request to every server, and returns the lengths of the agents' prompts."""
    order, lengths = list(contenders.values()), []
    for kind, chat in work:
        length, *others = {contender.ask(kind, chat) for contender in order}
        if others:
            raise RuntimeError(f"the servers made prompts of {[length, *others]} tokens")
        if kind != "side request":
            lengths.append(length)
            order.append(order.pop(0))
    return lengths


def report(contenders: dict[str, Contender]) -> None:
    heads = ["Server", "Whole, s", "Ours to it", *(f"{kind}, s" for kind in _REPLY_TOKENS)]
    print("|", " | ".join([*heads, "Prompt tokens read", "Peak memory, MB"]), "|")
    print("|---" * (len(heads) + 2) + "|")
    for name, one in contenders.items():
        ratio = contenders["modelkiln"].seconds / one.seconds
        kinds = (one.waits[kind] for kind in _REPLY_TOKENS)
        waits = (f"{mean(seconds):.2f} ({max(seconds):.2f})" for seconds in kinds)
        cells = [name, f"{one.seconds:.1f}", f"**{ratio:.2f}**", *waits, str(one.tokens_read)]
        print("|", " | ".join([*cells, f"{one.peak_bytes / 1e6:.0f}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="135M", choices=("135M", "360M", "1.7B"))
    parser.add_argument("--workload", action="append", choices=list(WORKLOADS))
    parser.add_argument("--peer", action="append", default=[], help="flags of a further peer")
    parser.add_argument("--turns", type=int, default=5, choices=range(2, 9))
    parser.add_argument("--seed", default="")
    asked = parser.parse_args()
    spec = artifact(f"HuggingFaceTB/SmolLM2-{asked.size}-Instruct", "Q4_0", SIZES)
    for name in asked.workload or WORKLOADS:
        work = list(requests(asked.seed, asked.turns, same_tools=WORKLOADS[name]))
        with ExitStack() as stack:
            lengths = race(contenders := start(stack, spec, asked.peer), work)
        print(f"\n{name}: {len(lengths)} turns of {min(lengths)} to {max(lengths)} tokens.")
        print("The waits are for the first token: their mean, and the longest.\n")
        report(contenders)


if __name__ == "__main__":
    main()
