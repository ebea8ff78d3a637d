"""Defines the messages between the front and an engine process, and frames them for a pipe.

Messages are pickled: both ends are this package, and no client's bytes are ever unpickled.
"""

import pickle
import traceback
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from modelkiln_serve.chat.forced import AnswerPrefixes
from modelkiln_serve.chat.reply import Expectation
from modelkiln_serve.engines.base import ChatFormat, ImagePrompt, Sampling
from modelkiln_serve.model.digest import Stamp
from modelkiln_serve.model.spec import ModelSpec

_HEADER_BYTES = 4


@dataclass(frozen=True)
class LoadModel:
    """The first message to an engine process."""

    spec: ModelSpec
    threads: int | None
    stream_interval: float
    stamp: Stamp | None
    """The stamp of the model's files at an earlier load, if there was one."""
    prepare_timeout: float
    speculate: bool


@dataclass(frozen=True)
class EngineRequest:
    """A request to generate text. Its choices are numbered prompt by prompt, `n` for each."""

    prompts: list[str] | list[list[int]] | list[ImagePrompt]
    sampling: Sampling
    chat: bool = False
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    expected: Expectation = field(default_factory=Expectation)
    """How the front parses the reply. The special tokens of its markers stay in the text."""
    prefixes: AnswerPrefixes | None = None
    """Set if the schema is enforced only once the answer starts."""
    continues: bool = False
    """Whether the prompt ends inside the assistant's answer."""
    counts_only: bool = False
    stream: bool = False
    echo: bool = False
    prediction: str = ""

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def param(self) -> str:
        return "messages" if self.chat else "prompt"


@dataclass(frozen=True)
class EncoderRequest:
    """A request to embed `inputs`, or with a query, to score them against it."""

    inputs: list[str] | list[list[int]]
    query: str | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    max_document_tokens: int | None = None
    """If set, a document is cut to this many tokens, or to fewer that fit beside the query."""

    @property
    def choices(self) -> int:
        """Counts the request as one place in the queue, whatever its size."""
        return 1


@dataclass(frozen=True)
class TokenizerRequest:
    """A request to encode a text, or to decode token ids."""

    content: str | list[int]
    add_special: bool = False
    choices = 1


AnyRequest = EngineRequest | EncoderRequest | TokenizerRequest


class Submit(NamedTuple):
    request_id: int
    request: AnyRequest


class Cancel(NamedTuple):
    request_id: int


class Ready(NamedTuple):
    """Reports that the model has loaded and answered its warm-up request."""

    chat_format: ChatFormat
    digest: str | None
    stamp: Stamp


class Crashed(NamedTuple):
    reason: str


class Logprob(NamedTuple):
    piece: bytes
    logprob: float | None
    """None for a prompt's first token."""
    alternatives: list[tuple[bytes, float]]
    offset: int
    """Where the token starts in the reply's text."""


@dataclass
class Delta:
    """The new output of one choice since the last update. The token counts are totals so far."""

    request_id: int
    choice: int
    text: str
    logprobs: list[Logprob]
    prompt_tokens: int
    cached_tokens: int | None
    completion_tokens: int
    finish_reason: Literal["stop", "length"] | None
    stop_string: str | None = None


class Encoded(NamedTuple):
    """The whole answer to an EncoderRequest."""

    request_id: int
    rows: list[bytes]
    """For each input its vector or its logit, as little-endian float32."""
    tokens: int


class Tokenized(NamedTuple):
    """The whole answer to a TokenizerRequest: `ids` for a text, or `text` for ids."""

    request_id: int
    ids: list[int]
    text: str


class RequestError(NamedTuple):
    """An error that ends all choices of a request."""

    request_id: int
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def unreadable(cls, request_id: int, error: Exception) -> "RequestError":
        """Logs an unexpected error in preparing a request, and fails only that one with a 500."""
        traceback.print_exception(error)
        message = f"The engine could not read the request ({type(error).__name__})."
        return cls(request_id, 500, message, code="generation_failed")


@dataclass
class EngineUpdate:
    """All that happened since the last update. An idle engine sends them too, as a heartbeat."""

    events: list[Delta | Encoded | Tokenized | RequestError] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)
    """For each step that produced tokens, how many sequences got any."""
    drafted: int = 0
    accepted: int = 0
    """Drafted tokens that were accepted. They come on top of what `batch_sizes` counts."""
    running: int = 0
    queued: int = 0
    kv_usage: float = 0.0
    generates: bool = True
    """False for an encoder, whose batch sizes count inputs."""


def frame(message: object) -> bytes:
    """Pickles a message, and puts its length before it."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


class Unframer:
    """Turns the chunks of a byte stream back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, chunk: bytes) -> list[Any]:
        buffer, messages = self._buffer, []
        buffer += chunk
        while len(buffer) >= (end := _HEADER_BYTES + _length(buffer)):
            messages.append(pickle.loads(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages


def _length(buffer: bytearray) -> int:
    return int.from_bytes(buffer[:_HEADER_BYTES], "little")
