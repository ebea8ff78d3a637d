"""Reads llama-server presets by that server's own grammar, which is not quite INI."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from modelkiln_serve.common.documents import read_text
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.configs.entry import ConfigEntry, pooling_named
from modelkiln_serve.model.split import Split

PRESETS_FILE = "llama-server.ini"
ALL_LAYERS = 999
"""More layers than any model has. Every release takes it, unlike the word `all`."""

_HEADER = re.compile(r"\[\s*([^\]]+?)\s*\]\s*(?:[;#].*)?")
_SETTING = re.compile(r"([A-Za-z_][\w.-]*)\s*=([^;#]*)(?:[;#].*)?")
_NOTHING = re.compile(r"\s*(?:[;#].*)?")
_LONG_KEYS = {"m": "model", "a": "alias", "c": "ctx-size", "np": "parallel", "n": "n-predict"}
_LONG_KEYS |= {"ngl": "n-gpu-layers", "gpu-layers": "n-gpu-layers", "kvu": "kv-unified"}
_LONG_KEYS |= {"mm": "mmproj", "ctk": "cache-type-k", "ctv": "cache-type-v", "dev": "device"}
_LONG_KEYS |= {"cram": "cache-ram", "temperature": "temp", "ncmoe": "n-cpu-moe", "cmoe": "cpu-moe"}
_LONG_KEYS |= dict.fromkeys(("ctxcp", "swa-checkpoints"), "ctx-checkpoints")
CACHE_TYPE_KEYS = ("cache-type-k", "cache-type-v")


@dataclass
class Section:
    """One section of a presets file, with its lines as they are written."""

    name: str | None
    """None for what stands before the first header."""
    lines: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, str]:
        return dict(filter(None, map(setting_of, self.lines)))


def setting_of(line: str) -> tuple[str, str] | None:
    """Parses a `key = value` line, with the key in its long form. Returns None for other lines."""
    match = _SETTING.fullmatch(line)
    return (_LONG_KEYS.get(match[1], match[1]), match[2].strip()) if match else None


def load_sections(path: Path) -> list[Section]:
    """Splits a presets file into sections. Raises InputError where llama-server would fail."""
    sections = [Section(None)]
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if header := _HEADER.fullmatch(line):
            sections.append(Section(header[1]))
        elif not _SETTING.fullmatch(line) and not _NOTHING.fullmatch(line):
            raise InputError(
                f"{path}:{number}: llama-server cannot parse {line[:80]!r}; write [section] or "
                "key = value, without indentation"
            )
        sections[-1].lines.append(line)
    return sections


def routed_name(section: str) -> str:
    """Returns the name that llama-server gives a section. It rewrites what follows the colon."""
    name, colon, tag = section.rpartition(":")
    return f"{name}:{re.split('[-.]', tag)[-1].upper()}" if colon else section


def section_names(section: Section) -> list[str]:
    aliases = [alias.strip() for alias in section.settings.get("alias", "").split(",")]
    return list(dict.fromkeys(filter(None, [*aliases, routed_name(section.name or "")])))


def read_presets(path: Path) -> list[ConfigEntry]:
    """Lists the models of a presets file.

    Relative paths start at the file's folder, where llama-server must be started.
    """
    sections = load_sections(path)
    shared = next((section.settings for section in sections if section.name == "*"), {})
    entries = []
    for section in sections:
        settings = shared | section.settings
        if section.name in (None, "*") or "model" not in settings:
            continue
        model = path.parent / settings["model"]
        projector = path.parent / settings["mmproj"] if "mmproj" in settings else None
        absent = next((file for file in (model, projector) if file and not file.is_file()), None)
        entries.append(
            ConfigEntry(
                section_names(section),
                "gguf",
                model,
                _device(settings),
                _limits(settings),
                f"[{section.name}] points at {absent}, which does not exist" if absent else None,
                projector,
                pooling_named(settings.get("pooling", "")),
                "q8" if all(settings.get(key) == "q8_0" for key in CACHE_TYPE_KEYS) else None,
                _split(settings),
            )
        )
    return entries


def _device(settings: dict[str, str]) -> str | None:
    layers = "0" if settings.get("device") == "none" else settings.get("n-gpu-layers", "auto")
    if layers in ("auto", "0"):
        return None if layers == "auto" else "CPU"
    return f"GPU.{settings['main-gpu']}" if "main-gpu" in settings else "GPU"


def _split(settings: dict[str, str]) -> Split | None:
    if _device(settings) in (None, "CPU"):
        return None
    layers, experts = (_number(settings.get(key, "")) for key in ("n-gpu-layers", "n-cpu-moe"))
    all_experts = settings.get("cpu-moe") in ("true", "on", "enabled", "1")
    return Split(
        layers if 0 < layers < ALL_LAYERS else None, ALL_LAYERS if all_experts else experts
    )


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def _limits(settings: dict[str, str]) -> dict[str, int]:
    keys = {"ctx-size": "context", "parallel": "parallel", "n-predict": "max_tokens"}
    numbers = {option: _number(settings.get(key, "")) for key, option in keys.items()}
    limits = {option: number for option, number in numbers.items() if number}
    # ctx-size is the total, which llama-server divides among its slots.
    if "context" in limits and settings.get("kv-unified") != "true":
        limits["context"] //= limits.get("parallel", 1)
    return limits
