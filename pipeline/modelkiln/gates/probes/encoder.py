"""Sends the smoke requests of an embedding model or a reranker."""

import base64
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from modelkiln.common.findings import Findings
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.gates.probes.expectations import (
    Expectations,
    check_overlong_prompt,
    check_wrong_name,
    first_answer,
)

_QUERY = "How do I bake bread?"
_TEXTS = [
    "Rain.",
    "Knead the dough, let it rise, and bake it in a hot oven for half an hour.",
    "The train to the coast leaves from platform nine.",
    "A lake freezes from the top down, because cold water is lighter than water at four degrees.",
]
_SAME_VECTOR, _SAME_SCORE = 0.99, 0.1


def probe_encoder(server: Server, expected: Expectations, findings: Findings) -> None:
    ask = rerank if expected.task == "rerank" else embed
    for name in expected.names:
        first_answer(server, name, partial(ask, server, name, _TEXTS[:1]))
    name = expected.names[0]
    batch = ask(server, name, _TEXTS)
    with ThreadPoolExecutor(len(_TEXTS)) as pool:
        alone = np.concatenate(list(pool.map(lambda text: ask(server, name, [text]), _TEXTS)))
    if not np.isfinite(batch).all() or len(np.unique(batch, axis=0)) < len(_TEXTS):
        findings.fail("different inputs give the same result, or one that is not finite")
    elif expected.task == "rerank":
        if np.abs(batch - alone).max() > _SAME_SCORE:
            findings.fail(f"scores in a batch are {batch.tolist()}, and alone {alone.tolist()}")
    else:
        packed = embed(server, name, _TEXTS, encoding_format="base64")
        for other, how in ((alone, "alone"), (packed, "as base64")):
            if (cosine := _least_cosine(batch, other)) < _SAME_VECTOR:
                findings.fail(f"vectors in a batch and {how} differ (cosine {cosine:.3f})")
    check_overlong_prompt(expected, lambda text: str(ask(server, name, [text]).size), findings)
    check_wrong_name(expected, lambda other: ask(server, other, _TEXTS[:1]), findings)
    ask(server, name, _TEXTS[:1])
    findings.summary = (
        f"answered as {expected.own_name}: alone, in a batch and {len(_TEXTS)} at once"
    )


def _least_cosine(first: Any, second: Any) -> float:
    first, second = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (first, second))
    return float((first * second).sum(axis=1).min()) if first.shape == second.shape else 0


def _in_order(items: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    if sorted(item["index"] for item in items) != list(range(count)):
        raise ProbeError(f"{count} inputs got {len(items)} results, or wrong indexes")
    return sorted(items, key=lambda item: item["index"])


def embed(server: Server, name: str, texts: list[str], **settings: str) -> Any:
    with server.post("/embeddings", {"model": name, "input": texts} | settings) as response:
        response.read()
        vectors = [item["embedding"] for item in _in_order(response.json()["data"], len(texts))]
        unpacked = (np.frombuffer(base64.b64decode(v), "<f4") if settings else v for v in vectors)
        return np.array(list(unpacked), dtype=np.float32)


def rerank(server: Server, name: str, texts: list[str], query: str = _QUERY) -> Any:
    with server.post("/rerank", {"model": name, "query": query, "documents": texts}) as response:
        response.read()
        results = _in_order(response.json()["results"], len(texts))
        return np.array([item["relevance_score"] for item in results], dtype=np.float64)
