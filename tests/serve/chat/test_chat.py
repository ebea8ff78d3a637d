"""Templates, and the jobs and replies that are made with them."""

import json
import shutil

import pytest

from modelkiln_serve.api.openai.replies import ChatReply
from modelkiln_serve.api.openai.requests import ChatRequest, parse_body
from modelkiln_serve.api.openai.translate import from_chat
from modelkiln_serve.chat.template import chat_ids, render, render_chat
from modelkiln_serve.chat.tool_formats import ovms_parsers
from modelkiln_serve.engines import load_tokenizer
from modelkiln_serve.engines.base import ChatFormat, RefusedError
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.worker.messages import Delta
from tests.serve.harness import spec_of, user

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]
LISTING = "{{ tools | tojson }}" + TURNS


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
    job, _ = job_for(
        "{{ enable_thinking }} {{ reasoning_effort }}",
        chat_template_kwargs={"enable_thinking": False},
        reasoning_effort="low",
    )
    assert job.prompts == ["False low"]


@pytest.mark.parametrize(
    ("sign", "parser", "opening", "key"),
    [
        ("<tool_call>", "hermes3", "<tool_call>\n", "arguments"),
        ("<|start_header_id|>ipython", "llama3", "", "parameters"),
        ("[TOOL_CALLS]", "mistral", "[TOOL_CALLS][", "arguments"),
    ],
)
def test_a_forced_call_is_made_in_the_models_own_form(sign, parser, opening, key):
    template = f"{{# {sign} #}}{LISTING}"
    job, _ = job_for(template, tools=TOOLS, tool_choice="required")
    assert job.prompts[0].endswith(f"user: Hi\n{opening}")
    assert job.sampling.json_schema["anyOf"][0]["required"] == ["name", key]
    assert ovms_parsers(template) == {"tool_parser": parser}


def test_tools_in_an_unknown_form_can_only_be_forced():
    template = "{# <tool_call><function= #}" + LISTING
    with pytest.raises(RefusedError, match="cannot parse"):
        job_for(template, tools=TOOLS)
    assert job_for(template, tools=TOOLS, tool_choice="required")[0].sampling.json_schema
    assert ovms_parsers(template) == {}


def test_tools_reach_a_model_whose_template_would_drop_them():
    assert '"description": "<é>"' in job_for(TURNS, tools=TOOLS)[0].prompts[0]
    assert job_for(TURNS, tools=TOOLS, tool_choice="none")[0].prompts == ["user: Hi\n"]


def test_a_schema_closes_a_reasoning_block_that_the_prompt_opened():
    job, expected = job_for(TURNS + "<think>", response_format={"type": "json_object"})
    assert job.prompts[0].endswith("<think>\n</think>\n\n")
    assert not expected.reasoning


def test_reasoning_and_calls_stream_in_openais_shape():
    template = "{# <tool_call> #}" + LISTING + "<think>"
    job, expected = job_for(template, tools=TOOLS, stream=True)
    assert {"</think>", "<tool_call>"} <= set(job.markers)
    assert ovms_parsers(template)["reasoning_parser"] == "qwen3"
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    reply = ChatReply("m", job, expected, include_usage=False)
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
