"""Jobs that run llama.cpp's converter. Each has a process of its own to patch it in."""

import importlib
import logging
import sys
from pathlib import Path
from typing import Any

import torch
import transformers  # noqa: F401  (imported here once, not in every forked job)

from modelkiln.source.reference import ModelInfo, TokenizerFacts
from modelkiln_serve.common.errors import InputError


def _converter(toolchain: Path) -> Any:
    # The converter's own gguf package is newer than the released one, which may be loaded.
    for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
        del sys.modules[name]
    sys.path[:0] = [str(toolchain), str(toolchain / "gguf-py")]
    return importlib.import_module("conversion")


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


def _add_stop_tokens(writer: Any, facts: TokenizerFacts) -> None:
    """A GGUF has room for three stop tokens, and the converter fills in only the first."""
    keys = [f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom")]
    written = writer.kv_data[0]
    have = {written[key].value for key in keys if key in written}
    ranked = sorted(facts.stop_ids, key=lambda token: token != facts.end_of_turn)
    free = [key for key in keys if key not in written]
    for key, token in zip(free, (token for token in ranked if token not in have), strict=False):
        writer.add_uint32(key, token)


def _skip_unused_tensors(model: Any, info: ModelInfo) -> None:
    """The converter stops at a tensor that it has no name for, such as GPT-2's saved mask."""
    modify = model.modify_tensors

    def modify_if_used(tensor: Any, name: str, block: int | None) -> list[Any]:
        try:
            return list(modify(tensor, name, block))
        except ValueError as error:
            used = any(known.endswith(name) for known in info.language_part().saved_tensors)
            if used or "Can not map tensor" not in str(error):
                raise
            logging.info("skipping %s, which the model does not use", name)
            return []

    model.modify_tensors = modify_if_used


def convert(
    toolchain: Path,
    folder: Path,
    output: Path,
    info: ModelInfo,
    file_type: int | None = None,
    pre_tokenizer: str | None = None,
) -> None:
    """Writes a GGUF of floats: of `file_type`, or else as precise as the source."""
    logging.basicConfig(level=logging.INFO, force=True)
    conversion = _converter(toolchain)
    types = importlib.import_module("gguf").LlamaFileType
    with torch.inference_mode():
        kind = types.GUESSED if file_type is None else types(file_type)
        # The loader treats some architectures differently by this name.
        model = _model_class(conversion, folder)(folder, kind, output, model_name=folder.name)
        set_vocab, recognise = model.set_vocab, model.get_vocab_base_pre

        def vocabulary_with_stop_tokens() -> None:
            set_vocab()
            _add_stop_tokens(model.gguf_writer, info.tokenizer)

        def pre_tokenizer_name(tokenizer: Any) -> str:
            try:
                return pre_tokenizer or str(recognise(tokenizer))
            except NotImplementedError as error:
                raise InputError(
                    "llama.cpp's converter does not recognise this tokenizer: it knows them by "
                    "their output on a test text, which a retrained or extended vocabulary "
                    "changes. Set the target's pre_tokenizer to that of the base model (such as "
                    "llama-bpe, qwen2, smollm or gpt-2); it is accepted if the token ids then "
                    "match. The openvino format needs no such name"
                ) from error

        model.set_vocab, model.get_vocab_base_pre = vocabulary_with_stop_tokens, pre_tokenizer_name
        _skip_unused_tensors(model, info)
        model.write()


def convert_projector(toolchain: Path, folder: Path, output: Path) -> None:
    """A vision tower suffers more from quantizing than it saves, so it stays in f16."""
    logging.basicConfig(level=logging.INFO, force=True)
    conversion = _converter(toolchain)
    f16 = importlib.import_module("gguf").LlamaFileType.MOSTLY_F16
    with torch.inference_mode():
        _model_class(conversion, folder, projector=True)(folder, f16, output).write()
