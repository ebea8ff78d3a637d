"""`config` checks that the configs parse, name the model as clients will, and find its files."""

from pathlib import Path

from modelkiln.common.findings import Findings, NotApplicableError
from modelkiln.gates.context import GateContext
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.consumers import consumers_of, is_listed, left_out_lines
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.configs.repository import REPAIR_REMEDY, configured_entries
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.model.split import WHOLE, Split


def check(ctx: GateContext, findings: Findings) -> None:
    subject = ctx.subject
    if artifact := subject.artifact:
        for consumer in consumers_of(artifact.manifest):
            consumer.check_artifact_files(artifact.folder, artifact.manifest, findings)
        findings.summary = "its own serving config parses and points at its files"
        names = subject.names
        if subject.root:
            names = _check_listing(artifact, subject.root, subject.on_trial, findings)
    elif subject.entry:
        names = _check_foreign(subject.entry, subject.root, findings)
    else:
        raise NotApplicableError("a bare model has no serving config")
    if ctx.client_name and ctx.client_name not in names:
        findings.fail(
            f"clients will ask for {ctx.client_name!r}, and the config names it "
            f"{' and '.join(map(repr, names))}, so they would get 404"
        )


def _check_listing(artifact: Artifact, root: Path, on_trial: bool, findings: Findings) -> list[str]:
    """Checks the artifact's entries in its repository's configs, and returns their names."""
    manifest, entries = artifact.manifest, configured_entries(root, artifact.manifest.format)
    own = [entry for entry in entries if entry.path.resolve() == artifact.model_path.resolve()]
    names = [name for entry in own for name in entry.names]
    if not on_trial and not manifest.verified:
        if own:
            findings.fail(
                f"it is not proven, yet the repository's configs serve it; {REPAIR_REMEDY}"
            )
        return names
    if not is_listed(manifest):
        findings.summary = ". ".join(
            ["only the bundled server serves it", *left_out_lines(manifest)]
        )
        if own:
            findings.fail(f"the repository's configs list it, yet {findings.summary}")
        return [manifest.served_name, manifest.name]
    named = [entry for entry in own if {manifest.served_name, manifest.name} & set(entry.names)]
    if not named:
        listed = f"list it as {', '.join(names)}" if names else "do not list it"
        findings.fail(
            f"the repository's configs {listed}, so a request for {manifest.served_name} would "
            f"get 404; {REPAIR_REMEDY}"
        )
    for entry in named:
        if entry.fault:
            findings.fail(entry.fault)
        rivals = (e for e in entries if e is not entry and e.format == entry.format)
        if twice := {name for rival in rivals for name in rival.names} & set(entry.names):
            findings.fail(f"more than one entry is named {min(twice)}")
        if manifest.projector and not entry.projector:
            findings.fail("the config names no projector, so the model could not see")
        if entry.pooling != manifest.serving.pooling:
            findings.fail(f"the config pools by {entry.pooling}, not by {manifest.serving.pooling}")
        for key, value in entry.limits.items():
            if value != (proven := getattr(manifest.serving, key)):
                findings.fail(f"the config gives each request {key} {value}, not {proven}")
        _check_split(entry.split or WHOLE, manifest.serving, findings)
    # The message names no model: it is published, and the plain name's holder varies by repository.
    findings.summary = "the configs parse back, list it, and give it the proven settings"
    return names


def _check_split(split: Split, proven: Serving, findings: Findings) -> None:
    for key, value in split._asdict().items():
        if value != (wanted := getattr(proven, key)):
            given, wanted = ("all" if number is None else number for number in (value, wanted))
            # Experts that a user moves by hand only free the GPU, and a repair keeps that line.
            report = findings.warn if wanted == 0 else findings.fail
            report(f"the config has {key} {given}, and it was proven with {wanted}")


def _check_foreign(entry: ConfigEntry, root: Path | None, findings: Findings) -> list[str]:
    """Checks the config entry of another tool's model, and returns its names."""
    if entry.fault:
        findings.fail(entry.fault)
    folders = [part.lower() for part in entry.path.resolve().parts[-3:]]
    plain = {name.lower().partition(":")[0].rpartition("/")[2] for name in entry.names}
    if root and entry.path.is_dir() and plain.isdisjoint(folders):
        findings.warn(
            f"the config names it {entry.names[0]!r}, unlike its folder: clients that send any "
            "other name get 404 (check theirs with --name)"
        )
    findings.summary = f"the config parses and serves it as {' and '.join(entry.names)}"
    return entry.names
