"""Makes the plan of an export, and refuses all that it can before a weight is downloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from modelkiln.cases.reading import cases_for, read_cases
from modelkiln.flow.benchmarks import check_benchmarks
from modelkiln.flow.ladder import distinct_rungs
from modelkiln.flow.memory_budget import with_memory_budget
from modelkiln.flow.plan import Plan, stub_report
from modelkiln.formats import BACKENDS
from modelkiln.quantize.overlap import check_calibration_text
from modelkiln.recipe.keys import LADDER
from modelkiln.recipe.model import Recipe, Target
from modelkiln.reports.report import Report
from modelkiln.source.describe import get_model_info
from modelkiln.source.headers import check_headers
from modelkiln.source.prompts import quality_texts
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source, open_source
from modelkiln.source.spec import find_compute
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import InputError, MachineError
from modelkiln_serve.engines import require_library
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.manifest import GateResult
from modelkiln_serve.model.names import name_from


@contextmanager
def planned(recipe: Recipe, run: Run) -> Iterator[Plan]:
    """Opens the source and yields the plan.

    A `SourceError`, here or in the caller's block, becomes a failed `source` gate.
    """
    targets, options = recipe.merged_targets(), recipe.source
    name = recipe.name or name_from(Path(options.model).name)
    for target in targets:
        quality_texts(target.gates.text)
        check_calibration_text(target)
        if file := _cases_file(target):
            read_cases(file)
    try:
        with open_source(recipe, run) as source:
            name = recipe.name or (source.adapter or source).origin.default_name
            info = get_model_info(source, run)
            check_headers(source.tensors, info)
            _refuse_unsupported(targets, source, info, run)
            fitted, ladders, notes = _expanded(targets, info)
            files = {target.variant_name: _cases_file(target) for target in fitted}
            cases = {variant: cases_for(info.task, f) for variant, f in files.items() if f}
            compute = find_compute(run)
            plan = Plan(name, source, info, fitted, cases, recipe.keep, compute, ladders, notes)
            for target in fitted:
                plan.method(target)
                check_benchmarks(target, info, run)
            yield plan
    except SourceError as error:
        gates = [GateResult(gate="source", status="failed", message=str(error))]
        stubs = [stub_report(name, target, gates=gates, kept=run.folder) for target in targets]
        failure = SourceError(f"{options.model} failed the source gate: {error}")
        raise Report(artifacts=stubs).failed_with(failure) from error


def _cases_file(target: Target) -> Path | None:
    if "min_pass_rate" in target.gates.model_fields_set and not target.gates.cases:
        raise InputError("gates.min_pass_rate needs gates.cases, the file of the cases")
    return None if "cases" in target.gates.skip else target.gates.cases


def _expanded(
    targets: list[Target], info: ModelInfo
) -> tuple[list[Target], list[list[str]], list[str]]:
    """Returns the targets fitted to the model, each ladder's variants, and notes on those.

    A target that the recipe names takes the place of a rung that has its variant.
    """
    named = [_fitted(target, info) for target in targets if target.quant != LADDER]
    _refuse_same_variant(named)
    by_variant = {target.variant_name.lower(): target for target in named}
    in_order: dict[str, Target] = {}
    ladders, notes = [], []
    for target in targets:
        rungs, said = distinct_rungs(target, info) if target.quant == LADDER else ([], [])
        fitted = [_fitted(each, info) for each in rungs or [target]]
        in_order |= {each.variant_name.lower(): each for each in fitted}
        if own := [r.variant_name for r in rungs if r.variant_name.lower() not in by_variant]:
            ladders.append(own)
        notes += said
    return list((in_order | by_variant).values()), ladders, notes


def _fitted(target: Target, info: ModelInfo) -> Target:
    """Fills in the keys of a target that depend on the model: quant, context and size budget."""
    if reason := Device.parse(target.device).why_not(info.task):
        raise InputError(reason)
    if not info.is_decoder:  # Encoders are small, and 4 bits cost them much of their accuracy.
        target = target.with_default_quant(BACKENDS[target.format].eight_bit_quant)
    if (tuned_for := info.task_config.max_input) and not target.serve.context:
        context = min(tuned_for, info.shape.max_context)
        target = target.model_copy(
            update={"serve": target.serve.model_copy(update={"context": context})}
        )
    return with_memory_budget(BACKENDS[target.format].resolve_defaults(target, info), info)


def _refuse_same_variant(targets: list[Target]) -> None:
    variants = [target.variant_name.lower() for target in targets]
    if twice := [t.variant_name for t in targets if variants.count(t.variant_name.lower()) > 1]:
        raise InputError(
            f"two targets have the variant {twice[0]}, since an encoder gets 8 bits by default; "
            "set `quant` or `variant`"
        )


def _refuse_unsupported(targets: list[Target], source: Source, info: ModelInfo, run: Run) -> None:
    """Refuses a model that a target's format cannot take, and says if the other format can."""
    for format in dict.fromkeys(target.format for target in targets):
        require_library(format)
        if not (reason := BACKENDS[format].unsupported_reason(source, info, run)):
            continue
        for other in (name for name in BACKENDS if name != format):
            try:
                require_library(other)
                refused = BACKENDS[other].unsupported_reason(source, info, run)
            except MachineError:
                reason += f"; whether --format {other} can take it could not be checked here"
            else:
                reason += (
                    f"; --format {other} {'cannot take it either' if refused else 'can take it'}"
                )
        if info.task == "vision":
            reason += "; source.text_only exports its decoder alone"
        raise InputError(reason)
