"""The cached stages that compute what the gates compare an artifact with."""

import math
from pathlib import Path

from modelkiln.cases.model import Answer, Case, CaseSet
from modelkiln.source import jobs
from modelkiln.source.describe import cached_result
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import Reference
from modelkiln.source.replies import FEWEST_TOKENS, SourceReplies, built_in_questions
from modelkiln.source.sentence_files import may_have_steps
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.engines.memory import DEFAULT_CONTEXT
from modelkiln_serve.model.encoder_steps import EncoderSteps

# For models under so many parameters: the usual depth, and the most that a reason can justify.
_DEPTHS = ((3e7, 16384, 16384), (2.5e9, 1024, 4608), (1.5e10, 1024, 2048), (math.inf, 512, 512))
_QUESTIONS = ((3e9, 32), (math.inf, 20))


def compute_reference(source: Checkpoint, run: Run, threads: int | None = None) -> Reference:
    """Refuses weights that are not finite."""

    def write(path: Path) -> None:
        what, label = "running the source", "Checking the source's weights"
        examine = run.job(jobs.weights.examine, what, label, threads=threads, paths=source.paths)
        reference = examine(source.folder, source.info, source.trust_remote_code)
        path.write_bytes(reference.model_dump_json().encode())

    return Reference.read(cached_result("reference.json", source, run, source.fingerprint, write))


def compute_outputs(
    source: Checkpoint,
    texts: list[tuple[str, str]],
    run: Run,
    depth: int = 0,
    threads: int | None = None,
) -> Path:
    """A decoder's logprobs on these texts, or an encoder's vectors or ranking scores."""

    def write(path: Path) -> None:
        arguments = source.folder, texts, source.info, source.trust_remote_code, path
        what, label = "scoring the source", "Scoring the source"
        if source.info.task_config.is_encoder:
            run.job(jobs.encoder_outputs.score, what, label, threads=threads, paths=source.paths)(
                *arguments
            )
        else:
            run.job(jobs.decoder_logprobs.score, what, label, threads=threads, paths=source.paths)(
                *arguments, depth
            )

    return cached_result("scores.npz", source, run, (source.fingerprint, texts, depth), write)


def scores_for(
    source: Checkpoint, text: Path | None, context: int | None, run: Run, threads: int | None = None
) -> Path:
    """What `quality` compares with, as deep into this context as a bounded time allows."""
    info = source.info
    usual, most = next(depths for below, *depths in _DEPTHS if info.parameters < below)
    wanted = 2 * usual if info.rope and info.rope.type != "default" else usual
    if (window := info.sliding_window) and window < min(most, context or DEFAULT_CONTEXT):
        wanted = max(wanted, 2 * window)
    depth = min(wanted, most, context or DEFAULT_CONTEXT, info.shape.max_context)
    return compute_outputs(source, quality_texts(text), run, depth, threads)


def compute_replies(source: Checkpoint, run: Run) -> SourceReplies | None:
    """What `behaviour` compares with. None if this architecture cannot decode a batch."""
    count = next(count for most, count in _QUESTIONS if source.info.parameters < most)

    def write(path: Path) -> None:
        what, label = "asking the source", "Asking the source its questions"
        answer = run.job(jobs.generate.answer, what, label, paths=source.paths)
        questions = built_in_questions()[:count]
        replies = answer(source.folder, questions, source.info, source.trust_remote_code)
        if replies.max_tokens < min(
            FEWEST_TOKENS, source.info.shape.max_context - replies.longest_prompt
        ):
            # Not cached, since the machine may only have been busy.
            raise MachineError("the source is too slow on this machine to give whole replies")
        path.write_bytes(replies.model_dump_json().encode())

    try:
        file = cached_result("replies.json", source, run, source.fingerprint, write)
    except (SourceError, MachineError) as error:
        run.progress.note(f"The behaviour gate will be skipped: {error}")
        return None
    return SourceReplies.model_validate_json(file.read_bytes())


def compute_answers(source: Checkpoint, run: Run, cases: list[Case]) -> dict[str, Answer]:
    """They only explain a failed case, so the export goes on without them."""

    def write(path: Path) -> None:
        ask = run.job(
            jobs.answer_cases.answer,
            "asking the source",
            "Asking the source your cases",
            paths=source.paths,
        )
        answers = ask(source.folder, cases, source.info, source.trust_remote_code)
        path.write_bytes(CaseSet(cases=[], source_answers=answers).model_dump_json().encode())

    inputs = source.fingerprint, [case.id for case in cases]
    try:
        file = cached_result("cases.json", source, run, inputs, write)
    except (SourceError, MachineError) as error:
        run.progress.note(f"The source could not be asked the cases: {error}")
        return {}
    return CaseSet.model_validate_json(file.read_bytes()).source_answers


def encoder_steps(source: Checkpoint, run: Run) -> EncoderSteps | None:
    """None for a model that needs nothing around its transformer but pooling."""
    task = source.info.task_config
    if not task.is_encoder or not (
        task.has_dense or task.pooling == "last" or may_have_steps(source.folder)
    ):
        return None

    def write(path: Path) -> None:
        read = run.job(jobs.sentence_model.read_steps, "sentence-transformers", paths=source.paths)
        steps = read(source.folder, source.info, source.trust_remote_code)
        path.write_bytes(steps.model_dump_json().encode())

    file = cached_result("steps.json", source, run, source.fingerprint, write)
    return EncoderSteps.model_validate_json(file.read_bytes())
