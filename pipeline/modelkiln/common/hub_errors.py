"""Turns the Hub's failures into our errors, and marks those that are worth another try."""

import re

import httpx
from huggingface_hub import errors, utils

from modelkiln.common.retry import Transient, scrubbed, status_error
from modelkiln_serve.common.errors import KilnError, MachineError

# Xet's client raises built-in errors with no errno, and has a status only in their text.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ?([^)]*)\)")


def is_from_xet(error: BaseException) -> bool:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return False
    builtin = isinstance(error, ConnectionError | TimeoutError | PermissionError)
    return type(error) is RuntimeError or (builtin and getattr(error, "errno", None) is None)


def _wait(response: httpx.Response) -> str | None:
    # Every reply has a RateLimit header, but it asks for a pause only when the status is 429.
    limit = utils.parse_ratelimit_headers(response.headers) if response.status_code == 429 else None
    asked: str | None = response.headers.get("Retry-After")
    return str(limit.reset_in_seconds + 1) if limit else asked


def hub_error(url: str, error: BaseException, login: str) -> KilnError:
    """Turns an error of the Hub's client into ours. `login` is the remedy for a refused login."""
    if isinstance(error, errors.HfHubHTTPError):
        response = error.response
        detail = error.server_message or response.reason_phrase
        return status_error(url, response.status_code, detail, _wait(response), login)
    cause = scrubbed(error) or type(error).__name__
    if status := _XET_STATUS.search(str(error)):
        return status_error(url, int(status[1]), f"Xet: {status[2]}", None, login)
    if isinstance(error, PermissionError):
        return MachineError(f"{url} refused the credentials ({cause}); {login}")
    if isinstance(error, httpx.HTTPError) or is_from_xet(error):
        return Transient(f"the connection to {url} failed: {cause}")
    return MachineError(f"cannot use {url}: {cause}")
