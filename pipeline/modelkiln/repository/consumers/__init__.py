"""Writes the serving configs of other servers. `base.py` is the contract."""

from collections.abc import Sequence
from pathlib import Path

from modelkiln.repository.consumers.base import Consumer
from modelkiln.repository.consumers.llama_server import LlamaServer
from modelkiln.repository.consumers.ollama import Ollama
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.manifest import ArtifactId, Manifest

CONSUMERS: tuple[Consumer, ...] = (OpenVinoModelServer(), LlamaServer(), Ollama())
ROOT_CONFIGS = [consumer.root_config for consumer in CONSUMERS if consumer.root_config]


SET_ASIDE = ".damaged"
_NO_FILE = ".modelkiln-no-config"


def consumers_of(manifest: Manifest) -> list[Consumer]:
    return [c for c in CONSUMERS if c.format == manifest.format and c.name not in manifest.left_out]


def is_listed(manifest: Manifest) -> bool:
    """Tells whether the root configs list it. If not, only the bundled server serves it."""
    return any(consumer.root_config for consumer in consumers_of(manifest))


def left_out_lines(manifest: Manifest) -> list[str]:
    return [f"Not for {name}: {reason}" for name, reason in manifest.left_out.items()]


def render_configs(
    root: Path,
    manifests: Sequence[Manifest],
    coming: Sequence[ArtifactId] = (),
    *,
    afresh: bool = False,
) -> dict[str, bytes]:
    """Renders the root configs, merged with those in `root`. Raises if a `coming` name is taken.

    A config that was cut short is set aside and written anew. With `afresh`, so is any other that
    cannot be merged.
    """
    ordered, configs = sorted(manifests, key=lambda manifest: manifest.served_name), {}
    for consumer in CONSUMERS:
        own = [manifest for manifest in ordered if manifest.format == consumer.format]
        new = [artifact for artifact in coming if artifact.format == consumer.format]
        if not (file := consumer.root_config) or not (own or (root / file).exists()):
            continue
        own = [manifest for manifest in own if consumer.name not in manifest.left_out]
        try:
            configs[file] = consumer.render_root_config(root / file, own, new)
        except InputError as error:
            if not afresh and not consumer.is_cut_short((root / file).read_bytes()):
                raise InputError(
                    f"{error}. Or run `modelkiln repair` on the repository, which sets {file} "
                    "aside and writes it anew"
                ) from error
            configs[file + SET_ASIDE] = (root / file).read_bytes()
            configs[file] = consumer.render_root_config(root / _NO_FILE, own, new)
    return configs
