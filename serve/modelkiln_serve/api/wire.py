"""Encodes JSON responses and server-sent events."""

import json
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

# ASCII only: clients that split a stream at U+2028 or U+0085 then find none.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

END_OF_STREAM = b"data: [DONE]\n\n"


def json_response(document: Any, status: int = 200) -> Response:
    return Response(_encode(document), status, media_type="application/json")


def large_json_response(document: Any) -> Response:
    """Encodes a large document with pydantic's encoder, which is ten times as quick.

    Speed matters since an encoder holds the GIL, even on a thread.
    """
    return Response(to_json(document, inf_nan_mode="null"), media_type="application/json")


def stream_event(document: Any) -> bytes:
    return f"data: {_encode(document)}\n\n".encode()


def named_event(document: dict[str, Any]) -> bytes:
    return f"event: {document['type']}\n".encode() + stream_event(document)
