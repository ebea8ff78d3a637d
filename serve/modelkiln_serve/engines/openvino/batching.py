"""Runs continuous batching through GenAI's ContinuousBatchingPipeline, on a CPU or GPU."""

import math
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import openvino
import openvino_genai
from openvino_genai import GenerationStatus

from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines.base import Failure, RefusedError, Sampling, Token
from modelkiln_serve.engines.openvino.cache_salt import CacheSalt, embedding_rows
from modelkiln_serve.engines.openvino.devices import cache_properties, compute_properties, members
from modelkiln_serve.engines.openvino.generation import GenAiEngine, generation_config, refuse
from modelkiln_serve.engines.openvino.graph import STEP_TOKENS
from modelkiln_serve.engines.openvino.scored_replies import ScoredReplies
from modelkiln_serve.engines.openvino.second_copy import SecondCopy
from modelkiln_serve.engines.prefix_reuse import Conversation, settled_length
from modelkiln_serve.model.files import main_ir
from modelkiln_serve.model.spec import ModelSpec

_REMEMBERED_PROMPTS, _END_TOKENS = 2048, 32


def _prefix_cache(spec: ModelSpec) -> tuple[bool, CacheSalt | None]:
    """Tells whether GenAI may cache prefixes, and returns the salt that keeps clients apart."""
    serving = spec.serving
    # GenAI restores a wrong recurrent state for a prompt that continues an earlier one.
    if serving.state or spec.repeatable:
        return False, None
    # Only the CPU has been seen to take negative ids, and a vision prompt goes in as text.
    takes_salt = spec.device == "CPU" and spec.task != "vision"
    rows = embedding_rows(main_ir(spec.path)) if takes_salt else None
    salt = CacheSalt(rows, serving.context * serving.parallel) if rows else None
    is_penalized = serving.sampling.get("repetition_penalty", 1) != 1
    return (True, salt) if spec.shares_cache or (salt and not is_penalized) else (False, None)


def _no_room_for_penalty(reason: str) -> RefusedError:
    return RefusedError(
        f"To keep a prompt with a repetition penalty private, OpenVINO {reason}. Use "
        "frequency_penalty or a GGUF variant, or set serve.prompt_cache=shared.",
        "repetition_penalty",
        "unsupported_parameter",
    )


def create_pipeline(
    spec: ModelSpec,
    tokenizer: Any,
    threads: int | None,
    caches_prefixes: bool = False,
    **properties: Any,
) -> Any:
    """Loads a batching pipeline whose KV cache holds `context` tokens for each of `parallel`."""
    serving = spec.serving
    on_gpu = all(name.startswith("GPU") for name in members(spec.device))
    block_tokens = 16 if on_gpu else 32
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.num_kv_blocks = serving.parallel * math.ceil(serving.context / block_tokens)
    scheduler.max_num_seqs = serving.parallel
    scheduler.max_num_batched_tokens = STEP_TOKENS
    scheduler.dynamic_split_fuse = True
    scheduler.enable_prefix_caching = caches_prefixes
    properties |= cache_properties(serving.kv_cache, spec.device)
    properties |= compute_properties(spec.device, threads)
    return openvino_genai.ContinuousBatchingPipeline(
        spec.path, tokenizer, scheduler, spec.device, **properties
    )


def batched_logprobs(spec: ModelSpec, tokens: list[int]) -> list[float]:
    """Returns the log-probability of each token but the first, through paged attention.

    GenAI tells them rightly only for a request that is alone and finds nothing cached.
    """
    pipeline = create_pipeline(spec, openvino_genai.Tokenizer(spec.path), None)
    config = openvino_genai.GenerationConfig(max_new_tokens=0, echo=True)
    handle = pipeline.add_request(0, openvino.Tensor(np.array([tokens], np.int64)), config)
    logprobs: list[float] = []
    while pipeline.has_non_finished_requests():
        pipeline.step()
        while handle.can_read():
            logprobs += [one for out in handle.read().values() for one in out.generated_log_probs]
    if len(logprobs) != len(tokens):
        raise GateError(f"OpenVINO's batching scored {len(logprobs)} of {len(tokens)} tokens")
    return logprobs[1:]


class _EarlierPrompts:
    """Tells whether a prompt may continue one whose last, partly filled KV block is cached."""

    def __init__(self) -> None:
        self._ends: deque[tuple[int, list[int]]] = deque(maxlen=_REMEMBERED_PROMPTS)

    def is_continued_by(self, prompt: list[int]) -> bool:
        found = any(prompt[length - len(end) : length] == end for length, end in self._ends)
        self._ends.append((len(prompt), prompt[-_END_TOKENS:]))
        return found


