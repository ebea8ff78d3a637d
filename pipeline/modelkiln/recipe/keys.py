"""The sections of a recipe. The docstrings become the JSON Schema's descriptions."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
)

from modelkiln_serve.common.sizes import Size
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.names import Variant
from modelkiln_serve.model.settings import Format, ServeOptions

AUTO = "auto"
"""The quant whose tensors get their precisions from a budget."""
LADDER = "ladder"
"""The quant that stands for a target in each of the format's usual sizes."""
DEFAULT_TOKENS = 32768
WINDOW = 256
DEFAULT_FORMAT: Format = "openvino"
_TIME_UNITS = {
    **dict.fromkeys(("", "s", "sec", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", value.strip().lower())
    if not found or found[2] not in _TIME_UNITS:
        raise ValueError("write a number of seconds, or a time such as 90s, 20m or 1.5h")
    return float(found[1]) * _TIME_UNITS[found[2]]


Seconds = Annotated[
    float, Field(gt=0), BeforeValidator(_seconds, json_schema_input_type=float | str)
]
Lower = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
OptionalGate = Literal[
    "source",
    "conversion",
    "layout",
    "tensors",
    "tokenizer",
    "config",
    "fit",
    "quality",
    "behaviour",
    "tasks",
    "cases",
    "ovms",
]


class Strict(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
    )


class SourceOptions(Strict):
    model: str = Field(min_length=1)
    """A Hub id, a Hub URL, or a model folder."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    adapter: str | None = None
    """A PEFT LoRA adapter (Hub id or folder) to merge into the model first."""
    trust_remote_code: bool = False
    """Run the model's own Python code, and open pickled weights that need code."""
    text_only: bool = False
    """Export only the decoder of a model that also sees or hears."""
    transformers: str | None = None
    """The pinned version of transformers that runs the source. Unset: the first that can."""


def _split_words(command: str) -> list[str]:
    """Splits as a shell does, but a command that holds a Windows path has no escapes."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    words.escape = "" if re.search(r"\\[\w{]|\b[A-Za-z]:\\", command) else "\\"
    return list(words)


class GateOptions(Strict):
    max_conversion_kl: float | None = Field(default=None, gt=0)
    """The most KL of the unquantized conversion from the source. Unset: what rounding explains."""
    max_kl: float | None = Field(default=None, gt=0)
    """The most mean KL divergence from the source. Unset: a limit that suits the precision."""
    min_top1: float | None = Field(default=None, ge=0, le=1)
    """The least share of tokens on which the artifact's first choice is the source's."""
    max_perplexity_ratio: float | None = Field(default=None, gt=0)
    """The most that perplexity may be, as a multiple of the source's."""
    min_cosine: float | None = Field(default=None, gt=0, le=1)
    """Embeddings: the least cosine with the source's vector. Unset: 0.99, or 0.85 under 8 bits."""
    min_rank_agreement: float | None = Field(default=None, gt=0, le=1)
    """Rerank: the least share of pairs in the source's order. Unset: 0.98, or 0.9 under 8 bits."""
    max_loop_rate: float | None = Field(default=None, ge=0, le=1)
    """The largest share of `behaviour`'s replies that may loop. Unset: a clear excess fails."""
    max_unended_rate: float | None = Field(default=None, ge=0, le=1)
    """The largest share of them that may run on without an end. Unset: a clear excess fails."""
    max_empty_rate: float | None = Field(default=None, ge=0, le=1)
    """The largest share of them that may be empty. Unset: a clear excess fails."""
    max_language_rate: float | None = Field(default=None, ge=0, le=1)
    """The largest share of them that may be in another language. Unset: a clear excess fails."""
    min_recovery: float | None = Field(default=None, ge=0, le=1)
    """The least share of the source's score on `tasks`. Unset: one that suits the precision."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The seed that the items of `tasks` are drawn from."""
    benchmarks: Annotated[list[Annotated[str, Field(min_length=1)]], Listed] = []
    """lm-evaluation-harness's tasks that `tasks` runs as well: names, task files or folders."""
    benchmark_items: int = Field(default=200, ge=1, le=100_000)
    """How many items `tasks` takes of each benchmark."""
    min_tokens_per_second: float | None = Field(default=None, gt=0)
    """The least speed at which `smoke` may find one request decoded; for an encoder, read."""
    cases: Path | None = None
    """Your own prompts and what to expect of the replies: JSON Lines, YAML or CSV."""
    min_pass_rate: float = Field(default=1, ge=0, le=1)
    """The least share of the cases that must pass."""
    record_cases: bool = False
    """Put the cases and their replies into the artifact, and so into what is published."""
    text: Path | None = None
    """A text file for `quality` to score instead of the built-in text."""
    strict: bool = False
    """Warnings fail their gate."""
    skip: Annotated[list[Annotated[OptionalGate, Lower]], Listed] = []
    """Gates to switch off. `smoke` cannot be."""
    timeout: float = Field(default=600, gt=0, le=86400)
    """Seconds that a runtime may take to load, or to answer, before it counts as hung."""
    server_command: list[Verbatim] = []
    """The deployment's own server, smoked after the bundled one. It must hold {port}."""

    @field_validator("server_command", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        return _split_words(value) if isinstance(value, str) else value

    @field_validator("server_command")
    @classmethod
    def _needs_port(cls, command: list[str]) -> list[str]:
        if command and not any("{port}" in word for word in command):
            raise ValueError("the command must listen on {port}, which modelkiln fills in")
        return command


class CalibrationOptions(Strict):
    text: Path | None = None
    """A text file, or a .jsonl file of texts or chats. Unset: built in, and sampled beyond that."""
    tokens: int = Field(default=DEFAULT_TOKENS, ge=WINDOW, le=2**22)
    """How many tokens to calibrate on. Unset: by the effort and the model's width."""
    max_time: Seconds | None = None
    """The longest that calibrating may be expected to take, such as 20m or 2h. Unset: no bound."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For everything that is drawn at random."""


class TargetKeys(Strict):
    format: Annotated[Format, Lower] = DEFAULT_FORMAT
    """Unset: the format that has this quant, else openvino."""
    quant: str = ""
    """int4, int8, fp16, a GGUF type, auto or ladder. Unset: int4 or Q4_K_M; an encoder, 8 bits."""
    device: str = "CPU"
    """An OpenVINO device string; for GGUF, CPU, GPU or GPU.<n>."""
    effort: Annotated[Literal["auto", "fast", "best"], Lower] = "auto"
    """`auto` calibrates if the model needs it, `fast` never does, `best` does on more text."""
    max_size: Size | None = None
    """With `quant: auto`: the most that the weight files may take. Unset: by serve.memory."""
    max_kl: float | None = Field(default=None, gt=0)
    """With `quant: auto`: find the smallest mix of precisions that stays within this KL."""
    calibration: CalibrationOptions = CalibrationOptions()
    """The text behind `effort`, `imatrix`, `awq` and `scale_estimation`."""
    variant: Variant | None = None
    """Unset: the quant, plus the device unless that is the CPU."""
    default: bool = False
    """This variant answers to the plain name."""
    group_size: int | None = None
    """OpenVINO int4: weights that share a scale; -1 for a whole row. Unset: one that suits."""
    symmetric: bool | None = None
    """OpenVINO int4 and int8: no zero points. Unset: true on an NPU, else false."""
    ratio: float | None = Field(default=None, gt=0, le=1)
    """OpenVINO int4: the share of weights in 4 bits; the rest get 8. Unset: 1."""
    awq: bool | None = None
    """OpenVINO int4 at `effort: fast`: NNCF's activation-aware scaling."""
    scale_estimation: bool | None = None
    """OpenVINO int4 at `effort: fast`: NNCF's calibrated choice of scales."""
    imatrix: bool | Path | None = Field(default=None, union_mode="left_to_right")
    """GGUF: true computes an importance matrix, a path reads llama.cpp's. Unset: if needed."""
    save_imatrix: Path | None = None
    """GGUF: compute an importance matrix, and also write it to this file."""
    split_size: Size | None = None
    """GGUF: a file larger than this is split into parts of at most this size."""
    pre_tokenizer: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    """GGUF: llama.cpp's name for the pre-tokenizer, when its converter does not recognise it."""
    serve: ServeOptions = ServeOptions()
    """Overrides the recipe's `serve` keys."""
    gates: GateOptions = GateOptions()
    """Overrides the recipe's `gates` keys."""

    @property
    def on_npu(self) -> bool:
        return Device.parse(self.device).is_npu
