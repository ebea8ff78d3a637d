"""Defines the contract of models that answer in one forward pass: embeddings and rerank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.control_tokens import with_cuts
from modelkiln_serve.model.encoder_steps import Activation, read_steps
from modelkiln_serve.model.spec import ModelSpec

Floats = NDArray[np.float32]

# Far more characters than a token of real text has.
_TOKEN_CHARACTERS = 32
MAX_REPEATED_TOKENS = 500_000
_ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "Identity": lambda rows: rows,
    "Tanh": np.tanh,
    "ReLU": lambda rows: rows.clip(min=0),
    "Sigmoid": lambda rows: (1 + np.tanh(rows / 2)) / 2,
}


class Input(NamedTuple):
    """One text, or one pair of texts, with its special tokens."""

    ids: list[int]
    types: list[int] | None = None
    """Which text of a pair each token belongs to."""
    unpooled: int = 0
    """How many tokens at its start are left out of pooling."""


def unit_length(rows: Floats) -> Floats:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)  # type: ignore[no-any-return]


class Encoder(ABC):
    """An embedding or rerank model. A subclass gives the tokenizer and the forward pass.

    An input that is too long raises RefusedError: nothing is cut off unasked.
    """

    vocabulary_size: int
    control_tokens: frozenset[str] = frozenset()
    """The tokens whose text is encoded as plain text in a query or a document."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.steps = spec, read_steps(spec.path)
        self.pooling = "last" if self.steps.pair_template else spec.serving.pooling
        self._dense = [
            np.frombuffer(layer.weights, "<f2").astype(np.float32).reshape(len(layer.bias), -1)
            for layer in self.steps.dense
        ]

    @abstractmethod
    def encode(self, text: str, *, add_special: bool) -> list[int]: ...

    @abstractmethod
    def forward(self, batch: list[Input]) -> Floats:
        """Runs at most `parallel` inputs, and returns each one's pooled vector or its one logit."""

    def join(self, query: list[int], document: list[int]) -> Input:
        """Joins both texts into one input, with the special tokens that the model expects."""
        raise RefusedError("This model cannot rerank.")

    def embed(self, texts: list[str]) -> Floats:
        return self._run_all(self.text_inputs(texts))

    def score(self, query: str, documents: list[str]) -> Floats:
        """Returns each document's raw logit against the query; higher is more relevant."""
        return self._run_all(self.pair_inputs(query, documents))[:, 0]

    def text_inputs(
        self, texts: Sequence[str | list[int]], prompt_name: str | None = None
    ) -> list[Input]:
        """Tokenizes texts to embed, each after the named prompt. Token ids get no prompt."""
        inputs, prompt = [], self._prompt(prompt_name)
        unpooled = self._length_of(prompt) if prompt and not self.steps.pools_prompt else 0
        for index, text in enumerate(texts):
            what = f"Input {index}"
            if isinstance(text, str):
                ids = self._tokenize(prompt + text, what, "input", add_special=True)
                one = Input(ids, unpooled=min(unpooled, len(ids) - 1))
            else:
                self._require_own_ids(text, what)
                one = Input(text)
            inputs.append(self._checked(one, what, "input"))
        return inputs

    def pair_inputs(
        self, query: str, documents: list[str], max_document_tokens: int | None = None
    ) -> list[Input]:
        """Tokenizes the query together with each document.

        With `max_document_tokens`, a document is cut to that many tokens, or to fewer that fit.
        """
        query, *documents = (with_cuts(text, self.control_tokens) for text in (query, *documents))
        if self.steps.pair_template:
            return self._templated(query, documents, max_document_tokens, *self.steps.pair_template)
        first = self._tokenize(self._prompt(None) + query, "The query", "query", add_special=False)
        alone = self._checked(self.join(first, []), "The query", "query")
        # At least one token is kept, so that a full context is refused and no empty text is scored.
        room = self.spec.serving.context - len(alone.ids)
        most = max_document_tokens and max(1, min(max_document_tokens, room))
        inputs = []
        for index, document in enumerate(documents):
            what = f"Document {index}, together with the query,"
            if most is None:
                second = self._tokenize(document, what, "documents", add_special=False)
            else:
                second = self._first_tokens(document, most)
            inputs.append(self._checked(self.join(first, second), what, "documents"))
        return inputs

    def run(self, batch: list[Input]) -> Floats:
        """Runs a batch, then applies the Dense layers, normalization and any cut of dimensions."""
        rows = self.forward(batch).astype(np.float32)
        for layer, weights in zip(self.steps.dense, self._dense, strict=True):
            if rows.shape[1] != weights.shape[1]:
                raise GateError(f"the Dense layers of {self.spec.path} do not fit; export it again")
            rows = _ACTIVATIONS[layer.activation](
                rows @ weights.T + np.array(layer.bias, np.float32)
            )
        if self.spec.task == "embeddings" and self.spec.serving.normalize:
            rows = unit_length(rows)
        # sentence-transformers cuts last, and does not scale again.
        return rows[:, : self.steps.dimensions]

    def _prompt(self, name: str | None) -> str:
        if name is not None and name not in self.steps.prompts:
            known = ", ".join(self.steps.prompts) or "none"
            raise RefusedError(f"This model has no such prompt. It has: {known}.", "prompt_name")
        return self.steps.default_prompt if name is None else self.steps.prompts[name]

    def _length_of(self, prompt: str) -> int:
        """Counts a prompt's tokens, with the special tokens before it but not the one after it."""
        whole, bare = (self._tokenize(prompt, "", "", add_special=add) for add in (True, False))
        return len(whole) - (whole[-1:] != bare[-1:])

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """Returns the special tokens that go before and after every text."""
        whole, bare = (self.encode("a", add_special=add) for add in (True, False))
        start = whole.index(bare[0])
        return whole[:start], whole[start + len(bare) :]

    def _require_own_ids(self, ids: list[int], what: str) -> None:
        """Refuses ids that seem to be another tokenizer's, as their vector would mean nothing."""
        start, end = self._frame
        if not all(0 <= token < self.vocabulary_size for token in ids):
            fault = f"has a token that is not from 0 to {self.vocabulary_size - 1}"
        elif ids[: len(start)] != start:
            fault = f"does not start with {start}, as every input of this model does"
        elif ids[len(ids) - len(end) :] != end:
            fault = f"does not end with {end}, as every input of this model does"
        else:
            return
        raise RefusedError(
            f"{what} {fault}, so its ids may be another tokenizer's. Send text instead; for "
            "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            "input",
        )

    def _first_tokens(self, text: str, count: int) -> list[int]:
        text = text[: self.spec.serving.context * _TOKEN_CHARACTERS]
        return self._tokenize(text, "", "", add_special=False)[:count]

    def _templated(
        self,
        query: str,
        documents: list[str],
        max_document_tokens: int | None,
        before: str,
        between: str,
        after: str,
    ) -> list[Input]:
        """Tokenizes each pair inside the prompt template of a reranker that is a language model."""

        def tokens(text: str, what: str = "The query", param: str = "query") -> list[int]:
            return self._tokenize(text, what, param, add_special=False)

        head = f"{before}{query}{between}"
        alone = self._checked(Input(tokens(head + after)), "The query", "query")
        if len(alone.ids) * len(documents) > MAX_REPEATED_TOKENS:
            raise RefusedError(
                "This model reads the query again with each document, which comes to over "
                f"{MAX_REPEATED_TOKENS} tokens. Send fewer documents at once.",
                "documents",
            )
        inputs, opening, end = [], tokens(head), tokens(after)

        def cut(document: str, limit: int) -> list[int] | None:
            room = self.spec.serving.context - len(end)
            ids = self._first_tokens(head + document, room + 1)
            # A space that ends the head becomes a part of the document's first token.
            start = len(opening) - (ids[: len(opening)] != opening)
            kept = max(start + 1, min(start + limit, room))
            return ids[:kept] + end if len(ids) > kept else None

        for index, document in enumerate(documents):
            what = f"Document {index}, together with the query,"
            ids = cut(document, max_document_tokens) if max_document_tokens else None
            ids = ids or tokens(head + document + after, what, "documents")
            inputs.append(self._checked(Input(ids), what, "documents"))
        return inputs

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
        return self.encode(text.lower() if self.steps.lower_case else text, add_special=add_special)

    def _checked(self, one: Input, what: str, param: str) -> Input:
        if not one.ids:
            raise RefusedError(f"{what} has no tokens.", param)
        if len(one.ids) > self.spec.serving.context:
            raise self._too_long(what, str(len(one.ids)), param)
        return one

    def _too_long(self, what: str, count: str, param: str) -> RefusedError:
        other = "set max_tokens_per_doc" if param == "documents" else "split it"
        return RefusedError(
            f"{what} has {count} tokens, and this model's context is "
            f"{self.spec.serving.context} tokens. Shorten it, or {other}.",
            param,
            "context_length_exceeded",
        )
