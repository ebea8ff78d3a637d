"""Ends an export: stores its artifacts, drops failed rungs, signs and publishes."""

from pathlib import Path

from modelkiln.common.case_result import CaseResult
from modelkiln.destinations.sending import publish_artifacts
from modelkiln.flow.plan import Plan
from modelkiln.flow.preflight import ExportOptions
from modelkiln.recipe.model import Recipe
from modelkiln.reports.comparison import with_comparison
from modelkiln.reports.describe import describe_placed, served_names
from modelkiln.reports.report import ArtifactReport, Report, combined
from modelkiln.repository.admission import admit
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import Repository
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.model.layout import is_artifact


def store(
    artifact: Artifact, repository: Repository, reused: list[str], cases: list[CaseResult]
) -> ArtifactReport:
    made = describe_placed(admit(artifact, repository))
    made.reused = sorted(reused)
    return made.with_cases(cases)


def drop_failed_rungs(plan: Plan, report: Report, unfit: list[ArtifactReport], out: Path) -> None:
    """Marks the rungs that failed a gate or were `unfit` to make as dropped, and lists them last.

    A ladder of which no rung came through has failed, so its rungs are left as failures.
    """
    report.artifacts += unfit
    stored = {made.variant for made in report.artifacts if made.path}
    spare = {rung for rungs in plan.ladders if stored.intersection(rungs) for rung in rungs}
    report.lines += plan.notes
    for made in report.artifacts:
        if made.variant in spare and not (made.path or made.error):
            # The run's folder is kept only if the command fails.
            made.dropped, made.kept = True, None
            if is_artifact(out / made.name / made.variant):
                report.lines.append(f"{made.served_name} stays as an earlier export made it.")
    report.artifacts.sort(key=lambda made: made.dropped)


def sign_and_publish(
    recipe: Recipe, report: Report, errors: list[KilnError], options: ExportOptions
) -> None:
    """Signs and publishes the stored artifacts, and raises if a target failed.

    After a failure nothing is published, unless only gates failed, for some of `--quant A,B`.
    """
    if len(report.artifacts) > 1:
        for made in report.artifacts:  # A later target may have taken the plain name.
            if made.names and made.path:
                made.names = served_names(Artifact.open(made.path))
        with_comparison(report, [made.variant for made in report.artifacts])
    # Targets that shared a step share its error.
    failures = list({str(error): error for error in errors}.values()) + report.gate_failures()
    stored = [made for made in report.artifacts if made.path]
    if not failures or (stored and recipe.is_list_of_quants and not errors):
        try:
            _sign_and_publish(recipe, stored, options)
        except KilnError as error:
            if not failures:
                raise
            failures.append(error)
    if failures:
        raise report.failed_with(combined(failures))


def _sign_and_publish(recipe: Recipe, stored: list[ArtifactReport], options: ExportOptions) -> None:
    if options.defer_smoke:
        if recipe.publish:
            options.progress.note("Not published: run `modelkiln smoke`, then `modelkiln publish`")
        return
    artifacts = [Artifact.open(made.path) for made in stored if made.path]
    if options.signer:
        for artifact in artifacts:
            # The user's own files may lie there, and a signature over them holds nowhere else.
            artifact.require_proven()
            options.signer.sign(artifact.folder)
    for place in recipe.publish:
        syncs = publish_artifacts(
            artifacts,
            place,
            public=options.public,
            plain_http=options.plain_http,
            progress=options.progress,
        )
        for made, sync in zip(stored, syncs, strict=True):
            made.published.append(sync.address)
            made.replaced += [sync.replaces] if sync.replaces else []
            made.deleted += sync.deleted
            made.lines += sync.notes
