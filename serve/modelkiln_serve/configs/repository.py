"""Finds a repository's root configs, and lists the models in them."""

from collections.abc import Callable
from pathlib import Path

from modelkiln_serve.common.errors import InputError
from modelkiln_serve.configs import llama_server, ovms
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.model.layout import artifact_folders
from modelkiln_serve.model.settings import Format

REPAIR_REMEDY = "`modelkiln repair` on the repository writes its configs again"
READERS: dict[Format, tuple[str, Callable[[Path], list[ConfigEntry]]]] = {
    "openvino": (ovms.CONFIG_FILE, ovms.read_config),
    "gguf": (llama_server.PRESETS_FILE, llama_server.read_presets),
}


def has_configs(folder: Path) -> bool:
    config = folder / ovms.CONFIG_FILE
    if (folder / llama_server.PRESETS_FILE).is_file() or ovms.is_server_config(config):
        return True
    # Only the files around it tell a damaged server config from a model's own config.json.
    is_model = any(folder.glob("openvino_*"))
    return config.is_file() and not is_model and bool(artifact_folders(folder))


def configured_entries(root: Path, format: Format | None = None) -> list[ConfigEntry]:
    entries = []
    for file, read in [READERS[format]] if format else READERS.values():
        try:
            entries += read(root / file) if (root / file).is_file() else []
        except InputError as error:
            if not artifact_folders(root):
                raise
            raise InputError(f"{error}; {REPAIR_REMEDY}") from error
    return entries
