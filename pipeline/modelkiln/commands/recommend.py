"""`recommend` names the best proven variant that fits a memory budget, and says why."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from modelkiln.commands import StrPath
from modelkiln.common.devices import has_device, real_device
from modelkiln.recipe.errors import validated
from modelkiln.reports.describe import describe_folder
from modelkiln.reports.report import ArtifactReport, Recommendation, Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.ranking import best_variant, outdated
from modelkiln.repository.store import find_artifact_folders
from modelkiln.repository.variants import Variant
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.memory import Fit, fit_model
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.shape import ModelShape


class _FittingArtifact(NamedTuple):
    """A proven artifact, with the settings under which it fits."""

    artifact: Artifact
    fit: Fit


def recommend(
    path: StrPath = "models", *, memory: str | int | None = None, context: int | None = None
) -> Report:
    """Chooses among one model's variants. The report's first artifact is the choice.

    `memory` is what the server may take, such as "8GB"; unset, it is what this machine has.
    `context` is the tokens that a request must hold; unset, it is each variant's own. A variant
    fits if one request does. If none is proven and fits, it raises.
    """
    asked = validated(ServeOptions, {"memory": memory, "context": context})
    name, reports = _variants_of_one_model(Path(path))
    rows = {label: report.row(label) for label, report in reports.items()}
    outcome = Report(variants=[*rows.values()], brief=True)
    fitting: dict[str, _FittingArtifact] = {}
    created = {label: r.created for label, r in reports.items() if r.verified and r.created}
    newest_first = sorted(created, key=created.__getitem__)[::-1]
    refused: dict[str, KilnError] = {
        label: GateError(why) for label, why in outdated([rows[k] for k in newest_first]).items()
    }
    for label, report in reports.items():
        if label in refused:
            continue
        try:
            fitting[label] = _sized(report, rows[label], asked)
        except KilnError as error:
            refused[label] = error
    if not fitting:
        # Too little memory outranks too long a context, and that outranks a lack of proof.
        kind = type(max(refused.values(), key=lambda error: error.exit_code))
        each = "".join(f"\n  {label}: {error}" for label, error in refused.items())
        raise outcome.failed_with(kind(f"no variant of {name} is proven and fits:{each}"))

    best, beaten = best_variant([rows[label] for label in newest_first if label in fitting])
    chosen, sized = reports.pop(best.label), fitting[best.label]
    reasons = {label: str(refused.get(label) or beaten[label]) for label in reports}
    reason = _why(sized.fit, len(fitting))
    # The other servers would read its configs, which may ask for more than the budget.
    chosen.commands = {"modelkiln": _command("serve", sized)}
    outcome.artifacts = [chosen, *reports.values()]
    outcome.recommendation = Recommendation(
        reason=reason,
        budget_bytes=sized.fit.estimate.budget,
        memory_bytes=sized.fit.device_bytes,
        context=sized.fit.context,
        parallel=sized.fit.parallel,
        passed_over={f"{name}:{label}": why for label, why in reasons.items()},
    )
    outcome.lines = [f"Ship {chosen.served_name}.", *_indented(reason, *chosen.in_words())]
    outcome.lines += _how_to_serve(sized)
    if reasons:
        outcome.lines += ["", "Passed over:", *_indented(*map(": ".join, reasons.items()))]
    return outcome


def _variants_of_one_model(path: Path) -> tuple[str, dict[str, ArtifactReport]]:
    """Gives the model's name, and its variants by their folders' names, the largest first."""
    reports = {folder: describe_folder(folder) for folder in find_artifact_folders(path)}
    models = {report.name: str(folder.parent) for folder, report in reports.items()}
    if not models:
        raise InputError(f"{path} holds no artifact; give a repository that `export` wrote")
    if len(models) > 1:
        # Each loss is from its own source, so it does not tell which model is better.
        folders = ", ".join(models.values())
        raise InputError(f"{path} holds {len(models)} models; give the folder of one: {folders}")
    by_size = sorted(reports, key=lambda folder: -reports[folder].bytes)
    return next(iter(models)), {folder.resolve().name: reports[folder] for folder in by_size}


def _sized(report: ArtifactReport, row: Variant, asked: ServeOptions) -> _FittingArtifact:
    """Sizes a variant as the `fit` gate does, and puts that memory into its row.

    It raises an error that says why, if the variant is not proven or does not fit.
    """
    if row.fault:
        raise GateError(f"it {row.result}")
    if not report.verified or not report.path:
        raise GateError(f"it is not proven yet; run `modelkiln smoke` where {report.device} is")
    artifact = Artifact.open(report.path)
    manifest, served = artifact.manifest, artifact.manifest.serving
    format, device = manifest.format, manifest.device
    if not asked.memory:
        if not has_device(format, device):
            raise MachineError(
                f"this machine cannot run it on {device}; for another, give --memory"
            )
        device = real_device(format, device)
    facts, context = read_facts(format, artifact.model_path), asked.context or served.context
    _check_context(context, manifest, facts.shape)
    options = asked.model_copy(update=served.pinned() | {"context": context, "parallel": 1})
    alone = fit_model(format, device, facts.shape, facts.weight_bytes, options, asked.memory)
    # It keeps the concurrency that it was proven with, as far as the budget allows.
    room = alone.estimate.largest_parallel(context)
    fit = replace(alone, parallel=max(1, min(served.parallel, room)))
    row.take_figures("fit", fit.figures())
    if fit.device_bytes > fit.estimate.budget:
        shorter = fit.estimate.largest_context(1)
        raise MachineError(
            f"one request of {context} tokens needs {format_size(fit.device_bytes)}, over the "
            f"budget of {format_size(fit.estimate.budget)}"
            + f"; it fits with --context {shorter}"
            * bool(shorter)
        )
    if not fit.fits:  # The host cannot hold its side of a split.
        raise MachineError(fit.describe())
    return _FittingArtifact(artifact, fit)


def _check_context(context: int, manifest: Manifest, shape: ModelShape) -> None:
    """Raises if the model, or its runtime, cannot be right at so long a context."""
    limits = {shape.max_context: "the model was trained for no more"}
    if shape.rope_switch:
        limits[shape.rope_switch] = "no runtime follows the source past LongRoPE's switch"
    if limit := manifest.context_limit:
        limits[limit.tokens] = limit.reason
    # Its maker may have accepted a longer one.
    if context > (longest := max(min(limits), manifest.serving.context)):
        raise InputError(f"its context is at most {longest} tokens, since {limits[min(limits)]}")


def _why(fit: Fit, fitting: int) -> str:
    rank = f"the best of the {fitting} that are" if fitting > 1 else "the only one that is"
    alone = replace(fit, parallel=1)
    several = f", and {format_size(fit.device_bytes)} for {fit.parallel}" * (fit.parallel > 1)
    host = f" The host needs {format_size(fit.host_bytes)} besides." * bool(fit.host_bytes)
    return (
        f"It is {rank} proven and within {format_size(fit.estimate.budget)}. On "
        f"{fit.estimate.device} it needs {format_size(alone.device_bytes)} for one request of "
        f"{fit.context} tokens{several}.{host}"
    )


def _how_to_serve(sized: _FittingArtifact) -> list[str]:
    lines = ["Serve it with:", *_indented(_command("serve", sized))]
    if changed := _changed_settings(sized):
        served = sized.artifact.manifest.serving
        proven = " and ".join(f"serve.{key}={getattr(served, key)}" for key in changed)
        lines.append(f"It was proven with {proven}. To prove the above, and put it in its configs:")
        lines += _indented(_command("smoke", sized))
    return _indented(*lines)


def _changed_settings(sized: _FittingArtifact) -> dict[str, int]:
    served = sized.artifact.manifest.serving
    settings = {"context": sized.fit.context, "parallel": sized.fit.parallel}
    return {key: value for key, value in settings.items() if value != getattr(served, key)}


def _command(verb: str, sized: _FittingArtifact) -> str:
    settings = _changed_settings(sized)
    if verb == "smoke" and "memory" in sized.artifact.recipe.serve:
        settings["memory"] = sized.fit.estimate.budget  # `fit` would hold it to the recipe's.
    flags = (f"--set serve.{key}={value}" for key, value in settings.items())
    return " ".join(["modelkiln", verb, shlex.quote(str(sized.artifact.folder)), *flags])


def _indented(*lines: str) -> list[str]:
    return [f"  {line}" for line in lines]
