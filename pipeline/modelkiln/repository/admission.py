"""Letting a newly gated artifact into a repository."""

from contextlib import suppress

from modelkiln.repository.artifact import CARD_FILE, Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.model.manifest import MANIFEST_FILE, Manifest


def comparable_fields(manifest: Manifest, *without: str) -> dict[str, object]:
    """All that a manifest says, apart from when it was made."""
    left_out = {"created", "first_created", "files", "gated_digest", *without}
    files = {file.path: file.sha256 for file in manifest.files if file.path != CARD_FILE}
    return manifest.model_dump(mode="json", exclude=left_out) | {"files": files}


def admit(staged: Artifact, repository: Repository) -> Artifact:
    """An equal artifact that is there already stays, and so keeps its date and signature."""
    folder = repository.root / staged.manifest.location
    with repository.locked():
        if (folder / MANIFEST_FILE).is_file():
            with suppress(KilnError):  # Exporting again is the remedy for a damaged manifest.
                earlier = Artifact.open(folder)
                staged = staged.updated(first_created=earlier.manifest.first_created)
                if _can_stay(earlier, staged.manifest, repository):
                    repository.rewrite(earlier, {})
                    return earlier
        return repository.add(seal(staged))


def _can_stay(earlier: Artifact, new: Manifest, repository: Repository) -> bool:
    if comparable_fields(earlier.manifest) != comparable_fields(new) or earlier.changes():
        return False
    # The newest default answers to the plain name, so exporting one again takes that name back.
    others = (a.manifest for a in repository.artifacts() if a.manifest.name == new.name)
    return not new.default or all(
        other.created <= earlier.manifest.created for other in others if other.default
    )
