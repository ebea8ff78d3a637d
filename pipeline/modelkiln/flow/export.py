"""One export, top to bottom."""

from dataclasses import replace

from modelkiln.flow.build import build
from modelkiln.flow.options import ExportOptions
from modelkiln.flow.package import package
from modelkiln.flow.plan import planned
from modelkiln.flow.preflight import check_destinations, check_machine
from modelkiln.flow.prove import prove
from modelkiln.flow.release import sign_and_publish, store
from modelkiln.flow.resources import check_resources
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import Report
from modelkiln.repository.store import Repository
from modelkiln.source.fetch import fetch_source
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache.pruning import trimmed_afterwards
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import KilnError


def export_recipe(recipe: Recipe, options: ExportOptions) -> Report:
    report, repository = Report(), Repository(options.out)
    errors: list[KilnError] = []
    check_machine(recipe, options.defer_smoke)
    with (
        trimmed_afterwards(),
        start_run(options.progress, options.reuse) as run,
        report.kept_on_failure(),
        planned(recipe, run) as plan,
    ):
        check_destinations(recipe, plan, options)
        check_resources(plan, options.out, deferred=options.defer_smoke)
        source = fetch_source(plan.source, run)
        plan = replace(plan, source=source, info=source.info)
        run = replace(run, step_seconds=plan.step_seconds)
        for target in plan.targets:
            run.progress.note(f"Exporting {plan.id_of(target).served_name}")
            try:
                built = build(plan, source, target, run)
                with repository.staging() as root:
                    packaged = package(plan, target, built, root, options.defer_smoke)
                    artifact, reused = prove(
                        packaged, plan, target, built, run, options.defer_smoke
                    )
                    if any(gate.status == "failed" for gate in artifact.manifest.gates):
                        made = plan.stub(target, gates=artifact.manifest.gates, kept=run.folder)
                    else:
                        made = store(artifact, repository, built.chosen.weights.reused + reused)
            except SourceError:
                raise
            except KilnError as error:  # The other targets may still come through.
                errors.append(error)
                made = plan.stub(target, error=str(error))
            report.artifacts.append(made)
        sign_and_publish(recipe, report, errors, options)
    return report
