"""Records what the source is and does, in a form that can be read without torch or the source.

It travels with the artifact, so that the gates can run again on another machine.
"""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelkiln.source.replies import SourceReplies
from modelkiln.source.tensor_names import is_text_tensor, text_name
from modelkiln.tasks.benchmarks import SourceBenchmarks
from modelkiln.tasks.model import SourceTasks
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.shape import ModelShape
from modelkiln_serve.model.task import TaskConfig

SCORES_FILE = "modelkiln-scores.npz"
SAMPLE_VALUES = 32

Shapes = dict[str, tuple[int, ...]]
_MAX_REFERENCE_BYTES = 256 * 2**20


class TextCase(BaseModel):
    text: str
    ids: list[list[int]]
    """transformers' ids, then `tokenizer.json`'s if they differ. Either is right."""
    add_special: bool = False
    rare: bool = False


class ChatCase(BaseModel):
    messages: list[dict[str, Any]]
    prompt: str
    ids: list[list[int]]


class TokenizerFacts(BaseModel):
    size: int
    texts: list[TextCase]
    template: str | None
    chats: list[ChatCase]
    stop_ids: list[int]
    """The tokens that end a reply. They include `end_of_turn`, even if the source omits it."""
    end_of_turn: int | None
    unlisted_end_of_turn: str | None = None
    """The end-of-turn token's text, if the source does not list it as a stop token."""
    marks_after_special: bool = True
    """Whether text after a special token is split as at the start: SentencePiece's `legacy`."""


class Rope(BaseModel):
    type: str
    base: float
    factor: float | None = None
    original_context: int | None = None
    """The length that the model was trained for before it was scaled."""


class _Stored(BaseModel):
    """A model of the reference file. Its aliases are the keys that version 1 of the file uses."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class ModelInfo(_Stored):
    """What the config and tokenizer imply. It is known before any weight is downloaded."""

    architecture: str
    task_config: TaskConfig = Field(alias="purpose")
    shape: ModelShape
    saved_tensors: Shapes
    """The tensors as transformers saves them, such as one for each expert."""
    loaded_tensors: Shapes
    """The tensors as transformers holds them in memory, such as stacked experts."""
    tied: dict[str, str]
    """Maps each tied tensor to the tensor that it copies."""
    ignorable: list[str]
    """Patterns of names that a checkpoint may have or lack."""
    prefix: str
    embedding: str
    row_widths: list[int]
    """The input widths of the linear layers, except the head."""
    sliding_window: int | None = None
    """The attention window, if any layer has one shorter than the longest context."""
    experts_per_token: int | None = None
    mxfp4_experts: bool = False
    """Whether the experts came as MXFP4."""
    rope: Rope | None
    rope_frequencies: list[list[float]]
    tokenizer: TokenizerFacts

    @property
    def task(self) -> Task:
        is_base_model = self.task_config.task == "chat" and not self.tokenizer.template
        return "completion" if is_base_model else self.task_config.task

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.untied(self.loaded_tensors).values()))

    @property
    def is_text_decoder(self) -> bool:
        return self.task_config.task == "chat"

    @property
    def is_decoder(self) -> bool:
        return not self.task_config.is_encoder

    def plain_name(self, name: str) -> str:
        """Normalises a vision model's tensor name, which transformers saves in several forms."""
        return text_name(name) if self.task == "vision" else name

    def language_part(self) -> Self:
        """Returns a vision model's decoder with a text model's names, or any other model as is."""
        if self.task != "vision":
            return self
        forms = {
            key: {
                text_name(n): shape for n, shape in getattr(self, key).items() if is_text_tensor(n)
            }
            for key in ("saved_tensors", "loaded_tensors")
        }
        tied = {text_name(copy): text_name(original) for copy, original in self.tied.items()}
        return self.model_copy(
            update=forms | {"tied": tied, "embedding": text_name(self.embedding)}
        )

    def untied(self, tensors: Shapes) -> Shapes:
        copies = set(map(self.plain_name, self.tied))
        return {n: shape for n, shape in tensors.items() if self.plain_name(n) not in copies}


class GreedyReply(BaseModel):
    """The source's greedy reply to one prompt."""

    messages: list[dict[str, Any]] | None
    prompt_ids: list[int]
    reply_ids: list[int]
    reply: str
    ends: bool
    """Whether the source then ends its turn, and is sure about it."""


class Generated(BaseModel):
    """The text that the source generated, or that a stand-in generated for it."""

    turn: GreedyReply | None
    replies: SourceReplies | None
    reply_ids: list[list[int]]


class NextToken(BaseModel):
    """The source's likeliest tokens after the first `length` tokens of a text."""

    length: int
    logprobs: dict[str, float]
    """Logprobs keyed by each token's text, without surrounding spaces."""


class NextTokens(BaseModel):
    text_ids: list[int]
    places: list[NextToken]


class Reference(_Stored):
    info: ModelInfo = Field(alias="blueprint")
    samples: dict[str, list[float]]
    """The first values of each matrix: enough to recognise it after quantization."""
    uniform: list[str] = []
    """Vectors of one repeated value, such as an untrained bias, which a graph may fold away."""
    unused: list[str] = []
    """Weights that a text never reaches, such as a lone decoder's cross-attention."""
    turn: GreedyReply | None
    """The source's reply to one short question. An encoder has none."""
    next_tokens: NextTokens | None = None
    replies: SourceReplies | None = None
    tasks: SourceTasks | None = None
    benchmarks: SourceBenchmarks | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path, _MAX_REFERENCE_BYTES))
        except (InputError, ValidationError) as error:
            raise GateError(f"{path.name} is missing or damaged; export again") from error
