"""`python -m benchmarks.serving.isolation MODEL...`: what one costly request does to other clients.

While it is handled, one client streams, one asks for liveness, and the server's memory is watched.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from socket import create_connection

import httpx

from benchmarks.serving import servers
from benchmarks.serving.costly import COMPLETIONS, COSTLY, body, say, with_schema
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.settings import ServeOptions

MOST_SECONDS = 300


class Bystanders:
    def __init__(self, server: servers.Server, http: httpx.AsyncClient) -> None:
        self.server, self.http = server, http
        self.pause = self.liveness = self.peak = 0.0
        self.heard = time.perf_counter()

    async def stream(self) -> None:
        request = body(prompt="Once", max_tokens=200, ignore_eos=True, stream=True, logprobs=0)
        while True:
            async with self.http.stream("POST", COMPLETIONS, content=request) as response:
                response.raise_for_status()
                async for _ in response.aiter_raw():
                    self.note_pause()
                    self.heard = time.perf_counter()

    def note_pause(self) -> None:
        self.pause = max(self.pause, time.perf_counter() - self.heard)

    async def probe(self) -> None:
        while True:
            started = time.perf_counter()
            (await self.http.get("/v2/health/live")).raise_for_status()
            self.liveness = max(self.liveness, time.perf_counter() - started)
            self.peak = max(self.peak, self.server.memory_bytes())
            await asyncio.sleep(0.05)

    async def during(self, name: str, work: Callable[[], Awaitable[object]]) -> None:
        await asyncio.sleep(0.5)
        self.pause = self.liveness = self.peak = 0
        before, started = self.server.memory_bytes(), time.perf_counter()
        status = await work()
        seconds = time.perf_counter() - started
        await asyncio.sleep(0.3)
        self.note_pause()
        figures = f"{seconds:.1f} | {self.pause:.2f} | {self.liveness:.2f}"
        print(f"| {name} | {status} | {figures} | {(self.peak - before) / 1e6:.0f} |", flush=True)


async def measure(server: servers.Server) -> None:
    url = f"http://127.0.0.1:{server.port}"
    async with httpx.AsyncClient(base_url=url, timeout=MOST_SECONDS, trust_env=False) as http:

        async def post(path: str, data: bytes) -> int:
            return (await http.post(path, content=data)).status_code

        async def stay_idle() -> None:
            with ExitStack() as stack:
                for _ in range(300):
                    stack.enter_context(create_connection(("127.0.0.1", server.port)))
                await asyncio.sleep(1)

        requests = {"The first schema": with_schema({"const": 1})}
        requests |= {name: make() for name, make in COSTLY.items()}
        # OpenVINO prepares kernels for its first prompt of many tokens, whoever sends it.
        await post(*say("Hello"))
        others = Bystanders(server, http)
        tasks = [asyncio.create_task(others.stream()), asyncio.create_task(others.probe())]
        await asyncio.sleep(3)
        await others.during("None", partial(asyncio.sleep, 3))
        for name, request in requests.items():
            await others.during(name, partial(post, *request))
        await others.during("300 idle connections", stay_idle)
        for task in tasks:
            if task.done():
                task.result()
            task.cancel()
        await asyncio.wait(tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="+", help="an artifact's folder, or a repository")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for path in arguments.model:
        for spec in discover(path, options=ServeOptions(context=8192, parallel=2)):
            print(f"\n{spec.names[0]}\n\n| Request | Status | Seconds | Pause | Liveness | MB |")
            with servers.modelkiln(spec, *arguments.set) as server:
                asyncio.run(measure(server))


if __name__ == "__main__":
    main()
