"""Maps each served name to a model version, loads it on demand, and swaps in new versions."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from modelkiln_serve.api.errors import ApiError, quoted
from modelkiln_serve.api.metrics import Metrics
from modelkiln_serve.api.options import ServerOptions
from modelkiln_serve.api.renderers import Renderers
from modelkiln_serve.api.residency import Residency, Version, over_budget
from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.catalog import Catalog, why_held_back
from modelkiln_serve.common.errors import InputError, KilnError, MachineError
from modelkiln_serve.engines import require_device, require_library
from modelkiln_serve.model.digest import stamp_of
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.task import TASKS
from modelkiln_serve.worker.messages import EngineUpdate

log = logging.getLogger("modelkiln.serve")


def servable(catalog: Catalog, options: ServerOptions) -> Catalog:
    """Returns the catalog with the models that exceed the memory budget marked as refused.

    A duplicate name, or a missing library or device, raises an error.
    """
    for name, count in Counter(name for spec in catalog.specs for name in spec.names).items():
        if count > 1:
            raise InputError(f"{count} models are named {name}; give each its own name")
    specs, refused, fault = [], dict(catalog.refused), catalog.fault
    for spec in catalog.specs:
        require_library(spec.format)
        # A CPU is always there, and asking would load the runtime into the front for good.
        if spec.device != "CPU":
            require_device(spec.format, spec.device)
        if reason := over_budget(spec, options.total_memory):
            refused |= dict.fromkeys(spec.names, reason)
            fault = MachineError(reason)
        else:
            specs.append(spec)
    return Catalog(specs, refused, fault)


@dataclass
class ReloadResult:
    """What a reload changed and what failed, each by the model's first name."""

    changes: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class Pool:
    """All models of one server, whether they are loaded or not."""

    def __init__(self, read: Callable[[], Catalog], options: ServerOptions, metrics: Metrics):
        self.by_name: dict[str, Version] = {}
        self.refused: dict[str, str] = {}
        self.residency = Residency(options.total_memory)
        self.renderers = Renderers(options)
        self._read, self._options, self._metrics = read, options, metrics
        # One load, swap or unload at a time, so that the budget holds.
        self._load_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, catalog: Catalog) -> None:
        """Registers the catalog's models, and starts to load those that fit in the background."""
        self.refused = catalog.refused
        for reason in dict.fromkeys(catalog.refused.values()):
            log.warning("not served: %s", reason)
        for spec in catalog.specs:
            self._give_names(version := self._new_version(spec), spec.names)
            if self.residency.fit_together(version, *self.residency.loaded):
                self.residency.start(version)
                version.accepting.set()
            else:
                log.info("%s does not fit beside the others, so it loads on demand", spec.names[0])
        if not all(TASKS[spec.task].is_encoder for spec in catalog.specs):
            self.renderers.start_one()
        if self._options.idle_timeout:
            self.in_background(self._unload_idle(self._options.idle_timeout))

    async def stop(self) -> None:
        tasks = [*self._tasks, *self.residency.loaded.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, self.renderers.stop(), return_exceptions=True)

    def in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def find(self, name: str) -> Version:
        if name in self.by_name:
            return self.by_name[name]
        if name in self.refused:
            message = f"The model {name} is not served: {self.refused[name]}."
            raise ApiError(503, message, code="model_unavailable")
        served = ", ".join(self.by_name) or "none"
        message = f"There is no model {quoted(name)}. Served here: {served}."
        raise ApiError(404, message, code="model_not_found")

    async def hold(self, name: str, held: ExitStack) -> Supervisor:
        """Waits until a model takes requests, and keeps it loaded until `held` is closed."""
        while not (version := self.find(name)).accepting.is_set():
            if version.waiting >= version.spec.serving.parallel + self._options.max_queue:
                message = f"{version.waiting} requests are waiting for {name} to load. Try again."
                raise ApiError(429, message, code="queue_full")
            if not version.waiting:
                self.in_background(self._load_on_demand(version))
            await version.wait_until_accepting()
        return held.enter_context(version.in_use())

    async def reload(self) -> ReloadResult:
        """Reads the repository again and applies its changes. What fails stays as it was."""
        result = ReloadResult()
        async with self._load_lock:
            try:
                catalog = await asyncio.to_thread(lambda: servable(self._read(), self._options))
                await self._apply_catalog(catalog, result)
            except (KilnError, OSError) as error:
                result.failures["the repository"] = str(error)
        for name, change in result.changes.items():
            log.info("Reload: %s %s", name, change)
        for name, failure in result.failures.items():
            log.error("Reload: %s stays as it was: %s", name, failure)
        return result

    async def _apply_catalog(self, catalog: Catalog, result: ReloadResult) -> None:
        """Swaps in the catalog's new versions, and stops serving the names that it lacks."""
        staying, self.refused = set(catalog.refused), catalog.refused
        for name, reason in catalog.refused.items():
            if reason not in result.failures.values():
                result.failures[name] = reason
        versions = dict.fromkeys(self.by_name.values())
        held_back = await asyncio.to_thread(lambda: {v: why_held_back(v.spec) for v in versions})
        held = {name for name, version in self.by_name.items() if held_back[version]}
        result.failures |= {v.supervisor.name: cause for v, cause in held_back.items() if cause}
        staying |= held
        for spec in catalog.specs:
            staying.update(spec.names)
            if (name := spec.names[0]) not in {*result.failures, *held}:
                # The plain name of a version that stays must not pass to another variant.
                free = spec.model_copy(update={"names": [n for n in spec.names if n not in held]})
                await self._swap(self.by_name.get(name), free, result)
        for name in [name for name in self.by_name if name not in staying]:
            result.changes[name] = "is no longer served"
            self._retire_if_nameless(self.by_name.pop(name))

    async def _swap(self, old: Version | None, spec: ModelSpec, result: ReloadResult) -> None:
        """Loads a new version, and moves the names to it only once it has answered."""
        if old and _already_serves(old.supervisor, spec):
            self._give_names(old, spec.names)
            return
        new, name, residency = self._new_version(spec), spec.names[0], self.residency
        if not old and not residency.fit_together(new, *residency.loaded):
            result.changes[name] = "is new, and loads on demand"
            self._give_names(new, spec.names)
            return
        change = "has a new version" if old else "is new"
        if old and old in residency.loaded and not residency.fit_together(new, old):
            change += "; both did not fit in memory, so requests waited through the swap"
            await residency.unload(old, "both versions do not fit in memory, so requests wait")
        await residency.load(new, sparing=old)
        if failure := new.supervisor.failure:
            result.failures[name] = failure
            self.refused |= dict.fromkeys(spec.names, failure)
            await residency.unload(new, "its new version failed")
        else:
            result.changes[name] = change
            new.accepting.set()
            self._give_names(new, spec.names)

    def _new_version(self, spec: ModelSpec) -> Version:
        return Version(Supervisor(spec, self._options, self._metrics))

    def _give_names(self, version: Version, names: list[str]) -> None:
        """Points the names at a version, and retires any other that is left without a name."""
        former = {self.by_name[name] for name in names if name in self.by_name}
        self.by_name |= dict.fromkeys(names, version)
        for other in former - {version}:
            self._retire_if_nameless(other)
        if not version.supervisor.holds_name:
            version.supervisor.holds_name = True
            version.supervisor.set_gauges(EngineUpdate())

    def _retire_if_nameless(self, version: Version) -> None:
        if version not in self.by_name.values():
            self._metrics.set_gauges(version.supervisor.name, EngineUpdate(), available=False)
            version.supervisor.holds_name = False
            self.in_background(self.residency.unload(version, "it was replaced or removed"))

    async def _load_on_demand(self, version: Version) -> None:
        async with self._load_lock:
            if version.supervisor.holds_name and version not in self.residency.loaded:
                await self.residency.load_on_demand(version)
                if version not in self.residency.loaded:
                    return
            # If the version has been replaced, this wakes its waiters to look the name up again.
            version.accepting.set()
            # The waiters run before the lock is released, so the next load cannot evict it first.
            await asyncio.sleep(0)

    async def _unload_idle(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(min(1, seconds / 4))
            async with self._load_lock:
                for version in list(self.residency.loaded):
                    since = max(version.last_used, version.supervisor.available_since or math.inf)
                    if version.idle.is_set() and time.monotonic() - since > seconds:
                        await self.residency.unload(version, f"no request for {seconds:g} s")


def _already_serves(running: Supervisor, spec: ModelSpec) -> bool:
    """Tells whether a healthy engine already serves this spec. Its names may differ."""
    settings = (one.model_dump(exclude={"names", "digest"}) for one in (running.spec, spec))
    same_digest = spec.digest in (None, running.spec.digest)
    same_files = spec.digest is not None or running.stamp in (None, stamp_of(spec.files))
    return next(settings) == next(settings) and same_digest and same_files and not running.failure
