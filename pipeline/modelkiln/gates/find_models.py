"""Finds what a path holds, for `validate` and `smoke`: our artifacts, and other tools' models."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelkiln.common.devices import real_device
from modelkiln.formats import BACKENDS
from modelkiln.gates.context import GateContext, SourceOutputs
from modelkiln.gates.subject import Subject
from modelkiln.recipe.errors import validated
from modelkiln.recipe.keys import AUTO, GateOptions
from modelkiln.recipe.loading import set_value
from modelkiln.recipe.recorded import UNRECORDED_GATE_KEYS
from modelkiln.reports.report import ArtifactReport
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import Repository, find_artifact_folders
from modelkiln.source.reference import Reference
from modelkiln.stages.run import Run
from modelkiln_serve.catalog import find_entries
from modelkiln_serve.common.errors import GateError, InputError, KilnError
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.configs.ovms import CONFIG_FILE, GRAPH_FILE
from modelkiln_serve.configs.repository import configured_entries, has_configs
from modelkiln_serve.model.files import recognise
from modelkiln_serve.model.manifest import MANIFEST_FILE, REFERENCE_FILE, GateResult
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.split import why_no_split

# The `gates` keys that are read from a manifest. None of them names a file or a command.
_RECORDED_GATE_KEYS = GateOptions.model_fields.keys() - UNRECORDED_GATE_KEYS


FoundModels = list[GateContext | ArtifactReport]
"""The models at a path. A failed report stands in for one that is too damaged to open."""


@dataclass(frozen=True)
class CheckOptions:
    """The options of `validate` or `smoke`, apart from the path."""

    name: str | None = None
    device: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The values given with `--set`, by `gates.KEY` or `serve.KEY`."""

    def __post_init__(self) -> None:
        for key in self.settings:
            if key.partition(".")[0] not in ("gates", "serve") or "." not in key:
                raise InputError(f"--set {key}: here a key starts with `gates.` or `serve.`")
        self.gates({})
        self.serve({})

    def _under(self, section: str) -> dict[str, Any]:
        pairs = ((key.partition("."), set_value(key, text)) for key, text in self.settings.items())
        return {key: value for (first, _, key), value in pairs if first == section}

    @property
    def gate_keys(self) -> set[str]:
        return set(self._under("gates"))

    def gates(self, recorded: Mapping[str, Any]) -> GateOptions:
        """Returns a manifest's `gates` keys, overridden by those of `--set`."""
        known = {key: value for key, value in recorded.items() if key in _RECORDED_GATE_KEYS}
        return validated(GateOptions, known | self._under("gates"))

    def serve(self, recorded: Mapping[str, Any]) -> ServeOptions:
        """Returns a manifest's or a config's `serve` keys, overridden by those of `--set`."""
        known = {key: value for key, value in recorded.items() if key in ServeOptions.model_fields}
        return validated(ServeOptions, known | self._under("serve"))


def find_models(path: Path, asked: CheckOptions, run: Run) -> FoundModels:
    """Makes a context for each model at a path: our own artifacts first, then foreign models."""
    folders = find_artifact_folders(path)
    found = [_own_model(folder, asked, run) for folder in folders]
    if not folders or has_configs(path):
        found += _foreign_models(path, folders, asked, run)
    for model in (item.subject for item in found if isinstance(item, GateContext)):
        if refusal := why_no_split(model.format, model.device, asked.serve({})):
            raise InputError(f"serve.{refusal[0]} cannot be set for {model.names[0]}: {refusal[1]}")
    if not found:
        raise InputError(f"{path} holds no model")
    if asked.name:
        # A name selects the model that has it. If none has it, the `config` gate reports that.
        named = [s for s in found if isinstance(s, GateContext) and asked.name in s.subject.names]
        return list(named) or found
    return found


def report_on(subject: Subject, gates: list[GateResult]) -> ArtifactReport:
    """Makes a model's report, with these results in the place of any recorded ones."""
    if subject.artifact:
        report = ArtifactReport.of(subject.artifact.manifest, subject.artifact.folder)
        intact = all(gate.status != "failed" for gate in gates)
        return report.model_copy(update={"gates": gates, "verified": report.verified and intact})
    name, path = subject.names[0], subject.path
    report = ArtifactReport(name=name, variant="", served_name=name, path=path.absolute())
    report.gates, report.format, report.device = gates, subject.format, subject.device
    try:
        report.quant = report.variant = next(iter(subject.quants), "")
        report.tensors = len(subject.inspector.inventory(path))
        files = path.iterdir() if path.is_dir() else [path]
        report.bytes = sum(file.stat().st_size for file in files if file.is_file())
    except (KilnError, OSError):
        pass  # The gates have named the damage.
    return report


def _own_model(folder: Path, asked: CheckOptions, run: Run) -> GateContext | ArtifactReport:
    damaged = GateError(f"{folder / MANIFEST_FILE} is damaged in its quant or recipe")
    try:
        artifact = Artifact.open(folder)
        manifest, recipe = artifact.manifest, artifact.recipe
        if manifest.quant not in (AUTO, *BACKENDS[manifest.format].quants):
            raise damaged
        options, serve = asked.gates(recipe.gates), asked.serve(recipe.serve)
    except ValidationError:
        return ArtifactReport.of_damaged(folder, "layout", damaged)
    except (GateError, InputError) as error:
        return ArtifactReport.of_damaged(folder, "layout", error)
    if repository := Repository.holding(artifact):
        repository.recover()
    source = None
    with suppress(GateError):  # The layout gate reports the file.
        source = SourceOutputs(Reference.read(folder / REFERENCE_FILE))
    device = real_device(manifest.format, manifest.device)
    root = repository.root if repository else None
    subject = Subject.of_artifact(artifact, device, serve, root, on_trial=False)
    return GateContext(run, subject, options, asked.gate_keys, asked.name, source)


def _foreign_models(
    path: Path, own_folders: list[Path], asked: CheckOptions, run: Run
) -> Iterator[GateContext | ArtifactReport]:
    configured = has_configs(path) or (
        (path / CONFIG_FILE).is_file()
        and any(path.glob(f"**/{GRAPH_FILE}"))
        and not recognise(path)
    )
    try:
        entries = configured_entries(path) if configured else find_entries(path)
    except InputError as error:
        if not configured:
            raise
        yield ArtifactReport.of_damaged(path, "config", error)
        return
    own = {folder.resolve() for folder in own_folders}
    for entry in entries:
        if own.isdisjoint((entry.path.resolve(), entry.path.resolve().parent)) or entry.fault:
            yield _foreign_model(entry, path if configured else None, asked, run)


def _foreign_model(
    entry: ConfigEntry, root: Path | None, asked: CheckOptions, run: Run
) -> GateContext:
    device = real_device(entry.format, (asked.device or entry.device or "CPU").upper())
    serve = asked.serve(entry.limits if "context" in entry.limits else {})
    subject = Subject.of_foreign(entry, device, serve, root)
    return GateContext(run, subject, asked.gates({}), asked.gate_keys, asked.name if root else None)
