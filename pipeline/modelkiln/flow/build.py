"""From a source to a target's model files, and to what the gates will compare them with."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import IMATRIX_FILE, Build
from modelkiln.gates.context import SourceOutputs
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.stages import compute_reference, scores_for
from modelkiln.stages.cache.entries import listed_digests
from modelkiln.stages.cache.pruning import make_room
from modelkiln.stages.children import JobError
from modelkiln.stages.run import Run, Stage
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import InputError

_FILES, _RECORD = "files", "record.json"
# They name an artifact or judge it, and change none of its weights.
_LATER_KEYS = {"serve", "gates", "variant", "default", "save_imatrix"}


class BuildRecord(BaseModel):
    entrypoint: str
    tools: dict[str, str]
    notices: list[str]


@dataclass(frozen=True)
class Built:
    entry: Path
    record: BuildRecord
    reused: list[str]
    source: SourceOutputs

    def copy_to(self, folder: Path) -> dict[str, str]:
        """Gives their digests. Copies, since a change to a link would reach other artifacts."""
        listed = listed_digests(self.entry).items()
        own = {p.partition("/")[2]: digest for p, digest in listed if p.startswith(f"{_FILES}/")}
        for name in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.entry / _FILES / name, folder / name)
        return own


def build(plan: Plan, source: Checkpoint, target: Target, run: Run) -> Built:
    # A broken source must not wait for minutes of calibration to end.
    at_once = plan.overlaps_stages and target.effort == "fast"
    # Threads that share a core spend their time waiting for one another.
    threads = max(1, usable_cores() // 2) if at_once else None
    score = partial(scores_for, source, target.gates, run, threads)

    def score_and_convert() -> tuple[Path | None, Stage[list[str]]]:
        return run.run_in_parallel(score, partial(_weights, plan, source, target, run), at_once)

    check = partial(compute_reference, source, run, threads)
    reference, made = run.run_in_parallel(check, score_and_convert, at_once)
    scores, stage = made
    if target.save_imatrix:
        shutil.copyfile(stage.folder / IMATRIX_FILE, target.save_imatrix)
    record = BuildRecord.model_validate_json((stage.folder / _RECORD).read_bytes())
    reused = ["weights"] if stage.hit else stage.result or []
    return Built(stage.folder, record, reused, SourceOutputs(reference, scores, source.notices))


def _weights(plan: Plan, source: Checkpoint, target: Target, run: Run) -> Stage[list[str]]:
    backend = BACKENDS[target.format]

    def fill(entry: Path) -> list[str]:
        make_room(plan.cache_bytes([target]) + plan.artifact_bytes(target))
        (folder := entry / _FILES).mkdir()
        with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
            request = Build(source, target, plan.name, folder, Path(scratch), entry, run)
            try:
                converted = backend.convert(request)
                entrypoint, notices = backend.quantize(request, converted.folder)
            except JobError as error:
                raise InputError(f"cannot convert {source.origin.label}: {error}") from error
        if target.effort == "best" and not source.info.is_text_decoder:
            notices.append("the stock quantizer did every tensor: `best` takes text decoders only")
        record = BuildRecord(entrypoint=entrypoint, tools=backend.tools(request), notices=notices)
        (entry / _RECORD).write_bytes(record.model_dump_json().encode())
        return converted.reused

    settings = target.model_dump(exclude=_LATER_KEYS), bool(target.save_imatrix)
    inputs = source.identity, plan.name, settings, backend.converter_identity()
    return run.stage("weights", inputs, fill)
