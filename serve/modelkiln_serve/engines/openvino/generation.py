"""Translates sampling settings for GenAI, and refuses those that it cannot honour."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import openvino_genai

from modelkiln_serve.engines.base import Engine, RefusedError, Sampling
from modelkiln_serve.engines.openvino.ebnf import ebnf_of
from modelkiln_serve.engines.openvino.schemas import SchemaChecker
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer
from modelkiln_serve.model.spec import ModelSpec


def refuse(param: str, what: str) -> RefusedError:
    return RefusedError(
        f"{what} on this model's engine, OpenVINO GenAI. Leave it out, or use a GGUF variant.",
        param,
        "unsupported_parameter",
    )


class GenAiEngine(Engine):
    """The base of the batching and the sequential engine: the tokenizer and request checks."""

    tokenizer: IrTokenizer

    def __init__(self, spec: ModelSpec) -> None:
        self.tokenizer = IrTokenizer(spec.path)
        self.stop_ids = self.tokenizer.stop_ids | set(spec.serving.stop_token_ids)

    @cached_property
    def _schemas(self) -> SchemaChecker:
        return SchemaChecker(self.tokenizer)

    def prepare(self, sampling: Sampling) -> Sampling:
        self.check(sampling)
        return sampling

    def check(self, sampling: Sampling) -> None:
        if sampling.logit_bias:
            raise refuse("logit_bias", "logit_bias is not supported")
        if sampling.logprobs:
            raise refuse("top_logprobs", "Log-probabilities of other tokens are not supported")
        if sampling.json_schema is not None:
            self._schemas.check(sampling.json_schema)
        try:
            generation_config(replace(sampling, seed=0), 1, self.stop_ids).validate()
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            raise RefusedError(f"OpenVINO GenAI refuses these settings: {reason}") from error


def generation_config(sampling: Sampling, max_tokens: int, stop_ids: frozenset[int]) -> Any:
    """Builds GenAI's settings for one reply."""
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens = max_tokens
    config.apply_chat_template = False
    config.stop_token_ids = set(stop_ids)
    config.ignore_eos = sampling.ignore_eos
    config.repetition_penalty = sampling.repetition_penalty
    config.frequency_penalty = sampling.frequency_penalty
    config.presence_penalty = sampling.presence_penalty
    config.logprobs = int(sampling.logprobs is not None)
    if not sampling.greedy:
        config.do_sample = True
        config.temperature = sampling.temperature
        config.top_p = sampling.top_p
        config.min_p = sampling.min_p
        config.rng_seed = sampling.seed
        if sampling.top_k:
            config.top_k = sampling.top_k
    if sampling.json_schema is not None:
        config.structured_output_config = openvino_genai.StructuredOutputConfig(
            grammar=ebnf_of(sampling.json_schema)
        )
    return config
