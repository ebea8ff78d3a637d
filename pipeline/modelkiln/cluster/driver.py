"""Plans here, runs each target as Ray tasks, and alone writes what comes back to the repository."""

import logging
import os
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
from modelkiln.flow.export import Export, check_places, conclude
from modelkiln.flow.plan import Plan, artifact_stub, planned
from modelkiln.flow.resources import disk_shortages
from modelkiln.recipe.model import Recipe, Target
from modelkiln.reports.describe import describe
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.admission import admit
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.store import WORK_FOLDER, Repository
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import KilnError, MachineError

try:
    import ray

    from modelkiln.cluster.placement import Demand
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
    steps: list[tuple[Demand, Any]]
    """Each task's demand and future, in their order."""


@dataclass(frozen=True)
class Cluster:
    exchange: Exchange
    export: Export

    def start(self, recipe: Recipe) -> Callable[[], Report]:
        """Submits the recipe's targets, and gives what waits for them."""
        with start_run(self.export.progress) as run, planned(recipe, run) as plan:
            check_places(recipe, plan, self.export)
            demands = [self._demands(plan, target) for target in plan.targets]
            if lacking := disk_shortages((self.export.out, plan.output_bytes)):
                raise MachineError("\n".join(lacking))
            submit = partial(self._submit, recipe, plan)
            return partial(self._collect, recipe, list(map(submit, plan.targets, demands)))

    def _demands(self, plan: Plan, target: Target) -> list[Demand]:
        demands = [Demand(plan.export_memory(target))]
        if not self.export.defer_smoke:
            demands.append(Demand.on_device(target.device, *plan.proving_memory(target)))
        for obstacle in filter(None, map(Demand.obstacle, demands)):
            raise MachineError(f"cannot place {plan.name}:{target.variant_name}: {obstacle}")
        return demands

    def _submit(
        self, recipe: Recipe, plan: Plan, target: Target, demands: list[Demand]
    ) -> _Pending:
        own = portable_recipe(recipe, plan, target)
        order = ray_tasks.Order(own, self.exchange, self.export.reuse, version("modelkiln"))
        pending = _Pending(artifact_stub(plan.name, target), [])
        for task, demand in zip((ray_tasks.build, ray_tasks.prove), demands, strict=False):
            name = f"{task.__name__} {pending.stub.served_name}"
            remote = ray.remote(task).options(name=name, max_retries=_RETRIES, **demand.options())
            earlier = (future for _, future in pending.steps)
            pending.steps.append((demand, remote.remote(order, *earlier)))
        return pending

    def _collect(self, recipe: Recipe, targets: list[_Pending]) -> Report:
        report = Report()
        errors: list[KilnError] = []
        for pending in targets:
            with self.export.progress.stage(f"Waiting for {pending.stub.served_name}"):
                parcel = _wait(pending)
            try:
                if parcel.error:
                    raise parcel.error
                report.artifacts.append(self._receive(parcel, pending.stub))
            except KilnError as error:
                errors.append(error)
                gates = parcel.report.gates if parcel.error and parcel.report else []
                failed = {"gates": gates, "error": str(error)}
                report.artifacts.append(pending.stub.model_copy(update=failed))
        with report.kept_on_failure():
            conclude(recipe, report, errors, self.export)
        return report

    def _receive(self, parcel: ray_tasks.Parcel, stub: ArtifactReport) -> ArtifactReport:
        assert parcel.listing and parcel.report
        repository = Repository(self.export.out)
        with repository.staging() as root:
            self.exchange.get(parcel.listing, folder := root / stub.name / stub.variant)
            report = describe(admit(Artifact.open(folder), repository))
        return report.model_copy(update={"reused": parcel.report.reused})


def _wait(pending: _Pending) -> ray_tasks.Parcel:
    def failure(reason: object) -> ray_tasks.Parcel:
        for _, future in pending.steps:
            ray.cancel(future, force=True)
        return ray_tasks.Parcel(error=MachineError(f"{pending.stub.served_name}: {reason}"))

    for demand, future in pending.steps:
        placeable = time.monotonic()
        while not ray.wait([future], timeout=_POLL_SECONDS)[0]:
            if not (obstacle := demand.obstacle()):
                placeable = time.monotonic()
            elif time.monotonic() - placeable > _NODE_PATIENCE_SECONDS:
                return failure(f"its node was lost, and {obstacle}")
    try:
        parcel: ray_tasks.Parcel = ray.get(future)
    except ray.exceptions.RayError as error:
        return failure(f"Ray gave its task up: {str(error).strip().splitlines()[-1]}")
    return parcel


@contextmanager
def connect(address: str, place: str | None, export: Export) -> Iterator[Cluster]:
    """A program that has connected to Ray by itself keeps that connection."""
    exchange = exchange_at(place or str(Path(export.out, WORK_FOLDER, "exchange")))
    connects = not ray.is_initialized()
    if connects:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        with export.progress.stage(f"Connecting to Ray at {address}"):
            try:
                ray.init(address.strip(), logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise MachineError(f"cannot use Ray at {address}: {error}") from error
    try:
        exchange.open()
        yield Cluster(exchange, export)
    finally:
        if connects:
            ray.shutdown()
        exchange.remove()
