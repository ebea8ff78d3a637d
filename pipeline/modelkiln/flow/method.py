"""Chooses how a target is quantized. It depends on the machine only under `max_time`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from modelkiln.common.progress import duration
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import StockMethod
from modelkiln.quantize.inputs import BUILT_IN_TOKENS
from modelkiln.recipe.accuracy import FULL_BITS
from modelkiln.recipe.gguf import computes_imatrix
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo
from modelkiln_serve.common.errors import InputError

CLOSE_KL = 0.03
"""A stock file with no more KL than this is not worth calibrating."""
_FEWEST_TOKENS, _DEFAULT_TOKENS = 1024, 8192
_TOKENS_A_CHANNEL, _BEST_TOKENS_A_CHANNEL = 4, 16

MethodName = StockMethod | Literal["solver"]


@dataclass(frozen=True)
class Method:
    stock: StockMethod = "stock"
    """How the stock quantizer runs. It makes whatever the solver does not."""
    solver: Literal["never", "if_far", "always"] = "never"
    tokens: int = 0
    """The calibration text that is needed."""
    reason: str = ""
    """Why the solver does not run."""

    @property
    def name(self) -> MethodName:
        return self.stock if self.solver == "never" else "solver"


def choose_method(
    target: Target,
    info: ModelInfo,
    bits: float,
    best_stock: StockMethod,
    seconds: Callable[[MethodName, int], float],
) -> Method:
    """Chooses from the recipe. `seconds` estimates a method on so many tokens."""
    stock: StockMethod = "stock"
    if target.format == "gguf" and computes_imatrix(target):
        stock = "imatrix"
    elif target.awq or target.scale_estimation:
        stock = "nncf"
    needs_text, is_decoder = stock != "stock", info.is_decoder
    stock, tokens = "imatrix" if target.imatrix else stock, _tokens(target, info.shape.hidden)

    if not is_decoder and (target.quant == AUTO or needs_text):
        raise InputError(
            "this target needs calibration, which takes decoders only; choose a plain quant"
        )
    if not is_decoder:
        return Method(
            "imatrix" if target.imatrix else "stock", reason="only decoders are calibrated"
        )
    if target.effort == "fast":
        wanted = [Method(stock, tokens=tokens * needs_text, reason="the effort is `fast`")]
    elif target.effort == "auto" and bits >= FULL_BITS:
        wanted = [Method(stock, reason=f"{target.quant} needs no calibration")]
    else:
        wanted = [Method(stock, "always" if target.effort == "best" else "if_far", tokens)]
        if target.quant != AUTO:
            reason = "the solver would take longer than calibration.max_time"
            # NNCF's methods take longer than the solver does.
            wanted += [Method("imatrix", tokens=tokens, reason=reason)] * (best_stock == "imatrix")
            wanted += [Method(stock, reason=reason)] * (not needs_text)
    return _within_time(wanted, target.calibration.max_time, seconds)


def _tokens(target: Target, width: int) -> int:
    """Returns how much text to calibrate on. A wider matrix needs more tokens to be known as well.

    The default effort takes no more than is built in, since the model would have to write it.
    """
    options = target.calibration
    if "tokens" in options.model_fields_set or target.effort == "fast":
        return options.tokens
    if target.effort == "best":
        return max(options.tokens, _BEST_TOKENS_A_CHANNEL * width)
    return min(max(_DEFAULT_TOKENS, _TOKENS_A_CHANNEL * width), BUILT_IN_TOKENS)


def _within_time(
    wanted: list[Method], most: float | None, seconds: Callable[[MethodName, int], float]
) -> Method:
    """Returns the first method that fits the time, on as much of its text as does."""
    for method in wanted:
        tokens = method.tokens
        while most and seconds(method.name, tokens) > most and tokens // 2 >= _FEWEST_TOKENS:
            tokens //= 2
        if not most or not tokens or (least := seconds(method.name, tokens)) <= most:
            return Method(method.stock, method.solver, tokens, method.reason)
    raise InputError(
        f"this target cannot do without calibrating, which takes at least {duration(least)} here; "
        "raise calibration.max_time, or choose a plain quant"
    )


def sampled_tokens(target: Target, tokens: int) -> int:
    """Returns how many of these calibration tokens the model must write itself."""
    return 0 if target.calibration.text else max(0, tokens - BUILT_IN_TOKENS)


def conversion_key(target: Target) -> object:
    """Returns the keys that decide a target's conversion. A float type has one of its own."""
    is_float = BACKENDS[target.format].quants.get(target.quant, 0) >= 16
    return target.format, target.quant if is_float else None, target.pre_tokenizer


def eight_bit_target(target: Target, info: ModelInfo) -> Target:
    """Describes the stock 8-bit conversion in this target's format."""
    backend = BACKENDS[target.format]
    keys = {"quant": backend.eight_bit_quant, "pre_tokenizer": target.pre_tokenizer}
    return backend.resolve_defaults(Target.model_validate(keys | {"effort": "fast"}), info)
