"""Puts one of the user's cases to a server."""

from typing import Any

import numpy as np

from modelkiln.cases.model import Answer, Case
from modelkiln.gates.probes.client import Server, StatusError
from modelkiln.gates.probes.encoder import embed, rerank
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS

_REFUSALS = (400, 413, 422)


def ask_case(server: Server, name: str, task: Task, case: Case) -> Answer:
    """Sends one case. A refusal, as of an overlong prompt, fails only that case."""
    try:
        if task == "rerank":
            return Answer(scores=rerank(server, name, case.documents, case.question).tolist())
        if task == "embeddings":
            vectors = embed(server, name, [case.question, *case.documents])
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            return Answer(scores=(vectors[1:] @ vectors[0]).tolist())
        with server.post(f"/{TASKS[task].routes[0]}", case.request(name, task)) as response:
            response.read()
            return _answer(response.json()["choices"][0])
    except StatusError as error:
        if error.status not in _REFUSALS:
            raise
        return Answer(refusal=str(error))


def _answer(choice: dict[str, Any]) -> Answer:
    message = choice.get("message") or {"content": choice["text"]}
    return Answer(
        text=message.get("content") or "",
        calls=[call["function"] for call in message.get("tool_calls") or []],
        cut=choice.get("finish_reason") == "length",
        reasoned=bool((message.get("reasoning_content") or "").strip()),
    )
