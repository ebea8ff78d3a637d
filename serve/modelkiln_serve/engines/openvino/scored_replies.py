"""Serves requests that score their prompt, one at a time on a second copy of the model.

GenAI's `echo` gives no alternatives, leaves out whatever it finds cached, and reads another
request's logits in a batch. So these requests run on the graph itself.
"""

import threading
from collections.abc import Iterator
from itertools import count

from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.base import Failure, RefusedError, Sampling, Token
from modelkiln_serve.engines.llamacpp.sampler import Sampler, log_softmax
from modelkiln_serve.engines.openvino.graph import STEP_TOKENS, DecoderGraph
from modelkiln_serve.engines.scoring import prompt_readout, scored
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.spec import ModelSpec


class ScoredReplies:
    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        self._spec, self._threads = spec, threads
        self._graph: DecoderGraph | None = None
        self._loading = threading.Lock()
        self._steps: dict[int, Iterator[list[Token | Failure]]] = {}
        self.scores: dict[int, list[Token]] = {}
        """The prompt's log-probabilities, for each sequence that has not been released."""

    def load(self) -> DecoderGraph:
        """Compiles the graph at the first call. Any thread may call it."""
        with self._loading:
            if self._graph is None:
                self._require_memory()
                self._graph = DecoderGraph(self._spec, self._threads)
            return self._graph

    def start(self, sequence: int, prompt: list[int], sampling: Sampling) -> None:
        self._steps[sequence] = self._reply(self.load(), sequence, list(prompt), sampling)
        self.scores[sequence] = []

    def step(self) -> list[Token | Failure]:
        """Runs one forward pass for the oldest sequence."""
        return next(next(iter(self._steps.values()))) if self._steps else []

    def release(self, sequence: int) -> None:
        del self._steps[sequence], self.scores[sequence]

    def _reply(
        self, graph: DecoderGraph, sequence: int, prompt: list[int], sampling: Sampling
    ) -> Iterator[list[Token | Failure]]:
        alternatives, sampler = sampling.logprobs or 0, Sampler(sampling, prompt)
        readout = prompt_readout(sequence, prompt, alternatives, self.scores[sequence])
        for rows in graph.prefill(prompt, readout):
            logits = rows[-1].copy()
            yield []
        for position in count(len(prompt)):
            logprobs = log_softmax(logits)
            if (token := sampler.pick(logits)) is None:
                yield [Failure(sequence, "the logits are not finite")]
                return
            yield [scored(sequence, token, logprobs, alternatives)]
            logits = graph.forward([token], position)[-1].copy()

    def _require_memory(self) -> None:
        spec, serving = self._spec, self._spec.serving
        facts = read_facts(spec.format, spec.path)
        more = facts.weight_bytes + serving.kv_cache_bytes // serving.parallel
        more += 4 * STEP_TOKENS * facts.shape.vocabulary
        if spec.memory_bytes + more > (spec.device_bytes or host_memory()):
            raise RefusedError(
                f"Scoring a prompt on OpenVINO loads the model a second time, and {spec.device} "
                f"has no room for another {format_size(more)}. Use a GGUF variant.",
                "echo",
                "unsupported_parameter",
            )
