"""Writes llama-server's presets."""

import shlex
from pathlib import Path

from modelkiln.common.markdown import code_block
from modelkiln.repository.consumers.base import Consumer
from modelkiln.repository.consumers.ownership import is_derived, plain_name_holders, refuse_clashes
from modelkiln_serve.configs.llama_server import (
    ALL_LAYERS,
    CACHE_TYPE_KEYS,
    PRESETS_FILE,
    Section,
    load_sections,
    routed_name,
    section_names,
    setting_of,
)
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.manifest import ArtifactId, Manifest
from modelkiln_serve.model.task import TASKS

_PREAMBLE = [
    "; Start llama-server in this folder: it resolves paths from its working directory.",
    "; modelkiln rewrites the keys that it set; sections and keys that you add are kept.",
    "version = 1",
]
_DERIVED_KEYS = {"model", "alias", "ctx-size", "parallel", "n-predict", "n-gpu-layers"}
_DERIVED_KEYS |= {"main-gpu", "split-mode", "mmproj"}
_EMBEDDING_KEYS = {"embeddings", "pooling", "embd-normalize", "batch-size", "ubatch-size"}

CHECKPOINTS = 2
"""How many copies a slot keeps of what it cannot roll back: a recurrent state or sliding window."""
# A section may give these another value. Unset, the last two take 8 GiB and 32 copies a slot.
_TUNING = {"spec-type": "ngram-simple", "cache-ram": "0", "ctx-checkpoints": str(CHECKPOINTS)}
_SAMPLING_FLAGS = {
    "temperature": "temp",
    "top_p": "top-p",
    "top_k": "top-k",
    "min_p": "min-p",
    "repetition_penalty": "repeat-penalty",
}
# These tell our lines from the user's, whatever values an earlier export gave them.
_MARKS = dict.fromkeys(_SAMPLING_FLAGS.values(), " ; the model's default")
_MARKS["n-cpu-moe"] = " ; as it was proven"


def _device_settings(manifest: Manifest) -> dict[str, object]:
    """Pins llama-server to the proven device. Otherwise it uses every GPU, even for no layers."""
    device = Device.parse(manifest.device)
    if device.kind == "CPU":
        projector = {"no-mmproj-offload": "true"} if manifest.projector else {}
        return {"n-gpu-layers": 0, "device": "none", **projector}
    index = {"main-gpu": device.index} if device.index else {}
    layers, cpu_moe = manifest.serving.gpu_layers, manifest.serving.cpu_expert_layers
    experts = {"n-cpu-moe": cpu_moe} if cpu_moe else {}
    return {"n-gpu-layers": layers or ALL_LAYERS, **experts, **index, "split-mode": "none"}


def preset_settings(manifest: Manifest) -> dict[str, object]:
    """Returns llama-server's flags for one artifact, without their dashes."""
    serving = manifest.serving
    settings: dict[str, object] = {
        # llama-server divides ctx-size among its slots.
        "ctx-size": serving.context * serving.parallel,
        "parallel": serving.parallel,
    } | _device_settings(manifest)
    if serving.max_tokens:
        settings["n-predict"] = serving.max_tokens
    if serving.kv_cache == "q8":
        settings |= dict.fromkeys(CACHE_TYPE_KEYS, "q8_0")
    if manifest.projector:
        settings["mmproj"] = manifest.projector
    if not TASKS[manifest.task].is_encoder:
        settings |= _TUNING
        settings |= {
            flag: f"{serving.sampling[key]:.10g}"
            for key, flag in _SAMPLING_FLAGS.items()
            if key in serving.sampling
        }
    if manifest.task == "vision":
        del settings["spec-type"]
    if manifest.task == "embeddings":
        settings |= {"embeddings": "true", "pooling": serving.pooling}
        # An input cannot be cut into batches.
        settings |= dict.fromkeys(("batch-size", "ubatch-size"), serving.context)
        settings |= {} if serving.normalize else {"embd-normalize": -1}
    return settings


def _header(artifact: ArtifactId) -> str:
    """Returns a section's header: the served name, unless llama-server would rewrite that.

    Rewriting could give two variants one name, so the header is then the location, which has no
    colon.
    """
    served = artifact.served_name
    return served if routed_name(served) == served else artifact.location


