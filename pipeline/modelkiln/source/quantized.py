"""Decides whether a source that is already quantized can be turned back into floats."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modelkiln.source.licence import read_card
from modelkiln.source.weight_files import UNQUANTIZED_TYPES, SourceError, StoredTensor

QUANTIZATION_KEYS = ("quantization_config", "quantization")
_NAMES = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp4": "MXFP4", "bitsandbytes": "bitsandbytes"}


def stated_quantization(config: dict[str, Any]) -> dict[str, Any]:
    places = (
        part.get(key)
        for part in (config, config.get("text_config") or {})
        for key in QUANTIZATION_KEYS
    )
    return next((settings for settings in places if isinstance(settings, dict) and settings), {})


def holds_only_floats(tensors: list[StoredTensor] | None) -> bool:
    return bool(tensors) and all(t.dtype in UNQUANTIZED_TYPES for t in tensors or ())


def dequantizable_kind(
    config: dict[str, Any], tensors: list[StoredTensor] | None, folder: Path, label: str
) -> str:
    """Returns the source's quantization: FP8, MXFP4 or bitsandbytes. Raises for any other."""
    settings = stated_quantization(config)
    method = str(settings.get("quant_method") or "quantization_config").lower()
    kind = _NAMES.get(method)
    # compressed-tensors and modelopt write integer types too, so check that this one is FP8.
    stored = {tensor.dtype for tensor in tensors or ()}.difference(UNQUANTIZED_TYPES)
    if method in ("compressed-tensors", "modelopt") and (
        stored == {"F8_E4M3"} or settings.get("format") == "float-quantized"
    ):
        kind = "FP8"
    if kind and (kind != "bitsandbytes" or find_spec("bitsandbytes")):
        return kind
    base = read_card(folder).get("base_model") or config.get("_name_or_path")
    base = base[0] if isinstance(base, list) and base else base
    instead = (
        f"its base model, {base}" if base else "the full-precision model that it was made from"
    )
    also = ", or run `pip install bitsandbytes`" if kind else ""
    raise SourceError(
        f"{label} is already quantized ({method}), and nothing here can turn that back into "
        f"floats; export {instead}{also}"
    )
