"""The cached stages that compute what the gates compare an artifact with."""

from pathlib import Path

from modelkiln.recipe.keys import GateOptions
from modelkiln.source import jobs
from modelkiln.source.describe import cached_result
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.reference import Reference
from modelkiln.stages.run import Run
from modelkiln_serve.common.documents import read_text

_TEXTS = Path(__file__).with_name("texts")
_MAX_TEXT_BYTES = 2_000_000


def quality_texts(own_text: Path | None, built_in: Path = _TEXTS) -> list[tuple[str, str]]:
    if own_text:
        return [("text", read_text(own_text, _MAX_TEXT_BYTES))]
    return [(file.name.partition("-")[0], read_text(file)) for file in sorted(built_in.iterdir())]


def compute_reference(source: Checkpoint, run: Run, threads: int | None = None) -> Reference:
    """Refuses weights that are not finite."""

    def write(path: Path) -> None:
        what, label = "running the source", "Checking the source's weights"
        examine = run.job(jobs.weights.examine, what, label, threads=threads)
        reference = examine(source.folder, source.info, source.trust_remote_code)
        path.write_bytes(reference.model_dump_json().encode())

    return Reference.read(cached_result("reference.json", source, run, source.fingerprint, write))


def compute_outputs(
    source: Checkpoint, texts: list[tuple[str, str]], run: Run, threads: int | None = None
) -> Path:
    """A decoder's logprobs on these texts, or an encoder's vectors or ranking scores."""
    is_encoder = source.info.task_config.is_encoder

    def write(path: Path) -> None:
        score = jobs.encoder_outputs.score if is_encoder else jobs.decoder_logprobs.score
        job = run.job(score, "scoring the source", "Scoring the source", threads=threads)
        job(source.folder, texts, source.info, source.trust_remote_code, path)

    return cached_result("scores.npz", source, run, (source.fingerprint, texts), write)


def scores_for(
    source: Checkpoint, gates: GateOptions, run: Run, threads: int | None = None
) -> Path | None:
    """The outputs that `quality` compares with, unless it is switched off."""
    if "quality" in gates.skip:
        return None
    return compute_outputs(source, quality_texts(gates.text), run, threads)
