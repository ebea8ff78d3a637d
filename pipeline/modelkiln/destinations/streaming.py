"""Streams a file over HTTP from an offset."""

from collections.abc import Iterator

import httpx

from modelkiln.destinations.base import CHUNK_BYTES

TIMEOUT = httpx.Timeout(300, connect=20)


def range_headers(start: int) -> dict[str, str]:
    # Offsets count the file's own bytes, so the reply must not be compressed.
    return {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})


def body_from(response: httpx.Response, start: int) -> Iterator[bytes]:
    """Yields a file's bytes from `start`, even if the server ignored `Range` and sent them all."""
    skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else start
    for chunk in response.iter_bytes(CHUNK_BYTES):
        if skip < len(chunk):
            yield chunk[skip:]
        skip = max(0, skip - len(chunk))
