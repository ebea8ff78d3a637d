"""`deploy` writes Kubernetes manifests for one published artifact."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from modelkiln.commands import StrPath
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.base import is_variant
from modelkiln.destinations.signing import Verifier
from modelkiln.kubernetes.manifests import KEY_ENTRY, documents, names_of
from modelkiln.kubernetes.options import DeployOptions
from modelkiln.kubernetes.pinning import pin
from modelkiln.kubernetes.resources import cpus_of, device_notes
from modelkiln.kubernetes.servers import SERVERS
from modelkiln.kubernetes.writing import to_yaml
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact, readable
from modelkiln.repository.store import find_artifact_folders
from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError


class DeployReport(Report):
    manifests: list[dict[str, Any]] = []  # noqa: RUF012  (pydantic copies it)
    yaml: str = ""
    """The manifests as the command prints them."""


def deploy(
    path: StrPath,
    *,
    image: str,
    source: str,
    variant: str | None = None,
    public_key: StrPath | None = None,
    progress: Progress = SILENT,
    **choices: Any,
) -> DeployReport:
    """Makes the Kubernetes manifests that pull, verify and serve one artifact. Changes nothing.

    `source` is `--from`, and `choices` are the command's other options.
    """
    options, artifact = _options(image=image, **choices), _only_artifact(Path(path), variant)
    manifest = artifact.manifest
    server = SERVERS[options.server](manifest, options, cpus_of(manifest, options))
    with progress.stage("Checking the files against the gate results"):
        artifact.require_proven()
    key = None if public_key is None else _key_that_signed(artifact, Path(public_key))
    address, unchecked = pin(artifact, source, options.plain_http)
    made = documents(manifest, options, server, address, key)

    namespace = f" --namespace {options.namespace}" if options.namespace else ""
    secret = f"{names_of(manifest, options)[1]}{namespace} --from-literal={KEY_ENTRY}=KEY"
    comments = ["Written by modelkiln. Before you apply it, make the API key's Secret:"]
    comments += [f"  kubectl create secret generic {secret}", *server.notes]
    notes = device_notes(manifest, options)
    if options.host.is_loopback:
        notes.append(f"Neither the probes nor the Service can reach --host {options.host}.")
    if unchecked:
        notes.append(f"Whether its source holds the artifact was not checked: {unchecked}")
    for note in notes:
        progress.note(note)
    text = to_yaml(made, comments + notes)
    artifacts = [ArtifactReport.of(manifest, artifact.folder)]
    return DeployReport(
        artifacts=artifacts, manifests=made, yaml=text, brief=True, lines=text.splitlines()
    )


def _options(**given: Any) -> DeployOptions:
    try:
        return DeployOptions(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = f"--{first['loc'][0]}".replace("_", "-")
        fault = first["msg"].removeprefix("Value error, ")
        if first["type"] == "string_pattern_mismatch":
            fault = f"it must be {DeployOptions.model_fields[str(first['loc'][0])].description}"
        raise InputError(f"{flag} {first['input']!r}: {fault}") from error


def _key_that_signed(artifact: Artifact, file: Path) -> str:
    Verifier(file).verify(artifact.folder, artifact.manifest.served_name)
    # A file with both halves verifies too, and its whole text goes into a ConfigMap.
    if "PRIVATE KEY" in (text := read_text(file)):
        raise InputError(f"{file} holds a private key too; give a file with only the public one")
    return text


def _only_artifact(path: Path, variant: str | None) -> Artifact:
    folders = find_artifact_folders(path)
    artifacts = [Artifact.open(folders[0])] if len(folders) == 1 else list(readable(folders))
    chosen = [artifact for artifact in artifacts if is_variant(artifact.manifest, variant)]
    if not artifacts:
        raise InputError(f"{path} is no repository or artifact folder that `modelkiln export` made")
    if len(chosen) != 1:
        names = ", ".join(artifact.manifest.served_name for artifact in chosen or artifacts)
        fault = "several artifacts" if chosen else f"no variant {variant!r}"
        raise InputError(f"{path} has {fault}; pick one of {names} with --variant")
    return chosen[0]
