"""The engines with nothing around them: token ids in, greedy token ids out, in this process."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.serving.load import REPLY_TOKENS, Chat, Result
from modelkiln_serve.chat.template import chat_ids
from modelkiln_serve.engines import load_tokenizer
from modelkiln_serve.model.spec import ModelSpec

Generate = Callable[[list[list[int]]], None]


@contextmanager
def bare_engine(spec: ModelSpec) -> Iterator[Callable[[list[list[Chat]]], Result]]:
    tokenizer = load_tokenizer(spec.format, spec.path)

    def measure(chats: list[list[Chat]]) -> Result:
        waves = [[chat_ids(tokenizer, chat) for chat in wave] for wave in zip(*chats, strict=True)]
        started = time.perf_counter()
        for wave in waves:
            generate(wave)
        return Result(sum(map(len, waves)) * REPLY_TOKENS / (time.perf_counter() - started))

    with {"gguf": _llama_decode, "openvino": _genai_generate}[spec.format](spec) as generate:
        yield measure


@contextmanager
def _llama_decode(spec: ModelSpec) -> Iterator[Generate]:
    import llama_cpp

    from modelkiln_serve.engines.llamacpp.engine import STEP_TOKENS, create_context
    from modelkiln_serve.engines.llamacpp.loading import load_model

    model = load_model(spec.path, "CPU")
    context = create_context(model, spec, None)
    batch = llama_cpp.llama_batch_init(STEP_TOKENS, 0, 1)
    size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode(rows: list[tuple[int, int, int, bool]]) -> list[int]:
        batch.n_tokens = len(rows)
        for row, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[row], batch.pos[row], batch.logits[row] = token, position, wanted
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        if not (count := sum(wanted for *_, wanted in rows)):
            return []
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), (count, size))
        return list(logits.argmax(axis=1).tolist())

    def generate(prompts: list[list[int]]) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        rows = [
            (sequence, position, token, position == len(prompt) - 1)
            for sequence, prompt in enumerate(prompts)
            for position, token in enumerate(prompt)
        ]
        starts = range(0, len(rows), STEP_TOKENS)
        tokens = [token for start in starts for token in decode(rows[start : start + STEP_TOKENS])]
        for step in range(REPLY_TOKENS - 1):
            tokens = decode([(i, len(prompts[i]) + step, t, True) for i, t in enumerate(tokens)])

    try:
        yield generate
    finally:
        llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(model)


@contextmanager
def _genai_generate(spec: ModelSpec) -> Iterator[Generate]:
    import openvino
    import openvino_genai

    from modelkiln_serve.engines.openvino.batching import create_pipeline

    pipeline = create_pipeline(
        spec, openvino_genai.Tokenizer(spec.path), None, caches_prefixes=True
    )
    config = openvino_genai.GenerationConfig(max_new_tokens=REPLY_TOKENS, ignore_eos=True)

    def generate(prompts: list[list[int]]) -> None:
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = pipeline.generate(tensors, [config] * len(prompts))
        if any(len(result.m_generation_ids[0]) != REPLY_TOKENS for result in results):
            raise RuntimeError("GenAI cut a reply short")

    yield generate
