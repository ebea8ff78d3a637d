"""From converted files to an artifact: its manifest, serving configs, licence and reference."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modelkiln.common.devices import fit_here
from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS
from modelkiln.gates.tensors import precision_figures
from modelkiln.recipe.model import Target
from modelkiln.repository.artifact import LICENCE_FILE, Artifact
from modelkiln.repository.consumers import consumers_of, render_configs
from modelkiln.source.licence import read_licence
from modelkiln.source.reference import REFERENCE_FILE, Reference
from modelkiln_serve.chat.tool_formats import ovms_parsers
from modelkiln_serve.model.files import read_facts, sampling_defaults
from modelkiln_serve.model.manifest import MANIFEST_FILE, Manifest, SourceRecord
from modelkiln_serve.model.settings import ServeOptions, Serving


def _recorded_recipe(plan: Plan, target: Target) -> dict[str, Any]:
    """No local path, and no command: `smoke` acts on this record, on whichever machine."""
    gates = target.gates.model_dump(mode="json", exclude={"text", "server_command"})
    return {
        "source": {
            "model": plan.source.origin.model_id,
            "revision": plan.source.origin.commit,
            "trust_remote_code": plan.source.trust_remote_code,
        },
        "name": plan.name,
        "target": _without_paths(target.model_dump(exclude={"serve", "gates"}, exclude_none=True)),
        "serve": target.serve.model_dump(exclude_none=True),
        "gates": gates,
        "own_text": bool(target.gates.text),
        "own_server": bool(target.gates.server_command),
    }


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return value.name if isinstance(value, Path) else value


def draft_manifest(plan: Plan, target: Target) -> Manifest:
    """What is known before converting; `package` fills in the rest."""
    source, tokenizer, task_config = plan.source, plan.info.tokenizer, plan.info.task_config
    return Manifest(
        name=plan.name,
        variant=target.variant_name,
        default=target.default,
        format=target.format,
        quant=target.quant,
        device=target.device,
        task=plan.info.task,
        entrypoint="unbuilt",
        source=SourceRecord(
            model=source.origin.model_id,
            commit=source.origin.commit,
            adapter=source.adapter.origin.default_name if source.adapter else None,
            architecture=plan.info.architecture,
            parameters=plan.parameters,
            **read_licence(source.folder),
        ),
        recipe=_recorded_recipe(plan, target),
        tools={"modelkiln": version("modelkiln")},
        serving=Serving(
            context=1,
            parallel=1,
            max_tokens=target.serve.max_tokens,
            stop_token_ids=tokenizer.stop_ids,
            sampling=sampling_defaults(source.generation_config),
            pooling=(task_config.pooling or "mean") if task_config.task == "embeddings" else None,
            normalize=task_config.normalize,
            parsers=ovms_parsers(tokenizer.template),
        ),
    )


def size_serving(artifact: Artifact, options: ServeOptions) -> dict[str, bytes]:
    """Sizes the manifest to this machine's device, and returns the configs that follow from it."""
    manifest = artifact.manifest
    facts = read_facts(manifest.format, artifact.model_path)
    fit = fit_here(manifest.format, manifest.device, facts.shape, facts.weight_bytes, options)
    sizes = {"context": fit.context, "parallel": fit.parallel, "kv_cache_bytes": fit.kv_cache_bytes}
    manifest.serving = manifest.serving.model_copy(update=sizes)
    return {
        name: data
        for consumer in consumers_of(manifest)
        for name, data in consumer.artifact_files(manifest).items()
    }


def write_trial_configs(root: Path, artifact: Artifact) -> None:
    """Makes `root` a repository of this one artifact, for the smoke server to start from."""
    (artifact.folder / MANIFEST_FILE).write_bytes(artifact.manifest.to_bytes())
    for name, content in render_configs(root, [artifact.manifest]).items():
        (root / name).write_bytes(content)


def package(artifact: Artifact, plan: Plan, target: Target, reference: Reference) -> None:
    manifest, folder = artifact.manifest, artifact.folder
    for file in plan.source.folder.iterdir():
        if LICENCE_FILE.fullmatch(file.name):
            shutil.copyfile(file, folder / file.name)
    (folder / REFERENCE_FILE).write_bytes(reference.model_dump_json().encode())
    facts = read_facts(manifest.format, artifact.model_path)
    manifest.tensors = BACKENDS[manifest.format].inventory(artifact.model_path)
    manifest.projector = facts.projector.name if facts.projector else None
    manifest.weight_bytes = facts.weight_bytes
    manifest.bits_per_weight = precision_figures(manifest.tensors, facts.stored_bytes)[
        "bits_per_weight"
    ]
    for name, content in size_serving(artifact, target.serve).items():
        (folder / name).write_bytes(content)
