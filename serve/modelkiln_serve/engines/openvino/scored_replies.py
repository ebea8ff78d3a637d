"""Serves requests that score their prompt, one at a time on a second copy of the model.

GenAI's `echo` gives no alternatives, leaves out whatever it finds cached, and reads another
request's logits in a batch. So these requests run on the graph itself.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count

from modelkiln_serve.engines.base import Failure, RefusedError, Sampling, Token
from modelkiln_serve.engines.llamacpp.sampler import Sampler, log_softmax
from modelkiln_serve.engines.openvino.graph import STEP_TOKENS, DecoderGraph
from modelkiln_serve.engines.openvino.second_copy import SecondCopy
from modelkiln_serve.engines.scoring import prompt_readout, scored
from modelkiln_serve.model.spec import ModelSpec


def _refusal(reason: str) -> RefusedError:
    message = f"Scoring a prompt on OpenVINO {reason}. Use a GGUF variant."
    return RefusedError(message, "echo", "unsupported_parameter")


class ScoredReplies:
    """The queue of sequences that score their prompt. Each step advances the oldest."""

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        one_cache = spec.serving.kv_cache_bytes // spec.serving.parallel
        self.graph = SecondCopy(
            spec,
            partial(DecoderGraph, spec, threads),
            lambda shape: one_cache + 4 * STEP_TOKENS * shape.vocabulary,
            _refusal,
        )
        self._steps: dict[int, Iterator[list[Token | Failure]]] = {}
        self.scores: dict[int, list[Token]] = {}
        """The prompt's log-probabilities, for each sequence that has not been released."""

    def start(self, sequence: int, prompt: list[int], sampling: Sampling) -> None:
        self._steps[sequence] = self._reply(self.graph.load(), sequence, list(prompt), sampling)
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
