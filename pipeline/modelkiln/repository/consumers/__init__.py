"""The serving configs of other servers. `base.py` is the contract."""

from collections.abc import Sequence
from pathlib import Path

from modelkiln.repository.consumers.base import Consumer
from modelkiln.repository.consumers.llama_server import LlamaServer
from modelkiln.repository.consumers.ollama import Ollama
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln_serve.model.manifest import ArtifactId, Manifest

CONSUMERS: tuple[Consumer, ...] = (OpenVinoModelServer(), LlamaServer(), Ollama())
ROOT_CONFIGS = [consumer.root_config for consumer in CONSUMERS if consumer.root_config]


def consumers_of(manifest: Manifest) -> list[Consumer]:
    return [consumer for consumer in CONSUMERS if consumer.format == manifest.format]


def render_configs(
    root: Path, manifests: Sequence[Manifest], coming: Sequence[ArtifactId] = ()
) -> dict[str, bytes]:
    """The root configs, merged with what `root` has. They must leave the `coming` names free."""
    ordered, configs = sorted(manifests, key=lambda manifest: manifest.served_name), {}
    for consumer in CONSUMERS:
        own = [manifest for manifest in ordered if manifest.format == consumer.format]
        new = [artifact for artifact in coming if artifact.format == consumer.format]
        if (file := consumer.root_config) and (own or (root / file).exists()):
            configs[file] = consumer.render_root_config(root / file, own, new)
    return configs