class BatchingEngine(GenAiEngine):
    """The engine for an IR on a CPU or GPU, where GenAI schedules the sequences of each step."""

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        super().__init__(spec)
        self._caches_prefixes, self._salt = _prefix_cache(spec)
        self._shares_cache = spec.shares_cache
        create = partial(create_pipeline, spec, self.tokenizer.genai, threads)
        self._pipeline = create(self._caches_prefixes)
        # GenAI's prefix cache is on or off for a whole pipeline.
        self._uncached = SecondCopy(
            spec, create, lambda _: spec.serving.kv_cache_bytes, _no_room_for_penalty
        )
        self._parallel = 1 if spec.repeatable else spec.serving.parallel
        self._handles: dict[int, Any] = {}
        self._earlier = _EarlierPrompts()
        self._continuing: int | None = None
        self._cancelled = 0
        self._reads_schema = False
        self._scored = ScoredReplies(spec, threads)
        self._replies: dict[int, tuple[Conversation, list[int]]] = {}

    def check(self, sampling: Sampling) -> None:
        if not sampling.scores_prompt:
            super().check(sampling)
            if self._needs_uncached(sampling):
                self._uncached.load()
            elif self._is_exposed(sampling) and not sampling.cache.enabled:
                raise refuse(
                    "cache_prompt",
                    "With serve.prompt_cache=shared, it cannot be false with a repetition "
                    "penalty, a GPU or a vision model",
                )
        elif sampling.json_schema is not None:
            raise refuse(
                "response_format", "A JSON schema cannot be combined with echo and logprobs"
            )
        else:
            self._scored.graph.load()

    def _salt_for(self, sampling: Sampling) -> CacheSalt | None:
        # GenAI's penalty looks the prompt's ids up among the logits, and takes no negative one.
        return self._salt if sampling.repetition_penalty == 1 else None

    def _is_exposed(self, sampling: Sampling) -> bool:
        """Tells whether the served pipeline would cache a prompt for anyone to find."""
        return self._caches_prefixes and not self._salt_for(sampling)

    def _needs_uncached(self, sampling: Sampling) -> bool:
        return self._is_exposed(sampling) and not self._shares_cache

    def _pipelines(self) -> list[Any]:
        return [one for one in (self._pipeline, self._uncached.loaded) if one is not None]

    def has_room(self) -> bool:
        # The step that first meets a schema reads it again, though it has been compiled.
        if self._reads_schema:
            return False
        # Two prefills that take up one partly filled block of GenAI's prefix cache corrupt it.
        if self._continuing is not None:
            return False
        # GenAI drops requests without a word when its pool is full, and a cancelled request
        # keeps its blocks until the end of the next step.
        return len(self._handles) + len(self._scored.scores) + self._cancelled < self._parallel

    def start(self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int) -> None:
        if sampling.scores_prompt:
            self._scored.start(sequence, prompt, sampling)
        else:
            self._add_request(sequence, prompt, sampling, max_tokens)

    def _add_request(
        self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int
    ) -> None:
        if salt := self._salt_for(sampling):
            settled = settled_length(prompt, self.tokenizer)
            prompt, conversation = salt.write(prompt, sampling.cache, settled)
            self._replies[sequence] = conversation, []
        ids = openvino.Tensor(np.array([prompt], np.int64))
        pipeline = self._pipeline
        if self._needs_uncached(sampling):
            pipeline = self._uncached.load()
        elif self._caches_prefixes and self._earlier.is_continued_by(prompt):
            self._continuing = sequence
        self._reads_schema = sampling.json_schema is not None
        config = generation_config(sampling, max_tokens, self.stop_ids)
        self._handles[sequence] = pipeline.add_request(sequence, ids, config)

    def step(self) -> list[Token | Failure]:
        return self._step_batch() + self._scored.step()

    def _step_batch(self) -> list[Token | Failure]:
        for pipeline in self._pipelines():
            pipeline.step()
        self._cancelled, self._reads_schema = 0, False
        events: list[Token | Failure] = []
        for sequence, handle in self._handles.items():
            while handle.can_read():
                for output in handle.read().values():
                    tokens = zip(output.generated_ids, output.generated_log_probs, strict=True)
                    events += [Token(sequence, token, logprob) for token, logprob in tokens]
                    if sequence in self._replies:
                        self._replies[sequence][1].extend(output.generated_ids)
            if (status := handle.get_status()) != GenerationStatus.RUNNING:
                # After a proper last token the caller has released the sequence, and skips this.
                events.append(Failure(sequence, f"GenAI ended the reply early ({status.name})"))
        if any(event.sequence == self._continuing for event in events):
            self._continuing = None
        return events

    def release(self, sequence: int) -> None:
        if sequence in self._scored.scores:
            self._scored.release(sequence)
            return
        if sequence in self._replies:
            conversation, reply = self._replies.pop(sequence)
            conversation.finish(reply[:-1])
        handle = self._handles.pop(sequence)
        if sequence == self._continuing:
            self._continuing = None
        if handle.get_status() == GenerationStatus.RUNNING:
            handle.cancel()
            self._cancelled += 1
            if not self._handles:
                self._step_batch()

    def prompt_scores(self, sequence: int) -> list[Token]:
        return self._scored.scores[sequence]

    def kv_usage(self) -> float:
        busy = (one for one in self._pipelines() if one.has_non_finished_requests())
        percent = sum(float(one.get_metrics().cache_usage) for one in busy)
        return percent / 100 if self._handles else 0.0
