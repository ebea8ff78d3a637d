"""Makes each target's model files, as a cached stage."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from modelkiln.flow.plan import Plan
from modelkiln.flow.quantize import Quantizing
from modelkiln.flow.solving import run_solver
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import Build, Converted
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.stages.cache import key_of
from modelkiln.stages.cache.entries import listed_digests
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import InputError, KilnError
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.manifest import ContextLimit, Quantization

Figures = dict[str, dict[str, Any]]
_FILES, _WORK, _RECORD, _IMATRIX = "files", "work", "record.json", "imatrix.gguf"
# They name an artifact or judge it, and change none of its weights.
_LATER_KEYS = {"serve", "gates", "variant", "default", "save_imatrix"}


class BuildRecord(BaseModel):
    entrypoint: str
    tools: dict[str, str]
    quantization: Quantization
    notices: list[str]
    context_limit: ContextLimit | None


@dataclass(frozen=True)
class Weights:
    folder: Path
    record: BuildRecord
    reused: list[str]
    measured: Figures
    """By device, the figures of `quality`, if making these files has just measured them."""

    @property
    def model_path(self) -> Path:
        return engine_path(self.folder / _FILES, self.record.entrypoint)

    @property
    def digests(self) -> dict[str, str]:
        listed = listed_digests(self.folder).items()
        return {p.partition("/")[2]: digest for p, digest in listed if p.startswith(f"{_FILES}/")}

    def copy_to(self, artifact: Path) -> None:
        """Copies, since a change to a link would reach other artifacts."""
        shutil.copytree(self.folder / _FILES, artifact, copy_function=shutil.copyfile)


@dataclass(frozen=True)
class WeightMaker:
    """Makes the weights of a plan's targets, each in its turn.

    The first target that may need the solver takes with it the later ones that calibrate alike.
    Their files wait in the cache's `unfinished` folders.
    """

    plan: Plan
    source: Checkpoint
    run: Run
    convert: Callable[[Target], Converted]
    """Gives a target's conversion. It is called only if the weights are not cached."""
    is_sound: Callable[[Target], bool]
    """Tells whether a target's conversion passes its gate."""
    _begun: dict[str, Quantizing] = field(default_factory=dict)
    """By the key of their weights."""

    def weights(self, target: Target) -> Weights:
        inputs, result = self._inputs(target), None
        if not (folder := self.run.lookup("weights", inputs)):
            # Looking an entry up takes its lock, so that comes before this entry's is held.
            later = self.plan.solved_with(target)
            later = later[later.index(target) + 1 :]
            partners = [t for t in later if not self.run.lookup("weights", self._inputs(t))]
            fill = partial(self._fill, target, partners)
            folder, _, result = self.run.stage("weights", inputs, fill)
        if target.save_imatrix:
            shutil.copyfile(folder / _IMATRIX, target.save_imatrix)
        record = BuildRecord.model_validate_json((folder / _RECORD).read_bytes())
        return Weights(folder, record, *result or (["weights"], {}))

    def _inputs(self, target: Target) -> object:
        backend, method = BACKENDS[target.format], self.plan.method(target)
        settings = target.model_dump(exclude=_LATER_KEYS), bool(target.save_imatrix), asdict(method)
        # These decide whether the stock file counts as close to the source.
        judged_by = (target.gates.text, target.gates.max_kl) if method.solver == "if_far" else None
        tools = backend.converter_identity()
        device = self.plan.compute.device if method.tokens else None
        return self.source.identity, self.plan.name, settings, judged_by, tools, device

    def _key(self, target: Target) -> str:
        return key_of(self._inputs(target), "weights")

    def _begin(self, target: Target, scratch: Path, others: list[Quantizing]) -> Quantizing:
        """Brings a target as far as the solver, unless it is there already."""
        if (key := self._key(target)) not in self._begun:
            converted, method = self.convert(target), self.plan.method(target)
            place = scratch if method.solver == "never" else self.run.unfinished.folder(key)
            build = Build(self.source, target, self.plan.name, place / _FILES, scratch, self.run)
            step = Quantizing(self.plan, build, method, place / _WORK)
            step.begin(converted.folder, others)
            self._begun[key] = step
        return self._begun[key]

    def _solve(self, target: Target, partners: list[Target], scratch: Path) -> None:
        """Begins the targets. If `target` needs the solver, one pass serves all that do.

        The widest go first, since a far stock file spares the narrower ones theirs.
        """
        steps: dict[str, Quantizing] = {}
        for each in sorted([target, *partners], key=self.plan.artifact_bytes, reverse=True):
            # A partner's error is raised again in its own turn.
            with nullcontext() if each is target else suppress(KilnError):
                if each is target or self.is_sound(each):
                    steps[self._key(each)] = self._begin(each, scratch, list(steps.values()))
        if not steps[self._key(target)].needs_solver:
            return
        unsolved = {key: step for key, step in steps.items() if step.needs_solver}
        run_solver(list(unsolved.values()))
        for key, step in unsolved.items():
            if not step.confirm():
                self._begun.pop(key).forget()

    def _solved_step(self, target: Target, partners: list[Target], scratch: Path) -> Quantizing:
        """Solves a target with its partners, and then alone if that pass did not stand."""
        for others in (partners, []):
            if not (step := self._begun.get(self._key(target))) or step.needs_solver:
                self._solve(target, others, scratch)
        return self._begun.pop(self._key(target))

    def _fill(
        self, target: Target, partners: list[Target], entry: Path
    ) -> tuple[list[str], Figures]:
        backend, source, converted = BACKENDS[target.format], self.source, self.convert(target)
        with (
            tempfile.TemporaryDirectory(dir=self.run.folder) as scratch,
            blaming_input(InputError, f"cannot convert {source.origin.label}: "),
        ):
            step = self._solved_step(target, partners, Path(scratch))
            build, quantization = step.build, step.finish()
            entrypoint = backend.finish(build, step.files)
            path = engine_path(build.folder, entrypoint)
            limit = backend.context_limit(source.info, path, self.run)
            step.forget()
            shutil.rmtree(step.work)
            shutil.move(build.folder, entry / _FILES)
        if target.save_imatrix and step.files.importance:
            shutil.copyfile(step.files.importance, entry / _IMATRIX)
        if target.effort == "best" and not source.info.is_decoder:
            step.notices.append("the stock quantizer did every tensor: `best` takes decoders only")
        record = BuildRecord(
            entrypoint=entrypoint,
            tools=backend.tools(build),
            quantization=quantization,
            notices=step.notices,
            context_limit=limit,
        )
        (entry / _RECORD).write_bytes(record.model_dump_json().encode())
        return converted.reused, step.measured
