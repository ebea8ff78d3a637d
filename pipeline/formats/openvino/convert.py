"""Jobs that run optimum-intel's exporter."""

import json
from importlib.metadata import version
from pathlib import Path

import optimum.exporters.openvino.model_configs  # noqa: F401  (registers the architectures)
import transformers
from optimum.exporters.openvino import main_export
from optimum.exporters.tasks import TasksManager
from optimum.intel import OVConfig
from optimum.intel.utils.import_utils import is_transformers_version

from pipeline.source.reference import TokenizerFacts
from serve.documents import read_optional_json

_TASK = "text-generation-with-past"


def refusal(model_type: str) -> str | None:
    exporter = f"optimum-intel {version('optimum-intel')}"
    try:
        config = TasksManager.get_exporter_config_constructor(
            exporter="openvino", model_type=model_type, task=_TASK, library_name="transformers"
        ).func
    except (KeyError, ValueError):
        return f"{exporter} does not support the model type {model_type!r}"
    for bound, outside, words in (("MIN", "<", "or newer"), ("MAX", ">", "or older")):
        limit = getattr(config, f"{bound}_TRANSFORMERS_VERSION", None)
        if limit and is_transformers_version(outside, str(limit)):
            return (
                f"{exporter} converts {model_type!r} only with transformers {limit} {words}, "
                f"and has {transformers.__version__}"
            )
    return None


def convert(
    folder: Path, output: Path, fp16: bool, facts: TokenizerFacts, trust_code: bool
) -> None:
    """A stateful IR of floats, with its tokenizer and detokenizer."""
    main_export(
        str(folder),
        output,
        task=_TASK,
        # Without a config, a model over 1B parameters would be compressed to int8 unasked.
        ov_config=OVConfig(dtype="fp16" if fp16 else "auto"),
        stateful=True,
        convert_tokenizer=True,
        library_name="transformers",
        trust_remote_code=trust_code,
    )
    _edit(output / "config.json")
    _edit(output / "generation_config.json", eos_token_id=facts.stop_ids or None)
    # OpenVINO Model Server before 2025.3 looks for the template only here.
    _edit(output / "tokenizer_config.json", chat_template=facts.template)


def _edit(path: Path, **values: object) -> None:
    """Sets these keys, and drops the ones that hold a path of this machine."""
    document = read_optional_json(path) | {k: v for k, v in values.items() if v is not None}
    kept = {k: v for k, v in document.items() if not k.endswith(("name_or_path", "_file"))}
    path.write_bytes(json.dumps(kept, indent=2, ensure_ascii=False).encode() + b"\n")
