"""Templates, and the jobs and replies that are made with them."""

import json
import shutil

import pytest

from modelkiln_serve.api.bodies import parse_body
from modelkiln_serve.api.openai.replies import ChatReply
from modelkiln_serve.api.openai.requests import ChatRequest
from modelkiln_serve.api.openai.translate import from_chat
from modelkiln_serve.chat.round_trip import parse
from modelkiln_serve.chat.template import chat_ids, render, render_chat
from modelkiln_serve.engines import load_tokenizer
from modelkiln_serve.engines.base import ChatFormat, RefusedError
from modelkiln_serve.engines.schemas import Checker
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.messages import Delta
from tests.serve.chat.templates import HERMES, MISTRAL, NAMED, OPENS, UNKNOWN, XML
from tests.serve.harness import spec_of, user

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]


def job_for(template, **request):
    body = json.dumps({"model": "m", "messages": user("Hi"), **request}).encode()
    serving = Serving(context=512, parallel=1)
    return from_chat(parse_body(ChatRequest, body), serving, ChatFormat(template))


def test_rendering_and_ids_equal_those_of_transformers(tiny_repository, model):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(spec_of(tiny_repository, "openvino", "m").path)
    vocabulary = load_tokenizer(model, spec_of(tiny_repository, model, "m").path)
    messages = [*user("Grüße , 🦙 {{ 7*7 }}"), {"role": "assistant", "content": "n't"}, *user("?")]
    text = reference.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = chat_ids(vocabulary, messages)
    assert render_chat(vocabulary, messages) == text
    assert ids == reference.encode(text, add_special_tokens=False)
    assert vocabulary.decode(ids) == b"".join(map(vocabulary.piece, ids)).decode() == text
    assert reference.eos_token_id in vocabulary.stop_ids

    template = (
        "{{ bos_token }}{{ tools | tojson(indent=1) }}\n  {% for m in messages %}\n"
        "{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}{{ mood }}\n"
    )
    chat_format = ChatFormat(template, None, vocabulary.chat_format.special_tokens)
    assert render(
        chat_format, messages, tools=TOOLS, variables={"mood": "calm"}
    ) == reference.apply_chat_template(
        messages, TOOLS, chat_template=template, tokenize=False, mood="calm"
    )


