"""How often `behaviour` fails a file over other sets of questions than its own.

A source and each of its files answer one pool of model-written questions: the gate's 32, and 96
more. The gate's rule then judges seeded sets of 32, drawn from that pool with replacement. A
healthy file should pass them all, and a stock 4-bit file of a small model should fail most.
"""

import argparse
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import modelkiln
from benchmarks.export.checkpoints import MODEL
from modelkiln.common.findings import Findings
from modelkiln.gates import behaviour
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models
from modelkiln.recipe.keys import GateOptions
from modelkiln.recipe.loading import load_recipe
from modelkiln.repository.figures import REPLY_FAULTS
from modelkiln.source import jobs
from modelkiln.source.fetch import fetch_source
from modelkiln.source.replies import Question, SourceReplies, built_in_questions
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import runnable
from modelkiln.stages.cache import cache_dir
from modelkiln.stages.cache.keys import digest_of
from modelkiln.stages.run import Run, start_run

MODELS = (MODEL, "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-360M-Instruct")
_HERE, _WORK = Path(__file__).parent, cache_dir() / "benchmarks" / "false-alarms"
_AT_ONCE = 32
_OWN = built_in_questions()
_POOL = [
    *_OWN,
    *map(Question.model_validate_json, (_HERE / "short-questions.jsonl").read_bytes().splitlines()),
    *(Question(language="en", text=t) for t in (_HERE / "questions.txt").read_text().splitlines()),
]


def exported() -> Iterator[Path]:
    """Makes Q8_0 and the default files of each model, and the first one's stock 4-bit files."""
    wanted = [(model, quant, "auto") for model in MODELS for quant in ("Q8_0", "int4", "Q4_K_M")]
    for model, quant, effort in [*wanted, (MODEL, "Q4_0", "fast"), (MODEL, "int4", "fast")]:
        if not (folder := _WORK / effort / model / quant).exists():
            options = {"out": _WORK / effort, "settings": {"gates.skip": ["behaviour", "tasks"]}}
            modelkiln.export(model, quant=quant, effort=effort, **options)
        yield folder


def kept(author: str, ask: Callable[[], SourceReplies]) -> SourceReplies:
    """Keeps replies whatever the code, so that another rule is judged on the same ones."""
    file = _WORK / f"{digest_of(['replies', [author, [q.text for q in _POOL]]])}.json"
    if not file.exists():
        _WORK.mkdir(parents=True, exist_ok=True)
        file.write_bytes(ask().model_dump_json().encode())
    return SourceReplies.model_validate_json(file.read_bytes())


def ask_source(model: str, run: Run) -> SourceReplies:
    """The source decodes at any size here, since a Q8_0 file cannot be its own reference."""
    with open_source(load_recipe(model), run) as opened:
        source = runnable(fetch_source(opened, run), run)
        answer = run.job(jobs.generate.answer, "asking the source", paths=source.paths)
        return answer(replace(source.spec(run), can_decode=True), None, _POOL).replies


def ask_artifact(ctx: GateContext, source: SourceReplies) -> SourceReplies:
    settings = f"parallel={_AT_ONCE}", "context=256", "prompt_cache=shared"
    replies = behaviour.ask_all(ctx, source.questions, source.max_tokens, *settings)
    return source.model_copy(update={"replies": replies})


def fails(source: SourceReplies, served: SourceReplies, rows: list[int]) -> bool:
    chosen = {key: [getattr(source, key)[r] for r in rows] for key in ("questions", "replies")}
    replies, findings = [served.replies[row] for row in rows], Findings()
    some = source.model_copy(update=chosen)
    behaviour.judge(some, replies, source.max_tokens, GateOptions(), "", findings)
    return bool(findings.problems)


def cells(source: SourceReplies, served: SourceReplies, draws: int) -> list[str]:
    rows, size, chance = list(range(len(source.questions))), len(_OWN), random.Random(0)
    exchanges = list(map(behaviour.Exchange, source.questions, served.replies, source.replies))
    tallies = (behaviour.tally(kind, exchanges) for kind in REPLY_FAULTS)
    apart = [fails(source, served, rows[start : start + size]) for start in rows[::size]]
    drawn = sum(fails(source, served, chance.choices(rows, k=size)) for _ in range(draws))
    return [
        *(f"{t.only_ours + t.both} / {t.only_theirs + t.both}" for t in tallies),
        "fails" if apart[0] else "passes",
        f"{sum(apart[1:])} of {len(apart) - 1}",
        f"{drawn / draws:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.false_alarms", description=__doc__)
    parser.add_argument("artifacts", nargs="*", type=Path, help="of Hub models; default: export")
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()

    headings = ["Model", "File", *REPLY_FAULTS, "Own set", "Other sets failed", "Draws failed"]
    print(f"Each fault: the file's replies / the source's, of {len(_POOL)}.\n")
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    with start_run(modelkiln.Progress()) as run:
        for folder in options.artifacts or exported():
            (ctx,) = find_models(folder, CheckOptions(), run)
            manifest, model = ctx.subject.manifest, ctx.subject.manifest.source.model
            source = kept(model, partial(ask_source, model, run))
            served = kept(manifest.digest, partial(ask_artifact, ctx, source))
            file = f"{manifest.quant}, {manifest.quantization.method}"
            row = [model, file, *cells(source, served, options.draws)]
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
