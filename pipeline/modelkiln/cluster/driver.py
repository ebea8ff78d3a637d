"""The Ray driver: it plans locally, runs each target as tasks, and stores their results.

Only the driver writes to the repository.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modelkiln.cluster import ray_tasks
from modelkiln.cluster.exchange import Exchange, exchange_at
from modelkiln.cluster.portable import portable_recipe
from modelkiln.destinations.visibility import refusal, restriction
from modelkiln.flow.plan import Plan
from modelkiln.flow.planning import planned
from modelkiln.flow.preflight import ExportOptions, check_destinations
from modelkiln.flow.release import drop_failed_rungs, sign_and_publish, store
from modelkiln.flow.resources import disk_shortages, split_off_unfit_rungs
from modelkiln.recipe.model import Recipe, Target
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import Repository
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.common.telemetry import telemetry_off
from modelkiln_serve.model.layout import WORK_FOLDER

try:
    import ray

    from modelkiln.cluster.placement import ResourceRequest
except ImportError as missing:
    raise MachineError(
        '--ray needs Ray, which is not installed; run `pip install ".[ray]"` in modelkiln\'s folder'
    ) from missing

_RETRIES = 3
_POLL_SECONDS = 2
_NODE_PATIENCE_SECONDS = 120


@dataclass(frozen=True)
class _Pending:
    stub: ArtifactReport
    steps: list[tuple[ResourceRequest, Any]]
    """Each task's resource request and future, in their order."""


@dataclass(frozen=True)
class Cluster:
    exchange: Exchange
    options: ExportOptions

    def start(self, recipe: Recipe) -> Callable[[], Report]:
        """Submits the recipe's targets, and returns a function that waits for their report."""
        with start_run(self.options.progress, compute="cpu") as run, planned(recipe, run) as plan:
            check_destinations(recipe, plan, self.options)
            self._refuse_exposure(plan)
            plan, unfit = split_off_unfit_rungs(plan, partial(self._shortages, plan))
            requests = [self._placeable_requests(plan, target) for target in plan.targets]
            if lacking := disk_shortages((self.options.out, plan.output_bytes)):
                raise MachineError("\n".join(lacking))
            pending = list(map(partial(self._submit, recipe, plan), plan.targets, requests))
            return partial(self._collect, recipe, plan, pending, unfit)

    def _refuse_exposure(self, plan: Plan) -> None:
        """Raises if others might read private or gated weights while they lie in the exchange."""
        terms, exchange = plan.source.terms, self.exchange
        if self.options.public or not restriction(terms):
            return
        if reason := refusal(plan.name, terms, exchange.address, exchange.visibility()):
            raise InputError(f"--exchange: {reason}")

    def _requests(self, plan: Plan, target: Target) -> list[ResourceRequest]:
        requests = [ResourceRequest(plan.export_memory(target))]
        if not self.options.defer_smoke:
            requests.append(ResourceRequest.on_device(target.device, *plan.proving_memory(target)))
        return requests

    def _shortages(self, plan: Plan, target: Target) -> list[str]:
        """Says why no node can take the target, or why it exceeds its own `serve.memory`."""
        found = [request.unschedulable_reason() for request in self._requests(plan, target)]
        is_judged = target.serve.memory and "fit" not in target.gates.skip
        if is_judged and not (fit := plan.fit(target)).fits:
            found.append(fit.describe())
        return [reason for reason in found if reason]

    def _placeable_requests(self, plan: Plan, target: Target) -> list[ResourceRequest]:
        requests = self._requests(plan, target)
        for reason in filter(None, map(ResourceRequest.unschedulable_reason, requests)):
            raise MachineError(f"cannot place {plan.name}:{target.variant_name}: {reason}")
        return requests

    def _submit(
        self, recipe: Recipe, plan: Plan, target: Target, requests: list[ResourceRequest]
    ) -> _Pending:
        own = portable_recipe(recipe, plan, target)
        args = ray_tasks.TaskArgs(own, self.exchange, self.options.reuse, version("modelkiln"))
        pending = _Pending(plan.stub(target), [])
        for task, request in zip((ray_tasks.build, ray_tasks.prove), requests, strict=False):
            name = f"{task.__name__} {pending.stub.served_name}"
            remote = ray.remote(task).options(name=name, max_retries=_RETRIES, **request.options())
            earlier = (future for _, future in pending.steps)
            pending.steps.append((request, remote.remote(args, *earlier)))
        return pending

    def _collect(
        self, recipe: Recipe, plan: Plan, targets: list[_Pending], unfit: list[ArtifactReport]
    ) -> Report:
        report, rungs = Report(), {rung for ladder in plan.ladders for rung in ladder}
        errors: list[KilnError] = []
        for pending in targets:
            with self.options.progress.stage(f"Waiting for {pending.stub.served_name}"):
                result = _wait(pending)
            try:
                if result.error:
                    raise result.error
                report.artifacts.append(self._receive(result, pending.stub))
            except KilnError as error:
                gates = result.report.gates if result.error and result.report else []
                cases = result.report.cases if result.report else []
                failed: dict[str, object] = {"gates": gates, "cases": cases}
                # A gate's verdict on one of several alternatives must not hold the others back.
                is_alternative = recipe.is_list_of_quants or pending.stub.variant in rungs
                is_verdict = isinstance(error, GateError) and any(
                    gate.status == "failed" for gate in gates
                )
                if not (is_alternative and is_verdict):
                    errors.append(error)
                    failed["error"] = str(error)
                report.artifacts.append(pending.stub.model_copy(update=failed))
        drop_failed_rungs(plan, report, unfit, self.options.out)
        with report.kept_on_failure():
            sign_and_publish(recipe, report, errors, self.options)
        return report

    def _receive(self, result: ray_tasks.TaskResult, stub: ArtifactReport) -> ArtifactReport:
        assert result.listing and result.report
        repository = Repository(self.options.out)
        with repository.staging() as root:
            self.exchange.get(result.listing, folder := root / stub.name / stub.variant)
            return store(
                Artifact.open(folder), repository, result.report.reused, result.report.cases
            )