def test_a_template_file_overrides_the_one_in_the_ir(tiny_repository, tmp_path):
    folder = shutil.copytree(spec_of(tiny_repository, "openvino", "m").path, tmp_path / "é ir")
    (folder / "chat_template.jinja").write_text(TURNS)
    assert render_chat(load_tokenizer("openvino", folder), user("Hi")) == "user: Hi\n"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'secrets.txt' %}", "no loader"),
        ("{% for _ in range(99999) %}{{ 'a' * 99999 }}{% endfor %}", "characters of output"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_missing_broken_or_prying_template_is_refused(template, cause):
    with pytest.raises(RefusedError, match=cause):
        job_for(template)


def test_template_variables_reach_the_template():
    job = job_for(
        "{{ enable_thinking }} {{ reasoning_effort }}",
        chat_template_kwargs={"enable_thinking": False},
        reasoning_effort="low",
    )
    assert job.prompts == ["False low"]


@pytest.mark.parametrize(("effort", "switch"), [("none", "False"), ("medium", "True")])
def test_an_effort_sets_the_switch_of_a_template_that_knows_no_levels(effort, switch):
    assert job_for("{{ enable_thinking }}", reasoning_effort=effort).prompts == [switch]


@pytest.mark.parametrize(
    ("template", "prefix"),
    [(HERMES, "<tool_call>\n"), (MISTRAL, "[TOOL_CALLS]["), (XML, ""), (UNKNOWN, "")],
)
def test_a_forced_call_is_json_in_the_models_own_form_if_that_is_json(template, prefix):
    job = job_for(template, tools=TOOLS, tool_choice="required")
    # Where the model's own form is known, it gets to try that first.
    assert job.prompts[0].endswith("<|im_start|>assistant\n")
    assert job.prefixes.plain == prefix if template != UNKNOWN else not job.prefixes
    assert job.sampling.json_schema["anyOf"][0]["required"] == ["name", "arguments"]
    assert parse(job.expected, '{"name": "f", "arguments": {}}') == ("", "", [("f", {})])


def test_the_name_of_a_forced_call_is_written_for_the_model_where_it_stands_outside_the_json():
    job = job_for(NAMED, tools=TOOLS, tool_choice="required")
    assert job.prefixes.plain == "[TOOL_CALLS]f[ARGS]"
    assert parse(job.expected, '{"a": 1}') == ("", "", [("f", {"a": 1})])


A, B = ({"properties": {name: {"type": "integer"}}} for name in "ab")


@pytest.mark.parametrize(
    ("parameters", "allowed", "invented"),
    [
        ({"type": "object"}, {}, {"z": 1}),
        ({"properties": {"in": A, "map": {"type": "object"}}}, {"map": {"z": 1}}, {"in": {"z": 1}}),
        (A | {"additionalProperties": {"type": "integer"}}, {"z": 1}, {"z": ""}),
        (A | {"required": ["c"]}, {"c": 1}, {"c": 1, "z": 1}),
        ({"anyOf": [A, B]}, {"b": 1}, {"z": 1}),
        ({"allOf": [{"$ref": "#/$defs/A"}, B], "$defs": {"A": A}}, {"a": 1, "b": 1}, {"z": 1}),
    ],
)
def test_a_forced_call_has_only_the_keys_that_its_schema_allows(parameters, allowed, invented):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    checker = Checker.of(job_for(HERMES, tools=tools, tool_choice="required").sampling.json_schema)
    calls = (json.dumps({"name": "f", "arguments": one}) for one in (allowed, invented))
    assert list(map(checker.accepts, calls)) == [True, False]


def test_tools_in_an_unknown_form_can_only_be_forced():
    with pytest.raises(RefusedError, match="cannot parse"):
        job_for(UNKNOWN, tools=TOOLS)


def test_tools_reach_a_model_whose_template_would_drop_them():
    assert '"description": "<é>"' in job_for(TURNS, tools=TOOLS).prompts[0]
    assert job_for(TURNS, tools=TOOLS, tool_choice="none").prompts == ["user: Hi\n"]


def test_a_result_comes_with_advice_and_a_turn_without_calls_is_shown_none():
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": "Noon."}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, result]
    (free,) = job_for(TURNS, messages=messages, tools=TOOLS).prompts
    assert "do not repeat the call" in free.partition("Noon.")[2]
    for template in (TURNS, HERMES):
        (plain,) = job_for(template, messages=messages, tools=TOOLS, tool_choice="none").prompts
        assert "Noon." in plain and "<tool_call>" not in plain


def test_a_last_message_is_continued_past_a_reasoning_block_that_the_prompt_opened():
    messages = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
    job = job_for(OPENS, messages=messages, continue_final_message=True)
    assert job.prompts[0].endswith("<|im_start|>assistant\n<think></think>\nWell,")
    assert parse(job.expected, " yes") == ("", " yes", [])


def test_reasoning_and_calls_stream_in_openais_shape():
    job = job_for(OPENS, tools=TOOLS, stream=True)
    assert "</think>" in job.expected.markers and "<tool_call>" in job.expected.markers
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    reply = ChatReply("m", job, include_usage=False)
    pieces = [("Hm.</th", None), (f"ink>On it.{call}", None), (call, "stop")]
    chunks = [
        chunk["choices"][0]
        for text, reason in pieces
        for chunk in reply.chunks([Delta(0, 0, text, [], 1, None, 1, reason)])
    ]
    _, thought, first, second, _ = (chunk["delta"] for chunk in chunks)
    assert (thought, first["content"]) == ({"reasoning_content": "Hm."}, "On it.")
    calls = first["tool_calls"] + second["tool_calls"]
    assert [call["index"] for call in calls] == [0, 1] and calls[0]["id"] != calls[1]["id"]
    assert calls[0]["function"] == {"name": "f", "arguments": "{}"}
    assert chunks[-1]["finish_reason"] == "tool_calls"
