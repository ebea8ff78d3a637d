"""Defines a recipe and its targets, with the checks that span several keys."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    Field,
    field_validator,
    model_validator,
)

from modelkiln.recipe.errors import OptionError
from modelkiln.recipe.formats import format_of_quant, settle_target
from modelkiln.recipe.keys import (
    AUTO,
    LADDER,
    GateOptions,
    Listed,
    SourceOptions,
    Strict,
    TargetKeys,
    Verbatim,
)
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.model.names import Name, name_from
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.split import why_no_split


def is_inline_template(text: str) -> bool:
    return "{{" in text or "{%" in text


class Target(TargetKeys):
    @model_validator(mode="after")
    def _suits_its_format(self) -> Self:
        if "format" not in self.model_fields_set:
            self.format = format_of_quant(self.quant) or self.format
        self.device = self.device.upper().replace(" ", "")
        is_chosen = (
            ("quant" in self.model_fields_set and self.quant) or self.group_size or self.ratio
        )
        settle_target(self)
        if not is_chosen:
            self.model_fields_set.discard("quant")
        return self

    def with_default_quant(self, quant: str) -> Self:
        """Returns the target with this quant, unless it names one or sets a key of int4's."""
        is_chosen = "quant" in self.model_fields_set
        return self if is_chosen else self.model_copy(update={"quant": quant})

    @property
    def device_suffix(self) -> str:
        return "" if self.device == "CPU" else f"-{name_from(self.device.lower())}"

    @property
    def variant_name(self) -> str:
        return self.variant or self.quant + self.device_suffix


class Recipe(Strict):
    """A modelkiln recipe: one source, and the artifacts to make from it."""

    source: SourceOptions
    """A Hub id, a Hub URL or a model folder; or a mapping with `model` and more."""
    name: Name | None = None
    """What clients send as "model". Unset: the Hub id, or the folder's name."""
    chat_template: Verbatim | None = None
    """A Jinja template, or the path of one, to use instead of the source's."""
    stop_tokens: Annotated[list[Verbatim], Listed] = Field(default=[], max_length=16)
    """Tokens that end a reply, instead of the generation config's. The tokenizer's EOS stays."""
    targets: Annotated[list[Target], Listed] = Field(
        default_factory=lambda: [Target()], min_length=1, max_length=64
    )
    """The artifacts to make. Unset: OpenVINO int4 for the CPU."""
    serve: ServeOptions = ServeOptions()
    """How every target is served."""
    gates: GateOptions = GateOptions()
    """What every target must pass."""
    publish: Annotated[list[str], Listed] = Field(default=[])
    """Where the artifacts go once every gate has passed."""

    keep: int | None = Field(default=None, ge=0, le=100)
    """Earlier versions of each variant to keep. Unset: as many as the repository keeps now."""

    _is_list_of_quants: bool = False

    @property
    def is_list_of_quants(self) -> bool:
        """Whether `--quant A,B` made its targets. Those are alternatives, and not a set."""
        return self._is_list_of_quants

    def as_list_of_quants(self) -> Self:
        (marked := self.model_copy())._is_list_of_quants = True
        return marked

    @field_validator("source", mode="before", json_schema_input_type=str | SourceOptions)
    @classmethod
    def _bare_source(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _targets_are_distinct(self) -> Self:
        # Some file systems ignore case, and llama-server does in a variant.
        variants = [
            (target.variant_name.lower(), target.quant == LADDER and target.format)
            for target in self.targets
        ]
        defaults = [target.format if target.default else None for target in self.targets]
        for index, target in enumerate(self.targets):
            if variants[index] in variants[:index]:
                problem = f"two targets have the variant {target.variant_name}; set `variant`"
                if target.quant == LADDER:
                    problem = f"two {target.format} targets are a ladder for one device; keep one"
                raise OptionError(("targets", index), problem)
            if target.default and target.format in defaults[:index]:
                problem = f"two {target.format} targets are the default; keep one"
                raise OptionError(("targets", index, "default"), problem)
        return self

    @model_validator(mode="after")
    def _auto_has_a_budget(self) -> Self:
        for index, target in enumerate(self.merged_targets()):
            budget = target.max_size or target.max_kl or target.serve.memory
            if target.quant == AUTO and not budget:
                problem = (
                    "`auto` needs a budget: set max_size (such as 92MB), max_kl or serve.memory"
                )
                raise OptionError(("targets", index, "quant"), problem)
        return self

    @model_validator(mode="after")
    def _splits_have_a_gpu(self) -> Self:
        for index, target in enumerate(self.merged_targets()):
            if refusal := why_no_split(target.format, target.device, target.serve):
                key, reason = refusal
                is_own = key in self.targets[index].serve.model_fields_set
                place = ("targets", index, "serve", key) if is_own else ("serve", key)
                others = not is_own and len(self.targets) > 1
                remedy = "set it only in the `serve` of such a target" if others else "leave it out"
                raise OptionError(place, f"{reason}; {remedy}")
        return self

    def template_text(self) -> str | None:
        if not self.chat_template or is_inline_template(self.chat_template):
            return self.chat_template
        return read_text(Path(self.chat_template))

    def merged_targets(self) -> list[Target]:
        """Returns the targets, with the recipe's `serve` and `gates` keys where they set none."""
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
