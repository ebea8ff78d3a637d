"""Exports one recipe, from its plan to its published artifacts."""

from dataclasses import replace
from functools import cache, partial

from modelkiln.flow.build import build
from modelkiln.flow.conversion import Conversions
from modelkiln.flow.package import package
from modelkiln.flow.planning import planned
from modelkiln.flow.preflight import ExportOptions, check_destinations, check_machine
from modelkiln.flow.prove import prove
from modelkiln.flow.release import drop_failed_rungs, sign_and_publish, store
from modelkiln.flow.resources import check_resources, expected_time
from modelkiln.flow.weights import WeightMaker
from modelkiln.gates.runner import as_result, case_results, reused_gates
from modelkiln.recipe.model import Recipe, Target
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.store import Repository
from modelkiln.source.fetch import fetch_source
from modelkiln.source.stages import runnable
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache.pruning import trimmed_afterwards
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import KilnError


def export_recipe(recipe: Recipe, options: ExportOptions) -> Report:
    """Plans a recipe, fetches its source, exports each target, and publishes the results."""
    report = Report()
    errors: list[KilnError] = []
    check_machine(recipe, options.defer_smoke)
    with (
        trimmed_afterwards(),
        start_run(options.progress, options.reuse, options.compute) as run,
        report.kept_on_failure(),
        planned(recipe, run) as plan,
    ):
        check_destinations(recipe, plan, options)
        plan, unfit = check_resources(plan, options.out, deferred=options.defer_smoke)
        for note in (*plan.notes, expected_time(plan)):
            run.progress.note(note)
        source = runnable(fetch_source(plan.source, run), run)
        plan = replace(plan, source=source, info=source.info)
        conversions = Conversions(plan, source, run)
        maker = WeightMaker(plan, source, run, conversions.of, conversions.is_sound)
        for target in plan.targets:
            run.progress.note(f"Exporting {plan.id_of(target).served_name}")
            try:
                made = _export_target(target, conversions, maker, options)
            except SourceError:
                raise
            except KilnError as error:  # The other targets may still come through.
                errors.append(error)
                made = plan.stub(target, error=str(error))
            report.artifacts.append(made)
        drop_failed_rungs(plan, report, unfit, options.out)
        sign_and_publish(recipe, report, errors, options)
    return report


def _export_target(
    target: Target, conversions: Conversions, maker: WeightMaker, options: ExportOptions
) -> ArtifactReport:
    """Converts, builds, packages and proves one target, and stores it if no gate fails."""
    plan, run, deferred = maker.plan, maker.run, options.defer_smoke
    if (conversion := conversions.prove(target)) and conversion.problems:
        gates = [as_result("conversion", conversion, target.gates.strict)]
        return plan.stub(target, gates=gates, kept=run.folder)
    weights = cache(partial(maker.weights, target))
    built = build(plan, maker.source, target, run, conversions.of, weights)
    with (repository := Repository(options.out)).staging() as root:
        packaged, is_rung = package(plan, target, built, root, deferred), plan.is_rung(target)
        artifact, verdicts = prove(packaged, target, built, conversion, run, deferred, is_rung)
        if any(verdict.result.status == "failed" for verdict in verdicts):
            made = ArtifactReport.of(artifact.manifest, None).with_cases(case_results(verdicts))
            return made.model_copy(update={"kept": run.folder})
        reused = built.weights.reused + reused_gates(verdicts)
        return store(artifact, repository, reused, case_results(verdicts))
