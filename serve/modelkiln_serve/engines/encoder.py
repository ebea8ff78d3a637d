"""The contract of models that answer in one forward pass: embeddings and rerank."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.model.spec import ModelSpec

Floats = NDArray[np.float32]

# Far more characters than a token of real text has.
_TOKEN_CHARACTERS = 32


class Input(NamedTuple):
    """One text, or one pair of texts, with its special tokens."""

    ids: list[int]
    types: list[int] | None = None
    """Which text of a pair each token belongs to."""


class Encoder(ABC):
    """An input that is too long raises RefusedError: nothing is ever cut off."""

    vocabulary_size: int

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    @abstractmethod
    def encode(self, text: str, *, add_special: bool) -> list[int]: ...

    @abstractmethod
    def forward(self, batch: list[Input]) -> Floats:
        """A row for each of at most `parallel` inputs: its pooled vector, or its one logit."""

    def join(self, query: list[int], document: list[int]) -> Input:
        """Both texts in one input, with the special tokens that the model was trained on."""
        raise RefusedError("This model cannot rerank.")

    def embed(self, texts: list[str]) -> Floats:
        return self._run_all(self.text_inputs(texts))

    def score(self, query: str, documents: list[str]) -> Floats:
        """Raw logits; higher is more relevant."""
        return self._run_all(self.pair_inputs(query, documents))[:, 0]

    def text_inputs(self, texts: Sequence[str | list[int]]) -> list[Input]:
        inputs = []
        for index, text in enumerate(texts):
            what = f"Input {index}"
            if isinstance(text, str):
                ids = self._tokenize(text, what, "input", add_special=True)
            elif all(0 <= token < self.vocabulary_size for token in text):
                ids = text
            else:
                message = f"{what} has a token that is not from 0 to {self.vocabulary_size - 1}."
                raise RefusedError(message, "input")
            inputs.append(self._checked(Input(ids), what, "input"))
        return inputs

    def pair_inputs(self, query: str, documents: list[str]) -> list[Input]:
        first = self._tokenize(query, "The query", "query", add_special=False)
        self._checked(self.join(first, []), "The query", "query")
        inputs = []
        for index, document in enumerate(documents):
            what = f"Document {index}, together with the query,"
            second = self._tokenize(document, what, "documents", add_special=False)
            inputs.append(self._checked(self.join(first, second), what, "documents"))
        return inputs

    def run(self, batch: list[Input]) -> Floats:
        rows = self.forward(batch).astype(np.float32)
        if self.spec.task == "embeddings" and self.spec.serving.normalize:
            rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
        return rows

    def _run_all(self, inputs: list[Input]) -> Floats:
        size = self.spec.serving.parallel
        starts = range(0, len(inputs), size)
        return np.concatenate([self.run(inputs[start : start + size]) for start in starts])

    def _tokenize(self, text: str, what: str, param: str, *, add_special: bool) -> list[int]:
        # Tokenizing holds up other requests, so a huge text is refused on its start alone.
        context = self.spec.serving.context
        if len(text) > context * _TOKEN_CHARACTERS:
            count = len(self.encode(text[: context * _TOKEN_CHARACTERS], add_special=False))
            if count > context:
                raise self._too_long(what, f"at least {count}", param)
        return self.encode(text, add_special=add_special)

    def _checked(self, one: Input, what: str, param: str) -> Input:
        if not one.ids:
            raise RefusedError(f"{what} has no tokens.", param)
        if len(one.ids) > self.spec.serving.context:
            raise self._too_long(what, str(len(one.ids)), param)
        return one

    def _too_long(self, what: str, count: str, param: str) -> RefusedError:
        return RefusedError(
            f"{what} has {count} tokens, and this model's context is "
            f"{self.spec.serving.context} tokens. Shorten it, or split it.",
            param,
            "context_length_exceeded",
        )
