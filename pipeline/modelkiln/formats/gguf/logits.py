"""Logits from llama.cpp."""

from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.llamacpp.loading import CACHE_TYPES, load_model, take_errors
from modelkiln_serve.model.settings import KvCache

_PREFILL_TOKENS = 512


def window_logits(
    path: Path,
    device: str,
    windows: list[list[int]],
    rows: list[list[int]] | None = None,
    kv_cache: KvCache = "f16",
) -> Iterator[NDArray[np.float32]]:
    model, longest = load_model(path, device), max(map(len, windows))
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = parameters.n_batch = longest
    parameters.n_ubatch = min(longest, _PREFILL_TOKENS)
    parameters.n_threads = parameters.n_threads_batch = usable_cores()
    parameters.type_k = parameters.type_v = CACHE_TYPES[kv_cache]
    context = llama_cpp.llama_init_from_model(model, parameters)
    batch = llama_cpp.llama_batch_init(longest, 0, 1)
    vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    try:
        if not context:
            raise GateError(f"llama.cpp cannot run {path.name}: {take_errors()}")
        for index, window in enumerate(windows):
            wanted = set(rows[index] if rows else range(len(window)))
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
            batch.n_tokens = len(window)
            for position, token in enumerate(window):
                batch.token[position], batch.pos[position] = token, position
                batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
                batch.logits[position] = position in wanted
            if llama_cpp.llama_decode(context, batch):
                raise GateError(f"llama.cpp cannot run {path.name}: {take_errors()}")
            logits = llama_cpp.llama_get_logits(context)
            yield np.ctypeslib.as_array(logits, (len(wanted), vocabulary)).copy()
    finally:
        llama_cpp.llama_batch_free(batch)
        if context:
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)
