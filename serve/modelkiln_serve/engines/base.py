"""Defines the contract that every engine implements, and the values that cross it."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple


class RefusedError(Exception):
    """A request that this model or engine cannot honour. It becomes a 400."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


@dataclass(frozen=True)
class ChatFormat:
    """The templates and tokens needed to render a chat, small enough to pickle and send."""

    template: str | None
    tool_template: str | None = None
    """The template named `tool_use`, which replaces the default when there are tools."""
    special_tokens: dict[str, str] = field(default_factory=dict)
    """Template variables: `bos_token`, `eos_token` and the like."""
    control_tokens: frozenset[str] = frozenset()
    """The texts that only the template may turn into tokens."""


class Image(NamedTuple):
    """An image file that is known to decode, with its size after any EXIF rotation."""

    data: bytes
    width: int
    height: int


@dataclass(frozen=True)
class ImagePrompt:
    """A vision model's rendered chat, with an image between each text and the next."""

    texts: list[str]
    images: list[Image]


class Tokenizer(ABC):
    """An artifact's own tokenizer, as its runtime reads it."""

    size: int
    stop_ids: frozenset[int]
    chat_format: ChatFormat
    longest_token_bytes: int

    @property
    def chat_template(self) -> str | None:
        return self.chat_format.template

    @cached_property
    def adds_leading_space(self) -> bool:
        """Tells whether the tokenizer puts a space before a text, as SentencePiece does."""
        return b"".join(map(self.piece, self.encode("a", add_special=False))).startswith(b" ")

    def start_ids(self, text: str) -> list[int]:
        """Returns the ids that go before a text, such as BOS, unless the text starts with BOS."""
        bos = self.chat_format.special_tokens.get("bos_token")
        if bos and text.startswith(bos):
            return []
        whole = self.encode("a", add_special=True)
        return whole[: whole.index(self.encode("a", add_special=False)[0])]

    @abstractmethod
    def encode(self, text: str, *, add_special: bool) -> list[int]:
        """Tokenizes a text. `add_special` adds BOS and the like.

        The text of a special token becomes that token, unless it holds a `CUT`.
        """

    @abstractmethod
    def decode(self, ids: list[int]) -> str:
        """Returns the text of token ids, with special tokens written out."""

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token adds in mid-text. They can be a part of a character."""

    @abstractmethod
    def is_special(self, token: int) -> bool:
        """Tells whether a token is special, and so is left out of a reply's text."""


EVERYONE = ""
"""The cache key of requests that all share their prefixes. No client can send it."""


class CacheScope(NamedTuple):
    """With whom a request shares the prefix cache. `prefix_reuse` has the rules."""

    key: str | None = EVERYONE
    """The request's `prompt_cache_key`, or None if the client gave none."""
    enabled: bool = True
    request: int | None = None
    """Identifies the request, whose own choices always share their prefixes."""


@dataclass(frozen=True)
class Sampling:
    """How tokens are picked. Every default leaves the model's distribution as it is."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    """None: no log-probabilities. 0: the chosen token's. More: that many alternatives too."""
    scores_prompt: bool = False
    """Whether the prompt's tokens get log-probabilities too."""
    json_schema: dict[str, Any] | None = None
    ignore_eos: bool = False
    grammar: Any = None
    """The schema as `Engine.prepare` has compiled it."""
    prediction: tuple[int, ...] = ()
    """The tokens that the client expects in the reply. They change only the speed."""
    cache: CacheScope = CacheScope()  # noqa: RUF009  (it is immutable)

    @property
    def greedy(self) -> bool:
        # Values this extreme leave only the best token, and break 32-bit arithmetic.
        cut_off = self.top_k == 1 or self.top_p < 1e-6 or self.min_p > 1 - 1e-6
        return cut_off or self.temperature < 1e-4


class Token(NamedTuple):
    sequence: int
    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()


class Failure(NamedTuple):
    """An error that ends one sequence and leaves the others running."""

    sequence: int
    message: str
    refused: bool = False
    """Whether the request is at fault, and not the model."""


class Engine(ABC):
    """Decodes many sequences together. One thread drives it.

    The caller ends a sequence with `release`, at the latest on a stop token, a `Failure` or its
    `max_tokens`-th token. An exception from `step` ends the process.
    """

    tokenizer: Tokenizer
    stop_ids: frozenset[int]
    steps_to_count_images = False
    """Whether `image_prompt_ids` must be left to the thread that drives the engine."""

    drafted = 0
    """How many drafted tokens the last step checked."""

    def speculate(self) -> None:  # noqa: B027
        """Turns speculative decoding on, if the engine has it. Call it before the first `start`."""

    def prepare(self, sampling: Sampling) -> Sampling:
        """Compiles what `start` needs, or raises RefusedError. Other threads may call it."""
        return sampling

    @abstractmethod
    def has_room(self) -> bool:
        """Tells whether the KV cache can take one more sequence, up to the full context."""

    @abstractmethod
    def start(self, sequence: int, prompt: list[int], sampling: Sampling, max_tokens: int) -> None:
        """Adds a sequence, whose `sampling.seed` must be set. A RefusedError adds nothing."""

    @abstractmethod
    def step(self) -> list[Token | Failure]:
        """Runs one forward pass: a token for each decoding sequence, and a chunk of prefill.

        A sequence gets one more for each drafted token that is accepted, even past its end.
        """

    @abstractmethod
    def release(self, sequence: int) -> None:
        """Frees the sequence's room. What it computed may stay, for prefix reuse."""

    @abstractmethod
    def kv_usage(self) -> float:
        """Returns the share of the KV cache that running sequences hold, from 0 to 1."""

    def image_prompt_ids(self, prompt: ImagePrompt) -> list[int]:
        """Tokenizes a prompt with images, whose tokens get negative ids.

        The returned list carries the images, so `start` must be given that same object.
        """
        raise RefusedError("This model takes only text.", "messages", "images_not_supported")

    def continued(self, prompt: list[int], tokens: list[int]) -> list[int]:
        """Returns a copy of a prompt with tokens appended, which keeps the prompt's images."""
        longer = copy(prompt)
        longer += tokens
        return longer

    def prompt_scores(self, sequence: int) -> list[Token]:
        """Returns the log-probability of each prompt token but the first.

        It needs `scores_prompt`, and the reply must have begun.
        """
        return []

    def cached_tokens(self, sequence: int) -> int | None:
        """Returns how many prompt tokens came from the prefix cache, if the runtime tells."""
        return None
