"""Makes the report of an artifact that is on disk."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from modelkiln.common.wording import truncated_list
from modelkiln.reports.report import ArtifactReport
from modelkiln.repository.artifact import Artifact, readable
from modelkiln.repository.consumers import ROOT_CONFIGS, SET_ASIDE, consumers_of, left_out_lines
from modelkiln.repository.consumers.ownership import plain_name_holders
from modelkiln.repository.replacing import Deleted
from modelkiln.repository.store import Repository
from modelkiln.repository.transaction import abandoned
from modelkiln.repository.versions import Placed
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.digest import is_model_file
from modelkiln_serve.model.layout import is_artifact, served_name_at, waiting_folder
from modelkiln_serve.model.manifest import DAMAGE_REMEDY, GateResult, Manifest, NewerFormatError


def describe(artifact: Artifact) -> ArtifactReport:
    """Makes the artifact's report, with the commands that serve it."""
    manifest, repository = artifact.manifest, Repository.holding(artifact)
    report = ArtifactReport.of(manifest, artifact.folder)
    report.lines += left_out_lines(manifest)
    if repository:
        waiting = waiting_folder(repository.root, manifest.location)
        report.waiting = waiting == artifact.folder.resolve()
    report.lines += describe_waiting(artifact)
    if manifest.verified and not report.waiting:
        served = repository.root if repository else artifact.folder
        report.commands = {"modelkiln": shlex.join(["modelkiln", "serve", str(served)])}
        report.names = served_names(artifact)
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


def served_names(artifact: Artifact) -> dict[str, list[str]]:
    """Gives a proven artifact's names in each server.

    The bundled server gives the plain name to one variant of all, and any other server to one of
    those that it can run.
    """
    manifest = artifact.manifest
    if not Repository.holding(artifact):
        return {"modelkiln": [manifest.served_name, manifest.name]}
    beside = readable(filter(is_artifact, artifact.folder.resolve().parent.iterdir()))
    variants = [
        a.manifest for a in beside if a.manifest.verified and a.manifest.name == manifest.name
    ]

    def holds_plain_name(rivals: Iterable[Manifest]) -> bool:
        return manifest.served_name in plain_name_holders(rivals)

    names = {"modelkiln": [manifest.served_name, *[manifest.name] * holds_plain_name(variants)]}
    for consumer in consumers_of(manifest):
        is_holder = holds_plain_name(m for m in variants if consumer in consumers_of(m))
        names[consumer.title(manifest)] = consumer.names(manifest, is_holder)
    return names


def describe_waiting(artifact: Artifact) -> list[str]:
    """Says so if this artifact waits aside, or another version waits behind it."""
    if not (repository := Repository.holding(artifact)):
        return []
    if not is_artifact(waiting := waiting_folder(repository.root, artifact.manifest.location)):
        return []
    which = "It" if waiting == artifact.folder.resolve() else "Another version"
    smoke = shlex.join(["modelkiln", "smoke", str(repository.root)])
    return [f"{which} waits aside, and takes over from the proven one once `{smoke}` passes"]


def describe_placed(placed: Placed) -> ArtifactReport:
    """Describes an artifact that was just stored, with the versions that it replaced or deleted."""
    report = describe(placed)
    report.replaced, report.deleted = [placed.replaced] if placed.replaced else [], placed.deleted
    report.lines += placed.saved_edits_in_words()
    return report


def describe_deletions(location: str, deleted: list[Deleted], line: str) -> ArtifactReport:
    """Describes a variant by its name alone, since none of its manifests need be left."""
    name, _, variant = (served := served_name_at(location)).rpartition(":")
    return ArtifactReport(
        name=name, variant=variant, served_name=served, path=None, deleted=deleted, lines=[line]
    )


def describe_folder(folder: Path) -> ArtifactReport:
    """Describes the artifact in a folder, even if it is damaged.

    Damage that shows without reading the weights stands as a failed `layout` gate.
    """
    try:
        artifact = Artifact.open(folder)
    except NewerFormatError:
        raise
    except GateError as error:
        return ArtifactReport.of_damaged(folder, "layout", error)
    cut_files = artifact.manifest.cut_files(folder).items()
    if not (cut := [damage for path, damage in cut_files if is_model_file(path)]):
        return describe(artifact)
    message = f"{truncated_list(cut)}; {DAMAGE_REMEDY}"
    gates = [GateResult(gate="layout", status="failed", message=message)]
    damaged = {"gates": gates, "verified": False}
    return ArtifactReport.of(artifact.manifest, folder).model_copy(update=damaged)


def describe_abandoned(root: Path) -> list[str]:
    """Names each folder that an unfinished change left in the repository."""
    return [
        f"{folder} is left from a change that could not be finished. Check `list --versions`, "
        "run `modelkiln repair`, and delete that folder"
        for folder in abandoned(root)
    ]
