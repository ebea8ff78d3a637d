"""Computes embeddings with a GGUF. llama.cpp packs inputs end to end and pools them itself."""

import weakref
from collections.abc import Iterator
from typing import Any

import llama_cpp
import numpy as np

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.engines.encoder import Encoder, Floats, Input
from modelkiln_serve.engines.llamacpp.loading import load_model, take_errors
from modelkiln_serve.engines.llamacpp.threads import ThreadCount
from modelkiln_serve.engines.llamacpp.tokenizer import GgufTokenizer
from modelkiln_serve.model.settings import Pooling
from modelkiln_serve.model.spec import ModelSpec

_POOLINGS = {
    None: llama_cpp.LLAMA_POOLING_TYPE_UNSPECIFIED,
    "mean": llama_cpp.LLAMA_POOLING_TYPE_MEAN,
    "cls": llama_cpp.LLAMA_POOLING_TYPE_CLS,
    "last": llama_cpp.LLAMA_POOLING_TYPE_LAST,
}
# Attention runs over a whole pack, so its cost grows with the square of this.
_PACK_TOKENS = 256


class LlamaEncoder(Encoder):
    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        super().__init__(spec)
        if spec.task == "rerank" and not self.steps.pair_template:
            raise InputError(
                f"{spec.path} is a rerank model, and GGUF loses parts of those; "
                "export it with --format openvino"
            )
        model = load_model(spec.path, spec.device, spec.serving)
        self._vocabulary = GgufTokenizer(model)
        self.vocabulary_size = self._vocabulary.size
        self.control_tokens = self._vocabulary.chat_format.control_tokens
        self._width: int = llama_cpp.llama_model_n_embd_out(model)
        capacity = max(spec.serving.context, _PACK_TOKENS)
        self._context = _create_context(model, spec, self.pooling, capacity)
        self._threads = ThreadCount(threads or usable_cores())
        self._batch = llama_cpp.llama_batch_init(capacity, 0, 1)
        weakref.finalize(self, _free, self._batch, self._context, model)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return self._vocabulary.encode(text, add_special=add_special)

    def forward(self, batch: list[Input]) -> Floats:
        return np.stack([row for pack in _packs(batch) for row in self._run_pack(pack)])

    def _run_pack(self, pack: list[Input]) -> list[Floats]:
        batch, row = self._batch, 0
        for sequence, one in enumerate(pack):
            for position, token in enumerate(one.ids):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
        batch.n_tokens = row
        # An embedding model made from a decoder has a KV cache.
        if memory := llama_cpp.llama_get_memory(self._context):
            llama_cpp.llama_memory_clear(memory, False)
        threads = self._threads.now()
        llama_cpp.llama_set_n_threads(self._context, threads, threads)
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}: {take_errors()}")
        rows = (llama_cpp.llama_get_embeddings_seq(self._context, i) for i in range(len(pack)))
        return [np.ctypeslib.as_array(pointer, (self._width,)).copy() for pointer in rows]


def _packs(batch: list[Input]) -> Iterator[list[Input]]:
    pack: list[Input] = []
    for one in batch:
        if pack and sum(len(other.ids) for other in [*pack, one]) > _PACK_TOKENS:
            yield pack
            pack = []
        pack.append(one)
    yield pack


def _create_context(model: Any, spec: ModelSpec, pooling: Pooling | None, capacity: int) -> Any:
    params = llama_cpp.llama_context_default_params()
    params.embeddings = True
    params.pooling_type = _POOLINGS[pooling]
    # Every token of an input attends to every other, so an input cannot be split over passes.
    params.n_ctx = params.n_batch = params.n_ubatch = capacity
    params.n_seq_max = spec.serving.parallel
    params.kv_unified = params.no_perf = True
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise MachineError(
            f"llama.cpp cannot make a context of {capacity} tokens: {take_errors()}; "
            "lower serve.context"
        )
    if llama_cpp.llama_pooling_type(context) not in _POOLINGS.values():
        raise InputError(
            f"{spec.path} does not say how its tokens are pooled into one vector; "
            "export it from its source with modelkiln"
        )
    return context


def _free(batch: Any, context: Any, model: Any) -> None:
    llama_cpp.llama_batch_free(batch)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
