"""Makes an artifact of model files, by adding its manifest, configs, licence and reference."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modelkiln.cases.model import CASES_FILE
from modelkiln.common.devices import fit_here, real_device
from modelkiln.flow.build import BuildOutputs
from modelkiln.flow.plan import Plan
from modelkiln.formats import INSPECTORS
from modelkiln.gates.tensors import precision_figures
from modelkiln.recipe.model import Target
from modelkiln.recipe.recorded import RecordedRecipe
from modelkiln.repository.artifact import LICENCE_FILE, Artifact, describe_files
from modelkiln.repository.consumers import consumers_of, render_configs
from modelkiln.repository.consumers.ovms_parsers import parsers_for
from modelkiln.source.reference import SCORES_FILE
from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.encoder_steps import read_steps
from modelkiln_serve.model.files import engine_path, read_facts, sampling_defaults
from modelkiln_serve.model.manifest import (
    MANIFEST_FILE,
    REFERENCE_FILE,
    ContextLimit,
    Manifest,
    SourceRecord,
)
from modelkiln_serve.model.settings import Format, ServeOptions, Serving


def package(
    plan: Plan, target: Target, built: BuildOutputs, root: Path, deferred: bool
) -> Artifact:
    """Makes `root` a repository of this one artifact, which is not yet proven or sealed."""
    folder = root / plan.id_of(target).location
    (weights := built.weights).copy_to(folder)
    for file in plan.source.folder.iterdir():
        if LICENCE_FILE.fullmatch(file.name):
            shutil.copyfile(file, folder / file.name)
    (folder / REFERENCE_FILE).write_bytes(built.source.reference.model_dump_json().encode())
    if deferred and built.source.scores:
        shutil.copyfile(built.source.scores, folder / SCORES_FILE)
    if built.cases and (deferred or target.gates.record_cases):
        (folder / CASES_FILE).write_bytes(
            built.cases.model_dump_json(exclude_defaults=True).encode()
        )
    path = engine_path(folder, weights.record.entrypoint)
    manifest = _manifest(plan, target, built, path)
    # The configs pin what is proven. A deferred AUTO is for the other machine to resolve.
    manifest.device = (
        Device.parse(target.device).name if deferred else real_device(target.format, target.device)
    )
    steps = read_steps(path)
    reasons = ((each.name, each.why_not(manifest, steps)) for each in consumers_of(manifest))
    manifest.left_out = {name: reason for name, reason in reasons if reason}
    for name, content in serving_files(manifest).items():
        (folder / name).write_bytes(content)
    artifact = Artifact(folder, manifest).updated(files=describe_files(folder, weights.digests))
    write_trial_configs(root, artifact)
    return artifact


def _manifest(plan: Plan, target: Target, built: BuildOutputs, path: Path) -> Manifest:
    record = built.weights.record
    source, origin, info = plan.source, plan.source.origin, plan.info
    facts, tensors = read_facts(target.format, path), INSPECTORS[target.format].inventory(path)
    keys: dict[str, object] = {"model": origin.model_id, "revision": origin.commit}
    keys |= {"text_only": True} if source.normalised.text_only else {}
    keys |= {"transformers": source.normalised.transformers} if source.normalised.is_pinned else {}
    recipe = RecordedRecipe.of(
        keys | {"trust_remote_code": source.trust_remote_code}, plan.name, target, plan.keep
    )
    return Manifest(
        **dict(plan.id_of(target)),
        **target.model_dump(include={"default", "quant", "device"}),
        task=info.task,
        entrypoint=record.entrypoint,
        projector=facts.projector.name if facts.projector else None,
        source=SourceRecord(
            model=origin.model_id,
            commit=origin.commit,
            adapter=source.adapter.origin.default_name if source.adapter else None,
            folder=None if origin.model_id else origin.default_name,
            fingerprint=built.source_fingerprint,
            dequantized=source.normalised.dequantized,
            transformers=source.normalised.transformers,
            architecture=info.architecture,
            parameters=plan.info.parameters,
            **dict(source.terms),
        ),
        recipe=recipe.model_dump(exclude_unset=True),
        tools={"modelkiln": version("modelkiln")} | record.tools,
        quantization=record.quantization,
        context_limit=record.context_limit,
        oldest_release=INSPECTORS[target.format].oldest_release(path),
        serving=Serving(
            **sized_for(target.format, target.device, path, target.serve, record.context_limit),
            max_tokens=target.serve.max_tokens,
            kv_cache=target.serve.kv_cache or "f16",
            state=facts.shape.caches.state_kind,
            stop_token_ids=info.tokenizer.stop_ids,
            sampling=sampling_defaults(
                read_optional_json(source.folder / "generation_config.json")
            ),
            pooling=(info.task_config.pooling or "mean") if info.task == "embeddings" else None,
            normalize=info.task_config.normalize,
            parsers=parsers_for(info.tokenizer.template),
        ),
        weight_bytes=facts.weight_bytes,
        bits_per_weight=precision_figures(tensors, facts.stored_bytes)["bits_per_weight"],
        tensors=tensors,
    )


def sized_for(
    format: Format, device: str, path: Path, options: ServeOptions, limit: ContextLimit | None
) -> dict[str, Any]:
    """Returns the keys of `Serving` that depend on this machine's device."""
    facts = read_facts(format, path)
    shape = facts.shape
    if limit and not options.context:
        shape = shape.model_copy(update={"max_context": min(shape.max_context, limit.tokens)})
    fit = fit_here(format, device, shape, facts.weight_bytes, options)
    sizes = {"context": fit.context, "parallel": fit.parallel, "kv_cache_bytes": fit.kv_cache_bytes}
    return sizes | fit.split_settings


def serving_files(manifest: Manifest) -> dict[str, bytes]:
    each = (consumer.artifact_files(manifest) for consumer in consumers_of(manifest))
    return {name: content for files in each for name, content in files.items()}


def leave_out(artifact: Artifact, root: Path, consumer: str, reason: str) -> Artifact:
    """Takes a newly packaged artifact out of one server's configs."""
    without = artifact.updated(left_out=artifact.manifest.left_out | {consumer: reason})
    gone = serving_files(artifact.manifest).keys() - serving_files(without.manifest).keys()
    for name in gone:
        (artifact.folder / name).unlink()
    without = without.updated(files=[f for f in without.manifest.files if f.path not in gone])
    write_trial_configs(root, without)
    return without


def write_trial_configs(root: Path, artifact: Artifact) -> None:
    """Makes `root` a repository of this one artifact, for the smoke server to start from."""
    (artifact.folder / MANIFEST_FILE).write_bytes(artifact.manifest.to_bytes())
    for name, content in render_configs(root, [artifact.manifest]).items():
        (root / name).write_bytes(content)
