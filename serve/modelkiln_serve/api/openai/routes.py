"""Which routes a model has."""

from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.model.settings import Task

_TEXT = ("chat/completions", "completions")
_ROUTES: dict[Task, tuple[str, tuple[str, ...]]] = {
    "chat": ("generates text", _TEXT),
    "completion": ("generates text", _TEXT[::-1]),
    "vision": ("generates text", _TEXT),
    "embeddings": ("makes embeddings", ("embeddings",)),
    "rerank": ("reranks documents", ("rerank",)),
}


def require_route(name: str, task: Task, path: str) -> None:
    _, prefix, route = path.split("/", 2)
    does, routes = _ROUTES[task]
    if route not in routes:
        message = f"The model {name} {does}, so it has no {path}. Use /{prefix}/{routes[0]}."
        raise ApiError(400, message, "model", "wrong_route")
