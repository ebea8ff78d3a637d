"""The serving configs of other servers. `base.py` is the contract."""

from pathlib import Path

from modelkiln.repository.consumers.base import Consumer
from modelkiln.repository.consumers.llama_server import LlamaServer
from modelkiln.repository.consumers.ollama import Ollama
from modelkiln.repository.consumers.ovms import OpenVinoModelServer
from modelkiln_serve.model.manifest import Manifest

CONSUMERS: tuple[Consumer, ...] = (OpenVinoModelServer(), LlamaServer(), Ollama())


def consumers_of(manifest: Manifest) -> list[Consumer]:
    return [consumer for consumer in CONSUMERS if consumer.format == manifest.format]


def render_configs(root: Path, manifests: list[Manifest]) -> dict[str, bytes]:
    """The root configs for these artifacts, merged with what `root` already has."""
    ordered, configs = sorted(manifests, key=lambda manifest: manifest.served_name), {}
    for consumer in CONSUMERS:
        own = [manifest for manifest in ordered if manifest.format == consumer.format]
        if (name := consumer.root_config) and (own or (root / name).exists()):
            configs[name] = consumer.render_root_config(root / name, own)
    return configs
