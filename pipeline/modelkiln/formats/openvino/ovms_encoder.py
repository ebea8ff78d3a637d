"""Runs an encoder's IR as OpenVINO Model Server 2025.3 and later do.

It follows that server's src/embeddings, src/rerank and src/sidepacket_servable.cpp, for inputs that
fit the context. Only a child process may import it.
"""

from typing import Any

import numpy as np
import openvino
import openvino_genai

from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.encoder import Floats, unit_length
from modelkiln_serve.model.files import IR_FILE
from modelkiln_serve.model.spec import ModelSpec


class OvmsEncoder:
    def __init__(self, spec: ModelSpec) -> None:
        self._serving = spec.serving
        self._config = read_optional_json(spec.path / "config.json")
        self._tokenizer_config = read_optional_json(spec.path / "tokenizer_config.json")
        self._tokenizer = openvino_genai.Tokenizer(spec.path)
        self._model = openvino.Core().compile_model(spec.path / IR_FILE, spec.device)

    def embed(self, texts: list[str]) -> Floats:
        ids, mask = self._tokenized(texts)
        tokens = next(output for output in self._infer(ids, mask).values() if output.ndim == 3)
        lengths = mask.sum(axis=1)
        vectors: Floats = {
            "cls": tokens[:, 0],
            "last": tokens[np.arange(len(texts)), lengths - 1],
            "mean": (tokens * mask[:, :, None]).sum(axis=1) / lengths[:, None],
        }[self._serving.pooling or "cls"]
        return unit_length(vectors) if self._serving.normalize else vectors

    def score(self, query: str, documents: list[str]) -> Floats:
        if self._tokenizer_config.get("add_bos_token") is False:
            outputs = self._infer(*self._tokenized([query + document for document in documents]))
        else:
            outputs = self._infer(*self._pairs(query, documents))
        if "logits" not in outputs:
            raise GateError("it reads an output named logits, which the IR lacks")
        logits: Floats = outputs["logits"]
        return logits[:, min(1, logits.shape[1] - 1)]

    def _tokenized(self, texts: list[str]) -> tuple[Any, Any]:
        tokens = self._tokenizer.encode(texts)
        return tokens.input_ids.data.copy(), tokens.attention_mask.data.copy()

    def _token(self, name: str) -> int | None:
        """Returns a special token's id from the model's config, or else from the tokenizer's.

        An id of 0 in the model's config counts as unset.
        """
        if isinstance(stated := self._config.get(f"{name}_token_id"), int) and stated:
            return stated
        text = self._tokenizer_config.get(f"{name}_token")
        ids = self._tokenized([text])[0][0] if isinstance(text, str) else []
        return int(ids[0]) if len(ids) == 1 else None

    def _pairs(self, query: str, documents: list[str]) -> tuple[Any, Any]:
        bos, eos, pad = (self._token(name) or 0 for name in ("bos", "eos", "pad"))
        if not isinstance(sep := self._config.get("sep_token_id"), int):
            sep = self._config.get("eos_token_id") or self._token("sep") or eos
        start = [bos, *self._tokenized([query])[0][0], eos, sep]
        padded = self._tokenized(documents)[0].tolist()
        ids = np.array([[*start, *row, pad] for row in padded], np.int64)
        # A document ends at its first padding token, whatever the tokenizer's mask says.
        ends = np.array([len(start) + [*row, pad].index(pad) for row in padded])
        ids[np.arange(len(ids)), ends] = eos
        return ids, (np.arange(ids.shape[1]) <= ends[:, None]).astype(np.int64)

    def _infer(self, ids: Any, mask: Any) -> dict[str, Any]:
        inputs = {"input_ids": ids, "attention_mask": mask}
        if len(self._model.inputs) == 3:
            inputs["token_type_ids"] = np.zeros_like(ids)
        if unfed := [port.any_name for port in self._model.inputs if not port.names & set(inputs)]:
            raise GateError(f"it gives the IR no {unfed[0]}, so every request would fail")
        return {port.any_name: values for port, values in self._model(inputs).items()}
