"""Jobs that run optimum-intel's exporter."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import openvino
import torch
from openvino_tokenizers import convert_tokenizer
from openvino_tokenizers.tokenizer_pipeline import TokenizerPipeline
from optimum.exporters.openvino import main_export
from optimum.exporters.openvino.__main__ import maybe_convert_tokenizers
from optimum.exporters.openvino.utils import load_preprocessors, save_config, save_preprocessors
from optimum.intel import OVConfig
from tokenizers import Regex, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from modelkiln.common.allocator import release_large_blocks
from modelkiln.common.local_paths import without_local_paths
from modelkiln.formats.openvino import portability
from modelkiln.formats.openvino.export_configs import export_config
from modelkiln.formats.openvino.mamba_inputs import adapt_inputs
from modelkiln.formats.openvino.mapped_weights import weights_mapped
from modelkiln.source.reference import ModelInfo
from modelkiln_serve.common.documents import read_json, read_optional_json
from modelkiln_serve.engines.openvino.pairs import PairLayout
from modelkiln_serve.model.files import IR_FILE
from modelkiln_serve.model.task import LENGTH_FILE, MODULES_FILE, TASKS


def trace(folder: Path, output: Path, info: ModelInfo, trust_remote_code: bool, fp16: bool) -> None:
    """Writes an IR of floats, which is stateful if the model decodes."""
    config = read_json(folder / "config.json")
    export_config(
        config["model_type"], info.task_config.backbone, trust_remote_code and "auto_map" in config
    )
    release_large_blocks()
    output.mkdir(parents=True, exist_ok=True)
    # With `check_trace`, torch would trace again and run both graphs, which takes most of the time
    # and memory. That check cannot change the graph, and the gates compare it with the source.
    trace_once = partial(torch.jit.trace, check_trace=False)
    with weights_mapped(output), patch.object(torch.jit, "trace", trace_once):
        main_export(
            str(folder),
            output,
            task=TASKS[info.task_config.backbone].optimum_task,
            # Without a config, a model over 1B parameters would be compressed to int8 unasked.
            ov_config=OVConfig(dtype="fp16" if fp16 else "auto"),
            stateful=not info.task_config.is_encoder,
            library_name="transformers",
            trust_remote_code=trust_remote_code,
        )
    if config["model_type"] in ("mamba", "falcon_mamba") and info.is_decoder:
        adapt_inputs(output / IR_FILE, config.get("conv_kernel", 4))
    # A fine-tune is saved without its multi-token prediction head, and the exporter then makes up
    # that head's weights.
    for file in output.glob("openvino_mtp_model.*"):
        file.unlink()


def export_tokenizer_and_configs(
    folder: Path, output: Path, info: ModelInfo, trust_remote_code: bool
) -> None:
    """Writes the tokenizer, detokenizer and configs.

    Any model but a text decoder must have been traced first.
    """
    task_config, facts = info.task_config, info.tokenizer
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    preprocessors = load_preprocessors(
        str(folder), trust_remote_code=trust_remote_code, model_type=config.model_type
    )
    if info.is_text_decoder:
        config.use_cache = True
        save_config(config, output)
        save_preprocessors(preprocessors, config, output, trust_remote_code)
        implied = GenerationConfig.from_model_config(config).to_diff_dict()
        stated = read_optional_json(folder / "generation_config.json")
        _edit(output / "generation_config.json", **stated or implied)
    task = TASKS[task_config.backbone].optimum_task
    if task_config.is_encoder:
        # Pad on the right: OpenVINO Model Server assumes that an input starts at position 0, and
        # that its length is the sum of its mask.
        preprocessors[0].padding_side = "right"
        portability.compute_position_ids(output / IR_FILE)
    _convert_tokenizer(preprocessors, output, task)
    # OpenVINO Model Server before 2025.3 looks for the template only here.
    _edit(output / "tokenizer_config.json", chat_template=facts.template)
    if not task_config.is_encoder:
        _edit(output / "generation_config.json", eos_token_id=facts.stop_ids or None)
    if task_config.backbone == "rerank":
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        _prepare_pairs(tokenizer, output)
    portability.remove_truncation_switch(output / "openvino_tokenizer.xml")
    # The exporter leaves out how an embedding is pooled, and how an image is prepared.
    for pattern in (MODULES_FILE, LENGTH_FILE, "*_Pooling/config.json", "*processor_config.json"):
        for file in folder.glob(pattern):
            if not (copy := output / file.relative_to(folder)).exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
    for file in output.rglob("*config.json"):
        _edit(file)


def _prepare_pairs(tokenizer: Any, output: Path) -> None:
    """Adapts a reranker's tokenizer, configs and IR to how OpenVINO Model Server builds a pair.

    That server writes BOS query EOS SEP document EOS itself, or else just joins the two texts.
    """
    tokenizer.padding_side = "right"
    converted = convert_tokenizer(tokenizer, add_special_tokens=False)
    openvino.save_model(converted, output / "openvino_tokenizer.xml")
    query, document = -1, -2
    ids, types, _ = PairLayout(output).join([query], [document])
    if ids == [query, document]:
        _edit(output / "tokenizer_config.json", add_bos_token=False)
    elif types and min(start := ids[0], end := ids[-1]) >= 0:
        _edit(output / "config.json", bos_token_id=start, eos_token_id=end, sep_token_id=end)
        if ids == [start, query, end, document, end]:
            portability.accept_doubled_separator(output / IR_FILE, end, types[-1])


def _convert_tokenizer(preprocessors: list[Any], output: Path, task: str) -> None:
    # The converter merges consecutive regex splits into one pattern. They then no longer apply one
    # after the other, which changes ids. It also merges a Digits step into the ByteLevel one after
    # it, so pass that step as a plain regex.
    TokenizerPipeline.merge_regex_split_steps = lambda _: None
    tokenizer = preprocessors[0]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and isinstance(steps := backend.pre_tokenizer, pre_tokenizers.Sequence):
        digit = pre_tokenizers.Split(Regex(r"\p{N}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [digit if getattr(step, "individual_digits", False) else step for step in steps]
        )
    maybe_convert_tokenizers("transformers", output, preprocessors=preprocessors, task=task)
    if not (output / "openvino_tokenizer.xml").exists():
        # The exporter swallowed this call's error, so raise it here.
        convert_tokenizer(tokenizer, with_detokenizer=True)


def _edit(path: Path, /, **values: object) -> None:
    """Sets these keys, and drops the ones that hold a path of this machine."""
    document = read_optional_json(path) | {k: v for k, v in values.items() if v is not None}
    text = json.dumps(without_local_paths(document), indent=2, ensure_ascii=False)
    path.write_bytes(text.encode() + b"\n")
