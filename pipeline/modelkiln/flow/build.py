"""The stage from a source to a target's model files, which runs only if the cache lacks them."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import IMATRIX_FILE, Build
from modelkiln.recipe.model import Target
from modelkiln.stages.cache.entries import listed_digests
from modelkiln.stages.cache.pruning import make_room
from modelkiln.stages.children import JobError
from modelkiln.stages.run import Run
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

    def copy_to(self, folder: Path) -> dict[str, str]:
        """Gives their digests. Copies, since a change to a link would reach other artifacts."""
        listed = listed_digests(self.entry).items()
        own = {p.partition("/")[2]: digest for p, digest in listed if p.startswith(f"{_FILES}/")}
        for name in own:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.entry / _FILES / name, folder / name)
        return own


def build_target(plan: Plan, target: Target, run: Run) -> Built:
    backend, reused = BACKENDS[target.format], ["weights"]

    def fill(entry: Path) -> None:
        reused.clear()
        make_room(plan.cache_bytes([target]) + plan.artifact_bytes(target))
        (folder := entry / _FILES).mkdir()
        with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
            places = folder, Path(scratch), entry
            build = Build(plan.source, plan.info, target, plan.name, *places, run, reused)
            try:
                entrypoint = backend.build(build)
            except JobError as error:
                raise InputError(f"cannot convert {plan.source.origin.label}: {error}") from error
        record = BuildRecord(
            entrypoint=entrypoint, tools=backend.tools(build), notices=build.notices
        )
        (entry / _RECORD).write_bytes(record.model_dump_json().encode())

    settings = target.model_dump(exclude=_LATER_KEYS), bool(target.save_imatrix)
    inputs = plan.source.identity, plan.name, settings, backend.converter_identity()
    entry = run.stage("weights", inputs, fill)
    if target.save_imatrix:
        shutil.copyfile(entry / IMATRIX_FILE, target.save_imatrix)
    return Built(entry, BuildRecord.model_validate_json((entry / _RECORD).read_bytes()), reused)
