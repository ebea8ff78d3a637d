"""Handles the routes that tell what is served, and the one that reloads it."""

import time
from typing import Any

from fastapi import Response

from modelkiln_serve.api.codex_catalog import codex_catalog
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.pool import Pool
from modelkiln_serve.api.residency import Version
from modelkiln_serve.api.wire import json_response


class StatusRoutes:
    """The handlers of the routes for models, health and reloads."""

    def __init__(self, pool: Pool) -> None:
        self._pool, self._created = pool, int(time.time())

    async def models(self, client_version: str | None = None) -> Response:
        """Lists the models. Codex, which sends its version, gets them in its own form too."""
        listing = {"object": "list", "data": list(map(self._describe, self._pool.by_name))}
        if client_version is not None:
            specs = {name: version.spec for name, version in self._pool.by_name.items()}
            listing["models"] = codex_catalog(specs)
        return json_response(listing)

    async def model(self, name: str) -> Response:
        return json_response(self._describe(name))

    async def config(self) -> Response:
        return json_response(self._states())

    async def reload(self) -> Response:
        result = await self._pool.reload()
        if result.failures:
            failed = [f"{name} stays as it was: {why}" for name, why in result.failures.items()]
            done = [f"{name} {change}" for name, change in result.changes.items()]
            raise ApiError(409, ". ".join([*failed, *done]) + ".", code="reload_failed")
        states = self._states()
        for name, change in result.changes.items():
            states.setdefault(name, _status("END", None))["reload"] = f"{name} {change}"
        return json_response(states)

    async def live(self) -> Response:
        return Response()

    async def ready(self) -> Response:
        """Answers 200 if at least one model would answer, and every other would or has ended.

        A model that has ended does not count, or it would keep traffic from the others.
        """
        versions = dict.fromkeys(self._pool.by_name.values())
        # `_why_ended` reads the disk, so it is called for as few versions as possible.
        is_ready = all(_would_answer(v) or self._why_ended(v) for v in versions) and not all(
            map(self._why_ended, versions)
        )
        return Response(status_code=200 if is_ready else 503)

    async def model_ready(self, name: str) -> Response:
        version = self._pool.find(name)
        return Response(
            status_code=200 if _would_answer(version) and not self._why_ended(version) else 503
        )

    def _why_ended(self, version: Version) -> str | None:
        """Says why a version that is not loaded cannot be loaded, or returns None."""
        if version in self._pool.residency.loaded:
            return None
        gone = "its files were replaced; POST /v1/config/reload takes what is there now"
        return version.supervisor.failure or (None if version.has_files() else gone)

    def _describe(self, name: str) -> dict[str, Any]:
        spec = self._pool.find(name).spec
        model = {"id": name, "object": "model", "created": self._created, "owned_by": "modelkiln"}
        return model | {"max_model_len": spec.serving.context, "digest": spec.digest}

    def _states(self) -> dict[str, dict[str, Any]]:
        states = {name: _status("END", why) for name, why in self._pool.refused.items()}
        for name, version in self._pool.by_name.items():
            waking = "LOADING" if version in self._pool.residency.loaded else "UNLOADED"
            state = "AVAILABLE" if version.supervisor.available else waking
            ended = self._why_ended(version)
            states[name] = _status("END" if ended else state, ended or version.supervisor.failure)
            states[name]["digest"] = version.spec.digest
        return states


def _would_answer(version: Version) -> bool:
    """Tells whether a request would be answered, at once or after the model has loaded."""
    supervisor = version.supervisor
    return supervisor.available or not (version.accepting.is_set() or supervisor.failure)


def _status(state: str, failure: str | None) -> dict[str, Any]:
    """Builds a model's status in the shape of OpenVINO Model Server."""
    status = {"error_code": "UNAVAILABLE" if failure else "OK", "error_message": failure or "OK"}
    return {"model_version_status": [{"version": "1", "state": state, "status": status}]}