def _wait(pending: _Pending) -> ray_tasks.TaskResult:
    def failure(reason: object) -> ray_tasks.TaskResult:
        for _, future in pending.steps:
            ray.cancel(future, force=True)
        return ray_tasks.TaskResult(error=MachineError(f"{pending.stub.served_name}: {reason}"))

    for request, future in pending.steps:
        placeable = time.monotonic()
        while not ray.wait([future], timeout=_POLL_SECONDS)[0]:
            if not (reason := request.unschedulable_reason()):
                placeable = time.monotonic()
            elif time.monotonic() - placeable > _NODE_PATIENCE_SECONDS:
                return failure(f"its node was lost, and {reason}")
    try:
        result: ray_tasks.TaskResult = ray.get(future)
    except ray.exceptions.RayError as error:
        return failure(f"Ray gave its task up: {str(error).strip().splitlines()[-1]}")
    return result


@contextmanager
def connect(address: str, place: str | None, options: ExportOptions) -> Iterator[Cluster]:
    """Connects to Ray and opens the exchange for the length of the block.

    If the calling program has already connected to Ray, that connection is used and left open.
    """
    exchange = exchange_at(place or str(Path(options.out, WORK_FOLDER, "exchange")))
    connects = not ray.is_initialized()
    if connects:
        with telemetry_off(), options.progress.stage(f"Connecting to Ray at {address}"):
            try:
                ray.init(address.strip(), logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise MachineError(f"cannot use Ray at {address}: {error}") from error
    try:
        exchange.open()
        yield Cluster(exchange, options)
    finally:
        if connects:
            ray.shutdown()
        exchange.remove()
