"""The report of an artifact that is on disk."""

import shlex
from pathlib import Path

from modelkiln.common.wording import truncated_list
from modelkiln.reports.report import ArtifactReport
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import ROOT_CONFIGS, SET_ASIDE, consumers_of, left_out_lines
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.manifest import DAMAGE_REMEDY, GateResult, NewerFormatError


def describe(artifact: Artifact) -> ArtifactReport:
    """The artifact's report, with the commands that serve it."""
    manifest, repository = artifact.manifest, Repository.holding(artifact)
    report = ArtifactReport.of(manifest, artifact.folder)
    report.lines += left_out_lines(manifest)
    if manifest.verified:
        served = repository.root if repository else artifact.folder
        report.commands = {"modelkiln": shlex.join(["modelkiln", "serve", str(served)])}
        if repository:
            report.commands |= {
                consumer.title(manifest): consumer.repository_command(manifest, served)
                for consumer in consumers_of(manifest)
            }
    for name in (config + SET_ASIDE for config in ROOT_CONFIGS):
        if repository and (repository.root / name).is_file():
            report.lines.append(
                f"{name.removesuffix(SET_ASIDE)} was damaged and is written anew. Copy any "
                f"entries of your own from {name}, then delete that"
            )
    return report


def describe_folder(folder: Path) -> ArtifactReport:
    """Damage that shows without reading the weights stands as a failed `layout` gate."""
    try:
        artifact = Artifact.open(folder)
    except NewerFormatError:
        raise
    except GateError as error:
        return ArtifactReport.of_damaged(folder, "layout", error)
    if not (cut := artifact.manifest.cut_files(folder)):
        return describe(artifact)
    message = f"{truncated_list(list(cut.values()))}; {DAMAGE_REMEDY}"
    gates = [GateResult(gate="layout", status="failed", message=message)]
    damaged = {"gates": gates, "verified": False}
    return ArtifactReport.of(artifact.manifest, folder).model_copy(update=damaged)
