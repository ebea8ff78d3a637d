"""A job: builds the model with no weights in it, to learn which tensors its config implies."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers import __version__ as transformers_version
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from modelkiln.source.describe_tokenizer import describe_tokenizer
from modelkiln.source.model import model_class
from modelkiln.source.reference import ModelInfo, Rope, Shapes
from modelkiln.source.tensor_names import is_text_tensor
from modelkiln.source.weight_files import SourceError
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.shape import shape_from_config
from modelkiln_serve.model.task import detect_task

# Older transformers releases saved these buffers with the weights.
_OLD_BUFFERS = [r"rotary_emb\.inv_freq$", r"\.masked_bias$", r"\.position_ids$"]
# An embedding is pooled from the tokens, so BERT's own pooler and a decoder's head go unused.
_UNUSED_BY_EMBEDDINGS = ("pooler.", "lm_head.")


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    raw = read_json(folder / "config.json")
    kind = raw.get("model_type")
    if kind not in CONFIG_MAPPING_NAMES and not (trust_remote_code and raw.get("auto_map")):
        remedy = (
            "it needs its own Python code: read that code, then set source.trust_remote_code"
            if raw.get("auto_map")
            else f"it was saved by transformers {raw.get('transformers_version', '(unknown)')}"
        )
        raise InputError(
            f"transformers {transformers_version} does not know the model type {kind!r}, so "
            f"neither format can take it; {remedy}"
        )
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ImportError, MemoryError):
        raise
    except Exception as error:  # Each config class validates in its own way.
        raise SourceError(f"config.json is not a valid {kind} config: {error}") from error


def _shapes(tensors: dict[str, Any]) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _row_widths(model: Any) -> list[int]:
    head, widths = model.get_output_embeddings(), set()
    for name, module in model.named_modules():
        if (
            is_text_tensor(name)
            and module is not head
            and not isinstance(module, torch.nn.Embedding)
        ):
            axis = 0 if isinstance(module, Conv1D) else -1
            matrices = (p for p in module.parameters(recurse=False) if p.dim() > 1)
            widths |= {matrix.shape[axis] for matrix in matrices}
    return sorted(widths)


def _sliding_window(config: Any) -> int | None:
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if not isinstance(window, int) or (kinds and "sliding_attention" not in kinds):
        return None
    return window if 0 < window < getattr(config, "max_position_embeddings", window + 1) else None


def _rope(config: Any) -> Rope | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    parameters = parameters.get("full_attention", parameters)
    if not parameters.get("rope_theta"):
        return None
    kind = parameters.get("rope_type", "default")
    return Rope(
        type=kind,
        base=parameters["rope_theta"],
        factor=parameters.get("factor"),
        original_context=parameters.get("original_max_position_embeddings"),
    )


def _experts_per_token(config: Any) -> int | None:
    keys = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return next((n for key in keys if isinstance(n := getattr(config, key, None), int)), None)


def _rope_frequencies(model: Any) -> list[list[float]]:
    """Returns the model's RoPE frequency tables, or none if they cannot be built.

    Buffers have no values on the meta device, so the rotary module is built again.
    """
    modules = (module for name, module in model.named_modules() if is_text_tensor(name))
    rotary = next((m for m in modules if type(m).__name__.endswith("RotaryEmbedding")), None)
    try:
        buffers = dict(type(rotary)(rotary.config).named_buffers()) if rotary else {}
    except (TypeError, AttributeError):
        return []
    return [
        buffer.float().tolist()
        for name, buffer in buffers.items()
        if name.endswith("inv_freq") and "original" not in name
    ]


def _mtp_patterns(config: Any) -> list[str]:
    """Returns name patterns for the tensors of a multi-token prediction head.

    Such a head only drafts tokens, and transformers ignores it.
    """
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    first = getattr(config, "num_hidden_layers", 0)
    return [r"(^|\.)mtp\.", *(rf"layers\.{first + layer}\." for layer in range(count))]


def describe_model(folder: Path, trust_remote_code: bool) -> ModelInfo:
    config = load_config(folder, trust_remote_code)
    task_config, text_config = detect_task(folder), config.get_text_config()
    try:
        with torch.device("meta"):
            model = model_class(task_config).from_config(
                config, trust_remote_code=trust_remote_code
            )
    except ValueError as error:
        raise InputError(
            f"transformers cannot build a {config.model_type} model for {task_config.task}, "
            f"so neither format can take it: {str(error).splitlines()[0]}"
        ) from error
    unused = _UNUSED_BY_EMBEDDINGS if task_config.backbone == "embeddings" else ()
    state = {name: t for name, t in model.state_dict().items() if not name.startswith(unused)}
    embedding = model.get_input_embeddings().weight
    return ModelInfo(
        architecture=type(model).__name__,
        task_config=task_config,
        shape=shape_from_config(text_config.to_dict(), task_config.task),
        saved_tensors=_shapes(revert_weight_conversion(model, dict(state))),
        loaded_tensors=_shapes(state),
        tied=dict(model.all_tied_weights_keys or {}),
        ignorable=[
            *_OLD_BUFFERS,
            *_mtp_patterns(text_config),
            *map(re.escape, unused),
            *(rf"(^|\.)({p})" for p in model._keys_to_ignore_on_load_unexpected or []),
            *(model._keys_to_ignore_on_load_missing or []),
            *(re.escape(name) + "$" for name, _ in model.named_buffers() if name not in state),
        ],
        prefix=model.base_model_prefix,
        embedding=next(name for name, tensor in model.named_parameters() if tensor is embedding),
        row_widths=_row_widths(model),
        sliding_window=_sliding_window(text_config),
        experts_per_token=_experts_per_token(text_config),
        rope=_rope(text_config),
        rope_frequencies=_rope_frequencies(model),
        tokenizer=describe_tokenizer(folder, text_config, task_config, trust_remote_code),
    )
