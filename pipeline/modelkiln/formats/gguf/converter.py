"""Jobs that run llama.cpp's converter. Each has a process of its own to patch it in."""

import importlib
import logging
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers  # noqa: F401  (imported here once, not in every forked job)

from modelkiln.formats.gguf.implied_keys import as_first_released, with_implied_keys
from modelkiln.formats.gguf.tied_head import copy_head_if_needed
from modelkiln.formats.gguf.vocabulary import adapt_vocabulary, with_sentencepiece_files
from modelkiln.source.reference import ModelInfo
from modelkiln_serve.model.encoder_steps import STEPS_KEY, EncoderSteps

_WIDTH_KEYS = {
    "gpt2": "n_inner",
    "gpt_bigcode": "n_inner",
    "phi": "intermediate_size",
    "falcon": "ffn_hidden_size",
}


def _converter(toolchain: Path) -> Any:
    # The converter's own gguf package is newer than the released one, which may be loaded.
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(toolchain), str(toolchain / "gguf-py")]
    conversion = importlib.import_module("conversion")
    base, load = conversion.ModelBase, conversion.ModelBase.load_hparams
    base.load_hparams = staticmethod(lambda *args, **keys: as_first_released(load(*args, **keys)))
    # A head for multi-token prediction only drafts tokens, and fine-tunes are saved without it.
    base.no_mtp = True
    return conversion


def _model_class(conversion: Any, folder: Path, projector: bool = False) -> Any:
    config = conversion.ModelBase.load_hparams(folder, False)
    kind = conversion.ModelType.MMPROJ if projector else conversion.ModelType.TEXT
    architecture = conversion.get_model_architecture(config, kind)
    return conversion.get_model_class(architecture, mmproj=projector)


def is_supported(toolchain: Path, folder: Path, is_vision: bool) -> bool:
    conversion = _converter(toolchain)
    try:
        for projector in {False, is_vision}:
            _model_class(conversion, folder, projector)
    except NotImplementedError:
        return False
    return True


def _skip_unused_tensors(model: Any, info: ModelInfo) -> None:
    """Makes the converter skip the tensors that the model does not use.

    It would stop at one that it has no name for, such as GPT-2's saved mask.
    """
    modify = model.modify_tensors

    def modify_if_used(tensor: Any, name: str, block: int | None) -> list[Any]:
        if info.task_config.is_encoder and name.startswith("lm_head."):
            return []
        try:
            return list(modify(tensor, name, block))
        except ValueError as error:
            used = any(known.endswith(name) for known in info.language_part().saved_tensors)
            if used or "Can not map tensor" not in str(error):
                raise
            logging.info("skipping %s, which the model does not use", name)
            return []

    model.modify_tensors = modify_if_used


def _state_real_width(model: Any) -> None:
    """Writes the config's feed-forward width, where the converter assumes 4 x the hidden size."""
    key = _WIDTH_KEYS.get(model.hparams.get("model_type"))
    if width := model.hparams.get(key):
        set_parameters = model.set_gguf_parameters

        def set_with_width() -> None:
            set_parameters()
            model.gguf_writer.add_feed_forward_length(width)

        model.set_gguf_parameters = set_with_width


def _state_yarn_scale(model: Any) -> None:
    """Writes YaRN's attention factor into the one key for it that llama.cpp reads.

    llama.cpp multiplies that key by the usual factor, 1 + 0.1 ln(scale).
    """
    rope = model.rope_parameters.get("full_attention", model.rope_parameters)
    if rope.get("rope_type") != "yarn" or (rope.get("factor") or 1) <= 1:
        return
    step = 0.1 * math.log(rope["factor"])
    wanted = rope.get("attention_factor")
    if not wanted and rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = (1 + step * rope["mscale"]) / (1 + step * rope["mscale_all_dim"])
    set_parameters = model.set_gguf_parameters

    def set_with_scale() -> None:
        set_parameters()
        stated = {key.rpartition(".")[2] for key in model.gguf_writer.kv_data[0]}
        # With either of these, the architecture has its own way.
        if wanted and stated.isdisjoint({"attn_factor", "yarn_log_multiplier"}):
            model.gguf_writer.add_rope_scaling_attn_factors(wanted / (1 + step))

    model.set_gguf_parameters = set_with_scale


def _state_absent_softcap(model: Any) -> None:
    """Writes a cap of zero, meaning none, for a Gemma 4 without one. llama.cpp would assume 30."""
    is_gemma4 = str(model.hparams.get("model_type")).startswith("gemma4")
    if is_gemma4 and not model.hparams.get("final_logit_softcapping"):
        model.gguf_writer.add_final_logit_softcapping(0.0)


def convert(
    toolchain: Path,
    folder: Path,
    output: Path,
    info: ModelInfo,
    file_type: int | None = None,
    pre_tokenizer: str | None = None,
    steps: EncoderSteps | None = None,
) -> None:
    """Writes a GGUF of floats: of `file_type`, or else as precise as the source."""
    logging.basicConfig(level=logging.INFO, force=True)
    conversion = _converter(toolchain)
    types = importlib.import_module("gguf").LlamaFileType
    with torch.inference_mode(), tempfile.TemporaryDirectory() as scratch:
        folder = with_sentencepiece_files(folder, Path(scratch))
        kind = types.GUESSED if file_type is None else types(file_type)
        # The loader treats some architectures differently by this name.
        model = _model_class(conversion, folder)(folder, kind, output, model_name=folder.name)
        # The classes with Mamba 2 layers read config.json by themselves.
        model.hparams = with_implied_keys(model.hparams)
        adapt_vocabulary(model, info.tokenizer, pre_tokenizer)
        _skip_unused_tensors(model, info)
        _state_real_width(model)
        _state_yarn_scale(model)
        _state_absent_softcap(model)
        if info.tied and info.is_decoder:
            copy_head_if_needed(model.gguf_writer)
        # It would add a head of its own to any model with such a name, where ours is in `steps`.
        model.is_rerank = False
        if steps:
            model.gguf_writer.add_string(STEPS_KEY, steps.model_dump_json())
        model.write()


def convert_projector(toolchain: Path, folder: Path, output: Path) -> None:
    """Writes the vision tower and projector in f16, since quantizing costs more than it saves."""
    logging.basicConfig(level=logging.INFO, force=True)
    conversion = _converter(toolchain)
    f16 = importlib.import_module("gguf").LlamaFileType.MOSTLY_F16
    with torch.inference_mode():
        _model_class(conversion, folder, projector=True)(folder, f16, output).write()
