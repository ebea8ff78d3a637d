"""`python -m benchmarks.serving.soak MODEL...`: 2,000 good and bad requests in all protocols.

It fails on an empty success, a status that the request does not call for, a restart, or memory
that grows by a tenth in the second half.
"""

import argparse
import asyncio
import json
import random
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.serving import servers
from benchmarks.serving.costly import CHAT, COSTLY, Json, body
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.settings import ServeOptions

CLIENTS, MOST_SECONDS, MOST_GROWTH = 16, 1800, 1.1
ODD_VALUES = [None, True, -1, 10**30, 0.5, "", "\0🦙", [], [[]], [{}], {}, {"type": "x"}]
_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
_FUNCTION = {"name": "f", "parameters": _SCHEMA | {"additionalProperties": False}}
# A key whose value is something that the model wrote, in any protocol, streamed or whole.
_SAID = re.compile(r'"(?:content|text|delta|arguments|partial_json)":"[^"]|"input":\{"')
_ENDED = re.compile(r'"(?:finish_reason|stop_reason)":"|"status":"(?:completed|incomplete)"')
_ONE_TOKEN = re.compile(r'"(?:completion|output)_tokens":1\b(?!.*"output_tokens")', re.DOTALL)


def good(source: random.Random) -> tuple[str, Json]:
    turn = [{"role": "user", "content": f"Count from {source.randrange(100)}."}]
    format = {"type": "json_schema", "schema": _FUNCTION["parameters"]}
    protocols: dict[str, list[Json]] = {
        CHAT: [
            {"messages": turn, "max_tokens": 4},
            {"tools": [{"type": "function", "function": _FUNCTION}], "tool_choice": "required"},
            {"response_format": {"type": "json_schema", "json_schema": format}},
        ],
        "/v1/responses": [
            {"input": turn, "max_output_tokens": 4},
            {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": "required"},
            {"text": {"format": format}},
        ],
        "/v1/messages": [
            {"messages": turn, "max_tokens": 4},
            {"tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
            {"output_config": {"format": format}},
        ],
    }
    path = source.choice(list(protocols))
    basic, *extras = protocols[path]
    extra = source.choice([{}, {}, *extras])
    limit = dict.fromkeys(basic.keys() & {"max_tokens", "max_output_tokens"}, 24 if extra else 4)
    common = {"model": "bench", "temperature": 0, "stream": source.random() < 0.5}
    return path, common | basic | extra | limit


def spoiled(value: Any, source: random.Random) -> Any:
    """With one value, at any depth, replaced by an odd one."""
    if not value or not isinstance(value, dict | list) or source.random() < 0.2:
        return source.choice(ODD_VALUES)
    copy: Any = value.copy()
    key = source.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], source)
    return copy


async def ask(http: httpx.AsyncClient, number: int, costly: list[tuple[str, bytes]]) -> str:
    source = random.Random(number)
    (path, request), kind = good(source), source.choice(["good"] * 5 + ["spoiled"] * 3 + ["other"])
    if kind == "spoiled":
        limits = {key: value for key, value in request.items() if key.startswith("max_")}
        request = spoiled(request, source)
        request = request | limits if isinstance(request, dict) else request
    data, headers = json.dumps(request).encode(), {}
    if kind == "other":
        kind = source.choice(["cut", "overlong", "foreign", "hang-up"] * 3 + ["costly"])
    if kind == "hang-up":
        request = body(prompt="Once", max_tokens=200, ignore_eos=True, stream=True)
        async with http.stream("POST", "/v1/completions", content=request) as response:
            return f"{kind} {response.status_code}" + " FAULT" * (response.status_code != 200)
    if kind == "cut":
        data = data[: source.randrange(len(data))]
    elif kind == "overlong":
        data = data.replace(b"Count", b"a b " * 5000)
    elif kind == "foreign":
        headers["Origin"] = "https://other.example"
    elif kind == "costly":
        path, data = source.choice(costly)
    response = await http.post(path, content=data, headers=headers)
    status, text = response.status_code, response.text
    allowed = {"good": [200], "spoiled": [200, 400, 404], "foreign": [403]}.get(kind, [400])
    # A model may end its turn at once.
    answered = _ENDED.search(text) and (_SAID.search(text) or _ONE_TOKEN.search(text))
    if status not in allowed or (status == 200 and (not answered or '"error":{' in text)):
        print(f"Request {number}: {path} {data[:400]!r} got {status} {text[:400]}")
        return f"{kind} {status} FAULT"
    return f"{kind} {status}"


async def soak(server: servers.Server, requests: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    refused = ("600 ", "A schema", "700,", "2.7 ", "300,", "66,")
    costly = [make() for name, make in COSTLY.items() if name.startswith(refused)]
    url = f"http://127.0.0.1:{server.port}"
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:

        async def client(numbers: Iterator[int]) -> None:
            for number in numbers:
                outcome = await ask(http, number, costly)
                outcomes[outcome] += 1

        memory = []
        async with asyncio.timeout(MOST_SECONDS):
            for half in iter(range(requests // 2)), iter(range(requests // 2, requests)):
                await asyncio.gather(*(client(half) for _ in range(CLIENTS)))
                memory.append(server.allocated_bytes())
        metrics = (await http.get("/metrics")).text
    restarts = re.findall(r"(?m)^modelkiln_engine_restarts_total\S* (\S+)", metrics)
    print(f"Memory: {memory[0] / 1e6:.0f} MB after half of them, {memory[1] / 1e6:.0f} at the end")
    leaks = memory[1] > MOST_GROWTH * memory[0]
    return outcomes + Counter(
        {"restart FAULT": int(sum(map(float, restarts))), "leak FAULT": leaks}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, nargs="+", help="an artifact's folder, or a repository")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments, failed = parser.parse_args(), False
    for path in arguments.model:
        for spec in discover(path, options=ServeOptions(context=512, parallel=8)):
            with servers.modelkiln(spec, *arguments.set) as server:
                outcomes = asyncio.run(soak(server, arguments.requests))
            print(spec.names[0], dict(sorted(outcomes.items())))
            failed |= any("FAULT" in outcome for outcome in outcomes)
    return failed


if __name__ == "__main__":
    sys.exit(main())
