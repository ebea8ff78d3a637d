"""Turns a path into the models to serve: a repository, an artifact, or another tool's files."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.configs import ovms
from modelkiln_serve.configs.entry import ConfigEntry
from modelkiln_serve.configs.repository import READERS, configured_entries, has_configs
from modelkiln_serve.engines import device_memory, resolve_device
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.engines.support import require_support
from modelkiln_serve.model.digest import is_model_file
from modelkiln_serve.model.files import engine_path, read_facts, recognise
from modelkiln_serve.model.gguf_header import gguf_parts
from modelkiln_serve.model.layout import WORK_FOLDER, artifact_folders, is_artifact, root_of
from modelkiln_serve.model.manifest import (
    DAMAGE_REMEDY,
    MANIFEST_FILE,
    Manifest,
    plain_name_rank,
    read_manifest,
)
from modelkiln_serve.model.names import name_from
from modelkiln_serve.model.settings import MAX_PARALLEL, ServeOptions, Serving
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.split import why_no_split

log = logging.getLogger("modelkiln")


@dataclass(frozen=True)
class Catalog:
    """The models that a path offers: those that can be served, and why the others cannot."""

    specs: list[ModelSpec]
    refused: dict[str, str] = field(default_factory=dict)
    """For each name of a model that cannot be served, the cause and the remedy."""
    fault: KilnError | None = None
    """The cause to give if there are no specs."""

    def require_models(self) -> None:
        """Raises if there is no model. A server cannot start so, though a reload can empty it."""
        if not self.specs:
            raise self.fault or InputError("there is no model to serve; export one first")


def read_catalog(
    path: Path,
    *,
    name: str | None = None,
    options: ServeOptions | None = None,
    device: str | None = None,
    may_rename: bool = True,
) -> Catalog:
    """Reads and sizes the models at a path. `name` picks one of several, or renames a lone one."""
    try:
        entries = find_entries(path)
    except InputError as error:
        if _was_removed(path):
            return Catalog([], fault=error)
        raise
    if not entries:
        empty = f"{path} has no model to serve; a deferred artifact joins the configs once "
        return Catalog([], fault=InputError(empty + "`modelkiln smoke` passes"))
    if not (chosen := _named(entries, name, may_rename) if name else entries):
        names = ", ".join(name for entry in entries for name in entry.names)
        return Catalog([], fault=InputError(f"no model is named {name!r}; choose one of {names}"))
    catalog, errors = Catalog([]), []
    for entry in chosen:
        try:
            catalog.specs.append(resolve(entry, options or ServeOptions(), device))
        except KilnError as error:
            errors.append(error)
            catalog.refused.update(dict.fromkeys(entry.names, str(error)))
    return replace(catalog, fault=errors[0] if errors else None)


def _was_removed(path: Path) -> bool:
    """Tells an emptied repository, or a removed artifact, from a volume that is not there."""
    if (path / WORK_FOLDER).is_dir():
        return not artifact_folders(path)
    return root_of(path) is not None and not path.exists()


def catalog_reader(path: Path, name: str | None = None, **choices: Any) -> Callable[[], Catalog]:
    """Returns the function that reads the catalog at the start and at each reload.

    If `name` picks a model now, it never renames another, even once that is the only one left.
    """
    picks = bool(name) and any(name in entry.names for entry in find_entries(path))
    return partial(read_catalog, path, name=name, may_rename=not picks, **choices)


def discover(path: Path, **choices: Any) -> list[ModelSpec]:
    """Returns the specs of the models at a path, or raises if none can be served."""
    catalog = read_catalog(path, **choices)
    catalog.require_models()
    return catalog.specs


def why_held_back(spec: ModelSpec) -> str | None:
    """Says why a reload must not replace a proven model with what its folder now holds, or None."""
    if not spec.proven or not spec.artifact or not spec.artifact.is_dir():
        return None
    try:
        verified = read_manifest(spec.artifact).verified
    except GateError as error:
        return str(error)
    return None if verified else f"{spec.artifact} is not proven; run `modelkiln smoke` on it"


def find_entries(path: Path) -> list[ConfigEntry]:
    """Lists the models at a path, from a manifest, serving configs, a graph or the bare files."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if (path / MANIFEST_FILE).is_file():
        return [_own_entry(path, read_manifest(path))]
    if has_configs(path):
        return _with_variant_names(_repository_entries(path))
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


def _own_entry(folder: Path, manifest: Manifest) -> ConfigEntry:
    model = engine_path(folder, manifest.entrypoint)
    return ConfigEntry([manifest.served_name, manifest.name], manifest.format, model)


def _repository_entries(root: Path) -> list[ConfigEntry]:
    """Lists a repository's models from its configs.

    A proven artifact's manifest is used where its config is damaged, or leaves the model out
    because that config's server cannot run it.
    """
    entries, damaged, folders = [], set(), artifact_folders(root)
    for format in READERS:
        try:
            entries += configured_entries(root, format)
        except InputError as error:
            if not folders:
                raise
            log.warning("going by the manifests: %s", error)
            damaged.add(format)
    for folder in sorted(set(folders) - set(map(_folder_of, entries))):
        with suppress(GateError):
            manifest = read_manifest(folder)
            unlisted = bool(manifest.left_out) and folder == root / manifest.location
            if manifest.verified and (unlisted or manifest.format in damaged):
                entries.append(_own_entry(folder, manifest))
    return entries


def _folder_of(entry: ConfigEntry) -> Path:
    return entry.path if entry.path.is_dir() else entry.path.parent


