"""Defines the contract of a consumer: another program's server, whose config modelkiln writes."""

from abc import ABC, abstractmethod
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln_serve.model.encoder_steps import EncoderSteps
from modelkiln_serve.model.manifest import ArtifactId, Manifest
from modelkiln_serve.model.settings import Format


class Consumer(ABC):
    """Writes and checks one server's configs.

    It is given only artifacts of its own format that are not left out for it.
    """

    name: str
    """The server's name for users, which is also its key in a manifest's `left_out`."""
    format: Format
    root_config: str | None = None
    """The file in a repository's root that lists every model, if it has one."""

    def title(self, manifest: Manifest) -> str:
        """Returns its name, with the oldest release that can serve this artifact, if known."""
        return self.name

    def names(self, manifest: Manifest, holds_plain_name: bool) -> list[str]:
        """Lists what clients can ask it for, to get this artifact."""
        return [manifest.served_name, *[manifest.name] * holds_plain_name]

    @abstractmethod
    def repository_command(self, manifest: Manifest, root: Path) -> str:
        """Returns a command that serves the repository at `root`, from any working directory."""

    @abstractmethod
    def card_blocks(self, manifest: Manifest) -> list[str]:
        """Returns Markdown that says how to serve the artifact from its folder."""

    def why_not(self, manifest: Manifest, steps: EncoderSteps) -> str | None:
        """Says why this server would answer wrongly or not at all, or returns None."""
        step = steps.needs_our_server
        return f"it would leave out the source's {step}" if step else None

    def artifact_files(self, manifest: Manifest) -> dict[str, bytes]:
        """Returns the config files that go in the artifact's own folder, by name."""
        return {}

    def check_artifact_files(self, folder: Path, manifest: Manifest, findings: Findings) -> None:
        """Checks, for the `config` gate, that those files agree with the manifest."""
        return

    def render_root_config(
        self, path: Path, manifests: list[Manifest], coming: list[ArtifactId]
    ) -> bytes:
        """Renders the new `root_config`. It keeps entries added by hand, and raises on a clash."""
        raise NotImplementedError

    def is_cut_short(self, root_config: bytes) -> bool:
        """Tells whether an unreadable root config was truncated, and so may be written anew.

        Any other fault is taken for a wrong edit, which the user must correct.
        """
        return False
