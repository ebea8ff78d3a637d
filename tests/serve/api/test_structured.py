"""JSON schemas and tool calls, through both engines."""

import json

import jsonschema
import openai
import pydantic
import pytest

from tests.serve.harness import user


class Place(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)


class Trip(pydantic.BaseModel):
    to: Place
    days: int = pydantic.Field(ge=1, le=9)


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("book_trip", Trip.model_json_schema()), tool("get_time")]
ASK = user("Book a trip of 3 days to Paris. Answer in JSON.")
GREEDY = {"temperature": 0, "max_tokens": 80}


def with_schema(server, model, schema):
    format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    create = server.client.chat.completions.create
    return create(model=model, messages=ASK, response_format=format, **GREEDY)


def test_a_reply_follows_its_schema(smol, model):
    parse = smol.client.chat.completions.parse
    (choice,) = parse(model=model, messages=ASK, response_format=Trip, **GREEDY).choices
    assert isinstance(choice.message.parsed, Trip)
    assert choice.finish_reason == "stop"


def test_json_object(smol, model):
    messages = [
        *user("France"),
        {"role": "assistant", "content": '{"capital": "Paris"}'},
        *user("Italy"),
    ]
    reply = smol.client.chat.completions.create(
        model=model, messages=messages, response_format={"type": "json_object"}, **GREEDY
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"$ref": "#/nowhere"},
        {"$ref": "https://example.invalid/schema"},
        {"enum": []},
        {"$ref": "#"},
        {"properties": {f"field_{n}": {"type": "integer"} for n in range(600)}, "type": "object"},
        {"type": "string", "pattern": "(?=a)("},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 5, "maximum": 1},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_and_harms_nobody(tiny, model, schema):
    with pytest.raises(openai.BadRequestError, match="schema cannot be enforced"):
        with_schema(tiny, model, schema)
    assert tiny.metric("engine_restarts_total", model) == 0


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 99},
        {"allOf": [{"type": "integer", "maximum": 600}, {"minimum": 500}]},
        {"type": "string", "pattern": "^a+$", "minLength": 4, "maxLength": 5},
        {"type": "string", "pattern": r"^\p{Greek}{2}$"},
    ],
)
def test_what_genai_would_ignore_or_die_of_is_refused_there_and_works_on_gguf(tiny, schema):
    with pytest.raises(openai.BadRequestError, match="schema cannot be enforced"):
        with_schema(tiny, "openvino", schema)
    value = json.loads(with_schema(tiny, "gguf", schema).choices[0].message.content)
    jsonschema.validate(value, {k: v for k, v in schema.items() if "Greek" not in str(v)})


def test_a_named_tool_is_called_and_its_result_goes_back(smol, model):
    create = smol.client.chat.completions.create
    named = {"type": "function", "function": {"name": "book_trip"}}
    (choice,) = create(model=model, messages=ASK, tools=TOOLS, tool_choice=named, **GREEDY).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name == "book_trip"
    Trip.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    follow_up = create(model=model, messages=[*ASK, choice.message, result], max_tokens=2)
    assert follow_up.usage.prompt_tokens > 80


def test_a_required_call_streams(smol, model):
    with smol.client.chat.completions.stream(
        model=model, messages=ASK, tools=TOOLS, tool_choice="required", **GREEDY
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "")
    schemas = {"book_trip": Trip.model_json_schema(), "get_time": {"const": {}}}
    jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def test_a_call_that_is_cut_short_is_no_call(smol, model):
    (choice,) = smol.client.chat.completions.create(
        model=model, messages=ASK, tools=TOOLS, tool_choice="required", max_tokens=3
    ).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_a_model_may_choose_to_call_a_tool(smol, model):
    """The model is too small to decide, but it repeats what it did before."""
    call = {"id": "a", "type": "function", "function": {"name": "get_time", "arguments": "{}"}}
    turn = [*user("Time?"), {"role": "assistant", "tool_calls": [call]}]
    (choice,) = smol.client.chat.completions.create(
        model=model, messages=[*turn * 4, *user("Time?")], tools=TOOLS[1:], **GREEDY
    ).choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.name == "get_time"
