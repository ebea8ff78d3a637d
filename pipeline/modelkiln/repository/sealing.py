"""Seals an artifact: writes its card and file list, and binds the gates' results to those bytes."""

import hashlib
from collections.abc import Mapping

from modelkiln.repository.artifact import CARD_FILE, SIGNATURE_FILE, Artifact
from modelkiln.repository.card import render_card
from modelkiln.repository.store import Repository
from modelkiln.repository.transaction import commit
from modelkiln_serve.model.manifest import MANIFEST_FILE, FileEntry


def seal(
    artifact: Artifact,
    rewritten: Mapping[str, bytes | None] | None = None,
    repository: Repository | None = None,
) -> Artifact:
    """Writes the card, the manifest and any `rewritten` files (None deletes), all at once.

    A card that the user has edited stays. For an artifact that lies in `repository`, the configs
    change in the same commit.
    """
    manifest = artifact.manifest
    # If someone edited the file list to match changed files, the gate results must not be bound to
    # those files now.
    bound = manifest.gated_digest in ("", manifest.files_digest())
    changes = dict(rewritten or {})
    if not artifact.is_edited(CARD_FILE):
        changes[CARD_FILE] = render_card(manifest).encode()
    entries = [entry for entry in manifest.files if entry.path not in changes] + [
        FileEntry(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())
        for path, data in changes.items()
        if data is not None
    ]
    sealed = artifact.updated(files=sorted(entries, key=lambda entry: entry.path))
    if bound:
        sealed = sealed.updated(gated_digest=sealed.manifest.files_digest())
    # A signature covers the manifest, so delete it when the manifest is rewritten.
    changes |= {SIGNATURE_FILE: None, MANIFEST_FILE: sealed.manifest.to_bytes()}
    if repository:
        repository.rewrite(sealed, changes)
    else:
        commit(artifact.folder, changes)
    return sealed
