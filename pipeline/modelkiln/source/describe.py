"""Gets a source's `ModelInfo` and token ids from its config and tokenizer, through the cache."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from modelkiln.cases.model import Case
from modelkiln.source import jobs
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import ModelInfo, TextCase
from modelkiln.source.resolve import Source
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache import installed
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run

_LIBRARIES = ("torch", "transformers", "tokenizers", "sentence-transformers")
# An encoder's tokenizer cuts a long text, and some take quadratic time.
_PASSAGE_CHARACTERS = 160


def cached_result(
    name: str, source: Source, run: Run, inputs: object, write: Callable[[Path], object]
) -> Path:
    """Returns the file that `write` computes from the source, cached under its name's stem."""
    inputs = (
        inputs,
        source.trust_remote_code,
        source.normalised.transformers,
        installed(*_LIBRARIES),
    )
    with blaming_input(SourceError):
        return run.stage(Path(name).stem, inputs, lambda folder: write(folder / name)).folder / name


def get_model_info(source: Source, run: Run) -> ModelInfo:
    def write(path: Path) -> None:
        what, label = "building the model from its config", "Describing the config and tokenizer"
        info = run.job(jobs.describe_model.describe_model, what, label, paths=source.paths)(
            source.folder, source.trust_remote_code
        )
        path.write_bytes(info.model_dump_json().encode())

    file = cached_result("blueprint.json", source, run, source.settings_fingerprint, write)
    info = ModelInfo.model_validate_json(file.read_bytes())
    # Experts that an adapter has changed no longer lie on MXFP4's grid.
    trained = source.adapter and source.adapter.config.get("target_parameters")
    exact = source.normalised.dequantized == "MXFP4" and not trained
    return info.model_copy(update={"mxfp4_experts": exact})


def tokenize_own_texts(
    source: Source, file: Path | None, cases: Sequence[Case], run: Run
) -> list[TextCase]:
    """Returns the source's ids for `gates.text` and the cases' prompts, in short passages."""
    texts = [text for _, text in quality_texts(file)] if file else []
    texts += [
        text for case in cases for text in (case.system, case.question, *case.documents) if text
    ]
    wrapper = textwrap.TextWrapper(_PASSAGE_CHARACTERS, expand_tabs=False, replace_whitespace=False)
    passages = list(dict.fromkeys(p for text in texts for p in wrapper.wrap(text.strip())))
    if not passages:
        return []
    encode = run.job(
        jobs.describe_tokenizer.encode_texts, "the source's tokenizer", paths=source.paths
    )

    def as_json() -> list[object]:
        return [c.model_dump() for c in encode(source.folder, source.trust_remote_code, passages)]

    inputs = source.settings_fingerprint, source.normalised.transformers, installed(*_LIBRARIES)
    return [TextCase(**case) for case in run.cached_json((inputs, passages), as_json)]
