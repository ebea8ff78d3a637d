"""Defines the requests and replies of /embeddings and /rerank."""

import base64
import math
import struct
from typing import Any, Literal

from pydantic import Field, field_validator

from modelkiln_serve.api.bodies import ModelRequest
from modelkiln_serve.api.openai.requests import as_prompts
from modelkiln_serve.worker.messages import Encoded, EncoderRequest

MAX_INPUTS = 2048


class EmbeddingsRequest(ModelRequest):
    input: list[str] | list[list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = Field(None, max_length=256)

    @field_validator("input", mode="plain")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        inputs = as_prompts(value)
        if len(inputs) > MAX_INPUTS:
            raise ValueError(f"has {len(inputs)} items, over the limit of {MAX_INPUTS}")
        if not all(inputs):
            raise ValueError("must not be empty, nor hold an empty item")
        return inputs

    def engine_request(self) -> EncoderRequest:
        return EncoderRequest(self.input, dimensions=self.dimensions, prompt_name=self.prompt_name)

    def reply(self, result: Encoded) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": index, "embedding": self._vector(row)}
            for index, row in enumerate(result.rows)
        ]
        return {"object": "list", "model": self.model, "data": data, "usage": _usage(result)}

    def _vector(self, row: bytes) -> str | tuple[float, ...]:
        return base64.b64encode(row).decode() if self.encoding_format == "base64" else _floats(row)


class RerankRequest(ModelRequest):
    query: str = Field(min_length=1)
    documents: list[str] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)

    @field_validator("documents", mode="before")
    @classmethod
    def _as_texts(cls, documents: Any) -> Any:
        """Accepts a document as {"text": ...} too, as clients of Cohere and Jina send it."""
        if not isinstance(documents, list):
            return documents
        return [one.get("text") if isinstance(one, dict) else one for one in documents]

    def engine_request(self) -> EncoderRequest:
        return EncoderRequest(
            self.documents, self.query, max_document_tokens=self.max_tokens_per_doc
        )

    def reply(self, result: Encoded) -> dict[str, Any]:
        logits = [_floats(row)[0] for row in result.rows]
        results = []
        for index in sorted(range(len(logits)), key=lambda one: -logits[one])[: self.top_n]:
            entry: dict[str, Any] = {"index": index, "relevance_score": _sigmoid(logits[index])}
            if self.return_documents:
                entry["document"] = {"text": self.documents[index]}
            results.append(entry)
        return {"model": self.model, "results": results, "usage": _usage(result)}


def _floats(row: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(row) // 4}f", row)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))


def _usage(result: Encoded) -> dict[str, int]:
    return {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
