"""Turns a path into the models to serve: a repository, an artifact, or another tool's files."""

import logging
from dataclasses import replace
from pathlib import Path

from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.configs import llama_server, ovms
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.files import engine_path, read_facts, recognise
from modelkiln_serve.model.gguf_header import gguf_parts
from modelkiln_serve.model.manifest import MANIFEST_FILE, Manifest, plain_name_rank, read_manifest
from modelkiln_serve.model.names import name_from
from modelkiln_serve.model.settings import MAX_PARALLEL, ServeOptions, Serving
from modelkiln_serve.model.spec import ModelSpec


def discover(
    path: Path,
    *,
    name: str | None = None,
    options: ServeOptions | None = None,
    device: str | None = None,
) -> list[ModelSpec]:
    """`name` renames a single model, and picks one from several."""
    entries = find_entries(path)
    if not entries:
        raise InputError(
            f"{path} has no model to serve; a deferred artifact joins the configs once "
            "`modelkiln smoke` passes"
        )
    if name:
        entries = [_named(entries, name)]
    if sound := [entry for entry in entries if not entry.fault]:
        for fault in filter(None, (entry.fault for entry in entries)):
            logging.getLogger("modelkiln").warning("not served: %s", fault)
        entries = sound
    return [resolve(entry, options or ServeOptions(), device) for entry in entries]


def find_entries(path: Path) -> list[ConfigEntry]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if (path / MANIFEST_FILE).is_file():
        manifest = read_manifest(path)
        model = engine_path(path, manifest.entrypoint)
        return [ConfigEntry([manifest.served_name, manifest.name], manifest.format, model)]
    if has_configs(path):
        return _with_variant_names(configured_entries(path))
    name = name_from(path.stem if path.is_file() else path.resolve().name)
    for graph in (path / ovms.GRAPH_FILE, path / "1" / ovms.GRAPH_FILE):
        if graph.is_file() and (entry := ovms.read_graph(graph, name)):
            return [entry]
    if recognised := recognise(path):
        return [ConfigEntry([name], *recognised)]
    if any(path.glob("[0-9]*/*.xml")) and (entry := ovms.graphless_entry(path, name)):
        return [entry]
    raise InputError(
        f"{path} is not a repository, an artifact, a GGUF file or an OpenVINO IR folder; "
        "make one with `modelkiln export`"
    )


def has_configs(folder: Path) -> bool:
    config = folder / ovms.CONFIG_FILE
    return (folder / llama_server.PRESETS_FILE).is_file() or ovms.is_server_config(config)


def configured_entries(root: Path) -> list[ConfigEntry]:
    config, presets = root / ovms.CONFIG_FILE, root / llama_server.PRESETS_FILE
    return [
        *(ovms.read_config(config) if config.is_file() else []),
        *(llama_server.read_presets(presets) if presets.is_file() else []),
    ]


def manifest_of(entry: ConfigEntry) -> Manifest | None:
    folder = entry.path if entry.path.is_dir() else entry.path.parent
    if not (folder / MANIFEST_FILE).is_file():
        return None
    manifest = read_manifest(folder)
    own = gguf_parts(engine_path(folder, manifest.entrypoint))[0] == entry.path
    return manifest if own else None


def _with_variant_names(entries: list[ConfigEntry]) -> list[ConfigEntry]:
    """Each config gives the plain name to one variant of its format; here only one can have it."""
    pairs = [(entry, manifest_of(entry)) for entry in entries]
    pairs.sort(key=lambda pair: (0, plain_name_rank(pair[1])) if pair[1] else (1, ()))
    taken: set[str] = set()
    named = []
    for entry, manifest in pairs:
        implied = [manifest.served_name] if manifest and manifest.name in entry.names else []
        if names := [n for n in dict.fromkeys([*implied, *entry.names]) if n not in taken]:
            taken.update(names)
            named.append(replace(entry, names=names))
    return named


def _named(entries: list[ConfigEntry], name: str) -> ConfigEntry:
    if found := next((entry for entry in entries if name in entry.names), None):
        return found
    if len(entries) == 1:
        return replace(entries[0], names=[name])
    names = ", ".join(name for entry in entries for name in entry.names)
    raise InputError(f"no model is named {name!r}; choose one of {names}")


def resolve(entry: ConfigEntry, options: ServeOptions, device: str | None = None) -> ModelSpec:
    """Settings come from `options`, then the config, then the manifest, then what fits."""
    if entry.fault:
        raise InputError(entry.fault)
    manifest, facts = manifest_of(entry), read_facts(entry.format, entry.path)
    device = device or entry.device or (manifest.device if manifest else "CPU")
    chosen = options.model_dump(exclude_none=True)
    if manifest:
        proven = manifest.serving.model_dump(include={"context", "parallel", "max_tokens"})
        settings = proven | entry.limits
    else:
        # Another server's max_num_seqs caps a shared pool; it does not size one.
        settings = entry.limits | ({} if "context" in entry.limits else {"parallel": None})
    if context := settings.get("context"):
        settings["context"] = min(context, facts.shape.max_context)
    if parallel := settings.get("parallel"):
        settings["parallel"] = min(parallel, MAX_PARALLEL)
    settings["context"] = settings.get("context") or facts.task_config.max_input
    options = options.model_copy(update=settings | chosen)
    fit = fit_model(entry.format, device, facts.shape, facts.weight_bytes, options)
    if not fit.fits:
        raise MachineError(f"{entry.names[0]} does not fit: {fit.describe()}")
    task = manifest.task if manifest else "vision" if entry.projector else facts.task_config.task
    embedding = manifest.serving if manifest else facts.task_config
    serving = Serving(
        pooling=(entry.pooling or embedding.pooling or "mean") if task == "embeddings" else None,
        normalize=embedding.normalize,
        context=fit.context,
        parallel=fit.parallel,
        max_tokens=options.max_tokens,
        kv_cache_bytes=fit.kv_cache_bytes,
        stop_token_ids=manifest.serving.stop_token_ids if manifest else [],
        sampling=manifest.serving.sampling if manifest else facts.sampling,
    )
    return ModelSpec(
        names=entry.names,
        format=entry.format,
        path=entry.path,
        device=device,
        serving=serving,
        task=task,
        projector=entry.projector or facts.projector,
    )
