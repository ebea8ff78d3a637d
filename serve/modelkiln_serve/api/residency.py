"""Keeps the loaded models within one memory budget, by unloading the least recently used."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln_serve.api.supervisor import Supervisor
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.digest import Stamp, stamp_of
from modelkiln_serve.model.manifest import MANIFEST_FILE
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.worker.pinning import locate_version

log = logging.getLogger("modelkiln.serve")
_HOST = "host"


class Version:
    """One version of a model, loaded or not, with the requests that use it or wait for it."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self.accepting = asyncio.Event()
        """Set while the version takes requests. Otherwise they wait."""
        self.idle = asyncio.Event()
        self.idle.set()
        self.no_waiters = asyncio.Event()
        """Set while no request waits for it."""
        self.no_waiters.set()
        self.waiting, self._users, self.last_used = 0, 0, time.monotonic()
        self._manifest_stamp: Stamp | None = None

    @property
    def spec(self) -> ModelSpec:
        return self.supervisor.spec

    def has_files(self) -> bool:
        """Tells whether its files still exist. It rereads the manifest only after a change."""
        spec = self.spec
        stamp = stamp_of([spec.artifact / MANIFEST_FILE] if spec.artifact else [])
        if stamp == self._manifest_stamp:
            return True
        found = locate_version(spec)
        self._manifest_stamp = stamp if found and found.path == spec.path else None
        return found is not None

    async def wait_until_accepting(self) -> None:
        self.waiting += 1
        self.no_waiters.clear()
        try:
            await self.accepting.wait()
        finally:
            self.waiting -= 1
            if not self.waiting:
                self.no_waiters.set()

    async def drain_for(self, other: "Version") -> bool:
        """Holds back new requests until it is idle, and returns whether to unload it for `other`.

        If no request waits for `other` any more, this version takes requests again.
        """
        was_accepting = self.accepting.is_set()
        self.accepting.clear()
        waits = [asyncio.create_task(event.wait()) for event in (self.idle, other.no_waiters)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
        drained = self.idle.is_set() and other.waiting > 0
        if was_accepting and not drained:
            self.accepting.set()
        return drained

    @contextmanager
    def in_use(self) -> Iterator[Supervisor]:
        """Counts a request as running, which keeps the version loaded for the block."""
        self._users += 1
        self.idle.clear()
        try:
            yield self.supervisor
        finally:
            self._users, self.last_used = self._users - 1, time.monotonic()
            if not self._users:
                self.idle.set()


def _needs(spec: ModelSpec) -> Counter[str]:
    """Returns the bytes that it takes of each memory that it uses: the host's, and a GPU's own."""
    own = spec.device.removesuffix(".0") if spec.device_bytes else _HOST
    return Counter({own: spec.memory_bytes}) + Counter({_HOST: spec.host_bytes})


def _budget(spec: ModelSpec, memory: str, total_memory: int | None) -> int:
    return (total_memory if memory == _HOST else spec.device_bytes) or host_memory()


def over_budget(spec: ModelSpec, total_memory: int | None) -> str | None:
    """Says why a model does not fit the memory budget even alone, or returns None."""
    for memory, needed in _needs(spec).items():
        if needed > (budget := _budget(spec, memory, total_memory)):
            return (
                f"{spec.names[0]} needs {format_size(needed)}, over the budget of "
                f"{format_size(budget)}; raise serve.total_memory, or lower serve.context or "
                "serve.parallel"
            )
    return None


class Residency:
    """The versions that are in memory, each with the task that runs its supervisor."""

    def __init__(self, total_memory: int | None) -> None:
        self._total_memory = total_memory
        self.loaded: dict[Version, asyncio.Task[None]] = {}

    def fit_together(self, first: Version, *others: Version) -> bool:
        return not self._overfull(first, *others)

    def _overfull(self, first: Version, *others: Version) -> set[str]:
        """Returns those of the first one's memories that cannot hold it beside the others."""
        needed = sum((_needs(version.spec) for version in others), _needs(first.spec))
        budgets = {m: _budget(first.spec, m, self._total_memory) for m in _needs(first.spec)}
        return {memory for memory, budget in budgets.items() if needed[memory] > budget}

    def start(self, version: Version) -> None:
        version.last_used = time.monotonic()
        self.loaded[version] = asyncio.create_task(version.supervisor.run())

    async def load(self, version: Version, sparing: Version | None = None) -> None:
        """Unloads others to make room, loads a version, and waits until it answers or fails."""
        while rival := self._next_to_unload(version, sparing):
            await self.unload(rival, f"{version.supervisor.name} needs its memory")
        self.start(version)
        await version.supervisor.load_finished.wait()
        version.last_used = time.monotonic()

    async def load_on_demand(self, version: Version) -> None:
        """Loads a version, but gives up making room once no request waits for it."""
        while version.waiting and (rival := self._next_to_unload(version)):
            if await rival.drain_for(version):
                await self.unload(rival, f"{version.supervisor.name} needs its memory")
        if version.waiting:
            await self.load(version)

    def _next_to_unload(self, version: Version, sparing: Version | None = None) -> Version | None:
        """Picks the next version to unload for this one, or returns None if it fits already.

        Idle versions go first, and among those the least recently used.
        """
        if not (full := self._overfull(version, *self.loaded)):
            return None
        rivals = [v for v in self.loaded if v is not sparing and full & _needs(v.spec).keys()]
        return min(rivals, key=lambda v: (not v.idle.is_set(), v.last_used))

    async def unload(self, version: Version, reason: str) -> None:
        """Stops a version's engine once its running requests have finished. New ones wait."""
        version.accepting.clear()
        await version.idle.wait()
        if engine := self.loaded.get(version):
            if not engine.cancelling():
                log.info("Unloading %s: %s", version.supervisor.name, reason)
                engine.cancel()
            await asyncio.wait([engine])
            self.loaded.pop(version, None)
