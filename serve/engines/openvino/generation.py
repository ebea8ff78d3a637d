"""Sampling settings in GenAI's terms, and those that it cannot honour."""

import json
from typing import Any

import openvino_genai

from serve.engines.base import RefusedError, Sampling


def refuse(param: str, what: str) -> RefusedError:
    return RefusedError(
        f"{what} on this model's engine, OpenVINO GenAI. Leave it out, or use a GGUF variant.",
        param,
        "unsupported_parameter",
    )


def check_sampling(sampling: Sampling) -> None:
    if sampling.logit_bias:
        raise refuse("logit_bias", "logit_bias is not supported")
    if sampling.logprobs:
        raise refuse("top_logprobs", "Log-probabilities of alternative tokens are not supported")


def generation_config(sampling: Sampling, max_tokens: int, stop_ids: frozenset[int]) -> Any:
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
            json_schema=json.dumps(sampling.json_schema)
        )
    return config