def manifest_of(entry: ConfigEntry) -> Manifest | None:
    """Returns the manifest that describes an entry's model, or None for another tool's model."""
    folder = _folder_of(entry)
    if not (folder / MANIFEST_FILE).is_file() and not (is_artifact(folder) and root_of(folder)):
        return None
    manifest = read_manifest(folder)
    own = gguf_parts(engine_path(folder, manifest.entrypoint))[0] == entry.path
    return manifest if own else None


def _with_manifest(entry: ConfigEntry) -> tuple[ConfigEntry, Manifest | None]:
    """Pairs an entry with its manifest. A damaged manifest becomes the entry's fault."""
    try:
        return entry, manifest_of(entry)
    except GateError as error:
        own = [f"{name}:{_folder_of(entry).name}" for name in entry.names if ":" not in name]
        return replace(entry, names=[*own[:1], *entry.names], fault=str(error)), None


def _with_variant_names(entries: list[ConfigEntry]) -> list[ConfigEntry]:
    """Adds each entry's `name:variant`, and leaves every name with only one entry.

    Each format's config gives the plain name to one of its variants, and this server has both.
    """
    pairs = list(map(_with_manifest, entries))
    pairs.sort(key=lambda pair: (0, plain_name_rank(pair[1])) if pair[1] else (1, ()))
    taken: set[str] = set()
    named = []
    for entry, manifest in pairs:
        implied = [manifest.served_name] if manifest and manifest.name in entry.names else []
        if names := [n for n in dict.fromkeys([*implied, *entry.names]) if n not in taken]:
            taken.update(names)
            named.append(replace(entry, names=names))
    return named


def _named(entries: list[ConfigEntry], name: str, may_rename: bool) -> list[ConfigEntry]:
    if found := next((entry for entry in entries if name in entry.names), None):
        return [found]
    return [replace(entries[0], names=[name])] if len(entries) == 1 and may_rename else []


def resolve(entry: ConfigEntry, options: ServeOptions, device: str | None = None) -> ModelSpec:
    """Turns an entry into the spec that the server runs, or raises if it cannot be served.

    Each setting comes from `options`, else the config, else the manifest, else what fits in memory.
    """
    if entry.fault:
        raise InputError(entry.fault)
    manifest, folder = manifest_of(entry), _folder_of(entry)
    for path, damage in (manifest.cut_files(folder) if manifest else {}).items():
        if is_model_file(path):
            raise InputError(f"in {folder}, {damage}; {DAMAGE_REMEDY}")
    facts = read_facts(entry.format, entry.path)
    device = device or entry.device or (manifest.device if manifest else "CPU")
    device = resolve_device(entry.format, device)
    if refusal := why_no_split(entry.format, device, options):
        raise InputError(f"serve.{refusal[0]} cannot be set for {entry.names[0]}: {refusal[1]}")
    if manifest:
        proven = manifest.serving.pinned() | {"max_tokens": manifest.serving.max_tokens}
        settings = proven | entry.limits
        settings["kv_cache"] = entry.kv_cache or manifest.serving.kv_cache
    else:
        # Another server's max_num_seqs caps a shared pool; it does not size one.
        settings = entry.limits | ({} if "context" in entry.limits else {"parallel": None})
        # An IR that names no precision gets the runtime's own choice, which on a CPU is 8 bits.
        narrow = facts.shape.narrow_cache and device == "CPU"
        settings["kv_cache"] = entry.kv_cache or ("q8" if narrow else "f16")
    if context := settings.get("context"):
        settings["context"] = min(context, facts.shape.max_context)
    if parallel := settings.get("parallel"):
        settings["parallel"] = min(parallel, MAX_PARALLEL)
    settings["context"] = settings.get("context") or facts.task_config.max_input
    options = options.with_defaults(settings | (entry.split._asdict() if entry.split else {}))
    fit = fit_model(entry.format, device, facts.shape, facts.weight_bytes, options)
    if not fit.fits:
        raise MachineError(f"{entry.names[0]} does not fit: {fit.describe()}")
    task = manifest.task if manifest else "vision" if entry.projector else facts.task_config.task
    require_support(entry.format, device, task)
    embedding = manifest.serving if manifest else facts.task_config
    serving = Serving(
        pooling=(entry.pooling or embedding.pooling or "mean") if task == "embeddings" else None,
        normalize=embedding.normalize,
        context=fit.context,
        parallel=fit.parallel,
        max_tokens=options.max_tokens,
        kv_cache=options.kv_cache or "f16",
        kv_cache_bytes=fit.kv_cache_bytes,
        **fit.split_settings,
        state=facts.shape.caches.state_kind,
        stop_token_ids=manifest.serving.stop_token_ids if manifest else [],
        sampling=manifest.serving.sampling if manifest else facts.sampling,
    )
    own_memory = device_memory(entry.format, device)
    return ModelSpec(
        names=entry.names,
        format=entry.format,
        path=entry.path,
        device=device,
        serving=serving,
        task=task,
        projector=entry.projector or facts.projector,
        digest=manifest.digest if manifest else None,
        artifact=folder if manifest else None,
        listed=[f.path for f in manifest.files if is_model_file(f.path)] if manifest else None,
        proven=bool(manifest and manifest.verified),
        memory_bytes=fit.device_bytes if own_memory else fit.total_bytes,
        host_bytes=fit.host_bytes if own_memory else 0,
        device_bytes=own_memory,
    )
