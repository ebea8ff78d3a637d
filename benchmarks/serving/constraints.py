"""`python -m benchmarks.serving.constraints ARTIFACT`: a constraint keeps the model's own answer.

Each of 50 model-written requests is sent free, and then with its call forced or its schema set.
Where the free reply fits, the constrained one must be the same. Otherwise it must fit.

A cached prompt is rounded differently from one request to the next, which can tip a near tie. So
a reply that has changed is asked again on a `repeatable` server, which is slower, and that decides.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from jsonschema import Draft202012Validator

from benchmarks.serving import servers
from modelkiln_serve.catalog import discover
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.spec import ModelSpec

Json = dict[str, Any]

CHANGED = "FAULT: changed"
CITIES = ["Paris", "São Paulo", "Tokyo", "Nairobi", "Oslo"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TEXTS, UNIT = {"type": "array", "items": TEXT}, {"enum": ["celsius", "fahrenheit"]}


def object_of(*optional: str, **properties: Json) -> Json:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


TOOLS = {
    "get_weather": object_of("unit", city=TEXT, unit=UNIT),
    "book_hotel": object_of(nights=WHOLE, city=TEXT, guest=object_of(name=TEXT, age=WHOLE)),
    "send_email": object_of(to=TEXTS, subject=TEXT, body=TEXT),
}
# A question, and the tool that it is forced to; None for any.
CALLS = [
    ("What is the weather in {}?", None),
    ("Is it warm in {} today? Use fahrenheit.", "get_weather"),
    ("Book a hotel in {} for 3 nights for Ana Silva, who is 41.", None),
    ("Write to bo@example.com that I have arrived in {}.", "send_email"),
    ("Compare the weather in {} and in Lima.", None),
    ("Tell me in a few words what {} is known for.", "get_weather"),
]
SHARE = {"type": "number", "minimum": 0, "maximum": 1}
ANSWERS = [
    ('Give the keys "city" and "country" for {}.', object_of(city=TEXT, country=TEXT)),
    (
        'Give "country", then "population" as a number, for {}.',
        object_of(population=WHOLE, country=TEXT),
    ),
    ('List two sights of {} as strings under "sights".', object_of(sights=TEXTS)),
    (
        'Is {} a capital? Give "capital" (true or false) and "confidence" (0 to 1) on one line.',
        object_of(capital={"type": "boolean"}, confidence=SHARE),
    ),
]


class Case(NamedTuple):
    free: Json
    constraint: Json

    def calls(self, message: Json) -> Any:
        calls = [call["function"] for call in message.get("tool_calls") or []]
        return calls[:1] if isinstance(self.constraint.get("tool_choice"), dict) else calls

    def fits(self, message: Json) -> bool:
        if format := self.constraint.get("response_format"):
            return _is_valid(message["content"] or "", format["json_schema"]["schema"])
        choice, calls = self.constraint["tool_choice"], self.calls(message)
        names = [choice["function"]["name"]] if isinstance(choice, dict) else TOOLS
        return bool(calls) and all(
            call["name"] in names and _is_valid(call["arguments"], _closed(TOOLS[call["name"]]))
            for call in calls
        )


def _closed(schema: Json) -> Json:
    if "properties" not in schema:
        return schema
    properties = {name: _closed(one) for name, one in schema["properties"].items()}
    return schema | {"properties": properties, "additionalProperties": False}


def _is_valid(text: str, schema: Json) -> bool:
    try:
        return Draft202012Validator(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def cases() -> Iterator[Case]:
    tools = [
        {"type": "function", "function": {"name": name, "parameters": parameters}}
        for name, parameters in TOOLS.items()
    ]
    for city in CITIES:
        for question, name in CALLS:
            choice = {"type": "function", "function": {"name": name}} if name else "required"
            messages = [{"role": "user", "content": question.format(city)}]
            yield Case({"messages": messages, "tools": tools}, {"tool_choice": choice})
        for question, schema in ANSWERS:
            format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
            text = f"{question.format(city)} Reply with a JSON object only, with no code fence."
            messages = [{"role": "user", "content": text}]
            yield Case({"messages": messages}, {"response_format": format})


def outcome(http: httpx.Client, case: Case) -> str:
    def ask(body: Json) -> Any:
        settings = {
            "model": "bench",
            "temperature": 0,
            "max_tokens": 160,
            "reasoning_effort": "none",
        }
        response = http.post("/v1/chat/completions", json=settings | body)
        return response.raise_for_status().json()["choices"][0]["message"]

    free, bound = ask(case.free), ask(case.free | case.constraint)
    if not case.fits(bound):
        verdict = "FAULT: does not fit"
    elif not case.fits(free):
        return "made to fit"
    elif (case.calls(free), free["content"]) == (case.calls(bound), bound["content"]):
        return "the same"
    else:
        verdict = CHANGED
    print(f"{verdict}\n  free: {free}\n  constrained: {bound}", file=sys.stderr)
    return verdict


def outcomes(spec: ModelSpec, asked: list[Case], *settings: str) -> Iterator[str]:
    with (
        servers.modelkiln(spec, *settings) as server,
        httpx.Client(
            base_url=f"http://127.0.0.1:{server.port}", timeout=600, trust_env=False
        ) as http,
    ):
        for number, case in enumerate(asked, 1):
            print(number, *case.constraint, verdict := outcome(http, case), file=sys.stderr)
            yield verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", dest="settings")
    arguments = parser.parse_args()
    (spec,) = discover(arguments.artifact, options=ServeOptions(context=1024, parallel=2))
    asked, settings = list(cases()), arguments.settings
    verdicts = list(outcomes(spec, asked, "speculate=off", "prompt_cache=shared", *settings))
    if changed := [index for index, verdict in enumerate(verdicts) if verdict == CHANGED]:
        again = outcomes(spec, [asked[index] for index in changed], "repeatable=true", *settings)
        for index, verdict in zip(changed, again, strict=True):
            verdicts[index] = f"{verdict}, if uncached"
    counts = Counter(
        (*case.constraint, verdict) for case, verdict in zip(asked, verdicts, strict=True)
    )
    for (setting, verdict), count in sorted(counts.items()):
        print(f"{setting:16} {verdict:32} {count:3}")
    return any(verdict.startswith("FAULT") for _, verdict in counts)


if __name__ == "__main__":
    sys.exit(main())
