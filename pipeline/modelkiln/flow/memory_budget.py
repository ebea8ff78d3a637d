"""Turns `serve.memory` into the size that the weights of `quant: auto` may have."""

from bisect import bisect_left

from modelkiln.common.devices import fit_here
from modelkiln.quantize.search import check_size
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.source.reference import ModelInfo
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.memory import Fit

# `fit` reads the shapes from the finished file, which can state them a little differently.
_MARGIN_BYTES = 10**6
# The bits per weight of the smallest type that `auto` chooses from.
_FEWEST_BITS = 2.625
_AMPLE_BYTES = 2**50


def _fit(target: Target, info: ModelInfo, weights: int, **serve: int | None) -> Fit:
    options = target.serve.model_copy(update=serve)
    return fit_here(target.format, target.device, info.shape, weights, options)


def _least_fit(target: Target, info: ModelInfo, weights: int) -> Fit:
    """Fits one request at the usual context, unless the recipe sets those."""
    context = _fit(target, info, 0, memory=_AMPLE_BYTES).context
    return _fit(target, info, weights, context=context, parallel=target.serve.parallel or 1)


def with_memory_budget(target: Target, info: ModelInfo) -> Target:
    """Lowers the `max_size` of `quant: auto` to what `serve.memory` leaves for the weights.

    As the only budget, the memory must also hold the usual context. Beside another it only has to
    pass `fit`, which may shorten a context that is not set.
    """
    if target.quant != AUTO or not (memory := target.serve.memory):
        return target
    fit = _fit if target.max_size or target.max_kl else _least_fit
    sizes = range(_MARGIN_BYTES, memory + _MARGIN_BYTES)
    room = bisect_left(sizes, True, key=lambda size: not fit(target, info, size).fits)
    if target.max_size and target.max_size <= room:
        return target
    if room < (least := int(info.parameters * _FEWEST_BITS / 8)):
        raise _too_little(target, info, least, "no mix of precisions takes less than")
    return target.model_copy(update={"max_size": room})


def check_smallest_mix(target: Target, info: ModelInfo, smallest: int) -> None:
    """Refuses a budget that even the smallest mix exceeds, and names the key that set it."""
    assert target.max_size
    is_over = smallest > target.max_size and target.serve.memory
    if is_over and not _least_fit(target, info, smallest + _MARGIN_BYTES).fits:
        raise _too_little(target, info, smallest, "the smallest mix of precisions takes")
    check_size(target.max_size, smallest)


def _too_little(target: Target, info: ModelInfo, weights: int, taken_by: str) -> InputError:
    fit = _least_fit(target, info, weights + _MARGIN_BYTES)
    return InputError(
        f"serve.memory is {format_size(fit.estimate.budget)}, and {taken_by} "
        f"{format_size(weights)}. With the KV cache and working memory of context {fit.context} x "
        f"{fit.parallel} parallel, that needs serve.memory: {-(-fit.total_bytes // 10**6)}MB; "
        "raise it, or lower serve.context"
    )
