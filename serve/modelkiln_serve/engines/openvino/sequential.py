"""Runs one request at a time through GenAI's LLMPipeline, where batching is not available."""

import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
import openvino
import openvino_genai
from openvino_genai import StreamingStatus

from modelkiln_serve.engines.base import Failure, Sampling, Token
from modelkiln_serve.engines.openvino.devices import cache_properties
from modelkiln_serve.engines.openvino.generation import GenAiEngine, generation_config, refuse
from modelkiln_serve.engines.support import state_properties
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.spec import ModelSpec


class _Reply(openvino_genai.StreamerBase):  # type: ignore[misc]
    """Runs the blocking `generate` in a thread, and hands its tokens over one by one."""

    def __init__(self, pipeline: Any, sequence: int, prompt: list[int], config: Any) -> None:
        super().__init__()
        self.events: SimpleQueue[Token | Failure | Exception] = SimpleQueue()
        self._sequence = sequence
        self._cancelled = False
        self._thread = threading.Thread(
            target=self._generate, args=(pipeline, prompt, config), daemon=True
        )
        self._thread.start()

    def _generate(self, pipeline: Any, prompt: list[int], config: Any) -> None:
        try:
            pipeline.generate(openvino.Tensor(np.array([prompt], np.int64)), config, self)
            self.events.put(Failure(self._sequence, "GenAI ended the reply early"))
        except Exception as error:
            self.events.put(error)

    def write(self, tokens: int | list[int]) -> Any:
        for token in tokens if isinstance(tokens, list) else [tokens]:
            self.events.put(Token(self._sequence, token))
        return StreamingStatus.CANCEL if self._cancelled else StreamingStatus.RUNNING

    def end(self) -> None:
        """Does nothing. GenAI requires it, but the end is reported when `generate` returns."""

    def cancel(self) -> None:
        self._cancelled = True
        self._thread.join()


class SequentialEngine(GenAiEngine):
    """The engine for an NPU, Arm without SVE and Mamba layers, which decodes one sequence."""

    def __init__(self, spec: ModelSpec, threads: int | None = None) -> None:
        super().__init__(spec)
        properties: dict[str, Any] = {**cache_properties(spec.serving.kv_cache, spec.device)}
        if Device.parse(spec.device).is_npu:
            # The NPU's cache has a fixed size, the sum of these; a reply may use the prompt's part.
            properties = {"MAX_PROMPT_LEN": spec.serving.context, "MIN_RESPONSE_LEN": 1}
        else:
            # Left to itself, GenAI would try paged attention first.
            properties["ATTENTION_BACKEND"] = "SDPA"
            properties |= state_properties(spec.serving.state, spec.device)
            properties |= {"INFERENCE_NUM_THREADS": threads} if threads else {}
        self._pipeline = openvino_genai.LLMPipeline(
            spec.path, self.tokenizer.genai, spec.device, **properties
        )
        self._context = spec.serving.context
        self._reply: _Reply | None = None
        self._tokens = 0

    def check(self, sampling: Sampling) -> None:
        super().check(sampling)
        if sampling.logprobs is not None:
            raise refuse(
                "logprobs", "logprobs is not supported with an NPU, or on Arm without SVE,"
            )

    def has_room(self) -> bool:
        return self._reply is None

    def start(self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int) -> None:
        config = generation_config(sampling, max_tokens, self.stop_ids)
        self._reply = _Reply(self._pipeline, sequence, prompt, config)
        self._tokens = len(prompt)

    def step(self) -> list[Token | Failure]:
        if self._reply is None:
            return []
        event = self._reply.events.get()
        if isinstance(event, Exception):
            raise event
        self._tokens += 1
        return [event]

    def release(self, sequence: int) -> None:
        if self._reply is not None:
            self._reply.cancel()
        self._reply, self._tokens = None, 0

    def kv_usage(self) -> float:
        return self._tokens / self._context
