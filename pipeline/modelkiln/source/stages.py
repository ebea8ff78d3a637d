"""The cached stages that compute what the gates compare an artifact with."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from modelkiln.cases.model import Answer, Case, CaseSet
from modelkiln.source import jobs
from modelkiln.source.describe import cached_result, get_model_info
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.normalise import is_known
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import Generated, ModelInfo, Reference
from modelkiln.source.replies import Question
from modelkiln.source.sentence_files import may_have_steps
from modelkiln.source.spec import StandIn
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache import installed
from modelkiln.stages.children import LibraryError
from modelkiln.stages.run import Run
from modelkiln.stages.transformers_versions import source_versions
from modelkiln.tasks.benchmarks import (
    Benchmarks,
    Responses,
    SourceBenchmarks,
    collect_requests,
    score_responses,
)
from modelkiln.tasks.items import Selection, generate
from modelkiln.tasks.model import AnsweredItem, SourceTasks, Writer
from modelkiln_serve.common.errors import GateError, KilnError, MachineError
from modelkiln_serve.engines.memory import DEFAULT_CONTEXT
from modelkiln_serve.model.encoder_steps import EncoderSteps

_USUAL_DEPTH = 1024
_MOST_PAST_A_CHANGE = 2048


class StandInError(MachineError):
    """No conversion can stand in for the source here."""


@contextmanager
def _running(
    make: Callable[[], AbstractContextManager[StandIn | None]], name: str, kind: type[KilnError]
) -> Iterator[StandIn | None]:
    """Opens a stand-in, and reports its runtime's failure as its own and not as the source's."""
    try:
        with make() as stand_in:
            yield stand_in
    except GateError as error:
        raise kind(f"{name} does not run: {error}") from error


class Author(NamedTuple):
    """The model that generates text for the source: the source itself, or a conversion of it.

    It is opened only if that text is not in the cache.
    """

    kind: Literal["source", "conversion"] = "source"
    identity: object = None
    make: Callable[[], AbstractContextManager[StandIn | None]] = nullcontext

    def open(self) -> AbstractContextManager[StandIn | None]:
        """Opens the stand-in, or gives None if the source itself decodes."""
        if self.kind == "source":
            return nullcontext()
        return _running(self.make, "its conversion", StandInError)

    @contextmanager
    def kept_open(self) -> Iterator["Author"]:
        """Gives an author whose stand-in is tried at most once, and lasts until the block ends."""
        with ExitStack() as stack:

            @cache
            def attempt() -> StandIn | KilnError | None:
                try:
                    return stack.enter_context(self.make())
                except KilnError as error:
                    return error

            def make() -> AbstractContextManager[StandIn | None]:
                if isinstance(made := attempt(), KilnError):
                    raise made
                return nullcontext(made)

            yield self._replace(make=make)


def compute_reference(source: Checkpoint, run: Run) -> Reference:
    """Runs the source once, and refuses weights that are not finite."""
    spec = source.spec(run)

    def write(path: Path) -> None:
        what = f"running the source with transformers {source.normalised.transformers}"
        label = "Checking the source's weights"
        reference = run.job(jobs.weights.examine, what, label, paths=source.paths)(spec)
        path.write_bytes(reference.model_dump_json().encode())

    inputs = source.fingerprint, spec.can_decode, spec.compute.device
    return Reference.read(cached_result("reference.json", source, run, inputs, write))


def _with_transformers(source: Checkpoint, release: str, run: Run) -> Checkpoint:
    if release == (first := source.normalised.transformers):
        return source
    change = f"transformers {release} runs it, since {first} fails on it"
    changes = [*source.normalised.changes, change]
    other = replace(
        source, normalised=replace(source.normalised, transformers=release, changes=changes)
    )
    return replace(other, info=get_model_info(other, run))


def runnable(source: Checkpoint, run: Run) -> Checkpoint:
    """Returns the source with the first version of transformers that runs it without an error."""
    first, kind = source.normalised.transformers, source.config["model_type"]
    # A version older than the one that the model needs would not be a sound reference.
    others = [] if source.normalised.is_pinned else source_versions()[1:]
    others = others if first == source_versions()[0] else []

    def choose() -> str:
        errors = []
        for release in (first, *others):
            if release != first and not (source.runs_own_code or is_known(kind, release, run)):
                continue
            try:
                compute_reference(_with_transformers(source, release, run), run)
                return release
            except SourceError as error:
                if not isinstance(error.__cause__, LibraryError):
                    raise
                errors.append(error)
        also = "; the other pinned versions fail too" if len(errors) > 1 else ""
        raise SourceError(f"{errors[0]}{also}") from errors[0]

    return _with_transformers(
        source, run.cached_json((source.identity, others, installed("torch")), choose), run
    )


def compute_outputs(
    source: Checkpoint, texts: list[tuple[str, str]], run: Run, depth: int = 0
) -> Path:
    """Computes a decoder's logprobs on these texts, or an encoder's vectors or ranking scores."""

    def write(path: Path) -> None:
        names, paths = ("scoring the source", "Scoring the source"), source.paths
        if source.info.task_config.is_encoder:
            encode = run.job(jobs.encoder_outputs.score, *names, paths=paths)
            encode(source.spec(run), texts, path)
        else:
            score = run.job(jobs.decoder_logprobs.score, *names, paths=paths)
            score(source.spec(run), texts, path, depth)

    inputs = source.fingerprint, texts, depth, source.spec(run).compute.device
    return cached_result("scores.npz", source, run, inputs, write)


def scored_depth(info: ModelInfo, context: int | None) -> int:
    """Returns how many tokens of context `quality` scores.

    It reaches past a sliding window and past LongRoPE's switch, if the served context does.
    """
    served = min(context or DEFAULT_CONTEXT, info.shape.max_context)
    rope = info.rope if info.rope and info.rope.type != "default" else None
    switch = rope.original_context if rope and rope.type == "longrope" else None
    changes = [place for place in (info.sliding_window, switch) if place and place < served]
    past = [place + min(place, _MOST_PAST_A_CHANGE) for place in changes]
    return min(served, max([_USUAL_DEPTH * (2 if rope else 1), *past]))


def scores_for(source: Checkpoint, text: Path | None, context: int | None, run: Run) -> Path:
    """Computes what `quality` compares with."""
    depth = scored_depth(source.info, context)
    return compute_outputs(source, quality_texts(text), run, depth)


def compute_replies(
    source: Checkpoint,
    run: Run,
    questions: list[Question],
    author: Author,
    artifact: Callable[[], tuple[StandIn, object]],
) -> Generated:
    """Computes what `behaviour` compares with, and a large source's turn for `smoke`.

    If the author cannot write the replies, the artifact does, and the source scores them.
    `artifact` gives that model, with its identity.
    """
    spec, paths = source.spec(run), source.paths

    def cached(
        kind: Literal["source", "conversion", "artifact"],
        identity: object,
        opening: AbstractContextManager[StandIn | None],
    ) -> Generated:
        def write(path: Path) -> None:
            what, label = f"asking the {kind}", f"Asking the {kind} the built-in questions"
            with opening as stand_in:
                answer = run.job(jobs.generate.answer, what, label, paths=paths)
                written = answer(spec, stand_in, questions)
            if stand_in:
                what, label = "scoring the source", "Checking the replies with the source"
                confirm = run.job(jobs.generate.confirm, what, label, paths=paths)
                written = confirm(spec, written, kind == "artifact")
            if written.replies:
                written.replies.written_by = kind
            path.write_bytes(written.model_dump_json().encode())

        inputs = source.fingerprint, len(questions), kind, identity, spec.compute.device
        file = cached_result("replies.json", source, run, inputs, write)
        return Generated.model_validate_json(file.read_bytes())

    try:
        return cached(author.kind, author.identity, author.open())
    except StandInError as error:
        run.progress.note(f"The source will score the artifact's own replies, since {error}")
    model, identity = artifact()
    running = _running(lambda: nullcontext(model), "the artifact", GateError)
    return cached("artifact", identity, running)


def compute_tasks(
    source: Checkpoint, run: Run, author: Author, selection: Selection
) -> SourceTasks:
    """Computes what `tasks` compares with: the author's answers, or else the source's scores."""
    items, spec, paths = generate(selection, source.info.task), source.spec(run), source.paths

    def decode() -> list[AnsweredItem]:
        what, label = f"asking the {author.kind}", f"Asking the {author.kind} the tasks"
        with author.open() as stand_in:
            job = run.job(jobs.answer_tasks.decode, what, label, paths=paths)
            return list(job(spec, stand_in, items))

    def score() -> list[AnsweredItem]:
        what, label = "scoring the source", "Scoring the source on the tasks"
        return list(run.job(jobs.answer_tasks.score, what, label, paths=paths)(spec, items))

    def cached(by: Writer, identity: object, ask: Callable[[], list[AnsweredItem]]) -> SourceTasks:
        def write(path: Path) -> None:
            tasks = SourceTasks.of(selection.seed, selection.abilities, ask(), by)
            path.write_bytes(tasks.model_dump_json().encode())

        asked = selection.seed, [item.id for item in items], list(selection.abilities)
        inputs = source.fingerprint, asked, by, identity, spec.compute.device
        file = cached_result("tasks.json", source, run, inputs, write)
        return SourceTasks.model_validate_json(file.read_bytes())

    try:
        return cached(author.kind, author.identity, decode)
    except StandInError as error:
        run.progress.note(f"The source will score the tasks' solutions, since {error}")
        return cached("scores", None, score)


def compute_benchmarks(
    source: Checkpoint, run: Run, author: Author, benchmarks: Benchmarks, context: int
) -> SourceBenchmarks:
    """Computes the source's scores on lm-evaluation-harness's tasks."""
    asked = collect_requests(benchmarks, run)
    author = author if asked.generates else Author()

    def write(path: Path) -> None:
        answer = run.job(jobs.answer_benchmarks.answer, "asking the source", paths=source.paths)
        with author.open() as stand_in:
            responses = answer(source.spec(run), stand_in, asked.requests, context)
        path.write_bytes(responses.model_dump_json().encode())

    device = source.spec(run).compute.device
    inputs = source.fingerprint, asked.digest, context, author.kind, author.identity, device
    try:
        file = cached_result("benchmarks.json", source, run, inputs, write)
    except StandInError as error:
        raise MachineError(
            f"a benchmark generates text, and nothing here can write the source's, since {error}; "
            "use a larger machine, or only tasks of multiple choice"
        ) from error
    responses = Responses.model_validate_json(file.read_bytes())
    return SourceBenchmarks(
        limit=benchmarks.limit,
        seed=benchmarks.seed,
        requests_digest=asked.digest,
        written_by=author.kind,
        framing=responses.framing,
        tokens=responses.tokens,
        scores=score_responses(benchmarks, responses, run),
    )


def compute_answers(
    source: Checkpoint, run: Run, author: Author, cases: list[Case]
) -> dict[str, Answer]:
    """Asks the source the user's cases. No verdict depends on that, so it may fail."""

    def write(path: Path) -> None:
        what, label = f"asking the {author.kind}", f"Asking the {author.kind} your cases"
        with author.open() as stand_in:
            ask = run.job(jobs.answer_cases.answer, what, label, paths=source.paths)
            answers = ask(source.spec(run), stand_in, cases)
        path.write_bytes(CaseSet(cases=[], source_answers=answers).model_dump_json().encode())

    inputs = source.fingerprint, [case.id for case in cases], author.identity
    try:
        file = cached_result("cases.json", source, run, inputs, write)
    except KilnError as error:
        run.progress.note(f"The source could not be asked the cases: {error}")
        return {}
    return CaseSet.model_validate_json(file.read_bytes()).source_answers


def encoder_steps(source: Checkpoint, run: Run) -> EncoderSteps | None:
    """Returns an encoder's prompts and dense layers, or None if it needs only pooling."""
    task = source.info.task_config
    if not task.is_encoder or not (
        task.has_dense or task.pooling == "last" or may_have_steps(source.folder)
    ):
        return None

    def write(path: Path) -> None:
        read = run.job(jobs.sentence_model.read_steps, "sentence-transformers", paths=source.paths)
        steps = read(source.spec(run))
        path.write_bytes(steps.model_dump_json().encode())

    file = cached_result("steps.json", source, run, source.fingerprint, write)
    return EncoderSteps.model_validate_json(file.read_bytes())
