"""Defines the bodies and replies of /tokenize, /detokenize and /tokenizer_info, after vLLM's."""

from collections.abc import Iterable
from itertools import groupby

from pydantic import Field, field_validator

from modelkiln_serve.api.bodies import ModelRequest
from modelkiln_serve.api.errors import ApiError
from modelkiln_serve.api.reply import Json
from modelkiln_serve.engines.base import ChatFormat
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.task import TASKS
from modelkiln_serve.worker.messages import Tokenized, TokenizerRequest

MAX_LENGTH = 2**19
# Some tokenizers take quadratic time over one word, or one run of spaces.
MAX_RUN = 8192


class TokenizerBody(ModelRequest):
    model: str = ""
    """May be left out, since lm-evaluation-harness names no model."""


class TokenizeRequest(TokenizerBody):
    prompt: str = Field(max_length=MAX_LENGTH)
    add_special_tokens: bool = True

    @field_validator("prompt")
    @classmethod
    def _has_no_long_run(cls, text: str) -> str:
        if any(len(list(run)) > MAX_RUN for _, run in groupby(text, str.isspace)):
            raise ValueError(
                f"has over {MAX_RUN} characters in a row with no space, or only spaces"
            )
        return text

    def engine_request(self) -> TokenizerRequest:
        return TokenizerRequest(self.prompt, self.add_special_tokens)

    def reply(self, result: Tokenized, spec: ModelSpec) -> Json:
        ids = result.ids
        return {"tokens": ids, "count": len(ids), "max_model_len": spec.serving.context}


class DetokenizeRequest(TokenizerBody):
    tokens: list[int] = Field(max_length=MAX_LENGTH, fail_fast=True)

    def engine_request(self) -> TokenizerRequest:
        return TokenizerRequest(self.tokens)

    def reply(self, result: Tokenized, spec: ModelSpec) -> Json:
        return {"prompt": result.text}


def tokenizer_info(chat_format: ChatFormat) -> Json:
    named = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | chat_format.special_tokens
    return named | {"chat_template": chat_format.template}


def only_model(specs: Iterable[ModelSpec]) -> str:
    """Returns the only served text model, for a request that names none. Variants count as one."""
    names = [spec.names[0] for spec in specs if not TASKS[spec.task].is_encoder]
    if len({name.partition(":")[0] for name in names}) != 1:
        message = (
            f"Give `model`, since {len(set(names))} models that generate text are served here."
        )
        raise ApiError(400, message, "model", "invalid_value")
    return names[0]
