"""Adds a newly exported artifact to a repository, unless an equal one is there."""

from typing import Any

from modelkiln.repository.artifact import CARD_FILE, Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln.repository.versions import Placed
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.model.manifest import Manifest

# These figures depend on the machine's load, and on which requests and drafts shared a step.
_VARYING_FIGURES = {
    *("tokens_per_second", "prefill_tokens_per_second", "batch_tokens_per_second"),
    *("under_load", "batched_steps", "answers", "repeats_identical", "samples"),
}


def comparable_fields(manifest: Manifest, *without: str) -> dict[str, Any]:
    """Returns a manifest's fields, without its dates and the figures that vary from run to run."""
    left_out = {"created", "first_created", "files", "gated_digest", *without}
    fields = manifest.model_dump(mode="json", exclude=left_out)
    for gate in fields.get("gates", []):
        gate["figures"] = {k: v for k, v in gate["figures"].items() if k not in _VARYING_FIGURES}
    return fields | {"files": {f.path: f.sha256 for f in manifest.files if f.path != CARD_FILE}}


def admit(staged: Artifact, repository: Repository) -> Placed:
    """Seals and adds an export. If an equal artifact is there, it keeps its date and signature."""
    with repository.locked():
        try:
            earlier = Artifact.open(repository.root / staged.manifest.location)
        except GateError:  # There is none, or exporting again is the remedy for its damage.
            return repository.add(seal(staged))[0]
        staged = staged.updated(first_created=earlier.manifest.first_created)
        if not _can_stay(earlier, staged.manifest, repository):
            return repository.add(seal(staged))[0]
        repository.write_configs()
        keep = staged.recipe.keep
        deleted = [] if keep is None else repository.set_keep(staged.manifest.location, keep)
        return Placed(earlier.folder, earlier.manifest, deleted=deleted)


def _can_stay(earlier: Artifact, new: Manifest, repository: Repository) -> bool:
    if comparable_fields(earlier.manifest) != comparable_fields(new) or earlier.changes():
        return False
    # The newest default answers to the plain name, so exporting one again takes that name back.
    others = (a.manifest for a in repository.artifacts() if a.manifest.name == new.name)
    return not new.default or all(
        other.created <= earlier.manifest.created for other in others if other.default
    )