def _section(
    manifest: Manifest, holds_plain_name: bool, added_by_hand: list[str], shared: dict[str, str]
) -> Section:
    folder, served = manifest.location, manifest.served_name
    header = _header(manifest)
    settings = {
        "model": f"{folder}/{manifest.entrypoint}",
        "alias": f"{served},{manifest.name}" if holds_plain_name else served,
    } | preset_settings(manifest)
    if manifest.projector:
        settings["mmproj"] = f"{folder}/{manifest.projector}"
    keys = {line: (setting_of(line) or [""])[0] for line in added_by_hand}
    for key in {*_TUNING, *_SAMPLING_FLAGS.values()} & {*keys.values(), *shared}:
        settings.pop(key, None)
    for key in settings.keys() & _MARKS:
        settings[key] = f"{settings[key]}{_MARKS[key]}"
    lines = [f"[{header}]", *(f"{key} = {value}" for key, value in settings.items())]
    kept = [line for line in added_by_hand if keys[line] not in settings]
    return Section(header, lines + kept)


def _added_by_hand(section: Section) -> list[str]:
    """Returns the lines that the user has added to one of our sections."""
    derived = _DERIVED_KEYS | (_EMBEDDING_KEYS if "embeddings" in section.settings else set())
    # A cache type is ours only where it is the one that we write.
    if all(section.settings.get(key) == "q8_0" for key in CACHE_TYPE_KEYS):
        derived |= set(CACHE_TYPE_KEYS)
    # So are the lines that pin the CPU. In a GPU's section, they are the user's.
    if section.settings.get("n-gpu-layers") == "0" and section.settings.get("device") == "none":
        derived |= {"device", "no-mmproj-offload"}
    derived |= {key for key, _ in _TUNING.items() & section.settings.items()}
    lines = (line for line in section.lines[1:] if not line.endswith(tuple(_MARKS.values())))
    keyed = ((line, setting_of(line)) for line in lines if line.strip())
    return [line for line, setting in keyed if not setting or setting[0] not in derived]


def llama_server_flags(
    manifest: Manifest, port: int = 8080, *, any_device: bool = False
) -> list[str]:
    """Returns the command-line flags that serve one artifact.

    With `any_device`, llama-server chooses the device, as it should on someone else's machine.
    """
    settings = {"alias": manifest.served_name} | preset_settings(manifest)
    for key in _device_settings(manifest) if any_device else ():
        del settings[key]
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    # A switch is `true` in a preset, and has no value on the command line.
    return [*(word for word in flags if word != "true"), "--port", str(port)]


class LlamaServer(Consumer):
    name = "llama-server"
    format = "gguf"
    root_config = PRESETS_FILE

    def repository_command(self, manifest: Manifest, root: Path) -> str:
        command = f"llama-server --models-preset {PRESETS_FILE} --port 8000"
        return f"cd {shlex.quote(str(root))} && {command}"

    def card_blocks(self, manifest: Manifest) -> list[str]:
        flags = llama_server_flags(manifest, any_device=True)
        command = ["llama-server", "--model", manifest.entrypoint, *flags]
        return ["With llama-server:", code_block(shlex.join(command), "sh")]

    def render_root_config(
        self, path: Path, manifests: list[Manifest], coming: list[ArtifactId]
    ) -> bytes:
        by_hand, additions = [], {}
        for section in load_sections(path) if path.exists() else [Section(None, _PREAMBLE)]:
            folder = section.settings.get("model", "").rpartition("/")[0]
            if section.name and is_derived(path.parent, section.name, folder):
                additions[folder] = _added_by_hand(section)
            else:
                by_hand.append(section)
        shared = next((section.settings for section in by_hand if section.name == "*"), {})
        holders = plain_name_holders(manifests)
        derived = [
            _section(m, m.served_name in holders, additions.get(m.location, []), shared)
            for m in manifests
        ]
        needed = (name for new in coming for name in (new.name, new.served_name, _header(new)))
        refuse_clashes(
            path,
            (name for section in by_hand for name in section_names(section)),
            [*(name for section in derived for name in section_names(section)), *needed],
        )
        blocks = ("\n".join(section.lines).strip() for section in by_hand + derived)
        return ("\n\n".join(filter(None, blocks)) + "\n").encode()

    def is_cut_short(self, root_config: bytes) -> bool:
        """Tells whether our file stops in mid-line. A whole one ends with a newline."""
        last = root_config.rpartition(b"\n")[2].decode(errors="replace")
        is_ours = root_config.startswith(_PREAMBLE[0].encode())
        return is_ours and bool(last) and (last.startswith("model") or not setting_of(last))
