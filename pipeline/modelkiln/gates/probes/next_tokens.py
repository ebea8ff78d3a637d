"""Compares a server's greedy tokens with the source's. It needs no logits, as an NPU gives none."""

from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

from modelkiln.gates.probes.client import Server
from modelkiln.source.reference import NextToken, NextTokens

# A token outside the source's top tokens gets the lowest of their logprobs, minus this.
_UNLISTED = 2.0
_AT_ONCE = 8


def mean_regret(server: Server, name: str, source: NextTokens) -> float:
    """Returns the mean of log p(source's best) - log p(server's token), with p the source's."""

    def regret(place: NextToken) -> float:
        prompt, known = source.text_ids[: place.length], place.logprobs
        text = server.ask(name, prompt, max_tokens=1, repetition_penalty=1).text.strip()
        return max(known.values()) - known.get(text, min(known.values()) - _UNLISTED)

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return fmean(pool.map(regret, source.places))


def regret_limit(max_kl: float) -> float:
    """Returns the highest mean regret that passes.

    A healthy file's regret is about its KL. The margin is wide, since few positions are sampled.
    """
    return 0.5 + 2 * max_kl
