"""Finishing an artifact: its card, its file list, and the binding of the gates to those bytes."""

import hashlib
from collections.abc import Mapping

from pipeline.repository.artifact import CARD_FILE, SIGNATURE_FILE, Artifact
from pipeline.repository.card import render_card
from pipeline.repository.transaction import commit
from serve.manifest import MANIFEST_FILE, FileEntry


def seal(artifact: Artifact, rewritten: Mapping[str, bytes | None] | None = None) -> None:
    """Writes the card and the manifest, with any `rewritten` files (None deletes), all at once."""
    manifest = artifact.manifest
    changes = {**(rewritten or {}), CARD_FILE: render_card(manifest).encode()}
    entries = [entry for entry in manifest.files if entry.path not in changes] + [
        FileEntry(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())
        for path, data in changes.items()
        if data is not None
    ]
    manifest.files = sorted(entries, key=lambda entry: entry.path)
    manifest.gated_digest = manifest.files_digest()
    # A signature covers the manifest, so it cannot outlive it.
    commit(artifact.folder, changes | {SIGNATURE_FILE: None, MANIFEST_FILE: manifest.to_bytes()})
