"""A Hub repo as a destination. Each publish is one commit on top of what was compared."""

import hashlib
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager

from modelkiln.common.retry import Transient, scrubbed
from modelkiln.destinations import hub_layout as layout
from modelkiln.destinations.base import (
    Destination,
    LocalFile,
    RemoteArtifact,
    Sent,
    SyncPlan,
    refuse_another_model,
)
from modelkiln.destinations.hub_card import PLOT_FILE, card_plot, merged_card
from modelkiln.destinations.hub_repo import HubRepo, Snapshot
from modelkiln.destinations.visibility import Visibility
from modelkiln.repository.artifact import CARD_FILE, LICENCE_FILE
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import MANIFEST_FILE, ArtifactId, Manifest

_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_ADDRESS = re.compile(
    rf"(?P<id>{_NAME}/{_NAME})(?:@(?P<revision>[\w./-]+))?(?:\?public=(?P<public>true|false))?"
)


class HubDestination(Destination):
    def __init__(self, address: str) -> None:
        parsed = _ADDRESS.fullmatch(address)
        if not parsed or re.search(r"--|\.\.|\.git$", parsed["id"]):
            raise InputError(
                f"{scrubbed(f'hf://{address}')} is not a Hub repo; write hf://org/repo, "
                "optionally followed by @branch and by ?public=true"
            )
        self._repo = HubRepo(parsed["id"], parsed["revision"])
        self.may_be_public = self.creates_public = parsed["public"] == "true"
        self.url = self._repo.url
        # The repo as `remotes` last saw it. `push` uses that commit as its parent.
        self._seen = Snapshot()
        self._staying: list[Manifest] = []
        self._replaced: dict[str, Manifest] = {}

    def translate_errors(self) -> AbstractContextManager[None]:
        return self._repo.translate_errors()

    def visibility(self) -> Visibility:
        repo = self._repo.snapshot(to_write=True)
        if repo.commit is None:
            return "public" if self.creates_public else "private"
        return "unknown" if repo.private is None else "private" if repo.private else "public"

    def check_access(self) -> None:
        self._repo.check_write()

    def check_names(self, coming: Sequence[ArtifactId]) -> None:
        self._seen = self._repo.snapshot(to_write=True)
        files, variants = self._seen.files, {artifact.variant for artifact in coming}
        present = {v: self._records(v).readable_manifest() for v in layout.variants_in(files)}
        whole = {variant: manifest for variant, manifest in present.items() if manifest}
        self._staying = [whole[variant] for variant in whole if variant not in variants]
        self._replaced = {variant: whole[variant] for variant in whole if variant in variants}
        for artifact in coming:
            refuse_another_model(self._records(artifact.variant), artifact)
        layout.check_shared(self.url, coming, self._staying, files)
        ours = {at for manifest in whole.values() for at in layout.places(manifest).values()}
        foreign = {at for at in files.keys() - ours if not at.startswith(f"{layout.RECORDS}/")}
        for artifact in coming:
            # A damaged manifest no longer tells which files are its own, and may be replaced.
            if artifact.variant in whole or artifact.variant not in present:
                layout.refuse_foreign_files(self.url, artifact, foreign)

    def shared_places(self, coming: Sequence[ArtifactId]) -> list[str]:
        return [f"the variant {artifact.variant} of {self.url}" for artifact in coming]

    def remotes(self, manifests: Sequence[Manifest]) -> list[RemoteArtifact]:
        self.check_names(manifests)
        return [self._remote(self._claims(manifest)) for manifest in manifests]

    def push(self, syncs: Sequence[SyncPlan], sent: Sent) -> None:
        manifests = [sync.artifact.manifest for sync in syncs]
        if self._seen.commit is None:
            self._repo.create(public=self.creates_public)
            self.remotes(manifests)
        if self._seen.lacks_branch:
            self._repo.create_branch(self._seen.commit)
        changes: dict[str, LocalFile | bytes | None] = {}
        for sync, manifest in zip(syncs, manifests, strict=True):
            claims = self._claims(manifest)
            changes |= {claims[path]: None for path in sync.delete if path in claims}
        for sync, manifest in zip(syncs, manifests, strict=True):
            changes |= {layout.place(manifest, part.path): part for part in sync.upload}
        changes = self._root_files(syncs) | changes
        if changes:
            title = f"Publish {', '.join(manifest.served_name for manifest in manifests)}"
            self._repo.commit(changes, self._seen.commit, title, sent)
            self.remotes(manifests)
            if lost := self._root_files(syncs):
                raise Transient(f"reading {self.url} back shows that {min(lost)} is missing or old")

    def find(self, variant: str | None) -> list[RemoteArtifact]:
        self._seen = self._repo.snapshot()
        if self._seen.commit is None:
            raise InputError(
                f"{self.url} does not exist, or is private; check the name, or set HF_TOKEN"
            )
        variants = (
            name for name in layout.variants_in(self._seen.files) if variant in (None, name)
        )
        return list(map(self._published_variant, variants))

    def _published_variant(self, variant: str) -> RemoteArtifact:
        records = self._records(variant)
        if manifest := records.readable_manifest():
            return self._remote(layout.stored_places(manifest, self._seen.files))
        return records  # The manifest is damaged, which `pull` reports when it reads it.

    def _remote(self, places: dict[str, str]) -> RemoteArtifact:
        files = self._seen.files
        held = {path: files[at] for path, at in places.items() if at in files}
        return RemoteArtifact(self.url, held, f"hf://{self._repo.id}@{self._seen.commit}")

    def _records(self, variant: str) -> RemoteArtifact:
        return self._remote({MANIFEST_FILE: f"{layout.records_folder(variant)}/{MANIFEST_FILE}"})

    def _claims(self, manifest: Manifest) -> dict[str, str]:
        """Maps each of the variant's files to its path in the repo, and adds its stale files.

        A stale file belongs only to the version being replaced. Its key is its repo path with a
        leading slash, which matches no file of the artifact, so the plan deletes it.
        """
        places, old = layout.places(manifest), self._replaced.get(manifest.variant)
        stale = set(layout.places(old).values() if old else ())
        stale -= {
            at for other in [manifest, *self._staying] for at in layout.places(other).values()
        }
        return places | {f"/{at}": at for at in stale}

    def _root_files(self, syncs: Sequence[SyncPlan]) -> dict[str, LocalFile | bytes | None]:
        """Returns the shared files that need writing: the card, its plot and the licence."""
        files = self._seen.files
        lacking: dict[str, LocalFile | bytes | None] = {
            part.path: part
            for sync in syncs
            for part in sync.parts
            if LICENCE_FILE.fullmatch(part.path) and self._may_write_licence(part)
        }
        old = files[CARD_FILE].content(f"{CARD_FILE} of {self.url}") if CARD_FILE in files else b""
        manifests = [*self._staying, *(sync.artifact.manifest for sync in syncs)]
        before = [*self._staying, *self._replaced.values()]
        if (card := merged_card(old, self._repo.id, manifests, before, files)) != old:
            lacking[CARD_FILE] = card
        drawn = files[PLOT_FILE].content(PLOT_FILE) if PLOT_FILE in files else None
        if (plot := card_plot(manifests)) != drawn:
            lacking[PLOT_FILE] = plot
        return lacking

    def _may_write_licence(self, part: LocalFile) -> bool:
        """Tells whether a licence file may be written at the repo's root.

        It may if the root has no such file, or holds only the copy of the version being replaced.
        """
        if not (stored := self._seen.files.get(part.path)):
            # A repo that holds a checkpoint states its own terms, so add none to it.
            return not layout.checkpoint_in(self._seen.files)
        held = hashlib.sha256(stored.content(part.path)).hexdigest()
        replaced, staying = (
            {file.sha256 for manifest in each for file in manifest.files}
            for each in (self._replaced.values(), self._staying)
        )
        return held in replaced - staying - {part.sha256}
