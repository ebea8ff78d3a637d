"""What a recipe may say. The docstrings become the JSON Schema's descriptions."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    field_validator,
    model_validator,
)

from pipeline.formats import format_of_quant, get_format
from pipeline.quantize.inputs import AUTO, DEFAULT_TOKENS, WINDOW
from pipeline.recipe.errors import OptionError
from serve.documents import read_text
from serve.names import Name, Variant, name_from
from serve.settings import Format, ServeOptions
from serve.sizes import Size


def is_inline_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Lower = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
OptionalGate = Literal["source", "layout", "tensors", "tokenizer", "config", "fit", "quality"]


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


class GateOptions(Strict):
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
    text: Path | None = None
    """A text file for `quality` to score instead of the built-in text."""
    strict: bool = False
    """Warnings fail their gate."""
    skip: Annotated[list[Annotated[OptionalGate, Lower]], Listed] = []
    """Gates to switch off. `smoke` cannot be."""
    timeout: float = Field(default=600, gt=0, le=86400)
    """Seconds that a runtime may take to load, or to answer, before it counts as hung."""
    server_command: list[str] = []
    """The deployment's own server, smoked after the bundled one. It must hold {port}."""

    @field_validator("server_command", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        return shlex.split(value) if isinstance(value, str) else value

    @field_validator("server_command")
    @classmethod
    def _needs_port(cls, command: list[str]) -> list[str]:
        if command and not any("{port}" in word for word in command):
            raise ValueError("the command must listen on {port}, which modelkiln fills in")
        return command


class CalibrationOptions(Strict):
    text: Path | None = None
    """A text file, or a .jsonl file of texts or chats. Unset: the model writes its own."""
    tokens: int = Field(default=DEFAULT_TOKENS, ge=WINDOW, le=2**22)
    """How many tokens to calibrate on. The time grows in step."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For everything that is drawn at random."""


class Target(Strict):
    format: Annotated[Format, Lower] = "openvino"
    """Unset: the format that has this quant, else openvino."""
    quant: str = ""
    """OpenVINO: int4 (default), int8, fp16. GGUF: Q4_K_M (default) and others. Both: auto."""
    device: str = "CPU"
    """An OpenVINO device string; for GGUF, CPU, GPU or GPU.<n>."""
    effort: Annotated[Literal["fast", "best"], Lower] = "fast"
    """`best` calibrates, and takes minutes to get much closer to the source at the same size."""
    max_size: Size | None = None
    """With `quant: auto`: the most that the weight files may take."""
    max_kl: float | None = Field(default=None, gt=0)
    """With `quant: auto`: find the smallest mix of precisions that stays within this KL."""
    calibration: CalibrationOptions = CalibrationOptions()
    """The text behind `effort: best`, `imatrix`, `awq` and `scale_estimation`."""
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

    @model_validator(mode="after")
    def _suits_its_format(self) -> Self:
        if "format" not in self.model_fields_set:
            self.format = format_of_quant(self.quant) or self.format
        self.device = self.device.upper().replace(" ", "")
        get_format(self.format).check_target(self)
        return self

    @property
    def variant_name(self) -> str:
        suffix = "" if self.device == "CPU" else f"-{name_from(self.device.lower())}"
        return self.variant or self.quant + suffix


class Recipe(Strict):
    """A modelkiln recipe: one source, and the artifacts to make from it."""

    source: SourceOptions
    """A Hub id, a Hub URL or a model folder; or a mapping with `model` and more."""
    name: Name | None = None
    """What clients send as "model". Unset: the Hub id, or the folder's name."""
    chat_template: Annotated[str, StringConstraints(strip_whitespace=False)] | None = None
    """A Jinja template, or the path of one, to use instead of the source's."""
    stop_tokens: Annotated[list[str], Listed] = Field(default=[], max_length=16)
    """Tokens that end a reply, instead of the generation config's. The tokenizer's EOS stays."""
    targets: Annotated[list[Target], Listed] = Field(
        default_factory=lambda: [Target()], min_length=1, max_length=64
    )
    """The artifacts to make. Unset: OpenVINO int4 for the CPU."""
    serve: ServeOptions = ServeOptions()
    """How every target is served."""
    gates: GateOptions = GateOptions()
    """What every target must pass."""
    publish: Annotated[list[str], Listed] = []
    """Where the artifacts go once every gate has passed."""

    @field_validator("source", mode="before", json_schema_input_type=str | SourceOptions)
    @classmethod
    def _bare_source(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _targets_are_distinct(self) -> Self:
        # Some file systems ignore case, and llama-server does in a variant.
        variants = [target.variant_name.lower() for target in self.targets]
        defaults = [target.format if target.default else None for target in self.targets]
        for index, target in enumerate(self.targets):
            if variants[index] in variants[:index]:
                problem = f"two targets have the variant {target.variant_name}; set `variant`"
                raise OptionError(("targets", index), problem)
            if target.default and target.format in defaults[:index]:
                problem = f"two {target.format} targets are the default; keep one"
                raise OptionError(("targets", index, "default"), problem)
        return self

    @model_validator(mode="after")
    def _auto_has_a_budget(self) -> Self:
        for index, target in enumerate(self.merged_targets()):
            if target.quant == AUTO and not (target.max_size or target.max_kl):
                problem = "`auto` needs a budget: set max_size (such as 92MB) or max_kl"
                raise OptionError(("targets", index, "quant"), problem)
        return self

    def template_text(self) -> str | None:
        if not self.chat_template or is_inline_template(self.chat_template):
            return self.chat_template
        return read_text(Path(self.chat_template))

    def merged_targets(self) -> list[Target]:
        """The targets, each with the recipe's `serve` and `gates` keys under its own."""
        return [self._merged(target) for target in self.targets]

    def _merged(self, target: Target) -> Target:
        gates, max_kl = self.gates.model_copy(update=_set_keys(target.gates)), target.max_kl
        # A KL budget is also the gate's limit, and the gate's limit stands in for no budget.
        if max_kl:
            gates.max_kl = gates.max_kl or max_kl
        elif target.quant == AUTO and not target.max_size:
            max_kl = gates.max_kl
        serve = self.serve.model_copy(update=_set_keys(target.serve))
        return target.model_copy(update={"serve": serve, "gates": gates, "max_kl": max_kl})


def _set_keys(options: BaseModel) -> dict[str, Any]:
    return {key: getattr(options, key) for key in options.model_fields_set}
