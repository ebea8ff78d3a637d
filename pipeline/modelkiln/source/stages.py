"""The cached stages that describe a source, and compute what the gates compare with."""

from collections.abc import Callable
from pathlib import Path

from modelkiln.source import jobs
from modelkiln.source.headers import check_headers
from modelkiln.source.reference import ModelInfo, Reference
from modelkiln.source.resolve import Source
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache import installed
from modelkiln.stages.children import JobError
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_text

_TEXTS = Path(__file__).with_name("texts")
_MAX_TEXT_BYTES = 2_000_000


def _cached(
    name: str, source: Source, run: Run, inputs: object, write: Callable[[Path], object]
) -> Path:
    inputs = inputs, source.trust_remote_code, installed("torch", "transformers", "tokenizers")
    try:
        return run.stage(Path(name).stem, inputs, lambda folder: write(folder / name)) / name
    except JobError as error:
        raise SourceError(str(error)) from error


def get_model_info(source: Source, run: Run) -> ModelInfo:
    def write(path: Path) -> None:
        what, label = "building the model from its config", "Describing the config and tokenizer"
        info = run.job(jobs.describe_model.describe_model, what, label)(
            source.folder, source.trust_remote_code
        )
        path.write_bytes(info.model_dump_json().encode())

    # `cache --json` has released this name for the kind.
    file = _cached("blueprint.json", source, run, source.settings_fingerprint, write)
    return ModelInfo.model_validate_json(file.read_bytes())


def fetch_source(source: Source, run: Run) -> ModelInfo:
    """Fetches the weights, and refuses them if they are not what the config implies."""
    source.fetch_weights(run)
    # Merging an adapter can change what the config implies.
    info = get_model_info(source, run)
    source.notices += check_headers(source.tensors, info)
    return info


def compute_reference(
    source: Source, info: ModelInfo, run: Run, threads: int | None = None
) -> Reference:
    """After `fetch_source`. Refuses weights that are not finite."""

    def write(path: Path) -> None:
        what, label = "running the source", "Checking the source's weights"
        examine = run.job(jobs.weights.examine, what, label, threads=threads)
        reference = examine(source.folder, info, source.trust_remote_code)
        path.write_bytes(reference.model_dump_json().encode())

    return Reference.read(_cached("reference.json", source, run, source.fingerprint, write))


def quality_texts(own_text: Path | None, built_in: Path = _TEXTS) -> list[tuple[str, str]]:
    if own_text:
        return [("text", read_text(own_text, _MAX_TEXT_BYTES))]
    return [(file.name.partition("-")[0], read_text(file)) for file in sorted(built_in.iterdir())]


def compute_source_outputs(
    source: Source,
    info: ModelInfo,
    own_text: Path | None,
    run: Run,
    built_in: Path = _TEXTS,
    threads: int | None = None,
) -> Path:
    texts = quality_texts(own_text, built_in)

    def write(path: Path) -> None:
        score = (
            jobs.encoder_outputs.score
            if info.task_config.is_encoder
            else jobs.decoder_logprobs.score
        )
        job = run.job(score, "scoring the source", "Scoring the source", threads=threads)
        job(source.folder, texts, info, source.trust_remote_code, path)

    return _cached("scores.npz", source, run, (source.fingerprint, texts), write)
